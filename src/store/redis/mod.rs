//! Counts in Redis: one server, a cluster, or the primary that sentinels name.
//!
//! The state is one [`Router`] behind a lock. The JS thread takes the lock to hand over a batch, and writes
//! it to the socket itself. One thread for the whole process reads the replies and watches the deadlines,
//! so a blocked event loop delays neither.

pub mod discovery;
pub mod fault;
mod link;
mod node;
mod probe;
mod router;
pub mod scan;
pub mod script;
pub mod settings;
mod shared;
mod tls;

use super::{Op, Outcome};
use crate::clock::{self, Micros, Millis};
use crate::key::{Client, Id};
use crate::stats::Traffic;
use fault::Fault;
use parking_lot::Mutex;
use router::Router;
use serde::Serialize;
use settings::Settings;
use std::future::poll_fn;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Poll;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

/// An operation on its way to Redis.
pub struct Job {
    op: Op,
    client: Client,
    /// When it was asked for. Its deadline is one timeout later.
    since: Micros,
    /// The time by which its buckets were named when its node was chosen.
    named: Millis,
    /// How often Redis has sent it back without running it.
    bounces: u8,
    /// It follows an ASK, to a node that is importing its slot.
    asking: bool,
    /// Its time ran out after it was sent. It is kept only to read past its part of the reply.
    answered: bool,
}

impl Job {
    pub fn new(op: Op, client: Client, now: Micros) -> Self {
        Self { op, client, since: now, named: 0, bounces: 0, asking: false, answered: false }
    }

    pub fn client_of(&self, id: Id) -> Option<Client> {
        (self.op.id == id).then(|| Client::from_slice(&self.client))
    }
}

pub struct Finished {
    pub op: Op,
    pub outcome: Outcome,
    pub at: Micros,
}

#[derive(Debug, Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Event {
    Down(Fault),
    #[serde(rename_all = "camelCase")]
    Up {
        server: String,
        down_ms: Millis,
    },
    /// One key holds something that cannot be counted in.
    Key(Fault),
}

/// The runtime of the process's one I/O thread, which starts with the first Redis store.
fn runtime() -> io::Result<Handle> {
    static RUNTIME: Mutex<Option<Handle>> = Mutex::new(None);
    let mut running = RUNTIME.lock();
    if let Some(handle) = &*running {
        return Ok(handle.clone());
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    let run = move || runtime.block_on(std::future::pending::<()>());
    std::thread::Builder::new().name("rate-limit-io".into()).spawn(run)?;
    Ok(running.insert(handle).clone())
}

/// Dropping it closes every connection.
pub struct Redis {
    router: Arc<Mutex<Router>>,
    hash_keys: bool,
    _driver: AbortOnDropHandle<()>,
}

impl Redis {
    /// `ring` is called from the I/O thread when `exchange` has something to give, once until it is taken.
    pub fn start(settings: Settings, ring: impl Fn() + Send + 'static) -> io::Result<Self> {
        let (runtime, hash_keys) = (runtime()?, settings.hash_keys);
        let router = Arc::new(Mutex::new(Router::new(settings, runtime.clone())));
        let driven = router.clone();
        let driver = runtime.spawn(poll_fn(move |cx| {
            let mut router = driven.lock();
            if catch_unwind(AssertUnwindSafe(|| router.poll(cx, clock::now()))).is_err() {
                router.restart();
            }
            let due = router.should_ring();
            drop(router);
            if due {
                ring();
            }
            Poll::Pending
        }));
        Ok(Self { router, hash_keys, _driver: AbortOnDropHandle::new(driver) })
    }

    pub fn hash_keys(&self) -> bool {
        self.hash_keys
    }

    /// Takes `jobs`, and appends all that has finished or happened since the last exchange.
    pub fn exchange(&self, jobs: &mut Vec<Job>, finished: &mut Vec<Finished>, events: &mut Vec<Event>) {
        // Limiters never share a key, so grouping them changes no outcome, and sends each policy once.
        jobs.sort_by_key(|job| job.op.limiter.scope.id);
        let mut router = self.router.lock();
        router.submit(jobs);
        router.take(finished, events);
    }

    pub fn traffic(&self) -> Traffic {
        self.router.lock().traffic()
    }
}

//! Counts in Redis: one server, a cluster, or the primary that sentinels name.
//!
//! The [`Dispatcher`](dispatcher::Dispatcher) decides and the [`Driver`] does the I/O, both behind one lock. The JS
//! thread takes it to hand over a batch, and writes that to the socket itself. One thread for the whole process reads
//! the replies and watches the deadlines, so a blocked event loop delays neither.

mod accounts;
mod activity;
pub mod calls;
mod clients;
pub mod codec;
mod connection;
pub mod discovery;
pub mod dispatcher;
mod driver;
pub mod endpoint;
pub mod fault;
pub mod job;
pub mod outcomes;
pub mod password;
mod plan;
mod rules;
pub mod scan;
pub mod script;
pub mod settings;
pub mod shape;
mod shard_probe;

use super::call::Call;
use super::{Finished, Store};
use crate::clock::{self, Micros};
use crate::command::Request;
use crate::event::Event;
use crate::key::{Digests, Subject};
use crate::stats::Traffic;
use dispatcher::Health;
use driver::Driver;
use job::Work;
use outcomes::Outcomes;
use parking_lot::Mutex;
use settings::Settings;
use std::future::poll_fn;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Poll;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

const MAX_SPARE: usize = 4096;

type Requests = Vec<Box<Request>>;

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
    driver: Arc<Mutex<Driver>>,
    /// Set under the lock, and read without it.
    has_output: Arc<AtomicBool>,
    hash_keys: bool,
    digests: Digests,
    health: Health,
    submitted: Requests,
    calls: Vec<Call>,
    /// Until then, `submitted` has only charges, which stay.
    is_hurried: bool,
    /// Finished requests, to be filled in again. That costs less than making one, and moving it from queue to queue.
    spare: Requests,
    finished: Outcomes,
    _task: AbortOnDropHandle<()>,
}

fn drive(driver: &mut Driver, mut submitted: impl Iterator<Item = Work>, now: Micros) {
    let turn = || {
        driver.dispatcher.advance(now);
        submitted.by_ref().for_each(|work| driver.dispatcher.submit(work));
        driver.run(now);
    };
    if catch_unwind(AssertUnwindSafe(turn)).is_err() {
        submitted.for_each(|work| driver.dispatcher.refuse(work));
        driver.restart();
    }
}

impl Redis {
    /// `notify` is called from the I/O thread when `exchange` has something to give, once until that is taken.
    pub fn start(settings: Settings, notify: impl Fn() + Send + 'static) -> io::Result<Self> {
        let (runtime, hash_keys) = (runtime()?, settings.hash_keys);
        let driver = Arc::new(Mutex::new(Driver::new(Arc::new(settings), runtime.clone())));
        let has_output = Arc::new(AtomicBool::new(false));
        let (shared, flag) = (driver.clone(), has_output.clone());
        let task = runtime.spawn(tokio::task::unconstrained(poll_fn(move |cx| {
            let mut driver = shared.lock();
            driver.task.register(cx.waker());
            drive(&mut driver, std::iter::empty(), clock::now());
            let is_news = driver.dispatcher.has_output() && !flag.swap(true, Relaxed);
            drop(driver);
            if is_news {
                notify();
            }
            Poll::Pending
        })));
        Ok(Self {
            driver,
            has_output,
            hash_keys,
            digests: Digests::default(),
            health: Health::default(),
            calls: Vec::new(),
            submitted: Vec::new(),
            is_hurried: false,
            spare: Vec::new(),
            finished: Outcomes::default(),
            _task: AbortOnDropHandle::new(task),
        })
    }
}

impl Store for Redis {
    #[inline]
    fn name_client(&mut self, request: &mut Request, subject: Subject) {
        self.digests.write(&mut request.client, request.id, subject, self.hash_keys);
    }

    fn submit(&mut self, request: &Request, _: Micros, _: &mut dyn FnMut(Finished)) {
        self.is_hurried |= !request.command.is_charge();
        let spare = self.spare.pop().map(|mut spare| {
            spare.copy_from(request);
            spare
        });
        self.submitted.push(spare.unwrap_or_else(|| Box::new(request.clone())));
    }

    fn exchange(&mut self, now: Micros, events: &mut Vec<Event>, finish: &mut dyn FnMut(Finished)) -> bool {
        let sends = std::mem::take(&mut self.is_hurried) && self.submitted.len() + self.calls.len() > 0;
        if sends {
            // Limiters of different names never share a key, so grouping them changes no outcome, and sends each policy once.
            self.submitted.sort_by_key(|request| request.limiter.scope.name_id);
        }
        let mut driver = self.driver.lock();
        if sends {
            let requests = self.submitted.drain(..).map(Work::Request);
            drive(
                &mut driver,
                requests.chain(self.calls.drain(..).map(|call| Work::Call(Box::new(call)))),
                now,
            );
        }
        let links_changed = driver.dispatcher.take_output(&mut self.finished, events);
        self.health = driver.dispatcher.health();
        self.has_output.store(false, Relaxed);
        drop(driver);
        // Each is taken out first. If `finish` panics, the next exchange goes on with the one after it.
        while let Some(outcome) = self.finished.pop() {
            finish(outcome.lend());
            self.spare.push(outcome.request);
        }
        self.spare.truncate(MAX_SPARE);
        links_changed
    }

    fn hurry(&mut self) {
        self.is_hurried = true;
    }

    fn has_news(&self) -> bool {
        self.has_output.load(Relaxed) || !self.finished.is_empty()
    }

    fn call(&mut self, call: Call, _: Micros) {
        self.is_hurried = true;
        self.calls.push(call);
    }

    fn clock_offset(&self) -> i64 {
        self.health.clock_offset
    }

    fn is_keeping_up(&self) -> bool {
        self.health.is_keeping_up
    }

    fn compares_rules(&self) -> bool {
        self.health.is_single
    }

    fn traffic(&self) -> Traffic {
        self.driver.lock().dispatcher.traffic()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::{Command, OnRefusal, OnStoreError, Purpose, Settlement};
    use crate::policy::{Claim, Policy};
    use crate::testing::limiter;

    /// Submits the commands to a store whose server never answers, and returns the tickets in the order of finishing.
    fn finished(commands: Vec<Command>, panics_at: Option<u64>) -> Vec<u64> {
        let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let urls = [server.local_addr().unwrap().to_string()];
        let options = serde_json::json!({ "urls": urls, "topology": "single", "prefix": "rl", "timeout": 20, "hashKeys": false });
        let (wake, woken) = std::sync::mpsc::channel();
        let settings = Settings::new(serde_json::from_value(options).unwrap(), None).unwrap();
        let mut store = Redis::start(settings, move || _ = wake.send(())).unwrap();
        let (log, count) =
            (limiter(Policy::from_label("1m.sl").unwrap(), OnStoreError::Deny), commands.len());
        for (ticket, command) in (0..).zip(commands) {
            store.submit(&Request::new(ticket, log.clone(), ticket, command), clock::now(), &mut |_| ());
        }
        let mut tickets = Vec::new();
        let mut exchange = |store: &mut Redis| {
            let mut finish = |finished: Finished| {
                tickets.push(finished.request.ticket);
                assert_ne!(Some(finished.request.ticket), panics_at);
            };
            let _ =
                catch_unwind(AssertUnwindSafe(|| store.exchange(clock::now(), &mut Vec::new(), &mut finish)));
            tickets.len()
        };
        while exchange(&mut store) < count {
            let is_news = store.has_news() || woken.recv_timeout(std::time::Duration::from_secs(20)).is_ok();
            assert!(is_news, "a request never finished");
        }
        exchange(&mut store);
        tickets.sort();
        tickets
    }

    fn check() -> Command {
        Command::Acquire([Claim { cost: 1, max: 5 }][..].into(), OnRefusal::Lock)
    }

    #[test]
    fn each_request_finishes_once_after_a_panic_in_the_callers_code() {
        assert_eq!(finished(vec![check(), check(), check()], Some(1)), [0, 1, 2]);
    }

    #[test]
    fn each_request_finishes_once_after_a_panic_in_the_dispatcher() {
        // It has no tiers, so weighing it panics.
        let malformed = Command::Settle(Box::new(Settlement::empty(0, Purpose::Correction)));
        assert_eq!(finished(vec![check(), malformed, check()], None), [0, 1, 2]);
    }
}

//! What the nodes of one store share: its settings, its clock, and where their results go.

use super::fault::Fault;
use super::script::{Verdict, Writer};
use super::settings::{Place, Settings};
use super::{Event, Finished, Job};
use crate::clock::{self, Micros, Millis};
use crate::stats::Histogram;
use crate::store::{Outcome, Undone};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

/// Events that wait for a blocked event loop. Later ones are dropped.
const MAX_EVENTS: usize = 64;
/// A bad key is reported at most this often.
const KEY_FAULT_EVERY: Micros = 60_000_000;

/// Why Redis sent a job back. Each proves that it did not run.
#[derive(Clone)]
pub enum Bounce {
    /// A stale bucket, an unknown script, or a node that has left.
    Again,
    Later,
    CrossSlot,
    Moved(usize, Place),
    Ask(Place),
}

pub struct Shared {
    pub settings: Arc<Settings>,
    pub runtime: Handle,
    /// Wakes the store's task on the I/O thread.
    pub waker: Waker,
    pub now: Micros,
    /// Redis's time when it ran the last call, less ours when we sent it.
    offset: i64,
    /// A call may hold only one client's keys, because Redis is sharded.
    pub split: bool,
    /// Something suggests that the servers have changed.
    pub doubt: bool,
    pub finished: Vec<Finished>,
    pub bounced: Vec<(Job, Bounce)>,
    pub events: Vec<Event>,
    key_fault_at: Micros,
    pub batch_size: Histogram,
    pub latency: Histogram,
    pub writer: Writer,
    pub verdicts: Vec<Verdict>,
}

impl Shared {
    pub fn new(settings: Arc<Settings>, runtime: Handle) -> Self {
        Self {
            settings,
            runtime,
            waker: Waker::noop().clone(),
            now: clock::now(),
            offset: 0,
            split: false,
            doubt: false,
            finished: Vec::new(),
            bounced: Vec::new(),
            events: Vec::new(),
            key_fault_at: 0,
            batch_size: Histogram::default(),
            latency: Histogram::default(),
            writer: Writer::default(),
            verdicts: Vec::new(),
        }
    }

    /// What Redis's clock is likely to show when a call that is sent now runs.
    pub fn redis_time(&self) -> Millis {
        clock::millis(self.now.saturating_add_signed(self.offset))
    }

    pub fn set_redis_time(&mut self, time: Millis, sent_at: Micros) {
        self.offset = (time as i64).saturating_mul(1000).saturating_add(500) - sent_at as i64;
    }

    /// How often deadlines are looked at while anything is pending.
    pub fn tick(&self) -> Micros {
        (self.settings.timeout / 20).clamp(1000, 10_000)
    }

    /// Whether a timeout from `since` could pass before the next tick is over.
    pub fn is_late(&self, since: Micros) -> bool {
        self.now + self.tick() * 3 / 2 >= since + self.settings.timeout
    }

    #[inline]
    pub fn finish(&mut self, job: Job, outcome: Outcome) {
        if !job.answered {
            self.finished.push(Finished { op: job.op, outcome, at: self.now });
        }
    }

    /// Answers a job that has to stay where it is.
    pub fn abandon(&mut self, job: &mut Job, why: Undone) {
        job.answered = true;
        self.finished.push(Finished { op: job.op.clone(), outcome: Err(why), at: self.now });
    }

    pub fn give_up(&mut self, jobs: impl IntoIterator<Item = Job>, why: Undone) {
        jobs.into_iter().for_each(|job| self.finish(job, Err(why)));
    }

    pub fn report(&mut self, event: Event) {
        if self.events.len() < MAX_EVENTS {
            self.events.push(event);
        }
    }

    pub fn report_key(&mut self, fault: Fault) {
        if self.now >= self.key_fault_at + KEY_FAULT_EVERY {
            self.key_fault_at = self.now;
            self.report(Event::Key(fault));
        }
    }

    /// Runs `work` on the I/O thread after `pause`. Dropping the handle ends it.
    pub fn spawn<T: Send + 'static>(
        &self,
        pause: Duration,
        work: impl Future<Output = T> + Send + 'static,
    ) -> AbortOnDropHandle<T> {
        self.waker.wake_by_ref();
        AbortOnDropHandle::new(self.runtime.spawn(async move {
            if !pause.is_zero() {
                tokio::time::sleep(pause).await;
            }
            work.await
        }))
    }
}

/// The start and the end of one server's outage, each reported once.
#[derive(Default)]
pub struct Outage {
    since: Option<(Micros, Fault)>,
}

impl Outage {
    pub fn fault(&self) -> Option<&Fault> {
        self.since.as_ref().map(|(_, fault)| fault)
    }

    pub fn begin(&mut self, fault: Fault, shared: &mut Shared) {
        use super::fault::Cause::{Acl, Certificate, Password};
        match &mut self.since {
            None => self.since = Some((shared.now, fault.clone())),
            // These need a person, so one that turns up during an outage is news.
            Some((_, known))
                if [Password, Acl, Certificate].contains(&fault.cause) && known.cause != fault.cause =>
            {
                *known = fault.clone();
            }
            Some(_) => return,
        }
        shared.report(Event::Down(fault));
    }

    #[inline]
    pub fn end(&mut self, shared: &mut Shared) {
        if let Some((since, fault)) = self.since.take() {
            shared.report(Event::Up {
                server: fault.server,
                down_ms: clock::millis(shared.now.saturating_sub(since)),
            });
        }
    }
}

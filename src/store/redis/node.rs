//! One server: its connection, its breaker, and the jobs that wait for it.

use super::Job;
use super::discovery::{SLOTS, announced};
use super::fault::{Cause, Fault};
use super::link::{Link, error_text};
use super::probe::{Probed, probe};
use super::script::{self, CALL_JOBS, CALL_WEIGHT, Known, Reply, Verdict};
use super::settings::Endpoint;
use super::shared::{Bounce, Outage, Shared};
use crate::clock::{self, Micros};
use crate::store::{Action, Done, Undone};
use futures_util::FutureExt;
use redis::{ServerError, Value};
use std::collections::VecDeque;
use std::task::{Context, Poll};
use std::time::Duration;
use tokio_util::task::AbortOnDropHandle;

/// The pause between attempts to reach a server that is down.
pub const PROBE_PAUSE: Duration = Duration::from_millis(250);
/// While a call this young is out, new jobs wait for its reply and then leave together. A server that is
/// further away than this gets every batch at once, since waiting would add a round trip.
const GATHER: Micros = 500;
/// Enough clients to be worth a call of their own while another is out, which keeps Redis and JS busy at once.
const ENOUGH_TO_SEND: usize = 32;
/// The weight that may be written and not yet answered, a few milliseconds of Redis's time. The rest waits
/// here, where it can still be refused uncounted.
const MAX_SENT_WEIGHT: usize = 36 * CALL_WEIGHT;

enum State {
    /// No connection, and no sign of trouble. The next job opens one.
    Idle,
    /// Jobs wait for it.
    Connecting(AbortOnDropHandle<Probed>),
    Open(Box<Link>),
    /// The breaker is open: jobs are given up at once, while this probes in the background.
    Down(AbortOnDropHandle<Probed>),
}

enum Call {
    Asking,
    Script { jobs: usize, weight: usize, sent_at: Micros },
}

pub struct Node {
    pub endpoint: Endpoint,
    /// It serves no slot, so it is dropped when it has nothing left to do.
    pub retired: bool,
    pub outage: Outage,
    state: State,
    waiting: VecDeque<Job>,
    sent: VecDeque<Job>,
    calls: VecDeque<Call>,
    known: Known,
    last_sent: Micros,
    last_reply: Micros,
    sent_weight: usize,
    /// When jobs last had to wait because too much was out.
    saturated_at: Micros,
}

/// The first `count` jobs as one slice.
fn front(jobs: &mut VecDeque<Job>, count: usize) -> &[Job] {
    if jobs.as_slices().0.len() < count {
        jobs.make_contiguous();
    }
    &jobs.as_slices().0[..count]
}

impl Node {
    pub fn new(endpoint: Endpoint, shared: &Shared) -> Self {
        let mut node = Self {
            endpoint,
            retired: false,
            outage: Outage::default(),
            state: State::Idle,
            waiting: VecDeque::new(),
            sent: VecDeque::new(),
            calls: VecDeque::new(),
            known: Known::default(),
            last_sent: 0,
            last_reply: 0,
            sent_weight: 0,
            saturated_at: 0,
        };
        node.state = State::Connecting(node.connect(Duration::ZERO, shared));
        node
    }

    fn connect(&self, pause: Duration, shared: &Shared) -> AbortOnDropHandle<Probed> {
        shared.spawn(pause, probe(self.endpoint.clone(), shared.settings.clone()))
    }

    pub fn is_busy(&self) -> bool {
        !self.waiting.is_empty() || !self.calls.is_empty()
    }

    pub fn is_connecting(&self) -> bool {
        matches!(self.state, State::Connecting(_))
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.state, State::Idle)
    }

    #[inline]
    pub fn push(&mut self, job: Job, shared: &mut Shared) {
        match self.state {
            State::Down(_) => return shared.finish(job, Err(Undone::Outage)),
            State::Idle => self.state = State::Connecting(self.connect(Duration::ZERO, shared)),
            State::Connecting(_) | State::Open(_) => {}
        }
        self.waiting.push_back(job);
    }

    /// Sends the jobs that have not left to whichever node now serves them.
    pub fn hand_back(&mut self, shared: &mut Shared) {
        shared.bounced.extend(self.waiting.drain(..).map(|job| (job, Bounce::Again)));
    }

    /// Writes the waiting jobs that should leave now.
    pub fn send(&mut self, shared: &mut Shared) {
        let State::Open(link) = &mut self.state else { return };
        let gathering = !self.calls.is_empty() && shared.now < self.last_sent + GATHER;
        let due = !gathering || is_worth_a_call(&self.waiting);
        while due && !self.waiting.is_empty() {
            if self.sent_weight >= MAX_SENT_WEIGHT {
                self.saturated_at = shared.now;
                break;
            }
            let count = self.waiting.len().min(CALL_JOBS);
            let (jobs, weight) = next_call(front(&mut self.waiting, count), shared.split);
            if jobs[0].asking {
                link.buffer().extend_from_slice(b"*1\r\n$6\r\nASKING\r\n");
                self.calls.push_back(Call::Asking);
            }
            let named = if shared.split { jobs[0].named } else { shared.redis_time() };
            shared.writer.write(link.buffer(), jobs, &shared.settings.prefix, named, &mut self.known);
            let jobs = jobs.len();
            shared.batch_size.record(jobs as u64);
            self.calls.push_back(Call::Script { jobs, weight, sent_at: shared.now });
            self.sent_weight += weight;
            self.sent.extend(self.waiting.drain(..jobs));
            self.last_sent = shared.now;
        }
        if let Err(fault) = link.flush(&mut Context::from_waker(&shared.waker)) {
            self.lose_link(fault, shared);
        }
    }

    /// Takes in a finished attempt to connect, and every reply that has come.
    pub fn poll(&mut self, cx: &mut Context, shared: &mut Shared) {
        loop {
            match &mut self.state {
                State::Idle => return,
                State::Connecting(attempt) | State::Down(attempt) => match attempt.poll_unpin(cx) {
                    Poll::Pending => return,
                    Poll::Ready(probed) => {
                        let ended = |error| Err(Fault::new(Cause::Unreachable, &self.endpoint, error));
                        self.connected(probed.unwrap_or_else(ended), shared)
                    }
                },
                State::Open(link) => match link.poll_reply(cx) {
                    Poll::Pending => return,
                    Poll::Ready(Err(fault)) => self.lose_link(fault, shared),
                    Poll::Ready(Ok(reply)) => {
                        if let Err(fault) = self.receive(reply, shared) {
                            self.trip(fault, shared);
                        }
                    }
                },
            }
        }
    }

    fn connected(&mut self, probed: Probed, shared: &mut Shared) {
        match probed {
            Ok((link, time, sent_at)) => {
                shared.set_redis_time(time, sent_at);
                (self.state, self.known) = (State::Open(Box::new(link)), Known::default());
                if self.outage.fault().is_some_and(|fault| !fault.cause.passes_a_probe()) {
                    self.outage.end(shared);
                }
            }
            Err(fault) => self.trip(fault, shared),
        }
    }

    /// What was sent may have run, so it is given up. What was not can wait for a new connection.
    fn lose_link(&mut self, fault: Fault, shared: &mut Shared) {
        if !self.sent.is_empty() {
            self.outage.begin(fault, shared);
        }
        self.give_up_sent(shared);
        self.state = match self.waiting.is_empty() && self.outage.fault().is_none() {
            true => State::Idle,
            false => State::Connecting(self.connect(Duration::ZERO, shared)),
        };
    }

    fn give_up_sent(&mut self, shared: &mut Shared) {
        self.calls.clear();
        self.sent_weight = 0;
        shared.give_up(self.sent.drain(..), Undone::Outage);
        shared.doubt = true;
    }

    /// Opens the breaker.
    pub fn trip(&mut self, fault: Fault, shared: &mut Shared) {
        self.outage.begin(fault, shared);
        self.give_up_sent(shared);
        shared.give_up(self.waiting.drain(..), Undone::Outage);
        self.state = State::Down(match std::mem::replace(&mut self.state, State::Idle) {
            State::Connecting(attempt) if !attempt.is_finished() => attempt,
            _ => self.connect(PROBE_PAUSE, shared),
        });
        shared.waker.wake_by_ref();
    }

    /// Answers the jobs whose time is up, and opens the breaker if the server is to blame. A server that is
    /// answering a backlog is not: those jobs are refused, so that a flood never earns a local budget.
    pub fn expire(&mut self, shared: &mut Shared) {
        let (now, half) = (shared.now, shared.settings.timeout / 2);
        let backlog = now < self.saturated_at + 2 * half && now < self.last_reply + half;
        let held = self.waiting.iter().take_while(|job| backlog && now >= job.since + half).count();
        shared.give_up(self.waiting.drain(..held), Undone::Overload);

        let late = |job: &Job, shared: &Shared| !job.answered && shared.is_late(job.since);
        if !self.sent.iter().chain(&self.waiting).any(|job| late(job, shared)) {
            return;
        }
        let slow = |call: &Call| match *call {
            Call::Script { sent_at, .. } => {
                shared.is_late(sent_at) || now >= sent_at.max(self.last_reply) + half
            }
            Call::Asking => false,
        };
        if !backlog && (self.is_connecting() || self.calls.iter().any(slow)) {
            let detail = format!("waited {} ms", clock::millis(shared.settings.timeout));
            return self.trip(Fault::new(Cause::Timeout, &self.endpoint, detail), shared);
        }
        for job in self.sent.iter_mut().chain(&mut self.waiting) {
            if late(job, shared) {
                shared.abandon(job, if backlog { Undone::Overload } else { Undone::Outage });
            }
        }
        self.waiting.retain(|job| !job.answered);
    }

    fn receive(&mut self, reply: Value, shared: &mut Shared) -> Result<(), Fault> {
        let strange = |endpoint| Fault::new(Cause::Refused, endpoint, "the reply is not the script's");
        self.last_reply = shared.now;
        let (count, sent_at) = match self.calls.pop_front() {
            Some(Call::Script { jobs, weight, sent_at }) => {
                self.sent_weight -= weight;
                (jobs, sent_at)
            }
            Some(Call::Asking) => return Ok(()),
            None => return Err(strange(&self.endpoint)),
        };
        if let Value::ServerError(error) = &reply {
            let bounce =
                self.bounce(error).ok_or_else(|| Fault::of_reply(&self.endpoint, &error_text(error)))?;
            shared.bounced.extend(self.sent.drain(..count).map(|job| (job, bounce.clone())));
            return Ok(());
        }
        let mut reply = Reply::new(reply).ok_or_else(|| strange(&self.endpoint))?;
        let mut verdicts = std::mem::take(&mut shared.verdicts);
        reply.read(front(&mut self.sent, count), &mut verdicts).ok_or_else(|| strange(&self.endpoint))?;
        shared.set_redis_time(reply.now, sent_at);
        shared.latency.record(shared.now.saturating_sub(sent_at));
        let (mut wrote, mut failure) = (false, None);
        for (job, verdict) in self.sent.drain(..count).zip(verdicts.drain(..)) {
            match verdict {
                Verdict::Done(done) => {
                    let charged = job.op.action == Action::Consume && job.op.amount > 0;
                    wrote |= charged && matches!(done, Done::Checked { admitted: true, .. });
                    shared.finish(job, Ok(done));
                }
                Verdict::Stale => shared.bounced.push((job, Bounce::Again)),
                Verdict::Failed(text) => {
                    let fault = Fault::of_reply(&self.endpoint, &text);
                    match Cause::of_reply(&text) {
                        Some(_) => failure = Some(fault),
                        None => shared.report_key(fault),
                    }
                    shared.finish(job, Err(Undone::Outage));
                }
            }
        }
        shared.verdicts = verdicts;
        if wrote && failure.is_none() {
            self.outage.end(shared);
        }
        failure.map_or(Ok(()), Err)
    }

    /// The only errors after which a call may be sent again.
    fn bounce(&mut self, error: &ServerError) -> Option<Bounce> {
        let target = || {
            let (slot, address) = error.details()?.split_once(' ')?;
            let (host, port) = address.rsplit_once(':')?;
            let slot = slot.parse().ok().filter(|slot| *slot < SLOTS)?;
            Some((slot, announced(host, port.parse().ok()?, &self.endpoint.place)))
        };
        match error.code() {
            "MOVED" => target().map(|(slot, place)| Bounce::Moved(slot, place)),
            "ASK" => target().map(|(_, place)| Bounce::Ask(place)),
            "TRYAGAIN" => Some(Bounce::Later),
            "CROSSSLOT" => Some(Bounce::CrossSlot),
            "NOSCRIPT" => {
                self.known = Known::default();
                Some(Bounce::Again)
            }
            _ => None,
        }
    }
}

/// A run of checks on one client is no work for Redis to start on, so it is left to grow.
fn is_worth_a_call(jobs: &VecDeque<Job>) -> bool {
    let changes = jobs.iter().zip(jobs.iter().skip(1)).filter(|(a, b)| a.op.id != b.op.id);
    jobs.len() >= CALL_JOBS || changes.take(ENOUGH_TO_SEND).count() + 1 >= ENOUGH_TO_SEND
}

/// The first of `jobs` that make one call, and their weight: what fits, or one entry where Redis is sharded.
fn next_call(jobs: &[Job], split: bool) -> (&[Job], usize) {
    let (mut count, mut total) = (1, script::weight(&jobs[0].op));
    for job in &jobs[1..] {
        let alike = || script::merges(&jobs[0], job) && job.asking == jobs[0].asking;
        let heavier = total + script::weight_after(&jobs[count - 1], job);
        if heavier > CALL_WEIGHT || (split && !alike()) {
            break;
        }
        (count, total) = (count + 1, heavier);
    }
    // A call of its own costs Redis as much as a few checks in a batch.
    (&jobs[..count], total + 2)
}

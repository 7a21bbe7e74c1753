//! Answers every request. It does no I/O: requests and the time go in, and answers and the next deadline come out.
//!
//! All that this process knows of a key is in that key's [`Record`]. Every request, reply and timer goes through it. A
//! record acts only on its [`Context`], where it leaves answers, requests for the store, and timers.

mod changes;
mod checks;
mod context;
mod estimates;
mod holds;
mod leases;
mod line;
mod queue;
mod quotas;
mod record;
mod refusals;
mod rulebook;
mod rules;
mod turns;
mod waiting;

use crate::activity::Activity;
use crate::clock::Micros;
use crate::command::{Command, Errand, Locking, Reply, Request, Sender};
use crate::decision::Cause;
use crate::key::{Id, Subject};
use crate::stats::Stats;
use crate::store::redis::fault::Fault;
use crate::store::{Event, Failure, Finished, LocalStore, Store};
pub use context::{Answers, Now, Verdict, figures};
use context::{Context, Timer};
use record::{Record, Records};
use rulebook::Rulebook;

/// Checks that may wait for a remote store at once. It is more than Redis answers within the default timeout.
pub const MAX_PENDING: usize = 100_000;
pub const MAX_WAITERS_OF_KEY: usize = 10_000;
pub const MAX_WAITERS: usize = 100_000;

/// An engine lives on its JS thread. Only the Redis store behind it has another.
pub struct Engine<A> {
    store: Box<dyn Store>,
    records: Records,
    cx: Context<A>,
}

impl<A: Answers + 'static> Engine<A> {
    /// A store that can fail needs a `local` one to stand in for it. `process` is a random number below 2^52.
    pub fn new(store: Box<dyn Store>, local: Option<Box<dyn LocalStore>>, process: u64, answers: A) -> Self {
        Self { store, records: Records::new(), cx: Context::new(local, process, answers) }
    }

    /// Has it read the rules under these keys: the version's and the list's.
    pub fn read_rules_from(&mut self, keys: [String; 2]) {
        self.cx.rules = Rulebook::new(Some(keys));
    }

    pub fn count_activity(&mut self) {
        self.cx.activity = Activity::new(true);
    }

    /// Answers and events to take, and what the engine waits for.
    pub fn context(&mut self) -> &mut Context<A> {
        &mut self.cx
    }

    /// False for a check that can only join a batch. The time of the batch will do for it, which saves reading a clock.
    #[inline]
    pub fn needs_time(&self, request: &Request) -> bool {
        !(self.cx.has_unsent
            && is_plain_check(request)
            && request.limiter.overshoot == 0
            && self.records.is_empty()
            && self.cx.pending < MAX_PENDING)
    }

    /// Answers the request within the call if it can. Otherwise it leaves with the next `exchange`.
    #[inline]
    pub fn submit(&mut self, request: &mut Request, subject: Subject, now: Now) {
        self.begin(request, now);
        if self.is_ruled(request, subject, false) {
            return self.catch_up();
        }
        if !is_plain_check(request) {
            self.prepare(request, subject);
            self.visit(request.id, |record, cx| record.submit(request, cx));
            return self.run();
        }
        self.cx.stamp(request);
        if !self.cx.is_remote() {
            self.store.submit(request, now.store, &mut |finished| self.cx.answer_plainly(&finished));
        } else if self.records.is_empty() && request.limiter.scope.is_bare
            || self.visit(request.id, |record, cx| record.check(request, cx))
        {
            self.store.name_client(request, subject);
            if request.limiter.overshoot == 0 || !self.estimate(request) {
                return self.send(request);
            }
        }
        self.catch_up();
    }

    /// A caller that is answered at once may not let the event loop turn, so replies must not wait for that.
    #[inline]
    fn catch_up(&mut self) {
        if self.store.has_news() || !self.cx.outbox.is_empty() {
            self.exchange(self.cx.now);
        }
    }

    /// Answers an acquire once there is room, or `timeout` from now. `number` names the waiter, and is higher than all before.
    pub fn wait(&mut self, request: &mut Request, subject: Subject, number: u64, timeout: Micros, now: Now) {
        self.begin(request, now);
        if self.is_ruled(request, subject, true) {
            return self.catch_up();
        }
        self.prepare(request, subject);
        match self.make_room_in_line(request) {
            true => self.visit(request.id, |record, cx| record.wait(request.clone(), number, timeout, cx)),
            false => self.cx.refuse_uncounted(request, Cause::LineFull),
        }
        self.run();
        self.watch_for_waiters();
    }

    /// When a bound is reached, whoever has the most in line is refused first. False if that is the newcomer.
    fn make_room_in_line(&mut self, request: &Request) -> bool {
        let own = self.cx.lines.get_priority(&request.id).copied().unwrap_or(0);
        let crowded = match self.cx.lines.peek() {
            Some((&id, &most)) if self.cx.waiters >= MAX_WAITERS => Some(id).filter(|_| most > own + 1),
            _ if own < MAX_WAITERS_OF_KEY => return true,
            _ => None,
        };
        let displaced = self.visit(crowded.unwrap_or(request.id), |record, cx| {
            record.line.as_mut()?.displace_for(request, cx)
        });
        displaced.inspect(|waiter| self.cx.refuse_uncounted(waiter, Cause::LineFull)).is_some()
    }

    /// Ends a wait with no decision. The others move up at the next `exchange`, since they may be about to leave too.
    pub fn leave(&mut self, id: Id, number: u64) {
        self.visit(id, |record, cx| record.abort(number, cx));
    }

    /// One of the key's provisional charges is final, or its refund has been submitted.
    pub fn confirm(&mut self, id: Id, now: Now) {
        self.cx.now = now;
        self.visit(id, |record, cx| record.confirm(cx));
        self.run();
    }

    /// Stops renewing a hold that nobody will release.
    pub fn abandon(&mut self, id: Id, hold: u64) {
        self.visit(id, |record, cx| record.holds.abandon(hold, cx));
    }

    /// Sends what was submitted, takes in what the store has finished, and does all that is due.
    pub fn exchange(&mut self, now: Now) {
        self.cx.now = now;
        loop {
            let (records, cx, mut events) = (&mut self.records, &mut self.cx, Vec::new());
            cx.has_unsent = false;
            let may_have_restarted =
                self.store.exchange(now.store, &mut events, &mut |finished| receive(records, finished, cx));
            if events.iter().any(|event| matches!(event, Event::Up { .. })) {
                cx.backlog.try_all();
                cx.rules.recover();
            }
            cx.events.append(&mut events);
            cx.take_offset(self.store.clock_offset());
            self.hear_appeals();
            if may_have_restarted {
                self.visit_all(|record, cx| record.holds.write_again(cx));
            }
            self.run();
            if !self.cx.has_unsent {
                break;
            }
        }
        if let Some(local) = &mut self.cx.local {
            local.take_events(&mut self.cx.events);
        }
    }

    /// It leaves with the next `exchange`, and its reply is an event. One that `is_awaited` keeps the process alive.
    pub fn start_errand(&mut self, errand: Errand, number: u64, is_awaited: bool) {
        self.cx.awaited_errands += usize::from(is_awaited);
        self.send_errand(&Request { hold: is_awaited.into(), ..errand.into_request(Sender::Caller, number) });
    }

    fn send_errand(&mut self, errand: &Request) {
        self.cx.has_unsent = true;
        self.store.submit(errand, self.cx.now.store, &mut |_| ());
    }

    /// This process has changed the rules. An `exchange` must follow.
    pub fn change_rules(&mut self, change: impl FnOnce(&mut Rulebook)) {
        change(&mut self.cx.rules);
        self.cx.set_timer(0, Timer::Rules, Micros::ZERO, 0);
    }

    /// Leaves an event for each limiter that has activity to tell.
    pub fn close_tallies(&mut self) {
        self.cx.activity.close(self.cx.clock_offset, &mut self.cx.events);
    }

    /// The first step of closing a handle, or all with `None`. A waiter whose check is in flight may still be admitted.
    pub fn end_waits(&mut self, handle: Option<u32>) {
        self.visit_all(|record, cx| record.end_waits(handle, cx));
    }

    /// The last step. Holds are left to their `ttl`, since their work may go on. The next `exchange` gives back all shares,
    /// and tries the late charges.
    pub fn close(&mut self, handle: u32) {
        self.cx.backlog.try_all();
        self.send_charges();
        self.visit_all(|record, cx| {
            record.holds.close(handle, cx);
            record.end_lease(cx);
        });
    }

    /// Whether Redis has yet to confirm the charge of an estimate.
    pub fn has_charges(&self) -> bool {
        self.cx.estimates.has_charges()
    }

    /// How many counters have late charges.
    pub fn late_charges(&self) -> usize {
        self.cx.backlog.len()
    }

    /// For when the process or the store ends. An event gives the total of the late charges that are left.
    pub fn give_up(&mut self) {
        self.visit_all(|record, cx| record.late.give_up(cx));
        self.cx.backlog.report(&mut self.cx.events);
    }

    /// Forgets every count that this process knows of. Waiters try again at the next `exchange`.
    pub fn clear(&mut self) {
        self.cx.cleared = self.cx.serial;
        self.store.forget();
        self.cx.local.iter_mut().for_each(|local| local.forget());
        self.records.forget_idle();
        self.cx.estimates.forget();
        self.cx.activity.close(0, &mut Vec::new());
        self.visit_all(Record::clear);
    }

    pub fn stats(&self) -> Stats {
        let mut traffic = self.store.traffic();
        traffic.local_keys += self.cx.local.as_ref().map_or(0, |local| local.traffic().local_keys);
        Stats { counts: self.cx.counts, traffic, pending: self.cx.pending }
    }

    /// How many keys have a record that is in use, and how many have one that may be forgotten.
    #[cfg(test)]
    pub fn sizes(&self) -> (usize, usize) {
        self.records.sizes()
    }

    /// Takes in the store's replies before a request with holds. If Redis has restarted, the holds that stand are then
    /// written again before a new one is taken. Replies can change the rules, so this must come before `is_ruled`.
    #[inline]
    fn begin(&mut self, request: &Request, now: Now) {
        self.cx.now = now;
        if !request.limiter.scope.is_bare && self.store.has_news() && request.policy().has_holds() {
            self.exchange(now);
        }
    }

    /// For a request that a record may keep.
    fn prepare(&mut self, request: &mut Request, subject: Subject) {
        self.store.name_client(request, subject);
        self.cx.stamp(request);
    }

    /// Sends what records have left in the outbox, runs the timers that are due, and sends late charges.
    fn run(&mut self) {
        loop {
            if let Some(request) = self.cx.outbox.pop_front() {
                self.send(&request);
            } else if let Some((id, timer)) = self.cx.due_timer() {
                match timer {
                    Timer::Rules => self.review_rules(),
                    Timer::Charges => self.send_charges(),
                    _ => self.visit(id, |record, cx| record.on_timer(timer, cx)),
                }
            } else if let Some((id, counter)) = self.cx.backlog.next() {
                self.visit(id, |record, cx| record.send_late(counter, cx));
            } else {
                return;
            }
        }
    }

    #[inline]
    fn send(&mut self, request: &Request) {
        if request.command.errand().is_some() {
            return self.send_errand(request);
        }
        let (records, cx) = (&mut self.records, &mut self.cx);
        cx.pending += 1;
        if request.limiter.overshoot > 0 {
            cx.estimates.sent(request, cx.now.store.millis());
        }
        if cx.pending > MAX_PENDING && request.command.is_check() {
            let shed =
                Finished { request, outcome: Err(Failure::Overload), at: cx.now.store, may_have_run: false };
            return deliver(records, shed, cx);
        }
        cx.has_unsent = cx.is_remote();
        self.store.submit(request, cx.now.store, &mut |finished| receive(records, finished, cx));
    }

    #[inline]
    fn visit<R>(&mut self, id: Id, work: impl FnOnce(&mut Record, &mut Context) -> R) -> R {
        self.records.visit(id, self.cx.now.store.millis(), |record| work(record, &mut self.cx))
    }

    fn visit_all(&mut self, work: impl Fn(&mut Record, &mut Context)) {
        self.records.in_use().into_iter().for_each(|id| self.visit(id, &work));
    }
}

/// No record keeps a copy of such a request.
#[inline]
fn is_plain_check(request: &Request) -> bool {
    matches!(request.command, Command::Acquire(..))
        && request.locking != Locking::Provisional
        && (request.limiter.scope.is_bare || !request.policy().has_holds())
}

/// It leaves nothing to remember, so it needs no blank record.
#[inline]
fn is_bare_admission(&Finished { request, outcome, .. }: &Finished) -> bool {
    matches!(outcome, Ok(Reply::Acquire { admitted: true, .. }))
        && request.sender == Sender::Caller
        && request.limiter.scope.is_bare
        && !request.limiter.leases
}

#[inline(always)]
fn receive(records: &mut Records, finished: Finished, cx: &mut Context) {
    if let Some(errand) = finished.request.command.errand() {
        end_errand(errand, &finished, cx);
    } else if cx.rules.holds_replies() || !cx.appeals.held.is_empty() {
        cx.appeals.held.push(finished.keep());
    } else if finished.request.case.is_some()
        && let Some(request) = rules::appeal(&finished, cx)
    {
        match request.command {
            Command::Acquire(..) => deliver(records, Finished { request: &request, ..finished }, cx),
            _ => cx.pending -= 1,
        }
    } else {
        deliver(records, finished, cx);
    }
}

#[inline(always)]
fn deliver(records: &mut Records, finished: Finished, cx: &mut Context) {
    let (request, now) = (finished.request, cx.now.store.millis());
    cx.pending -= 1;
    if request.limiter.overshoot > 0 {
        let time = cx.store_time();
        cx.estimates.finished(&finished, now, time);
    }
    if records.is_empty() && is_bare_admission(&finished) {
        cx.answer_plainly(&finished);
    } else if !request.command.is_charge() {
        records.visit(request.id, now, |record| record.receive(&finished, cx));
    } else if finished.outcome.is_err() && !finished.may_have_run {
        records.visit(request.id, now, |record| record.charge_later(request, cx));
    }
}

#[cold]
fn end_errand(
    errand: &Errand,
    &Finished { request, outcome, at, may_have_run }: &Finished,
    cx: &mut Context,
) {
    let reply = outcome.ok().and_then(|_| errand.reply.lock().take());
    if request.sender == Sender::Engine {
        return cx.outbox.extend(cx.rules.take(errand, reply, at, &mut cx.events));
    }
    cx.awaited_errands -= request.hold as usize;
    let (reply, fault) = (
        reply.as_ref().and_then(|reply| reply.as_ref().ok().map(const_hex::encode)),
        reply.and_then(Result::err),
    );
    // A server that will not write says so at a script's first write. A proxy's own error says nothing.
    let is_rejected = fault.as_ref().is_some_and(Fault::is_rejection);
    cx.events.push(Event::Errand {
        number: request.ticket,
        reply,
        fault,
        may_have_run: may_have_run && !is_rejected,
    });
}

//! Answers every request. It does no I/O: requests and the time go in, and answers and the next deadline come out.
//!
//! From the bottom up: `shared` is what is known of counters and rules, `context` gathers that with the timers and the outbox,
//! `record` is what is going on for one key, and `steps` moves a record on.

mod accounts;
mod answers;
mod context;
mod ledger;
mod overshoot;
mod record;
mod rules;
mod shared;
mod steps;
mod timers;

use crate::activity::Recorder;
use crate::clock::Micros;
use crate::command::{Command, Limiter, Reply, Request, Sender, WaitPriority};
use crate::decision::{Cause, Source};
use crate::event::Event;
use crate::key::Subject;
use crate::stats::Stats;
use crate::store::call::Call;
use crate::store::{Failure, Finished, LocalStore, Store};
pub use answers::{Answers, Verdict, figures};
use context::Context;
use record::{Record, Records};
use shared::Step;
pub use timers::Now;
use timers::{RecordId, Timer};

/// Checks that may wait for a remote store at once. It is more than a server answers within the default timeout.
pub const MAX_PENDING: usize = 100_000;
pub const MAX_WAITERS_OF_KEY: usize = 10_000;
pub const MAX_WAITERS: usize = 100_000;

/// An engine lives on its JS thread. Only a remote store behind it has another.
pub struct Engine<A> {
    store: Box<dyn Store>,
    records: Records,
    cx: Context<A>,
}

impl<A: Answers + 'static> Engine<A> {
    /// A store that can fail needs a `local` one to stand in for it. `process` is a random number below 2^52.
    pub fn new(store: Box<dyn Store>, local: Option<Box<dyn LocalStore>>, process: u64, answers: A) -> Self {
        Self { store, records: Records::default(), cx: Context::new(local, process, answers) }
    }

    /// Every limiter is added before its first request, since it may share counters with others.
    pub fn add_limiter(&mut self, limiter: &Limiter) {
        self.cx.estimates.add_limiter(limiter, self.cx.serial, self.cx.serial > self.cx.process);
    }

    pub fn remove_limiter(&mut self, limiter: &Limiter) {
        self.cx.estimates.remove_limiter(limiter);
    }

    pub fn count_activity(&mut self, hash_keys: bool) {
        self.cx.activity = Recorder::new(hash_keys, !self.cx.is_remote());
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
            && is_blank(&self.records, &self.cx)
            && self.cx.pending < MAX_PENDING)
    }

    /// Answers the request within the call if it can. Otherwise it leaves with the next `exchange`.
    #[inline]
    pub fn submit(&mut self, request: &mut Request, subject: Subject, now: Now) {
        self.begin(request, subject, now);
        if now.store >= self.cx.rules.due && self.wait_for_rules(request, subject, Step::Submit) {
            return;
        }
        self.start(request, subject);
    }

    /// For a request that the copy of the rules is fresh enough for.
    #[inline(always)]
    fn start(&mut self, request: &mut Request, subject: Subject) {
        #[cfg(test)]
        self.cx.answers.started(request);
        if self.cx.rules.book.may_apply(request) && self.apply_rules(request, subject) {
            return self.catch_up();
        }
        self.end_other_leases(request);
        if !is_plain_check(request) {
            self.prepare(request, subject);
            self.visit(RecordId::of(request), |record, cx| record.submit(request, cx));
            return self.run();
        }
        self.cx.stamp(request);
        if !self.cx.is_remote() && request.quotas.is_some() {
            self.send(request);
            self.run();
        } else if !self.cx.is_remote() {
            self.store.submit(request, self.cx.now.store, &mut |finished| self.cx.answer_plainly(&finished));
        } else if self.needs_store(request) {
            self.store.name_client(request, subject);
            if request.limiter.overshoot == 0 || !self.estimate(request) {
                return self.send(request);
            }
        }
        self.catch_up();
    }

    /// Answers a plain check from what is known here. True if it must be sent to the store instead.
    #[inline(always)]
    fn needs_store(&mut self, check: &mut Request) -> bool {
        if is_blank(&self.records, &self.cx) {
            return true;
        }
        if self.records.is_empty()
            && check.limiter.scope.is_bare
            && let Some(reading) = self.cx.remembered.bare_refusal(check, self.cx.now.store)
        {
            self.cx.answer(check, &reading, Verdict { source: Source::Cache, refusal: Some(Cause::Rate(0)) });
            return false;
        }
        self.visit(RecordId::of(check), |record, cx| record.check(check, cx))
    }

    /// A share of a named tier would refuse the other limiters that reach it, so it goes back before their requests leave.
    #[inline]
    fn end_other_leases(&mut self, request: &Request) {
        if request.limiter.scope.has_names && self.cx.sightings.leases > 0 {
            self.visit_others(request, Record::end_lease);
            self.run();
        }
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
        self.begin(request, subject, now);
        let deadline = now.timers.saturating_add(timeout);
        if now.store < self.cx.rules.due
            || !self.wait_for_rules(request, subject, Step::Wait(number, deadline))
        {
            self.start_wait(request, subject, number, deadline);
        }
    }

    fn start_wait(&mut self, request: &mut Request, subject: Subject, number: u64, deadline: Micros) {
        #[cfg(test)]
        self.cx.answers.started(request);
        let asked = request.command.clone();
        if self.cx.rules.book.may_apply(request) && self.apply_rules(request, subject) {
            return self.catch_up();
        }
        self.end_other_leases(request);
        self.name_for_rules(request, subject);
        self.cx.stamp(request);
        match self.make_room_in_line(request, WaitPriority::of(number)) {
            true => self.visit(RecordId::of(request), |record, cx| {
                record.wait(request.clone(), asked, number, deadline, cx)
            }),
            false => self.cx.refuse_uncounted(request, Cause::LineFull),
        }
        self.run();
        self.watch_for_waiters();
    }

    /// When a bound is reached, the lowest priority is refused first, and then whoever has the most in line. False if that is the newcomer.
    fn make_room_in_line(&mut self, request: &Request, priority: WaitPriority) -> bool {
        let own = self.cx.lines.get_priority(&RecordId::of(request)).map_or(0, |(_, length)| *length);
        let crowded = match self.cx.lines.peek() {
            _ if own >= MAX_WAITERS_OF_KEY => None,
            Some((&id, &most)) if self.cx.waiters >= MAX_WAITERS => {
                Some(id).filter(|_| most > (priority, own + 1))
            }
            _ => return true,
        };
        let displaced = self.visit(crowded.unwrap_or(RecordId::of(request)), |record, cx| {
            record.line.as_mut()?.displace_for(request, priority, cx)
        });
        displaced.inspect(|waiter| self.cx.refuse_uncounted(waiter, Cause::LineFull)).is_some()
    }

    /// Ends a wait with no decision. The others move up at the next `exchange`, since they may be about to leave too.
    pub fn leave(&mut self, request: &Request, number: u64, now: Now) {
        self.cx.now = now;
        match self.cx.rules.leave(number) {
            Some(held) => self.cx.answers.changed(held, false),
            None => self.visit(RecordId::of(request), |record, cx| record.leave(number, cx)),
        }
    }

    /// One of the key's provisional charges is final, or its refund has been submitted. `failure` is the serial of its check, if that
    /// counts as one.
    pub fn confirm(&mut self, request: &mut Request, subject: Subject, failure: Option<u64>, now: Now) {
        self.cx.now = now;
        if !self.wait_for_rules(request, subject, Step::Confirm(failure)) {
            self.finish_provisional(request, failure);
        }
    }

    fn finish_provisional(&mut self, request: &Request, failure: Option<u64>) {
        #[cfg(test)]
        self.cx.answers.started(request);
        self.visit(RecordId::of(request), |record, cx| record.confirm(failure, cx));
        self.run();
    }

    /// Stops renewing the request's hold, which nobody will release.
    pub fn abandon(&mut self, request: &Request, now: Now) {
        self.cx.now = now;
        self.visit(RecordId::of(request), |record, cx| record.holds.abandon(request.hold, cx));
    }

    /// Sends what was submitted, takes in what the store has finished, and does all that is due.
    pub fn exchange(&mut self, now: Now) {
        self.cx.now = now;
        loop {
            let (records, cx, mut events, mut has_answered) =
                (&mut self.records, &mut self.cx, Vec::new(), false);
            cx.has_unsent = false;
            let may_have_restarted = self.store.exchange(now.store, &mut events, &mut |finished| {
                has_answered |= finished.outcome.is_ok();
                receive(records, finished, cx)
            });
            if events.iter().any(|event| matches!(event, Event::Up { .. })) {
                cx.backlog.try_all();
                cx.accounts.try_all();
                cx.rules.recover();
            }
            cx.events.append(&mut events);
            if has_answered {
                cx.events.extend(cx.rules.note_answer());
            }
            cx.clock_offset = self.store.clock_offset();
            if may_have_restarted {
                self.visit_all(|record, cx| record.holds.write_again(cx));
                self.cx.accounts.doubt_recent(now.store);
            }
            self.judge_waiters();
            self.run();
            self.release_held();
            if !self.cx.has_unsent {
                break;
            }
        }
        if let Some(local) = &mut self.cx.local {
            local.take_events(&mut self.cx.events);
        }
    }

    /// The engine owns the store, and so passes admin calls on to it. They leave with the next `exchange`.
    pub fn pass_to_store(&mut self, call: Call) {
        self.cx.has_unsent |= self.cx.is_remote();
        self.store.call(call, self.cx.now.store);
    }

    /// The store has run a reset that did not come through the engine.
    pub fn take_reset(&mut self, mut reset: Request) {
        self.cx.stamp(&mut reset);
        self.end_other_leases(&reset);
        self.visit(RecordId::of(&reset), |record, cx| {
            record.note_reset(&reset, cx);
            record.wake(&reset, cx);
        });
        self.run();
    }

    /// The first step of closing a handle, or all with `None`. A waiter whose check is in flight may still be admitted.
    pub fn end_waits(&mut self, handle: Option<u32>) {
        self.visit_all(|record, cx| record.end_waits(handle, cx));
        for number in self.cx.rules.waiters() {
            match handle {
                // These have yet to have their first check.
                Some(handle) => return self.cx.rules.closing.push(handle),
                None => _ = self.cx.rules.leave(number),
            }
        }
    }

    /// The last step. Holds are left to their `ttl`, since their work may go on. The next `exchange` gives back all shares,
    /// and tries what the store has yet to confirm.
    pub fn close(&mut self, handle: u32) {
        self.cx.backlog.try_all();
        self.cx.accounts.try_all();
        self.send_charges();
        self.visit_all(|record, cx| {
            record.holds.close(handle, cx);
            record.end_lease(cx);
        });
    }

    /// Whether the store has yet to confirm the charge of an estimate.
    pub fn has_charges(&self) -> bool {
        self.cx.estimates.has_charges()
    }

    /// Whether the store has yet to get charges that an outage has delayed.
    pub fn is_behind(&self) -> bool {
        !self.cx.backlog.is_empty() || self.cx.accounts.is_behind()
    }

    /// For when the process or the store ends. An event gives what periods have yet to be charged.
    pub fn give_up(&mut self) {
        self.cx.accounts.give_up(&mut self.cx.events);
        self.cx.backlog.forget();
    }

    /// Forgets every count that this process knows of. Waiters try again at the next `exchange`.
    pub fn clear(&mut self) {
        self.cx.cleared = self.cx.serial;
        self.store.forget();
        self.cx.local.iter_mut().for_each(|local| local.forget());
        self.cx.remembered.forget();
        self.cx.backlog.forget();
        self.cx.accounts.forget();
        self.cx.estimates.forget();
        self.cx.activity.forget();
        self.visit_all(Record::clear);
    }

    pub fn stats(&self) -> Stats {
        let mut traffic = self.store.traffic();
        traffic.local_keys += self.cx.local.as_ref().map_or(0, |local| local.traffic().local_keys);
        Stats { counts: self.cx.counts, traffic, pending: self.cx.pending }
    }

    /// How many keys have a record, and how many counters are remembered.
    #[cfg(test)]
    pub fn sizes(&self) -> (usize, usize) {
        (self.records.ids().count(), self.cx.remembered.len())
    }

    /// Whether it is reading all its accounts, after a loss.
    #[cfg(test)]
    pub fn is_in_round(&self) -> bool {
        self.cx.timers.is_set(Timer::Round)
    }

    /// Takes in the store's news before a request that would act on old news. If the store has restarted, the holds that stand
    /// are then written again before a new one is taken. If it has gone down, no estimate is made.
    #[inline]
    fn begin(&mut self, request: &mut Request, subject: Subject, now: Now) {
        self.cx.now = now;
        if request.quotas.is_some() {
            self.cx.accounts.name_client(request, subject);
        }
        let Limiter { scope, overshoot, .. } = &*request.limiter;
        if (*overshoot > 0 || !scope.is_bare && scope.policy.has_holds()) && self.store.has_news() {
            self.exchange(now);
        }
    }

    /// For a request that a record may keep.
    fn prepare(&mut self, request: &mut Request, subject: Subject) {
        self.store.name_client(request, subject);
        self.cx.stamp(request);
    }

    /// Sends what records have left in the outbox, runs the timers that are due, and sends late charges and repairs.
    fn run(&mut self) {
        loop {
            if let Some(mut request) = self.cx.outbox.pop_front() {
                self.send(&mut request);
            } else if let Some(request) = self.cx.made_room.pop() {
                self.visit_others(&request, |record, cx| record.wake_own(&request, cx));
            } else if let Some(timer) = self.cx.timers.take_due(self.cx.now.timers) {
                match timer {
                    Timer::Queue(..) if self.cx.rules.pauses_waiters(self.cx.now.store) => {
                        self.cx.rules.refresh(self.cx.now.store);
                        self.cx.rules.paused_queues.push(timer);
                    }
                    Timer::Queue(id, queue) => self.visit(id, |record, cx| record.serve(queue, cx)),
                    Timer::Hold(id, hold) => self.visit(id, |record, cx| record.holds.send(hold, cx)),
                    Timer::Lease(id) => self.visit(id, Record::review_lease),
                    Timer::LateCharges => self.cx.backlog.try_one(),
                    Timer::Repairs => self.cx.accounts.try_one(),
                    Timer::Round => self.cx.accounts.go_on_with_round(self.cx.store_time().0 as i64),
                    Timer::Ledger => {
                        self.cx.accounts.journal().into_iter().for_each(|journal| journal.wake())
                    }
                    Timer::Rules => self.review_rules(),
                    Timer::EstimatedCharges => self.send_charges(),
                }
            } else if let Some(charge) =
                self.cx.backlog.next(self.cx.now.store.millis()).or_else(|| self.cx.accounts.next_repair())
            {
                self.visit(RecordId::of(&charge), |record, cx| record.change(charge, cx));
            } else {
                let cx = &mut self.cx;
                cx.backlog.review(cx.now.timers, &mut cx.timers);
                return cx.accounts.review(cx.moment(), &mut cx.timers, &mut cx.events);
            }
        }
    }

    #[inline]
    fn send(&mut self, request: &mut Request) {
        let (records, cx) = (&mut self.records, &mut self.cx);
        if request.quotas.is_some() {
            cx.accounts.stamp(request, cx.moment());
        }
        let request = &*request;
        cx.pending += 1;
        if cx.estimates.may_follow(request) && cx.is_remote() {
            cx.estimates.sent(request, cx.now.store.millis());
        }
        if cx.pending > MAX_PENDING && request.command.is_check() {
            let shed =
                Finished { request, outcome: Err(Failure::Overload), at: cx.now.store, may_have_run: false };
            return receive(records, shed, cx);
        }
        cx.has_unsent = cx.is_remote();
        self.store.submit(request, cx.now.store, &mut |finished| receive(records, finished, cx));
    }

    #[inline]
    fn visit<R>(&mut self, id: RecordId, work: impl FnOnce(&mut Record, &mut Context) -> R) -> R {
        self.records.visit(id, |record| work(record, &mut self.cx))
    }

    fn visit_all(&mut self, work: impl Fn(&mut Record, &mut Context)) {
        self.records.ids().collect::<Vec<_>>().into_iter().for_each(|id| self.visit(id, &work));
    }

    /// Visits the records that the request's client has under other policies of the same name.
    fn visit_others(&mut self, request: &Request, work: impl Fn(&mut Record, &mut Context)) {
        let others = self.records.of_client(request.client_id()).filter(|id| *id != RecordId::of(request));
        others.collect::<Vec<_>>().into_iter().for_each(|id| self.visit(id, &work));
    }
}

/// Nothing is known of any key, so a plain check needs no look-up.
#[inline]
fn is_blank<A: ?Sized>(records: &Records, cx: &Context<A>) -> bool {
    records.is_empty() && cx.remembered.is_empty()
}

/// No record keeps a copy of such a request.
#[inline]
fn is_plain_check(request: &Request) -> bool {
    matches!(request.command, Command::Acquire(..))
        && !request.locking.is_provisional()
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
    let (request, now) = (finished.request, cx.now.store.millis());
    if cx.estimates.may_follow(request) && cx.is_remote() {
        let time = cx.store_time();
        cx.estimates.finished(&finished, now, time);
    }
    let completed = if request.quotas.is_some() { cx.accounts.finish(&finished, cx.moment()) } else { None };
    if request.rules_version.is_some() && cx.rules.end_guard(&finished) {
        return;
    }
    cx.pending -= 1;
    if let Some(reading) = &completed {
        let outcome = finished.outcome.map(|reply| reply.map(|_| reading));
        records.visit(RecordId::of(request), |record| record.receive(&Finished { outcome, ..finished }, cx));
    } else if matches!(finished.outcome, Err(Failure::OldStamp)) {
        send_again(records, request, cx);
    } else if is_blank(records, cx) && is_bare_admission(&finished) {
        cx.answer_plainly(&finished);
    } else if !request.command.is_charge() {
        records.visit(RecordId::of(request), |record| record.receive(&finished, cx));
    } else if let Ok(Reply::Acquire { reading, .. }) = finished.outcome {
        cx.remembered.learn(request, true, reading, finished.at);
    } else if !finished.may_have_run {
        let time = cx.store_time();
        cx.backlog.add(request, now, time);
    }
}

/// For a check that an account has sent back unwritten. If the account was lost, its count is put back first.
#[cold]
fn send_again(records: &mut Records, check: &Request, cx: &mut Context) {
    for tier in check.periods() {
        if let Some(repair) = cx.accounts.repair_now(check, tier) {
            records.visit(RecordId::of(&repair), |record| record.change(repair, cx));
        }
    }
    records.visit(RecordId::of(check), |record| record.send_again(check, cx));
}

//! Serves the callers who wait for one key, by priority and then first come first served.
//!
//! A waiter passes the queue of each of its parts, then the whole key's, and is then tried. It stops at a queue that
//! has an earlier waiter, and a refusal puts it in the queue of whatever refused it. So with room for all nobody stops,
//! and a waiter who is held up by its own part holds up nobody else.

use crate::clock::Micros;
use crate::command::{Command, Request, WaitPriority};
use crate::decision::{Cause, Reading, Source};
use crate::engine::answers::Verdict;
use crate::engine::context::Context;
use crate::engine::record::queue::{Queue, TryResult, WHOLE, queue_of, queues_of};
use crate::engine::record::{Line, Record, Waiter};
use crate::engine::timers::{QueueId, Timer};
use std::rc::Rc;

impl Record {
    pub(super) fn line(&mut self) -> &mut Line {
        self.line.get_or_insert_default()
    }

    pub fn wait(
        &mut self,
        request: Request,
        asked: Command,
        number: u64,
        deadline: Micros,
        cx: &mut Context,
    ) {
        self.line().add(number, request, asked, deadline, cx);
        self.advance(number, true, cx);
    }

    /// Moves a waiter on, to the next queue at which it must stop or else to the store.
    fn advance(&mut self, number: u64, is_new: bool, cx: &mut Context) {
        let line = self.line();
        if let Some(id) = line.stop_for(number, is_new) {
            return line.shift(number, Some(id), id == WHOLE, cx);
        }
        let mut check = line.start_try(number, false, cx);
        if is_new {
            // Only the store can let other processes know that this waiter goes first.
            if WaitPriority::of(number) == WaitPriority::High
                || line.waiters.range(number + 1..).next().is_some()
            {
                cx.remembered.outdate(&check);
            }
            return self.submit(&mut check, cx);
        }
        // A retry leaves a round trip before its wait ends, so only the store can judge it.
        self.send(check, cx);
    }

    /// Does the next thing that is due in a queue, and otherwise sets its timer.
    pub fn serve(&mut self, id: QueueId, cx: &mut Context) {
        let (Some(line), now) = (self.line.as_deref_mut(), cx.now.timers) else { return };
        let count = line.queues.len();
        let Some(queue) = line.queues.get_mut(&id) else { return };
        let Some((&first, &(deadline, soonest))) = queue.waiters.first().zip(queue.deadlines.first()) else {
            if queue.trying(WaitPriority::Low) == 0 {
                queue.give_up_place(id, cx);
                line.queues.remove(&id);
                self.line.take_if(|line| line.queues.is_empty() && line.tries.is_empty());
            }
            return;
        };
        let (waiter, is_idle) = (&line.waiters[&first], queue.trying(queue.priority()) == 0);
        let (retry_at, room_at) = queue.schedule(id, &waiter.request, count);
        // The first goes first, since those behind it may need less.
        if waiter.deadline <= now.max(room_at) {
            let is_due = retry_at <= now && (is_idle || queue.last.is_none());
            self.time_out(first, id, is_due, cx);
        } else if is_idle && retry_at <= now {
            let batch = queue.batch(id, |number| &line.waiters[&number].request);
            batch.iter().for_each(|&number| line.shift(number, None, id == WHOLE, cx));
            batch.iter().for_each(|&number| self.advance(number, false, cx));
        } else if deadline <= now.max(room_at) {
            self.time_out(soonest, id, false, cx);
        } else if is_idle {
            queue.reserve(id, &waiter.request, cx);
            cx.timers.set_ranked(Timer::Queue(line.id, id), retry_at.min(deadline), first);
        } else {
            cx.timers.set_ranked(Timer::Queue(line.id, id), deadline, first);
        }
    }

    /// Ends a wait that cannot succeed in time. Unless a try is due, a recent outcome may give it its own figures.
    /// Otherwise it has a last try, which may yet show room in time, or only a peek if it would pass an earlier waiter.
    fn time_out(&mut self, number: u64, id: QueueId, is_due: bool, cx: &mut Context) {
        let line = self.line();
        line.shift(number, None, false, cx);
        let (queue, request) = (&line.queues[&id], &line.waiters[&number].request);
        let is_behind = line.stop_for(number, false).is_some();
        if let Some(last) =
            queue.current().filter(|last| last.serial >= request.serial && (is_behind || !is_due))
            && let Some(reading) = last.reading_for(request, cx.now.timers)
            && (is_behind || cause_of(request, &reading, last.verdict).is_some())
        {
            let verdict = last.verdict;
            return self.refuse(number, &reading, verdict, cx);
        }
        let mut check = line.start_try(number, is_behind, cx);
        if is_due && !is_behind { self.send(check, cx) } else { self.submit(&mut check, cx) }
    }

    /// `verdict` came with the reading, perhaps for another waiter.
    fn refuse(&mut self, number: u64, reading: &Reading, verdict: Verdict, cx: &mut Context) {
        let line = self.line();
        let Some(request) = line.remove(number, cx) else { return };
        // Another waiter's admission may not give this one's wait: it has no step of a lockout, and only a summary of a log.
        let mut tiers = reading.tiers(request.policy(), request.command.claims());
        let has_steps = request.policy().lockout.as_ref().is_some_and(|lockout| lockout.0.len() > 1);
        let has_wait = verdict.refusal.is_some()
            || !has_steps && tiers.all(|(usage, terms)| reading.exact_wait(usage, terms).is_some());
        let cause = cause_of(&request, reading, verdict).filter(|_| has_wait);
        let refusal = Some(cause.unwrap_or_else(|| line.advice(&request, cx.now.timers)));
        let source = if verdict.source == Source::Lease { Source::Store } else { verdict.source };
        self.answer(&request, reading, Verdict { source, refusal }, cx);
    }

    /// Takes the verdict of a waiter's try.
    pub fn tried(&mut self, request: &Request, reading: &Reading, verdict: Verdict, cx: &mut Context) {
        let (line, received, serial) = (self.line(), cx.now.timers, cx.serial);
        let place = line.tries.binary_search_by_key(&request.serial, |each| each.serial);
        let Some(ended) = place.ok().and_then(|place| line.tries.remove(place)) else { return };
        if verdict.source == Source::Store && cx.is_remote() {
            cx.round_trip = received.saturating_sub(ended.sent_at);
        }
        let is_peek = matches!(request.command, Command::Peek(_));
        line.touch(WHOLE, cx, |queue| queue.count_trying(ended.number, -i64::from(!is_peek)));
        if is_peek {
            return self.refuse(ended.number, reading, verdict, cx);
        }
        let round_trip = if verdict.source.is_outage() { Micros::ZERO } else { cx.round_trip };
        let (request, reading) = (request.clone(), reading.clone());
        let result = Rc::new(TryResult { request, reading, verdict, received, serial, round_trip });
        match verdict.refusal {
            None => self.take_admission(ended.number, &result, cx),
            Some(cause) => self.take_refusal(ended.number, cause, &result, cx),
        }
    }

    fn take_admission(&mut self, number: u64, result: &Rc<TryResult>, cx: &mut Context) {
        let (line, TryResult { request, reading, verdict, .. }) = (self.line(), &**result);
        queues_of(request).for_each(|id| line.touch(id, cx, |queue| queue.last = Some(result.clone())));
        let first = line.first_in_turn(number, request);
        let its_queue = line.waiters.get(&first).and_then(|waiter| waiter.queue);
        let Some(Request { ticket, .. }) = line.remove(first, cx) else {
            // Its charge was made only now if the store is down, so a reset that came since it left has not wiped it.
            let mut charged = request.clone();
            if verdict.source.is_outage() {
                // Only the serial that took a job can correct it.
                cx.accounts.withdraw_job(request, reading.at.0 as i64, cx.moment());
                cx.stamp(&mut charged);
            }
            return self.give_back(&charged, reading, verdict.source, cx);
        };
        let served = Request { ticket, ..request.clone() };
        cx.report_thresholds(&served, reading, false);
        self.answer(&served, reading, *verdict, cx);
        if let Some(id) = its_queue {
            self.wait_again(number, id, Micros::ZERO, result, cx);
        }
    }

    fn take_refusal(&mut self, number: u64, cause: Cause, result: &Rc<TryResult>, cx: &mut Context) {
        let (line, request) = (self.line(), &result.request);
        let id = match cause {
            Cause::Rate(tier) | Cause::Slot(tier) | Cause::Turn(tier) => queue_of(request, tier),
            _ => WHOLE,
        };
        if let Some(waiter) = line.waiters.get(&number) {
            cx.report_thresholds(
                &Request { ticket: waiter.request.ticket, ..request.clone() },
                &result.reading,
                true,
            );
        }
        let is_woken = line.find_queue(request, |_, queue| queue.woken >= request.serial).is_some();
        // Another queue that sleeps after a refusal keeps its retry time, or a busy part would put it off for ever.
        let sleeps = |queue: &Queue| queue.current().is_some_and(|last| last.verdict.refusal.is_some());
        for each in queues_of(request) {
            if each == id || !line.queues.get(&each).is_some_and(sleeps) {
                line.touch(each, cx, |queue| queue.last = Some(result.clone()));
            }
        }
        let wait =
            if is_woken { Micros::ZERO } else { result.certain_wait(request, 0..result.reading.usage.len()) };
        self.wait_again(number, id, wait, result, cx);
    }

    /// Puts a waiter whose try has not served it into a queue, unless it cannot `wait` for that long.
    fn wait_again(&mut self, number: u64, id: QueueId, wait: Micros, result: &TryResult, cx: &mut Context) {
        let line = self.line();
        let Some(&Waiter { deadline, is_closing, .. }) = line.waiters.get(&number) else { return };
        if is_closing {
            self.leave(number, cx);
        } else if deadline <= cx.now.timers.saturating_add(wait) {
            self.refuse(number, &result.reading, result.verdict, cx);
        } else {
            line.shift(number, Some(id), id == WHOLE, cx);
        }
    }

    /// Called after a release, a settlement or a reset. Retries the waiters that the key or these parts held up.
    pub fn wake(&mut self, request: &Request, cx: &mut Context) {
        if request.limiter.scope.has_names && cx.waiters > 0 {
            cx.made_room.push(request.clone());
        }
        self.wake_own(request, cx);
    }

    /// The request may be of another limiter that shares a counter.
    pub fn wake_own(&mut self, request: &Request, cx: &mut Context) {
        let Some(line) = &mut self.line else { return };
        // A part's queue may know of a lock or a full tier that the reset has cleared.
        if let Command::Reset(_) = request.command {
            line.wake(line.queues.keys().copied().collect::<Vec<_>>(), cx);
        }
        line.wake(queues_of(request), cx);
    }

    pub fn leave(&mut self, number: u64, cx: &mut Context) {
        if let Some(request) = self.line.as_mut().and_then(|line| line.remove(number, cx)) {
            cx.answers.changed(&request, false);
        }
    }

    /// Ends the waits of one handle, or all with `None`. A handle's waiter that is being tried gets its answer first.
    pub fn end_waits(&mut self, handle: Option<u32>, cx: &mut Context) {
        let mut leavers = Vec::new();
        for (&number, waiter) in self.line.iter_mut().flat_map(|line| &mut line.waiters) {
            waiter.is_closing |= handle == Some(waiter.request.limiter.handle);
            if handle.is_none() || waiter.is_closing && waiter.queue.is_some() {
                leavers.push(number);
            }
        }
        leavers.into_iter().for_each(|number| self.leave(number, cx));
    }
}

fn cause_of(request: &Request, reading: &Reading, verdict: Verdict) -> Option<Cause> {
    let uncounted = verdict.refusal.filter(|cause| cause.is_uncounted());
    uncounted.or_else(|| reading.cause(request.policy(), request.command.claims()))
}

//! The callers who wait for one key, first come first served.
//!
//! A waiter passes the queue of each of its parts, then the whole key's, and is then tried. It stops at a queue that
//! has an earlier waiter, and a refusal puts it in the queue of whatever refused it. So with room for all nobody stops,
//! and a waiter who is held up by its own part holds up nobody else.

use super::context::{Answers, Context, Source, Timer, Verdict};
use super::queue::{Outcome, Queue, QueueId, WHOLE, queue_of};
use super::record::Record;
use super::turns;
use crate::clock::Micros;
use crate::command::{Command, OnRefusal, Request, Sender};
use crate::decision::{ADVISED_WAIT, Cause, Reading};
use crate::key::Id;
use keyed_priority_queue::KeyedPriorityQueue;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

#[derive(Default)]
pub struct Line {
    id: Id,
    /// By number, which is the order of arrival.
    waiters: BTreeMap<u64, Waiter>,
    queues: BTreeMap<QueueId, Queue>,
    /// In the order of sending. Outcomes are taken in that order too, even if the store runs one try twice.
    tries: VecDeque<Try>,
    /// The waiters of each group, and how many those are. A group is those with the same parts.
    members: BTreeSet<(Id, u64)>,
    groups: KeyedPriorityQueue<Id, usize>,
}

struct Waiter {
    request: Request,
    deadline: Micros,
    /// `None` while it is being tried.
    queue: Option<QueueId>,
    /// The queues of its parts count it as trying.
    has_passed_parts: bool,
    /// Its store is closing, so it leaves if it is refused.
    is_closing: bool,
}

struct Try {
    number: u64,
    serial: u64,
    sent_at: Micros,
    outcome: Option<Outcome>,
}

fn group_of(request: &Request) -> Id {
    request.part_ids().fold(0, |all, id| all ^ id)
}

fn queues_of(request: &Request) -> impl Iterator<Item = QueueId> {
    request.part_ids().map(Some).chain([WHOLE])
}

fn recount(counts: &mut KeyedPriorityQueue<Id, usize>, id: Id, step: isize) {
    let count = counts.remove(&id).unwrap_or(0).saturating_add_signed(step);
    (count > 0).then(|| counts.push(id, count));
}

impl Line {
    /// Every change to a queue goes through here, so that the queue is served afterwards. Earlier waiters' queues go first.
    fn touch(&mut self, id: QueueId, cx: &mut Context<impl Answers>, change: impl FnOnce(&mut Queue)) {
        let queue = self.queues.entry(id).or_default();
        change(queue);
        cx.set_timer(
            self.id,
            Timer::Queue(id),
            Micros::ZERO,
            queue.waiters.first().copied().unwrap_or(u64::MAX),
        );
    }

    pub fn wake_all(&mut self, cx: &mut Context<impl Answers>) {
        let (serial, ids): (_, Vec<_>) = (cx.serial, self.queues.keys().copied().collect());
        ids.into_iter().for_each(|id| self.touch(id, cx, |queue| queue.woken = serial));
    }

    /// Takes the waiter out of its queue, and puts it in `to`. One that has passed its parts keeps their turn.
    fn shift(
        &mut self,
        number: u64,
        to: Option<QueueId>,
        has_passed_parts: bool,
        cx: &mut Context<impl Answers>,
    ) {
        let Some(waiter) = self.waiters.get_mut(&number) else { return };
        let (from, deadline) = (std::mem::replace(&mut waiter.queue, to), (waiter.deadline, number));
        let step = i64::from(has_passed_parts)
            - i64::from(std::mem::replace(&mut waiter.has_passed_parts, has_passed_parts));
        for part in waiter.request.part_ids().filter(|_| step != 0).collect::<Vec<_>>() {
            self.touch(Some(part), cx, |queue| queue.trying = queue.trying.saturating_add_signed(step));
        }
        from.into_iter().for_each(|id| {
            self.touch(id, cx, |queue| _ = (queue.waiters.remove(&number), queue.deadlines.remove(&deadline)))
        });
        to.into_iter().for_each(|id| {
            self.touch(id, cx, |queue| _ = (queue.waiters.insert(number), queue.deadlines.insert(deadline)))
        });
    }

    fn recount(&mut self, request: &Request, number: u64, step: isize, cx: &mut Context<impl Answers>) {
        let member = (group_of(request), number);
        _ = if step > 0 { self.members.insert(member) } else { self.members.remove(&member) };
        recount(&mut self.groups, member.0, step);
        recount(&mut cx.lines, self.id, step);
        cx.waiters = cx.waiters.saturating_add_signed(step);
    }

    fn remove(&mut self, number: u64, cx: &mut Context<impl Answers>) -> Option<Request> {
        self.shift(number, None, false, cx);
        let request = self.waiters.remove(&number)?.request;
        self.recount(&request, number, -1, cx);
        Some(request)
    }

    /// The queue at which the waiter must stop. A newcomer also stops where enough are being tried already.
    fn stop_for(&self, number: u64, is_new: bool) -> Option<QueueId> {
        let request = &self.waiters[&number].request;
        let stops =
            |id, queue: &Queue| queue.has_earlier_than(number) || is_new && queue.is_saturated(id, request);
        queues_of(request).find(|id| self.queues.get(id).is_some_and(|queue| stops(*id, queue)))
    }

    /// Makes the waiter's next check: an acquire, or a peek that only gets its figures.
    fn start_try(&mut self, number: u64, is_peek: bool, cx: &mut Context<impl Answers>) -> Request {
        self.shift(number, None, true, cx);
        self.touch(WHOLE, cx, |queue| queue.trying += 1);
        let Waiter { request, deadline, .. } = &self.waiters[&number];
        let queued =
            |tier| self.queues.get(&queue_of(request, tier)).map_or(0, |queue| queue.waiters.len() as u64);
        let (claims, stays) = (request.command.claims(), *deadline > cx.now.timers);
        let turn = turns::turn(request, stays, (0..claims.len()).map(queued).collect(), cx.round_trip);
        let mut check = match is_peek {
            true => request.follow_up(Command::Peek(claims.into())),
            false => Request {
                command: Command::Acquire(claims.into(), OnRefusal::TakePlace(Box::new(turn))),
                ..request.clone()
            },
        };
        check.sender = Sender::Line;
        cx.stamp(&mut check);
        self.tries.push_back(Try { number, serial: check.serial, sent_at: cx.now.timers, outcome: None });
        check
    }

    /// When the earlier waiters in the request's queues may get room, as advice for one who gives up behind them.
    fn advice(&self, request: &Request, now: Micros) -> Cause {
        let room_at = |id| {
            let queue = self.queues.get(&id)?;
            Some(queue.schedule(id, &self.waiters[queue.waiters.first()?].request, 0).1)
        };
        Cause::PlaceInLine(
            queues_of(request)
                .filter_map(room_at)
                .max()
                .unwrap_or_default()
                .saturating_sub(now)
                .millis()
                .max(ADVISED_WAIT),
        )
    }
}

impl Record {
    fn line(&mut self) -> &mut Line {
        self.line.get_or_insert_default()
    }

    pub fn wait(&mut self, request: Request, number: u64, timeout: Micros, cx: &mut Context<impl Answers>) {
        let can_fit = request.policy().terms(request.command.claims()).all(|terms| terms.can_fit());
        let deadline = if can_fit { cx.now.timers.saturating_add(timeout) } else { Micros::ZERO };
        let line = self.line();
        line.id = request.id;
        line.recount(&request, number, 1, cx);
        line.waiters.insert(
            number,
            Waiter { request, deadline, queue: None, has_passed_parts: false, is_closing: false },
        );
        self.advance(number, true, cx);
    }

    /// Moves a waiter on, to the next queue at which it must stop or else to the store.
    fn advance(&mut self, number: u64, is_new: bool, cx: &mut Context<impl Answers>) {
        let line = self.line();
        if let Some(id) = line.stop_for(number, is_new) {
            return line.shift(number, Some(id), id == WHOLE, cx);
        }
        let mut check = line.start_try(number, false, cx);
        // A retry leaves a round trip before its wait ends, so only the store can judge it.
        if !is_new {
            self.note_sent(&mut check);
        }
        if !is_new || self.check(&mut check, cx) {
            cx.outbox.push_back(check);
        }
    }

    /// Does the next thing that is due in a queue, and otherwise sets its timer.
    pub fn serve(&mut self, id: QueueId, cx: &mut Context<impl Answers>) {
        let (Some(line), now) = (self.line.as_deref_mut(), cx.now.timers) else { return };
        let count = line.queues.len();
        let Some(queue) = line.queues.get_mut(&id) else { return };
        let (Some(&first), Some(&(deadline, soonest))) = (queue.waiters.first(), queue.deadlines.first())
        else {
            if queue.trying == 0 {
                queue.give_up_place(id, cx);
                line.queues.remove(&id);
                self.line.take_if(|line| line.queues.is_empty());
            }
            return;
        };
        let waiter = &line.waiters[&first];
        let (retry_at, room_at) = queue.schedule(id, &waiter.request, count);
        // The first goes first, since those behind it may need less.
        if waiter.deadline <= now.max(room_at) {
            let is_due = retry_at <= now && (queue.trying == 0 || queue.last.is_none());
            self.time_out(first, id, is_due, cx);
        } else if queue.trying == 0 && retry_at <= now {
            let batch = queue.batch(id, |number| &line.waiters[&number].request);
            batch.iter().for_each(|&number| line.shift(number, None, id == WHOLE, cx));
            batch.into_iter().for_each(|number| self.advance(number, false, cx));
        } else if deadline <= now.max(room_at) {
            self.time_out(soonest, id, false, cx);
        } else if queue.trying == 0 {
            queue.reserve(id, &waiter.request, cx);
            cx.set_timer(line.id, Timer::Queue(id), retry_at.min(deadline), first);
        } else {
            cx.set_timer(line.id, Timer::Queue(id), deadline, first);
        }
    }

    /// Ends a wait that cannot succeed in time. It has a last try if it is due for one. Otherwise it is refused with its
    /// own figures, for which the store may have to be asked.
    fn time_out(&mut self, number: u64, id: QueueId, is_due: bool, cx: &mut Context<impl Answers>) {
        let line = self.line();
        line.shift(number, None, false, cx);
        line.waiters.entry(number).and_modify(|waiter| waiter.deadline = Micros::ZERO);
        if is_due && line.stop_for(number, false).is_none() {
            return self.advance(number, false, cx);
        }
        let (queue, arrived) = (&line.queues[&id], line.waiters[&number].request.serial);
        let last =
            queue.last.clone().filter(|last| last.serial >= arrived && last.request.serial > queue.woken);
        match last
            .and_then(|last| Some((last.reading_for(&line.waiters[&number].request, cx.now.timers)?, last)))
        {
            Some((reading, last)) => self.refuse(number, &reading, last.verdict, cx),
            None => {
                let mut peek = line.start_try(number, true, cx);
                if self.check(&mut peek, cx) {
                    cx.outbox.push_back(peek);
                }
            }
        }
    }

    /// `verdict` came with the reading, perhaps for another waiter.
    fn refuse(&mut self, number: u64, reading: &Reading, verdict: Verdict, cx: &mut Context<impl Answers>) {
        let line = self.line();
        let Some(request) = line.remove(number, cx) else { return };
        let uncounted = verdict.refusal.filter(|cause| cause.is_uncounted());
        let cause = uncounted.or_else(|| reading.cause(request.policy(), request.command.claims()));
        let refusal = Some(cause.unwrap_or_else(|| line.advice(&request, cx.now.timers)));
        let source = if verdict.source == Source::Lease { Source::Store } else { verdict.source };
        self.answer(&request, reading, Verdict { source, refusal }, cx);
    }

    pub fn tried(
        &mut self,
        request: &Request,
        reading: &Reading,
        verdict: Verdict,
        cx: &mut Context<impl Answers>,
    ) {
        let (line, received) = (self.line(), cx.now.timers);
        let Ok(place) = line.tries.binary_search_by_key(&request.serial, |each| each.serial) else { return };
        if verdict.source == Source::Store && cx.is_remote() {
            cx.round_trip = received.saturating_sub(line.tries[place].sent_at);
        }
        let round_trip = if verdict.source == Source::Outage { Micros::ZERO } else { cx.round_trip };
        line.tries[place].outcome = Some(Outcome {
            request: request.clone(),
            reading: reading.clone(),
            verdict,
            received,
            serial: cx.serial,
            round_trip,
        });
        while let Some(Try { number, outcome: Some(outcome), .. }) =
            self.line().tries.pop_front_if(|each| each.outcome.is_some())
        {
            self.take_outcome(number, Rc::new(outcome), cx);
        }
    }

    fn take_outcome(&mut self, number: u64, outcome: Rc<Outcome>, cx: &mut Context<impl Answers>) {
        let (line, serial) = (self.line(), cx.serial);
        let Outcome { request, reading, verdict, .. } = &*outcome;
        line.touch(WHOLE, cx, |queue| queue.trying -= 1);
        if let Command::Peek(_) = request.command {
            return self.refuse(number, reading, *verdict, cx);
        }
        // An earlier waiter was refused while this try was on its way, and must not be passed.
        let is_overtaken = |queue: &Queue| queue.refused >= request.serial && queue.has_earlier_than(number);
        let overtaken = queues_of(request).find(|id| line.queues.get(id).is_some_and(is_overtaken));
        let is_woken = queues_of(request)
            .any(|id| line.queues.get(&id).is_some_and(|queue| queue.woken >= request.serial));
        // What such a try found must not send the earlier waiter again, or the two could go round for ever.
        if overtaken.is_none() || verdict.refusal.is_some() {
            queues_of(request).for_each(|id| line.touch(id, cx, |queue| queue.last = Some(outcome.clone())));
        }
        let (id, mut reading) = match verdict.refusal {
            None if overtaken.is_none() && line.remove(number, cx).is_some() => {
                return self.answer(request, reading, *verdict, cx);
            }
            Some(Cause::Rate(tier) | Cause::Slot(tier) | Cause::Turn(tier)) => {
                (queue_of(request, tier), reading.clone())
            }
            _ => (overtaken.unwrap_or(WHOLE), reading.clone()),
        };
        if verdict.refusal.is_none() {
            self.give_back(request, &reading, verdict.source, cx);
            reading.uncharge(request.command.claims());
        }
        let line = self.line();
        let Some(&Waiter { deadline, is_closing, .. }) = line.waiters.get(&number) else { return };
        let is_certain = verdict.refusal.is_some() && !is_woken;
        let wait =
            if is_certain { outcome.certain_wait(request, 0..reading.usage.len()) } else { Micros::ZERO };
        if is_closing {
            self.leave(number, cx);
        } else if deadline <= cx.now.timers.saturating_add(wait) {
            self.refuse(number, &reading, *verdict, cx);
        } else {
            line.shift(number, Some(id), id == WHOLE, cx);
            line.touch(id, cx, |queue| queue.refused = serial);
        }
    }

    /// Called after a release, a settlement or a reset. Retries the waiters that the key or these parts held up.
    pub fn wake(&mut self, request: &Request, cx: &mut Context<impl Answers>) {
        let (Some(line), serial) = (&mut self.line, cx.serial) else { return };
        queues_of(request).for_each(|id| line.touch(id, cx, |queue| queue.woken = serial));
    }

    pub fn leave(&mut self, number: u64, cx: &mut Context<impl Answers>) {
        if let Some(request) = self.line.as_mut().and_then(|line| line.remove(number, cx)) {
            cx.answers.changed(&request, false);
        }
    }

    pub fn end_waits(&mut self, handle: Option<u32>, cx: &mut Context<impl Answers>) {
        let mut leavers = Vec::new();
        for (&number, waiter) in self.line.iter_mut().flat_map(|line| &mut line.waiters) {
            waiter.is_closing |= handle == Some(waiter.request.limiter.handle);
            leavers
                .extend((handle.is_none() || waiter.is_closing && waiter.queue.is_some()).then_some(number));
        }
        leavers.into_iter().for_each(|number| self.leave(number, cx));
    }

    /// Refuses the last waiter of the largest group, to make room for `newcomer`. False if the newcomer's is as large.
    pub fn displace_for(&mut self, newcomer: &Request, cx: &mut Context<impl Answers>) -> bool {
        let Some(line) = &mut self.line else { return false };
        let own = line.groups.get_priority(&group_of(newcomer)).copied().unwrap_or(0);
        let largest = line.groups.peek().filter(|(_, size)| line.id != newcomer.id || **size > own + 1);
        let last =
            largest.and_then(|(&group, _)| line.members.range(..=(group, u64::MAX)).next_back().copied());
        let displaced = last.and_then(|(_, number)| line.remove(number, cx));
        displaced.inspect(|request| cx.refuse_uncounted(request, Cause::LineFull)).is_some()
    }
}

//! Who waits for one key, and in which queue. steps/waiting.rs moves them on.

use super::queue::{Queue, WHOLE, could_pass, queue_of, queues_of};
use super::turns;
use crate::clock::Micros;
use crate::command::{Command, OnRefusal, Request, Sender, WaitPriority};
use crate::decision::{ADVISED_WAIT, Cause};
use crate::engine::context::Context;
use crate::engine::timers::{QueueId, RecordId, Timer};
use crate::key::Id;
use keyed_priority_queue::KeyedPriorityQueue;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

#[derive(Default)]
pub struct Line {
    pub id: RecordId,
    /// By number, which is the order of serving.
    pub waiters: BTreeMap<u64, Waiter>,
    pub queues: BTreeMap<QueueId, Queue>,
    /// In the order of sending.
    pub tries: VecDeque<Try>,
    /// The waiters of each group, and how many those are. A group is those with the same parts.
    members: BTreeSet<(Id, u64)>,
    groups: KeyedPriorityQueue<Id, usize>,
}

pub struct Waiter {
    pub request: Request,
    /// Its command before any override.
    pub asked: Command,
    pub deadline: Micros,
    /// `None` while it is being tried.
    pub queue: Option<QueueId>,
    /// Its store is closing, so it leaves if it is refused.
    pub is_closing: bool,
    /// The queues of its parts count it as trying.
    has_passed_parts: bool,
}

pub struct Try {
    pub number: u64,
    pub serial: u64,
    pub sent_at: Micros,
    is_peek: bool,
}

fn group_of(request: &Request) -> Id {
    request.part_ids().fold(0, |all, id| all ^ id)
}

/// A cost that can never fit does not wait.
fn deadline_of(request: &Request, wanted: Micros) -> Micros {
    let can_fit = request.policy().terms(request.command.claims()).all(|terms| terms.can_fit());
    if can_fit { wanted } else { Micros::ZERO }
}

/// Whether the admission of `tried` would serve `waiter` just as well. An override may have changed since the try left, so it is
/// enough that both asked for the same, from one address.
fn would_serve(waiter: &Waiter, admitted: &Request, tried: Option<&Waiter>) -> bool {
    let own = &waiter.request;
    let has_same_rules =
        |tried: &Waiter| tried.asked.claims() == waiter.asked.claims() && admitted.address == own.address;
    Arc::ptr_eq(&own.limiter, &admitted.limiter)
        && (own.command.claims() == admitted.command.claims() || tried.is_some_and(has_same_rules))
        && (&own.parts, &own.quotas, own.locking) == (&admitted.parts, &admitted.quotas, admitted.locking)
        && (own.reserves, own.job) == (admitted.reserves, admitted.job)
}

impl Line {
    pub fn add(&mut self, number: u64, request: Request, asked: Command, deadline: Micros, cx: &mut Context) {
        self.id = RecordId::of(&request);
        self.members.insert((group_of(&request), number));
        let group = group_of(&request);
        let deadline = deadline_of(&request, deadline);
        let waiter =
            Waiter { request, asked, deadline, queue: None, has_passed_parts: false, is_closing: false };
        self.waiters.insert(number, waiter);
        self.count(group, 1, cx);
    }

    pub fn remove(&mut self, number: u64, cx: &mut Context) -> Option<Request> {
        self.shift(number, None, false, cx);
        let request = self.waiters.remove(&number)?.request;
        self.members.remove(&(group_of(&request), number));
        self.count(group_of(&request), -1, cx);
        Some(request)
    }

    fn count(&mut self, group: Id, step: isize, cx: &mut Context) {
        let size = self.groups.remove(&group).unwrap_or(0).saturating_add_signed(step);
        if size > 0 {
            self.groups.push(group, size);
        }
        match self.waiters.last_key_value() {
            Some((&last, _)) => cx.lines.push(self.id, (WaitPriority::of(last), self.waiters.len())),
            None => cx.lines.remove(&self.id),
        };
        cx.waiters = cx.waiters.saturating_add_signed(step);
    }

    /// Every change to a queue goes through here, so that the queue is served afterwards. Earlier waiters' queues go first.
    pub fn touch<R>(&mut self, id: QueueId, cx: &mut Context, change: impl FnOnce(&mut Queue) -> R) {
        let queue = self.queues.entry(id).or_default();
        change(queue);
        let first = queue.waiters.first().copied().unwrap_or(u64::MAX);
        cx.timers.set_ranked(Timer::Queue(self.id, id), Micros::ZERO, first);
    }

    /// Called when this process has made room. The waiters of these queues are tried again at once.
    pub fn wake(&mut self, queues: impl IntoIterator<Item = QueueId>, cx: &mut Context) {
        let serial = cx.serial;
        for id in queues {
            self.touch(id, cx, |queue| queue.woken = serial);
        }
    }

    /// For a change that has just been answered: whether a later try was answered first, and so knows nothing of it. That
    /// happens when the change had to be sent again.
    pub fn has_overtaken(&self, change: &Request) -> bool {
        let is_later =
            |queue: &Queue| queue.current().is_some_and(|last| last.request.serial > change.serial);
        self.find_queue(change, |_, queue| is_later(queue)).is_some()
    }

    /// Takes the waiter out of its queue, and puts it in `to`. One that has passed its parts keeps their turn.
    pub fn shift(&mut self, number: u64, to: Option<QueueId>, has_passed_parts: bool, cx: &mut Context) {
        let Some(waiter) = self.waiters.get_mut(&number) else { return };
        let (from, deadline) = (waiter.queue, waiter.deadline);
        let step = i64::from(has_passed_parts) - i64::from(waiter.has_passed_parts);
        (waiter.queue, waiter.has_passed_parts) = (to, has_passed_parts);
        if step != 0 {
            for part in waiter.request.part_ids().collect::<Vec<_>>() {
                self.touch(Some(part), cx, |queue| queue.count_trying(number, step));
            }
        }
        if let Some(id) = from {
            self.touch(id, cx, |queue| queue.remove(number, deadline));
        }
        if let Some(id) = to {
            self.touch(id, cx, |queue| queue.add(number, deadline));
        }
    }

    /// Gives a queued waiter another `max`, and tries it again.
    pub fn change_request(&mut self, number: u64, request: Request, cx: &mut Context) {
        let Some(&Waiter { queue, has_passed_parts, deadline, .. }) = self.waiters.get(&number) else {
            return;
        };
        self.wake(queues_of(&request), cx);
        self.shift(number, None, has_passed_parts, cx);
        let deadline = deadline_of(&request, deadline);
        self.waiters
            .entry(number)
            .and_modify(|waiter| (waiter.request, waiter.deadline) = (request, deadline));
        self.shift(number, queue, has_passed_parts, cx);
    }

    /// Who gets the admission of waiter `number`'s try. Room can appear between two tries, so an earlier waiter may have been
    /// refused just before. If that one asks for the same at the same priority, it is served first, and `number` takes over any try that it has.
    pub fn first_in_turn(&mut self, number: u64, admitted: &Request) -> u64 {
        let (group, tried) = (group_of(admitted), self.waiters.get(&number));
        // A waiter whose peek is on its way has run out of time.
        let wants_it = |waiter: &Waiter| {
            (waiter.queue.is_some() || waiter.has_passed_parts) && would_serve(waiter, admitted, tried)
        };
        let first_equal = number - number % WaitPriority::STEP;
        let mut earlier = self.members.range((group, first_equal)..(group, number)).map(|&(_, other)| other);
        let first = earlier.find(|other| wants_it(&self.waiters[other])).unwrap_or(number);
        if first != number
            && let Some(earlier) = self.tries.iter_mut().find(|each| each.number == first)
        {
            earlier.number = number;
        }
        first
    }

    /// The first of the request's queues that passes the test.
    pub fn find_queue(&self, request: &Request, test: impl Fn(QueueId, &Queue) -> bool) -> Option<QueueId> {
        queues_of(request).find(|id| self.queues.get(id).is_some_and(|queue| test(*id, queue)))
    }

    /// The queue at which the waiter must stop. A newcomer also stops where enough are being tried already, or where
    /// it could pass one of them.
    pub fn stop_for(&self, number: u64, is_new: bool) -> Option<QueueId> {
        let request = &self.waiters[&number].request;
        self.find_queue(request, |id, queue| {
            queue.has_earlier_than(number)
                || is_new
                    && (queue.is_saturated(id, request, WaitPriority::of(number))
                        || id == WHOLE && self.could_pass_last_try(number, request))
        })
    }

    /// Whether this serial is a try's, whose waiter has an earlier one in its queues.
    pub fn is_try_behind(&self, serial: u64) -> bool {
        let tried =
            self.tries.iter().find(|each| each.serial == serial && self.waiters.contains_key(&each.number));
        tried.is_some_and(|tried| self.stop_for(tried.number, false).is_some())
    }

    /// Whether the request could fit where the latest try does not. It would then be admitted before that earlier waiter.
    fn could_pass_last_try(&self, number: u64, request: &Request) -> bool {
        let Some(last) = self.tries.back().filter(|last| !last.is_peek && last.number < number) else {
            return false;
        };
        let is_lower = WaitPriority::of(number) > WaitPriority::of(last.number);
        self.waiters.get(&last.number).is_some_and(|last| is_lower || could_pass(request, &last.request))
    }

    /// Makes the waiter's next check: an acquire, or a peek that only gets its figures.
    pub fn start_try(&mut self, number: u64, is_peek: bool, cx: &mut Context) -> Request {
        // A peek takes no room, so no queue waits for it.
        self.shift(number, None, !is_peek, cx);
        self.touch(WHOLE, cx, |queue| queue.count_trying(number, i64::from(!is_peek)));
        let Waiter { request, deadline, .. } = &self.waiters[&number];
        let claims = request.command.claims();
        let mut check = request.follow_up(Command::Peek(claims.into()));
        if !is_peek {
            let queues = (0..claims.len()).map(|tier| self.queues.get(&queue_of(request, tier)));
            let priority = WaitPriority::of(number);
            let behind = queues.map(|queue| queue.map_or(0, |queue| queue.count(priority))).collect();
            let turn = turns::turn(request, priority, *deadline > cx.now.timers, behind, cx.round_trip);
            let command = Command::Acquire(claims.into(), OnRefusal::TakePlace(Box::new(turn)));
            check = Request { command, ..request.clone() };
        }
        check.sender = Sender::Line;
        cx.stamp(&mut check);
        self.tries.push_back(Try { number, serial: check.serial, sent_at: cx.now.timers, is_peek });
        check
    }

    /// `new` is the latest serial.
    pub fn renumber_try(&mut self, old: u64, new: u64) {
        let place = self.tries.binary_search_by_key(&old, |each| each.serial);
        let earlier = place.ok().and_then(|place| self.tries.remove(place));
        self.tries.extend(earlier.map(|earlier| Try { serial: new, ..earlier }));
    }

    /// When the earlier waiters in the request's queues may get room, as advice for one who gives up behind them.
    pub fn advice(&self, request: &Request, now: Micros) -> Cause {
        let room_at = queues_of(request).filter_map(|id| {
            let queue = self.queues.get(&id)?;
            Some(queue.schedule(id, &self.waiters[queue.waiters.first()?].request, 0).1)
        });
        let wait = room_at.max().unwrap_or_default().saturating_sub(now);
        Cause::PlaceInLine(wait.millis().max(ADVISED_WAIT))
    }

    /// Removes a waiter to make room for `newcomer`. That is one of the lowest priority, and if possible the last of the largest
    /// group. Among equals it is nobody if the newcomer's group is as large.
    pub fn displace_for(
        &mut self,
        newcomer: &Request,
        priority: WaitPriority,
        cx: &mut Context,
    ) -> Option<Request> {
        let (&last, _) =
            self.waiters.last_key_value().filter(|(last, _)| WaitPriority::of(**last) >= priority)?;
        let own = self.groups.get_priority(&group_of(newcomer)).copied().unwrap_or(0);
        let (&group, &size) = self.groups.peek()?;
        let &(_, of_group) = self.members.range(..=(group, u64::MAX)).next_back()?;
        let is_lowest = WaitPriority::of(of_group) == WaitPriority::of(last);
        if WaitPriority::of(last) == priority
            && self.id == RecordId::of(newcomer)
            && !(is_lowest && size > own + 1)
        {
            return None;
        }
        let number = if is_lowest { of_group } else { last };
        self.remove(number, cx)
    }
}

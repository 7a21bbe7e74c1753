//! This process's side of taking turns with others. algorithm/turns.lua has the rules.

use super::queue::{LONGEST_SLEEP, POLL_EVERY, Queue, Reservation, TryResult, tiers_of};
use crate::algorithm::fixed_window;
use crate::clock::Micros;
use crate::command::{Command, Placing, Request, Turn, WaitPriority};
use crate::engine::context::Context;
use crate::engine::timers::QueueId;
use crate::policy::PerTier;

/// How late a process may ask again before it loses its place.
const GRACE: Micros = Micros(250_000);

pub fn turn(
    request: &Request,
    priority: WaitPriority,
    stays: bool,
    behind: PerTier<u64>,
    round_trip: Micros,
) -> Turn {
    let only_polls = request.policy().tiers.iter().all(|tier| tier.is_concurrent());
    let pause = if only_polls { POLL_EVERY } else { LONGEST_SLEEP };
    Turn { lasts: (pause + GRACE + round_trip * 2).millis(), stays, priority, behind }
}

impl Queue {
    /// A lone fixed window has a new line in each window. A queue that may sleep until then takes its place in advance, or
    /// the first process to wake would take the whole window.
    pub fn reserve(&mut self, id: QueueId, first: &Request, cx: &mut Context) {
        let Some(last) = self.last.as_ref().filter(|_| first.policy().is_lone_fixed_window()) else { return };
        let (span, at) = (first.policy().tiers[0].window, last.reading.at);
        let priority = self.priority();
        let (window, waiting, turns) =
            (at.bucket(span) + 1, self.count(priority), last.reading.place(0).turns);
        let left = fixed_window::left(span, at).micros();
        let is_ending = left <= LONGEST_SLEEP + last.round_trip && cx.now.timers < last.received + left;
        let Reservation(reserved, for_waiters, after_turns) = self.reservation;
        if is_ending && ((window, priority) != reserved || waiting >= 2 * for_waiters || turns > after_turns)
        {
            self.reservation = Reservation((window, priority), waiting, turns);
            write_place(last, id, first, (priority, waiting), true, cx);
        }
    }

    /// Gives up the places of a queue whose last waiters have left unserved.
    pub fn give_up_place(&self, id: QueueId, cx: &mut Context) {
        let Some(last) = &self.last else { return };
        let nobody = (last.priority().unwrap_or_default(), 0);
        write_place(last, id, &last.request, nobody, false, cx);
        if self.reservation.0.0 > last.reading.at.bucket(last.request.policy().tiers[0].window) {
            write_place(last, id, &last.request, nobody, true, cx);
        }
    }
}

/// It writes nothing unless the last outcome shows that this process has a place.
fn write_place(
    last: &TryResult,
    id: QueueId,
    request: &Request,
    (priority, waiting): (WaitPriority, u64),
    in_next_window: bool,
    cx: &mut Context,
) {
    let Some(tier) = tiers_of(request, id).find(|&tier| last.reading.place(tier).waiting > 0) else { return };
    let claims: PerTier<_> = request.command.claims().into();
    let turn = turn(request, priority, false, claims.iter().map(|_| waiting).collect(), last.round_trip);
    let placing = Placing { claims, turn, tier, turns: last.reading.place(tier).turns, in_next_window };
    cx.send(Request { hold: 0, ..request.follow_up(Command::Place(Box::new(placing))) });
}

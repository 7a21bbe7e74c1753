//! The one rule for load: a job is sent if its answer can come in time, and is otherwise refused unsent.
//!
//! What is sent can no longer be refused uncounted, so only a window of work may be in flight to a server. It covers
//! the round trip and a little more. The rest waits in the node's queue.

use crate::clock::Micros;
use crate::store::Failure;
use crate::store::redis::settings::Timing;

/// What Redis is taken to spend on one unit of weight. If it is slower, round trips grow and the window shrinks.
const TIME_PER_WEIGHT: u64 = 2;
/// The work that may wait inside Redis, so that it does not idle while replies are read.
const QUEUED_IN_REDIS: Micros = Micros(14_000);
/// How long the shortest round trip stands for the distance, unless a lone batch measures it anew.
const DISTANCE_KEPT_FOR: Micros = Micros(5_000_000);

#[derive(Default)]
pub struct Load {
    /// The round trip when nothing is queued, and when it was measured.
    pub distance: Micros,
    measured_at: Micros,
    /// The longest recent round trip. It falls by an eighth of the gap with each shorter one.
    peak: Micros,
    pub in_flight: u64,
    /// When a job last had to wait for room in the window.
    pub saturated_at: Micros,
}

impl Load {
    /// `alone` says that no other batch was in flight with this one.
    pub fn measure(&mut self, round_trip: Micros, alone: bool, now: Micros) {
        if alone || round_trip <= self.distance || now >= self.measured_at + DISTANCE_KEPT_FOR {
            (self.distance, self.measured_at) = (round_trip, now);
        }
        self.peak = round_trip.max(self.peak - self.peak.saturating_sub(round_trip) / 8);
    }

    /// The weight that may still be sent. A busy client leaves the last quarter of the window to the others.
    #[inline]
    pub fn room(&self, timing: Timing, busy_client: bool) -> u64 {
        let window = (self.distance + QUEUED_IN_REDIS).min(self.slack(timing) / 3).0 / TIME_PER_WEIGHT;
        (if busy_client { window / 4 * 3 } else { window }).saturating_sub(self.in_flight)
    }

    /// Whether the work in flight would take half of the time that a new job has to spare.
    pub fn is_swamped(&self, timing: Timing) -> bool {
        self.in_flight * TIME_PER_WEIGHT > (self.slack(timing) / 2).0
    }

    /// Whether a job that is sent now can be answered by its deadline. One from a backlog needs time to spare, since
    /// it would be refused if late, and should not be charged as well.
    #[inline]
    pub fn is_in_time(&self, since: Micros, timing: Timing, now: Micros) -> bool {
        let needed = match self.failure(since) {
            Failure::Overload => self.peak + (self.slack(timing) / 2).min(self.peak + timing.margin * 2),
            _ => self.distance,
        };
        now + needed <= since + timing.deadline
    }

    /// Why a job ran out of time. A flood must never earn the local budget of an outage.
    #[inline]
    pub fn failure(&self, since: Micros) -> Failure {
        if since <= self.saturated_at { Failure::Overload } else { Failure::Outage }
    }

    fn slack(&self, timing: Timing) -> Micros {
        timing.deadline.saturating_sub(self.peak)
    }
}

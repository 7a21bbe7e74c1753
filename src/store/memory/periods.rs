//! The counters of periods, and the marks of their thresholds. period.lua is its twin in Redis.

use super::{Memory, Slot};
use crate::algorithm::period::{Count, level};
use crate::clock::Millis;
use crate::command::Request;
use crate::key::{Id, secret_hash};
use crate::table::{Entry, Priority};

fn expiry(request: &Request, tier: usize, counter: Count) -> Millis {
    counter.ends + request.policy().tiers[tier].period.map_or(Millis::ZERO, |period| period.kept_for())
}

impl Memory {
    /// The counter that the request is about, which may be that of the period before.
    pub(super) fn read_period(&mut self, request: &Request, tier: usize, now: Millis) -> Count {
        let counter = request.counter(tier, request.time_in(tier, now));
        Count { count: self.number(counter.id, now), ..counter }
    }

    pub(super) fn write_period(&mut self, request: &Request, tier: usize, counter: Count, now: Millis) {
        let priority = Priority::admitted(counter.count, request.shown_max(tier));
        self.set_number(counter.id, counter.count, priority, expiry(request, tier, counter), now);
    }

    /// Marks the thresholds that are newly reached, and returns a bit for each.
    pub(super) fn tell(&mut self, request: &Request, tier: usize, counter: Count, now: Millis) -> u8 {
        let (max, expires, mut bits) = (request.shown_max(tier), expiry(request, tier, counter), 0);
        for (place, &threshold) in request.thresholds(tier).iter().enumerate() {
            // A mark is one more than the highest `max` that the threshold was reported for.
            let id = || secret_hash((counter.id, threshold));
            if counter.count >= level(threshold, max) && self.number(id(), now) <= max {
                self.set_number(id(), max + 1, Priority::admitted(1, 1), expires, now);
                bits |= 1 << place;
            }
        }
        bits
    }

    fn number(&mut self, id: Id, now: Millis) -> u64 {
        let read = |slot: &mut Slot| match *slot {
            Slot::Counter { count, .. } if slot.expires() > now => count,
            _ => 0,
        };
        self.table.update(id, now, read).unwrap_or(0)
    }

    fn set_number(&mut self, id: Id, count: u64, priority: Priority, expires: Millis, now: Millis) {
        let slot = if count == 0 { Slot::EMPTY } else { Slot::counter(count, priority, expires) };
        if let Err(slot) = self.table.update_or_return(id, now, slot, |old, new| *old = new) {
            self.put(id, slot, now);
        }
    }
}

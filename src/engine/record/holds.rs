//! Renews this process's holds, and sees their releases through.

use crate::algorithm::holds::Held;
use crate::algorithm::{Meter, Usage};
use crate::clock::{Micros, Millis};
use crate::command::{Command, Reply, Request, Sender};
use crate::decision::Reading;
use crate::engine::context::Context;
use crate::engine::timers::{RecordId, Timer, paced};
use crate::event::Event;
use crate::store::Finished;
use std::collections::BTreeMap;

/// Two renewals in a row may fail before a hold lapses.
const RENEWALS_PER_TTL: u64 = 3;
/// Until the store is back, a renewal or a release is tried this often.
const RETRY_AFTER: Micros = Micros(250_000);
/// Past this many releases that wait for the store, a hold whose release fails ends by its `ttl`.
const MOST_RELEASES: usize = 100_000;

/// By their ids.
#[derive(Default)]
pub struct KeptHolds {
    live: BTreeMap<u64, Hold>,
    released: BTreeMap<u64, Hold>,
}

struct Hold {
    /// Its next renewal, or its release.
    request: Request,
    /// One request at a time. If a renewal overtook the release, the hold would come back.
    is_in_flight: bool,
    /// The store is known to have it, so it has lapsed if it is not there.
    is_stored: bool,
    /// For a release: when the hold has ended by itself.
    lapses: Micros,
}

impl Hold {
    fn send(&mut self, cx: &mut Context) {
        if !std::mem::replace(&mut self.is_in_flight, true) {
            cx.mirror(&self.request);
            cx.send(self.request.clone());
        }
    }

    fn set_timer(&self, due: Micros, cx: &mut Context) {
        cx.timers.set(Timer::Hold(RecordId::of(&self.request), self.request.hold), due);
    }

    fn renew_later(&self, is_written: bool, cx: &mut Context) {
        let interval = self.request.policy().ttls().min().unwrap_or_default().micros() / RENEWALS_PER_TTL;
        self.set_timer(cx.now.timers + if is_written { interval } else { interval.min(RETRY_AFTER) }, cx);
    }

    fn take_reply(&mut self, finished: &Finished, cx: &mut Context) {
        let had_lapsed = matches!(finished.outcome, Ok(Reply::Held { had_lapsed: true }));
        if had_lapsed && self.is_stored && self.request.hold > cx.cleared {
            cx.events.push(Event::Lapsed { limiter: self.request.limiter.scope.name.clone() });
        }
        self.is_in_flight = false;
        self.is_stored =
            finished.request.command == Command::Renew && (self.is_stored || finished.outcome.is_ok());
    }
}

impl KeptHolds {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.live.is_empty() && self.released.is_empty()
    }

    /// One that was admitted in an outage is written to the store as soon as that is back.
    pub fn add(&mut self, check: &Request, is_stored: bool, cx: &mut Context) {
        let hold = Hold {
            request: check.follow_up(Command::Renew),
            is_in_flight: false,
            is_stored,
            lapses: Micros::MAX,
        };
        cx.mirror(&hold.request);
        hold.renew_later(is_stored, cx);
        self.live.insert(check.hold, hold);
    }

    /// Releases a hold, or one that the store may have given to a check whose reply never came.
    pub fn let_go(&mut self, request: Request, cx: &mut Context) {
        let live = self.live.remove(&request.hold);
        let (is_in_flight, is_stored) =
            live.map_or((false, false), |hold| (hold.is_in_flight, hold.is_stored));
        let lapses = cx.now.timers + request.policy().ttls().max().unwrap_or_default().micros();
        let mut hold = Hold { request, is_in_flight, is_stored, lapses };
        hold.set_timer(Micros::MAX, cx);
        // The slot is free here at once, even if the release must wait for a renewal.
        cx.mirror(&hold.request);
        hold.send(cx);
        cx.releases += 1;
        self.released.insert(hold.request.hold, hold);
    }

    pub fn send(&mut self, id: u64, cx: &mut Context) {
        if let Some(hold) = self.live.get_mut(&id).or(self.released.get_mut(&id)) {
            hold.send(cx);
        }
    }

    pub fn has(&self, id: u64) -> bool {
        self.live.contains_key(&id)
    }

    /// Takes the reply to a renewal. True if the hold's release was waiting for that, and has now been sent.
    pub fn renewed(&mut self, finished: &Finished, cx: &mut Context) -> bool {
        if let Some(hold) = self.live.get_mut(&finished.request.hold) {
            hold.take_reply(finished, cx);
            hold.renew_later(finished.outcome.is_ok(), cx);
        }
        let Some(hold) = self.released.get_mut(&finished.request.hold) else { return false };
        hold.take_reply(finished, cx);
        hold.send(cx);
        true
    }

    pub fn released(&mut self, finished: &Finished, cx: &mut Context) {
        cx.answer_change(finished.request, finished.outcome.is_ok());
        let Some(hold) = self.released.get_mut(&finished.request.hold) else { return };
        hold.take_reply(finished, cx);
        hold.request.sender = Sender::Engine;
        if finished.outcome.is_err() && cx.now.timers < hold.lapses && cx.releases <= MOST_RELEASES {
            return hold.set_timer(cx.now.timers + paced(RETRY_AFTER, cx.releases), cx);
        }
        hold.set_timer(Micros::MAX, cx);
        cx.releases -= 1;
        self.released.remove(&finished.request.hold);
    }

    /// For when the store may have lost its data.
    pub fn write_again(&mut self, cx: &mut Context) {
        self.live.values_mut().for_each(|hold| hold.send(cx));
    }

    /// A store that counts fewer holds than this process has must have lost some, so they are written again. If they
    /// alone fill a cap, it returns the reading that the store should have given in place of this admission's.
    #[inline]
    pub fn over_the_cap(
        &mut self,
        request: &Request,
        reading: &Reading,
        cx: &mut Context,
    ) -> Option<Reading> {
        self.live.keys().next().filter(|oldest| request.hold != 0 && **oldest > cx.cleared)?;
        let tier =
            request.policy().tiers.iter().position(|tier| tier.is_concurrent() && tier.per.is_none())?;
        let (count, claims) = (self.live.len() as u64, request.command.claims());
        if reading.usage[tier].used(Millis::ZERO, reading.at) > count {
            return None;
        }
        self.write_again(cx);
        let mut corrected = reading.clone();
        corrected.uncharge(claims);
        corrected.usage[tier] = Usage::Holds(Held { count });
        (count >= claims[tier].max).then_some(corrected)
    }

    pub fn abandon(&mut self, id: u64, cx: &mut Context) {
        if let Some(hold) = self.live.remove(&id) {
            hold.set_timer(Micros::MAX, cx);
        }
    }

    /// Stops renewing the handle's holds, and tries its releases a last time.
    pub fn close(&mut self, handle: u32, cx: &mut Context) {
        let is_own = |hold: &Hold| hold.request.limiter.handle == handle;
        self.live.values_mut().filter(|hold| is_own(hold)).for_each(|hold| hold.set_timer(Micros::MAX, cx));
        self.live.retain(|_, hold| !is_own(hold));
        for hold in self.released.values_mut().filter(|hold| is_own(hold)) {
            hold.lapses = Micros::ZERO;
            hold.send(cx);
        }
    }
}

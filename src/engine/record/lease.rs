//! Takes a share of a busy key's budget in one call, and admits checks from it without leaving the thread.
//!
//! A share is charged before it is used. What is left of it goes back as an ordinary settlement. A check that no share
//! covers takes the ordinary path.

use crate::algorithm::Meter;
use crate::algorithm::fixed_window::{FRACTION_HELD, left};
use crate::clock::{Micros, Millis};
use crate::command::{Command, OnRefusal, Request};
use crate::decision::Reading;
use crate::engine::context::Context;
use crate::engine::shared::BUSY_AFTER;
use crate::engine::timers::{RecordId, Timer};
use crate::policy::{Claim, PerTier};

/// How long after it was asked for a share may be used, which bounds how late a reset or block elsewhere is seen.
const USABLE_FOR: Micros = Micros(1_000_000);
const RENEWED_AFTER: Micros = Micros(600_000);
/// A share is sized to last this long, and goes back when its key has been quiet for as long.
const LASTS_FOR: Micros = Micros(500_000);
/// All leases are reviewed on one beat, so that steady keys are topped up in one call.
const REVIEWED_EVERY: Micros = Micros(100_000);
/// At a window's very end a share is of no use, and is not asked for again at once.
const SHORTEST_PAUSE: Micros = Micros(500);
/// In checks. A smaller share would save too little.
const FIRST_SHARE: u64 = 16;
const SMALLEST_SHARE: u64 = 4;
/// A share is at most this many times the last, so that a short burst takes little.
const GROWTH: u64 = 8;
/// A share is at most half of what its process has used, so that many processes leave little idle between them. This
/// fraction of what is left is too small to matter, and is allowed anyway.
const FRACTION_IGNORED: u64 = 256;

/// Units that Redis has charged, and that no check has used yet.
struct Share {
    units: u64,
    /// Redis's last word, less those units. Checks that the share admits are added to it.
    reading: Reading,
    read_at: Millis,
    /// The request that took it.
    serial: u64,
    asked_at: Micros,
    usable_until: Micros,
}

/// Units to give back, as the admission that they would have been.
pub struct Unused {
    pub admission: Request,
    pub reading: Reading,
}

impl Unused {
    /// `request` took the units, and `reading` counts them.
    pub fn new(request: &Request, units: u64, reading: Reading) -> Self {
        let claims = request.command.claims().iter().map(|claim| Claim { cost: units, ..*claim }).collect();
        Self { admission: request.follow_up(Command::Acquire(claims, OnRefusal::Nothing)), reading }
    }
}

#[derive(Default)]
struct Demand {
    /// The last check's cost, and when it came.
    cost: u64,
    seen_at: Micros,
    /// The units that checks have wanted since the lease began, and since it last asked for a share.
    total: u64,
    recent: u64,
}

pub struct Lease {
    /// The check that made the key busy. Its claims have the `max` that the lease is good for.
    model: Request,
    share: Option<Share>,
    demand: Demand,
    /// What it aims to hold, and what Redis last said was left.
    size: u64,
    room: u64,
    /// When the shortest window ends, as Redis last reported it.
    turns_at: Micros,
    asking: Option<u64>,
    asked_at: Micros,
    paused_until: Micros,
}

impl Lease {
    /// For the key of a check that was admitted with this reading. It asks for its first share.
    pub fn start(request: &Request, reading: &Reading, cx: &mut Context) -> Self {
        let (claims, now) = (request.command.claims(), cx.now.store);
        let cost = claims[0].cost;
        let mut lease = Self {
            model: request.clone(),
            share: None,
            demand: Demand { cost, seen_at: now, total: cost * u64::from(BUSY_AFTER), recent: 0 },
            size: 0,
            room: reading.room(request.policy(), claims),
            turns_at: now,
            asking: None,
            asked_at: now,
            paused_until: now,
        };
        lease.top_up(cx);
        lease
    }

    pub fn timer(&self) -> Timer {
        Timer::Lease(RecordId::of(&self.model))
    }

    pub fn has_units(&self) -> bool {
        self.share.as_ref().is_some_and(|share| share.units > 0)
    }

    /// The serial of the share that is on its way.
    pub fn asking(&self) -> Option<u64> {
        self.asking
    }

    pub fn pause(&mut self, now: Micros) {
        self.paused_until = now + REVIEWED_EVERY;
    }

    /// The share that it asked for has not come.
    pub fn miss_share(&mut self, now: Micros) {
        self.asking = None;
        self.pause(now);
    }

    /// Takes the share that it asked for. It gives the old one, if that must go back.
    pub fn take_share(
        &mut self,
        request: &Request,
        units: u64,
        reading: &Reading,
        now: Micros,
    ) -> Option<Unused> {
        let (policy, asked_at) = (request.policy(), self.asked_at);
        self.asking = None;
        self.learn(reading, now);
        let counted =
            reading.usage.iter().map(|usage| usage.used(Millis::ZERO, reading.at)).min().unwrap_or(0);
        let is_of_these_windows = |old: &mut Share| {
            policy.tiers.iter().all(|tier| old.read_at.bucket(tier.window) == reading.at.bucket(tier.window))
        };
        // If Redis no longer counts the old units, another process has reset the key, and they are gone.
        let carried =
            self.share.take_if(is_of_these_windows).map(|old| old.units).filter(|old| counted >= units + old);
        let mut share = Share {
            units: units + carried.unwrap_or(0),
            reading: reading.clone(),
            read_at: reading.at,
            serial: request.serial,
            asked_at,
            usable_until: asked_at,
        };
        share.reading.uncharge(&self.costing(share.units));
        // Redis read its clock after we asked, so this is never past a window's end, whatever our clock shows.
        let in_window = policy.tiers.iter().map(|tier| left(tier.window, reading.at) - Millis(1)).min();
        share.usable_until += in_window.unwrap_or_default().micros().min(USABLE_FOR);
        let old = self.give_up_share();
        self.share = Some(share);
        old
    }

    pub fn give_up_share(&mut self) -> Option<Unused> {
        let Share { units, mut reading, serial, .. } = self.share.take()?;
        reading.charge(self.model.policy(), &self.costing(units));
        Some(Unused::new(&Request { serial, ..self.model.clone() }, units, reading))
    }

    pub fn is_quiet(&self, now: Micros) -> bool {
        now >= self.demand.seen_at + LASTS_FOR
    }

    /// Tops up a share that is a quarter spent, and gives one that may no longer be used.
    pub fn review(&mut self, cx: &mut Context) -> Option<Unused> {
        let now = cx.now.store;
        cx.timers.set(self.timer(), REVIEWED_EVERY * (cx.now.timers.0 / REVIEWED_EVERY.0 + 1));
        if now >= self.share.as_ref()?.usable_until {
            return self.give_up_share();
        }
        if self.may_ask(now) && self.demand.recent > self.size / 4 {
            self.top_up(cx);
        }
        None
    }

    /// Admits the check from the share, if that covers it, and asks for more before it runs out.
    #[inline(always)]
    pub fn spend(&mut self, request: &Request, cx: &mut Context) -> Option<&Reading> {
        let (claims, now) = (request.command.claims(), cx.now.store);
        if !request.limiter.leases
            || matches!(request.command, Command::Peek(_))
            || self.model.command.claims().iter().zip(claims).any(|(own, claim)| own.max != claim.max)
        {
            return None;
        }
        let cost = claims[0].cost;
        self.demand =
            Demand { cost, seen_at: now, recent: self.demand.recent.saturating_add(cost), ..self.demand };
        let share = self.share.as_mut().filter(|share| share.units >= cost && now < share.usable_until);
        let is_covered = share.map(|share| share.units -= cost).is_some();
        let is_low = |share: &Share| {
            share.units <= self.size / 2 || now >= share.usable_until.min(share.asked_at + RENEWED_AFTER)
        };
        if self.share.as_ref().is_none_or(is_low) && self.may_ask(now) {
            self.top_up(cx);
        }
        let share = self.share.as_mut().filter(|_| is_covered)?;
        share.reading.at = share.read_at + (now - share.asked_at).millis();
        share.reading.charge(request.policy(), claims);
        Some(&share.reading)
    }

    #[inline]
    fn may_ask(&self, now: Micros) -> bool {
        self.asking.is_none() && now >= self.paused_until
    }

    /// Asks for what the key's rate calls for. The store cuts that down to a fraction of what is really left.
    #[cold]
    fn top_up(&mut self, cx: &mut Context) {
        let (now, cost) = (cx.now.store, self.demand.cost.max(1));
        let usable = self.share.as_ref().filter(|share| now < share.usable_until);
        let held = usable.map_or(0, |share| share.units);
        let by_rate =
            self.demand.recent.saturating_mul(LASTS_FOR.0) / now.saturating_sub(self.asked_at).0.max(1);
        let wanted = if self.size == 0 { FIRST_SHARE * cost } else { by_rate.min(self.size * GROWTH) };
        self.demand.total = self.demand.total.saturating_add(std::mem::take(&mut self.demand.recent));
        // Units that outlast the window would refuse other processes' checks at its end.
        let left = Some(self.turns_at.saturating_sub(now)).filter(|left| (1..LASTS_FOR.0).contains(&left.0));
        let in_window = by_rate.saturating_mul(left.unwrap_or(LASTS_FOR).0) / LASTS_FOR.0;
        let needed = if now > self.asked_at { in_window } else { wanted };
        let modest = (self.demand.total / 2).min(needed).max(self.room / FRACTION_IGNORED);
        (self.size, self.asked_at) = (wanted.min(modest).min((self.room + held) / FRACTION_HELD), now);
        if self.size < SMALLEST_SHARE * cost {
            // The key has slowed down, or its budget is nearly gone. It starts afresh in a while, or when a window turns.
            let a_while = USABLE_FOR.min(self.model.policy().tiers[0].window.micros() / 4);
            (self.size, self.paused_until) = (0, usable.map_or(now + a_while, |share| share.usable_until));
            return;
        }
        let share = Command::Share { claims: self.costing(1), units: self.size.saturating_sub(held), held };
        (self.asking, self.paused_until) = (Some(cx.send(self.model.follow_up(share))), now + SHORTEST_PAUSE);
    }

    pub fn learn(&mut self, reading: &Reading, now: Micros) {
        let policy = self.model.policy();
        self.room = reading.room(policy, self.model.command.claims());
        self.turns_at = now + left(policy.tiers[0].window, reading.at).micros();
    }

    fn costing(&self, cost: u64) -> PerTier<Claim> {
        self.model.command.claims().iter().map(|claim| Claim { cost, ..*claim }).collect()
    }
}

//! Remembers who was refused, so that a flood costs Redis almost nothing and an outage frees nobody. It also remembers
//! resets, which void earlier receipts.
//!
//! It keeps the reading that led to the refusal, not the answer. Usage only grows without a refund or a reset, so
//! whatever that reading refuses a moment later, at any cost or `max`, Redis would refuse too.

use crate::algorithm::Usage;
use crate::clock::{Micros, Millis};
use crate::command::{Command, Request, Sender};
use crate::decision::Reading;
use crate::key::Id;
use crate::policy::{Claim, PerTier};
use crate::table::Standing;
use std::collections::BTreeMap;
use tokio::sync::{Semaphore, SemaphorePermit};

/// How long a reading is trusted while Redis answers, which bounds how late a reset elsewhere is seen.
pub const TRUSTED_FOR: Micros = Micros(1_000_000);
/// At this age one check goes to Redis while the rest are still answered here. Otherwise the whole flood would reach
/// Redis each time the reading runs out.
const RENEWED_AFTER: Micros = Micros(900_000);
const RESET_KEPT_FOR: Millis = Millis(3_600_000);
/// Over all keys of the process. Past it, a key's new part takes the place of one of its others.
static PARTS: Semaphore = Semaphore::const_new(50_000);

#[derive(Default)]
pub struct Remembered {
    whole: Notes,
    parts: BTreeMap<Id, (Notes, Option<SemaphorePermit<'static>>)>,
    parts_expire: Millis,
    /// Settlements, resets and blocks. A refusal that is answered before them may be out of date.
    pub changes_in_flight: u32,
    /// The reading that was last put together from the whole key's and its parts'.
    joined: Option<Box<Reading>>,
}

/// About the whole key, or about one part.
#[derive(Default)]
struct Notes {
    known: Option<Box<Known>>,
    /// For each tier, the last reset that cleared it. Empty if there was none.
    resets: Box<[Reset]>,
}

#[derive(Clone, Copy, Default)]
pub struct Reset {
    pub serial: u64,
    at: Millis,
    is_of_period: bool,
}

impl Reset {
    /// Whether it has wiped a charge. It never touches the period before.
    pub fn voids(self, serial: u64, ends: Millis) -> bool {
        self.serial > serial && !(self.is_of_period && ends <= self.at)
    }
}

struct Known {
    reading: Reading,
    /// The largest costs that were refused. The reading is kept for as long as it refuses them.
    refused: PerTier<Claim>,
    /// The reading's time on the store's clock, and on ours.
    read_at: Millis,
    received: Micros,
    /// On our clock: when the next check goes to Redis, and when all do.
    renewed_at: Micros,
    trusted_until: Micros,
    standing: Standing,
    expires: Millis,
}

impl Notes {
    fn expires(&self) -> Millis {
        let known = self.known.as_ref().map_or(Millis::ZERO, |known| known.expires);
        self.resets.iter().map(|reset| reset.at + RESET_KEPT_FOR).fold(known, Millis::max)
    }

    fn replace(&mut self, mut known: Box<Known>) {
        let earlier = self.known.iter().flat_map(|earlier| &earlier.refused);
        known.refused.iter_mut().zip(earlier).for_each(|(new, old)| new.cost = new.cost.max(old.cost));
        self.known = Some(known);
    }

    /// What is known, brought up to now.
    #[inline]
    fn at(&mut self, request: &Request, now: Micros) -> Option<&mut Known> {
        let known = self.known.as_deref_mut()?;
        known.reading.advance(request.policy(), known.read_at + now.saturating_sub(known.received).millis());
        request.align(&mut known.reading);
        Some(known)
    }
}

impl Remembered {
    #[inline]
    pub fn expires(&self) -> Millis {
        self.whole.expires().max(self.parts_expire)
    }

    pub fn standing(&self) -> Standing {
        self.whole.known.as_ref().map_or(Standing::Under, |known| known.standing)
    }

    pub fn forget(&mut self) {
        *self = Self { changes_in_flight: self.changes_in_flight, ..Self::default() };
    }

    /// A trusted reading that refuses this check, with the very wait that Redis would give.
    #[inline]
    pub fn recent_refusal(&mut self, request: &Request, now: Micros) -> Option<&Reading> {
        self.whole.known.as_ref()?;
        let is_trusted = request.parts.is_none() || self.join(request, now);
        let known = self.whole.at(request, now).filter(|known| is_trusted && now < known.trusted_until)?;
        let reading = self.joined.as_deref().filter(|_| request.parts.is_some()).unwrap_or(&known.reading);
        // Redis must see the refusal that starts a lockout.
        if request.lockout().is_some() && reading.locked_until == Millis::ZERO && !reading.has_shares {
            return None;
        }
        let mut tiers = reading.tiers(request.policy(), request.command.claims());
        let longest = tiers.try_fold(reading.lock(), |longest, (usage, terms)| {
            // A log cannot tell the wait of another cost, but that is never more than its window.
            let covered = (reading.lock() >= terms.window).then_some(Millis::ZERO);
            Some(longest.max(reading.exact_wait(usage, terms).or(covered)?))
        })?;
        if longest > Millis::ZERO && now >= known.renewed_at {
            known.renewed_at = Micros::MAX;
            return None;
        }
        (longest > Millis::ZERO).then_some(reading)
    }

    /// A reading of any age that refuses this check.
    pub fn standing_refusal(&mut self, request: &Request, now: Micros) -> Option<Reading> {
        self.whole.known.as_ref()?;
        self.join(request, now);
        let (mut reading, policy, claims) =
            (*self.joined.take()?, request.policy(), request.command.claims());
        // A log's summary keeps its whole count. It refuses for certain only until the entry that it names has left.
        for (usage, terms) in reading.usage.iter_mut().zip(policy.terms(claims)) {
            let excess = usage.excess(terms, reading.at);
            if let Usage::Log(log) = usage {
                let last =
                    if (1..=excess).contains(&log.blocker_place.into()) { log.blocker } else { log.oldest };
                if last + terms.window <= reading.at {
                    log.count = 0;
                }
            }
        }
        (!reading.admits(policy, claims)).then_some(reading)
    }

    /// Puts together the reading for the request's parts. True if all those are known, and trusted.
    fn join(&mut self, request: &Request, now: Micros) -> bool {
        let Some(mut reading) = self.whole.at(request, now).map(|known| known.reading.clone()) else {
            return false;
        };
        let mut is_trusted = true;
        for (place, tier) in request.policy().tiers.iter().enumerate().filter(|(_, tier)| tier.per.is_some())
        {
            let known = request.part(place).and_then(|part| self.parts.get_mut(&part.id)?.0.at(request, now));
            is_trusted &= known.as_ref().is_some_and(|known| now < known.trusted_until);
            reading.usage[place] = known.map_or(Usage::none(tier.algorithm), |known| {
                // A slower reply leaves a reading further behind Redis's clock, perhaps in the window before.
                known.reading.advance(request.policy(), reading.at);
                known.reading.usage[place]
            });
        }
        self.joined = Some(Box::new(reading));
        is_trusted
    }

    /// Takes in what Redis has said to a check.
    #[inline]
    pub fn learn(&mut self, request: &Request, allowed: bool, reading: &Reading, at: Micros) {
        // The next waiter learns its wait here. It must ask instead to keep its place among other processes, or to hear
        // of their shares, which only a refusal tells.
        let is_last_admitted = || {
            !reading.admits(request.policy(), request.command.claims())
                && !request.limiter.leases
                && reading.places().iter().all(|place| place.others == 0)
        };
        if !allowed || request.sender == Sender::Line && is_last_admitted() {
            return self.remember(request, reading, at);
        }
        if self.whole.known.is_some() {
            // A smaller cost may fit while a refusal still stands.
            let stands = |known: &Known| !reading.admits(request.policy(), &known.refused);
            self.each(request, |notes| _ = notes.known.take_if(|known| !stands(known)));
            let is_known = |id| self.parts.get(&id).is_some_and(|(notes, _)| notes.known.is_some());
            if self.whole.known.is_some() || request.part_ids().any(is_known) {
                return self.remember(request, reading, at);
            }
            if self.parts_expire <= at.millis() {
                self.parts.clear();
            }
            // The other parts' refusals are joined to the whole key's reading, so that must stay.
            if !self.parts.is_empty() {
                self.whole.known = Some(self.known(request, reading, Standing::Spent, at));
            }
        }
    }

    pub fn remember(&mut self, request: &Request, reading: &Reading, at: Micros) {
        let standing = match request.command {
            _ if !reading.is_locked() => Standing::Spent,
            Command::Block { .. } => Standing::Blocked,
            _ => self.standing().max(Standing::Refused),
        };
        for id in request.part_ids() {
            let known = self.known(request, reading, standing, at);
            self.part(id, known.expires, at.millis()).replace(known);
        }
        let known = self.known(request, reading, standing, at);
        self.whole.replace(known);
    }

    fn known(
        &self,
        request: &Request,
        reading: &Reading,
        standing: Standing,
        received: Micros,
    ) -> Box<Known> {
        let (mut reading, policy) = (Reading { places: None, ..reading.clone() }, request.policy());
        // A slot may free at any moment.
        reading.forget_tiers(policy, |tier| policy.tiers[tier].is_concurrent());
        let lasts = reading.reset(policy).max(reading.lock()).max(TRUSTED_FOR.millis()) + Millis(1);
        Box::new(Known {
            refused: request.command.claims().into(),
            read_at: reading.at,
            received,
            renewed_at: received + RENEWED_AFTER,
            trusted_until: if self.changes_in_flight == 0 { received + TRUSTED_FOR } else { Micros::ZERO },
            standing,
            expires: received.millis() + lasts,
            reading,
        })
    }

    /// Adds a block that Redis could not be told of.
    pub fn block(&mut self, request: &Request, span: Millis, now: Micros) {
        // A reading moves on by whole milliseconds. Dated now, it would fall behind by the fraction at every block.
        let known = self.whole.at(request, now).map(|known| {
            (known.reading.clone(), known.received + now.saturating_sub(known.received).millis().micros())
        });
        let (mut reading, at) =
            known.unwrap_or_else(|| (Reading::unused(request.policy(), now.millis()), now));
        reading.locked_until = reading.locked_until.max(reading.at + span);
        self.remember(request, &reading, at);
    }

    /// Redis is about to know better, so what is known serves only if it does not answer.
    pub fn outdate(&mut self, request: &Request) {
        self.each(request, |notes| {
            notes.known.iter_mut().for_each(|known| known.trusted_until = Micros::ZERO)
        });
    }

    pub fn forget_tiers(&mut self, request: &Request, is_chosen: impl Fn(usize) -> bool) {
        self.each(request, |notes| {
            notes.known.iter_mut().for_each(|known| known.reading.forget_tiers(request.policy(), &is_chosen))
        });
    }

    /// Forgets what a reset clears.
    pub fn lift(&mut self, request: &Request) {
        self.forget_tiers(request, |tier| request.resets(tier));
        if let Some(known) = self.whole.known.as_mut().filter(|_| request.lifts_lock()) {
            (known.reading.locked_until, known.standing) = (Millis::ZERO, Standing::Under);
        }
    }

    pub fn note_reset(&mut self, request: &Request, now: Millis) {
        let tiers = &request.policy().tiers;
        for tier in (0..tiers.len()).filter(|&tier| request.resets(tier)) {
            let notes = match request.part(tier) {
                Some(part) => self.part(part.id, now + RESET_KEPT_FOR, now),
                None => &mut self.whole,
            };
            if notes.resets.is_empty() {
                notes.resets = vec![Reset::default(); tiers.len()].into();
            }
            notes.resets[tier] =
                Reset { serial: request.serial, at: now, is_of_period: tiers[tier].period.is_some() };
        }
        self.lift(request);
    }

    /// For each of the request's tiers, the last reset that cleared it.
    pub fn resets(&self, request: &Request) -> PerTier<Reset> {
        let of_tier = |tier| {
            let notes =
                request.part(tier).map_or(Some(&self.whole), |part| Some(&self.parts.get(&part.id)?.0));
            notes?.resets.get(tier).copied()
        };
        (0..request.policy().tiers.len()).map(|tier| of_tier(tier).unwrap_or_default()).collect()
    }

    /// Runs `change` on the notes of the whole key, and of the request's parts.
    fn each(&mut self, request: &Request, change: impl Fn(&mut Notes)) {
        change(&mut self.whole);
        for id in request.part_ids() {
            if let Some((notes, _)) = self.parts.get_mut(&id) {
                change(notes);
            }
        }
    }

    /// A part's notes, which will be needed until `expires`.
    fn part(&mut self, id: Id, expires: Millis, now: Millis) -> &mut Notes {
        self.parts_expire = self.parts_expire.max(expires);
        if !self.parts.contains_key(&id) {
            // Ids are random, so the next in order is any other part. It goes if it has expired, or if there is no room.
            let permit = PARTS.try_acquire().ok();
            let next = self.parts.range(id..).chain(&self.parts).next();
            let evicted =
                next.filter(|(_, (notes, _))| permit.is_none() || notes.expires() <= now).map(|(id, _)| *id);
            let freed = evicted.and_then(|id| self.parts.remove(&id)?.1);
            self.parts.insert(id, (Notes::default(), permit.or(freed)));
        }
        &mut self.parts.entry(id).or_default().0
    }
}

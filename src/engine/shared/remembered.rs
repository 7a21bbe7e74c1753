//! Remembers who was refused, so that a flood costs the store almost nothing and an outage frees nobody. It also remembers
//! resets, which void earlier receipts.
//!
//! It keeps the usage that led to the refusal, not the answer. Usage only grows without a refund or a reset, so whatever that
//! usage refuses a moment later, at any cost or `max`, the store would refuse too.
//!
//! There is a note for each counter: a client's tier, a part's tier, or a client's lock. So limiters that share a counter
//! share what is remembered of it.

use crate::algorithm::period::Count;
use crate::algorithm::{Algorithm, Meter, Terms, Usage};
use crate::clock::{Micros, Millis};
use crate::command::{Command, Request, Sender};
use crate::decision::Reading;
use crate::key::Id;
use crate::policy::{Claim, PerTier};
use crate::table::{Entry, Priority, Standing, Table};
use hashbrown::HashMap;
use smallvec::SmallVec;

/// How long a reading is trusted while the store answers, which bounds how late a reset elsewhere is seen.
pub const TRUSTED_FOR: Micros = Micros(1_000_000);
/// At this age one check goes to the store while the rest are still answered here. Otherwise the whole flood would reach
/// the store each time the reading runs out.
const RENEWED_AFTER: Micros = Micros(900_000);
const RESET_KEPT_FOR: Millis = Millis(3_600_000);
/// About 17 MB when full.
const MOST_COUNTERS: usize = 100_000;

pub struct Remembered {
    notes: Table<Note>,
    /// For each counter, its settlements, resets and blocks in flight. A refusal that is answered before them may be out of date.
    changes: HashMap<Id, u32>,
}

#[derive(Default)]
struct Note {
    known: Option<Box<Known>>,
    reset: Option<Reset>,
}

/// The last reset that cleared a counter.
#[derive(Clone, Copy, Default)]
pub struct Reset {
    pub serial: u64,
    at: Millis,
}

/// One counter's part of a reading. A tier has a `usage`, and a lock has `locked_until`.
struct Known {
    usage: Usage,
    locked_until: Millis,
    lock_step: u8,
    has_shares: bool,
    /// The largest cost that was refused, and the lowest `max` or `burst`. The note is kept for as long as it refuses that.
    refused: Claim,
    /// The reading's time on the store's clock, and on ours.
    read_at: Millis,
    received: Micros,
    /// On our clock: when the next check goes to the store, and when all do.
    renewed_at: Micros,
    trusted_until: Micros,
    standing: Standing,
    expires: Millis,
}

impl Known {
    /// The store's clock shows at least this.
    #[inline]
    fn store_time(&self, now: Micros) -> Millis {
        self.read_at + now.saturating_sub(self.received).millis()
    }
}

impl Entry for Note {
    fn expires(&self) -> Millis {
        let known = self.known.as_ref().map(|known| known.expires);
        known.max(self.reset.map(|reset| reset.at + RESET_KEPT_FOR)).unwrap_or_default()
    }

    fn priority(&self) -> Priority {
        Priority { standing: self.known.as_ref().map_or(Standing::Under, |known| known.standing), used: 0 }
    }
}

/// The request's tiers, and then its lock if it has one.
#[inline]
fn counters(request: &Request) -> impl Iterator<Item = Id> {
    (0..request.policy().key_count()).map(|place| request.id_in_tier(place))
}

/// Puts the notes of the request's counters together, as of now. A counter with no note reads as unused.
#[inline]
fn join(request: &Request, notes: &[Option<&Known>], now: Micros) -> Reading {
    let tiers = &request.policy().tiers;
    // A slower reply leaves a note further behind the store's clock, perhaps in the window before.
    let at = notes[..tiers.len()].iter().flatten().map(|known| known.store_time(now)).max();
    let mut reading = Reading::new(at.unwrap_or(now.millis()), PerTier::new());
    for (tier, known) in tiers.iter().zip(notes) {
        reading.usage.push(known.map_or(Usage::none(tier.algorithm), |known| {
            let mut usage = known.usage;
            if reading.at > known.read_at {
                usage.advance(tier.window, known.read_at, reading.at);
            }
            usage
        }));
        reading.has_shares |= known.is_some_and(|known| known.has_shares);
    }
    if let Some(Some(lock)) = notes.get(tiers.len()) {
        reading.lock_step = lock.lock_step;
        if lock.locked_until > Millis::ZERO {
            // A block that the store never got is timed by this process's clock.
            reading.locked_until = (lock.locked_until + reading.at).saturating_sub(lock.store_time(now));
        }
    }
    request.align(&mut reading);
    reading
}

impl Remembered {
    pub fn new() -> Self {
        Self { notes: Table::new(MOST_COUNTERS), changes: HashMap::new() }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.notes.len() == 0
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.notes.len()
    }

    pub fn forget(&mut self) {
        self.notes = Table::new(MOST_COUNTERS);
    }

    #[inline]
    fn known(&self, counter: Id) -> Option<&Known> {
        self.notes.get(counter)?.known.as_deref()
    }

    /// A trusted reading that refuses this check, with the very wait that the store would give.
    #[inline]
    pub fn recent_refusal(&mut self, request: &Request, now: Micros) -> Option<Reading> {
        let (mut notes, mut is_due) = (SmallVec::<[_; 3]>::new(), false);
        for counter in counters(request) {
            let known = self.known(counter).filter(|known| now < known.trusted_until)?;
            is_due |= now >= known.renewed_at;
            notes.push(Some(known));
        }
        let reading = join(request, &notes, now);
        drop(notes);
        // The store must see the refusal that starts a lockout.
        if request.lockout().is_some() && reading.locked_until == Millis::ZERO && !reading.has_shares {
            return None;
        }
        let longest = reading.tiers(request.policy(), request.command.claims()).try_fold(
            reading.lock(),
            |longest, (usage, terms)| {
                // A log cannot tell the wait of another cost, but that is never more than its window.
                let covered = (reading.lock() >= terms.window).then_some(Millis::ZERO);
                Some(longest.max(reading.exact_wait(usage, terms).or(covered)?))
            },
        )?;
        if longest > Millis::ZERO && is_due {
            self.each(request, |_, known| known.renewed_at = Micros::MAX);
            return None;
        }
        (longest > Millis::ZERO).then_some(reading)
    }

    /// The same in short, for a scope that `is_bare` and a note that needs nothing else done. A flood is answered by this.
    #[inline(always)]
    pub fn bare_refusal(&self, request: &Request, now: Micros) -> Option<Reading> {
        let known = self.known(request.id_in_tier(0))?;
        let (Usage::Fixed(mut counter), at, terms) = (known.usage, known.store_time(now), request.terms(0))
        else {
            return None;
        };
        counter.advance(terms.window, known.read_at, at);
        let (usage, is_fresh) = (Usage::Fixed(counter), now < known.trusted_until.min(known.renewed_at));
        let refuses = is_fresh && !known.has_shares && !usage.fits(terms, at);
        refuses.then(|| Reading::new(at, PerTier::from_buf_and_len([usage; 2], 1)))
    }

    /// A reading of any age that refuses this check.
    pub fn standing_refusal(&self, request: &Request, now: Micros) -> Option<Reading> {
        let notes: Vec<_> = counters(request).map(|counter| self.known(counter)).collect();
        notes.iter().flatten().next()?;
        let (mut reading, policy, claims) =
            (join(request, &notes, now), request.policy(), request.command.claims());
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

    /// Takes in what the store has said to a check.
    #[inline]
    pub fn learn(&mut self, request: &Request, allowed: bool, reading: &Reading, at: Micros) {
        let policy = request.policy();
        // The next waiter learns its wait here. It must ask instead to keep its place among other processes, or to hear
        // of their shares, which only a refusal tells.
        let is_last_admitted = || {
            !reading.admits(policy, request.command.claims())
                && !request.limiter.leases
                && reading.places().iter().all(|place| place.others == 0)
        };
        if !allowed || request.sender == Sender::Line && is_last_admitted() {
            return self.remember(request, reading, at);
        }
        if self.is_empty() || counters(request).all(|counter| self.known(counter).is_none()) {
            return;
        }
        // A smaller cost may fit while a refusal still stands.
        let still_refuses =
            policy.tiers.iter().zip(&reading.usage).zip(counters(request)).any(|((tier, usage), counter)| {
                self.known(counter).is_some_and(|known| {
                    !usage
                        .fits(Terms { capacity: known.refused.max, ..tier.terms(known.refused) }, reading.at)
                })
            });
        if still_refuses {
            return self.remember(request, reading, at);
        }
        for (place, counter) in counters(request).enumerate() {
            // The refusals of the client's other parts are joined to its own counters, so those stay until they expire.
            let stays = request.parts.is_some() && request.part(place).is_none();
            let fresh = stays.then(|| self.part_of(request, reading, place, at));
            self.notes.update(counter, at.millis(), |note| {
                note.known = note
                    .known
                    .take()
                    .zip(fresh)
                    .map(|(old, fresh)| Box::new(Known { expires: old.expires, ..fresh }));
            });
        }
    }

    pub fn remember(&mut self, request: &Request, reading: &Reading, at: Micros) {
        (0..request.policy().key_count())
            .for_each(|place| self.remember_counter(request, reading, place, at));
    }

    fn remember_counter(&mut self, request: &Request, reading: &Reading, place: usize, at: Micros) {
        let mut fresh = self.part_of(request, reading, place, at);
        self.write(request.id_in_tier(place), at.millis(), |note| {
            if let Some(old) = &note.known {
                fresh.refused = Claim {
                    cost: fresh.refused.cost.max(old.refused.cost),
                    max: fresh.refused.max.min(old.refused.max),
                };
                fresh.expires = fresh.expires.max(old.expires);
                fresh.standing =
                    if reading.is_locked() { fresh.standing.max(old.standing) } else { fresh.standing };
            }
            note.known = Some(Box::new(fresh));
        });
    }

    /// What the reading says of the counter at `place`.
    fn part_of(&self, request: &Request, reading: &Reading, place: usize, received: Micros) -> Known {
        let policy = request.policy();
        let lasts = reading.reset(policy).max(reading.lock()).max(TRUSTED_FOR.millis()) + Millis(1);
        let is_changing = self.changes.contains_key(&request.id_in_tier(place));
        Known {
            usage: match policy.tiers.get(place) {
                Some(tier) if !tier.is_concurrent() => match reading.usage[place] {
                    Usage::Period(count) => Usage::Period(Count { is_repeat: false, ..count }),
                    usage => usage,
                },
                // A slot may free at any moment.
                _ => Usage::none(Algorithm::Concurrent),
            },
            locked_until: reading.locked_until,
            lock_step: reading.lock_step,
            has_shares: reading.has_shares,
            refused: policy
                .terms(request.command.claims())
                .nth(place)
                .map_or_else(Claim::default, |terms| Claim { cost: terms.cost, max: terms.capacity }),
            read_at: reading.at,
            received,
            renewed_at: received + RENEWED_AFTER,
            trusted_until: if is_changing { Micros::ZERO } else { received + TRUSTED_FOR },
            standing: match request.command {
                _ if !reading.is_locked() => Standing::Spent,
                Command::Block { .. } => Standing::Blocked,
                _ => Standing::Refused,
            },
            expires: received.millis() + lasts,
        }
    }

    /// Adds a block that the store never got.
    pub fn block(&mut self, request: &Request, span: Millis, now: Micros) {
        let (policy, place) = (request.policy(), request.policy().tiers.len());
        let lock = self.known(request.id_in_tier(place));
        if lock.is_some_and(|lock| lock.locked_until >= lock.store_time(now) + span) {
            return self.each(request, |_, known| known.standing = Standing::Blocked);
        }
        let reading = Reading { locked_until: now.millis() + span, ..Reading::unused(policy, now.millis()) };
        self.remember_counter(request, &reading, place, now);
    }

    /// The store is about to know better, so what is known serves only if it does not answer.
    pub fn outdate(&mut self, request: &Request) {
        self.each(request, |_, known| known.trusted_until = Micros::ZERO);
    }

    pub fn start_change(&mut self, request: &Request) {
        counters(request).for_each(|counter| *self.changes.entry(counter).or_default() += 1);
        self.outdate(request);
    }

    pub fn end_change(&mut self, request: &Request) {
        for counter in counters(request) {
            self.changes.entry(counter).and_replace_entry_with(|_, count| (count > 1).then(|| count - 1));
        }
    }

    pub fn is_changing(&self, request: &Request) -> bool {
        counters(request).any(|counter| self.changes.contains_key(&counter))
    }

    /// Takes some of the request's tiers for unused, which refuses nobody.
    pub fn forget_tiers(&mut self, request: &Request, is_forgotten: impl Fn(usize) -> bool) {
        self.each(request, |place, known| {
            if let Some(tier) = request.policy().tiers.get(place).filter(|_| is_forgotten(place)) {
                known.usage = Usage::none(tier.algorithm);
            }
        });
    }

    /// Forgets what a reset clears.
    pub fn lift(&mut self, request: &Request) {
        self.forget_tiers(request, |tier| request.resets(tier));
        if request.lifts_lock() {
            self.each(request, |_, known| {
                (known.locked_until, known.lock_step, known.standing) = (Millis::ZERO, 0, Standing::Under)
            });
        }
    }

    pub fn note_reset(&mut self, request: &Request, now: Millis) {
        for place in (0..request.policy().tiers.len()).filter(|place| request.resets(*place)) {
            let reset = Reset { serial: request.serial, at: now };
            self.write(request.id_in_tier(place), now, |note| note.reset = Some(reset));
        }
        self.lift(request);
    }

    /// The last reset that cleared one of the request's tiers.
    pub fn last_reset(&self, request: &Request, tier: usize) -> Reset {
        self.notes.get(request.id_in_tier(tier)).and_then(|note| note.reset).unwrap_or_default()
    }

    /// Runs `change` on what is known of each of the request's counters, with the counter's place.
    fn each(&mut self, request: &Request, change: impl Fn(usize, &mut Known)) {
        for (place, counter) in counters(request).enumerate() {
            self.notes
                .update(counter, Millis::ZERO, |note| note.known.as_mut().map(|known| change(place, known)));
        }
    }

    /// Runs `change` on the counter's note, or on a new one.
    fn write(&mut self, counter: Id, now: Millis, change: impl FnOnce(&mut Note)) {
        if let Err(change) = self.notes.update_or_return(counter, now, change, |note, change| change(note)) {
            let mut note = Note::default();
            change(&mut note);
            self.notes.insert(counter, note, now);
        }
    }
}

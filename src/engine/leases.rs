//! Takes a share of a busy key's budget in one call, and admits checks from it without leaving the thread.
//!
//! A share is an ordinary acquire of many units, so it is charged before it is used. What is left of it goes back as
//! an ordinary settlement. A check that no share covers takes the ordinary path.

use super::output::Output;
use super::{Answers, Source};
use crate::algorithm::Meter;
use crate::algorithm::fixed_window::left;
use crate::clock::{Micros, Millis};
use crate::command::{Charge, Command, OnRefusal, Receipt, Reply, Request, Settlement};
use crate::decision::{Figures, Reading};
use crate::key::Id;
use crate::policy::{Claim, PerTier};
use crate::store::{Failure, Finished};
use hashbrown::HashTable;

const MAX_LEASES: usize = 20_000;
/// A key that is seen this often within a second gets a lease.
const BUSY_AFTER: u32 = 10;
/// Where keys are counted until then. Whoever takes a place keeps it to the end of the second or until it has its
/// lease, so two busy keys that meet in one place get theirs in turn.
const PLACES: usize = 1 << 15;
/// How long after it was asked for a share may be used, which bounds how late a reset or block elsewhere is seen.
const USABLE_FOR: Micros = Micros(1_000_000);
const RENEWED_AFTER: Micros = Micros(600_000);
/// A share is sized to last this long, and goes back when its key has been quiet for as long.
const LASTS_FOR: Micros = Micros(500_000);
/// How often `sweep` must be called while there are leases.
pub const SWEEP_EVERY: Micros = Micros(200_000);
const SHORTEST_PAUSE: Micros = Micros(500);
/// In checks. A smaller share would save too little.
const FIRST_SHARE: u64 = 16;
const SMALLEST_SHARE: u64 = 4;
/// A process holds no more than this fraction of what was left, so that others are rarely refused early.
const FRACTION_HELD: u64 = 8;
/// A share is at most this many times the last, so that a short burst takes little.
const GROWTH: u64 = 8;
/// The upper half of the tickets of the engine's own requests.
const OWN: u64 = (u32::MAX as u64) << 32;

#[inline]
pub fn is_own(ticket: u64) -> bool {
    ticket >= OWN
}

/// Units that Redis has charged, and that no check has used yet.
struct Share {
    units: u64,
    /// Redis's state just after it charged them, and when they were asked for.
    reading: Reading,
    asked_at: Micros,
    usable_until: Micros,
    /// When each tier's window ends.
    ends: PerTier<Millis>,
    resets: u64,
}

struct Lease {
    /// The check that made the key busy. Its claims have the `max` that the lease is good for.
    model: Request,
    share: Option<Share>,
    /// What it aims to hold.
    size: u64,
    /// What Redis last said was left.
    room: u64,
    /// The ticket of the share that is on its way.
    asking: Option<u64>,
    asked_at: Micros,
    /// Units that checks have wanted since then, and the last one's cost.
    wanted: u64,
    cost: u64,
    used_at: Micros,
    paused_until: Micros,
}

/// How often a key was seen in one second.
#[derive(Clone, Copy, Default)]
struct Sighting {
    id: Id,
    second: u32,
    count: u32,
}

#[derive(Default)]
pub struct Leases {
    table: HashTable<Lease>,
    /// Empty until a limiter leases.
    seen: Vec<Sighting>,
    /// When each share that is on its way was asked for, and after how many resets.
    asked: std::collections::HashMap<u64, (Micros, u64)>,
    tickets: u32,
    swept_at: Micros,
    /// For the engine to send.
    pub outbox: Vec<Request>,
}

impl Leases {
    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    /// True if a share has admitted the check.
    #[inline]
    pub fn admit(
        &mut self,
        request: &Request,
        claims: &[Claim],
        resets: u64,
        now: Micros,
        out: &mut Output<impl Answers>,
    ) -> bool {
        let Some(lease) = self.table.find_mut(request.id, is_of(request.id)) else {
            return false;
        };
        if lease.model.command.claims().iter().zip(claims).any(|(own, claim)| own.max != claim.max) {
            return false;
        }
        let cost = claims[0].cost;
        (lease.cost, lease.wanted, lease.used_at) = (cost, lease.wanted.saturating_add(cost), now);
        let share = lease.share.as_mut().filter(|share| share.units >= cost && now < share.usable_until);
        let admitted = share.map(|share| share.spend(request, claims, now, out)).is_some();
        let is_low = lease.share.as_ref().is_none_or(|share| {
            share.units <= lease.size / 2 || now >= share.usable_until.min(share.asked_at + RENEWED_AFTER)
        });
        if is_low && lease.may_ask(now) {
            self.renew(request.id, resets, now);
        }
        admitted
    }

    /// Whether this process holds units of the key, or is about to.
    pub fn has_units(&self, id: Id) -> bool {
        let lease = self.table.find(id, is_of(id));
        lease.is_some_and(|lease| {
            lease.asking.is_some() || lease.share.as_ref().is_some_and(|share| share.units > 0)
        })
    }

    /// Takes in what Redis has said to an ordinary check.
    pub fn learn(&mut self, request: &Request, reading: &Reading) {
        if reading.is_locked() {
            self.end(request.id);
        } else if let Some(lease) = self.table.find_mut(request.id, is_of(request.id)) {
            lease.room = room(&lease.model, reading);
        }
    }

    /// Counts a check that goes to Redis, and starts a lease once its key is busy.
    pub fn notice(&mut self, request: &Request, resets: u64, now: Micros) {
        if self.table.len() >= MAX_LEASES || self.table.find(request.id, is_of(request.id)).is_some() {
            return;
        }
        self.seen.resize(PLACES, Sighting::default());
        let (seen, second) = (&mut self.seen[request.id as usize % PLACES], (now.0 / 1_000_000) as u32);
        if seen.second != second {
            *seen = Sighting { id: request.id, second, count: 0 };
        }
        seen.count += u32::from(seen.id == request.id);
        if seen.count < BUSY_AFTER {
            return;
        }
        *seen = Sighting::default();
        let lease = Lease {
            model: request.clone(),
            share: None,
            size: 0,
            room: u64::MAX,
            asking: None,
            asked_at: now,
            wanted: 0,
            cost: request.command.claims()[0].cost,
            used_at: now,
            paused_until: now,
        };
        self.table.insert_unique(request.id, lease, |lease| lease.model.id);
        self.renew(request.id, resets, now);
    }

    /// Tops the share up to what the key's rate calls for.
    #[cold]
    fn renew(&mut self, id: Id, resets: u64, now: Micros) {
        let ticket = self.ticket();
        let Some(lease) = self.table.find_mut(id, is_of(id)) else { return };
        let claims = lease.model.command.claims();
        let (cost, max) = (lease.cost.max(1), claims.iter().map(|claim| claim.max).min().unwrap_or(0));
        let held =
            lease.share.as_ref().filter(|share| now < share.usable_until).map_or(0, |share| share.units);
        let by_rate = lease.wanted.saturating_mul(LASTS_FOR.0) / (now - lease.asked_at).0.max(1);
        let size = if lease.size == 0 { FIRST_SHARE * cost } else { by_rate.min(lease.size * GROWTH) };
        lease.size = size.min(lease.room.saturating_add(held).min(max) / FRACTION_HELD);
        (lease.asked_at, lease.wanted) = (now, 0);
        if lease.size < SMALLEST_SHARE * cost {
            // The key has slowed down, or its budget is nearly gone. It starts afresh later.
            (lease.size, lease.paused_until) = (0, lease.next_chance(now));
            return;
        }
        let claims =
            claims.iter().map(|claim| Claim { cost: lease.size.saturating_sub(held), ..*claim }).collect();
        lease.asking = Some(ticket);
        // At a window's very end a share is of no use, and is not asked for again at once.
        lease.paused_until = now + SHORTEST_PAUSE;
        self.asked.insert(ticket, (now, resets));
        self.outbox.push(Request {
            ticket,
            command: Command::Acquire(claims, OnRefusal::Nothing),
            ..lease.model.clone()
        });
    }

    /// Takes the answer to a share that was asked for.
    pub fn receive(&mut self, Finished { request, outcome, .. }: &Finished, now: Micros) {
        let Some((asked_at, resets)) = self.asked.remove(&request.ticket) else { return };
        let lease = self.table.find_mut(request.id, |lease| {
            lease.model.id == request.id && lease.asking == Some(request.ticket)
        });
        let (mut share, mut spare) = (Share::of(request, outcome, asked_at, resets), None);
        if let Some(lease) = lease {
            lease.asking = None;
            match outcome {
                Ok(Reply::Acquire { reading, .. }) if !reading.is_locked() => {
                    lease.room = room(request, reading);
                    spare = share.take().and_then(|share| lease.replace(share));
                }
                Ok(_) => (spare, lease.paused_until) = (lease.share.take(), now + USABLE_FOR),
                Err(_) => lease.paused_until = now + SWEEP_EVERY,
            }
        }
        // A share whose lease has ended meanwhile goes straight back.
        share.into_iter().chain(spare).for_each(|share| self.give_back(request, share));
    }

    /// For a reset, a block or a lock that this process knows of.
    pub fn end(&mut self, id: Id) {
        if let Ok(entry) = self.table.find_entry(id, is_of(id)) {
            let (lease, _) = entry.remove();
            // A share that has not left yet would be charged after the reset that ends this lease.
            for unsent in self.outbox.extract_if(.., |request| Some(request.ticket) == lease.asking) {
                self.asked.remove(&unsent.ticket);
            }
            lease.share.into_iter().for_each(|share| self.give_back(&lease.model, share));
        }
    }

    pub fn end_all(&mut self) {
        self.table
            .iter()
            .map(|lease| lease.model.id)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.end(id));
    }

    /// Ends the leases whose keys have gone quiet, and returns the shares that may no longer be used. It tops up those
    /// that are a quarter spent, so that steady keys share one call, and do not each make their own.
    #[inline]
    pub fn sweep(&mut self, resets: u64, now: Micros) {
        if self.table.is_empty() || now < self.swept_at + SWEEP_EVERY / 2 {
            return;
        }
        self.swept_at = now;
        let mut spare = Vec::new();
        self.table.retain(|lease| {
            let is_quiet = now >= lease.used_at + LASTS_FOR;
            spare.extend(
                lease
                    .share
                    .take_if(|share| is_quiet || now >= share.usable_until)
                    .map(|share| (lease.model.clone(), share)),
            );
            !is_quiet
        });
        spare.into_iter().for_each(|(model, share)| self.give_back(&model, share));
        let is_due =
            |lease: &&Lease| lease.may_ask(now) && lease.share.is_some() && lease.wanted > lease.size / 4;
        let due: Vec<_> = self.table.iter().filter(is_due).map(|lease| lease.model.id).collect();
        due.into_iter().for_each(|id| self.renew(id, resets, now));
    }

    fn give_back(&mut self, model: &Request, Share { units, ends, resets, .. }: Share) {
        if units > 0 {
            let receipt = Receipt {
                charges: ends.iter().map(|&ends| Charge { units, ends }).collect(),
                local: false,
                resets,
            };
            let claims = model.command.claims().iter().map(|claim| Claim { cost: 0, ..*claim }).collect();
            let (ticket, command) =
                (self.ticket(), Command::Settle(Box::new(Settlement { receipt, claims })));
            self.outbox.push(Request { ticket, command, ..model.clone() });
        }
    }

    fn ticket(&mut self) -> u64 {
        self.tickets = self.tickets.wrapping_add(1);
        OWN | u64::from(self.tickets)
    }
}

#[inline]
fn is_of(id: Id) -> impl Fn(&Lease) -> bool {
    move |lease| lease.model.id == id
}

fn room(request: &Request, reading: &Reading) -> u64 {
    let tiers = reading.tiers(request.policy(), request.command.claims());
    tiers
        .map(|(usage, terms)| terms.max.saturating_sub(usage.used(terms.window, reading.at)))
        .min()
        .unwrap_or(0)
}

impl Lease {
    #[inline]
    fn may_ask(&self, now: Micros) -> bool {
        self.asking.is_none() && now >= self.paused_until
    }

    /// Takes a new share, and returns what has to go back of the old one.
    fn replace(&mut self, mut share: Share) -> Option<Share> {
        let old = self.share.take();
        let counted =
            share.reading.usage.iter().map(|usage| usage.used(Millis::ZERO, Millis::ZERO)).min().unwrap_or(0);
        let spare = match old {
            // Redis no longer counts those units, so another process has reset the key.
            Some(old) if old.ends == share.ends && counted < share.units + old.units => None,
            Some(old) if old.ends == share.ends => {
                share.units += old.units;
                None
            }
            old => old,
        };
        self.share = Some(share);
        spare
    }

    /// A second from now, or sooner if a window turns.
    fn next_chance(&self, now: Micros) -> Micros {
        let turn = self.share.as_ref().map(|share| share.usable_until).filter(|until| *until > now);
        let shortest = self.model.policy().tiers[0].window.micros() / 4;
        turn.unwrap_or(now + USABLE_FOR.min(shortest))
    }
}

impl Share {
    fn of(
        request: &Request,
        outcome: &Result<Reply<&Reading>, Failure>,
        asked_at: Micros,
        resets: u64,
    ) -> Option<Self> {
        let Ok(Reply::Acquire { admitted: true, reading }) = *outcome else { return None };
        let ends: PerTier<_> =
            request.policy().tiers.iter().map(|tier| reading.at + left(tier.window, reading.at)).collect();
        // Redis read its clock after we asked, so this is never past a window's end, whatever our clock shows.
        let in_window = (*ends.iter().min()? - reading.at - Millis(1)).micros();
        let (units, usable_until) = (request.command.claims()[0].cost, asked_at + in_window.min(USABLE_FOR));
        Some(Self { units, reading: reading.clone(), asked_at, usable_until, ends, resets })
    }

    /// What is left is an estimate: Redis's last word, and what this share still holds.
    #[inline]
    fn spend(&mut self, request: &Request, claims: &[Claim], now: Micros, out: &mut Output<impl Answers>) {
        self.units -= claims[0].cost;
        let at = self.reading.at + (now - self.asked_at).millis();
        let tiers = self.reading.usage.iter().zip(claims).zip(&self.ends).map(|((usage, claim), &ends)| {
            let remaining =
                (claim.max + self.units).saturating_sub(usage.used(Millis::ZERO, at)).min(claim.max);
            Figures { limit: claim.max, remaining, reset: ends - at, ..Figures::default() }
        });
        out.counts.checks += 1;
        out.answers.decided(request, true, Source::Lease, at, tiers);
    }
}

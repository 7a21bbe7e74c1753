//! Remembers who was refused, so that a flood costs Redis almost nothing and an outage frees nobody.
//!
//! It keeps the reading that led to the refusal, not the answer. Usage only grows without a refund or a
//! reset, so whatever that reading refuses a moment later, at any cost or `max`, Redis would refuse too.

use crate::algorithm::Usage;
use crate::clock::{Micros, Millis};
use crate::command::{Command, OnRefusal, Reply, Request};
use crate::decision::Reading;
use crate::key::Id;
use crate::policy::{Policy, Tier};
use crate::table::{Entry, Priority, Standing, Table};
use std::collections::HashMap;

/// About 10 MB when full.
const CAPACITY: usize = 50_000;
/// How long a reading is trusted while Redis answers, which bounds how late a reset elsewhere is seen.
const TRUSTED_FOR: Micros = Micros(1_000_000);
/// From this age one check goes to Redis while the rest are still answered here, so that the whole flood
/// does not reach Redis each time the reading runs out.
const RENEWED_AFTER: Micros = Micros(900_000);

struct Refusal {
    reading: Reading,
    /// The reading's time on the store's clock, and on ours.
    read_at: Millis,
    received: Micros,
    trust: Trust,
    /// Tells which parts of the client the reading is of.
    parts: u64,
    standing: Standing,
    expires: Millis,
}

#[derive(Clone, Copy, PartialEq)]
enum Trust {
    Fresh,
    /// One check has gone to Redis for a new reading.
    Renewing,
    /// Redis may know better, so the reading serves only when Redis does not answer.
    Outdated,
}

impl Entry for Box<Refusal> {
    fn expires(&self) -> Millis {
        self.expires
    }

    fn priority(&self) -> Priority {
        Priority { standing: self.standing, used: 0 }
    }
}

fn parts_of(request: &Request) -> u64 {
    request.part_ids().fold(0, |all, id| all ^ id)
}

/// Takes the chosen tiers for unused, which refuses nobody.
fn forget_tiers(reading: &mut Reading, policy: &Policy, is_chosen: impl Fn(&Tier) -> bool) {
    for (usage, tier) in reading.usage.iter_mut().zip(&policy.tiers).filter(|(_, tier)| is_chosen(tier)) {
        *usage = Usage::none(tier.algorithm);
    }
}

impl Refusal {
    /// Whether the reading refuses this check with the very wait that Redis would give.
    fn refuses_exactly(&self, request: &Request) -> bool {
        let (reading, policy) = (&self.reading, request.policy());
        if self.parts != parts_of(request) {
            return false;
        }
        // Redis must see the refusal that starts a lockout.
        if request.lockout().is_some() && reading.locked_until == Millis::ZERO {
            return false;
        }
        let longest =
            reading.tiers(policy, request.command.claims()).try_fold(reading.lock(), |longest, tier| {
                // A log cannot tell the wait of another cost, but that is never more than its window.
                let covered = (reading.lock() >= tier.1.window).then_some(Millis::ZERO);
                Some(longest.max(reading.exact_wait(tier.0, tier.1).or(covered)?))
            });
        longest > Some(Millis::ZERO)
    }

    /// As much of the reading as is about this request, if that refuses it.
    fn refusal_of(&self, request: &Request) -> Option<Reading> {
        let (mut reading, policy) = (self.reading.clone(), request.policy());
        forget_tiers(&mut reading, policy, |tier| tier.per.is_some() && self.parts != parts_of(request));
        let is_over = reading
            .tiers(policy, request.command.claims())
            .any(|(usage, terms)| reading.wait(usage, terms) > Millis::ZERO);
        (is_over || reading.is_locked()).then_some(reading)
    }

    fn is_trusted(&mut self, now: Micros) -> bool {
        let age = now.saturating_sub(self.received);
        if self.trust == Trust::Fresh && age >= RENEWED_AFTER {
            self.trust = Trust::Renewing;
            return false;
        }
        self.trust != Trust::Outdated && age < TRUSTED_FOR
    }
}

pub struct Refusals {
    table: Table<Box<Refusal>>,
    /// How many settlements and resets are in flight for a client. They outdate any refusal that comes first.
    freeing: HashMap<Id, u32>,
}

impl Refusals {
    pub fn new() -> Self {
        Self { table: Table::new(CAPACITY), freeing: HashMap::new() }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.table.len() == 0
    }

    pub fn forget(&mut self) {
        self.table = Table::new(CAPACITY);
    }

    /// Hands `refuse` a reading that refuses this check, if a trusted one does.
    #[inline]
    pub fn recent(&mut self, request: &Request, now: Micros, refuse: impl FnOnce(&Reading)) -> bool {
        if self.is_empty() {
            return false;
        }
        let look = |known: &mut Refusal| {
            (known.refuses_exactly(request) && known.is_trusted(now)).then(|| refuse(&known.reading))
        };
        self.update(request, now, look).flatten().is_some()
    }

    /// The same for a reading of any age: without Redis, a known refusal or lock stands to its end.
    pub fn standing(&mut self, request: &Request, now: Micros, refuse: impl FnOnce(&Reading)) -> bool {
        let look = |known: &mut Refusal| known.refusal_of(request).map(|reading| refuse(&reading));
        self.update(request, now, look).flatten().is_some()
    }

    /// A request is on its way to Redis. Only a reset lifts anything before its reply has come.
    pub fn sent(&mut self, request: &Request, now: Micros) {
        match request.command {
            Command::Acquire(..) | Command::Peek(_) | Command::Renew | Command::Release => return,
            Command::Block { .. } => {}
            Command::Settle(_) => *self.freeing.entry(request.id).or_default() += 1,
            Command::Reset { .. } => {
                *self.freeing.entry(request.id).or_default() += 1;
                self.lift(request);
            }
        }
        self.update(request, now, |known| known.trust = Trust::Outdated);
    }

    #[inline]
    pub fn learn(&mut self, request: &Request, reply: &Reply<&Reading>, at: Micros) {
        match *reply {
            // The next waiter would be refused, and learns its wait here with no call to Redis.
            Reply::Acquire { admitted: true, reading } if matches!(&request.command, Command::Acquire(claims, OnRefusal::Nothing | OnRefusal::SleepAgain) if !reading.admits(request.policy(), claims)) =>
            {
                self.remember(request, reading.clone(), at);
            }
            Reply::Acquire { admitted: true, .. } | Reply::Peek { fits: true, .. } => {
                self.table.remove(request.id)
            }
            Reply::Acquire { reading, .. } | Reply::Peek { reading, .. } | Reply::Block { reading } => {
                self.remember(request, reading.clone(), at);
            }
            Reply::Settle { returned: true, .. } => {
                // The usage is no longer known. A refund lifts no lock.
                let unused = Reading::unused(request.policy(), Millis::ZERO).usage;
                self.update(request, at, |known| known.reading.usage = unused);
                self.landed(request);
            }
            Reply::Settle { returned: false, .. } | Reply::Reset | Reply::Held => self.landed(request),
        }
    }

    /// Redis did not answer a request that was `sent`.
    pub fn failed(&mut self, request: &Request) {
        self.landed(request);
    }

    /// Adds a block that Redis could not be told of to what is known.
    pub fn block(&mut self, request: &Request, span: Millis, now: Micros) {
        let known = self.update(request, now, |known| known.reading.clone());
        let mut reading = known.unwrap_or_else(|| Reading::unused(request.policy(), now.millis()));
        reading.locked_until = reading.locked_until.max(reading.at + span);
        self.remember(request, reading, now);
    }

    /// For a reset. One of a part lifts no more than that part's refusal.
    fn lift(&mut self, request: &Request) {
        if request.parts.is_none() {
            return self.table.remove(request.id);
        }
        self.table.update(request.id, Millis::ZERO, |known| {
            forget_tiers(&mut known.reading, request.policy(), |tier| tier.per.is_some())
        });
    }

    fn landed(&mut self, request: &Request) {
        match request.command {
            Command::Acquire(..)
            | Command::Peek(_)
            | Command::Block { .. }
            | Command::Renew
            | Command::Release => return,
            Command::Settle(_) => {}
            Command::Reset { .. } => self.lift(request),
        }
        if let Some(count) = self.freeing.remove(&request.id).filter(|count| *count > 1) {
            self.freeing.insert(request.id, count - 1);
        }
    }

    fn remember(&mut self, request: &Request, mut reading: Reading, received: Micros) {
        let (policy, now) = (request.policy(), received.millis());
        // A slot may free at any moment.
        forget_tiers(&mut reading, policy, Tier::is_concurrent);
        let earlier = self.table.update(request.id, Millis::MAX, |known| known.standing);
        let standing = match request.command {
            _ if !reading.is_locked() => Standing::Spent,
            Command::Block { .. } => Standing::Blocked,
            _ => earlier.unwrap_or(Standing::Refused).max(Standing::Refused),
        };
        let refusal = Refusal {
            read_at: reading.at,
            received,
            parts: parts_of(request),
            trust: if self.freeing.contains_key(&request.id) { Trust::Outdated } else { Trust::Fresh },
            standing,
            expires: now + reading.reset(policy).max(reading.lock()).max(TRUSTED_FOR.millis()) + Millis(1),
            reading,
        };
        self.table.insert(request.id, Box::new(refusal), now);
    }

    /// Runs `change` on what is known of the client, brought up to now.
    #[inline]
    fn update<R>(
        &mut self,
        request: &Request,
        now: Micros,
        change: impl FnOnce(&mut Refusal) -> R,
    ) -> Option<R> {
        self.table.update(request.id, now.millis(), |known| {
            let elapsed = now.saturating_sub(known.received).millis();
            known.reading.advance(request.policy(), known.read_at + elapsed);
            change(known)
        })
    }

    #[cfg(test)]
    pub fn is_bounded_by(&self, pending: usize) -> bool {
        self.table.len() <= CAPACITY && self.freeing.len() <= pending
    }
}

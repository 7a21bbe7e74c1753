//! Remembers who was refused, so that a flood costs Redis almost nothing.
//!
//! It keeps the reading that led to the refusal, not the answer. Usage only grows without a refund or a
//! reset, so whatever that reading refuses a moment later, at any cost or `max`, Redis would refuse too.

use crate::clock::{self, Micros, Millis};
use crate::decision::{NEVER, Reading};
use crate::store::{Action, Op};
use crate::table::{Entry, Table};

/// About 10 MB when full.
const CAPACITY: usize = 50_000;
/// How long a reading is trusted while Redis answers, which bounds how late a reset elsewhere is seen.
const TRUSTED_FOR: Micros = 1_000_000;
/// From this age one check goes to Redis while the rest are still answered here, so that the whole flood
/// does not reach Redis each time the reading runs out.
const RENEWED_AFTER: Micros = 900_000;

struct Known {
    reading: Reading,
    /// The reading's time on the store's clock, and on ours.
    read_at: Millis,
    received: Micros,
    renewing: bool,
    /// False once Redis may know better. The reading then serves only in an outage.
    current: bool,
    expires: Millis,
}

impl Entry for Box<Known> {
    fn expires(&self) -> Millis {
        self.expires
    }
}

impl Known {
    fn advance(&mut self, op: &Op, now: Micros) {
        let elapsed = clock::millis(now.saturating_sub(self.received));
        self.reading.advance(&op.limiter.scope.policy, self.read_at + elapsed);
    }

    fn refuses(&self, op: &Op) -> bool {
        longest_wait(&self.reading, op).is_some_and(|wait| wait > 0)
    }

    fn is_trusted(&mut self, now: Micros) -> bool {
        match now.saturating_sub(self.received) {
            _ if !self.current => false,
            ..RENEWED_AFTER => true,
            RENEWED_AFTER..TRUSTED_FOR => std::mem::replace(&mut self.renewing, true),
            _ => false,
        }
    }
}

/// `None` if the reading cannot tell, or if Redis must see this refusal to start a lockout.
fn longest_wait(reading: &Reading, op: &Op) -> Option<Millis> {
    let policy = &op.limiter.scope.policy;
    if policy.lockout.is_some() && reading.locked_until == 0 {
        return None;
    }
    let mut tiers = reading.tiers(policy, &op.per_tier);
    tiers.try_fold(reading.lock(), |longest, (usage, terms)| {
        // A log cannot tell the wait of another cost, but that is never more than its window.
        let wait = reading.wait(usage, terms, op.cost()).or((reading.lock() >= terms.window).then_some(0))?;
        Some(longest.max(wait))
    })
}

pub struct Refusals {
    table: Table<Box<Known>>,
}

impl Refusals {
    pub fn new() -> Self {
        Self { table: Table::new(CAPACITY) }
    }

    pub fn remember(&mut self, op: &Op, reading: &Reading, received: Micros) {
        self.table.remove(op.id);
        let wait = match longest_wait(reading, op) {
            None => return,
            Some(NEVER) => reading.lock().max(clock::millis(TRUSTED_FOR)),
            Some(wait) => wait,
        };
        let now = clock::millis(received);
        let known = Known {
            reading: reading.clone(),
            read_at: reading.at,
            received,
            renewing: false,
            current: true,
            expires: now + wait + 1,
        };
        self.table.insert(op.id, Box::new(known), now);
    }

    pub fn forget(&mut self, op: &Op) {
        if self.table.len() > 0 {
            self.table.remove(op.id);
        }
    }

    /// For a refund or a block on its way: the usage may be out of date, but a lock still stands.
    pub fn doubt(&mut self, op: &Op, now: Micros) {
        self.table.update(op.id, clock::millis(now), |known| {
            known.current = false;
            if op.action != Action::Block {
                let Reading { at, locked_until, .. } = known.reading;
                known.reading = Reading { locked_until, ..Reading::unused(&op.limiter.scope.policy, at) };
            }
        });
    }

    /// Remembers a block that Redis could not be told of, unless a longer lock is known.
    pub fn remember_block(&mut self, op: &Op, reading: &Reading, now: Micros) {
        if !self.find(op, now, |_| (), |known| known.reading.lock() >= reading.lock()) {
            self.remember(op, reading, now);
        }
    }

    /// Hands `refuse` a reading that refuses this check, if a trusted one does.
    #[inline]
    pub fn recent(&mut self, op: &Op, now: Micros, refuse: impl FnOnce(&Reading)) -> bool {
        self.find(op, now, refuse, |known| known.refuses(op) && known.is_trusted(now))
    }

    /// The same for a reading of any age: in an outage, a known refusal or lock stands to its end.
    pub fn standing(&mut self, op: &Op, now: Micros, refuse: impl FnOnce(&Reading)) -> bool {
        self.find(op, now, refuse, |known| known.reading.lock() > 0 || known.refuses(op))
    }

    #[inline]
    fn find(
        &mut self,
        op: &Op,
        now: Micros,
        found: impl FnOnce(&Reading),
        wanted: impl FnOnce(&mut Known) -> bool,
    ) -> bool {
        let look = |known: &mut Box<Known>| {
            known.advance(op, now);
            wanted(known).then(|| found(&known.reading))
        };
        self.table.len() > 0 && self.table.update(op.id, clock::millis(now), look).flatten().is_some()
    }
}

//! Counts in this process, on the caller's thread.

use super::{Action, Done, Op};
use crate::algorithm::fixed_window::Counter;
use crate::algorithm::lockout::Lock;
use crate::algorithm::sliding_log::Log;
use crate::algorithm::{Algorithm, Meter, Terms, Usage};
use crate::clock::Millis;
use crate::decision::Reading;
use crate::policy::Policy;
use crate::table::{Entry, Standing, Table, Worth};
use smallvec::smallvec;

pub struct Memory {
    table: Table<Held>,
    /// Where a `Held::Counter` is unpacked while it is worked on.
    scratch: Record,
}

/// Sixteen bytes, so that a plain fixed window costs 24 with its id and needs no allocation.
enum Held {
    Counter { worth: Worth, expires: [u8; 6], count: u64 },
    Record(Box<(Worth, Millis, Record)>),
}

const _: () = assert!(size_of::<Held>() == 16);

/// One client's whole state under one policy.
struct Record {
    reading: Reading,
    lock: Lock,
    /// One for each tier, if any tier is a sliding log.
    logs: Vec<Log>,
}

impl Entry for Held {
    fn expires(&self) -> Millis {
        match *self {
            Self::Counter { expires: [a, b, c, d, e, f], .. } => {
                Millis::from_le_bytes([a, b, c, d, e, f, 0, 0])
            }
            Self::Record(ref held) => held.1,
        }
    }

    fn worth(&self) -> Worth {
        match self {
            Self::Counter { worth, .. } => *worth,
            Self::Record(held) => held.0,
        }
    }
}

impl Memory {
    pub fn new(max_keys: usize) -> Self {
        let reading =
            Reading { at: 0, locked_until: 0, usage: smallvec![Usage::none(Algorithm::FixedWindow)] };
        Self {
            table: Table::new(max_keys),
            scratch: Record { reading, lock: Lock::default(), logs: Vec::new() },
        }
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// Looks a batch's entries up in one tight loop, so that their cache misses overlap.
    pub fn warm(&self, ops: &[Op]) {
        std::hint::black_box(ops.iter().filter(|op| self.table.contains(op.id)).count());
    }

    /// Calls `report` once. It is lent the reading, since a copy would cost as much as the check.
    #[inline]
    pub fn run(&mut self, op: &Op, now: Millis, mut report: impl FnMut(Done<&Reading>)) {
        if op.action == Action::Reset {
            self.table.remove(op.id);
            return report(Done::Changed(true));
        }
        let mut run = |held: &mut Held| held.run(op, now, &mut self.scratch, &mut report);
        if self.table.update(op.id, now, &mut run).is_none() {
            let mut held = Held::unused(&op.limiter.scope.policy, now);
            run(&mut held);
            if held.expires() > now {
                self.table.insert(op.id, held, now);
            }
        }
    }
}

impl Held {
    fn unused(policy: &Policy, now: Millis) -> Self {
        let worth = Worth { standing: Standing::Under, share: 0 };
        if policy.is_plain() {
            return Self::Counter { worth, expires: [0; 6], count: 0 };
        }
        let any_log = policy.tiers.iter().any(|tier| tier.algorithm == Algorithm::SlidingLog);
        let logs = policy.tiers.iter().filter(|_| any_log).map(|_| Log::default()).collect();
        let record = Record { reading: Reading::unused(policy, now), lock: Lock::default(), logs };
        Self::Record(Box::new((worth, 0, record)))
    }

    #[inline]
    fn run(&mut self, op: &Op, now: Millis, scratch: &mut Record, report: &mut impl FnMut(Done<&Reading>)) {
        let (policy, live) = (&op.limiter.scope.policy, self.expires() > now);
        match self {
            Self::Record(held) => {
                let (worth, expires, record) = &mut **held;
                report(record.run(op, now, worth));
                *expires = record.expires(policy);
            }
            Self::Counter { worth, expires, count } => {
                scratch.reading.at = now;
                scratch.reading.usage[0] = Usage::Fixed(Counter { count: if live { *count } else { 0 } });
                report(scratch.run(op, now, worth));
                *count = scratch.reading.usage[0].used(policy.tiers[0].window, now);
                expires.copy_from_slice(&scratch.expires(policy).to_le_bytes()[..6]);
            }
        }
    }
}

impl Record {
    #[inline]
    fn run(&mut self, op: &Op, now: Millis, worth: &mut Worth) -> Done<&Reading> {
        let (policy, max, cost) = (&op.limiter.scope.policy, op.per_tier.as_slice(), op.cost());
        self.reading.advance(policy, now);
        match op.action {
            Action::Refund => return Done::Changed(self.refund(op, now)),
            Action::Block => self.lock.block(op.amount, policy, max, now),
            _ => {}
        }
        self.read_logs(policy, cost, |tier| policy.tiers[tier].terms(max[tier]));
        self.reading.locked_until = self.lock.until;
        let admitted = self.reading.admits(policy, max, cost);
        if op.action == Action::Consume {
            if admitted {
                self.reading.charge(policy, max, cost);
                let logs = self.logs.iter_mut().zip(&self.reading.usage);
                logs.filter(|(_, usage)| matches!(usage, Usage::Log(_)))
                    .for_each(|(log, _)| log.charge(cost, now));
            }
            self.lock.after_check(admitted, policy, max, now);
            self.reading.locked_until = self.lock.until;
        }
        if op.action != Action::Peek {
            *worth = self.worth(policy, max, admitted);
        }
        Done::Checked { admitted, reading: &self.reading }
    }

    fn read_logs(&mut self, policy: &Policy, cost: u64, terms: impl Fn(usize) -> Terms) {
        for (tier, log) in self.logs.iter_mut().enumerate() {
            if policy.tiers[tier].algorithm == Algorithm::SlidingLog {
                self.reading.usage[tier] = Usage::Log(log.summary(cost, terms(tier), self.reading.at));
            }
        }
    }

    fn refund(&mut self, op: &Op, now: Millis) -> bool {
        let policy = &op.limiter.scope.policy;
        let mut any = false;
        for (tier, (usage, &ends)) in self.reading.usage.iter_mut().zip(&op.per_tier).enumerate() {
            let window = policy.tiers[tier].window;
            any |= match usage {
                Usage::Fixed(counter) => counter.refund(op.amount, ends, window, now),
                Usage::Sliding(counters) => counters.refund(op.amount, ends, window, now),
                Usage::Bucket(bucket) => bucket.refund(op.amount, ends, window, now),
                Usage::Log(_) => ends > now && self.logs[tier].refund(op.amount, ends, window),
            };
        }
        self.read_logs(policy, 0, |tier| policy.tiers[tier].terms(0));
        any
    }

    #[inline]
    fn expires(&self, policy: &Policy) -> Millis {
        let at = self.reading.at;
        let resets =
            self.reading.usage.iter().zip(&policy.tiers).map(|(usage, tier)| usage.reset(tier.window, at));
        self.lock.kept_until.max(at + resets.max().unwrap_or(0))
    }

    #[inline]
    fn worth(&self, policy: &Policy, max: &[u64], admitted: bool) -> Worth {
        let share = |(usage, terms): (&Usage, Terms)| {
            (usage.used(terms.window, self.reading.at) * 255 / terms.capacity.max(1)).min(255) as u8
        };
        let share = self.reading.tiers(policy, max).map(share).max().unwrap_or(0);
        let standing = match (admitted, share) {
            (false, _) => Standing::Refused,
            (true, u8::MAX) => Standing::Spent,
            (true, _) => Standing::Under,
        };
        Worth { standing, share }
    }
}

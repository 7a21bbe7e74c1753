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
        Self { table: Table::new(max_keys) }
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    pub fn run(&mut self, op: &Op, now: Millis) -> Done {
        if op.action == Action::Reset {
            self.table.remove(op.id);
            return Done::Changed(true);
        }
        self.table.update(op.id, now, |held| held.run(op, now)).unwrap_or_else(|| {
            let mut held = Held::unused(&op.limiter.scope.policy, now);
            let done = held.run(op, now);
            if held.expires() > now {
                self.table.insert(op.id, held, now);
            }
            done
        })
    }
}

impl Held {
    fn unused(policy: &Policy, now: Millis) -> Self {
        let worth = Worth { standing: Standing::Under, share: 0 };
        if policy.key_count() == 1 && policy.tiers[0].algorithm == Algorithm::FixedWindow {
            return Self::Counter { worth, expires: [0; 6], count: 0 };
        }
        let any_log = policy.tiers.iter().any(|tier| tier.algorithm == Algorithm::SlidingLog);
        let logs = policy.tiers.iter().filter(|_| any_log).map(|_| Log::default()).collect();
        Self::Record(Box::new((
            worth,
            0,
            Record { reading: Reading::unused(policy, now), lock: Lock::default(), logs },
        )))
    }

    fn run(&mut self, op: &Op, now: Millis) -> Done {
        let live = self.expires() > now;
        match self {
            Self::Record(held) => {
                let (worth, expires, record) = &mut **held;
                let done = record.run(op, now, worth);
                *expires = record.expires(&op.limiter.scope.policy);
                done
            }
            Self::Counter { worth, expires, count } => {
                let usage = smallvec![Usage::Fixed(Counter { count: if live { *count } else { 0 } })];
                let reading = Reading { at: now, locked_until: 0, usage };
                let mut record = Record { reading, lock: Lock::default(), logs: Vec::new() };
                let done = record.run(op, now, worth);
                let policy = &op.limiter.scope.policy;
                *count = record.reading.usage[0].used(policy.tiers[0].window, now);
                expires.copy_from_slice(&record.expires(policy).to_le_bytes()[..6]);
                done
            }
        }
    }
}

impl Record {
    #[inline]
    fn run(&mut self, op: &Op, now: Millis, worth: &mut Worth) -> Done {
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
        Done::Checked { admitted, reading: self.reading.clone() }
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

//! Counts in this process, on the caller's thread.

use super::{Event, Finished, LocalStore, Store};
use crate::algorithm::fixed_window::Counter;
use crate::algorithm::lockout::Lock;
use crate::algorithm::sliding_log::Log;
use crate::algorithm::{Algorithm, Meter, Terms, Usage};
use crate::clock::{Micros, Millis};
use crate::command::{Charge, Command, Reply, Request, Settlement};
use crate::decision::Reading;
use crate::policy::{Claim, Policy};
use crate::stats::Traffic;
use crate::table::{Entry, Priority, Standing, Table};
use smallvec::smallvec;

pub struct Memory {
    table: Table<Slot>,
    /// Where a `Slot::Counter` is unpacked while it is worked on.
    scratch: Record,
    submitted: Vec<Request>,
    reported_full: bool,
}

/// Sixteen bytes, so that a plain fixed window costs 24 with its id and needs no allocation.
enum Slot {
    Counter { priority: Priority, expires: [u8; 6], count: u64 },
    Record(Box<Record>),
}

const _: () = assert!(size_of::<Slot>() == 16);

/// One client's whole state under one policy.
struct Record {
    reading: Reading,
    lock: Lock,
    /// One for each tier, if any tier is a sliding log.
    logs: Vec<Log>,
    priority: Priority,
    expires: Millis,
}

impl Entry for Slot {
    fn expires(&self) -> Millis {
        match *self {
            Self::Counter { expires: [a, b, c, d, e, f], .. } => {
                Millis(u64::from_le_bytes([a, b, c, d, e, f, 0, 0]))
            }
            Self::Record(ref record) => record.expires,
        }
    }

    fn priority(&self) -> Priority {
        match self {
            Self::Counter { priority, .. } => *priority,
            Self::Record(record) => record.priority,
        }
    }
}

impl Memory {
    pub fn new(max_keys: usize) -> Self {
        let usage = smallvec![Usage::none(Algorithm::FixedWindow)];
        let scratch = Record::new(Reading { at: Millis::ZERO, locked_until: Millis::ZERO, usage });
        Self { table: Table::new(max_keys), scratch, submitted: Vec::new(), reported_full: false }
    }

    #[inline]
    fn apply(&mut self, request: &Request, now: Millis, mut reply: impl FnMut(Reply<&Reading>)) {
        let mut run = |slot: &mut Slot| slot.run(request, now, &mut self.scratch, &mut reply);
        if self.table.update(request.id, now, &mut run).is_none() {
            let mut slot = Slot::unused(request.policy(), now);
            run(&mut slot);
            if slot.expires() > now {
                self.table.insert(request.id, slot, now);
            }
        }
    }
}

impl Store for Memory {
    fn submit(&mut self, request: Request) {
        self.submitted.push(request);
    }

    fn exchange(&mut self, now: Micros, events: &mut Vec<Event>, finish: &mut dyn FnMut(Finished)) {
        let mut requests = std::mem::take(&mut self.submitted);
        // One tight loop of look-ups first, so that their cache misses overlap.
        std::hint::black_box(requests.iter().filter(|request| self.table.prefetch(request.id)).count());
        for request in &requests {
            self.apply(request, now.millis(), |reply| {
                finish(Finished { request, outcome: Ok(reply), at: now })
            });
        }
        requests.clear();
        self.submitted = requests;
        self.take_events(events);
    }

    fn forget(&mut self) {
        *self = Self { submitted: std::mem::take(&mut self.submitted), ..Self::new(self.table.capacity()) };
    }

    fn traffic(&self) -> Traffic {
        Traffic { connection: "memory", local_keys: self.table.len(), ..Traffic::default() }
    }
}

impl LocalStore for Memory {
    fn run(&mut self, request: &Request, now: Millis, reply: &mut dyn FnMut(Reply<&Reading>)) {
        self.apply(request, now, reply);
    }

    fn take_events(&mut self, events: &mut Vec<Event>) {
        if self.table.evictions() > 0 && !std::mem::replace(&mut self.reported_full, true) {
            events.push(Event::Full { max_keys: self.table.capacity() });
        }
    }
}

impl Slot {
    fn unused(policy: &Policy, now: Millis) -> Self {
        if policy.is_plain() {
            return Self::Counter { priority: Priority::LOWEST, expires: [0; 6], count: 0 };
        }
        let any_log = policy.tiers.iter().any(|tier| tier.algorithm == Algorithm::SlidingLog);
        let logs = policy.tiers.iter().filter(|_| any_log).map(|_| Log::default()).collect();
        Self::Record(Box::new(Record { logs, ..Record::new(Reading::unused(policy, now)) }))
    }

    #[inline]
    fn run(
        &mut self,
        request: &Request,
        now: Millis,
        scratch: &mut Record,
        reply: impl FnOnce(Reply<&Reading>),
    ) {
        let live = self.expires() > now;
        match self {
            Self::Record(record) => reply(record.run(request, now)),
            Self::Counter { priority, expires, count } => {
                (scratch.reading.at, scratch.priority) = (now, *priority);
                scratch.reading.usage[0] = Usage::Fixed(Counter { count: if live { *count } else { 0 } });
                reply(scratch.run(request, now));
                *priority = scratch.priority;
                *count = scratch.reading.usage[0].used(request.policy().tiers[0].window, now);
                expires.copy_from_slice(&scratch.expires.0.to_le_bytes()[..6]);
            }
        }
    }
}

impl Record {
    fn new(reading: Reading) -> Self {
        Self {
            reading,
            lock: Lock::default(),
            logs: Vec::new(),
            priority: Priority::LOWEST,
            expires: Millis::ZERO,
        }
    }

    #[inline]
    fn run(&mut self, request: &Request, now: Millis) -> Reply<&Reading> {
        let policy = request.policy();
        self.reading.advance(policy, now);
        // A test's clock may have been set back.
        let now = self.reading.at;
        let reply = match &request.command {
            Command::Acquire(claims, _) => {
                Reply::Acquire { admitted: self.acquire(request, claims, now), reading: () }
            }
            Command::Peek(claims) => Reply::Peek { fits: self.admits(policy, claims), reading: () },
            Command::Settle(settlement) => Reply::Settle { returned: self.settle(policy, settlement, now) },
            Command::Block { span, claims } => {
                self.lock.block(*span, policy, claims, now);
                self.admits(policy, claims);
                self.rank(policy, claims, false);
                Reply::Block { reading: () }
            }
            Command::Reset { .. } => {
                *self = Self::new(Reading::unused(policy, now));
                Reply::Reset
            }
        };
        self.expires = self.lock.kept_until.max(self.reading.at + self.reading.reset(policy));
        reply.map(|()| &self.reading)
    }

    /// Brings the reading up to date for these claims, and says whether it has room for them.
    #[inline]
    fn admits(&mut self, policy: &Policy, claims: &[Claim]) -> bool {
        self.summarize_logs(policy, |tier| claims[tier]);
        self.reading.locked_until = self.lock.until;
        self.reading.admits(policy, claims)
    }

    #[inline]
    fn acquire(&mut self, request: &Request, claims: &[Claim], now: Millis) -> bool {
        let policy = request.policy();
        let admitted = self.admits(policy, claims);
        if admitted {
            self.reading.charge(policy, claims);
            for ((log, usage), claim) in self.logs.iter_mut().zip(&self.reading.usage).zip(claims) {
                if let Usage::Log(_) = usage {
                    log.charge(claim.cost, now);
                }
            }
        }
        self.lock.after_check(admitted, request.lockout(), policy, claims, now);
        self.reading.locked_until = self.lock.until;
        self.rank(policy, claims, admitted);
        admitted
    }

    fn settle(&mut self, policy: &Policy, settlement: &Settlement, now: Millis) -> bool {
        let mut returned = false;
        for (tier, Charge { units, ends }) in settlement.surplus().enumerate() {
            let window = policy.tiers[tier].window;
            returned |= match &mut self.reading.usage[tier] {
                _ if units == 0 => false,
                Usage::Fixed(counter) => counter.refund(units, ends, window, now),
                Usage::Sliding(counters) => counters.refund(units, ends, window, now),
                Usage::Bucket(bucket) => bucket.refund(units, ends, window, now),
                Usage::Log(_) => ends > now && self.logs[tier].refund(units, ends, window),
            };
        }
        self.summarize_logs(policy, |_| Claim::default());
        returned
    }

    #[inline]
    fn summarize_logs(&mut self, policy: &Policy, claim: impl Fn(usize) -> Claim) {
        for (place, (log, tier)) in self.logs.iter_mut().zip(&policy.tiers).enumerate() {
            if tier.algorithm == Algorithm::SlidingLog {
                self.reading.usage[place] =
                    Usage::Log(log.summary(tier.terms(claim(place)), self.reading.at));
            }
        }
    }

    /// Sets what a full store would lose by forgetting this client.
    #[inline]
    fn rank(&mut self, policy: &Policy, claims: &[Claim], admitted: bool) {
        let share = |(usage, terms): (&Usage, Terms)| {
            (usage.used(terms.window, self.reading.at).min(terms.capacity) * 255 / terms.capacity.max(1))
                as u8
        };
        let used = self.reading.tiers(policy, claims).map(share).max().unwrap_or(0);
        let standing = match (admitted, used) {
            (false, _) if self.lock.blocked && self.reading.is_locked() => Standing::Blocked,
            (false, _) => Standing::Refused,
            (true, u8::MAX) => Standing::Spent,
            (true, _) => Standing::Under,
        };
        self.priority = Priority { standing, used };
    }
}

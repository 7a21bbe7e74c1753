//! Counts in this process, on the caller's thread.

mod activity;
mod periods;
mod rules;
mod state;

use super::call::{Call, CallError, Operation, Output};
use super::{Finished, LocalStore, Store};
use crate::algorithm::fixed_window::Counter;
use crate::algorithm::period::Count;
use crate::algorithm::{Meter, Usage};
use crate::clock::{Micros, Millis};
use crate::command::{Command, Reply, Request};
use crate::decision::Reading;
use crate::event::Event;
use crate::key::Id;
use crate::policy::{Claim, PerTier, Policy};
use crate::stats::Traffic;
use crate::table::{Entry, Priority, Table};
pub use rules::MemoryRules;
use state::State;

pub struct Memory {
    table: Table<Slot>,
    /// Where a `Slot::Counter` is unpacked while it is worked on.
    scratch: State,
    reported_full: bool,
    pub rules: MemoryRules,
    activity: activity::Archive,
}

/// Sixteen bytes, so that a plain fixed window costs 24 with its id and needs no allocation.
enum Slot {
    Counter { priority: Priority, expires: [u8; 6], count: u64 },
    State(Box<State>),
}

const _: () = assert!(size_of::<Slot>() == 16);

impl Entry for Slot {
    fn expires(&self) -> Millis {
        match *self {
            Self::Counter { expires: [a, b, c, d, e, f], .. } => {
                Millis(u64::from_le_bytes([a, b, c, d, e, f, 0, 0]))
            }
            Self::State(ref record) => record.expires,
        }
    }

    fn priority(&self) -> Priority {
        match self {
            Self::Counter { priority, .. } => *priority,
            Self::State(record) => record.priority,
        }
    }
}

impl Memory {
    pub fn new(max_keys: usize) -> Self {
        let plain = Policy::from_label("1s").expect("it is a policy");
        Self {
            table: Table::new(max_keys),
            scratch: State::unused(&plain, Millis::ZERO),
            reported_full: false,
            rules: MemoryRules::default(),
            activity: activity::Archive::default(),
        }
    }

    #[inline]
    fn apply(&mut self, request: &Request, now: Millis, mut reply: impl FnMut(Reply<&Reading>)) {
        if request.parts.is_some() || request.limiter.scope.has_names {
            return self.apply_with_lent_tiers(request, now, &mut reply);
        }
        let mut run = |slot: &mut Slot| slot.run(request, now, &mut self.scratch, &mut reply);
        if self.table.update(request.id, now, &mut run).is_none() {
            let mut slot = Slot::unused(request.policy(), now);
            run(&mut slot);
            self.put(request.id, slot, now);
        }
    }

    /// Each part and each named tier has an entry of its own, which it lends to the client's record while the command runs.
    fn apply_with_lent_tiers(
        &mut self,
        request: &Request,
        now: Millis,
        reply: &mut dyn FnMut(Reply<&Reading>),
    ) {
        let (policy, alone) = (request.policy(), &request.limiter.scope.alone);
        let mut client = self.take(request.id, policy, now);
        let (now, mut lenders) = (client.reading.at, PerTier::new());
        for (place, tier) in policy.tiers.iter().enumerate() {
            if tier.period.is_some() {
                client.reading.usage[place] = Usage::Period(self.read_period(request, place, now));
            } else if tier.name.is_some() || request.part(place).is_some() {
                let mut lender = self.take(request.id_in_tier(place), &alone[place], now);
                client.swap_tier(place, &mut lender);
                lenders.push((place, lender));
            }
        }
        let (before, outcome) = (client.reading.usage.clone(), client.run(request, now).map(|_| ()));
        let may_tell = matches!(outcome, Reply::Acquire { admitted: true, .. } | Reply::Settle { .. });
        for (place, usage) in client.reading.usage.iter_mut().enumerate() {
            let Usage::Period(counter) = usage else { continue };
            if Usage::Period(*counter) != before[place] {
                self.write_period(request, place, *counter, now);
            }
            counter.told = if may_tell { self.tell(request, place, *counter, now) } else { 0 };
        }
        reply(outcome.map(|()| &client.reading));
        for (place, mut lender) in lenders {
            client.swap_tier(place, &mut lender);
            lender.set_expiry(&alone[place]);
            lender.priority = client.priority;
            self.put(request.id_in_tier(place), Slot::State(lender), now);
        }
        client.reading.forget_tiers(policy, |place| policy.tiers[place].period.is_some());
        client.set_expiry(policy);
        self.put(request.id, Slot::State(client), now);
    }

    fn take(&mut self, id: Id, policy: &Policy, now: Millis) -> Box<State> {
        let mut record = match self.table.update(id, now, |slot| std::mem::replace(slot, Slot::EMPTY)) {
            Some(Slot::State(record)) => record,
            _ => Box::new(State::unused(policy, now)),
        };
        record.reading.advance(policy, now);
        record
    }

    fn put(&mut self, id: Id, slot: Slot, now: Millis) {
        if slot.expires() > now {
            self.table.insert(id, slot, now);
        }
    }
}

impl Store for Memory {
    #[inline]
    fn submit(&mut self, request: &Request, now: Micros, finish: &mut dyn FnMut(Finished)) {
        self.apply(request, now.millis(), |reply| {
            finish(Finished { request, outcome: Ok(reply), at: now, may_have_run: true })
        });
    }

    fn call(&mut self, call: Call, now: Micros) {
        let (exact_time, now) = (now, now.millis());
        let output = match &*call.operation {
            Operation::Rules(operation) => Some(self.rules.call(operation, exact_time)),
            Operation::AddActivity(added) => Some(Output::ActivityAdded(self.activity.add(added, now))),
            Operation::ReadActivityIndex => Some(Output::ActivityIndex(self.activity.index(now))),
            Operation::ReadActivity { limiter, ids } => {
                Some(Output::Activity(self.activity.read(limiter, ids, now)))
            }
            Operation::Counter(request) => {
                let mut output = None;
                self.apply(request, now, |reply| output = Some(reply.map(|reading| (*reading).clone())));
                output.map(Output::Counter)
            }
            _ => None,
        };
        call.finish(output.ok_or(CallError { fault: None, may_have_run: false }));
    }

    fn exchange(&mut self, _: Micros, events: &mut Vec<Event>, _: &mut dyn FnMut(Finished)) -> bool {
        self.take_events(events);
        false
    }

    #[inline]
    fn has_news(&self) -> bool {
        self.table.evictions() > 0 && !self.reported_full
    }

    fn forget(&mut self) {
        *self = Self { rules: std::mem::take(&mut self.rules), ..Self::new(self.table.capacity()) };
    }

    fn traffic(&self) -> Traffic {
        Traffic { connection: "memory", local_keys: self.table.len(), ..Traffic::default() }
    }
}

impl LocalStore for Memory {
    fn run(&mut self, request: &Request, now: Millis, reply: &mut dyn FnMut(Reply<&Reading>)) {
        self.apply(request, now, reply);
    }

    fn set_count(&mut self, request: &Request, tier: usize, counter: Count, now: Millis) {
        self.write_period(request, tier, counter, now);
    }

    fn take_events(&mut self, events: &mut Vec<Event>) {
        if self.has_news() {
            self.reported_full = true;
            events.push(Event::Full { max_keys: self.table.capacity() });
        }
    }
}

#[inline]
fn is_plain_admission(request: &Request, count: u64) -> bool {
    matches!(&request.command, Command::Acquire(claims, _) if claims[0].max > 0 && count + claims[0].cost <= claims[0].max)
}

impl Slot {
    const EMPTY: Self = Self::Counter { priority: Priority::LOWEST, expires: [0; 6], count: 0 };

    #[inline]
    fn counter(count: u64, priority: Priority, expires: Millis) -> Self {
        let [a, b, c, d, e, f, ..] = expires.0.to_le_bytes();
        Self::Counter { priority, expires: [a, b, c, d, e, f], count }
    }

    fn unused(policy: &Policy, now: Millis) -> Self {
        if policy.is_plain() { Self::EMPTY } else { Self::State(Box::new(State::unused(policy, now))) }
    }

    #[inline]
    fn run(
        &mut self,
        request: &Request,
        now: Millis,
        scratch: &mut State,
        reply: impl FnOnce(Reply<&Reading>),
    ) {
        let live = self.expires() > now;
        match self {
            Self::State(record) => reply(record.run(request, now)),
            // The common case, as plain.lua is in Redis. The general one below gives the same at twice the cost.
            Self::Counter { priority, count, .. } if live && is_plain_admission(request, *count) => {
                let Claim { cost, max } = request.command.claims()[0];
                *count += cost;
                *priority = Priority::admitted(*count, max);
                (scratch.reading.at, scratch.reading.usage[0]) =
                    (now, Usage::Fixed(Counter { count: *count }));
                reply(Reply::Acquire { admitted: true, reading: &scratch.reading });
            }
            Self::Counter { priority, count, .. } => {
                (scratch.reading.at, scratch.priority) = (now, *priority);
                scratch.reading.usage[0] = Usage::Fixed(Counter { count: if live { *count } else { 0 } });
                reply(scratch.run(request, now));
                let count = scratch.reading.usage[0].used(request.policy().tiers[0].window, now);
                *self = Self::counter(count, scratch.priority, scratch.expires);
            }
        }
    }
}

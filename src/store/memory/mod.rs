//! Counts in this process, on the caller's thread.

mod record;

use super::{Event, Finished, LocalStore, Store};
use crate::algorithm::fixed_window::Counter;
use crate::algorithm::{Meter, Usage};
use crate::clock::{Micros, Millis};
use crate::command::{Command, Reply, Request};
use crate::decision::Reading;
use crate::key::Id;
use crate::policy::{Claim, Policy};
use crate::stats::Traffic;
use crate::table::{Entry, Priority, Table};
use record::Record;

pub struct Memory {
    table: Table<Slot>,
    /// Where a `Slot::Counter` is unpacked while it is worked on.
    scratch: Record,
    reported_full: bool,
}

/// Sixteen bytes, so that a plain fixed window costs 24 with its id and needs no allocation.
enum Slot {
    Counter { priority: Priority, expires: [u8; 6], count: u64 },
    Record(Box<Record>),
}

const _: () = assert!(size_of::<Slot>() == 16);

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
        let plain = Policy::from_label("1s").expect("it is a policy");
        Self {
            table: Table::new(max_keys),
            scratch: Record::unused(&plain, Millis::ZERO),
            reported_full: false,
        }
    }

    #[inline]
    fn apply(&mut self, request: &Request, now: Millis, mut reply: impl FnMut(Reply<&Reading>)) {
        if request.parts.is_some() {
            return self.apply_with_parts(request, now, &mut reply);
        }
        let mut run = |slot: &mut Slot| slot.run(request, now, &mut self.scratch, &mut reply);
        if self.table.update(request.id, now, &mut run).is_none() {
            let mut slot = Slot::unused(request.policy(), now);
            run(&mut slot);
            self.put(request.id, slot, now);
        }
    }

    /// Each part has an entry of its own, which lends its tier to the client's record while the command runs.
    fn apply_with_parts(&mut self, request: &Request, now: Millis, reply: &mut dyn FnMut(Reply<&Reading>)) {
        let policy = request.policy();
        let mut client = self.take(request.id, policy, now);
        let named = (0..policy.tiers.len()).filter_map(|place| Some((place, request.part(place)?.id)));
        let mut parts: Vec<_> = named.map(|(place, id)| (place, id, self.take(id, policy, now))).collect();
        parts.iter_mut().for_each(|(place, _, part)| client.swap_tier(part, *place, policy));
        reply(client.run(request, now));
        for (place, id, mut part) in parts {
            client.swap_tier(&mut part, place, policy);
            part.priority = client.priority;
            self.put(id, Slot::Record(part), now);
        }
        self.put(request.id, Slot::Record(client), now);
    }

    fn take(&mut self, id: Id, policy: &Policy, now: Millis) -> Box<Record> {
        let mut record = match self.table.update(id, now, |slot| std::mem::replace(slot, Slot::EMPTY)) {
            Some(Slot::Record(record)) => record,
            _ => Box::new(Record::unused(policy, now)),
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

    fn exchange(&mut self, _: Micros, events: &mut Vec<Event>, _: &mut dyn FnMut(Finished)) -> bool {
        self.take_events(events);
        false
    }

    #[inline]
    fn has_news(&self) -> bool {
        self.table.evictions() > 0 && !self.reported_full
    }

    fn forget(&mut self) {
        *self = Self::new(self.table.capacity());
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

    fn unused(policy: &Policy, now: Millis) -> Self {
        if policy.is_plain() { Self::EMPTY } else { Self::Record(Box::new(Record::unused(policy, now))) }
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
            // The common case, as plain.lua is in Redis. The general one below gives the same at twice the cost.
            Self::Counter { priority, count, .. } if live && is_plain_admission(request, *count) => {
                let Claim { cost, max } = request.command.claims()[0];
                *count += cost;
                *priority = Priority::admitted(*count, max);
                (scratch.reading.at, scratch.reading.usage[0]) =
                    (now, Usage::Fixed(Counter { count: *count }));
                reply(Reply::Acquire { admitted: true, reading: &scratch.reading });
            }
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

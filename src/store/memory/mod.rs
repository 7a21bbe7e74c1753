//! Counts in this process, on the caller's thread.

mod accounts;
mod activity;
mod rules;
mod slot;
mod state;

use super::call::{Call, CallError, Operation, Output};
use super::{Failure, Finished, LocalStore, Store};
use crate::account::{Account, StoredPeriod};
use crate::clock::{Micros, Millis};
use crate::command::{Command, Reply, Request};
use crate::decision::Reading;
use crate::event::Event;
use crate::key::Id;
use crate::policy::{PerTier, Policy};
use crate::stats::Traffic;
use crate::table::{Entry, Table};
pub use rules::MemoryRules;
use slot::Slot;
use state::State;

pub struct Memory {
    table: Table<Slot>,
    /// Where a `Slot::Counter` is unpacked while it is worked on.
    scratch: State,
    /// The reading of a lone period's check, which is kept for its allocation.
    lone: Reading,
    reported_full: bool,
    pub rules: MemoryRules,
    activity: activity::Archive,
}

impl Memory {
    pub fn new(max_keys: usize) -> Self {
        let plain = Policy::from_label("1s").expect("it is a policy");
        Self {
            table: Table::new(max_keys),
            scratch: State::unused(&plain, Millis::ZERO),
            lone: Reading::unused(&plain, Millis::ZERO),
            reported_full: false,
            rules: MemoryRules::default(),
            activity: activity::Archive::default(),
        }
    }

    /// It gives no reply only to a check whose stamp is old.
    #[inline]
    fn apply(&mut self, request: &Request, now: Millis, mut reply: impl FnMut(Reply<&Reading>)) {
        if request.quotas.is_some()
            && request.policy().key_count() == 1
            && matches!(request.command, Command::Acquire(..))
        {
            return self.check_lone_period(request, now, &mut reply);
        }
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

    /// Its account is all that is kept, so the client needs no record.
    fn check_lone_period(&mut self, request: &Request, now: Millis, reply: &mut dyn FnMut(Reply<&Reading>)) {
        let (account, reading) = (self.table.open_account(request, 0, now), &mut self.lone);
        if account.sends_back(request) {
            return;
        }
        (reading.at, reading.usage[0]) = (now, account.usage(request));
        reading.accounts.iter_mut().for_each(|accounts| accounts.clear());
        let admitted = reading.usage[0].fits(request.terms(0), now) || request.command.is_charge();
        self.table.close_account(account, request, Reply::Acquire { admitted, reading: () }, reading);
        reply(Reply::Acquire { admitted, reading });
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
        let reached = request.periods().filter(|&tier| request.reaches_account(tier));
        let accounts: Vec<_> = reached.map(|tier| self.table.open_account(request, tier, now)).collect();
        if accounts.iter().any(|account| account.sends_back(request)) {
            return self.put(request.id, Slot::State(client), now);
        }
        accounts.iter().for_each(|account| client.reading.usage[account.tier] = account.usage(request));
        for (place, tier) in policy.tiers.iter().enumerate() {
            if tier.period.is_none() && (tier.name.is_some() || request.part(place).is_some()) {
                let mut lender = self.take(request.id_in_tier(place), &alone[place], now);
                client.swap_tier(place, &mut lender);
                lenders.push((place, lender));
            }
        }
        let outcome = client.run(request, now).map(|_| ());
        accounts
            .into_iter()
            .for_each(|account| self.table.close_account(account, request, outcome, &mut client.reading));
        reply(outcome.map(|()| &client.reading));
        for (place, mut lender) in lenders {
            client.swap_tier(place, &mut lender);
            lender.set_expiry(&alone[place]);
            lender.priority = client.priority;
            self.put(request.id_in_tier(place), Slot::State(lender), now);
        }
        client.reading.forget_tiers(policy, |place| policy.tiers[place].period.is_some());
        client.reading.accounts = None;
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
        let mut has_run = false;
        self.apply(request, now.millis(), |reply| {
            has_run = true;
            finish(Finished { request, outcome: Ok(reply), at: now, may_have_run: true })
        });
        if !has_run {
            finish(Finished { request, outcome: Err(Failure::OldStamp), at: now, may_have_run: false });
        }
    }

    fn call(&mut self, call: Call, now: Micros) {
        let (exact_time, now) = (now, now.millis());
        let output = match &*call.operation {
            Operation::Rules(operation) => Some(self.rules.call(operation, exact_time)),
            Operation::AddActivity(added, _) => Some(Output::ActivityAdded(self.activity.add(added, now))),
            Operation::ReadActivityIndex => Some(Output::ActivityIndex(self.activity.index(now))),
            Operation::ReadActivity { limiter, ids } => {
                Some(Output::Activity(self.activity.read(limiter, ids, now)))
            }
            Operation::Probe => Some(Output::Probed(())),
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

    fn set_count(&mut self, request: &Request, tier: usize, period: StoredPeriod, now: Millis) {
        let periods = [period, StoredPeriod::empty(period.starts, period.starts)];
        self.table.store_account(request, tier, Account { periods, ..Account::default() }, now);
    }

    fn take_events(&mut self, events: &mut Vec<Event>) {
        if self.has_news() {
            self.reported_full = true;
            events.push(Event::Full { max_keys: self.table.capacity() });
        }
    }
}

//! One client's whole state under one policy, and what each command does to it. batch.lua is its twin in Redis.

use crate::algorithm::holds::Holds;
use crate::algorithm::lockout::Lock;
use crate::algorithm::sliding_log::Log;
use crate::algorithm::{Algorithm, DEEPEST_DEBT, Meter, Terms, Usage, fixed_window};
use crate::clock::Millis;
use crate::command::{Charge, Command, Reply, Request, Settlement};
use crate::decision::Reading;
use crate::policy::{Claim, Policy, Tier};
use crate::table::{Priority, Standing};

pub struct State {
    pub reading: Reading,
    lock: Lock,
    /// One for each tier, if any tier has a list.
    lists: Vec<List>,
    pub priority: Priority,
    pub expires: Millis,
}

/// What a tier keeps that its usage only sums up.
enum List {
    None,
    Log(Log),
    Holds(Holds),
}

impl List {
    fn of(tier: &Tier) -> Self {
        match tier.algorithm {
            Algorithm::SlidingLog => Self::Log(Log::default()),
            Algorithm::Concurrent => Self::Holds(Holds::default()),
            _ => Self::None,
        }
    }
}

impl State {
    pub fn unused(policy: &Policy, now: Millis) -> Self {
        let any_list = policy.tiers.iter().any(|tier| !matches!(List::of(tier), List::None));
        let lists = policy.tiers.iter().filter(|_| any_list).map(List::of).collect();
        Self {
            reading: Reading::unused(policy, now),
            lock: Lock::default(),
            lists,
            priority: Priority::LOWEST,
            expires: Millis::ZERO,
        }
    }

    #[inline]
    pub fn run(&mut self, request: &Request, now: Millis) -> Reply<&Reading> {
        let policy = request.policy();
        self.reading.advance(policy, now);
        // A test's clock may have been set back.
        let now = self.reading.at;
        policy.lockout.iter().for_each(|lockout| self.lock.advance(lockout, now));
        let reply = match &request.command {
            Command::Acquire(claims, _) => {
                Reply::Acquire { admitted: self.acquire(request, claims, now), reading: () }
            }
            Command::Peek(claims) | Command::Usage { claims, .. } => {
                Reply::Peek { fits: self.admits(policy, claims), reading: () }
            }
            Command::Lock(claims) => {
                let fits = self.admits(policy, claims);
                if !fits {
                    self.end_check(request, claims, false, now);
                }
                Reply::Peek { fits, reading: () }
            }
            Command::Settle(settlement) => self.settle(policy, settlement, now),
            Command::Block { span, claims } => {
                self.lock.block(*span, policy.lock_kept_for(claims), now);
                self.admits(policy, claims);
                self.rank(policy, claims, false);
                Reply::Block { reading: () }
            }
            Command::Share { claims, units, held } => {
                let room = if self.admits(policy, claims) { self.reading.room(policy, claims) } else { 0 };
                let units = fixed_window::share(*units, *held, room);
                if units > 0 {
                    let claims: Vec<_> = claims.iter().map(|claim| Claim { cost: units, ..*claim }).collect();
                    self.acquire(request, &claims, now);
                }
                Reply::Share { units, reading: () }
            }
            // One process has nobody to take turns with.
            Command::Place(_) => Reply::Placed,
            Command::Reset(_) => self.reset(request),
            Command::Renew | Command::Release => self.renew_or_release(request, now),
        };
        self.set_expiry(policy);
        reply.map(|()| &self.reading)
    }

    /// `lender` has that tier alone. Both need `set_expiry` afterwards.
    pub fn swap_tier(&mut self, place: usize, lender: &mut Self) {
        std::mem::swap(&mut self.reading.usage[place], &mut lender.reading.usage[0]);
        if let (Some(own), Some(lent)) = (self.lists.get_mut(place), lender.lists.first_mut()) {
            std::mem::swap(own, lent);
        }
    }

    #[inline]
    pub fn set_expiry(&mut self, policy: &Policy) {
        let holds = self
            .lists
            .iter()
            .map(|list| if let List::Holds(holds) = list { holds.last_ends() } else { Millis::ZERO });
        let lock = policy.lockout.as_ref().map_or(Millis::ZERO, |lockout| self.lock.expires(lockout));
        self.expires = holds.fold(lock.max(self.reading.at + self.reading.reset(policy)), Millis::max);
    }

    /// Brings the reading up to date for these claims, and says whether it has room for them.
    #[inline]
    fn admits(&mut self, policy: &Policy, claims: &[Claim]) -> bool {
        self.sum_up_lists(policy, claims);
        self.show_lock();
        self.reading.admits(policy, claims)
    }

    #[inline]
    fn acquire(&mut self, request: &Request, claims: &[Claim], now: Millis) -> bool {
        let policy = request.policy();
        let admitted = self.admits(policy, claims) || request.command.is_charge();
        if admitted {
            self.reading.charge(policy, claims);
            for (list, terms) in self.lists.iter_mut().zip(policy.terms(claims)) {
                match list {
                    List::Log(log) => log.charge(terms.cost, now),
                    List::Holds(holds) => holds.keep(request.hold, now + terms.window),
                    List::None => {}
                }
            }
        }
        self.end_check(request, claims, admitted, now);
        admitted
    }

    /// Starts or clears the lock, and ranks the client for eviction.
    #[inline]
    fn end_check(&mut self, request: &Request, claims: &[Claim], admitted: bool, now: Millis) {
        let policy = request.policy();
        if admitted {
            self.lock.admit();
            self.reading.admit();
        } else if let Some(lockout) = request.lockout().filter(|_| self.reading.is_over_rate(policy, claims))
        {
            self.lock.go_over(lockout, request.is_failure(), policy.lock_kept_for(claims), now);
            self.show_lock();
        }
        self.rank(policy, claims, admitted);
    }

    #[inline]
    fn show_lock(&mut self) {
        (self.reading.locked_until, self.reading.lock_step) = (self.lock.ends(), self.lock.step);
    }

    fn settle(&mut self, policy: &Policy, settlement: &Settlement, now: Millis) -> Reply<()> {
        let (mut returned, mut charged) = (false, false);
        for (place, terms) in policy.terms(&settlement.claims).enumerate() {
            let (Charge { units, ends }, window, usage) =
                (settlement.surplus(place), terms.window, &mut self.reading.usage[place]);
            let (debt, used) = (settlement.debt(policy, place), usage.used(window, now));
            let debt = debt.min(DEEPEST_DEBT.saturating_sub(used));
            charged |= debt > 0;
            match (usage, self.lists.get_mut(place)) {
                (_, Some(List::Log(log))) if debt > 0 => log.charge(debt, now),
                (usage, _) if debt > 0 => usage.charge(Terms { cost: debt, ..terms }, now),
                _ if units == 0 => {}
                (_, Some(List::Log(log))) => returned |= ends > now && log.refund(units, ends, window, now),
                (Usage::Fixed(counter), _) => returned |= counter.refund(units, ends, window, now),
                (Usage::Sliding(counters), _) => returned |= counters.refund(units, ends, window, now),
                (Usage::Bucket(bucket), _) => returned |= bucket.refund(units, ends, window, now),
                (Usage::FirstRequest(counter), _) => returned |= counter.refund(units, ends),
                (Usage::Log(_) | Usage::Holds(_) | Usage::Period(_), _) => {}
            }
        }
        if returned {
            self.lock.refund(now);
        }
        self.sum_up_lists(policy, &[]);
        Reply::Settle { returned, charged, reading: () }
    }

    fn reset(&mut self, request: &Request) -> Reply<()> {
        for (place, tier) in
            request.policy().tiers.iter().enumerate().filter(|(place, _)| request.resets(*place))
        {
            self.reading.usage[place] = Usage::none(tier.algorithm);
            self.lists.get_mut(place).into_iter().for_each(|list| *list = List::of(tier));
        }
        if request.lifts_lock() {
            (self.lock, self.priority) = (Lock::default(), Priority::LOWEST);
        }
        Reply::Reset { reading: () }
    }

    fn renew_or_release(&mut self, request: &Request, now: Millis) -> Reply<()> {
        let had_lapsed =
            self.lists.iter().any(|list| matches!(list, List::Holds(holds) if !holds.has(request.hold, now)));
        for (list, tier) in self.lists.iter_mut().zip(&request.policy().tiers) {
            match list {
                List::Holds(holds) if request.command == Command::Renew => {
                    holds.keep(request.hold, now + tier.window)
                }
                List::Holds(holds) => holds.release(request.hold),
                List::None | List::Log(_) => {}
            }
        }
        self.sum_up_lists(request.policy(), &[]);
        Reply::Held { had_lapsed }
    }

    #[inline]
    fn sum_up_lists(&mut self, policy: &Policy, claims: &[Claim]) {
        for (place, (list, tier)) in self.lists.iter_mut().zip(&policy.tiers).enumerate() {
            let terms = tier.terms(claims.get(place).copied().unwrap_or_default());
            self.reading.usage[place] = match list {
                List::Log(log) => Usage::Log(log.summary(terms, self.reading.at)),
                List::Holds(holds) => Usage::Holds(holds.held(self.reading.at)),
                List::None => continue,
            };
        }
    }

    /// Sets what a full store would lose by forgetting this client.
    #[inline]
    fn rank(&mut self, policy: &Policy, claims: &[Claim], admitted: bool) {
        let of_tier = |(usage, terms): (&Usage, Terms)| {
            Priority::admitted(usage.used(terms.window, self.reading.at), terms.capacity)
        };
        self.priority = self.reading.tiers(policy, claims).map(of_tier).max().unwrap_or(Priority::LOWEST);
        if !admitted {
            let is_blocked = self.lock.blocked && self.reading.is_locked();
            self.priority.standing = if is_blocked { Standing::Blocked } else { Standing::Refused };
        }
    }
}

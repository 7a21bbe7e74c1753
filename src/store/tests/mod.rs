//! One suite for both stores, on a clock that the tests move. Every step runs in Rust and in Lua, and the
//! two must agree in every figure.

mod lua;
mod properties;
mod timelines;

use super::memory::Memory;
use super::{Action, Done, Limiter, OnStoreError, Op};
use crate::clock::Millis;
use crate::decision::Figures;
use crate::key::{Name, Scope};
use crate::policy::Policy;
use lua::Lua;
use std::sync::Arc;

/// A multiple of every window that the timelines use, in 2026.
const EPOCH: Millis = 690 * 30 * 86_400_000;

#[derive(Clone, Debug, PartialEq)]
struct Seen {
    allowed: bool,
    tiers: Vec<Figures>,
    at: Millis,
    cost: u64,
}

impl Seen {
    fn overall(&self) -> Figures {
        self.tiers.iter().copied().reduce(Figures::tighter).unwrap()
    }
}

/// One client of one limiter, in both stores.
struct Pair<'a> {
    memory: Memory,
    lua: &'a Lua,
    limiter: Arc<Limiter>,
    max: Vec<u64>,
    now: Millis,
}

impl<'a> Pair<'a> {
    fn new(lua: &'a Lua, policy: Policy, max: &[u64]) -> Self {
        lua.clear();
        let scope = Scope::new(&Name { text: "test".into(), derived: false }, policy);
        let limiter = Arc::new(Limiter {
            scope,
            places: (0..max.len()).collect(),
            ipv6_subnet: 56,
            on_store_error: OnStoreError::Local,
            sees_past_locks: false,
        });
        Self { memory: Memory::new(10), lua, limiter, max: max.to_vec(), now: EPOCH }
    }

    /// Memory runs the operation `times` over. Lua runs them as one merged entry.
    fn run(
        &mut self,
        action: Action,
        amount: u64,
        per_tier: &[u64],
        times: usize,
    ) -> Vec<Result<Seen, bool>> {
        let op =
            Op { ticket: 0, limiter: self.limiter.clone(), id: 1, action, amount, per_tier: per_tier.into() };
        let see = |done: Done| match done {
            Done::Changed(changed) => Err(changed),
            Done::Checked { admitted, reading } => {
                let refused_cost = (!admitted).then(|| op.cost());
                let tiers = reading.tiers(&op.limiter.scope.policy, per_tier);
                let tiers = tiers.map(|(usage, terms)| reading.figures(usage, terms, refused_cost)).collect();
                Ok(Seen { allowed: admitted, tiers, at: reading.at, cost: amount })
            }
        };
        let mut in_rust = Vec::new();
        (0..times).for_each(|_| {
            self.memory.run(&op, self.now, |done| in_rust.push(see(done.map(|&lent| lent.clone()))))
        });
        let in_lua: Vec<_> = self.lua.run(&op, times, self.now).into_iter().map(see).collect();
        assert_eq!(in_rust, in_lua, "Rust and Lua differ on {action:?} {amount} at {}", self.now - EPOCH);
        in_rust
    }

    fn check(&mut self, action: Action, amount: u64) -> Seen {
        self.run(action, amount, &self.max.clone(), 1).remove(0).unwrap()
    }

    fn refund(&mut self, seen: &Seen) -> bool {
        let ends: Vec<_> = seen.tiers.iter().map(|tier| seen.at + tier.reset).collect();
        self.run(Action::Refund, seen.cost, &ends, 1).remove(0).unwrap_err()
    }

    fn reset(&mut self) {
        self.run(Action::Reset, 0, &self.max.clone(), 1);
    }
}

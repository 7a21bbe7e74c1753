//! One suite for both stores, on a clock that the tests move. Every step runs in Rust and in Lua, and the
//! two must agree in every figure.

mod activity;
mod flow;
mod lua;
mod periods;
mod processes;
mod properties;
mod timelines;

use super::memory::Memory;
use super::redis::script::{GENERAL, for_shape};
use super::redis::shape::Shape;
use super::{LocalStore, Store};
use crate::account::{Snapshot, Stamp};
use crate::algorithm::lockout::Lockout;
use crate::algorithm::period::Quota;
use crate::algorithm::{Algorithm, DEEPEST_DEBT, LONGEST_WAIT, Meter, Usage, sliding_log};
use crate::clock::Millis;
use crate::command::{
    Charge, Command, JobDigest, Limiter, OnRefusal, OnStoreError, Part, Purpose, Receipt, Reply, Request,
    Settlement,
};
use crate::decision::{Figures, Reading, Source};
use crate::key::Scope;
use crate::policy::{Claim, PerTier, Policy, Tier};
use crate::testing::limiter;
use lua::Lua;
use std::sync::Arc;

/// A multiple of every window that the timelines use, in 2026.
const EPOCH: u64 = 690 * 30 * 86_400_000;

#[derive(Clone, Debug, PartialEq)]
struct Seen {
    allowed: bool,
    tiers: Vec<Figures>,
    at: u64,
    costs: Vec<u64>,
}

impl Seen {
    fn overall(&self) -> Figures {
        self.tiers.iter().copied().reduce(Figures::tighter).unwrap()
    }
}

/// The parts that name this user in each tier with `per`.
fn parts_of(scope: &Scope, user: Option<u8>) -> Option<Box<[Option<Part>]>> {
    let part = |(place, tier): (usize, &Tier)| {
        let text = [b'=', b'a' + user.filter(|_| tier.per.is_some())?];
        Some(Part { id: scope.identify_part(1, place, &text), text: text[..].into() })
    };
    let parts: Box<[_]> = scope.policy.tiers.iter().enumerate().map(part).collect();
    parts.iter().any(Option::is_some).then_some(parts)
}

fn figures(request: &Request, reading: &Reading, allowed: bool) -> Vec<Figures> {
    let tiers = reading.tiers(request.policy(), request.command.claims());
    tiers
        .map(|(usage, terms)| Figures {
            refill: reading.refill(usage, terms),
            ends: match usage {
                Usage::Period(counter) => counter.ends,
                _ => reading.figures(usage, terms, allowed).ends,
            },
            ..reading.figures(usage, terms, allowed)
        })
        .collect()
}

/// One client of one limiter, in both stores.
struct Pair<'a> {
    memory: Memory,
    lua: &'a Lua,
    limiter: Arc<Limiter>,
    max: Vec<u64>,
    now: u64,
    /// Whom the tiers with `per` count, and the hold that the next command is about.
    user: Option<u8>,
    hold: u64,
    /// For each key, the lock's last: the latest time that any reply has needed it until.
    needed_until: Vec<Millis>,
    quotas: Option<Arc<Vec<Option<Quota>>>>,
    /// What the next command says to its accounts, and the account that a reply last showed.
    stamp: Stamp,
    serial: u64,
    reserves: bool,
    job: Option<JobDigest>,
    account: Snapshot,
}

impl<'a> Pair<'a> {
    fn new(lua: &'a Lua, policy: Policy, max: &[u64]) -> Self {
        lua.clear();
        let (needed_until, limiter) =
            (vec![Millis::ZERO; max.len() + 1], limiter(policy, OnStoreError::Local));
        Self {
            memory: Memory::new(1000),
            lua,
            limiter,
            max: max.to_vec(),
            now: EPOCH,
            user: None,
            hold: 0,
            needed_until,
            quotas: None,
            stamp: Stamp::default(),
            serial: 0,
            reserves: false,
            job: None,
            account: Snapshot::default(),
        }
    }

    /// Memory runs the command `times` over. Lua runs them as one merged entry.
    fn run(&mut self, command: Command, times: usize) -> Vec<Result<Seen, bool>> {
        let request = Request {
            client: b"unknown"[..].into(),
            hold: self.hold,
            quotas: self.quotas.clone(),
            stamps: PerTier::from_elem(self.stamp, self.max.len()),
            serial: self.serial,
            reserves: self.reserves,
            job: self.job,
            parts: parts_of(&self.limiter.scope, self.user),
            ..Request::new(0, self.limiter.clone(), 1, command)
        };
        let (now, mut in_rust) = (Millis(self.now), Vec::new());
        for _ in 0..times {
            self.memory.run(&request, now, &mut |reply| in_rust.push(reply.map(|&lent| lent.clone())));
        }
        let mut in_lua = self.lua.run(&request, times, now);
        for (place, (rust, lua)) in in_rust.iter_mut().zip(&mut in_lua).enumerate() {
            let Some((rust, lua)) = rust.reading_mut().zip(lua.reading_mut()) else { continue };
            for tier in request.periods() {
                let [mut rust, lua] = [&rust, &lua].map(|reading| reading.account(tier).cloned());
                // Each check of a merged entry is shown the marks of them all.
                if let Some((rust, lua)) = rust.as_mut().zip(lua.as_ref()).filter(|_| place + 1 < times) {
                    rust.marks = lua.marks.clone();
                }
                assert_eq!(rust, lua, "Rust and Lua differ on {:?} at {now:?}", request.command);
                self.account = rust.unwrap_or(std::mem::take(&mut self.account));
            }
        }
        let [in_rust, in_lua] = [in_rust, in_lua]
            .map(|all| all.iter().map(|reply| self.see(&request, reply)).collect::<Vec<_>>());
        assert_eq!(in_rust, in_lua, "Rust and Lua differ on {:?} at {}", request.command, self.now - EPOCH);
        in_rust
    }

    fn see(&mut self, request: &Request, reply: &Reply) -> Result<Seen, bool> {
        let (allowed, reading): (bool, &Reading) = match reply {
            Reply::Acquire { admitted: allowed, reading } | Reply::Peek { fits: allowed, reading } => {
                (*allowed, reading)
            }
            Reply::Block { reading } => (false, reading),
            Reply::Settle { returned, charged, .. } => return Err(*returned || *charged),
            Reply::Reset { .. } | Reply::Held { .. } => return Err(true),
            Reply::Share { .. } | Reply::Placed => unreachable!("a pair is one process, with no lease"),
        };
        let (policy, claims) = (request.policy(), request.command.claims());
        let resets =
            reading.tiers(policy, claims).map(|(usage, terms)| usage.reset(terms.window, reading.at));
        let steps = policy.lockout.as_ref().filter(|_| reading.lock_step > 0).map(Lockout::steps_kept_for);
        let lock = match reading.lock() {
            Millis::ZERO => Millis::ZERO,
            lock => (lock + steps.unwrap_or_default()).max(policy.lock_kept_for(claims)),
        };
        for (until, span) in
            self.needed_until.iter_mut().zip(resets.chain([lock])).filter(|(_, span)| *span > Millis::ZERO)
        {
            *until = (reading.at + span).max(*until);
        }
        let tiers = figures(request, reading, allowed);
        Ok(Seen { allowed, tiers, at: reading.at.0, costs: claims.iter().map(|claim| claim.cost).collect() })
    }

    /// The last cost goes for the tiers after it too.
    fn claims(&self, costs: &[u64]) -> PerTier<Claim> {
        self.max
            .iter()
            .enumerate()
            .map(|(tier, &max)| Claim { cost: costs[tier.min(costs.len() - 1)], max })
            .collect()
    }

    fn acquire(&mut self, costs: &[u64]) -> Seen {
        self.run(Command::Acquire(self.claims(costs), OnRefusal::Lock), 1).remove(0).unwrap()
    }

    fn peek(&mut self) -> Seen {
        self.run(Command::Peek(self.claims(&[1])), 1).remove(0).unwrap()
    }

    fn block(&mut self, span: u64) {
        self.run(Command::Block { span: Millis(span), claims: self.claims(&[1]) }, 1);
        assert!(!self.peek().allowed);
    }

    fn refund(&mut self, seen: &Seen) -> bool {
        self.settle(seen, &[0])
    }

    fn settle(&mut self, seen: &Seen, costs: &[u64]) -> bool {
        let charge = |(tier, &units): (&Figures, &u64)| Charge { units, ends: tier.ends };
        let receipt = Receipt {
            charges: seen.tiers.iter().zip(&seen.costs).map(charge).collect(),
            source: Source::Store,
            serial: 0,
            is_reserved: false,
        };
        let claims = self.claims(costs);
        self.run(Command::Settle(Box::new(Settlement::new(receipt, claims, Purpose::Correction))), 1)
            .remove(0)
            .unwrap_err()
    }

    fn reset(&mut self) {
        self.run(Command::Reset(None), 1);
    }

    /// Every key expires, and none outlives what it counts by more than its algorithm's slack.
    fn assert_keys_expire(&self) {
        let (scope, mut key) = (&self.limiter.scope, Vec::new());
        for (name, expiry) in self.lua.expiries().into_iter().filter(|(_, expiry)| *expiry > self.now) {
            let is_its_key = |part: &usize| {
                scope.write_key(&mut key, "rl", b"unknown", b"", *part, Millis(self.now));
                key == name.as_bytes()
            };
            let part = (0..scope.policy.key_count()).find(is_its_key).expect(&name);
            // A log and a bucket are given more time than they need, which saves setting it on each check.
            let slack = match scope.policy.tiers.get(part) {
                Some(tier) if tier.algorithm >= Algorithm::SlidingLog => 2 * tier.window.0 + 2,
                _ => 0,
            };
            assert!(
                expiry <= self.needed_until[part].0 + slack,
                "{name} lives {} ms too long",
                expiry - self.needed_until[part].0 - slack
            );
        }
    }
}

#[test]
fn the_scripts_have_the_numbers_that_rust_has() {
    let [fixed, sliding, log, bucket, first_request] = Algorithm::ALL.map(|algorithm| algorithm as u8);
    assert!(GENERAL.source.contains(&format!(
        "PERIOD = 0, {fixed}, {sliding}, {log}, {bucket}, {}, {}\n",
        Algorithm::Concurrent as u8,
        Algorithm::Period as u8
    )));
    assert!(GENERAL.source.contains(&format!("FIRST_REQUEST_WINDOW = {first_request}\n")));
    assert!(GENERAL.source.contains(&format!("DEEPEST_DEBT = {DEEPEST_DEBT}\n")));
    assert!(GENERAL.source.contains(&format!("LONGEST_LOG = {}\n", sliding_log::LONGEST_LOG)));
    assert!(GENERAL.source.contains(&format!("LONGEST_WAIT = {}\n", LONGEST_WAIT.0)));
    let marks = super::redis::codec::MARKS.map(|mark| mark.to_string());
    let checks = &for_shape(Shape::PLAIN).source;
    assert!(checks.contains(&format!("STALE, REFUSED = {}, {}\n", marks[0], marks[2])));
    assert!(checks.contains(&format!("FAILED = {}\n", marks[1])));
    assert!(
        GENERAL
            .source
            .contains(&format!("STALE, FAILED, REFUSED, OLD_STAMP, IN_PLACE = {}\n", marks.join(", ")))
    );
}

#[test]
fn the_script_refuses_a_command_or_an_algorithm_that_it_does_not_know() {
    let lua = Lua::start();
    for (command, algorithm, error) in [(99, 2, "unknown command"), (0, 99, "unknown algorithm")] {
        let plan = [0, 0, 1, command, 1, 1, 1, 0, 0, 0, 0, algorithm, 1000, 1, 5, 5, 0, 0, 0]
            .map(|number| f64::from(number).to_le_bytes());
        let reply = lua.call(&GENERAL.source, &[b"rl:key".into()], &[plan.concat()], Millis(EPOCH));
        assert!(reply.unwrap_err().to_string().contains(error));
    }
}

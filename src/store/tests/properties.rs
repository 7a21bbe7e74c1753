//! Random sequences. `Pair` compares Rust with Lua at every step, and these add what must hold in both.

use super::{Command, EPOCH, Lua, OnRefusal, Pair, Seen};
use crate::algorithm::Algorithm;
use crate::algorithm::lockout::Lockout;
use crate::clock::Millis;
use crate::decision::{Figures, NEVER};
use crate::policy::{Policy, Tier};
use crate::store::redis::shape::Shape;
use crate::testing::seeded;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::TestRunner;
use std::collections::BTreeSet;

const YEAR: u64 = 366 * 86_400_000;
/// A wait that is longer ends the clock's range, so it is not tried.
const LONGEST_TRIED: u64 = 100 * YEAR;

#[derive(Clone, Debug)]
enum Step {
    /// In thousandths of a window, plus milliseconds.
    Advance(Index, u64, u64),
    /// A cost in thousandths of each budget, plus units, and how many checks arrive together.
    Consume(u64, u64, usize),
    /// Retries the last refusal a millisecond early, and then on time.
    Retry,
    Peek,
    Refund(Index),
    /// At this many thousandths of each budget, which may leave a debt.
    Settle(Index, u64),
    Reset,
    Block(u64),
    ChangeMax(Index, u64),
}

fn tier(algorithms: &'static [Algorithm]) -> impl Strategy<Value = (Tier, u64)> {
    let window = prop_oneof![Just(100), Just(YEAR), 100..5000u64, 100..YEAR];
    let max = || prop_oneof![4 => 1..12u64, 1 => 1..500u64, 2 => 1_000_000_000..999_999_999_999_999u64];
    (select(algorithms), window, max(), prop::option::of(max())).prop_map(
        |(algorithm, window, max, burst)| {
            let burst = burst.filter(|_| algorithm == Algorithm::TokenBucket);
            (
                Tier { burst, ..Tier::new(Millis(window), algorithm) },
                if algorithm == Algorithm::SlidingLog { max % 1500 + 1 } else { max },
            )
        },
    )
}

fn steps(administered: bool) -> impl Strategy<Value = Vec<Step>> {
    let share = || prop_oneof![3 => Just(0), 3 => 0..400u64, 1 => 0..2100u64];
    let rare = u32::from(administered);
    let step = prop_oneof![
        6 => (any::<Index>(), share(), 0..3u64).prop_map(|(tier, share, ms)| Step::Advance(tier, share, ms)),
        12 => (share(), 0..3u64, 1..5usize).prop_map(|(share, units, times)| Step::Consume(share, units, times)),
        3 => Just(Step::Retry),
        1 => Just(Step::Peek),
        3 * rare => any::<Index>().prop_map(Step::Refund),
        2 * rare => (any::<Index>(), 0..3000u64).prop_map(|(which, share)| Step::Settle(which, share)),
        rare => prop_oneof![Just(Step::Reset), (100..10_000u64).prop_map(Step::Block)],
        rare => (any::<Index>(), 0..2000u64).prop_map(|(tier, share)| Step::ChangeMax(tier, share)),
    ];
    prop::collection::vec(step, 10..60)
}

/// Returns every check that was admitted and not refunded.
fn play(pair: &mut Pair, steps: &[Step]) -> Vec<Seen> {
    let policy = pair.limiter.scope.policy.clone();
    let (first_max, mut admitted, mut last) = (pair.max.clone(), Vec::<Seen>::new(), None::<Seen>);
    for step in steps {
        let refusal = last.take().filter(|seen| !seen.allowed && seen.overall().wait.0 < LONGEST_TRIED);
        match step {
            Step::Advance(tier, share, ms) => {
                pair.now += tier.get(&policy.tiers).window.0 * share / 1000 + ms
            }
            &Step::Consume(share, units, times) => {
                let before = pair.peek();
                // Each tier has a cost of its own.
                let cost = |tier: &Figures| (tier.limit * share / 1000 + units).min(999_999_999_999_999);
                let costs: Vec<_> = before.tiers.iter().map(cost).collect();
                let on_refusal = if share % 5 == 1 { OnRefusal::Nothing } else { OnRefusal::Lock };
                let all: Vec<_> = pair
                    .run(Command::Acquire(pair.claims(&costs), on_refusal.clone()), times)
                    .into_iter()
                    .flatten()
                    .collect();
                if !all[0].allowed && policy.lockout.is_none() {
                    assert_eq!(pair.peek(), before, "a refusal spent something");
                }
                let hopeless = before.tiers.iter().any(|tier| cost(tier) > tier.limit || tier.limit == 0);
                assert!(all.iter().all(|seen| (seen.overall().wait == NEVER) == hopeless));
                last = all.last().cloned().filter(|_| on_refusal == OnRefusal::Lock);
                admitted.extend(all.into_iter().filter(|seen| seen.allowed));
            }
            Step::Retry => {
                let Some(refusal) = refusal else { continue };
                pair.now += refusal.overall().wait.0 - 1;
                let early = pair.acquire(&refusal.costs);
                assert_eq!((early.allowed, early.overall().wait.0), (false, 1), "a millisecond early");
                pair.now += 1;
                admitted.push(pair.acquire(&refusal.costs));
                assert!(admitted.last().unwrap().allowed, "at the stated wait");
            }
            Step::Peek => _ = pair.peek(),
            Step::Refund(which) if !admitted.is_empty() => {
                let seen = admitted.remove(which.index(admitted.len()));
                pair.refund(&seen);
            }
            // A debt can outlast a lock, and an early retry then starts another.
            Step::Settle(which, share)
                if !admitted.is_empty() && policy.lockout.is_none() && !pair.max.contains(&0) =>
            {
                let seen = admitted.remove(which.index(admitted.len()));
                let costs: Vec<_> = seen
                    .tiers
                    .iter()
                    .map(|tier| (tier.limit * share / 1000).min(999_999_999_999_999))
                    .collect();
                pair.settle(&seen, &costs);
            }
            Step::Reset => pair.reset(),
            Step::Block(span) if policy.lockout.is_some() => pair.block(*span),
            Step::ChangeMax(tier, share) if policy.lockout.is_none() => {
                let tier = tier.index(first_max.len());
                pair.max[tier] = (first_max[tier] * share / 1000).min(999_999_999_999_999);
            }
            Step::Refund(_) | Step::Settle(..) | Step::Block(_) | Step::ChangeMax(..) => {}
        }
        pair.peek();
        pair.assert_keys_expire();
    }
    admitted
}

fn holds(algorithms: &'static [Algorithm], most_tiers: usize, lockouts: bool) {
    let lua = Lua::start();
    let tiers = prop::collection::vec(tier(algorithms), 1..=most_tiers);
    let cases = (tiers, prop::option::of(prop::collection::btree_set(100..20_000u64, 1..4)), steps(true));
    let result = TestRunner::new(seeded(150)).run(&cases, |(tiers, lockout, steps)| {
        let (tiers, max): (Vec<Tier>, Vec<u64>) = tiers.into_iter().unzip();
        prop_assume!(tiers.iter().all(|a| tiers.iter().filter(|b| a.label() == b.label()).count() == 1));
        let lockout = lockout.filter(|_| lockouts).map(|all| Lockout(all.into_iter().map(Millis).collect()));
        let policy = Policy { tiers, lockout };
        play(&mut Pair::new(&lua, policy, &max), &steps);
        Ok(())
    });
    result.unwrap();
}

#[test]
fn fixed_window() {
    holds(&[Algorithm::FixedWindow], 1, false);
}

#[test]
fn sliding_window() {
    holds(&[Algorithm::SlidingWindow], 1, false);
}

#[test]
fn sliding_log() {
    holds(&[Algorithm::SlidingLog], 1, false);
}

#[test]
fn token_bucket() {
    holds(&[Algorithm::TokenBucket], 1, false);
}

#[test]
fn first_request_window() {
    holds(&[Algorithm::FirstRequestWindow], 1, false);
}

#[test]
fn tiers_and_lockouts() {
    holds(&Algorithm::ALL, 3, true);
}

#[test]
fn a_sliding_log_never_admits_more_than_max_in_any_span() {
    let lua = Lua::start();
    let result = TestRunner::new(seeded(100)).run(
        &(tier(&[Algorithm::SlidingLog]), steps(false)),
        |((tier, max), steps)| {
            let admitted = play(
                &mut Pair::new(&lua, Policy { tiers: vec![tier.clone()], lockout: None }, &[max]),
                &steps,
            );
            for start in admitted.iter().map(|seen| seen.at) {
                let within = admitted.iter().filter(|seen| (start..start + tier.window.0).contains(&seen.at));
                prop_assert!(within.map(|seen| seen.costs[0]).sum::<u64>() <= max, "from {}", start - EPOCH);
            }
            Ok(())
        },
    );
    result.unwrap();
}

#[test]
fn the_script_of_each_shape_admits_and_refuses_as_rust_does() {
    let (lua, mut policies, mut shapes) = (Lua::start(), vec![Vec::new()], BTreeSet::new());
    while let Some(tiers) = policies.pop() {
        for algorithm in Algorithm::ALL {
            let window = Millis(1000 << tiers.len());
            let policy =
                Policy { tiers: [&tiers[..], &[Tier::new(window, algorithm)]].concat(), lockout: None };
            let Some(shape) = Shape::of(&policy) else { continue };
            shapes.insert(shape.0);
            policies.push(policy.tiers.clone());
            let mut pair = Pair::new(&lua, policy, &[5, 3, 4][..=tiers.len()]);
            assert!(pair.acquire(&[1]).allowed && !pair.acquire(&[5]).allowed && pair.acquire(&[2]).allowed);
        }
    }
    assert_eq!(shapes.len(), 155);
}

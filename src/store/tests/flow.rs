//! Random sequences with holds, parts and debts. `Pair` compares Rust with Lua at every step.

use super::{Command, Lua, OnRefusal, Pair};
use crate::clock::Millis;
use crate::policy::Policy;
use crate::testing::seeded;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::TestRunner;

const TTL: u64 = 3000;
const POLICIES: [&str; 6] = [
    "concurrent",
    "concurrent+concurrent@user",
    "2s@user",
    "2s.sw/tokens+3s.sl@user+concurrent+lock5s",
    "1s.tb@user+5s+manual",
    "2s.sl+2s.tb/tokens@user+concurrent@user+lock1s",
];

#[derive(Clone, Debug)]
enum Step {
    Advance(u64),
    Acquire { user: u8, cost: u64, on_refusal: OnRefusal },
    Settle(Index, u64),
    Renew(Index),
    Release(Index),
    Reset(Option<u8>),
    Block(u64),
}

fn step() -> impl Strategy<Value = Step> {
    let on_refusal = select(vec![OnRefusal::Lock, OnRefusal::Lock, OnRefusal::Nothing]);
    prop_oneof![
        5 => (0..2500u64).prop_map(Step::Advance),
        12 => (0..3u8, 0..4u64, on_refusal).prop_map(|(user, cost, on_refusal)| Step::Acquire { user, cost, on_refusal }),
        3 => (any::<Index>(), 0..12u64).prop_map(|(which, cost)| Step::Settle(which, cost)),
        2 => any::<Index>().prop_map(Step::Renew),
        4 => any::<Index>().prop_map(Step::Release),
        1 => prop::option::of(0..3u8).prop_map(Step::Reset),
        1 => (100..3000u64).prop_map(Step::Block),
    ]
}

fn play(pair: &mut Pair, steps: &[Step]) {
    let policy = pair.limiter.scope.policy.clone();
    // The decisions that are not settled, and each hold's user and end.
    let (mut unsettled, mut holds) = (Vec::new(), Vec::<(u64, u8, u64)>::new());
    for (number, step) in steps.iter().enumerate() {
        match *step {
            Step::Advance(span) => pair.now += span,
            Step::Acquire { user, cost, ref on_refusal } => {
                (pair.user, pair.hold) = (Some(user), number as u64 + 1);
                let costs: Vec<_> =
                    policy.tiers.iter().map(|tier| if tier.is_concurrent() { 1 } else { cost }).collect();
                let seen =
                    pair.run(Command::Acquire(pair.claims(&costs), on_refusal.clone()), 1).remove(0).unwrap();
                holds.extend(seen.allowed.then_some((pair.hold, user, pair.now + TTL)));
                for (tier, figures) in policy
                    .tiers
                    .iter()
                    .zip(&seen.tiers)
                    .filter(|(tier, _)| tier.is_concurrent() && seen.allowed)
                {
                    let live = holds
                        .iter()
                        .filter(|hold| hold.2 > pair.now && (tier.per.is_none() || hold.1 == user));
                    assert_eq!(
                        live.count() as u64 + figures.remaining,
                        figures.limit,
                        "the holds that stand"
                    );
                }
                unsettled.extend(seen.allowed.then_some((user, seen)));
            }
            Step::Settle(which, cost) if !unsettled.is_empty() => {
                let (user, seen) = unsettled.remove(which.index(unsettled.len()));
                let costs: Vec<_> =
                    policy.tiers.iter().map(|tier| if tier.is_concurrent() { 1 } else { cost }).collect();
                pair.user = Some(user);
                pair.settle(&seen, &costs);
            }
            Step::Renew(which) | Step::Release(which) if !holds.is_empty() => {
                let (hold, user, _) = holds.remove(which.index(holds.len()));
                (pair.user, pair.hold) = (Some(user), hold);
                let renews = matches!(step, Step::Renew(_));
                // Either may run twice.
                (0..2).for_each(|_| _ = pair.run(if renews { Command::Renew } else { Command::Release }, 1));
                holds.extend(renews.then_some((hold, user, pair.now + TTL)));
            }
            Step::Reset(user) => {
                pair.user = user;
                pair.reset();
            }
            Step::Block(span) if policy.lockout.is_some() => {
                pair.user = None;
                pair.block(span);
            }
            Step::Settle(..) | Step::Renew(_) | Step::Release(_) | Step::Block(_) => {}
        }
        // It panics for a key that would never expire.
        pair.lua.expiries();
    }
}

#[test]
fn holds_parts_and_debts() {
    let lua = Lua::start();
    let cases = (select(&POLICIES[..]), prop::collection::vec(step(), 20..70));
    let result = TestRunner::new(seeded(150)).run(&cases, |(label, steps)| {
        let mut policy = Policy::from_label(label).unwrap();
        policy
            .tiers
            .iter_mut()
            .filter(|tier| tier.is_concurrent())
            .for_each(|tier| tier.window = Millis(TTL));
        let max: Vec<_> = policy.tiers.iter().map(|tier| if tier.per.is_some() { 3 } else { 6 }).collect();
        play(&mut Pair::new(&lua, policy, &max), &steps);
        Ok(())
    });
    result.unwrap();
}

#[test]
fn no_debt_swells_a_log_or_passes_what_lua_holds_exactly() {
    let lua = Lua::start();
    for (label, wait) in
        [("1m.sl", 60_000), ("1m", 60_000), ("1m.sw", 120_000), ("1m.tb", 1_000_000_000_000_000)]
    {
        let mut pair = Pair::new(&lua, Policy::from_label(label).unwrap(), &[20]);
        let admitted: Vec<_> = (0..12).map(|_| pair.acquire(&[1])).collect();
        admitted.iter().for_each(|seen| _ = pair.settle(seen, &[999_999_999_999_999]));
        assert_eq!(pair.acquire(&[1]).overall().wait.0, wait, "{label}");
        assert_eq!(lua.list_lengths(), if label == "1m.sl" { vec![20_000] } else { vec![] });
    }
}

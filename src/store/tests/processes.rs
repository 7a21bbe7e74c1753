//! Random sequences from several processes. Only Redis has turns and the marker of shares, so these compare the scripts
//! with the simulator's model of them.

use super::{EPOCH, Lua, figures, parts_of};
use crate::clock::Millis;
use crate::command::{
    Command, Limiter, OnRefusal, OnStoreError, Placing, Reply, Request, Turn, WaitPriority,
};
use crate::decision::Reading;
use crate::policy::{Claim, PerTier, Policy};
use crate::simulator::scripts::Scripts;
use crate::testing::{leasing, limiter};
use fastrand::Rng;
use std::sync::Arc;

const SEEDS: u64 = 6;
const STEPS: u64 = 400;

/// Both must give the same replies to what `draw` makes. Returns those of checks, with their readings.
fn compare(lua: &Lua, limiter: &Arc<Limiter>, draw: impl Fn(&mut Rng) -> (Command, usize)) -> Vec<Reading> {
    let mut readings = Vec::new();
    for seed in 0..SEEDS {
        lua.clear();
        let (mut rng, mut model, mut now) = (Rng::with_seed(seed), Scripts::new(), Millis(EPOCH));
        for step in 1..=STEPS {
            let longest = if rng.u8(..100) == 0 { 2000 } else { 100 };
            now += Millis(rng.u64(..longest));
            let (command, times) = draw(&mut rng);
            let request = Request {
                client: b"unknown"[..].into(),
                process: rng.u64(1..=2 + seed % 3),
                hold: if command == Command::Release { step.saturating_sub(rng.u64(..8)) } else { step },
                parts: parts_of(&limiter.scope, Some(rng.u8(..2))),
                ..Request::new(0, limiter.clone(), 1, command)
            };
            let replies = [model.run(&request, times, now, now), lua.run(&request, times, now)];
            // Redis calls a hold lapsed only once a later check has dropped it.
            if request.command == Command::Release {
                continue;
            }
            let [in_model, in_lua] = replies.each_ref().map(|replies| {
                let see = |reading: &Reading, allowed| {
                    (figures(&request, reading, allowed), reading.has_shares, reading.places.clone())
                };
                replies
                    .iter()
                    .map(|reply| {
                        reply.map(|reading| {
                            see(reading, matches!(reply, Reply::Acquire { admitted: true, .. }))
                        })
                    })
                    .collect::<Vec<_>>()
            });
            assert_eq!(
                in_model,
                in_lua,
                "{}, seed {seed}, step {step}: {:?}",
                request.policy().label(),
                request.command
            );
            replies[1].iter().for_each(|reply| _ = reply.map(|reading| readings.push(reading.clone())));
        }
        // It panics for a key that would never expire.
        lua.expiries();
    }
    readings
}

#[test]
fn the_model_gives_turns_as_the_script_does() {
    let lua = Lua::start();
    for label in
        ["1s", "1s.sw", "1s.sl", "1s.tb", "concurrent", "1s+1s.tb@user+manual", "1s@user+2s.sl+concurrent"]
    {
        let mut policy = Policy::from_label(label).unwrap();
        policy
            .tiers
            .iter_mut()
            .filter(|tier| tier.is_concurrent())
            .for_each(|tier| tier.window = Millis(400));
        let has_cap = policy.tiers.iter().any(|tier| tier.is_concurrent());
        let draw = |rng: &mut Rng| {
            let cost = rng.choice([0, 1, 1, 1, 2, 2, 7, 21]).unwrap();
            let claim = |is_cap| if is_cap { Claim { cost: 1, max: 6 } } else { Claim { cost, max: 20 } };
            let claims: PerTier<_> = policy.tiers.iter().map(|tier| claim(tier.is_concurrent())).collect();
            let behind = claims.iter().map(|_| rng.u64(..6).saturating_sub(2)).collect();
            let priority =
                [WaitPriority::High, WaitPriority::Low].get(rng.usize(..12)).copied().unwrap_or_default();
            let turn = Turn { lasts: Millis(rng.u64(50..600)), stays: rng.u8(..5) > 0, priority, behind };
            match rng.u8(..40) {
                0..4 => {
                    let (tier, turns) = (rng.usize(..claims.len()), rng.u64(..12));
                    let in_next_window = policy.is_lone_fixed_window() && rng.bool();
                    (Command::Place(Box::new(Placing { claims, turn, tier, turns, in_next_window })), 1)
                }
                4..6 => (Command::Acquire(claims, OnRefusal::Nothing), 1),
                6 if policy.lockout.is_some() => (Command::Block { span: Millis(100), claims }, 1),
                7..18 if has_cap => (Command::Release, 1),
                _ => (
                    Command::Acquire(claims, OnRefusal::TakePlace(turn.into())),
                    if has_cap { 1 } else { rng.usize(1..4) },
                ),
            }
        };
        let readings = compare(&lua, &limiter(policy.clone(), OnStoreError::Local), draw);
        let kept = readings.iter().flat_map(|reading| reading.places()).filter(|place| place.is_kept);
        assert!(kept.count() > 5, "{label} hardly kept room for anyone");
    }
}

#[test]
fn the_model_sizes_and_marks_shares_as_the_script_does() {
    let lua = Lua::start();
    for label in ["2s", "1s+4s", "2s+lock300ms"] {
        let limiter = leasing(label);
        let draw = |rng: &mut Rng| {
            let claims = |cost| {
                limiter.scope.policy.tiers.iter().map(|tier| Claim { cost, max: tier.window.0 / 4 }).collect()
            };
            match rng.u8(..10) {
                0 => (Command::Share { claims: claims(1), units: rng.u64(1..80), held: rng.u64(..40) }, 1),
                1 => (Command::Peek(claims(rng.u64(..200))), 1),
                _ => (Command::Acquire(claims(rng.u64(..20)), OnRefusal::Lock), rng.usize(1..3)),
            }
        };
        let readings = compare(&lua, &limiter, draw);
        assert!(
            readings.iter().filter(|reading| reading.has_shares).count() > 10,
            "{label} hardly met a share"
        );
    }
}

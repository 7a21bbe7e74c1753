//! Invariant 15: with `overshoot`, a client gets at most that many checks more in a window for each process.
//!
//! An estimate never refuses, and one process alone is exact. `onStoreError` is `"deny"`, so an outage admits nobody.

use super::callers::Caller;
use super::process::Answer;
use super::world::World;
use crate::algorithm::Algorithm;
use crate::clock::{Micros, Millis};
use crate::command::{Command, Limiter, OnStoreError};
use crate::decision::Source;
use crate::policy::Policy;
use crate::testing::limiter;
use std::collections::BTreeMap;
use std::sync::Arc;

const OVERSHOOT: u16 = 3;
const MAX: u64 = 40;
/// The clients below this are each served by one process.
const ALONE: usize = 4;
const SHARED: usize = 3;

fn callers() -> Vec<Caller> {
    let labels = ["300d", "300d.sw", "300d.sl", "300d.tb", "200d.tb+300d@user", "2s", "2s.sl", "2s.tb"];
    let caller = |label| {
        let exact = Arc::into_inner(limiter(Policy::from_label(label).unwrap(), OnStoreError::Deny)).unwrap();
        Caller::new(&Arc::new(Limiter { overshoot: OVERSHOOT, ..exact }), 0, &[MAX]).by(0)
    };
    labels.map(caller).into()
}

/// With `is_crowded`, there are more keys than the table of estimates holds in a test.
fn run_for(world: &mut World, callers: &[Caller], span: Micros, (with_faults, is_crowded): (bool, bool)) {
    let end = world.now + span;
    while world.now < end {
        let process = world.rng.usize(..world.processes.len());
        if world.now >= world.processes[process].stalled_until {
            let mut caller = world.rng.choice(callers).unwrap().on(process);
            let client = match world.rng.u8(..8) {
                0 | 1 => process,
                2 | 3 if is_crowded => world.rng.usize(100..400),
                _ => ALONE + world.rng.usize(..SHARED),
            };
            caller.client = client.to_string().into();
            for _ in 0..world.rng.choice([1, 1, 2, 9]).unwrap() {
                match world.rng.u8(..20) {
                    0 => world.wait(&caller, 1, Micros::ZERO),
                    n => world.consume(&caller, if n < 4 { 3 } else { 1 }),
                };
            }
        }
        let pause = Micros(world.rng.u64(..6000));
        world.run_for(pause);
        if with_faults && world.rng.u8(..100) == 0 {
            world.draw_fault(false);
        }
    }
}

/// The fewest checks among these admissions that must be left out for the rest to cost no more than `budget`.
fn checks_over(admissions: &[(Millis, u64)], budget: u64) -> usize {
    let mut costs: Vec<_> = admissions.iter().map(|(_, cost)| *cost).collect();
    costs.sort();
    (1..=costs.len()).filter(|&count| costs[..count].iter().sum::<u64>() > budget).count()
}

fn judge(world: &mut World, is_sound: bool) -> usize {
    let mut by_key: BTreeMap<_, (Caller, Vec<(Millis, u64)>)> = BTreeMap::new();
    let mut estimates = 0;
    for (record, caller) in world.oracle.records.iter().zip(&world.callers) {
        let Some(Answer { yes, source, given_at, .. }) = record.answer else { continue };
        let Command::Acquire(claims, _) = &record.request.command else { continue };
        assert!(yes || source != Some(Source::Estimate), "invariant 15: an estimate has refused");
        estimates += usize::from(source == Some(Source::Estimate));
        let admissions = &mut by_key.entry(record.request.id).or_insert((caller.clone(), Vec::new())).1;
        admissions.extend(yes.then_some((given_at.millis() + world.oracle.skew, claims[0].cost)));
    }
    for (caller, mut admissions) in by_key.into_values() {
        let (tier, client) = (&caller.limiter.scope.policy.tiers[0], caller.client.parse::<usize>().unwrap());
        let processes = if client < ALONE { usize::from(!is_sound) } else { world.processes.len() };
        let (allowed, label) = (processes * usize::from(OVERSHOOT), caller.limiter.scope.policy.label());
        admissions.sort();
        if tier.window > Millis(2000) {
            let over = checks_over(&admissions, MAX);
            assert!(over <= allowed, "invariant 15: client {client} of {label} got {over} checks too many");
            let (spent, ample) = (
                admissions.iter().map(|(_, cost)| cost).sum::<u64>(),
                Caller { max: [9000; 2][..].into(), ..caller.clone() },
            );
            let stored = 9000 - world.stored_remaining(&ample)[0];
            assert!(
                !is_sound || stored == spent,
                "invariant 12: {label} counts {stored} for client {client}, who had {spent}"
            );
        } else if is_sound {
            // An exact admission is answered some time after Redis counted it.
            let span = tier.window - (world.distance * 2 + Micros(10_000)).millis();
            for (place, &(first, _)) in admissions.iter().enumerate() {
                let (from, budget) = match tier.algorithm {
                    Algorithm::FixedWindow => (first - first % tier.window.0 + (tier.window - span), MAX),
                    Algorithm::TokenBucket => (first, 2 * MAX),
                    _ => (first, MAX),
                };
                let inside = admissions[place..].iter().filter(|(at, _)| (from..from + span).contains(at));
                let over = checks_over(&inside.copied().collect::<Vec<_>>(), budget);
                assert!(
                    over <= allowed,
                    "invariant 15: client {client} of {label} got {over} checks too many from {from:?}"
                );
            }
        }
    }
    estimates
}

#[test]
fn overshoot_stays_within_its_bound() {
    let setting = |name: &str| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let first = setting("SIM_SEED").unwrap_or(0);
    for seed in first..first + setting("SIM_SEEDS").unwrap_or(30) {
        let (mut world, callers) = (World::drawn(seed), callers());
        let (with_faults, is_crowded) = (seed % 4 > 0, seed % 7 < 3);
        world.oracle.is_witness = true;
        run_for(&mut world, &callers, Micros(7_000_000), (with_faults, is_crowded));
        let until_recovered = world.heal() - world.now;
        run_for(&mut world, &callers, until_recovered, (false, is_crowded));
        world.finish();
        let is_sound = !with_faults && world.outages == 0;
        assert!(judge(&mut world, is_sound) > 0, "no check was estimated");
    }
}

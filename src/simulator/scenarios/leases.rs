//! Leases under loads that are set up by hand.

use crate::clock::{Micros, Millis};
use crate::command::{Command, Limiter, Locking, OnStoreError};
use crate::decision::Source;
use crate::policy::{Claim, PerTier, Policy};
use crate::simulator::callers::Caller;
use crate::simulator::world::World;
use crate::store::redis::settings::Topology;
use crate::testing::{leasing, limiter};
use std::sync::Arc;

const SECOND: Micros = Micros(1_000_000);

fn world(processes: usize) -> World {
    let mut world = World::new(0, Topology::Single, processes, Micros(1000), Millis(250));
    world.oracle.skew = Millis(77_777);
    world.run_for(SECOND / 100);
    world
}

fn claims(max: u64) -> PerTier<Claim> {
    [Claim { cost: 1, max }][..].into()
}

/// Each of `processes` checks one key 5,000 times a second. It returns how many were admitted, and how many by a lease.
fn load(world: &mut World, processes: &[(usize, &Arc<Limiter>)], max: u64, span: Micros) -> (u64, u64) {
    let end = world.now + span;
    while world.now < end {
        processes.iter().for_each(|(process, limiter)| {
            _ = world.consume(&Caller::new(limiter, "key", &[max]).on(*process), 1)
        });
        world.run_for(Micros(200));
    }
    world.run_for(SECOND / 100);
    let admitted: Vec<_> = world
        .processes
        .iter_mut()
        .flat_map(|process| process.answers.drain(..))
        .filter(|answer| answer.yes)
        .collect();
    (
        admitted.len() as u64,
        admitted.iter().filter(|answer| answer.source == Some(Source::Lease)).count() as u64,
    )
}

fn counted(world: &mut World, process: usize, limiter: &Arc<Limiter>, max: u64) -> u64 {
    world.ask(&Caller::new(limiter, "key", &[max]).on(process), Command::Peek(claims(max)));
    world.run_for(SECOND / 100);
    max - world.processes[process].answers.pop().unwrap().tiers[0].remaining
}

#[test]
fn a_busy_key_makes_few_calls_and_what_is_unused_goes_back_within_a_second() {
    let (mut world, leased) = (world(1), leasing("1d"));
    let (admitted, by_lease) = load(&mut world, &[(0, &leased)], 1 << 40, SECOND * 3);
    assert!(by_lease * 100 > admitted * 99 && world.oracle.shares.calls < 30, "{by_lease} of {admitted}");
    assert!(counted(&mut world, 0, &leased, 1 << 40) > admitted);
    world.run_for(SECOND - SECOND / 25);
    assert_eq!(counted(&mut world, 0, &leased, 1 << 40), admitted);
    world.finish();
}

#[test]
fn a_rare_key_and_a_small_budget_take_the_ordinary_path() {
    let (mut world, leased) = (world(1), leasing("1d"));
    for _ in 0..50 {
        world.consume(&Caller::new(&leased, "rare", &[1 << 40]), 1);
        world.run_for(SECOND / 5);
    }
    assert_eq!((load(&mut world, &[(0, &leased)], 30, SECOND), world.oracle.shares.calls), ((80, 0), 0));
}

#[test]
fn leased_and_unleased_processes_use_up_one_budget_and_no_more() {
    for max in [100, 5000, 30_000] {
        let (mut world, leased) = (world(4), leasing("1d"));
        let plain = limiter(Policy::from_label("1d").unwrap(), OnStoreError::Deny);
        let (admitted, _) =
            load(&mut world, &[(0, &leased), (1, &leased), (2, &leased), (3, &plain)], max, SECOND * 2);
        assert!(admitted <= max && admitted * 100 >= max * 99, "{admitted} of {max}");
    }
}

#[test]
fn a_process_that_dies_loses_half_a_second_of_its_rate_or_an_eighth_of_what_was_left() {
    for (max, most_lost) in [(1 << 40, 2600), (12_000, 12_000 / 8)] {
        let (mut world, leased) = (world(2), leasing("1d"));
        let (admitted, _) = load(&mut world, &[(0, &leased)], max, SECOND);
        world.kill(0);
        world.run_for(SECOND * 2);
        let lost = counted(&mut world, 1, &leased, max) - admitted;
        assert!((1..=most_lost).contains(&lost), "{lost} of {max}");
    }
}

#[test]
fn a_stalled_process_uses_no_share_past_its_window() {
    let (mut world, leased) = (world(1), leasing("400ms"));
    for span in (50..900).step_by(70) {
        assert!(load(&mut world, &[(0, &leased)], 100_000, SECOND / 3).1 > 0);
        world.stall(0, Millis(span).micros());
        world.run_for(Millis(span).micros());
    }
}

#[test]
fn a_block_or_a_reset_elsewhere_is_seen_within_a_second() {
    let (mut world, leased) = (world(2), leasing("1d+manual"));
    load(&mut world, &[(0, &leased)], 1 << 40, SECOND);
    world.ask(
        &Caller::new(&leased, "key", &[1 << 40]).on(1),
        Command::Block { span: Millis(60_000), claims: claims(1 << 40) },
    );
    load(&mut world, &[(0, &leased)], 1 << 40, SECOND);
    assert_eq!(load(&mut world, &[(0, &leased)], 1 << 40, SECOND), (0, 0));
    world.ask(&Caller::new(&leased, "key", &[1 << 40]).on(1), Command::Reset(None));
    load(&mut world, &[(0, &leased)], 1 << 40, SECOND);
    assert_eq!(load(&mut world, &[(0, &leased)], 1 << 40, SECOND).0, 5000);
}

#[test]
fn a_lock_that_was_put_off_does_not_count_a_share_that_was_taken_meanwhile() {
    let (mut world, caller) = (world(1), Caller::new(&leasing("1d+lock1m"), "key", &[1000]));
    let provisional = Caller { locking: Locking::Provisional, ..caller.clone() };
    let (open, refunded) = (world.consume(&provisional, 1), world.consume(&caller, 100));
    world.run_for(SECOND / 100);
    let refused = world.consume(&provisional, 987);
    world.run_for(SECOND / 100);
    assert!(!world.answer(refused).yes);
    world.settle(&world.answer(refunded), 0);
    // These leave exactly 987, and take a share of it.
    for _ in 0..12 {
        world.consume(&caller, 1);
        world.run_for(SECOND / 100);
    }
    assert!(world.stored_remaining(&caller)[0] < 987);
    world.confirm(open, false);
    world.run_for(SECOND / 100);
    let next = world.consume(&caller, 1);
    world.run_for(SECOND / 100);
    assert!(world.answer(next).yes);
}

#[test]
fn leasing_goes_on_when_a_window_turns_and_after_one_expensive_check() {
    let (mut world, leased) = (world(1), leasing("200ms"));
    for _ in 0..10 {
        world.consume(&Caller::new(&leased, "key", &[1 << 40]), 1 << 36);
    }
    load(&mut world, &[(0, &leased)], 1 << 40, SECOND);
    let (admitted, by_lease) = load(&mut world, &[(0, &leased)], 1 << 40, SECOND * 2);
    assert!(by_lease * 100 > admitted * 97, "{by_lease} of {admitted}");
}

#[test]
fn every_one_of_many_keys_that_are_equally_busy_gets_a_lease() {
    // Among this many, dozens of pairs are counted in one place.
    const KEYS: usize = 2000;
    let (mut world, leased) = (world(1), leasing("1d"));
    for _ in 0..60 {
        world.processes[0].answers.clear();
        for key in 0..KEYS {
            world.consume(&Caller::new(&leased, key, &[1 << 40]), 1);
            world.run_for(Micros(10));
        }
    }
    let by_lease = world.processes[0].answers.iter().filter(|answer| answer.source == Some(Source::Lease));
    assert_eq!(by_lease.count(), KEYS);
}

#[test]
fn steady_keys_share_the_calls_that_renew_their_shares() {
    let (mut world, leased) = (world(1), leasing("1d"));
    let mut calls_after = |span: Micros| {
        let end = world.now + span;
        while world.now < end {
            // The lower a key's number, the busier it is.
            let key = world.rng.u32(..40).min(world.rng.u32(..50));
            world.consume(&Caller::new(&leased, key, &[1 << 40]), 1);
            world.run_for(Micros(50));
        }
        world.processes[0].io.borrow().dispatcher.traffic().batch_size.count
    };
    let (before, after) = (calls_after(SECOND), calls_after(SECOND * 2));
    // Each by itself, the 40 keys would make over 300.
    assert!(after - before <= 50, "{} calls", after - before);
}

/// The processes take turns to check one key, `count` times in all. It returns how many were refused.
fn spread(world: &mut World, limiter: &Arc<Limiter>, max: u64, count: usize, gap: Micros) -> usize {
    for n in 0..count {
        world.consume(&Caller::new(limiter, "key", &[max]).on(n % world.processes.len()), 1);
        world.run_for(gap);
    }
    world.run_for(SECOND / 100);
    world
        .processes
        .iter_mut()
        .flat_map(|process| process.answers.drain(..))
        .filter(|answer| !answer.yes)
        .count()
}

#[test]
fn sixteen_processes_admit_a_burst_that_is_well_within_the_budget() {
    for label in ["1h", "1h+lock10m"] {
        let mut world = world(16);
        assert_eq!(spread(&mut world, &leasing(label), 1000, 600, Micros(500)), 0, "{label}");
        world.finish();
    }
}

#[test]
fn sixteen_processes_refuse_almost_none_of_a_steady_rate_under_the_limit() {
    let refused = spread(&mut world(16), &leasing("1s"), 200, 3200, SECOND / 160);
    assert!(refused * 200 < 3200, "{refused} of 3200");
}

#[test]
fn a_first_share_is_an_eighth_of_what_is_left_at_most() {
    for left in [20, 60] {
        let (mut world, leased) = (world(1), leasing("1d"));
        let plain = limiter(Policy::from_label("1d").unwrap(), OnStoreError::Deny);
        world.consume(&Caller::new(&plain, "key", &[1000]), 1000 - left - 10);
        assert_eq!(spread(&mut world, &leased, 1000, 10, SECOND / 200), 0);
        let share = counted(&mut world, 0, &leased, 1000) - (1000 - left);
        assert!(share <= left.div_ceil(8), "{share} of {left}");
    }
}

#[test]
fn a_large_cost_is_not_refused_for_its_own_process_s_share() {
    let (mut world, leased) = (world(1), leasing("1d"));
    assert_eq!(spread(&mut world, &leased, 1000, 20, SECOND / 200), 0);
    assert!(counted(&mut world, 0, &leased, 1000) > 25, "it holds a share");
    world.consume(&Caller::new(&leased, "key", &[1000]), 975);
    world.finish();
    assert!(world.processes[0].answers.pop().unwrap().yes);
}

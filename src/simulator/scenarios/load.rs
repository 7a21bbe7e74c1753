//! Loads and delays that are set up by hand.

use super::{joined, limiter_of, ms};
use crate::clock::{Micros, Millis};
use crate::command::{Command, Limiter};
use crate::decision::Source;
use crate::simulator::callers::Caller;
use crate::simulator::servers::Condition;
use crate::simulator::world::World;
use crate::store::redis::settings::Topology;
use std::sync::Arc;

fn check(world: &mut World, limiter: &Arc<Limiter>, client: impl ToString, cost: u64) -> usize {
    world.consume(&Caller::new(limiter, client, &[10_000]), cost)
}

fn source(world: &World, ticket: usize) -> Source {
    world.answer(ticket).source.unwrap()
}

/// How many checks Redis decided, how many were refused as overload, and how many of those were charged.
fn tally(world: &mut World) -> (usize, usize, usize) {
    world.finish();
    let of = |wanted| {
        (0..world.callers.len()).filter(|&ticket| source(world, ticket) == wanted).collect::<Vec<_>>()
    };
    assert_eq!((of(Source::Outage).len(), world.outages), (0, 0));
    let charged_in_vain =
        of(Source::Overload).into_iter().filter_map(|ticket| world.oracle.was_admitted(ticket));
    (of(Source::Store).len(), of(Source::Overload).len(), charged_in_vain.count())
}

#[test]
fn expensive_checks_get_no_other_client_refused() {
    // At 2,000 a second, these checks are several times the work that Redis can do.
    for every in [ms(10), Micros(500)] {
        let mut world = joined(Topology::Single, ms(30), 250);
        let (log, plain, mut others) = (limiter_of("100ms.sl"), limiter_of("1m"), Vec::new());
        for n in 0..1000 {
            check(&mut world, &log, "expensive", 8500 + n % 1000);
            others.push(check(&mut world, &plain, n, 1));
            world.run_for(every);
        }
        tally(&mut world);
        assert!(
            others
                .iter()
                .all(|&ticket| source(&world, ticket) == Source::Store && world.took(ticket) < ms(80))
        );
    }
}

#[test]
fn a_distant_redis_decides_20_000_checks_a_second() {
    let (mut world, bucket) = (joined(Topology::Single, ms(150), 250), limiter_of("1m.tb"));
    for n in 0..40_000 {
        check(&mut world, &bucket, n % 1000, 1);
        if n % 20 == 0 {
            world.run_for(ms(1));
        }
    }
    assert_eq!(tally(&mut world), (40_000, 0, 0));
}

#[test]
fn of_a_burst_only_what_cannot_be_answered_in_time_is_refused() {
    // Redis needs 2 µs or 20 µs for each, so that it could answer all of them in time, or 12,500. So slow a one
    // makes round trips long, and the time that is kept to spare costs some of those.
    for (nanos_per_weight, decided) in [(1000, 30_000..=30_000), (10_000, 6250..=12_500)] {
        let (mut world, bucket) = (joined(Topology::Single, Micros(100), 250), limiter_of("1m.tb"));
        world.nanos_per_weight = nanos_per_weight;
        (0..30_000).for_each(|n| _ = check(&mut world, &bucket, n, 1));
        let (stored, _, charged_in_vain) = tally(&mut world);
        assert!(
            decided.contains(&stored) && charged_in_vain == 0,
            "{stored} decided, {charged_in_vain} charged in vain"
        );
    }
}

#[test]
fn a_lasting_overload_keeps_redis_busy_and_charges_nothing_that_it_refuses() {
    for distance in [Micros(100), ms(30), ms(100)] {
        let (mut world, bucket) = (joined(Topology::Single, distance, 250), limiter_of("1m.tb"));
        // It answers 125 a millisecond, and is asked for 200.
        world.nanos_per_weight = 4000;
        for millisecond in 0..1000 {
            (0..200).for_each(|n| _ = check(&mut world, &bucket, millisecond * 200 + n, 1));
            world.run_for(ms(1));
        }
        let (stored, refused, charged_in_vain) = tally(&mut world);
        assert!(
            stored > 80_000 && refused > 0 && charged_in_vain == 0,
            "{distance:?}: {stored}, {refused}, {charged_in_vain}"
        );
    }
}

#[test]
fn a_second_check_does_not_wait_for_a_distant_reply() {
    for gap in [Micros(100), ms(18)] {
        let (mut world, plain) = (joined(Topology::Single, ms(30), 250), limiter_of("1m"));
        check(&mut world, &plain, "a", 1);
        world.run_for(gap);
        let second = check(&mut world, &plain, "b", 1);
        world.finish();
        assert!(world.took(second) < Micros(30_200));
    }
}

#[test]
fn scripts_are_loaded_again_even_if_no_check_has_time_for_a_second_trip() {
    let (mut world, plain) = (joined(Topology::Single, ms(150), 250), limiter_of("1d"));
    world.servers.each[0].has_script = false;
    let sources = [(); 3].map(|_| {
        let ticket = check(&mut world, &plain, "a", 1);
        world.run_for(ms(250));
        source(&world, ticket)
    });
    assert_eq!(sources, [Source::Outage, Source::Store, Source::Store]);
    assert_eq!(world.processes[0].late_reports, 1);
}

#[test]
fn a_reply_that_sends_a_check_back_measures_the_distance_too() {
    let (mut world, plain) = (joined(Topology::Single, ms(30), 250), limiter_of("1d"));
    world.servers.each[0].delay = ms(200);
    check(&mut world, &plain, "a", 1);
    world.run_for(ms(250));
    (world.servers.each[0].has_script, world.servers.each[0].delay) = (false, Micros::ZERO);
    check(&mut world, &plain, "a", 1);
    assert_eq!(tally(&mut world), (2, 0, 0));
}

#[test]
fn a_check_that_is_sent_back_too_late_fails_alone() {
    let (mut world, plain) = (joined(Topology::Single, Micros(100), 1000), limiter_of("1d"));
    (world.servers.each[0].has_script, world.servers.each[0].delay) = (false, ms(750));
    let late = check(&mut world, &plain, "a", 1);
    world.run_for(ms(1000));
    let next = check(&mut world, &plain, "a", 1);
    world.finish();
    assert_eq!(
        (source(&world, late), source(&world, next), world.outages),
        (Source::Outage, Source::Store, 0)
    );
}

#[test]
fn a_redis_that_is_slow_but_within_the_timeout_is_no_outage() {
    let (mut world, plain) = (joined(Topology::Single, Micros(100), 1000), limiter_of("1d"));
    world.servers.each[0].delay = ms(950);
    for _ in 0..200 {
        check(&mut world, &plain, "a", 1);
        world.run_for(ms(15));
    }
    assert_eq!(tally(&mut world), (200, 0, 0));
}

#[test]
fn a_redis_that_slowly_gets_too_slow_is_reported() {
    let (mut world, plain) = (joined(Topology::Single, Micros(100), 250), limiter_of("1d"));
    for n in 0..400 {
        world.servers.each[0].delay = ms(n);
        check(&mut world, &plain, n, 1);
        world.run_for(ms(10));
    }
    assert_eq!(world.outages, 1);
}

#[test]
fn a_check_on_a_slot_that_stays_half_moved_is_answered_in_time() {
    let (mut world, locking) = (joined(Topology::Cluster, ms(10), 250), limiter_of("1m+lock1m"));
    world.servers.ranges.iter_mut().for_each(|range| range.1 = Some(3));
    for n in 0..20 {
        let ticket = check(&mut world, &locking, n, 1);
        world.run_for(ms(250 + n));
        assert_eq!((source(&world, ticket), world.outages), (Source::Outage, 0));
    }
}

#[test]
fn a_stall_of_any_length_near_a_deadline_is_no_outage_and_stops_nothing() {
    for span in 1..80 {
        let (mut world, plain) = (joined(Topology::Single, Micros(100), 250), limiter_of("1d"));
        world.servers.each[0].delay = ms(228);
        check(&mut world, &plain, "a", 1);
        world.run_for(ms(220));
        world.servers.each[0].delay = Micros::ZERO;
        world.stall(0, ms(span));
        world.run_for(ms(100));
        check(&mut world, &plain, "a", 1);
        assert_eq!(tally(&mut world), (2, 0, 0), "a stall of {span} ms");
    }
}

#[test]
fn a_failover_while_idle_is_found_before_the_next_check_is_sent() {
    for distance in [Micros(100), ms(30), ms(75)] {
        let (mut world, plain) = (joined(Topology::Sentinel("main".into()), distance, 250), limiter_of("1d"));
        world.servers.ranges[0].0 = 1;
        world.run_for(ms(3000));
        check(&mut world, &plain, "a", 1);
        assert_eq!(tally(&mut world), (1, 0, 0), "{distance:?} away");
    }
}

#[test]
fn a_frozen_primary_that_is_replaced_is_one_outage() {
    for failover_after in (300..1200).step_by(50) {
        let (mut world, plain) =
            (joined(Topology::Sentinel("main".into()), Micros(100), 250), limiter_of("1d"));
        world.servers.each[0].condition = Condition::BlackHole;
        check(&mut world, &plain, "a", 1);
        world.run_for(ms(failover_after));
        world.servers.ranges[0].0 = 1;
        world.finish();
        assert_eq!(world.outages, 1, "after {failover_after} ms");
    }
}

#[test]
fn a_new_primary_is_not_blamed_for_the_time_that_a_check_waited_for_the_old_one() {
    for fault_after in (0..1500).step_by(20) {
        let (mut world, plain) = (joined(Topology::Sentinel("main".into()), ms(60), 250), limiter_of("1d"));
        for at in (0..2500).step_by(10) {
            if at == fault_after {
                (world.servers.each[0].condition, world.servers.ranges[0].0) = (Condition::BlackHole, 1);
                world.cut(0, false);
            }
            // A pause lets the connection close with nothing in flight.
            if !(fault_after - 100..fault_after + 40).contains(&at) {
                check(&mut world, &plain, "a", 1);
            }
            world.run_for(ms(10));
        }
        world.finish();
        assert!(world.outages <= 1, "after {fault_after} ms");
    }
}

#[test]
fn a_first_check_is_counted_or_an_outage_is_reported_at_any_distance() {
    for topology in [Topology::Single, Topology::Cluster, Topology::Sentinel("main".into())] {
        for distance in (10..240).step_by(10) {
            let mut world = World::new(0, topology.clone(), 1, ms(distance), Millis(250));
            let first = check(&mut world, &limiter_of("1d"), "a", 1);
            world.run_for(ms(250));
            let is_told = source(&world, first) == Source::Store || world.outages > 0;
            assert!(is_told, "{topology:?}, {distance} ms away");
        }
    }
}

#[test]
fn lateness_is_reported_again_after_a_minute() {
    let (mut world, locking) = (joined(Topology::Cluster, ms(10), 250), limiter_of("1m+lock1m"));
    world.servers.ranges.iter_mut().for_each(|range| range.1 = Some(3));
    for n in 0..70 {
        check(&mut world, &locking, n, 1);
        world.run_for(ms(1000));
    }
    assert_eq!((world.processes[0].late_reports, world.outages), (2, 0));
}

#[test]
fn a_block_a_settlement_and_a_release_reach_redis_behind_a_flood_of_checks() {
    let mut world = joined(Topology::Single, ms(350), 500);
    let caller = Caller::new(&limiter_of("1d+concurrent+manual"), "key", &[100_000, 1]);
    let first = world.consume(&caller, 1);
    world.run_for(ms(1000));
    let admission = world.answer(first);
    let other = Caller { client: "other".into(), ..caller.clone() };
    let flood: Vec<_> = (0..8000).map(|_| world.consume(&other, 200_000)).collect();
    let block = world.ask(&caller, Command::Block { span: Millis(60_000), claims: caller.claims(1) });
    let changes = [block, world.settle(&admission, 500), world.release(&admission)];
    world.finish();
    assert!(flood.iter().any(|&ticket| source(&world, ticket) == Source::Overload));
    assert_eq!(changes.map(|ticket| world.answer(ticket).yes), [true; 3]);
}

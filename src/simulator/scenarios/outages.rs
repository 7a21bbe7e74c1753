//! What a process decides by itself, set up by hand.

use super::{joined, limiter_of, ms};
use crate::clock::{Micros, Millis};
use crate::command::{Command, Locking, OnStoreError};
use crate::decision::Source;
use crate::policy::Policy;
use crate::simulator::callers::Caller;
use crate::simulator::servers::Condition;
use crate::simulator::world::World;
use crate::store::redis::settings::Topology;
use crate::testing::limiter;

fn world() -> World {
    joined(Topology::Single, ms(1), 250)
}

fn stop_redis(world: &mut World) {
    world.servers.each[0].condition = Condition::Stopped;
    world.cut(0, false);
}

/// Whether the check is admitted, and who decides.
fn decide(world: &mut World, caller: &Caller, cost: u64) -> (bool, Source) {
    let ticket = world.consume(caller, cost);
    world.run_for(ms(250));
    (world.answer(ticket).yes, world.answer(ticket).source.unwrap())
}

#[test]
fn a_user_stays_refused_through_an_outage_after_another_was_admitted() {
    let (mut world, log) = (world(), Caller::new(&limiter_of("1m.sl@user"), "key", &[1]));
    assert_eq!([0, 0, 1].map(|user| decide(&mut world, &log.by(user), 1).0), [true, false, true]);
    world.run_for(ms(2000));
    stop_redis(&mut world);
    assert_eq!(decide(&mut world, &log.by(0), 1), (false, Source::Cache));
}

#[test]
fn a_cost_stays_refused_through_an_outage_after_a_smaller_one_was_admitted() {
    let (mut world, plain) = (world(), Caller::new(&limiter_of("1d"), "key", &[10]));
    assert_eq!([8, 3, 1].map(|cost| decide(&mut world, &plain, cost).0), [true, false, true]);
    world.run_for(ms(2000));
    stop_redis(&mut world);
    assert_eq!(decide(&mut world, &plain, 3), (false, Source::Cache));
}

#[test]
fn a_log_s_refusal_ends_on_time_in_an_outage() {
    let (mut world, log) = (world(), Caller::new(&limiter_of("10s.sl"), "key", &[2]));
    decide(&mut world, &log, 1);
    world.run_for(ms(7000));
    assert_eq!([1, 1].map(|cost| decide(&mut world, &log, cost).0), [true, false]);
    stop_redis(&mut world);
    assert_eq!(decide(&mut world, &log, 1), (false, Source::Cache));
    world.run_for(ms(2100));
    assert_eq!(decide(&mut world, &log, 1), (true, Source::Outage));
}

#[test]
fn a_part_s_refusal_is_not_carried_into_the_next_window() {
    let (mut world, plain) = (world(), Caller::new(&limiter_of("1s+1s@user"), "key", &[10, 1]));
    assert_eq!([0, 1].map(|user| decide(&mut world, &plain.by(user), 1).0), [true, true]);
    // This reply is slow, so it tells of a time that is long past.
    world.servers.each[0].delay = ms(200);
    assert!(!decide(&mut world, &plain.by(0), 1).0);
    world.servers.each[0].delay = Micros::ZERO;
    assert!(!decide(&mut world, &plain.by(1), 1).0);
    assert_eq!(decide(&mut world, &plain.by(0), 1), (true, Source::Store));
}

#[test]
fn a_slot_is_free_here_at_once_while_its_release_waits_for_a_renewal() {
    let (mut world, cap) = (world(), Caller::new(&limiter_of("concurrent"), "key", &[1]));
    let first = world.consume(&cap, 1);
    world.run_for(ms(9990));
    world.servers.each[0].condition = Condition::BlackHole;
    // It fails just before the renewal that follows it.
    let second = world.consume(&cap, 1);
    world.run_for(ms(100));
    world.release(&world.answer(first));
    world.run_for(ms(200));
    assert_eq!((world.answer(second).yes, world.answer(second).source), (true, Some(Source::Outage)));
}

#[test]
fn a_waiter_who_fits_stays_behind_a_known_refusal_and_does_not_spin() {
    let allowing = limiter(Policy::from_label("5s.sl").unwrap(), OnStoreError::Allow);
    let (mut world, log) = (world(), Caller::new(&allowing, "key", &[8]));
    assert_eq!([6, 3].map(|cost| decide(&mut world, &log, cost).0), [true, false]);
    stop_redis(&mut world);
    world.run_for(ms(1000));
    decide(&mut world, &log, 0);
    let [large, small] = [3, 1].map(|cost| world.wait(&log, cost, Micros::MAX));
    world.run_for(ms(5000));
    assert!(world.answer(large).yes && world.answer(small).yes);
    assert!(world.answer(large).given_at <= world.answer(small).given_at && world.took(large) > ms(3000));
}

#[test]
fn blocks_that_fail_do_not_lengthen_a_longer_lock() {
    let (mut world, login) = (world(), Caller::new(&limiter_of("1s+lock1m"), "key", &[1]));
    let block = |span| Command::Block { span, claims: login.claims(1) };
    world.ask(&login, block(Millis(60_000)));
    world.run_for(ms(100));
    stop_redis(&mut world);
    for _ in 0..100 {
        world.ask(&login, block(Millis(1)));
        world.run_for(Micros(10_900));
    }
    let check = world.consume(&login, 1);
    world.run_for(ms(250));
    let left = 60_000 - 100 - 1090;
    assert!((left..=left + 2).contains(&world.answer(check).wait().0), "{:?}", world.answer(check));
}

#[test]
fn a_check_that_only_starts_a_lock_is_not_counted_here_though_a_reset_follows_it() {
    let (mut world, login) = (world(), Caller::new(&limiter_of("1d+lock1m"), "key", &[2]));
    let counting = Caller { locking: Locking::Provisional, ..login.clone() };
    let first = world.consume(&counting, 2);
    world.run_for(ms(100));
    assert!(!decide(&mut world, &counting, 1).0);
    world.servers.each[0].condition = Condition::BlackHole;
    // This sends the check for the lock that was put off.
    world.confirm(first, false);
    let next = world.consume(&login, 2);
    world.ask(&login, Command::Reset(None));
    world.run_for(ms(300));
    assert_eq!((world.answer(next).yes, world.answer(next).source), (true, Some(Source::Outage)));
}

#[test]
fn a_refund_of_what_allow_admitted_frees_nothing_that_local_has_counted() {
    let (mut world, local) = (world(), Caller::new(&limiter_of("1d"), "key", &[2]));
    let allow = Caller::new(&limiter(Policy::from_label("1d").unwrap(), OnStoreError::Allow), "key", &[2]);
    stop_redis(&mut world);
    assert_eq!(decide(&mut world, &local, 2), (true, Source::Outage));
    let uncounted = world.consume(&allow, 1);
    world.run_for(ms(250));
    world.settle(&world.answer(uncounted), 0);
    assert_eq!(decide(&mut world, &local, 1), (false, Source::Outage));
}

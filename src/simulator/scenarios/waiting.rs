//! Waiters and holds in one process, set up by hand.

use super::{joined, limiter_of, ms};
use crate::clock::Micros;
use crate::command::{Command, Locking};
use crate::decision::Source;
use crate::decision::{Cause, NEVER};
use crate::simulator::callers::Caller;
use crate::simulator::servers::Condition;
use crate::simulator::world::World;
use crate::store::redis::settings::Topology;

fn away(distance: Micros) -> World {
    joined(Topology::Single, distance, 250)
}

fn caller(label: &str, max: &[u64]) -> Caller {
    Caller::new(&limiter_of(label), "key", max)
}

fn admitted(world: &World, tickets: &[usize]) -> usize {
    tickets
        .iter()
        .filter(|&&ticket| world.oracle.commands[ticket].answer.as_ref().is_some_and(|answer| answer.yes))
        .count()
}

#[test]
fn a_waiter_who_leaves_a_round_trip_early_is_judged_by_redis_and_admitted() {
    let (mut world, log) = (away(ms(30)), caller("500ms.sl", &[1]));
    let (first, second) = (world.wait(&log, 1, Micros::MAX), world.wait(&log, 1, Micros::MAX));
    world.finish();
    let answer = world.answer(second);
    assert_eq!((answer.yes, answer.source), (true, Some(Source::Store)));
    assert!(answer.given_at - world.answer(first).given_at < ms(505));
}

#[test]
fn new_users_with_room_wait_for_one_round_trip() {
    let (mut world, cap) = (away(ms(5)), caller("concurrent@user", &[1]));
    for user in 0..600 {
        let ticket = world.wait(&cap.by(user), 1, ms(1000));
        world.run_for(Micros(3333));
        assert!(user < 2 || world.answer(ticket - 2).yes, "user {user}");
    }
}

#[test]
fn thousands_of_waits_with_room_for_all_are_as_quick_as_checks() {
    let slowest = [false, true].map(|waits| {
        let (mut world, plain) = (away(ms(30)), caller("1d", &[5000]));
        let ask = |_| if waits { world.wait(&plain, 1, ms(100)) } else { world.consume(&plain, 1) };
        let tickets: Vec<_> = (0..5000).map(ask).collect();
        world.finish();
        assert_eq!(admitted(&world, &tickets), 5000);
        tickets.iter().map(|&ticket| world.took(ticket)).max().unwrap()
    });
    assert!(slowest[1] <= slowest[0] + ms(10), "{slowest:?}");
}

#[test]
fn a_wait_ends_by_its_timeout_and_one_round_trip() {
    for timeout in (0..300).step_by(7) {
        let (mut world, cap) = (away(ms(30)), caller("concurrent+concurrent@user", &[1]));
        world.consume(&cap.by(0), 1);
        let tickets = [(1, 400), (1, timeout), (2, timeout)]
            .map(|(user, timeout)| (world.wait(&cap.by(user), 1, ms(timeout)), timeout));
        world.run_for(ms(500));
        for (ticket, timeout) in tickets {
            assert!(
                !world.answer(ticket).yes && (ms(timeout)..ms(timeout + 33)).contains(&world.took(ticket)),
                "{timeout} ms"
            );
        }
    }
}

#[test]
fn the_user_with_the_most_in_line_is_refused_first() {
    let (mut world, log) = (away(ms(1)), caller("1m.sl@user", &[1]));
    let crowd: Vec<_> = (0..10_001).map(|_| world.wait(&log.by(0), 1, Micros::MAX)).collect();
    let other = world.wait(&log.by(1), 1, Micros::MAX);
    world.run_for(ms(10));
    assert!(world.answer(other).yes);
    assert_eq!([9999, 10_000].map(|place| world.answer(crowd[place]).cause), [Some(Cause::LineFull); 2]);
}

#[test]
fn a_waiter_whose_time_is_up_behind_another_user_gets_its_own_figures() {
    let (mut world, both) = (away(ms(1)), caller("1d@user+concurrent", &[10, 1]));
    world.consume(&both.by(0), 7);
    world.wait(&both.by(0), 1, ms(1000));
    world.run_for(ms(10));
    let late = world.wait(&both.by(1), 1, ms(50));
    world.run_for(ms(100));
    assert_eq!((world.answer(late).yes, world.answer(late).tiers[0].remaining), (false, 10));
}

#[test]
fn a_cost_that_can_never_fit_is_refused_at_once_behind_another_waiter() {
    let (mut world, log) = (away(ms(1)), caller("1m.sl", &[5]));
    (0..2).for_each(|_| _ = world.wait(&log, 5, Micros::MAX));
    world.run_for(ms(10));
    let hopeless = world.wait(&log, 6, Micros::MAX);
    world.run_for(ms(2));
    assert_eq!(world.answer(hopeless).wait(), NEVER);
}

#[test]
fn a_waiter_that_a_rate_finally_refuses_starts_the_lock_only_if_it_may() {
    for (locking, cause) in [(Locking::AtOnce, Cause::Lock), (Locking::Never, Cause::Rate(0))] {
        let (mut world, log) = (away(ms(1)), Caller { locking, ..caller("1m.sl+lock5m", &[1]) });
        (0..2).for_each(|_| _ = world.wait(&log, 1, ms(100)));
        world.run_for(ms(200));
        let peek = world.ask(&log, Command::Peek(log.claims(1)));
        world.finish();
        assert_eq!(world.answer(peek).cause, Some(cause));
    }
}

#[test]
fn holds_are_written_again_before_new_ones_after_an_empty_restart() {
    for down_for in [0, 30, 300] {
        let (mut world, cap) = (away(ms(1)), caller("concurrent", &[2]));
        let tickets: Vec<_> = (0..5).map(|_| world.wait(&cap, 1, Micros::MAX)).collect();
        world.run_for(ms(100));
        world.servers.each[0].condition = Condition::Stopped;
        world.restart(0);
        world.run_for(ms(down_for));
        world.servers.each[0].condition = Condition::Well;
        world.run_for(ms(3000));
        assert_eq!(admitted(&world, &tickets), 2, "down for {down_for} ms");
        assert_eq!(world.stored_remaining(&cap), [0]);
    }
}

#[test]
fn a_slot_that_redis_gave_to_a_check_answered_as_overload_is_released() {
    let (mut world, cap) = (away(ms(1)), caller("concurrent", &[100_000]));
    // Each reply comes within the timeout of the one before, so the server is not to blame.
    world.nanos_per_weight = 200_000;
    let tickets: Vec<_> = (0..2000).map(|_| world.consume(&cap, 1)).collect();
    world.run_for(ms(251));
    world.nanos_per_weight = 1000;
    world.run_for(ms(5000));
    let is_charged_in_vain = |&&ticket: &&usize| {
        world.answer(ticket).source == Some(Source::Overload)
            && world.oracle.was_admitted(ticket) == Some(true)
    };
    assert!(tickets.iter().filter(is_charged_in_vain).count() > 0);
    assert_eq!(world.stored_remaining(&cap), [100_000 - admitted(&world, &tickets) as u64]);
}

#[test]
fn a_reset_of_one_user_voids_only_that_user_s_tier_of_a_settlement() {
    let (mut world, both) = (away(ms(1)), caller("1d+1d@user", &[20_000]).by(0));
    let charge = world.consume(&both, 9000);
    world.run_for(ms(10));
    world.ask(&both, Command::Reset(None));
    world.consume(&both, 500);
    world.settle(&world.answer(charge), 100);
    world.finish();
    assert_eq!(world.stored_remaining(&both), [20_000 - 600, 20_000 - 500]);
}

#[test]
fn waiters_who_give_up_behind_the_first_do_not_keep_it_from_being_tried() {
    let (mut world, log) = (away(ms(30)), caller("500ms.sl", &[1]));
    world.consume(&log, 1);
    let first = world.wait(&log, 1, Micros::MAX);
    for _ in 0..60 {
        world.run_for(ms(10));
        world.wait(&log, 1, ms(1));
    }
    assert_eq!(admitted(&world, &[first]), 1);
}

#[test]
fn a_waiter_whose_try_overtakes_a_reset_or_a_refund_is_tried_again_after_it() {
    for is_reset in [true, false] {
        let (mut world, plain) = (away(ms(30)), caller("1d", &[1]));
        let charge = world.consume(&plain, 1);
        world.run_for(ms(100));
        // The change finds no script and is sent again. Meanwhile another process has loaded the script.
        world.servers.each[0].has_script = false;
        if is_reset {
            world.ask(&plain, Command::Reset(None))
        } else {
            world.settle(&world.answer(charge), 0)
        };
        world.run_for(ms(20));
        world.servers.each[0].has_script = true;
        let waiter = world.wait(&plain, 1, Micros::MAX);
        world.finish();
        assert!(world.answer(waiter).yes);
        assert!((ms(60)..ms(150)).contains(&world.took(waiter)), "{:?}", world.took(waiter));
    }
}

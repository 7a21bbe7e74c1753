//! What a process does for a quota by itself, set up by hand. `finish` judges the bills.

use super::{joined, limiter_of, ms};
use crate::calendar::Anchor;
use crate::clock::{Micros, Millis};
use crate::command::{Command, OnStoreError};
use crate::policy::Policy;
use crate::simulator::callers::Caller;
use crate::simulator::oracle::TURN;
use crate::simulator::servers::Condition;
use crate::simulator::world::World;
use crate::store::redis::settings::Topology;
use crate::testing::limiter;

/// Its day ends six hours after the usual one.
const LATER_ANCHOR: Anchor = Anchor::Instant(TURN.0 as i64 + 6 * 3_600_000);

fn two_processes() -> World {
    let mut world = World::new(0, Topology::Single, 2, ms(1), Millis(250));
    world.run_for(ms(10));
    world
}

fn run_until(world: &mut World, time: Millis) {
    world.run_for(time.micros() - world.now);
}

fn stop_redis(world: &mut World) {
    world.servers.each[0].condition = Condition::Stopped;
    world.cut(0, false);
}

/// Redis runs the first process's last call. Its reply is lost, and that process stalls.
fn lose_reply(world: &mut World, stall: Micros) {
    world.run_for(Micros(700));
    world.stall(0, stall);
    world.cut(0, false);
    world.run_for(ms(500));
}

/// The units of the present period and of the one before, read behind the processes' backs.
fn stored_units(world: &mut World, caller: &Caller) -> [i64; 2] {
    let usage = caller.request(Command::Usage { claims: caller.claims(0), at: None });
    let reading = world.servers.data.read(&usage, world.oracle.time());
    reading.account(0).unwrap().periods.map(|period| period.count.units)
}

#[test]
fn the_counts_of_quiet_clients_come_back_after_an_empty_restart() {
    let (mut world, daily) = (joined(Topology::Single, ms(1), 250), limiter_of("day"));
    let callers: Vec<_> = (0..300).map(|client| Caller::new(&daily, client, &[10])).collect();
    world.run_for(ms(6000));
    callers.iter().for_each(|caller| _ = world.consume(caller, 3));
    // After a minute, a new connection no longer has them read again.
    world.run_for(ms(70_000));
    world.restart(0);
    world.run_for(ms(100));
    world.consume(&callers[0], 0);
    world.run_for(ms(3500));
    assert!(callers.iter().all(|caller| world.stored_remaining(caller) == [7]));
    world.finish();
}

#[test]
fn a_refund_stands_after_a_reset_that_never_reached_redis() {
    let mut world = joined(Topology::Single, ms(1), 250);
    let caller = Caller::new(&limiter_of("quota=day"), "key", &[10]);
    world.run_for(ms(6000));
    let check = world.consume(&caller, 3);
    world.run_for(ms(100));
    stop_redis(&mut world);
    world.run_for(ms(100));
    world.ask(&caller, Command::Reset(Some(0)));
    world.run_for(ms(300));
    world.settle(&world.answer(check), 1);
    world.servers.each[0].condition = Condition::Well;
    world.finish();
    assert_eq!(world.stored_remaining(&caller), [9]);
}

#[test]
fn a_count_that_was_lost_and_then_reset_is_not_put_back() {
    let mut world = two_processes();
    let caller = Caller::new(&limiter_of("quota=day"), "key", &[10]);
    run_until(&mut world, TURN + Millis(1000));
    world.consume(&caller, 3);
    world.run_for(ms(70_000));
    // The first process sees neither the loss nor the reset before it offers its count.
    world.stall(0, ms(1000));
    world.restart(0);
    world.run_for(ms(100));
    world.ask(&caller.on(1), Command::Reset(Some(0)));
    world.run_for(ms(1000));
    world.charge(&caller, 2);
    world.finish();
    assert_eq!(stored_units(&mut world, &caller), [2, 0]);
}

#[test]
fn a_charge_that_finds_its_account_lost_makes_it_anew_with_the_old_bounds() {
    for job in [None, Some(1)] {
        let mut world = joined(Topology::Single, ms(1), 250);
        let caller = Caller::new(&limiter_of("day"), "key", &[10]);
        world.consume(&caller, 3);
        world.run_for(ms(70_000));
        world.restart(0);
        world.run_for(ms(100));
        world.charge(&Caller { anchor: LATER_ANCHOR, job, ..caller.clone() }, 2);
        world.finish();
        assert_eq!(stored_units(&mut world, &caller), [2, 3]);
    }
}

#[test]
fn a_refusal_that_ran_just_before_a_period_ended_is_not_billed_after_a_loss() {
    let mut world = two_processes();
    let caller = Caller::new(&limiter(Policy::from_label("day").unwrap(), OnStoreError::Deny), "key", &[10]);
    world.consume(&caller, 3);
    run_until(&mut world, TURN - Millis(100));
    let check = world.consume(&caller, 2);
    // The other process sees that count, and puts it back.
    lose_reply(&mut world, ms(1000));
    world.consume(&caller.on(1), 0);
    world.run_for(ms(10));
    world.restart(0);
    world.finish();
    assert_eq!((world.oracle.was_admitted(check), world.answer(check).yes), (Some(true), false));
    assert_eq!(stored_units(&mut world, &caller)[1], 3);
}

#[test]
fn a_ledger_takes_a_refund_from_the_period_that_has_its_charge() {
    let mut world = two_processes();
    world.add_ledger();
    let caller = Caller::new(&limiter_of("day"), "key", &[10]);
    world.consume(&caller, 1);
    world.run_for(ms(100));
    stop_redis(&mut world);
    // This process has never seen the account, so it goes by its own anchor, and books both checks in one period.
    let stranger = Caller { anchor: LATER_ANCHOR, ..caller.on(1) };
    world.consume(&stranger, 1);
    run_until(&mut world, TURN + Millis(100));
    let check = world.consume(&stranger, 5);
    world.run_for(ms(2000));
    world.servers.each[0].condition = Condition::Well;
    world.run_for(ms(3000));
    world.settle(&world.answer(check), 0);
    world.finish();
    assert_eq!(world.ledger.as_ref().unwrap().tables.bills().iter().sum::<i64>(), 2);
}

#[test]
fn a_ledger_settles_in_the_period_that_an_unseen_upgrade_has_cut_short() {
    let mut world = two_processes();
    world.add_ledger();
    let caller = Caller { anchor: LATER_ANCHOR, ..Caller::new(&limiter_of("day"), "key", &[10]) };
    run_until(&mut world, TURN + Millis(100));
    let check = world.consume(&caller, 5);
    world.run_for(ms(2000));
    let anchor = Anchor::Bounds { starts: TURN.0 as i64, ends: TURN.0 as i64 + 25 * 3_600_000 };
    world.consume(&Caller { anchor, ..caller.on(1) }, 3);
    world.run_for(ms(100));
    world.settle(&world.answer(check), 1);
    world.finish();
    assert_eq!(world.ledger.as_ref().unwrap().tables.bills(), [1, 3]);
}

#[test]
fn redis_follows_the_ledger_after_a_doubt_has_made_it_bill_less() {
    // Redis is further away than the ledger.
    let mut world = World::new(0, Topology::Single, 2, ms(100), Millis(1000));
    world.add_ledger();
    let caller = Caller::new(&limiter_of("day"), "key", &[10]);
    run_until(&mut world, TURN + Millis(10_000));
    world.consume(&caller.on(1), 2);
    world.run_for(ms(70_000));
    // The account is lost, and so is the first check of a process that cannot tell whether a repair includes it.
    world.restart(0);
    world.run_for(ms(500));
    world.consume(&Caller { client: "other".into(), ..caller.clone() }, 1);
    world.run_for(ms(1000));
    world.cut(0, true);
    world.consume(&caller, 1);
    world.run_for(ms(20_000));
    for process in [1, 0] {
        world.ask(&caller.on(process), Command::Usage { claims: caller.claims(0), at: None });
        world.run_for(ms(20_000));
    }
    world.finish();
    assert_eq!(stored_units(&mut world, &caller)[0], 3);
}

#[test]
fn a_refund_counts_once_after_a_read_has_found_no_account() {
    let mut world = joined(Topology::Single, ms(1), 250);
    let caller = Caller::new(&limiter_of("day"), "key", &[10]);
    world.run_for(ms(6000));
    let check = world.consume(&caller, 3);
    world.run_for(ms(70_000));
    world.restart(0);
    world.run_for(ms(500));
    // The refund leaves before the read is answered, and so runs before the repair.
    world.ask(&caller, Command::Usage { claims: caller.claims(0), at: None });
    world.run_for(Micros(100));
    world.settle(&world.answer(check), 1);
    world.finish();
    assert_eq!(stored_units(&mut world, &caller)[0], 1);
}

#[test]
fn a_job_whose_first_reply_is_lost_is_billed_as_it_was_answered_whoever_is_back_first() {
    for (on_store_error, bill) in [(OnStoreError::Local, 3), (OnStoreError::Deny, 1)] {
        // With `None` the account is not lost.
        for back_last in [None, Some(0), Some(1)] {
            let mut world = two_processes();
            let caller =
                Caller::new(&limiter(Policy::from_label("day").unwrap(), on_store_error), "key", &[10]);
            world.run_for(ms(6000));
            world.consume(&Caller { job: Some(1), ..caller.clone() }, 2);
            lose_reply(&mut world, ms(1500));
            world.consume(&caller.on(1), 1);
            world.run_for(ms(10));
            if let Some(process) = back_last {
                world.stall(process, ms(3000));
                world.restart(0);
            }
            // A process finds a count that another has put back when it next meets the account.
            world.run_for(ms(6000));
            world.consume(&caller, 0);
            world.finish();
            assert_eq!(stored_units(&mut world, &caller)[0], bill, "{on_store_error:?}, {back_last:?}");
        }
    }
}

#[test]
fn a_late_reply_from_the_last_period_does_not_move_a_charge_into_that_one() {
    let mut world = World::new(0, Topology::Single, 1, ms(100), Millis(1000));
    let caller = Caller::new(&limiter_of("day"), "key", &[10]);
    run_until(&mut world, TURN - Millis(900));
    world.consume(&Caller { client: "other".into(), ..caller.clone() }, 1);
    run_until(&mut world, TURN - Millis(60));
    world.consume(&caller, 1);
    world.run_for(ms(95));
    world.charge(&caller, 2);
    world.finish();
    assert_eq!(stored_units(&mut world, &caller), [2, 1]);
}

#[test]
fn the_ledger_never_has_the_admission_of_a_waiter_who_has_left() {
    // Redis is so far away that the ledger is written before the refund is answered.
    let mut world = joined(Topology::Single, ms(100), 1000);
    world.add_ledger();
    let caller = Caller::new(&limiter_of("day"), "key", &[10]);
    world.run_for(ms(6000));
    let waiter = world.wait(&caller, 3, Micros::MAX);
    world.run_for(ms(10));
    world.leave(waiter);
    for _ in 0..300 {
        world.run_for(ms(10));
        assert_eq!(world.ledger.as_ref().unwrap().tables.bills().iter().sum::<i64>(), 0);
    }
}

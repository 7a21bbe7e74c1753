//! What a process does for a quota by itself, set up by hand. `finish` judges the bills.

use super::{joined, limiter_of, ms};
use crate::command::Command;
use crate::simulator::callers::Caller;
use crate::simulator::servers::Condition;
use crate::store::redis::settings::Topology;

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
    world.servers.each[0].condition = Condition::Stopped;
    world.cut(0, false);
    world.run_for(ms(100));
    world.ask(&caller, Command::Reset(Some(0)));
    world.run_for(ms(300));
    world.settle(&world.answer(check), 1);
    world.servers.each[0].condition = Condition::Well;
    world.finish();
    assert_eq!(world.stored_remaining(&caller), [9]);
}

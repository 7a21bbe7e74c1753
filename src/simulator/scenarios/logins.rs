//! Locks that failures start.

use super::{limiter_of, ms};
use crate::clock::Millis;
use crate::command::{Command, Locking};
use crate::decision::Cause;
use crate::simulator::callers::Caller;
use crate::simulator::world::World;
use crate::store::redis::settings::Topology;

/// Two processes, which both count failures at one key.
fn logins() -> (World, [Caller; 2]) {
    let mut world = World::new(0, Topology::Single, 2, ms(1), Millis(250));
    world.run_for(ms(100));
    let caller = Caller::new(&limiter_of("1m.fr+lock2m-1h"), "key", &[2]);
    (world, [0, 1].map(|process| Caller { process, locking: Locking::OnFailure, ..caller.clone() }))
}

fn attempt(world: &mut World, caller: &Caller) -> usize {
    let ticket = world.consume(caller, 1);
    world.run_for(ms(10));
    ticket
}

fn end(world: &mut World, ticket: usize, is_failure: bool) {
    if !is_failure {
        world.settle(&world.answer(ticket), 0);
    }
    world.confirm(ticket, is_failure);
    world.run_for(ms(1100));
}

fn cause(world: &mut World, caller: &Caller) -> Option<Cause> {
    let ticket = world.ask(caller, Command::Peek(caller.claims(1)));
    world.run_for(ms(10));
    world.answer(ticket).cause
}

#[test]
fn only_the_failure_that_spends_the_budget_starts_the_lock() {
    for (last_process, last_fails) in [(0, false), (0, true), (1, false), (1, true)] {
        let (mut world, callers) = logins();
        let [first, last] = [0, last_process].map(|process| attempt(&mut world, &callers[process]));
        let refused = attempt(&mut world, &callers[1 - last_process]);
        end(&mut world, first, true);
        assert_eq!(world.answer(refused).cause, Some(Cause::Rate(0)));
        assert_eq!(cause(&mut world, &callers[0]), Some(Cause::Rate(0)));
        end(&mut world, last, last_fails);
        assert_eq!(cause(&mut world, &callers[0]), last_fails.then_some(Cause::Lock));
    }
}

#[test]
fn the_lock_waits_for_the_attempts_that_its_process_still_works_on() {
    for first_fails in [false, true] {
        let (mut world, [caller, _]) = logins();
        let [first, last] = [(); 2].map(|()| attempt(&mut world, &caller));
        end(&mut world, last, true);
        end(&mut world, first, first_fails);
        assert_eq!(cause(&mut world, &caller), first_fails.then_some(Cause::Lock));
    }
}

#[test]
fn a_right_password_takes_back_a_lock_that_another_process_has_started_too_soon() {
    let (mut world, callers) = logins();
    let [first, last] = [0, 1].map(|process| attempt(&mut world, &callers[process]));
    end(&mut world, last, true);
    end(&mut world, first, false);
    assert_eq!(cause(&mut world, &callers[1]), None);
}

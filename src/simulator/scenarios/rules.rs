//! Rules end by Redis's clock, as a process can tell it.

use super::{joined, limiter_of, ms};
use crate::admin::Action;
use crate::admin::rules::NewRule;
use crate::clock::{Micros, Millis};
use crate::selector::Selector;
use crate::simulator::callers::Caller;
use crate::simulator::world::World;
use crate::store::redis::settings::Topology;

/// The caller has used 1 of its `max` of 2. An override of its `max` to 1 has just ended.
fn after_an_override() -> (World, Caller) {
    let (mut world, plain) =
        (joined(Topology::Single, ms(30), 250), Caller::new(&limiter_of("1d"), "key", &[2]));
    world.oracle.skew = Millis(5000);
    world.call(0, |backend, _| backend.share_rules(true));
    let rule = NewRule {
        kind: "override".into(),
        client: Some(Selector::Key("key".to_string().into())),
        limiter: Some("test".into()),
        max: Some(1),
        note_json: Some("\"=key\"".into()),
        length_ms: Millis(1000),
        ..NewRule::default()
    };
    world.start(0, Action::AddRule { rule });
    world.run_for(ms(300));
    let first = world.consume(&plain, 1);
    world.run_for(ms(900));
    assert_eq!(world.answer(first).tiers[0].limit, 1);
    learn_the_time(&mut world, &plain);
    (world, plain)
}

/// By a check of another client, since one that is found to have no rule is not looked up again.
fn learn_the_time(world: &mut World, caller: &Caller) {
    world.consume(&Caller { client: "other".into(), ..caller.clone() }, 0);
    world.run_for(ms(100));
}

#[test]
fn a_reply_that_a_stall_held_up_does_not_set_redis_s_clock_back() {
    let (mut world, plain) = after_an_override();
    world.consume(&plain, 0);
    world.run_for(ms(5));
    world.stall(0, ms(600));
    world.run_for(ms(610));
    let offset = world.processes[0].backend.engine.context().clock_offset;
    assert!((5_000_000..5_030_000).contains(&offset), "{offset}");
}

#[test]
fn a_waiter_is_freed_when_a_rule_ends_again_after_redis_s_clock_went_back() {
    let (mut world, plain) = after_an_override();
    world.oracle.skew = Millis(4200);
    learn_the_time(&mut world, &plain);
    let waiter = world.wait(&plain, 1, Micros::MAX);
    world.run_for(ms(1000));
    assert!(world.answer(waiter).yes && world.took(waiter) > ms(200));
}

#[test]
fn a_listing_that_succeeds_ends_the_pause_after_failed_reads_of_the_rules() {
    let (mut world, plain) =
        (World::new(0, Topology::Single, 2, ms(1), Millis(250)), Caller::new(&limiter_of("1d"), "key", &[2]));
    world.call(0, |backend, _| backend.share_rules(true));
    let ban = |client: &str| {
        let (note_json, client) =
            (Some(format!("\"={client}\"")), Some(Selector::Key(client.to_string().into())));
        Action::AddRule { rule: NewRule { kind: "ban".into(), client, note_json, ..NewRule::default() } }
    };
    world.run_for(ms(10));
    world.start(1, ban("other"));
    // Each time the version comes, and the connection drops before the list does.
    for _ in 0..3 {
        world.run_for(ms(1200));
        world.consume(&plain, 0);
        world.run_for(Micros(1400));
        world.cut(0, false);
    }
    world.run_for(ms(300));
    world.start(0, Action::ListRules { about: None });
    world.run_for(ms(50));
    world.start(1, ban("key"));
    world.run_for(ms(1100));
    let check = world.consume(&plain, 1);
    world.run_for(ms(100));
    assert!(!world.answer(check).yes);
}

//! Several processes that wait for one key.

use super::{limiter_of, ms};
use crate::clock::{Micros, Millis};
use crate::command::{OnStoreError, WaitPriority};
use crate::policy::Policy;
use crate::simulator::callers::Caller;
use crate::simulator::process::Answered;
use crate::simulator::world::World;
use crate::store::redis::settings::Topology;
use crate::testing::limiter;
use std::collections::VecDeque;

const STEP: Micros = Micros(250);
const RATES: [&str; 4] = ["1s", "1s.sw", "1s.sl", "1s.tb"];

/// Callers who each wait for room, work, and wait again.
struct Workers {
    world: World,
    work: Micros,
    /// With when each ends.
    running: VecDeque<(Micros, Answered)>,
    /// For each process.
    admitted: Vec<u64>,
}

impl Workers {
    fn new(topology: Topology, processes: usize, work: Micros) -> Self {
        let mut world = World::new(0, topology, processes, Micros(300), Millis(250));
        world.oracle.skew = Millis(777);
        world.run_for(ms(10));
        Self { world, work, running: VecDeque::new(), admitted: vec![0; processes] }
    }

    fn start(&mut self, caller: &Caller, count: usize, cost: u64) {
        (0..count).for_each(|_| _ = self.world.wait(caller, cost, Micros::MAX));
        self.run_for(ms(3));
    }

    /// Returns each process's admissions in that time.
    fn run_for(&mut self, span: Micros) -> Vec<u64> {
        let (end, world) = (self.world.now + span, &mut self.world);
        self.admitted.fill(0);
        while world.now < end {
            world.run_for(STEP);
            for (process, admitted) in world.processes.iter_mut().zip(&mut self.admitted) {
                for answer in process.answers.drain(..).filter(|answer| answer.yes && answer.source.is_some())
                {
                    *admitted += 1;
                    self.running.push_back((answer.given_at + self.work, answer));
                }
            }
            while let Some((_, answer)) = self.running.pop_front_if(|(ends, _)| *ends <= world.now) {
                (answer.hold != 0).then(|| world.release(&answer));
                let cost = world.oracle.commands[answer.ticket].request.command.claims()[0].cost;
                world.wait(&world.callers[answer.ticket].clone(), cost, Micros::MAX);
            }
        }
        self.admitted.clone()
    }
}

fn cap(slots: u64) -> Caller {
    Caller::new(&limiter_of("concurrent"), "key", &[slots])
}

/// Requires that each has a fifth or more, and returns the sum.
fn fair_total(admitted: &[u64], what: &str) -> u64 {
    let total = admitted.iter().sum();
    println!("{what}: {admitted:?}, {total} in all");
    assert!(admitted.iter().all(|count| count * 5 >= total), "{what}: {admitted:?}");
    total
}

#[test]
fn four_processes_share_the_slots_evenly_and_keep_them_busy() {
    for slots in [8, 4] {
        let mut workers = Workers::new(Topology::Single, 4, ms(20));
        (0..4).for_each(|process| workers.start(&cap(slots).on(process), 25, 1));
        let total = fair_total(&workers.run_for(ms(5000)), &format!("{slots} slots"));
        assert!(total * 20 * 100 >= slots * 5000 * 85, "{total} jobs in {slots} slots");
    }
}

#[test]
fn one_process_alone_keeps_its_slots_busy() {
    let mut workers = Workers::new(Topology::Single, 1, ms(20));
    workers.start(&cap(8), 25, 1);
    let total = workers.run_for(ms(2000))[0];
    assert!(total * 20 * 100 >= 8 * 2000 * 97, "{total} jobs");
}

#[test]
fn four_processes_share_a_rate_evenly_and_use_it_up() {
    for (topology, label) in
        [Topology::Single, Topology::Cluster].iter().flat_map(|topology| RATES.map(|label| (topology, label)))
    {
        let mut workers = Workers::new(topology.clone(), 4, Micros::ZERO);
        let caller = Caller::new(&limiter_of(label), "key", &[50]);
        (0..4).for_each(|process| workers.start(&caller.on(process), 25, 1));
        // The first window goes to whoever came first.
        workers.run_for(ms(1500));
        let what = format!("{label} on {topology:?}");
        let total = fair_total(&workers.run_for(ms(10_000)), &what);
        assert!(total * 100 >= 500 * 97, "{what}: {total} of 500");
    }
}

#[test]
fn a_bucket_with_no_burst_is_shared_evenly_and_used_up() {
    let mut policy = Policy::from_label("1s.tb").unwrap();
    policy.tiers[0].burst = Some(1);
    let caller = Caller::new(&limiter(policy, OnStoreError::Local), "key", &[50]);
    let mut workers = Workers::new(Topology::Single, 4, Micros::ZERO);
    (0..4).for_each(|process| workers.start(&caller.on(process), 25, 1));
    let total = fair_total(&workers.run_for(ms(10_000)), "no burst");
    assert!(total * 100 >= 500 * 90, "{total} of 500");
}

#[test]
fn one_job_behind_another_process_s_endless_jobs_starts_within_half_a_second() {
    for (slots, after) in
        [1, 4].into_iter().flat_map(|slots| (300..400).step_by(13).map(move |after| (slots, after)))
    {
        let mut workers = Workers::new(Topology::Single, 2, ms(50));
        workers.start(&cap(slots), 10, 1);
        workers.run_for(ms(after));
        workers.world.wait(&cap(slots).on(1), 1, Micros::MAX);
        assert!(workers.run_for(ms(500))[1] > 0, "{slots} slots, after {after} ms");
    }
}

#[test]
fn a_large_cost_is_served_among_processes_that_ask_for_little() {
    for (topology, label) in
        [Topology::Single, Topology::Cluster].iter().flat_map(|topology| RATES.map(|label| (topology, label)))
    {
        for max in [50, 100] {
            let mut workers = Workers::new(topology.clone(), 4, Micros::ZERO);
            let caller = Caller::new(&limiter_of(label), "key", &[max]);
            (0..3).for_each(|process| workers.start(&caller.on(process), 5, 5));
            workers.run_for(ms(1300));
            workers.start(&caller.on(3), 1, 50);
            assert!(workers.run_for(ms(4000))[3] > 0, "{label} of {max} on {topology:?}");
            let admitted = workers.run_for(ms(12_000));
            assert!(
                admitted.iter().all(|count| *count > 0),
                "{label} of {max} on {topology:?}: {admitted:?}"
            );
        }
    }
}

/// Process 1 has waited until the only slot is kept for it. Returns how long process 0 then goes without it.
fn held_up_by(depart: impl Fn(&mut World, usize)) -> Micros {
    let mut world = Workers::new(Topology::Single, 2, Micros::ZERO).world;
    let first = world.wait(&cap(1), 1, Micros::MAX);
    let second = world.wait(&cap(1), 1, Micros::MAX);
    world.run_for(ms(10));
    let other = world.wait(&cap(1).on(1), 1, Micros::MAX);
    world.run_for(ms(200));
    world.release(&world.answer(first));
    world.run_for(ms(2));
    // It has had one turn more than process 1 now.
    world.run_for(ms(200));
    let third = world.wait(&cap(1), 1, Micros::MAX);
    depart(&mut world, other);
    let departed_at = world.now;
    world.release(&world.answer(second));
    world.run_for(ms(2000));
    world.answer(third).given_at - departed_at
}

#[test]
fn a_waiter_who_leaves_holds_up_no_other_process() {
    let pause = held_up_by(|world, waiter| world.leave(waiter));
    assert!(pause < ms(20), "{pause:?}");
}

#[test]
fn a_dead_process_s_place_lapses_within_half_a_second() {
    let pause = held_up_by(|world, _| world.kill(1));
    assert!((ms(100)..ms(500)).contains(&pause), "{pause:?}");
}

#[test]
fn a_user_who_waits_for_its_own_part_does_not_cost_the_other_users_their_turn() {
    for head_start in [1, 20, 50, 80] {
        let caps = Caller::new(&limiter_of("concurrent+concurrent@user"), "key", &[2, 1]);
        let mut workers = Workers::new(Topology::Single, 2, ms(50));
        // User 0 holds its one slot for good, and asks for another.
        workers.world.consume(&caps.by(0), 1);
        workers.world.run_for(ms(5));
        workers.world.processes[0].answers.clear();
        (1..5).for_each(|user| workers.start(&caps.by(user).on(1), 1, 1));
        workers.start(&caps.by(0), 1, 1);
        workers.run_for(ms(head_start));
        workers.start(&caps.by(5), 1, 1);
        let admitted = workers.run_for(ms(5000));
        assert!(admitted[0] * 5 >= admitted[1], "after {head_start} ms: {admitted:?}");
    }
}

fn with(priority: WaitPriority, caller: &Caller) -> Caller {
    Caller { priority, ..caller.clone() }
}

#[test]
fn a_higher_priority_takes_all_the_room_and_equals_share_it() {
    for policy in RATES.into_iter().chain(["1s.fr", "concurrent"]) {
        let caller = Caller::new(&limiter_of(policy), "key", &[10]);
        let mut workers = Workers::new(Topology::Single, 3, ms(if policy == "concurrent" { 40 } else { 0 }));
        for process in 0..3 {
            workers.start(&with(WaitPriority::Low, &caller.on(process)), 30, 1);
        }
        workers.run_for(ms(1500));
        (1..3).for_each(|process| workers.start(&caller.on(process), 30, 1));
        workers.run_for(ms(100));
        let admitted = workers.run_for(ms(4000));
        assert!(admitted[0] == 0 && fair_total(&admitted[1..], policy) >= 30, "{policy}: {admitted:?}");
    }
}

#[test]
fn an_urgent_waiter_gets_the_next_slot_and_enough_of_them_get_all() {
    let mut workers = Workers::new(Topology::Single, 3, ms(40));
    (0..2).for_each(|process| workers.start(&with(WaitPriority::Low, &cap(4).on(process)), 20, 1));
    workers.run_for(ms(500));
    workers.start(&with(WaitPriority::High, &cap(4).on(2)), 1, 1);
    assert!(workers.run_for(ms(80))[2] > 0);
    workers.start(&with(WaitPriority::High, &cap(4).on(2)), 20, 1);
    workers.run_for(ms(200));
    assert_eq!(workers.run_for(ms(500))[..2], [0, 0]);
}

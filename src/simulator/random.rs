//! Traffic of every kind, drawn from a seed.

use super::callers::Caller;
use super::process::Answer;
use super::world::World;
use crate::clock::{Micros, Millis};
use crate::command::{Command, Locking, OnStoreError};
use crate::policy::Policy;
use crate::testing::{leasing, limiter};

/// After the traffic has stopped, every waiter must be served within this.
const SERVED_WITHIN: Micros = Micros(120_000_000);
const TTL: Millis = Millis(1500);
const FAULTS_FOR: Micros = Micros(8_000_000);

/// What a caller does some time after it has asked, or has been admitted.
enum Later {
    Leave(usize),
    Settle(Answer, u64),
    Release(Answer),
    /// With a refund first, or not.
    Confirm(Answer, bool),
}

struct Run {
    world: World,
    /// One for each limiter.
    callers: Vec<Caller>,
    /// For each process, with when it is due.
    later: Vec<Vec<(Micros, Later)>>,
}

/// One caller for each limiter.
fn of_every_kind() -> Vec<Caller> {
    let limiters = [
        ("2s", OnStoreError::Local),
        ("1m", OnStoreError::Allow),
        ("1s+1m.sw+lock3s", OnStoreError::Local),
        ("5s.sl", OnStoreError::Allow),
        ("3s.tb", OnStoreError::Deny),
        ("concurrent", OnStoreError::Local),
        ("4s+4s@user", OnStoreError::Allow),
        ("1s.sw@user+1s.tb+concurrent+lock1s", OnStoreError::Local),
        ("concurrent+concurrent@user", OnStoreError::Deny),
    ];
    let limiters = limiters.map(|(label, on_error)| {
        let mut policy = Policy::from_label(label).unwrap();
        policy.tiers.iter_mut().filter(|tier| tier.is_concurrent()).for_each(|tier| tier.window = TTL);
        limiter(policy, on_error)
    });
    let leasing = ["700ms", "3s+1m+manual", "2s+lock1s"].map(leasing);
    let leased = leasing
        .iter()
        .zip([&[90][..], &[375, 7500], &[100]])
        .map(|(limiter, max)| Caller::new(limiter, 0, max));
    let callers = limiters.iter().map(|limiter| {
        let max: Vec<_> =
            limiter.scope.policy.tiers.iter().map(|tier| if tier.is_whole_rate() { 8 } else { 3 }).collect();
        Caller::new(limiter, 0, &max)
    });
    callers.chain(leased).collect()
}

fn with_periods() -> Vec<Caller> {
    let limiters = [
        ("day", OnStoreError::Local, &[60][..]),
        ("quota=day", OnStoreError::Deny, &[60]),
        ("1s.tb+quota=day+lock1s", OnStoreError::Local, &[20, 40]),
        ("day+day@user", OnStoreError::Allow, &[80, 20]),
        ("4s.sl+day@user", OnStoreError::Local, &[50, 20]),
    ];
    let caller = |(label, on_error, max): (&str, _, _)| {
        let mut policy = Policy::from_label(label).unwrap();
        policy.tiers.last_mut().unwrap().thresholds = vec![250_000_000, 1_000_000_000];
        Caller::new(&limiter(policy, on_error), 0, max)
    };
    limiters.map(caller).into()
}

impl Run {
    fn new(seed: u64, callers: Vec<Caller>) -> Self {
        let world = World::drawn(seed);
        let processes = world.processes.len();
        Self { world, callers, later: (0..processes).map(|_| Vec::new()).collect() }
    }

    fn draw_command(&mut self, process: usize, clients: u64, is_flood: bool) {
        let (now, rng) = (self.world.now, &mut self.world.rng);
        let mut caller = rng.choice(&self.callers).unwrap().on(process).by(rng.u32(..3));
        let (limiter, cost) =
            (caller.limiter.clone(), if rng.u8(..50) == 0 { rng.u64(..40) } else { rng.u64(..4) });
        let policy = &limiter.scope.policy;
        // The lower its number, the busier a client is.
        let client = if limiter.leases { 0 } else { rng.u64(..clients) >> rng.u8(..3) };
        caller.client = client.to_string().into();
        caller.locking =
            rng.choice([Locking::AtOnce, Locking::AtOnce, Locking::Never, Locking::Provisional]).unwrap();
        // The judge of periods follows no provisional charge, and no waiter who leaves.
        if limiter.scope.has_names && caller.locking == Locking::Provisional {
            caller.locking = Locking::AtOnce;
        }
        match rng.u8(..100) {
            0 if rng.bool() => {
                caller.user = caller.user.filter(|_| rng.bool());
                self.world.ask(&caller, Command::Reset(None));
            }
            1 if policy.lockout.is_some() && rng.bool() => {
                let block = Command::Block { span: Millis(rng.u64(100..3000)), claims: caller.claims(1) };
                self.world.ask(&Caller { user: None, ..caller }, block);
            }
            2..8 => _ = self.world.ask(&caller, Command::Peek(caller.claims(cost))),
            // The odd clients have no waiters, whose tries would keep what is remembered fresh.
            8..40 if client % 2 == 0 => {
                let may_be_endless = !is_flood && policy.tiers.iter().all(|tier| tier.window <= Millis(5000));
                let timeout = match rng.u8(..10) {
                    0 => Micros::ZERO,
                    1 if may_be_endless => Micros::MAX,
                    _ => Micros(rng.u64(..4_000_000) >> rng.u8(..6)),
                };
                let leaves_at = (rng.u8(..6) == 0 && !limiter.scope.has_names)
                    .then(|| now + Micros(rng.u64(..1_000_000) >> rng.u8(..12)));
                let ticket = self.world.wait(&caller, cost, timeout);
                self.later[process].extend(leaves_at.map(|at| (at, Later::Leave(ticket))));
            }
            _ => _ = self.world.consume(&caller, cost),
        }
    }

    /// Ends each admission's work after a while, and settles some.
    fn follow_up(&mut self, process: usize) {
        let (world, later) = (&mut self.world, &mut self.later[process]);
        for answer in std::mem::take(&mut world.processes[process].answers) {
            let (request, rng) = (&world.oracle.records[answer.ticket].request, &mut world.rng);
            if !answer.yes || !matches!(request.command, Command::Acquire(..)) {
                continue;
            }
            let ends = world.now + Micros(rng.u64(..2_000_000) >> rng.u8(..8));
            if answer.hold != 0 {
                later.push((ends, Later::Release(answer.clone())));
            }
            if request.locking == Locking::Provisional {
                later.push((ends, Later::Confirm(answer, rng.bool())));
            } else if rng.u8(..8) == 0 {
                later.push((ends, Later::Settle(answer, rng.choice([0, 0, 1, 12]).unwrap())));
            }
        }
        for (_, step) in later.extract_if(.., |(due, _)| *due <= world.now).collect::<Vec<_>>() {
            match step {
                Later::Leave(ticket) => world.leave(ticket),
                Later::Settle(answer, cost) => _ = world.settle(&answer, cost),
                Later::Release(answer) => _ = world.release(&answer),
                Later::Confirm(answer, is_refunded) => {
                    is_refunded.then(|| world.settle(&answer, 0));
                    world.confirm(answer.ticket);
                }
            }
        }
    }

    /// Asks for nothing new, until every waiter is served and all work has ended.
    fn drain(&mut self) {
        let end = self.world.now + SERVED_WITHIN;
        loop {
            let alive = (0..self.later.len())
                .filter(|&process| self.world.processes[process].stalled_until <= self.world.now);
            let alive: Vec<_> = alive.collect();
            alive.iter().for_each(|&process| self.follow_up(process));
            let is_idle = |&process: &usize| {
                self.later[process].is_empty() && self.world.processes[process].answers.is_empty()
            };
            if alive.iter().all(is_idle) && self.world.oracle.none_is_overdue() {
                return;
            }
            assert!(self.world.now < end, "invariant 11: a waiter is never served");
            self.world.run_for(Micros(20_000));
        }
    }

    /// Traffic comes as a trickle, in bursts, and now and then not at all.
    fn run_for(&mut self, span: Micros, with_faults: bool) {
        let end = self.world.now + span;
        while self.world.now < end {
            let process = self.world.rng.usize(..self.later.len());
            if self.world.now >= self.world.processes[process].stalled_until {
                let (count, clients) = match self.world.rng.u16(..2000) {
                    0 if with_faults => (8000, self.world.rng.choice([2, 5000]).unwrap()),
                    1..40 => (100, 50),
                    _ => (2, 12),
                };
                (0..count).for_each(|_| self.draw_command(process, clients, count > 100));
                self.follow_up(process);
            }
            let pause = if with_faults && self.world.rng.u16(..600) == 0 { 1_500_000 } else { 16_000 };
            let pause = Micros(self.world.rng.u64(..pause));
            self.world.run_for(pause);
            if with_faults && self.world.rng.u8(..25) == 0 {
                self.world.draw_fault(true);
            }
        }
    }
}

fn simulate(seed: u64, callers: Vec<Caller>) -> World {
    let mut run = Run::new(seed, callers);
    run.run_for(Micros(500_000), false);
    run.run_for(FAULTS_FOR, true);
    let recovered = run.world.heal();
    run.world.oracle.counts_from = Some(recovered);
    run.run_for(recovered + Micros(500_000) - run.world.now, false);
    run.drain();
    run.world.finish();
    run.world
}

/// `SIM_COMMANDS` runs seeds until that many commands have run. `SIM_SEED` is the first seed.
fn run_seeds(callers: fn() -> Vec<Caller>, usual_commands: usize) {
    let setting = |name: &str| std::env::var(name).ok().map(|text| text.parse::<usize>().expect(name));
    let first = setting("SIM_SEED");
    let wanted = setting("SIM_COMMANDS").unwrap_or(if first.is_some() { 1 } else { usual_commands });
    let (mut seeds, mut commands, mut late_charges) = (0, 0, 0);
    while commands < wanted {
        let world = simulate((first.unwrap_or(0) + seeds) as u64, callers());
        commands += world.oracle.records.len();
        late_charges += world.oracle.quotas.late_charges;
        seeds += 1;
    }
    println!("{commands} commands from {seeds} seeds, with {late_charges} late charges");
}

#[test]
fn the_invariants_hold_under_random_faults() {
    run_seeds(of_every_kind, 500_000);
}

/// Each has an order of events that the usual seeds do not reach.
#[test]
fn the_invariants_hold_on_rare_seeds() {
    for seed in [15_213, 101_386, 104_624, 104_830, 106_948, 109_018] {
        simulate(seed, of_every_kind());
    }
}

#[test]
fn the_books_of_periods_balance_under_random_faults() {
    run_seeds(with_periods, 100_000);
}

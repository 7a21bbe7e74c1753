//! Traffic of every kind, drawn from a seed, and the tests that run it.

use super::callers::Caller;
use super::limiters::draw_callers;
use super::oracle::TURN;
use super::process::Answered;
use super::world::{World, setting};
use crate::admin::Action;
use crate::admin::rules::NewRule;
use crate::calendar::Anchor;
use crate::clock::{Micros, Millis};
use crate::command::{Command, Locking, WaitPriority};
use crate::decision::Source;
use crate::selector::Selector;
use std::collections::BTreeSet;
use std::panic::catch_unwind;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use strum::VariantArray;

const FAULTS_FOR: Micros = Micros(8_000_000);
/// Each process is quiet for this long now and then, after which its copy of the rules is stale.
const QUIET_FOR: Micros = Micros(1_300_000);
/// After the traffic has stopped, every waiter must be served within this.
const SERVED_WITHIN: Micros = Micros(300_000_000);
/// A process with traffic finds any loss of rules within five seconds. A list that has failed to come is tried again within a minute.
const PUT_BACK_WITHIN: Micros = Micros(8_000_000);
/// Few enough to overload nothing.
const READ_AT_ONCE: usize = 20;
/// Drawn rules name the clients below this.
const RULED_CLIENTS: u64 = 3;
/// These clients of a quota have more than checks and settlements. Each has one kind, which keeps the others' bills exact.
const WITH_JOBS: [&str; 3] = ["2", "5", "9"];
const WITH_OTHER_ANCHORS: [&str; 3] = ["3", "4", "9"];
const WITH_RESETS: [&str; 4] = ["1", "4", "5", "8"];
const WITH_RESTORES: [&str; 2] = ["6", "7"];
/// The usual one, one whose day ends six hours later, and a billing system's bounds that begin a period at the turn.
const ANCHORS: [Anchor; 3] = [
    Anchor::Instant(TURN.0 as i64),
    Anchor::Instant(TURN.0 as i64 + 6 * 3_600_000),
    Anchor::Bounds { starts: TURN.0 as i64, ends: TURN.0 as i64 + 25 * 3_600_000 },
];
const USUAL_COMMANDS: u64 = 600_000;

/// What a caller does some time after it has asked, or has been admitted.
enum Later {
    Leave(usize),
    Settle(Answered, u64),
    Release(Answered),
    /// With a refund first, or not.
    Confirm(Answered, bool),
}

struct Run {
    world: World,
    /// One for each limiter.
    callers: Vec<Caller>,
    /// For each process, with when it is due.
    later: Vec<Vec<(Micros, Later)>>,
}

fn ban_of(client: u64, length_ms: Millis) -> NewRule {
    NewRule {
        kind: "ban".into(),
        client: Some(Selector::Key(client.to_string().into())),
        note_json: Some(format!("\"={client}\"")),
        length_ms,
        ..NewRule::default()
    }
}

impl Run {
    fn draw_caller(&mut self, process: usize, clients: u64) -> Caller {
        let rng = &mut self.world.rng;
        let caller = rng.choice(&self.callers).unwrap();
        let client = match rng.u8(..8) {
            // No other process meets this one.
            0 => 10_000 + process as u64,
            _ if caller.limiter.leases => 0,
            // The lower its number, the busier a client is.
            _ => rng.u64(..clients) >> rng.u8(..3),
        };
        Caller { process, user: Some(rng.u32(..3)), client: client.to_string().into(), ..caller.clone() }
    }

    fn draw_command(&mut self, mut caller: Caller, is_flood: bool) {
        let (now, rng, limiter) = (self.world.now, &mut self.world.rng, caller.limiter.clone());
        let (policy, cost) =
            (&limiter.scope.policy, if rng.u8(..50) == 0 { rng.u64(..40) } else { rng.u64(..4) });
        caller.locking = *rng.choice([&[Locking::AtOnce], Locking::VARIANTS].concat().as_slice()).unwrap();
        let has_periods = policy.tiers.iter().any(|tier| tier.period.is_some());
        let is_one_of = |clients: &[&str]| has_periods && clients.contains(&&*caller.client);
        let (may_reset, may_restore) = (!has_periods || is_one_of(&WITH_RESETS), is_one_of(&WITH_RESTORES));
        let anchor = rng.choice(ANCHORS).filter(|_| is_one_of(&WITH_OTHER_ANCHORS)).unwrap_or(caller.anchor);
        // All processes draw from the same few jobs, each of which has one estimate and one true cost.
        let job = (is_one_of(&WITH_JOBS) && rng.bool()).then(|| now.0 / 500_000 + rng.u64(..3));
        (caller.anchor, caller.job, caller.reserves) = (anchor, job, rng.u8(..3) == 0);
        let (cost, charge) = job.map_or((cost, cost), |job| (1 + job % 3, job % 5));
        match rng.u8(..100) {
            90.. if job.is_some() => _ = self.world.charge(&caller, charge),
            97.. if may_restore => {
                let count = rng.u64(..40);
                self.world.restore(&caller, count);
            }
            0 => {
                let tier =
                    Some(rng.usize(..policy.tiers.len())).filter(|&tier| policy.tiers[tier].name.is_some());
                caller.user = caller.user.filter(|_| rng.bool());
                let names_tier = may_reset && (has_periods || caller.locking == Locking::AtOnce);
                self.world.ask(&caller, Command::Reset(tier.filter(|_| names_tier)));
            }
            1 if policy.lockout.is_some() && rng.bool() => {
                let block = Command::Block { span: Millis(rng.u64(100..3000)), claims: caller.claims(1) };
                self.world.ask(&Caller { user: None, ..caller }, block);
            }
            2 => _ = self.world.charge(&caller, charge),
            3 => _ = self.world.ask(&caller, Command::Usage { claims: caller.claims(0), at: None }),
            4..9 => _ = self.world.ask(&caller, Command::Peek(caller.claims(cost))),
            // The odd clients have no waiters, whose tries would keep what is remembered fresh.
            9..40 if caller.client.ends_with(['0', '2', '4', '6', '8']) => {
                let may_be_endless = !is_flood && policy.tiers.iter().all(|tier| tier.window <= Millis(5000));
                let timeout = match rng.u8(..10) {
                    0 => Micros::ZERO,
                    1 if may_be_endless => Micros::MAX,
                    _ => Micros(rng.u64(..4_000_000) >> rng.u8(..6)),
                };
                let leaves_at =
                    (rng.u8(..6) == 0).then(|| now + Micros(rng.u64(..1_000_000) >> rng.u8(..12)));
                caller.priority = WaitPriority::VARIANTS.get(rng.usize(..8)).copied().unwrap_or_default();
                let ticket = self.world.wait(&caller, cost, timeout);
                self.later[caller.process].extend(leaves_at.map(|at| (at, Later::Leave(ticket))));
            }
            _ => _ = self.world.consume(&caller, cost),
        }
    }

    /// What an operator does, through any process, and the flush that a timer in JS starts.
    fn draw_action(&mut self, process: usize) {
        let rng = &mut self.world.rng;
        let (client, caller) = (rng.u64(..RULED_CLIENTS), rng.choice(&self.callers).unwrap());
        let (scope, tier) = (&caller.limiter.scope, rng.usize(..caller.max.len()));
        let ban = ban_of(client, Millis(if rng.u8(..3) == 0 { 0 } else { rng.u64(100..2000) }));
        let limiter = Some(scope.name.text.clone());
        let action = match rng.u8(..12) {
            0 => Action::AddRule { rule: ban },
            1 | 2 => Action::AddRule { rule: NewRule { kind: "exempt".into(), limiter, ..ban } },
            3..6 => {
                let max = Some(if rng.bool() { caller.max[tier].div_ceil(2) } else { caller.max[tier] * 3 });
                let tier = &scope.policy.tiers[tier];
                let tier = tier.name.clone().or_else(|| Some(tier.label()));
                Action::AddRule { rule: NewRule { kind: "override".into(), limiter, tier, max, ..ban } }
            }
            6..10 => {
                let added = self
                    .world
                    .results
                    .iter()
                    .rev()
                    .flatten()
                    .flatten()
                    .filter_map(|added| added["rule"]["id"].as_str());
                let Some(id) = rng.choice(added.take(4).collect::<Vec<_>>()) else { return };
                Action::RemoveRule { id: id.into(), author_json: None }
            }
            10 => Action::ListRules { about: None },
            _ => Action::FlushActivity,
        };
        self.world.start(process, action);
    }

    /// Ends each admission's work after a while, and settles some.
    fn follow_up(&mut self, process: usize) {
        let (world, later) = (&mut self.world, &mut self.later[process]);
        for answer in std::mem::take(&mut world.processes[process].answers) {
            let (request, rng) = (&world.oracle.commands[answer.ticket].request, &mut world.rng);
            if !answer.yes || !matches!(request.command, Command::Acquire(..)) {
                continue;
            }
            let ends = world.now + Micros(rng.u64(..2_000_000) >> rng.u8(..8));
            if answer.hold != 0 {
                later.push((ends, Later::Release(answer.clone())));
            }
            if request.reserves {
                later.push((ends, Later::Settle(answer.clone(), rng.choice([0, 1, 2, 12]).unwrap())));
            }
            if request.locking.is_provisional() && answer.source != Some(Source::Rule) {
                later.push((ends, Later::Confirm(answer, !request.reserves && rng.bool())));
            } else if !request.reserves && rng.u8(..8) == 0 {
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
                    world.confirm(answer.ticket, !is_refunded);
                }
            }
        }
    }

    /// Traffic comes as a trickle, in bursts, and now and then not at all.
    fn run_for(&mut self, span: Micros, with_faults: bool) {
        let end = self.world.now + span;
        while self.world.now < end {
            let (now, rng) = (self.world.now, &mut self.world.rng);
            let process = rng.usize(..self.later.len());
            let (count, clients) = match rng.u16(..2000) {
                _ if (now.0 / QUIET_FOR.0 + process as u64).is_multiple_of(5) => (0, 0),
                0 if with_faults => (8000, rng.choice([2, 5000]).unwrap()),
                1..40 => (100, 50),
                _ => (2, 12),
            };
            if now >= self.world.processes[process].stalled_until {
                for _ in 0..count {
                    let (caller, repeats) =
                        (self.draw_caller(process, clients), count == 2 && self.world.rng.u8(..8) == 0);
                    (0..if repeats { 9 } else { 1 })
                        .for_each(|_| self.draw_command(caller.clone(), count > 100));
                }
                (self.world.rng.u8(..40) == 0).then(|| self.draw_action(process));
                self.follow_up(process);
            }
            let pause = if with_faults && self.world.rng.u16(..600) == 0 { 1_500_000 } else { 16_000 };
            let pause = Micros(self.world.rng.u64(..pause) >> (self.world.rng.u8(..4) / 3 * 4));
            self.world.run_for(pause);
            if with_faults && self.world.rng.u8(..28) == 0 {
                self.world.draw_fault();
            }
        }
    }

    fn survivors(&self) -> Vec<usize> {
        (0..self.later.len()).filter(|&process| !self.world.processes[process].is_dead()).collect()
    }

    /// Asks for nothing new, until every waiter is served and all work has ended.
    fn drain(&mut self) {
        let (end, survivors) = (self.world.now + SERVED_WITHIN, self.survivors());
        loop {
            survivors.iter().for_each(|&process| self.follow_up(process));
            let is_idle = |&process: &usize| {
                self.later[process].is_empty() && self.world.processes[process].answers.is_empty()
            };
            if survivors.iter().all(is_idle) && self.world.oracle.is_all_answered() {
                return;
            }
            assert!(self.world.now < end, "invariant 11: a waiter is never served");
            self.world.run_for(Micros(50_000));
        }
    }

    /// Waiters keep a copy of the rules fresh. Now that there are none, each process meets a new ban with a stale copy.
    fn ban_while_quiet(&mut self) {
        self.world.start(0, Action::AddRule { rule: ban_of(RULED_CLIENTS, Millis::ZERO) });
        self.world.run_for(QUIET_FOR * 2);
        for process in self.survivors() {
            let caller = Caller { client: RULED_CLIENTS.to_string().into(), ..self.draw_caller(process, 1) };
            self.world.consume(&caller, 1);
        }
    }

    /// With a trickle of traffic the processes put back the rules that Redis has lost. A process checks an account whenever it uses it,
    /// so each reads those that have lost something. Then they write their activity.
    fn wind_down(&mut self) {
        let (survivors, caller) = (self.survivors(), &self.callers[0]);
        let (world, pause) = (&mut self.world, Micros(500_000));
        for _ in 0..PUT_BACK_WITHIN.0 / pause.0 {
            survivors.iter().for_each(|&process| {
                _ = world.ask(&caller.on(process).by(0), Command::Peek(caller.claims(1)))
            });
            world.run_for(pause);
        }
        world.oracle.require_rules_put_back();
        for tickets in world.oracle.users_of_lost_accounts().chunks(READ_AT_ONCE) {
            for &(ticket, process) in tickets {
                let caller = world.callers[ticket].on(process);
                world.ask(&caller, Command::Usage { claims: caller.claims(0), at: None });
            }
            world.run_for(Micros(20_000));
        }
        survivors.iter().for_each(|&process| _ = world.start(process, Action::FlushActivity));
        world.run_for(pause * 8);
        let report = world.start(0, Action::ReadActivity { since_ms: Millis(3_600_000), limiter: None });
        world.finish();
        world.oracle.judge_activity(
            world.results[report].as_ref().and_then(|result| result.as_ref().ok()).expect("it is read"),
        );
    }
}

/// Returns how many commands it has run. One seed in seven has no faults.
fn simulate(seed: u64) -> u64 {
    let mut world = World::drawn(seed);

    let (callers, later) =
        (draw_callers(&mut world.rng), world.processes.iter().map(|_| Vec::new()).collect());
    let mut run = Run { world, callers, later };
    run.run_for(Micros(500_000), false);
    run.run_for(FAULTS_FOR, !seed.is_multiple_of(7));
    let recovered = run.world.heal();
    run.world.oracle.counts_from = Some(recovered);
    run.run_for(recovered + Micros(500_000) - run.world.now, false);
    run.drain();
    run.ban_while_quiet();
    run.drain();
    run.wind_down();
    run.world.callers.len() as u64
}

#[test]
fn the_invariants_hold_in_rare_orders_of_events() {
    let seeds = [
        1051, // The version is evicted before a first read.
        1179, // An override changes during a try.
        1219, // The version is evicted between two rewrites.
        265,  // A refusal makes no account, and has another anchor than the first admission.
        826,  // A waiter's admission goes to an earlier one, in a log.
        1119, // A later check's units could pass for a charge whose reply was lost.
        1539, // An account is put back from before an upgrade, and then from after it.
        2538, // Only the reply to an estimate's charge shows that a refusal is over.
        3030, // A read shows an upgrade that is not stored, and the writer then frees its marks.
        3917, // A waiter leaves as a read of the rules ends.
        4349, // An earlier sight of an account has later bounds.
        4741, // Work from before an upgrade is written after it, and then refunded.
        5520, // A waiter's last try shows room in time.
        5815, // A repair moves the start of a job's period.
        6018, // A waiter's try is refused for its own process's share, and a higher priority has come meanwhile.
        2578, // A lock is sent back, and an attempt has been admitted meanwhile.
        2785, // Two resets and an admission fall in one millisecond.
        7364, // A waiter runs out of time just after another's admission, under a lockout with steps.
        1009, // A job's change is sent again, and lands after the next one.
        2050, // A charge is dated a millisecond after the reset that follows it.
    ];
    seeds.into_iter().for_each(|seed| _ = simulate(seed));
}

/// `SIM_SEED` alone runs one seed, and prints all that led to a failure. `SIM_COMMANDS` runs seeds, from that one on, until so
/// many commands have run. It uses `SIM_THREADS` threads, or else every core.
#[test]
fn the_invariants_hold_under_random_faults() {
    let (first, wanted) = (setting("SIM_SEED"), setting("SIM_COMMANDS"));
    if let (Some(seed), None) = (first, wanted) {
        return println!("{} commands", simulate(seed));
    }
    let cores = || std::thread::available_parallelism().map_or(1, |cores| cores.get() as u64);
    let threads = setting("SIM_THREADS").unwrap_or_else(|| if wanted.is_some() { cores() } else { 1 });
    let (next, commands, failed) =
        (AtomicU64::new(first.unwrap_or(0)), AtomicU64::new(0), Mutex::new(BTreeSet::new()));
    let run_seeds = || {
        while commands.load(Relaxed) < wanted.unwrap_or(USUAL_COMMANDS) {
            let seed = next.fetch_add(1, Relaxed);
            // A seed that fails counts as a short one, so that the run ends.
            let count = catch_unwind(|| simulate(seed)).unwrap_or_else(|_| {
                println!("SIM_SEED={seed} has failed");
                failed.lock().unwrap().insert(seed);
                5000
            });
            commands.fetch_add(count, Relaxed);
        }
    };
    std::thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(run_seeds)));
    println!("{commands:?} commands from seeds {} to {}", first.unwrap_or(0), next.into_inner() - 1);
    assert_eq!(failed.into_inner().unwrap(), BTreeSet::new(), "these seeds have failed");
}

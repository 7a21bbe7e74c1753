//! Traffic and faults, drawn from a seed.

use super::process::receipt;
use super::servers::{Health, RANGES, SERVERS};
use super::world::World;
use crate::clock::{Micros, Millis};
use crate::command::{Command, Limiter, OnRefusal, OnStoreError, Part, Request, Settlement};
use crate::key::Subject;
use crate::policy::{Claim, Policy};
use crate::store::memory::Memory;
use crate::store::redis::settings::Topology;
use crate::testing::{leasing, limiter};
use std::sync::Arc;

const PROCESSES: usize = 2;
const TTL: Millis = Millis(1500);
const FAULTS_FOR: Micros = Micros(8_000_000);
/// docs/failures.md promises that counting resumes within this, and the round trips that it takes to connect.
const RECOVERY: Micros = Micros(2_000_000);

#[derive(Debug)]
enum Fault {
    Delay(Micros),
    Drop,
    Silence,
    Become(Health),
    Restart,
    FailOver { to: usize },
    Move { range: usize, to: usize },
    HalfMove { range: usize, to: usize },
    FlushScripts,
    Stall { process: usize, span: Micros },
}

struct Run {
    world: World,
    limiters: Vec<Arc<Limiter>>,
    resets: [u64; PROCESSES],
    /// For each ticket, how many resets its process had asked for.
    resets_before: Vec<u64>,
    clients: Vec<String>,
    /// Each process's renewals and releases, with when they are due.
    later: [Vec<(Micros, Request, Option<usize>)>; PROCESSES],
}

impl Run {
    fn new(seed: u64) -> Self {
        let topology = [Topology::Single, Topology::Cluster, Topology::Sentinel("main".into())]
            [seed as usize % 3]
            .clone();
        let (distance, timeout) =
            [(100, 250), (100, 50), (2000, 250), (30_000, 250), (150_000, 1000)][seed as usize / 3 % 5];
        let mut world = World::new(seed, topology, PROCESSES, Micros(distance), Millis(timeout));
        world.oracle.skew = Millis(world.rng.u64(..3000));
        let limiters = [
            ("2s", OnStoreError::Local),
            ("1m", OnStoreError::Allow),
            ("1s+1m.sw+lock3s", OnStoreError::Local),
            ("5s.sl", OnStoreError::Allow),
            ("3s.tb", OnStoreError::Deny),
            ("concurrent", OnStoreError::Local),
            ("4s+4s@user", OnStoreError::Allow),
        ];
        let limiters = limiters.map(|(label, on_error)| {
            let mut policy = Policy::from_label(label).unwrap();
            policy.tiers.iter_mut().filter(|tier| tier.is_concurrent()).for_each(|tier| tier.window = TTL);
            limiter(policy, on_error)
        });
        let limiters =
            limiters.into_iter().chain(["700ms", "3s+1m+manual", "2s+lock1s"].map(leasing)).collect();
        Self {
            world,
            limiters,
            resets: [0; PROCESSES],
            resets_before: Vec::new(),
            clients: Vec::new(),
            later: Default::default(),
        }
    }

    fn ask(&mut self, process: usize, client: &str, request: Request, settles: Option<usize>) {
        self.resets_before.push(self.resets[process]);
        self.clients.push(client.into());
        self.world.ask_as(process, client, request, settles);
    }

    fn draw_command(&mut self, process: usize, clients: u64) {
        let rng = &mut self.world.rng;
        let limiter = rng.choice(&self.limiters).unwrap().clone();
        let client = if limiter.leases { 0 } else { rng.u64(..clients) }.to_string();
        let (policy, cost) = (
            &limiter.scope.policy,
            if limiter.scope.policy.tiers[0].is_concurrent() { 1 } else { rng.u64(..4) },
        );
        let claims = policy
            .tiers
            .iter()
            .map(|tier| Claim {
                cost,
                max: if limiter.leases {
                    tier.window.0 / if policy.lockout > Some(Millis::ZERO) { 32 } else { 8 }
                } else if tier.is_whole_rate() {
                    8
                } else {
                    3
                },
            })
            .collect();
        let command = match rng.u8(..100) {
            0 if rng.bool() => {
                self.resets[process] += 1;
                Command::Reset { number: self.resets[process] }
            }
            1 if policy.lockout.is_some() => Command::Block { span: Millis(rng.u64(100..5000)), claims },
            2..8 => Command::Peek(claims),
            8 => Command::Acquire(claims, OnRefusal::SleepAgain),
            _ => Command::Acquire(claims, OnRefusal::Lock),
        };
        let (id, user) =
            (limiter.scope.identify(Subject::Text(client.as_bytes())), [b'=', rng.u8(b'a'..b'd')]);
        let mut request = Request::new(0, limiter.clone(), id, command);
        if policy.tiers[0].is_concurrent() && matches!(request.command, Command::Acquire(..)) {
            request.hold = rng.u64(1..);
        }
        if policy.tiers.last().unwrap().per.is_some() && (!request.command.claims().is_empty() || rng.bool())
        {
            request.parts = Some(
                [None, Some(Part { id: limiter.scope.identify_part(id, 1, &user), text: user[..].into() })]
                    .into(),
            );
        }
        self.ask(process, &client, request, None);
    }

    /// Settles some admissions, and renews each hold or releases it, as JS would.
    fn follow_up(&mut self, process: usize) {
        let now = self.world.now;
        for answer in std::mem::take(&mut self.world.processes[process].answers) {
            let (request, rng) = (&self.world.oracle.records[answer.ticket].request, &mut self.world.rng);
            let is_admission = answer.yes && matches!(request.command, Command::Acquire(..));
            let (delay, command) = match request.command {
                Command::Release if !answer.yes => (250_000, Command::Release),
                Command::Acquire(..) | Command::Renew
                    if request.hold != 0 && (is_admission || request.command == Command::Renew) =>
                {
                    (rng.u64(..500_000), if rng.bool() { Command::Renew } else { Command::Release })
                }
                _ if is_admission && rng.u8(..8) == 0 => {
                    let receipt = receipt(request, &answer, self.resets_before[answer.ticket]);
                    let cost = rng.choice([0, 0, 12]).unwrap();
                    let claims =
                        request.command.claims().iter().map(|claim| Claim { cost, ..*claim }).collect();
                    (0, Command::Settle(Box::new(Settlement { claims, receipt })))
                }
                _ => continue,
            };
            self.later[process].push((
                now + Micros(delay),
                Request { command, ..request.clone() },
                Some(answer.ticket),
            ));
        }
        for (_, request, settles) in
            self.later[process].extract_if(.., |(due, ..)| *due <= now).collect::<Vec<_>>()
        {
            self.ask(process, &self.clients[request.ticket as usize].clone(), request, settles);
        }
    }

    fn draw_fault(&mut self) {
        let (timeout, world) = (self.world.settings.timing.timeout.0, &mut self.world);
        let (rng, topology) = (&mut world.rng, &world.servers.topology);
        let (range, to) = (rng.usize(..RANGES), rng.usize(..SERVERS));
        let server = if rng.u8(..4) == 0 { to } else { world.servers.ranges[range].0 };
        let fault = match rng.u8(..16) {
            0 => Fault::Delay(Micros(rng.u64(..timeout * 2))),
            1 => Fault::Delay(Micros(rng.u64(..timeout / 2))),
            2 => Fault::Drop,
            3 => Fault::Silence,
            4 => Fault::Become(
                rng.choice([Health::Stopped, Health::BlackHole, Health::RefusesWrites]).unwrap(),
            ),
            5 => Fault::Restart,
            6 if *topology != Topology::Single => Fault::FailOver { to },
            7 if *topology == Topology::Cluster => Fault::Move { range, to },
            8 if *topology == Topology::Cluster => Fault::HalfMove { range, to },
            9 => Fault::FlushScripts,
            10 => Fault::Stall {
                process: to % PROCESSES,
                span: Micros(rng.u64(1000..timeout * 4) >> rng.u8(..4)),
            },
            _ => Fault::Become(Health::Well),
        };
        world.note(format!("server {server}: {fault:?}"));
        inject(world, server, fault);
    }

    /// Traffic comes as a trickle, in bursts, and now and then not at all.
    fn run_for(&mut self, span: Micros, with_faults: bool) {
        let end = self.world.now + span;
        while self.world.now < end {
            let process = self.world.rng.usize(..PROCESSES);
            if self.world.now >= self.world.processes[process].stalled_until {
                let (count, clients) = match self.world.rng.u16(..2000) {
                    0 if with_faults => (8000, self.world.rng.choice([2, 5000]).unwrap()),
                    1..40 => (100, 50),
                    _ => (2, 12),
                };
                (0..count).for_each(|_| self.draw_command(process, clients));
                self.follow_up(process);
            }
            let pause = if with_faults && self.world.rng.u16(..600) == 0 { 1_500_000 } else { 16_000 };
            let pause = Micros(self.world.rng.u64(..pause));
            self.world.run_for(pause);
            if with_faults && self.world.rng.u8(..25) == 0 {
                self.draw_fault();
            }
        }
    }
}

fn inject(world: &mut World, server: usize, fault: Fault) {
    let state = &mut world.servers.each[server];
    match fault {
        Fault::Delay(delay) => state.delay = delay,
        Fault::Drop => world.cut(server, false),
        Fault::Silence => world.cut(server, true),
        Fault::Become(health) => {
            (state.health, state.delay) = (health, Micros::ZERO);
            if health == Health::Stopped {
                world.cut(server, false);
            }
        }
        Fault::Restart => {
            (state.has_script, world.servers.counters) = (false, Memory::new(100_000));
            world.oracle.wiped();
            world.cut(server, false);
        }
        Fault::FailOver { to } => {
            world
                .servers
                .ranges
                .iter_mut()
                .filter(|range| range.0 == server)
                .for_each(|range| *range = (to, None));
            world.servers.stale_sentinel = world.rng.bool().then_some(server);
        }
        Fault::Move { range, to } => world.servers.ranges[range] = (to, None),
        Fault::HalfMove { range, to } => {
            world.servers.ranges[range].1 = Some(to).filter(|to| *to != world.servers.ranges[range].0)
        }
        Fault::FlushScripts => state.has_script = false,
        Fault::Stall { process, span } => world.stall(process, span),
    }
}

/// Returns how many commands it ran.
fn simulate(seed: u64) -> usize {
    let mut run = Run::new(seed);
    run.run_for(Micros(500_000), false);
    run.run_for(FAULTS_FOR, true);
    run.world.note("the faults stop".into());
    for server in 0..SERVERS {
        inject(&mut run.world, server, Fault::Become(Health::Well));
    }
    run.world.servers.ranges.iter_mut().for_each(|range| *range = (range.1.unwrap_or(range.0), None));
    let awake =
        run.world.processes.iter().map(|process| process.stalled_until).fold(run.world.now, Micros::max);
    let recovered = awake + RECOVERY + run.world.distance * 4;
    run.world.oracle.counts_from = Some(recovered);
    run.run_for(recovered + Micros(500_000) - run.world.now, false);
    run.world.finish();
    run.world.oracle.records.len()
}

/// `SIM_COMMANDS` runs seeds until that many commands have run. `SIM_SEED` is the first seed.
#[test]
fn the_invariants_hold_under_random_faults() {
    let setting = |name: &str| std::env::var(name).ok().map(|text| text.parse::<usize>().expect(name));
    let first = setting("SIM_SEED");
    let wanted = setting("SIM_COMMANDS").unwrap_or(if first.is_some() { 1 } else { 500_000 });
    let (mut seeds, mut commands) = (0, 0);
    while commands < wanted {
        if std::env::var("SURVEY").is_ok() {
            println!("SEED {}", first.unwrap_or(0) + seeds);
        } // SURVEY
        commands += simulate((first.unwrap_or(0) + seeds) as u64);
        seeds += 1;
    }
    println!("{commands} commands from {seeds} seeds");
}

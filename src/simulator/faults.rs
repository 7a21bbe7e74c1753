//! Set-ups and faults, drawn from a seed.

use super::servers::{Health, RANGES, SERVERS};
use super::world::World;
use crate::clock::{Micros, Millis};
use crate::store::redis::settings::Topology;

/// These never die. Every other seed has one more, which may.
const SURVIVORS: usize = 3;
/// docs/reference/outages.md promises that counting resumes within this, and the round trips that it takes to connect.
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
    Die,
}

impl World {
    pub fn drawn(seed: u64) -> Self {
        let topology = [Topology::Single, Topology::Cluster, Topology::Sentinel("main".into())]
            [seed as usize % 3]
            .clone();
        let (distance, timeout) =
            [(100, 250), (100, 50), (2000, 250), (30_000, 250), (150_000, 1000)][seed as usize / 3 % 5];
        let processes = SURVIVORS + seed as usize % 2;
        let mut world = World::new(seed, topology, processes, Micros(distance), Millis(timeout));
        world.oracle.skew = Millis(world.rng.u64(..3000));
        world
    }

    pub fn draw_fault(&mut self, may_lose_data: bool) {
        let (timeout, world) = (self.settings.timing.timeout.0, self);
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
            5 if may_lose_data => Fault::Restart,
            6 if *topology != Topology::Single => Fault::FailOver { to },
            7 if *topology == Topology::Cluster => Fault::Move { range, to },
            8 if *topology == Topology::Cluster => Fault::HalfMove { range, to },
            9 => Fault::FlushScripts,
            10 => Fault::Stall {
                process: to % world.processes.len(),
                span: Micros(rng.u64(1000..timeout * 4) >> rng.u8(..4)),
            },
            11 if world.processes.len() > SURVIVORS && rng.u8(..3) == 0 => Fault::Die,
            _ => Fault::Become(Health::Well),
        };
        world.note(format!("server {server}: {fault:?}"));
        inject(world, server, fault);
    }

    /// Ends all faults, and gives the time by which counting must have resumed.
    pub fn heal(&mut self) -> Micros {
        self.note("the faults stop".into());
        for server in 0..SERVERS {
            inject(self, server, Fault::Become(Health::Well));
        }
        self.servers.ranges.iter_mut().for_each(|range| *range = (range.1.unwrap_or(range.0), None));
        let awake = self
            .processes
            .iter()
            .map(|process| process.stalled_until)
            .filter(|until| *until != Micros::MAX)
            .fold(self.now, Micros::max);
        awake + RECOVERY + self.distance * 4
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
        Fault::Restart => world.restart(server),
        Fault::Die => world.kill(SURVIVORS),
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

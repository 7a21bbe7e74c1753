//! Set-ups and faults, drawn from a seed.

use super::data::{Evicted, RANGES, range_of};
use super::ledger_link::LedgerCondition;
use super::servers::{Condition, SERVERS, slot_of_call};
use super::world::World;
use crate::clock::{Micros, Millis};
use crate::store::call::Operation;
use crate::store::redis::settings::Topology;
use crate::store::rules::RulesOperation;

/// These never die. Every other seed has one more, which may.
const SURVIVORS: usize = 3;
/// The docs promise that counting resumes within this, and the round trips that it takes to connect.
const RECOVERY: Micros = Micros(2_000_000);

#[derive(Debug)]
enum Mishap {
    Delay(Micros),
    Drop,
    Silence,
    Become(Condition),
    Restart,
    /// The new primary lacks what was written in the last `lag`.
    FailOver {
        to: usize,
        lag: Millis,
    },
    /// Behind a proxy, which keeps its connections.
    LoseShard {
        range: usize,
        lag: Millis,
    },
    /// The keys of whoever last wrote to the range.
    Evict {
        range: usize,
    },
    EvictRules(Evicted),
    Move {
        range: usize,
        to: usize,
    },
    HalfMove {
        range: usize,
        to: usize,
    },
    FlushScripts,
    Stall {
        process: usize,
        span: Micros,
    },
    Die,
    Ledger(LedgerCondition),
}

impl World {
    /// Its processes follow the rules and record activity, as they do by default. One seed in three has a ledger.
    pub fn drawn(seed: u64) -> Self {
        let (layout, rest) = (seed as usize % 4, seed as usize / 4);
        let topologies =
            [Topology::Single, Topology::Cluster, Topology::Sentinel("main".into()), Topology::Single];
        let (distance, timeout) =
            [(100, 250), (100, 50), (2000, 250), (30_000, 250), (150_000, 1000)][rest % 5];
        let mut world = World::new(
            seed,
            topologies[layout].clone(),
            SURVIVORS + rest % 2,
            Micros(distance),
            Millis(timeout),
        );
        (world.servers.is_proxy, world.oracle.skew) = (layout == 3, Millis(world.rng.u64(..3000)));
        world.busy_for = Micros(1500);
        for process in &mut world.processes {
            process.backend.share_rules(true);
            process.backend.engine.count_activity(false);
        }
        if seed % 3 == 1 {
            world.add_ledger();
        }
        world
    }

    pub fn draw_fault(&mut self) {
        let (timeout, rng, topology) =
            (self.settings.timing.timeout.0, &mut self.rng, &self.servers.topology);
        let (range, to, lag) =
            (rng.usize(..RANGES), rng.usize(..SERVERS), Millis(rng.u64(..3000) >> rng.u8(..8)));
        let server = if rng.u8(..4) == 0 { to } else { self.servers.ranges[range].0 };
        let unwell = [Condition::Stopped, Condition::BlackHole, Condition::RefusesWrites, Condition::Full];
        let mishap = match rng.u8(..18) {
            0 => Mishap::Delay(Micros(rng.u64(..timeout * 2))),
            1 => Mishap::Delay(Micros(rng.u64(..timeout / 2))),
            2 => Mishap::Drop,
            3 => Mishap::Silence,
            4 => Mishap::Become(unwell[rng.usize(..unwell.len())]),
            5 => Mishap::Restart,
            6 if self.servers.is_proxy => {
                Mishap::LoseShard { range, lag: if rng.bool() { lag } else { Millis::MAX } }
            }
            6 if *topology != Topology::Single => Mishap::FailOver { to, lag },
            7 if *topology == Topology::Cluster => Mishap::Move { range, to },
            8 if *topology == Topology::Cluster => Mishap::HalfMove { range, to },
            9 => Mishap::FlushScripts,
            10 => Mishap::Stall {
                process: to % self.processes.len(),
                span: Micros(rng.u64(1000..timeout * 4) >> rng.u8(..4)),
            },
            11 if self.processes.len() > SURVIVORS && rng.u8(..3) == 0 => Mishap::Die,
            12 => Mishap::Evict { range },
            13 => {
                Mishap::EvictRules([Evicted::Version, Evicted::List, Evicted::ListAndChanges][rng.usize(..3)])
            }
            14 if self.ledger.is_some() => {
                use LedgerCondition::{Down, LosesReplies, Slow, Well};
                Mishap::Ledger([Well, Well, Slow, Down, LosesReplies][rng.usize(..5)])
            }
            _ => Mishap::Become(Condition::Well),
        };
        self.note(None, format_args!("server {server}: {mishap:?}"));
        self.inject(server, mishap);
    }

    /// Ends all faults, and gives the time by which counting must have resumed.
    pub fn heal(&mut self) -> Micros {
        self.note(None, format_args!("the faults stop"));
        (0..SERVERS).for_each(|server| self.inject(server, Mishap::Become(Condition::Well)));
        self.inject(0, Mishap::Ledger(LedgerCondition::Well));
        self.servers.ranges.iter_mut().for_each(|range| *range = (range.1.unwrap_or(range.0), None));
        let alive = self.processes.iter().filter(|process| !process.is_dead());
        self.recovered_from(alive.map(|process| process.stalled_until).fold(self.now, Micros::max))
    }

    /// By when counting must have resumed, after a fault that lasted or was unnoticed until `time`.
    pub fn recovered_from(&self, time: Micros) -> Micros {
        time + RECOVERY + self.distance * 4
    }

    /// The server comes back at once, with no data.
    pub fn restart(&mut self, server: usize) {
        self.servers.each[server].has_script = false;
        self.lose_last_writes(|(owner, _)| owner == server, Millis::MAX);
        self.cut(server, false);
    }

    /// Loses what was written in the last `lag` to the chosen ranges. Each is given by its primary and its number.
    fn lose_last_writes(&mut self, is_chosen: impl Fn((usize, usize)) -> bool, lag: Millis) {
        let (since, data) = (self.oracle.time().saturating_sub(lag), &mut self.servers.data);
        for range in (0..RANGES).filter(|&range| is_chosen((self.servers.ranges[range].0, range))) {
            self.oracle.lost(&data.lose(range, |write| write.at >= since), lag == Millis::MAX);
            if range == range_of(slot_of_call(&Operation::Rules(RulesOperation::Read))) {
                data.lose_rules_since(since);
                self.oracle.rules.stored(&data.rules.stored.rules, true, self.now);
            }
            if range == range_of(slot_of_call(&Operation::ReadActivityIndex)) {
                data.lose_activity();
                self.oracle.may_lack_activity = true;
            }
        }
    }

    fn inject(&mut self, server: usize, mishap: Mishap) {
        let state = &mut self.servers.each[server];
        match mishap {
            Mishap::Delay(delay) => state.delay = delay,
            Mishap::Drop => self.cut(server, false),
            Mishap::Silence => self.cut(server, true),
            Mishap::Become(condition) => {
                (state.condition, state.delay) = (condition, Micros::ZERO);
                if condition == Condition::Stopped {
                    self.cut(server, false);
                }
            }
            Mishap::Restart => self.restart(server),
            Mishap::FailOver { to, lag } => {
                self.lose_last_writes(|(owner, _)| owner == server && to != server, lag);
                self.servers
                    .ranges
                    .iter_mut()
                    .filter(|range| range.0 == server)
                    .for_each(|range| *range = (to, None));
                self.servers.stale_sentinel = self.rng.bool().then_some(server);
            }
            Mishap::LoseShard { range, lag } => self.lose_last_writes(|(_, each)| each == range, lag),
            Mishap::Evict { range } => {
                if let Some(latest) = self.servers.data.latest_write(range) {
                    self.oracle.lost(
                        &self.servers.data.lose(range, |write| write.request.client == latest.client),
                        true,
                    );
                }
            }
            Mishap::EvictRules(evicted) => {
                self.servers.data.evict_rules(evicted, self.oracle.time());
                self.oracle.rules.stored(&self.servers.data.rules.stored.rules, true, self.now);
            }
            Mishap::Move { range, to } => self.servers.ranges[range] = (to, None),
            Mishap::HalfMove { range, to } => {
                self.servers.ranges[range].1 = Some(to).filter(|to| *to != self.servers.ranges[range].0)
            }
            Mishap::FlushScripts => state.has_script = false,
            Mishap::Stall { process, span } => self.stall(process, span),
            Mishap::Die => self.kill(SURVIVORS),
            Mishap::Ledger(condition) => {
                self.ledger.iter_mut().for_each(|ledger| ledger.condition = condition)
            }
        }
    }
}

//! The twin of algorithm/turns.lua, which explains the rules.

use super::side_key;
use crate::algorithm::Algorithm;
use crate::clock::Millis;
use crate::command::{Placing, Request, Turn, WaitPriority};
use crate::decision::Place;
use std::cmp::Ordering;
use std::collections::HashMap;

const SLACK: i64 = 4;
const PATIENCE: Millis = Millis(100);

/// One process's place in one line.
#[derive(Clone, Default)]
struct TurnEntry {
    process: u64,
    lapses: Millis,
    since: Millis,
    priority: WaitPriority,
    turns: i64,
    waiting: i64,
    /// What its first waiter costs in each tier.
    costs: Vec<i64>,
    is_passed: bool,
}

struct TurnLine {
    key: Vec<u8>,
    tiers: Vec<usize>,
    own: TurnEntry,
    others: Vec<TurnEntry>,
    is_stored: bool,
}

/// By key. No test has enough processes to fill a line.
#[derive(Default)]
pub struct Lines(HashMap<Vec<u8>, Vec<TurnEntry>>);

fn costs(request: &Request) -> Vec<i64> {
    request.command.claims().iter().map(|claim| claim.cost as i64).collect()
}

impl TurnLine {
    fn join(&mut self, now: Millis) {
        let equals = || self.others.iter().filter(|other| other.priority == self.own.priority);
        let most = equals().map(|other| other.turns).max().unwrap_or(0);
        let least = equals().filter(|other| other.waiting > 0).map(|other| other.turns).min();
        (self.own.turns, self.own.since) = (self.own.turns.max(least.unwrap_or(most)), now);
    }

    /// The tier, if any, that has no room for this process's check number `n` beside what it keeps for others.
    fn keeper(&self, costs: &[i64], rooms: &[i64], n: i64, now: Millis) -> Option<usize> {
        self.tiers.iter().copied().find(|&tier| {
            let kept_for = |other: &TurnEntry| {
                let slack = if now < other.since + PATIENCE { SLACK } else { 0 };
                let lag = match other.priority.cmp(&self.own.priority) {
                    Ordering::Less => other.waiting,
                    Ordering::Equal => self.own.turns + n - 1 - other.turns - slack,
                    Ordering::Greater => 0,
                };
                lag.clamp(0, other.waiting) * other.costs[tier]
            };
            let kept: i64 = self.others.iter().filter(|other| !other.is_passed).map(kept_for).sum();
            costs[tier] > 0 && rooms[tier] - n * costs[tier] < kept
        })
    }

    fn report(&self, is_kept: bool, now: Millis) -> Place {
        let moved = self.others.iter().map(|other| other.since).fold(self.own.since, Millis::max);
        Place {
            is_kept,
            waiting: self.own.waiting as u64,
            turns: self.own.turns as u64,
            others: self.others.len() as u64,
            ahead: self
                .others
                .iter()
                .filter(|other| {
                    other.waiting > 0 && (other.priority, other.turns) < (self.own.priority, self.own.turns)
                })
                .count() as u64,
            quiet_for: now.saturating_sub(moved),
        }
    }
}

impl Lines {
    fn read(&self, request: &Request, tiers: Vec<usize>, named: Millis, now: Millis) -> TurnLine {
        let key = side_key(request, usize::from(request.has_marker()) + tiers[0], named);
        let mut others: Vec<_> =
            self.0.get(&key).into_iter().flatten().filter(|entry| entry.lapses > now).cloned().collect();
        let is_stored = !others.is_empty();
        let own = others.extract_if(.., |entry| entry.process == request.process).next();
        let priority = request.command.turn().expect("only such a command has a line").priority;
        let own = own.filter(|own| own.priority == priority);
        let own = own.unwrap_or(TurnEntry {
            process: request.process,
            since: now,
            priority,
            ..TurnEntry::default()
        });
        TurnLine { key, tiers, own, others, is_stored }
    }

    fn write(&mut self, line: &mut TurnLine, request: &Request, lapses: Millis, waiting: u64) {
        (line.own.lapses, line.own.waiting, line.own.costs) = (lapses, waiting as i64, costs(request));
        if line.others.is_empty() && waiting == 0 {
            self.0.remove(&line.key);
        } else {
            self.0.insert(line.key.clone(), line.others.iter().chain([&line.own]).cloned().collect());
        }
    }

    /// How many of `asked` equal checks have both room and their turn, and the place in each tier's line.
    pub fn take(
        &mut self,
        request: &Request,
        turn: &Turn,
        asked: i64,
        rooms: &[i64],
        is_locked: bool,
        now: Millis,
    ) -> (usize, Box<[Place]>) {
        let (policy, costs) = (request.policy(), costs(request));
        let tiers = 0..costs.len();
        let (parts, whole): (Vec<_>, Vec<_>) =
            tiers.clone().partition(|&tier| policy.tiers[tier].per.is_some());
        let groups = parts.into_iter().map(|tier| vec![tier]).chain((!whole.is_empty()).then_some(whole));
        let mut lines: Vec<_> = groups.map(|tiers| self.read(request, tiers, now, now)).collect();

        let has_room = |n: i64| !is_locked && tiers.clone().all(|tier| rooms[tier] >= n * costs[tier]);
        let (mut granted, mut kept_in) = ((1..=asked).take_while(|&n| has_room(n)).count() as i64, None);
        for line in &mut lines {
            if line.own.waiting == 0 {
                line.join(now);
            }
            for other in &mut line.others {
                other.is_passed = line.tiers.iter().any(|&tier| {
                    matches!(
                        policy.tiers[tier].algorithm,
                        Algorithm::FixedWindow | Algorithm::FirstRequestWindow
                    ) && other.costs[tier] > rooms[tier]
                });
            }
            if let Some((n, tier)) =
                (1..=granted).find_map(|n| Some((n, line.keeper(&costs, rooms, n, now)?)))
            {
                (granted, kept_in) = (n - 1, Some(tier));
            }
        }

        let line_of = |lines: &[TurnLine], tier| lines.iter().position(|line| line.tiers.contains(&tier));
        let is_full = |line: &TurnLine| {
            granted < asked && line.tiers.iter().any(|&tier| rooms[tier] < (granted + 1) * costs[tier])
        };
        let can_fit = policy.terms(request.command.claims()).all(|terms| terms.can_fit());
        let refuser = kept_in.and_then(|tier| line_of(&lines, tier)).or(lines.iter().position(is_full));
        let refuser = refuser.filter(|_| can_fit && !is_locked);

        for (index, line) in lines.iter_mut().enumerate() {
            let is_refuser = refuser == Some(index);
            let waiting = turn.behind[line.tiers[0]] + u64::from(is_refuser && turn.stays);
            if granted > 0 {
                (line.own.turns, line.own.since) = (line.own.turns + granted, now);
                for other in
                    line.others.iter_mut().filter(|other| other.is_passed && other.priority == turn.priority)
                {
                    other.turns = other.turns.max(line.own.turns - 1);
                }
            }
            if (is_refuser || granted > 0) && line.is_stored || is_refuser && waiting > 0 {
                self.write(line, request, now + turn.lasts, waiting);
            }
        }
        let report = |tier| lines[line_of(&lines, tier).unwrap()].report(kept_in == Some(tier), now);
        (granted as usize, tiers.map(report).collect())
    }

    pub fn place(
        &mut self,
        request: &Request,
        Placing { turn, tier, turns, .. }: &Placing,
        named: Millis,
        now: Millis,
    ) {
        let mut line = self.read(request, vec![*tier], named, now);
        if line.is_stored || turn.behind[*tier] > 0 {
            line.own.turns = line.own.turns.max(*turns as i64);
            self.write(&mut line, request, now + turn.lasts, turn.behind[*tier]);
        }
    }
}

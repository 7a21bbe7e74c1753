//! The latest change of each rule. Two sets join rule by rule, which is how a process puts back what Redis has lost.

use super::line::RuleLine;
use crate::clock::{Micros, Millis};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

pub const MOST_RULES: usize = 10_000;
/// How many lifted or ended rules a set keeps. Its `horizon` stands for the older ones.
const MOST_PAST: usize = 1000;
/// A store takes at least this many new rules between two rewrites, if they fit. It also takes this many replacements more.
pub const LEAST_ROOM: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuleChange {
    /// On the store's clock, but always later than the store's previous change.
    pub at: Micros,
    pub is_lift: bool,
    pub line: RuleLine,
}

impl RuleChange {
    pub fn in_force(&self, now: Millis) -> Option<&RuleLine> {
        (!self.is_lift && self.line.ends > now).then_some(&self.line)
    }

    /// For two changes of one slot. An id is added only once, so its lift is the later change whatever the clocks said.
    fn follows(&self, other: &Self) -> bool {
        if self.line.id() == other.line.id() {
            return self.is_lift && !other.is_lift;
        }
        (self.at, self.line.id()) > (other.at, other.line.id())
    }
}

/// What a store lacked, of the rules in force.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct LostChanges {
    pub rules: usize,
    pub lifts: usize,
}

#[derive(Clone, Debug, Default)]
pub struct RuleSet {
    by_slot: BTreeMap<Box<str>, RuleChange>,
    /// A rule that was added by this time and is not in the set has been lifted, or has ended.
    horizon: Micros,
    latest: Micros,
}

impl RuleSet {
    pub fn with_horizon(horizon: Micros) -> Self {
        Self { by_slot: BTreeMap::new(), horizon, latest: horizon }
    }

    pub fn horizon(&self) -> Micros {
        self.horizon
    }

    /// No change is later than this.
    pub fn latest(&self) -> Micros {
        self.latest
    }

    pub fn slot_count(&self) -> usize {
        self.by_slot.len()
    }

    /// Oldest first.
    pub fn changes(&self) -> Vec<&RuleChange> {
        let mut changes: Vec<_> = self.by_slot.values().collect();
        changes.sort_by_key(|change| change.at);
        changes
    }

    /// Oldest first.
    pub fn in_force(&self, now: Millis) -> impl Iterator<Item = &RuleLine> {
        self.changes().into_iter().filter_map(move |change| change.in_force(now))
    }

    pub fn in_slot(&self, slot: &str, now: Millis) -> Option<&RuleLine> {
        self.by_slot.get(slot)?.in_force(now)
    }

    pub fn with_id(&self, id: &str, now: Millis) -> Option<&RuleLine> {
        self.by_slot.values().filter_map(|change| change.in_force(now)).find(|line| line.id() == id)
    }

    /// Makes it the latest change of its slot, and gives the one before.
    pub fn apply(&mut self, change: RuleChange) -> Option<RuleChange> {
        self.latest = self.latest.max(change.at);
        self.by_slot.insert(change.line.slot().into(), change)
    }

    /// How many new rules a store may take before it must be rewritten, which clears out the rules that are over.
    pub fn room(&self, now: Millis) -> usize {
        let count = self.in_force(now).count();
        count.max(LEAST_ROOM).min(MOST_RULES.saturating_sub(count))
    }

    /// Takes in what `other` knows better. `None` if that is nothing.
    pub fn join(&mut self, other: &Self, now: Millis) -> Option<LostChanges> {
        let (mut lost, mut is_changed) = (LostChanges::default(), other.horizon > self.horizon);
        self.by_slot.retain(|slot, change| {
            let is_kept = change.at > other.horizon || other.by_slot.contains_key(slot);
            lost.lifts += usize::from(!is_kept && change.in_force(now).is_some());
            is_changed |= !is_kept && change.in_force(now).is_some();
            is_kept
        });
        for (slot, change) in &other.by_slot {
            let own = self.by_slot.get(slot);
            if own.map_or(change.at > self.horizon, |own| change.follows(own)) {
                match change.in_force(now) {
                    Some(_) => lost.rules += 1,
                    None => lost.lifts += usize::from(own.is_some_and(|own| own.in_force(now).is_some())),
                }
                is_changed = true;
                self.apply(change.clone());
            }
        }
        (self.horizon, self.latest) = (self.horizon.max(other.horizon), self.latest.max(other.latest));
        is_changed.then_some(lost)
    }

    /// Forgets the oldest of the rules that are over. Only a set that holds all of a store's rules may do that.
    pub fn trim(&mut self, now: Millis) {
        let past = self.changes().into_iter().rev().filter(|change| change.in_force(now).is_none());
        let Some(newest_forgotten) = past.map(|change| change.at).nth(MOST_PAST) else { return };
        self.by_slot.retain(|_, change| change.at > newest_forgotten || change.in_force(now).is_some());
        self.horizon = self.horizon.max(newest_forgotten);
    }

    /// Takes in the rules of a format 3 list that the set lacks, and gives their slots.
    pub fn add_listed(&mut self, list: &[RuleLine]) -> Vec<Box<str>> {
        let mut slots = Vec::new();
        for line in list {
            if self.by_slot.get(line.slot()).is_none_or(|change| change.line.id() != line.id()) {
                // A list has only milliseconds, so this takes the end of that millisecond.
                let at = line.added.micros().saturating_add(Micros(999)).max(self.latest + Micros(1));
                self.apply(RuleChange { at, is_lift: false, line: line.clone() });
                slots.push(line.slot().into());
            }
        }
        slots
    }

    /// Format 3 lifts a rule by leaving it out of the list. This records those lifts, for a list that has lost nothing.
    pub fn lift_unlisted(&mut self, list: &[RuleLine], now: Millis) {
        let listed: BTreeSet<_> = list.iter().map(RuleLine::slot).collect();
        let unlisted: Vec<_> =
            self.in_force(now).filter(|line| !listed.contains(line.slot())).cloned().collect();
        for line in unlisted {
            self.apply(RuleChange { at: now.micros().max(self.latest + Micros(1)), is_lift: true, line });
        }
    }

    /// Declares that no rule is in force but those of the set.
    pub fn close(&mut self, now: Millis) {
        self.latest = self.latest.max(now.micros());
        self.horizon = self.latest;
    }

    pub fn forget(&mut self, slot: &str) {
        self.by_slot.remove(slot);
    }
}

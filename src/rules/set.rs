//! The latest change of each rule. Two sets join rule by rule, which is how a process puts back what Redis has lost.

use super::change::RuleChange;
use super::history::History;
use super::line::{Draft, RuleLine};
use crate::clock::{Micros, Millis};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

pub const MOST_RULES: usize = 10_000;
/// How many lifted or ended rules a set keeps. Its `horizon` stands for the older ones.
const MOST_PAST: usize = 1000;
/// A store takes at least this many new rules between two rewrites, if they fit. It also takes this many replacements more.
pub const LEAST_ROOM: usize = 1000;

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
    pub history: History,
}

impl RuleSet {
    pub fn with_horizon(horizon: Micros) -> Self {
        Self { horizon, latest: horizon, ..Self::default() }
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

    pub fn latest_of(&self, slot: &str) -> Option<&RuleChange> {
        let in_history = || self.history.newest_first().into_iter().find(|change| change.line.slot() == slot);
        self.by_slot.get(slot).or_else(in_history)
    }

    /// The changes that only the history has, oldest first.
    pub fn superseded(&self) -> impl Iterator<Item = &RuleChange> {
        let changes = self.history.newest_first().into_iter().rev();
        changes.filter(|change| self.by_slot.get(change.line.slot()) != Some(change))
    }

    /// Adds a rule, as a change that is later than all others.
    pub fn add(&mut self, draft: &Draft, now: Micros) -> RuleChange {
        let (at, time) = (now.max(self.latest + Micros(1)), now.millis());
        let change =
            RuleChange::addition(at, draft.added_at(time), self.in_slot(&draft.slot, time).is_some());
        self.apply(change.clone());
        change
    }

    /// Makes it the latest change of its slot, and gives the one before.
    pub fn apply(&mut self, change: RuleChange) -> Option<RuleChange> {
        self.latest = self.latest.max(change.at);
        self.history.record(change.clone());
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
        is_changed |= self.history.join(&other.history);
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
            } else if let Some(own) = self.by_slot.get_mut(slot) {
                is_changed |= own.fill_in(change);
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
                let replaces_one = self.in_slot(line.slot(), line.added).is_some();
                self.apply(RuleChange::addition(at, line.clone(), replaces_one));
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
            self.apply(RuleChange::lift(now.micros().max(self.latest + Micros(1)), line, None));
        }
    }

    /// Declares that no rule is in force but those of the set.
    pub fn close(&mut self, now: Millis) {
        self.latest = self.latest.max(now.micros());
        self.horizon = self.latest;
    }

    pub fn forget(&mut self, slot: &str) {
        if let Some(change) = self.by_slot.remove(slot) {
            self.history.forget(&change);
        }
    }
}

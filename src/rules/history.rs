//! The latest changes of the rules, for people to read. It has no say in which rules are in force.

use super::change::RuleChange;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

const MOST_CHANGES: usize = 1000;

/// A rule's id, and whether the change is its lift. A rule is added once and lifted once, so this names a change in every copy.
type ChangeId = (Box<str>, bool);

fn id_of(change: &RuleChange) -> ChangeId {
    (change.line.id().into(), change.is_lift())
}

/// It holds up to twice as many changes as it shows, so that it seldom has to sort them.
#[derive(Clone, Debug, Default)]
pub struct History(BTreeMap<ChangeId, RuleChange>);

impl History {
    pub fn newest_first(&self) -> Vec<&RuleChange> {
        let mut changes: Vec<_> = self.0.values().collect();
        changes.sort_by_key(|change| Reverse(change.at));
        changes.truncate(MOST_CHANGES);
        changes
    }

    pub fn record(&mut self, change: RuleChange) {
        match self.0.entry(id_of(&change)) {
            Entry::Occupied(own) => _ = own.into_mut().fill_in(&change),
            Entry::Vacant(place) => _ = place.insert(change),
        }
        if self.0.len() > 2 * MOST_CHANGES {
            self.0 = self.newest_first().into_iter().map(|change| (id_of(change), change.clone())).collect();
        }
    }

    pub fn has_rule(&self, id: &str) -> bool {
        [false, true].into_iter().any(|is_lift| self.0.contains_key(&(id.into(), is_lift)))
    }

    /// Takes in the changes of `other`. False if it then shows the same as before.
    pub fn join(&mut self, other: &Self) -> bool {
        let before: Vec<_> = self.newest_first().into_iter().cloned().collect();
        other.newest_first().into_iter().for_each(|change| self.record(change.clone()));
        self.newest_first().into_iter().ne(&before)
    }

    pub fn forget(&mut self, change: &RuleChange) {
        self.0.remove(&id_of(change));
    }
}

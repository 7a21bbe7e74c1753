//! The rules of a store in memory. They behave as those of redis/rules.lua do.

use crate::clock::Micros;
use crate::rules::{LEAST_ROOM, RuleChange, RuleSet, Version};
use crate::store::call::Output;
use crate::store::rules::{EditOutcome, MadeEdit, RuleEdit, RulesOperation, StoredRules, version_of};

#[derive(Clone)]
pub struct MemoryRules {
    pub version: Version,
    pub rules: RuleSet,
    /// How many new rules it takes before it needs a rewrite.
    room: i64,
}

impl Default for MemoryRules {
    fn default() -> Self {
        Self { version: Version::default(), rules: RuleSet::default(), room: LEAST_ROOM as i64 }
    }
}

impl MemoryRules {
    pub fn call(&mut self, operation: &RulesOperation, now: Micros) -> Output {
        match operation {
            RulesOperation::Version { .. } | RulesOperation::MarkIfEmpty => {
                Output::RulesVersion(self.version.clone())
            }
            RulesOperation::Read => Output::Rules(StoredRules {
                time: now.millis(),
                version: self.version.clone(),
                rules: self.rules.clone(),
                ..StoredRules::default()
            }),
            RulesOperation::Edit { edit, after, nonce } => {
                Output::RuleEdited(self.edit(edit, *after, *nonce, now))
            }
            RulesOperation::Rewrite { expected, .. } if *expected != self.version => {
                Output::RulesRewritten(None)
            }
            RulesOperation::Rewrite { rules, now, nonce, .. } => {
                let room = rules.room(*now) as i64;
                *self =
                    Self { version: version_of(rules.latest(), room, *nonce), rules: rules.clone(), room };
                Output::RulesRewritten(Some(self.version.clone()))
            }
        }
    }

    fn edit(&mut self, edit: &RuleEdit, after: Micros, nonce: u64, now: Micros) -> EditOutcome {
        let (time, at) = (now.millis(), now.max(after.max(self.rules.latest()) + Micros(1)));
        let (change, removed) = match edit {
            RuleEdit::Add { draft, expected } => {
                let removed = self.rules.in_slot(&draft.slot, time).cloned();
                if !expected.is_met_by(removed.as_ref()) {
                    return EditOutcome::NotAsExpected;
                }
                if self.room + removed.as_ref().map_or(0, |_| LEAST_ROOM as i64) <= 0 {
                    return EditOutcome::NeedsRewrite;
                }
                self.room -= 1;
                (RuleChange::addition(at, draft.added_at(time), removed.is_some()), removed)
            }
            RuleEdit::Lift { id, lifter } => match self.rules.with_id(id, time) {
                Some(line) => (RuleChange::lift(at, line.clone(), lifter.clone()), Some(line.clone())),
                None => return EditOutcome::NotAsExpected,
            },
        };
        self.rules.apply(change.clone());
        let previous = std::mem::replace(&mut self.version, version_of(at, self.room, nonce));
        EditOutcome::Made(Box::new(MadeEdit {
            time,
            previous,
            version: self.version.clone(),
            change,
            removed,
        }))
    }
}

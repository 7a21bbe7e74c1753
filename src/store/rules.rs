//! The admin calls about rules, and their replies.

use crate::clock::{Micros, Millis};
use crate::rules::{Author, Draft, RuleChange, RuleLine, RuleSet, Version};
use serde::Deserialize;

#[derive(Debug)]
pub enum RulesOperation {
    /// Gives a [`Version`]. A `thorough` read also brings the store's clock, and gives another version once the store has
    /// lost a key. It costs Redis a script in place of one `GET`, which gives [`UNKNOWN_VERSION`] if the key is missing.
    Version { thorough: bool },
    /// If the store has no rules, it stores the empty version for a day, so that one `GET` shows that. Gives the [`Version`].
    MarkIfEmpty,
    /// Gives [`StoredRules`].
    Read,
    /// Gives an [`EditOutcome`]. The change is dated later than `after`.
    Edit { edit: RuleEdit, after: Micros, nonce: u64 },
    /// Replaces all rules if the store still has the version `expected`. Gives the new version as an `Option`.
    Rewrite { expected: Version, rules: RuleSet, now: Millis, nonce: u64 },
}

#[derive(Clone, Debug)]
pub enum RuleEdit {
    Add { draft: Draft, expected: Expected },
    Lift { id: String, lifter: Author },
}

/// What must be in force in a new rule's slot, for the rule to be added.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Expected {
    #[default]
    Anything,
    Nothing,
    Id(String),
}

impl Expected {
    pub fn is_met_by(&self, standing: Option<&RuleLine>) -> bool {
        match self {
            Self::Anything => true,
            Self::Nothing => standing.is_none(),
            Self::Id(id) => standing.is_some_and(|line| line.id() == id),
        }
    }
}

#[derive(Clone, Debug)]
pub enum EditOutcome {
    Made(Box<MadeEdit>),
    /// The rule to lift is not in force, or the slot does not hold what was [`Expected`].
    NotAsExpected,
    /// Nothing was changed. The store has no room left or has lost a key, or format 3 wrote to it last.
    NeedsRewrite,
}

#[derive(Clone, Debug)]
pub struct MadeEdit {
    pub time: Millis,
    pub previous: Version,
    pub version: Version,
    pub change: RuleChange,
    /// The rule that was lifted or replaced.
    pub removed: Option<RuleLine>,
}

#[derive(Clone, Debug, Default)]
pub struct StoredRules {
    pub time: Millis,
    pub version: Version,
    pub rules: RuleSet,
    /// The store has lost a key, or format 3 wrote to it last.
    pub needs_rewrite: bool,
    /// The store had rules, and has lost every key that held them.
    pub is_emptied: bool,
    /// The slots of rules that only format 3's list has. Until a rewrite records them, their lift would leave no trace.
    pub unrecorded: Vec<Box<str>>,
}

/// No copy has it.
pub const UNKNOWN_VERSION: &[u8] = b"?";

/// The version of a store that was last changed `at`, and takes `room` more rules. rules.lua writes the same.
pub fn version_of(at: Micros, room: i64, nonce: u64) -> Version {
    format!("{}:{room}:{nonce:016x}", at.0).into_bytes().into()
}

/// False for a store that is empty, or has lost the version's key. That has a question mark and a digest of the other keys.
pub fn is_stored(version: &[u8]) -> bool {
    version.first().is_some_and(|first| *first != b'?')
}

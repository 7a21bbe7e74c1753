//! A rule as an operator gives it.

use crate::clock::Millis;
use crate::rules::{Draft, RuleTerms};
use crate::selector::Selector;
use crate::store::rules::Expected;
use serde::Deserialize;
use serde_json::value::RawValue;

/// ts/admin/rules has checked it.
#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewRule {
    #[serde(rename = "type")]
    pub kind: String,
    pub client: Option<Selector>,
    pub limiter: Option<String>,
    pub tier: Option<String>,
    pub max: Option<u64>,
    pub note_json: Option<String>,
    /// Zero for a rule with no end.
    pub length_ms: Millis,
    pub author_json: Option<String>,
    #[serde(default)]
    pub replaces: Expected,
}

impl From<NewRule> for Draft {
    fn from(
        NewRule { kind, client, limiter, tier, max, note_json, length_ms, author_json, .. }: NewRule,
    ) -> Self {
        let (key, range) = match client {
            Some(range @ Selector::Range(_)) => (None, Some(range.id())),
            other => (other.map(|key| key.hashed().id()), None),
        };
        let note = note_json.and_then(|json| RawValue::from_string(json).ok());
        Self::new(
            RuleTerms { kind, key, range, limiter, tier, max, note },
            length_ms,
            author_json.map(Into::into),
        )
    }
}

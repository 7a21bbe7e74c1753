//! A rule as an operator gives it.

use crate::clock::Millis;
use crate::selector::Selector;
use serde::Deserialize;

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
}

//! Rules and their changes as they go to JS.

use crate::clock::Millis;
use crate::rules::{RuleAction, RuleChange, RuleLine};
use serde::Serialize;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ListedRule {
    pub id: String,
    pub added_at: Millis,
    pub ends_at: Option<Millis>,
    pub author_json: Option<String>,
    /// Its [`crate::rules::RuleTerms`], perhaps with those of a later release.
    pub json: String,
}

impl From<&RuleLine> for ListedRule {
    fn from(line: &RuleLine) -> Self {
        Self {
            id: line.id().into(),
            added_at: line.added,
            ends_at: Some(line.ends).filter(|ends| *ends != Millis::MAX),
            author_json: line.author.as_deref().map(Into::into),
            json: line.json().into(),
        }
    }
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ListedChange {
    at: Millis,
    author_json: Option<String>,
    action: RuleAction,
    rule: ListedRule,
}

impl From<&RuleChange> for ListedChange {
    fn from(change: &RuleChange) -> Self {
        Self {
            at: change.at.millis(),
            author_json: change.author().as_deref().map(Into::into),
            action: change.action,
            rule: (&change.line).into(),
        }
    }
}

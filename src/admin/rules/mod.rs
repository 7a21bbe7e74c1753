//! Adds, lifts and lists rules.

mod copy;
mod new_rule;
mod review;

use super::tasks::Link;
use crate::clock::Millis;
use crate::rules::{Draft, MOST_RULES, RuleLine, RuleTerms};
use crate::selector::Selector;
use crate::store::call::{CallError, Operation};
use crate::store::rules::{EditOutcome, MadeEdit, RuleEdit, RulesOperation};
pub use copy::RuleCopy;
pub use new_rule::NewRule;
pub use review::{doubt_about, match_clients};
use serde::Serialize;
use serde_json::value::RawValue;

/// Each try but the last is followed by a rewrite, which only another process's change can spoil.
const EDIT_TRIES: u32 = 20;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ListedRule {
    pub id: String,
    pub added_at: Millis,
    pub ends_at: Option<Millis>,
    /// Its [`RuleTerms`], perhaps with those of a later release.
    pub json: String,
}

impl From<&RuleLine> for ListedRule {
    fn from(line: &RuleLine) -> Self {
        let ends_at = Some(line.ends).filter(|ends| *ends != Millis::MAX);
        Self { id: line.id().into(), added_at: line.added, ends_at, json: line.json().into() }
    }
}

#[derive(Debug, Serialize)]
pub struct AddedRule {
    pub rule: ListedRule,
    pub replaced: Option<ListedRule>,
}

/// The rules that a check of one client would meet, and those that it would have met before they ended or were lifted.
pub struct ClientLines {
    pub in_force: Vec<RuleLine>,
    pub past: Vec<RuleLine>,
}

impl RuleCopy {
    /// `None` if the store has the most rules that it takes.
    pub async fn add(&self, link: &Link, rule: NewRule) -> Result<Option<AddedRule>, CallError> {
        let NewRule { kind, client, limiter, tier, max, note_json, length_ms } = rule;
        let (key, range) = match client {
            Some(range @ Selector::Range(_)) => (None, Some(range.id())),
            other => (other.map(|key| key.hashed().id()), None),
        };
        let note = note_json.and_then(|json| RawValue::from_string(json).ok());
        let draft = Draft::new(RuleTerms { kind, key, range, limiter, tier, max, note }, length_ms);
        let made = self.edit(link, RuleEdit::Add(draft)).await?;
        Ok(made.map(|made| AddedRule {
            rule: (&made.change.line).into(),
            replaced: made.removed.as_ref().map(Into::into),
        }))
    }

    /// The rule that was lifted, if there was one.
    pub async fn remove(&self, link: &Link, id: String) -> Result<Option<ListedRule>, CallError> {
        Ok(self.edit(link, RuleEdit::Lift { id }).await?.map(|made| (&made.change.line).into()))
    }

    /// All rules in force, or those that are `about` one client. The oldest comes first.
    pub async fn list(&self, link: &Link, about: Option<&Selector>) -> Result<Vec<ListedRule>, CallError> {
        let lines = self.lines(link).await?;
        let chosen = lines.iter().filter(|line| about.is_none_or(|client| review::is_about(line, client)));
        Ok(chosen.map(ListedRule::from).collect())
    }

    /// `ip` is the address that the check comes from.
    pub async fn about(
        &self,
        link: &Link,
        client: &Selector,
        ip: Option<&Selector>,
    ) -> Result<ClientLines, CallError> {
        let mut contents = self.lock().await;
        self.refresh(link, &mut contents).await?;
        let meets = |line: &RuleLine| [client].into_iter().chain(ip).any(|each| review::meets(line, each));
        let changes = contents.rules.changes().into_iter().filter(|change| meets(&change.line));
        let (in_force, past): (Vec<_>, Vec<_>) =
            changes.partition(|it| it.in_force(link.store_time()).is_some());
        let [in_force, past] =
            [in_force, past].map(|changes| changes.iter().map(|it| it.line.clone()).collect());
        Ok(ClientLines { in_force, past })
    }

    pub async fn lines(&self, link: &Link) -> Result<Vec<RuleLine>, CallError> {
        let mut contents = self.lock().await;
        self.refresh(link, &mut contents).await?;
        Ok(contents.rules.in_force(link.store_time()).cloned().collect())
    }

    /// `None` if there is no room for the new rule, or no rule to lift.
    async fn edit(&self, link: &Link, edit: RuleEdit) -> Result<Option<Box<MadeEdit>>, CallError> {
        let not_made = |error| CallError { may_have_run: false, ..error };
        let mut contents = self.lock().await;
        // A process that only writes would otherwise never forget its own changes.
        if contents.rules.slot_count() > 3 * MOST_RULES {
            self.read(link, &mut contents).await.map_err(not_made)?;
        }
        for _ in 0..EDIT_TRIES {
            let (after, nonce) = (contents.rules.latest(), fastrand::u64(..));
            let operation = RulesOperation::Edit { edit: edit.clone(), after, nonce };
            let outcome = link.call(Operation::Rules(operation)).await?;
            let now = link.store_time();
            match (outcome, &edit) {
                (EditOutcome::Made(made), _) => {
                    self.take_edit(link, &mut contents, &made);
                    return Ok(Some(made));
                }
                // If the copy has the rule, the store may have lost it. It must then be lifted, and not written back later.
                (EditOutcome::NoSuchRule, RuleEdit::Lift { id })
                    if contents.rules.with_id(id, now).is_none() =>
                {
                    return Ok(None);
                }
                _ => self.read(link, &mut contents).await.map_err(not_made)?,
            }
            let is_possible = match &edit {
                RuleEdit::Add(draft) => {
                    contents.rules.room(now) > 0 || contents.rules.in_slot(&draft.slot, now).is_some()
                }
                RuleEdit::Lift { id } => contents.rules.with_id(id, now).is_some(),
            };
            if !is_possible {
                return Ok(None);
            }
            self.rewrite(link, &mut contents).await.map_err(not_made)?;
        }
        Err(CallError { fault: None, may_have_run: false })
    }
}

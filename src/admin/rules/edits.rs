//! Adds and lifts rules.

use super::copy::RuleCopy;
use super::listed::{ListedChange, ListedRule};
use super::new_rule::NewRule;
use crate::admin::tasks::Link;
use crate::clock::Millis;
use crate::rules::{Author, Draft, MOST_RULES, RuleSet};
use crate::store::call::{CallError, Operation};
use crate::store::rules::{EditOutcome, MadeEdit, RuleEdit, RulesOperation};
use serde::Serialize;
use std::collections::BTreeMap;

/// Only another process's change can spoil a try.
const EDIT_TRIES: u32 = 20;

#[derive(Debug, Serialize)]
pub struct AddedRule {
    pub rule: ListedRule,
    pub replaced: Option<ListedRule>,
}

/// Why nothing was changed.
#[derive(Debug, Serialize)]
#[serde(tag = "notMade", rename_all = "camelCase")]
pub enum NotMade {
    /// The store would have more rules than it takes.
    Full,
    NoSuchRule,
    /// What stands in the rule's slot is not what was expected.
    Conflict {
        current: Option<ListedRule>,
        change: Option<Box<ListedChange>>,
    },
    /// The rules at these places of a list have one slot.
    SameSlot {
        places: [usize; 2],
    },
    /// Other processes got in before every try.
    Contended,
}

#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Edited<T> {
    Made(T),
    NotMade(NotMade),
}

impl<T> Edited<T> {
    fn map<U>(self, shape: impl FnOnce(T) -> U) -> Edited<U> {
        match self {
            Self::Made(made) => Edited::Made(shape(made)),
            Self::NotMade(reason) => Edited::NotMade(reason),
        }
    }
}

/// For the failure of a call that only prepares the change.
fn before_the_change(error: CallError) -> CallError {
    CallError { may_have_run: false, ..error }
}

impl RuleCopy {
    pub async fn add(&self, link: &Link, rule: NewRule) -> Result<Edited<AddedRule>, CallError> {
        let expected = rule.replaces.clone();
        let edited = self.edit(link, RuleEdit::Add { draft: rule.into(), expected }).await?;
        Ok(edited.map(|made| AddedRule {
            rule: (&made.change.line).into(),
            replaced: made.removed.as_ref().map(Into::into),
        }))
    }

    /// Gives the rule that was lifted.
    pub async fn remove(
        &self,
        link: &Link,
        id: String,
        lifter: Author,
    ) -> Result<Edited<ListedRule>, CallError> {
        Ok(self.edit(link, RuleEdit::Lift { id, lifter }).await?.map(|made| (&made.change.line).into()))
    }

    /// Adds them in one rewrite. That is atomic, and Redis does not have to look for each rule's slot.
    pub async fn add_all(
        &self,
        link: &Link,
        rules: Vec<NewRule>,
    ) -> Result<Edited<Vec<ListedRule>>, CallError> {
        let drafts: Vec<Draft> = rules.into_iter().map(Into::into).collect();
        let mut places = BTreeMap::new();
        for (place, draft) in drafts.iter().enumerate() {
            if let Some(first) = places.insert(&draft.slot, place) {
                return Ok(Edited::NotMade(NotMade::SameSlot { places: [first, place] }));
            }
        }
        let mut contents = self.lock().await;
        for _ in 0..EDIT_TRIES {
            self.read(link, &mut contents).await.map_err(before_the_change)?;
            let (mut rules, now) = (contents.rules.clone(), link.store_time());
            let new_slots = drafts.iter().filter(|draft| rules.in_slot(&draft.slot, now).is_none()).count();
            if new_slots > MOST_RULES.saturating_sub(rules.in_force(now).count()) {
                return Ok(Edited::NotMade(NotMade::Full));
            }
            let added = drafts.iter().map(|draft| (&rules.add(draft, now.micros()).line).into()).collect();
            if self.replace_all(link, &mut contents, rules).await? {
                return Ok(Edited::Made(added));
            }
        }
        Ok(Edited::NotMade(NotMade::Contended))
    }

    async fn edit(&self, link: &Link, edit: RuleEdit) -> Result<Edited<Box<MadeEdit>>, CallError> {
        let mut contents = self.lock().await;
        // A process that only writes would otherwise never forget its own changes.
        if contents.rules.slot_count() > 3 * MOST_RULES {
            self.read(link, &mut contents).await.map_err(before_the_change)?;
        }
        if may_know_better(&contents.rules, &edit, link.store_time()) {
            self.refresh(link, &mut contents).await.map_err(before_the_change)?;
            if let Some(reason) = obstacle(&contents.rules, &edit, link.store_time()) {
                return Ok(Edited::NotMade(reason));
            }
        }
        for _ in 0..EDIT_TRIES {
            let (after, nonce) = (contents.rules.latest(), fastrand::u64(..));
            let operation = RulesOperation::Edit { edit: edit.clone(), after, nonce };
            match (link.call(Operation::Rules(operation)).await?, &edit) {
                (EditOutcome::Made(made), _) => {
                    self.take_edit(link, &mut contents, &made);
                    return Ok(Edited::Made(made));
                }
                // If the copy has the rule, the store may have lost it. It must then be lifted, and not written back later.
                (EditOutcome::NotAsExpected, RuleEdit::Lift { id, .. })
                    if contents.rules.with_id(id, link.store_time()).is_none() =>
                {
                    return Ok(Edited::NotMade(NotMade::NoSuchRule));
                }
                _ => self.read(link, &mut contents).await.map_err(before_the_change)?,
            }
            if let Some(reason) = obstacle(&contents.rules, &edit, link.store_time()) {
                return Ok(Edited::NotMade(reason));
            }
            self.rewrite(link, &mut contents).await.map_err(before_the_change)?;
        }
        Ok(Edited::NotMade(NotMade::Contended))
    }
}

/// Whether the copy speaks against the edit. A store that has lost its latest changes would make the edit all the same, so
/// the two must be joined first.
fn may_know_better(rules: &RuleSet, edit: &RuleEdit, now: Millis) -> bool {
    match edit {
        RuleEdit::Add { draft, expected } => !expected.is_met_by(rules.in_slot(&draft.slot, now)),
        RuleEdit::Lift { id, .. } => rules.history.has_rule(id) && rules.with_id(id, now).is_none(),
    }
}

/// Why the edit cannot be made to these rules.
fn obstacle(rules: &RuleSet, edit: &RuleEdit, now: Millis) -> Option<NotMade> {
    match edit {
        RuleEdit::Lift { id, .. } => rules.with_id(id, now).is_none().then_some(NotMade::NoSuchRule),
        RuleEdit::Add { draft, expected } => {
            let standing = rules.in_slot(&draft.slot, now);
            if !expected.is_met_by(standing) {
                let change = rules.latest_of(&draft.slot).map(|change| Box::new(change.into()));
                return Some(NotMade::Conflict { current: standing.map(Into::into), change });
            }
            (standing.is_none() && rules.room(now) == 0).then_some(NotMade::Full)
        }
    }
}

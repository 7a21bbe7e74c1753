//! Lists the rules and their history. edits.rs changes them.

mod copy;
mod edits;
mod listed;
mod new_rule;
mod review;

use super::tasks::Link;
use crate::rules::{Draft, RuleLine};
use crate::selector::Selector;
use crate::store::call::CallError;
pub use copy::RuleCopy;
use listed::ListedChange;
pub use listed::ListedRule;
pub use new_rule::NewRule;
pub use review::doubts_about;
use serde::Serialize;

/// What adding a rule now would store, and what it would replace.
#[derive(Debug, Serialize)]
pub struct Preview {
    rule: ListedRule,
    standing: Option<ListedRule>,
}

/// The rules that a check of one client would meet, and those that it would have met before they ended or were lifted.
pub struct ClientLines {
    pub in_force: Vec<RuleLine>,
    pub past: Vec<RuleLine>,
}

impl RuleCopy {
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

    /// Newest first.
    pub async fn history(&self, link: &Link) -> Result<Vec<ListedChange>, CallError> {
        let mut contents = self.lock().await;
        self.refresh(link, &mut contents).await?;
        Ok(contents.rules.history.newest_first().into_iter().map(Into::into).collect())
    }

    pub async fn preview(&self, link: &Link, rule: NewRule) -> Result<Preview, CallError> {
        let mut contents = self.lock().await;
        self.refresh(link, &mut contents).await?;
        let (draft, now) = (Draft::from(rule), link.store_time());
        let standing = contents.rules.in_slot(&draft.slot, now).map(Into::into);
        Ok(Preview { rule: (&draft.added_at(now)).into(), standing })
    }
}

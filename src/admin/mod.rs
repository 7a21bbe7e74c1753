//! Operating: everything that is done to a store apart from checks.
//!
//! Each action is a plain async function that awaits the store's [`Operation`]s. Like the engine it does no I/O, and reads
//! no clock: [`Tasks::run`] polls the actions, and hands over what they ask of the store and the engine.

mod activity;
pub mod clients;
pub mod rules;
mod tasks;

use crate::clock::Millis;
use crate::selector::Selector;
use clients::{Choice, Clients, Question};
use serde::Deserialize;
use serde_json::{Value, json};
pub use tasks::{Link, Message, Tasks};

/// What the command line, the dashboard and a store's methods can ask for.
#[derive(Debug, Deserialize)]
#[serde(tag = "action", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Action {
    AddRule {
        rule: rules::NewRule,
    },
    /// All of them or none.
    AddRules {
        rules: Vec<rules::NewRule>,
    },
    PreviewRule {
        rule: rules::NewRule,
    },
    RemoveRule {
        id: String,
        author_json: Option<String>,
    },
    ReadRuleHistory,
    ListRules {
        about: Option<Selector>,
    },
    /// Why these rules may meet nobody, by the limiters that activity knows.
    ReviewRules {
        rules: Vec<rules::NewRule>,
    },
    /// The report for a span, of all limiters or of one.
    ReadActivity {
        since_ms: Millis,
        limiter: Option<String>,
    },
    /// Its result is false if some activity is left for a later flush.
    FlushActivity,
    ForgetActivity,
    Explain(Question),
    /// Its result is why Redis cannot count, if it answers and takes no writes.
    Probe,
    ReadCounters(Choice),
    ResetCounters(Choice),
}

/// What actions share. They run on one thread, and never hold a borrow across an `await`.
pub struct Admin {
    pub activity: activity::Activity,
    link: Link,
    pub rules: rules::RuleCopy,
}

impl Admin {
    pub fn new(link: Link) -> Self {
        Self { activity: activity::Activity::new(link.clone()), link, rules: rules::RuleCopy::default() }
    }

    /// The result, or the error, goes to JS as JSON.
    pub async fn perform(&self, action: Action) -> Result<Value, Value> {
        match action {
            Action::AddRule { rule } => to_json(self.rules.add(&self.link, rule).await),
            Action::AddRules { rules } => to_json(self.rules.add_all(&self.link, rules).await),
            Action::PreviewRule { rule } => to_json(self.rules.preview(&self.link, rule).await),
            Action::RemoveRule { id, author_json } => {
                to_json(self.rules.remove(&self.link, id, author_json.map(Into::into)).await)
            }
            Action::ReadRuleHistory => to_json(self.rules.history(&self.link).await),
            Action::ListRules { about } => to_json(self.rules.list(&self.link, about.as_ref()).await),
            Action::ReviewRules { rules } => {
                to_json(self.activity.known().await.map(|known| rules::doubts_about(&rules, &known)))
            }
            Action::ReadActivity { since_ms, limiter } => {
                to_json(self.activity.report(since_ms, limiter.as_deref()).await)
            }
            Action::FlushActivity => {
                let is_done = self.activity.flush().await;
                if is_done {
                    self.rules.mark_if_empty(&self.link).await;
                }
                Ok(is_done.into())
            }
            Action::ForgetActivity => {
                self.activity.forget().await;
                Ok(Value::Null)
            }
            Action::Explain(question) => {
                let explain = async {
                    let lines = self.rules.about(&self.link, &question.client, question.ip.as_ref()).await?;
                    self.clients().explain(&question, &lines).await
                };
                to_json(explain.await)
            }
            Action::Probe => to_json(self.activity.probe().await),
            Action::ReadCounters(choice) => to_json(self.clients().read(choice).await),
            Action::ResetCounters(choice) => to_json(self.clients().reset(choice).await),
        }
    }

    fn clients(&self) -> Clients<'_> {
        Clients { link: &self.link, activity: &self.activity }
    }

    /// Brings the engine's copy of the rules up to date. `with_time` asks for the store's clock too.
    pub async fn read_rules(&self, with_time: bool) {
        self.rules.follow(&self.link, with_time).await;
    }
}

fn to_json(result: Result<impl serde::Serialize, impl serde::Serialize>) -> Result<Value, Value> {
    result.map(|output| json!(output)).map_err(|error| json!(error))
}

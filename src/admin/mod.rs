//! Operating: everything that is done to a store apart from checks.
//!
//! Each action is a plain async function that awaits the store's [`Operation`]s. Like the engine it does no I/O, and reads
//! no clock: [`Tasks::run`] polls the actions, and hands over what they ask of the store and the engine.

mod activity;
pub mod clients;
mod rules;
mod tasks;

use crate::clock::Millis;
use crate::store::call::{CallError, Operation};
use clients::{Choice, Clients};
use serde::Deserialize;
use serde_json::{Value, json};
pub use tasks::{Link, Message, Tasks};

/// What the command line, the dashboard and a store's methods can ask for.
#[derive(Debug, Deserialize)]
#[serde(tag = "action", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Action {
    /// The report for a span, of all limiters or of one.
    ReadActivity {
        since_ms: Millis,
        limiter: Option<String>,
    },
    /// Its result is false if some activity is left for a later flush.
    FlushActivity,
    ForgetActivity,
    KnownLimiters,
    ReadCounters(Choice),
    ResetCounters(Choice),
    Script {
        keys: Vec<String>,
        arguments: Vec<String>,
    },
}

/// What actions share. They run on one thread, and never hold a borrow across an `await`.
pub struct Admin {
    pub activity: activity::Activity,
    link: Link,
    rules: rules::Follower,
}

impl Admin {
    pub fn new(link: Link) -> Self {
        Self { activity: activity::Activity::new(link.clone()), link, rules: rules::Follower::default() }
    }

    /// The result, or the error, goes to JS as JSON.
    pub async fn perform(&self, action: Action) -> Result<Value, Value> {
        use crate::store::redis::script::RULES;
        match action {
            Action::ReadActivity { since_ms, limiter } => {
                to_json(self.activity.report(since_ms, limiter.as_deref()).await)
            }
            Action::FlushActivity => Ok(self.activity.flush().await.into()),
            Action::ForgetActivity => {
                self.activity.forget().await;
                Ok(Value::Null)
            }
            Action::KnownLimiters => to_json(self.activity.known().await),
            Action::ReadCounters(choice) => to_json(self.clients().read(choice).await),
            Action::ResetCounters(choice) => to_json(self.clients().reset(choice).await),
            Action::Script { keys, arguments } => {
                let arguments = arguments.iter().filter_map(|hex| const_hex::decode(hex).ok()).collect();
                let reply: Result<Vec<u8>, CallError> =
                    self.link.call(Operation::Script { source: RULES, keys, arguments }).await;
                reply.map(|bytes| const_hex::encode(bytes).into()).map_err(|error| json!(error))
            }
        }
    }

    fn clients(&self) -> Clients<'_> {
        Clients { link: &self.link, activity: &self.activity }
    }

    /// Brings the engine's copy of the rules up to date. `with_time` is as in [`Operation::RulesVersion`].
    pub async fn read_rules(&self, with_time: bool) {
        self.rules.read(&self.link, with_time).await;
    }
}

fn to_json(result: Result<impl serde::Serialize, impl serde::Serialize>) -> Result<Value, Value> {
    result.map(|output| json!(output)).map_err(|error| json!(error))
}

//! Operating: everything that is done to a store apart from checks.
//!
//! Each action is a plain async function that awaits the store's [`Operation`]s. Like the engine it does no I/O, and reads
//! no clock: [`Tasks::run`] polls the actions, and hands over what they ask of the store and the engine.

mod rules;
mod tasks;

use crate::store::call::{CallError, Operation};
use serde::Deserialize;
use serde_json::{Value, json};
pub use tasks::{Link, Message, Tasks};

/// What the command line, the dashboard and a store's methods can ask for.
#[derive(Debug, Deserialize)]
#[serde(tag = "action", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Action {
    Script { script: String, keys: Vec<String>, arguments: Vec<String> },
}

/// What actions share. They run on one thread, and never hold a borrow across an `await`.
pub struct Admin {
    link: Link,
    rules: rules::Follower,
}

impl Admin {
    pub fn new(link: Link) -> Self {
        Self { link, rules: rules::Follower::default() }
    }

    /// The result, or the error, goes to JS as JSON.
    pub async fn perform(&self, action: Action) -> Result<Value, Value> {
        use crate::store::redis::script::{ACTIVITY, CLIENT, RULES};
        match action {
            Action::Script { script, keys, arguments } => {
                let source = match &*script {
                    "rules" => RULES,
                    "activity" => ACTIVITY,
                    _ => CLIENT,
                };
                let arguments = arguments.iter().filter_map(|hex| const_hex::decode(hex).ok()).collect();
                let reply: Result<Vec<u8>, CallError> =
                    self.link.call(Operation::Script { source, keys, arguments }).await;
                reply.map(|bytes| const_hex::encode(bytes).into()).map_err(|error| json!(error))
            }
        }
    }

    /// Brings the engine's copy of the rules up to date. `with_time` is as in [`Operation::RulesVersion`].
    pub async fn read_rules(&self, with_time: bool) {
        self.rules.read(&self.link, with_time).await;
    }
}

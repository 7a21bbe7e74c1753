//! From an admin call to a Redis command, and from the reply to its output.

pub use super::script::ScriptCall;
use super::script::{ACTIVITY, CLIENT};
use super::{activity, clients, rules};
use crate::clock::Millis;
use crate::store::call::{Operation, Output};

pub fn encode(operation: &Operation, prefix: &str) -> ScriptCall {
    // A proxy that knows no hash tags routes a call by its first key, so that is always the index.
    let activity = |others: Vec<String>, arguments| ScriptCall {
        source: Some(ACTIVITY),
        keys: [vec![activity::key(prefix, "index")], others].concat(),
        arguments,
    };
    let read_from = |place: &str| vec!["read".into(), place.into()];
    let client = |(key, arguments): (String, Vec<String>)| ScriptCall {
        source: Some(CLIENT),
        keys: vec![key],
        arguments: arguments.into_iter().map(Vec::from).collect(),
    };
    match operation {
        Operation::AddActivity(added, hints) => {
            let buckets = activity::bucket_keys(prefix, &added.limiter.name.to_string(), &added.buckets());
            activity(buckets, activity::add_arguments(added, hints))
        }
        Operation::ReadActivityIndex => activity(Vec::new(), read_from("1")),
        Operation::ReadActivity { limiter, ids } => {
            activity(activity::bucket_keys(prefix, limiter, ids), read_from("2"))
        }
        Operation::Probe => activity(vec![activity::key(prefix, "probe")], vec!["probe".into()]),
        Operation::Counter(_) => unreachable!("it is encoded as a request"),
        Operation::ScanClient { client: tag, cursor } => client(clients::scan(prefix, tag, *cursor)),
        Operation::ReadLegacyCount { key } => client((format!("{prefix}{key}"), vec!["read".into()])),
        Operation::DeleteLegacyCount { key } => client((format!("{prefix}{key}"), vec!["delete".into()])),
        Operation::Rules(operation) => rules::encode(operation, prefix),
    }
}

/// The output, with Redis's clock if the reply has it. `None` for a reply that is not
/// the script's.
pub fn decode(operation: &Operation, reply: Vec<u8>) -> Option<(Output, Option<Millis>)> {
    match operation {
        Operation::AddActivity(..) => Some((Output::ActivityAdded(activity::added(&reply)), None)),
        Operation::ReadActivityIndex => Some((Output::ActivityIndex(activity::index(&reply)?), None)),
        Operation::ReadActivity { .. } => Some((Output::Activity(activity::buckets(&reply)?), None)),
        Operation::Probe => Some((Output::Probed(()), None)),
        Operation::Counter(_) => None,
        Operation::ScanClient { .. } => Some((Output::Keys(clients::key_page(&reply)?), None)),
        Operation::ReadLegacyCount { .. } | Operation::DeleteLegacyCount { .. } => {
            Some((Output::LegacyCount(clients::legacy_count(&reply)?), None))
        }
        Operation::Rules(operation) => rules::decode(operation, &reply),
    }
}

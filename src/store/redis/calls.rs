//! From an admin call to a Redis command, and from the reply to its output.

use super::script::{ACTIVITY, CLIENT, RULES};
use super::{activity, clients};
use crate::clock::Millis;
use crate::store::call::{Operation, Output, StoredRules};

/// Admin calls are rare, so each brings its script.
pub struct ScriptCall {
    /// With none, it is a `GET` of its key.
    pub source: Option<&'static str>,
    /// They share a hash tag. The first routes the call.
    pub keys: Vec<String>,
    pub arguments: Vec<Vec<u8>>,
}

pub fn rules_version_key(prefix: &str) -> String {
    format!("{prefix}:rules:{{all}}:version")
}

pub fn encode(operation: &Operation, prefix: &str) -> ScriptCall {
    let rules = |action: &str| ScriptCall {
        source: Some(RULES),
        keys: vec![rules_version_key(prefix), format!("{prefix}:rules:{{all}}:list")],
        arguments: vec![action.into()],
    };
    let activity = |limiter: &str, ids: &[_], arguments| ScriptCall {
        source: Some(ACTIVITY),
        keys: activity::keys(prefix, limiter, ids),
        arguments,
    };
    let client = |(key, arguments): (String, Vec<String>)| ScriptCall {
        source: Some(CLIENT),
        keys: vec![key],
        arguments: arguments.into_iter().map(Vec::from).collect(),
    };
    match operation {
        Operation::AddActivity(added) => {
            activity(&added.limiter.name.to_string(), &added.buckets(), activity::add_arguments(added))
        }
        Operation::ReadActivityIndex => activity("", &[], vec!["read".into()]),
        Operation::ReadActivity { limiter, ids } => activity(limiter, ids, vec!["read".into()]),
        Operation::Counter(_) => unreachable!("it is encoded as a request"),
        Operation::ScanClient { client: tag, cursor } => client(clients::scan(prefix, tag, *cursor)),
        Operation::ReadPeriod { key } => client((format!("{prefix}{key}"), vec!["read".into()])),
        Operation::DeletePeriod { key } => client((format!("{prefix}{key}"), vec!["delete".into()])),
        Operation::RulesVersion { with_time: false } => {
            ScriptCall { source: None, keys: vec![rules_version_key(prefix)], arguments: Vec::new() }
        }
        Operation::RulesVersion { with_time: true } => rules("version"),
        Operation::ReadRules => rules("list"),
        Operation::Script { source, keys, arguments } => {
            ScriptCall { source: Some(source), keys: keys.clone(), arguments: arguments.clone() }
        }
    }
}

/// The output, with Redis's clock if the reply has it. A missing value is an empty reply. `None` for a reply that is not
/// the script's.
pub fn decode(operation: &Operation, reply: Vec<u8>) -> Option<(Output, Option<Millis>)> {
    let rules = || {
        let (head, lines) = reply.split_at(reply.iter().position(|&byte| byte == b'\n')?);
        let (time, version) = head.split_at(head.iter().position(|&byte| byte == b'\t')?);
        let time = Millis(str::from_utf8(time).ok()?.parse().ok()?);
        Some(StoredRules { time, version: version[1..].into(), lines: lines.into() })
    };
    match operation {
        Operation::AddActivity(_) => Some((Output::ActivityAdded(activity::added(&reply)), None)),
        Operation::ReadActivityIndex => Some((Output::ActivityIndex(activity::index(&reply)?), None)),
        Operation::ReadActivity { .. } => Some((Output::Activity(activity::buckets(&reply)?), None)),
        Operation::Counter(_) => None,
        Operation::ScanClient { .. } => Some((Output::Keys(clients::key_page(&reply)?), None)),
        Operation::ReadPeriod { .. } | Operation::DeletePeriod { .. } => {
            Some((Output::Period(clients::stored_period(&reply)?), None))
        }
        Operation::RulesVersion { with_time: false } => Some((Output::RulesVersion(reply.into()), None)),
        Operation::RulesVersion { with_time: true } => {
            rules().map(|rules| (Output::RulesVersion(rules.version), Some(rules.time)))
        }
        Operation::ReadRules => {
            rules().map(|rules| (Some(rules.time), rules)).map(|(time, rules)| (Output::Rules(rules), time))
        }
        Operation::Script { .. } => Some((Output::Script(reply), None)),
    }
}

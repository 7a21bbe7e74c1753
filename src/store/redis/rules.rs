//! The rules in Redis: the arguments and replies of rules.lua, and the text of the keys.
//!
//! The *changes* hold the rules, with their lifts. The *list* holds them once more, in format 3, for its processes to read and
//! change. So either key can be rebuilt from the other.

use super::script::{RULES, RULES_VERSION, ScriptCall};
use crate::clock::{Micros, Millis};
use crate::rules::{RuleChange, RuleLine, RuleSet};
use crate::store::call::Output;
use crate::store::rules::{EditOutcome, MadeEdit, RuleEdit, RulesOperation, StoredRules, version_of};

/// It says that a rule has ended, so format 3 counts the lines itself before it changes any.
const LIST_HEAD: &str = "00001\t0000000000000001\t9007199254740992";

/// The first line of each list that format 4 writes. Format 3's script takes the end `01` for never, while its readers take it
/// for a time in the past. So format 3 applies and lists no such rule, but it always keeps the line, and never deletes the keys or
/// gives them a TTL. A list that has the line has therefore lost nothing, and a rule that it lacks was lifted.
const MARKER: &str = "format-4-marker-\t4\t01\t0\t{\"type\":\"ban\",\"range\":\"0.0.0.0\"}";

pub const KEY_NAMES: [&str; 3] = ["version", "list", "changes"];

pub fn keys(prefix: &str) -> Vec<String> {
    KEY_NAMES.map(|name| format!("{prefix}:rules:{{all}}:{name}")).into()
}

pub fn encode(operation: &RulesOperation, prefix: &str) -> ScriptCall {
    let keys = keys(prefix);
    let arguments: Vec<Vec<u8>> = match operation {
        RulesOperation::Version { thorough: false } => {
            return ScriptCall { source: None, keys: keys[..1].into(), arguments: Vec::new() };
        }
        RulesOperation::Version { thorough: true } => {
            return ScriptCall {
                source: Some(&RULES_VERSION.source),
                keys,
                arguments: vec!["version".into()],
            };
        }
        RulesOperation::Read => vec!["read".into()],
        RulesOperation::Edit { edit, after, nonce } => {
            let (action, rest) = match edit.clone() {
                RuleEdit::Lift { id } => ("lift", vec![id]),
                RuleEdit::Add(draft) => (
                    "add",
                    vec![draft.id, draft.slot, draft.length.0.to_string(), draft.json, list_text([].iter())],
                ),
            };
            let start = [action.into(), after.0.to_string(), format!("{nonce:016x}")];
            start.into_iter().chain(rest).map(String::into_bytes).collect()
        }
        RulesOperation::Rewrite { expected, rules, now, nonce } => vec![
            "rewrite".into(),
            expected.to_vec(),
            version_of(rules.latest(), rules.room(*now) as i64, *nonce).to_vec(),
            list_text(rules.in_force(*now)).into(),
            changes_text(rules).into(),
        ],
    };
    ScriptCall { source: Some(&RULES.source), keys, arguments }
}

/// The script's reply has Redis's clock, and then one field on each line. The text of keys follows, each after a zero byte.
pub fn decode(operation: &RulesOperation, reply: &[u8]) -> Option<(Output, Option<Millis>)> {
    if let RulesOperation::Version { thorough: false } = operation {
        return Some((Output::RulesVersion(reply.into()), None));
    }
    let reply = String::from_utf8_lossy(reply);
    let parts: Vec<_> = reply.splitn(3, '\0').collect();
    let fields: Vec<_> = parts.first()?.split('\n').collect();
    let time = Millis(fields[0].parse().ok()?);
    let output = match (operation, &fields[1..]) {
        (RulesOperation::Version { .. }, [version]) => Output::RulesVersion(version.as_bytes().into()),
        (RulesOperation::Read, [version]) => {
            Output::Rules(stored_rules(time, version, parts.get(1)?, parts.get(2).copied()))
        }
        (_, ["conflict"]) => Output::RulesRewritten(None),
        (_, ["rewritten", version]) => Output::RulesRewritten(Some(version.as_bytes().into())),
        (_, ["rewrite"]) => Output::RuleEdited(EditOutcome::NeedsRewrite),
        (_, ["none"]) => Output::RuleEdited(EditOutcome::NoSuchRule),
        (_, ["made", previous, version, change, removed]) => {
            Output::RuleEdited(EditOutcome::Made(Box::new(MadeEdit {
                time,
                previous: previous.as_bytes().into(),
                version: version.as_bytes().into(),
                change: parse_change(change)?,
                removed: RuleLine::parse(removed),
            })))
        }
        _ => return None,
    };
    Some((output, Some(time)))
}

/// A missing key is empty. The script leaves `list` out if `changes` holds all that it does.
fn stored_rules(time: Millis, version: &str, changes: &str, list: Option<&str>) -> StoredRules {
    let mut lines = changes.lines();
    let mut rules =
        RuleSet::with_horizon(Micros(lines.next().and_then(|head| head.parse().ok()).unwrap_or(0)));
    lines.filter_map(parse_change).for_each(|change| _ = rules.apply(change));
    let mut stored =
        StoredRules { time, version: version.as_bytes().into(), rules, ..StoredRules::default() };
    let Some(list) = list else { return stored };
    // A line that was lifted or replaced in place has dashes for its slot.
    let listed = list.lines().skip(1).filter(|line| *line != MARKER && !line.starts_with('-'));
    let listed: Vec<_> = listed.filter_map(RuleLine::parse).collect();
    stored.unrecorded = stored.rules.add_listed(&listed);
    if list.lines().nth(1) == Some(MARKER) {
        stored.rules.lift_unlisted(&listed, time);
        if changes.is_empty() {
            // The lifts are lost, but the list still shows which rules are left.
            stored.rules.close(time);
            stored.unrecorded.clear();
        }
    }
    let has_rules = !changes.is_empty() || !list.is_empty();
    stored.needs_rewrite = has_rules || !version.is_empty();
    stored.is_emptied = !has_rules && !version.is_empty();
    stored
}

fn parse_change(text: &str) -> Option<RuleChange> {
    let [at, action @ ("add" | "lift"), _author, line] = text.splitn(4, '\t').collect::<Vec<_>>()[..] else {
        return None;
    };
    Some(RuleChange { at: Micros(at.parse().ok()?), is_lift: action == "lift", line: RuleLine::parse(line)? })
}

fn changes_text(rules: &RuleSet) -> String {
    let lines = rules.changes().into_iter().map(|RuleChange { at, is_lift, line }| {
        format!("{}\t{}\t\t{}\n", at.0, if *is_lift { "lift" } else { "add" }, line.text())
    });
    std::iter::once(format!("{}\n", rules.horizon().0)).chain(lines).collect()
}

fn list_text<'a>(lines: impl Iterator<Item = &'a RuleLine>) -> String {
    [LIST_HEAD, MARKER].into_iter().chain(lines.map(RuleLine::text)).flat_map(|line| [line, "\n"]).collect()
}

//! The rules in Redis: the arguments and replies of rules.lua, and the text of the keys.
//!
//! The *changes* hold the rules, with their lifts. The *list* holds them once more, in format 3, for its processes to read and
//! change. So either key can be rebuilt from the other.

use super::script::{RULES, RULES_VERSION, ScriptCall};
use crate::clock::{Micros, Millis};
use crate::rules::{Author, Draft, RuleAction, RuleChange, RuleLine, RuleSet};
use crate::store::call::Output;
use crate::store::rules::{
    EditOutcome, Expected, MadeEdit, RuleEdit, RulesOperation, StoredRules, version_of,
};

/// It says that a rule has ended, so format 3 counts the lines itself before it changes any.
const LIST_HEAD: &str = "00001\t0000000000000001\t9007199254740992";

/// The first line of each list that format 4 writes. Format 3's script takes the end `01` for never, while its readers take it
/// for a time in the past. So format 3 applies and lists no such rule, but it always keeps the line, and never deletes the keys or
/// gives them a TTL. A list that has the line has therefore lost nothing, and a rule that it lacks was lifted.
const MARKER: &str = "format-4-marker-\t4\t01\t0\t{\"type\":\"ban\",\"range\":\"0.0.0.0\"}";

/// The word for each action in the changes.
const ACTIONS: [(&str, RuleAction); 3] =
    [("add", RuleAction::Added), ("replace", RuleAction::Replaced), ("lift", RuleAction::Lifted)];
/// Starts the line of a change that is kept only for the history.
const SUPERSEDED: &str = "~";

pub const KEY_NAMES: [&str; 3] = ["version", "list", "changes"];

pub fn keys(prefix: &str) -> Vec<String> {
    KEY_NAMES.map(|name| format!("{prefix}:rules:{{all}}:{name}")).into()
}

pub fn encode(operation: &RulesOperation, prefix: &str) -> ScriptCall {
    let keys = keys(prefix);
    let of_version = |action: &str, keys| ScriptCall {
        source: Some(&RULES_VERSION.source),
        keys,
        arguments: vec![action.into()],
    };
    let arguments: Vec<Vec<u8>> = match operation {
        RulesOperation::Version { thorough: false } => {
            return ScriptCall { source: None, keys: keys[..1].into(), arguments: Vec::new() };
        }
        RulesOperation::Version { thorough: true } => return of_version("version", keys),
        RulesOperation::MarkIfEmpty => return of_version("mark", keys),
        RulesOperation::Read => vec!["read".into()],
        RulesOperation::Edit { edit, after, nonce } => {
            let (action, author, rest) = match edit.clone() {
                RuleEdit::Lift { id, lifter } => ("lift", lifter, vec![id]),
                RuleEdit::Add { draft: Draft { slot, id, length, json, author }, expected } => {
                    let expected = match expected {
                        Expected::Anything => "*".into(),
                        Expected::Nothing => String::new(),
                        Expected::Id(id) => id,
                    };
                    (
                        "add",
                        author,
                        vec![id, slot, length.0.to_string(), json, expected, list_text([].iter())],
                    )
                }
            };
            let start =
                [action.into(), after.0.to_string(), format!("{nonce:016x}"), author_text(&author).into()];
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
        (RulesOperation::Version { .. } | RulesOperation::MarkIfEmpty, [version]) => {
            Output::RulesVersion(version.as_bytes().into())
        }
        (RulesOperation::Read, [version]) => {
            Output::Rules(stored_rules(time, version, parts.get(1)?, parts.get(2).copied()))
        }
        (_, ["conflict"]) => Output::RulesRewritten(None),
        (_, ["rewritten", version]) => Output::RulesRewritten(Some(version.as_bytes().into())),
        (_, ["rewrite"]) => Output::RuleEdited(EditOutcome::NeedsRewrite),
        (_, ["unexpected"]) => Output::RuleEdited(EditOutcome::NotAsExpected),
        (_, ["made", previous, version, change, removed]) => {
            Output::RuleEdited(EditOutcome::Made(Box::new(MadeEdit {
                time,
                previous: previous.as_bytes().into(),
                version: version.as_bytes().into(),
                change: parse_change(change)?,
                removed: parse_with_author(removed),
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
    for line in lines {
        match line.strip_prefix(SUPERSEDED) {
            Some(line) => parse_change(line).into_iter().for_each(|change| rules.history.record(change)),
            None => parse_change(line).into_iter().for_each(|change| _ = rules.apply(change)),
        }
    }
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

fn parse_author(text: &str) -> Author {
    (!text.is_empty()).then(|| text.into())
}

fn author_text(author: &Author) -> &str {
    author.as_deref().unwrap_or_default()
}

/// A rule's author, and then its line.
fn parse_with_author(text: &str) -> Option<RuleLine> {
    let (author, line) = text.split_once('\t')?;
    Some(RuleLine::parse(line)?.by(parse_author(author)))
}

fn parse_change(text: &str) -> Option<RuleChange> {
    let [at, word, lifter, rule] = text.splitn(4, '\t').collect::<Vec<_>>()[..] else { return None };
    let (_, action) = ACTIONS.into_iter().find(|(each, _)| *each == word)?;
    Some(RuleChange {
        at: Micros(at.parse().ok()?),
        action,
        lifter: parse_author(lifter),
        line: parse_with_author(rule)?,
    })
}

fn change_text(start: &str, RuleChange { at, action, lifter, line }: &RuleChange) -> String {
    let (word, _) = ACTIONS.into_iter().find(|(_, each)| each == action).expect("each action has a word");
    let [lifter, author] = [lifter, &line.author].map(author_text);
    format!("{start}{}\t{word}\t{lifter}\t{author}\t{}\n", at.0, line.text())
}

fn changes_text(rules: &RuleSet) -> String {
    let superseded = rules.superseded().map(|change| change_text(SUPERSEDED, change));
    let standing = rules.changes().into_iter().map(|change| change_text("", change));
    std::iter::once(format!("{}\n", rules.horizon().0)).chain(superseded).chain(standing).collect()
}

fn list_text<'a>(lines: impl Iterator<Item = &'a RuleLine>) -> String {
    [LIST_HEAD, MARKER].into_iter().chain(lines.map(RuleLine::text)).flat_map(|line| [line, "\n"]).collect()
}

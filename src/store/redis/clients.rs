//! The calls of client.lua, and their replies.

use crate::clock::Millis;
use crate::store::call::{KeyPage, LegacyCount};

/// The pattern for every key that has this text and then a colon.
pub fn starting_with(text: &str) -> String {
    text.chars().flat_map(|c| ['\\', c]).chain([':', '*']).collect()
}

/// The key that routes the call, and its arguments.
pub fn scan(prefix: &str, client: &str, cursor: u64) -> (String, Vec<String>) {
    let tag = format!("{{{client}}}");
    // An account has its mark between the two.
    let pattern = starting_with(prefix) + &starting_with(&tag);
    (format!("{prefix}:{tag}"), vec!["scan".into(), cursor.to_string(), pattern, prefix.len().to_string()])
}

pub fn key_page(reply: &[u8]) -> Option<KeyPage> {
    let text = String::from_utf8_lossy(reply);
    let mut lines = text.lines();
    Some(KeyPage { cursor: lines.next()?.parse().ok()?, keys: lines.map(str::to_owned).collect() })
}

pub fn legacy_count(reply: &[u8]) -> Option<LegacyCount> {
    let mut numbers = str::from_utf8(reply).ok()?.lines().map(|line| line.parse().ok());
    Some(LegacyCount { count: numbers.next().flatten(), ttl: numbers.next().flatten().map(Millis) })
}

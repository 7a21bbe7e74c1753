//! The calls of client.lua, and their replies.

use crate::clock::Millis;
use crate::store::call::{KeyPage, StoredPeriod};

/// The pattern for every key that has this text and then a colon.
pub fn starting_with(text: &str) -> String {
    text.chars().flat_map(|c| ['\\', c]).chain([':', '*']).collect()
}

/// The key that routes the call, and its arguments.
pub fn scan(prefix: &str, client: &str, cursor: u64) -> (String, Vec<String>) {
    let start = format!("{prefix}:{{{client}}}");
    let arguments = vec!["scan".into(), cursor.to_string(), starting_with(&start), prefix.len().to_string()];
    (start, arguments)
}

pub fn key_page(reply: &[u8]) -> Option<KeyPage> {
    let text = String::from_utf8_lossy(reply);
    let mut lines = text.lines();
    Some(KeyPage { cursor: lines.next()?.parse().ok()?, keys: lines.map(str::to_owned).collect() })
}

pub fn stored_period(reply: &[u8]) -> Option<StoredPeriod> {
    let mut numbers = str::from_utf8(reply).ok()?.lines().map(|line| line.parse().ok());
    Some(StoredPeriod { count: numbers.next().flatten(), ttl: numbers.next().flatten().map(Millis) })
}

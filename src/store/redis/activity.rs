//! The keys, arguments and replies of activity.lua.

use crate::activity::Addition;
use crate::activity::bucket::{BucketId, HOURS, Totals};
use crate::clock::Millis;
use crate::key::ACTIVITY;
use crate::store::call::{ActivityAdded, Hints, StoredBuckets, StoredIndex};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

/// What `encodeURIComponent` escapes.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'!')
    .remove(b'~')
    .remove(b'*')
    .remove(b'\'')
    .remove(b'(')
    .remove(b')');

pub fn key(prefix: &str, name: &str) -> String {
    format!("{prefix}:{ACTIVITY}:{{all}}:{name}")
}

pub fn bucket_keys(prefix: &str, limiter: &str, ids: &[BucketId]) -> Vec<String> {
    let limiter = utf8_percent_encode(limiter, ESCAPED);
    ids.iter().map(|id| key(prefix, &format!("{limiter}:{}{}", id.scale.mark, id.number))).collect()
}

pub fn add_arguments(added: &Addition, hints: &Hints) -> Vec<Vec<u8>> {
    let name = utf8_percent_encode(&added.limiter.name.to_string(), ESCAPED).to_string();
    let line = serde_json::to_vec(&added.limiter).expect("it is plain data");
    let ttls = added.buckets().map(|id| id.expires().saturating_sub(hints.now).0);
    let numbers = [HOURS.at(hints.now).number, hints.may_be_first.into()].into_iter().chain(ttls);
    let numbers = numbers.map(|number| number.to_string().into());
    ["add".into(), name.into(), line, added.totals.encode()].into_iter().chain(numbers).collect()
}

pub fn added(reply: &[u8]) -> ActivityAdded {
    if reply.is_empty() { ActivityAdded::Yes } else { ActivityAdded::TooManyLimiters }
}

/// A line that this release cannot read is left out.
pub fn index(reply: &[u8]) -> Option<StoredIndex> {
    let (now, mut values) = values(reply)?;
    let lines = String::from_utf8_lossy(values.next()?);
    let known = lines.lines().filter_map(|line| serde_json::from_str(line.split('\t').nth(2)?).ok());
    Some(StoredIndex { now, known: known.collect() })
}

pub fn buckets(reply: &[u8]) -> Option<StoredBuckets> {
    Some(StoredBuckets(values(reply)?.1.map(Totals::decode).collect()))
}

/// The reply to a read has Redis's clock, and then each key's value after its length.
fn values(reply: &[u8]) -> Option<(Millis, impl Iterator<Item = &[u8]>)> {
    let (now, mut rest) = reply.split_first_chunk()?;
    let values = std::iter::from_fn(move || {
        let length = u32::from_be_bytes(rest.split_off(..4)?.try_into().ok()?);
        rest.split_off(..length as usize)
    });
    Some((Millis(f64::from_be_bytes(*now) as u64), values))
}

//! One limiter's counts for a minute or an hour, how they merge, and their stored bytes. docs/internals/stored-format.md has the
//! layout, and `merge` in src/store/redis/activity.lua does in Redis what [`Totals::merge`] does here.

use crate::clock::Millis;
use std::cmp::Reverse;
use strum::VariantArray;

/// How many entries of each kind a bucket keeps, and a report lists.
pub const TOP: usize = 10;
const NUMBER_BYTES: usize = 5;
const DIGEST_MARK: &str = "#";

/// The ids of the entries of kind `Total`.
pub const ADMITTED: &str = "a";
pub const REFUSED: &str = "r";
pub const WOULD_REFUSE: &str = "w";
pub const ADMITTED_IN_OUTAGE: &str = "A";
pub const REFUSED_IN_OUTAGE: &str = "R";

/// A bucket is `step` long, and is stored until it is `kept` steps old.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scale {
    pub mark: char,
    pub step: Millis,
    pub kept: u64,
}

pub const MINUTES: Scale = Scale { mark: 'm', step: Millis(60_000), kept: 61 };
pub const HOURS: Scale = Scale { mark: 'h', step: Millis(3_600_000), kept: 49 };

/// Names one minute or one hour.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BucketId {
    pub scale: Scale,
    /// Counted from the epoch.
    pub number: u64,
}

impl Scale {
    pub fn at(self, time: Millis) -> BucketId {
        BucketId { scale: self, number: time.bucket(self.step) }
    }

    /// The buckets from the one that holds `now - since` to the one that holds `now`.
    pub fn last(self, since: Millis, now: Millis) -> impl Iterator<Item = BucketId> {
        let numbers = self.at(now.saturating_sub(since)).number..=self.at(now).number;
        numbers.map(move |number| BucketId { scale: self, number })
    }
}

impl BucketId {
    pub fn starts(self) -> Millis {
        self.scale.step * self.number
    }

    pub fn expires(self) -> Millis {
        self.scale.step * (self.number + self.scale.kept)
    }
}

/// What an entry counts. The values are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantArray)]
pub enum EntryKind {
    Total = 0,
    /// Its id is a word such as `lock`, or `tier:<name>` or `rule:<id>`.
    Cause = 1,
    /// The id of these two is a client as it stands in a key.
    Refused = 2,
    Busy = 3,
    /// Beside each `Refused`, with the same id and count. Its label is the time of that client's last refusal, and then the cause.
    LastRefusal = 4,
    /// Its id is that of a line in the index, and its label the time of the last check by such a limiter.
    InUse = 5,
}

/// A label that starts with a time has it in this many digits, so that the later is the greater text.
const TIME_DIGITS: usize = 14;

impl EntryKind {
    fn is_dated(self) -> bool {
        matches!(self, Self::LastRefusal | Self::InUse)
    }

    /// What follows the id in Redis. Format 3 takes a client's label from an entry of any kind that has its id.
    fn id_suffix(self) -> &'static [u8] {
        if self == Self::LastRefusal { b" " } else { b"" }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BucketEntry {
    pub kind: EntryKind,
    pub id: String,
    /// Empty if it has none.
    pub label: String,
    pub count: u64,
    /// Its count, less the weights of the entries that were dropped beside it. The heaviest stay.
    pub weight: u64,
    /// The key behind a digest. Only a memory store has it, since a digest does not find a counter there.
    pub key: Option<Vec<u8>>,
}

impl BucketEntry {
    pub fn new(kind: EntryKind, id: impl Into<String>, count: u64) -> Self {
        Self { kind, id: id.into(), label: String::new(), count, weight: count, key: None }
    }

    pub fn dated(self, at: Millis, text: &str) -> Self {
        Self { label: format!("{:0TIME_DIGITS$}{text}", at.0), ..self }
    }

    /// What `dated` was given. `None` if a full bucket has dropped the label.
    pub fn date(&self) -> Option<(Millis, &str)> {
        let (time, text) = self.label.split_at_checked(TIME_DIGITS)?;
        Some((Millis(time.parse().ok()?), text))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Totals(pub Vec<BucketEntry>);

impl Totals {
    pub fn get(&self, kind: EntryKind, id: &str) -> Option<&BucketEntry> {
        self.0.iter().find(|entry| entry.kind == kind && entry.id == id)
    }

    /// Adds up the entries of one kind that have the same id, in the order in which they first appear.
    pub fn sum<'a>(kind: EntryKind, buckets: impl IntoIterator<Item = &'a Self>) -> Vec<BucketEntry> {
        let mut sums: Vec<BucketEntry> = Vec::new();
        for entry in buckets.into_iter().flat_map(|bucket| &bucket.0).filter(|entry| entry.kind == kind) {
            let Some(sum) = sums.iter_mut().find(|sum| sum.id == entry.id) else {
                sums.push(entry.clone());
                continue;
            };
            sum.count += entry.count;
            sum.weight += entry.weight;
            let is_later = || entry.label.bytes().take(TIME_DIGITS).ge(sum.label.bytes().take(TIME_DIGITS));
            if !entry.label.is_empty() && (!kind.is_dated() || is_later()) {
                sum.label.clone_from(&entry.label);
            }
        }
        sums
    }

    /// Keeps the ten heaviest of each kind, as the summary of Misra and Gries does. So a client that comes late can still get in.
    pub fn merge(&mut self, added: &Self) {
        let heaviest = EntryKind::VARIANTS.iter().flat_map(|&kind| {
            let mut ranked = Self::sum(kind, [&*self, added]);
            ranked.sort_by_key(|entry| Reverse(entry.weight));
            let dropped = ranked.get(TOP).map_or(0, |entry| entry.weight);
            ranked
                .into_iter()
                .take(TOP)
                .map(move |entry| BucketEntry { weight: entry.weight - dropped, ..entry })
        });
        self.0 = heaviest.collect();
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for BucketEntry { kind, id, label, count, weight, .. } in &self.0 {
            bytes.push(*kind as u8);
            for number in [weight, count] {
                bytes.extend(&number.to_be_bytes()[size_of::<u64>() - NUMBER_BYTES..]);
            }
            let digest = id.strip_prefix(DIGEST_MARK).and_then(|digits| const_hex::decode(digits).ok());
            let packed = digest.map(|digest| [DIGEST_MARK.as_bytes(), &digest].concat());
            let id = [packed.as_deref().unwrap_or(id.as_bytes()), kind.id_suffix()].concat();
            for text in [&id[..], label.as_bytes()] {
                let length = u8::try_from(text.len()).unwrap_or(u8::MAX);
                bytes.push(length);
                bytes.extend(&text[..length.into()]);
            }
        }
        bytes
    }

    /// It passes over entries of an unknown kind, and stops where the bytes are no entry.
    pub fn decode(mut bytes: &[u8]) -> Self {
        Self(std::iter::from_fn(|| take_entry(&mut bytes)).flatten().collect())
    }
}

/// `Some(None)` for an entry of an unknown kind.
fn take_entry(bytes: &mut &[u8]) -> Option<Option<BucketEntry>> {
    let kind = EntryKind::VARIANTS.get(usize::from(*bytes.split_off_first()?));
    let mut number =
        || Some(bytes.split_off(..NUMBER_BYTES)?.iter().fold(0, |high, &byte| high << 8 | u64::from(byte)));
    let (weight, count) = (number()?, number()?);
    let mut text = || bytes.split_off_first().and_then(|&length| bytes.split_off(..usize::from(length)));
    let (id, label) = (text()?, String::from_utf8_lossy(text()?).into_owned());
    let id = kind.and_then(|kind| id.strip_suffix(kind.id_suffix())).unwrap_or(id);
    let id = match id.strip_prefix(DIGEST_MARK.as_bytes()) {
        Some(digest) => format!("{DIGEST_MARK}{}", const_hex::encode(digest)),
        None => String::from_utf8_lossy(id).into_owned(),
    };
    Some(kind.map(|&kind| BucketEntry { kind, id, label, count, weight, key: None }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_stored_as_the_format_says_and_a_cut_one_is_left_out() {
        let digest = "ba7816bf8f01cfea414140de5dae2223";
        let entry = BucketEntry::new(EntryKind::Refused, format!("#{digest}"), 259);
        let bucket = Totals(vec![BucketEntry { weight: 258, label: "é".into(), ..entry }]);
        let bytes = bucket.encode();
        assert_eq!(const_hex::encode(&bytes), format!("02000000010200000001031123{digest}02c3a9"));
        for length in 0..bytes.len() {
            assert_eq!(Totals::decode(&[&bytes, &bytes[..length]].concat()), bucket);
        }
    }
}

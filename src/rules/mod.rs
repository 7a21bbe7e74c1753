//! Bans, overrides and exemptions: what one is, and what they come to for one request. src/admin/rules writes them.

mod book;
mod change;
mod history;
mod line;
mod set;

use crate::address::parse_range;
use crate::clock::Millis;
use crate::command::Command;
use crate::key::{Subject, secret_hash};
use crate::policy::{LARGEST_MAX, PerTier};
pub use book::Book;
pub use change::{RuleAction, RuleChange};
use ipnet::IpNet;
pub use line::{Author, Draft, RuleLine, RuleTerms};
use percent_encoding::percent_decode;
use serde::Serialize;
pub use set::{LEAST_ROOM, LostChanges, MOST_RULES, RuleSet};
use std::borrow::Cow;
use std::sync::Arc;

/// The digest of a key that is text.
pub type Key = u128;
/// Stands for the one client of all requests that have no address.
const UNKNOWN: Key = 0;

/// Changes with every change of the stored rules. It is empty while the store has none.
pub type Version = Arc<[u8]>;

/// For a client as it stands in keys. `None` for an address, which rules meet by range.
fn key_of(client: &[u8]) -> Option<Key> {
    match client {
        [b'=', text @ ..] => parse_key(&Subject::Text(&Cow::from(percent_decode(text))).client(true)),
        _ => parse_key(client),
    }
}

fn parse_key(client: &[u8]) -> Option<Key> {
    let mut digest = [0; size_of::<Key>()];
    match client {
        b"unknown" => Some(UNKNOWN),
        [b'#', digits @ ..] => {
            const_hex::decode_to_slice(digits, &mut digest).ok().map(|()| Key::from_be_bytes(digest))
        }
        _ => None,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Effect {
    Ban,
    Override(u64),
    Exempt,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Target {
    /// Everyone, under the limiter with this name's hash.
    Limiter(u64),
    Key(Key),
    Range(IpNet),
}

struct Rule {
    id: u64,
    effect: Effect,
    /// The hash of its name.
    limiter: Option<u64>,
    tier: Option<String>,
    /// On Redis's clock.
    ends: Millis,
}

impl Rule {
    fn parse(line: &RuleLine) -> Option<(Target, Self)> {
        let RuleTerms { kind, key, range, limiter, tier, max, .. } = line.terms()?;
        let limiter = limiter.map(secret_hash);
        let target = match (key, range) {
            (Some(key), None) => Target::Key(parse_key(key.as_bytes())?),
            (None, Some(range)) => Target::Range(parse_range(&range)?.trunc()),
            (None, None) if kind != "ban" => Target::Limiter(limiter?),
            _ => return None,
        };
        let effect = match (&*kind, max, &tier) {
            ("ban", None, None) => Effect::Ban,
            ("exempt", None, None) => Effect::Exempt,
            ("override", Some(max @ ..=LARGEST_MAX), _) if limiter.is_some() => Effect::Override(max),
            _ => return None,
        };
        let id = u64::from_str_radix(line.id(), 16).ok()?;
        Some((target, Self { id, effect, limiter, tier, ends: line.ends }))
    }
}

/// What the rules say of one request. The default changes nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ruling {
    /// When the longest ban ends, and its id.
    pub ban: Option<(Millis, u64)>,
    pub is_exempt: bool,
    /// Empty, or one for each tier.
    pub max: PerTier<Option<u64>>,
}

impl Ruling {
    /// Whether it answers the command, whatever the counters say.
    pub fn decides(&self, command: &Command) -> bool {
        (self.ban.is_some() || self.is_exempt) && matches!(command, Command::Acquire(..) | Command::Peek(_))
    }
}

/// Why an override does not apply as it was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum OverrideProblem {
    /// It names no tier of the limiter, or none where there are several.
    Tier,
    /// Its `max` is more than the algorithm takes, and is cut.
    Max,
}

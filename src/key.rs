//! The stored key format, written and read. docs/internals/stored-format.md specifies it.

use crate::address::Address;
use crate::algorithm::Algorithm;
use crate::calendar::Period;
use crate::clock::Millis;
pub use crate::id::{Id, secret_hash};
use crate::policy::{Policy, Tier};
use ipnet::Ipv6Net;
use jiff::civil::DateTime;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;
use smallvec::SmallVec;
use std::net::Ipv4Addr;

const ESCAPED_IN_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'_').remove(b'-').remove(b'/');
const ESCAPED_IN_KEYS: &AsciiSet = &ESCAPED_IN_NAMES.remove(b'@').remove(b'+');
const DIGEST_BYTES: usize = 16;
const LONGEST_PLAIN_KEY: usize = 64;
const DIGEST_MARK: u8 = b'#';
const PLAIN_MARK: u8 = b'=';
const DERIVED_MARK: &str = "@";
/// A quota's account. Its key is marked as a side key is, but it is a counter, and has an owner.
pub const ACCOUNT: &str = "account";
/// The kinds of side key: a line of processes that take turns, the marker that says who holds shares, a job, and the
/// thresholds that format 3 has reported.
pub const TURNS: &str = "turns";
pub const SHARES: &str = "shares";
pub const JOB: &str = "job";
pub const REPORTED: &str = "told";
/// `clear()` deletes the keys of activity with the side keys.
pub const ACTIVITY: &str = "activity";

/// A client as it stands in a key.
pub type Client = SmallVec<[u8; CLIENT_BYTES]>;
const CLIENT_BYTES: usize = 40;

/// Whom a check is about.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    Address(Address),
    /// UTF-8, with each lone surrogate in its three-byte form (WTF-8).
    Text(&'a [u8]),
    /// A client as it stands in keys, where its text is not at hand.
    Stored(&'a [u8]),
}

pub type Digest = [u8; DIGEST_BYTES];

/// A key's text, as it stands after the `=`.
pub fn escape_key(text: &[u8]) -> impl std::fmt::Display {
    percent_encode(text, ESCAPED_IN_KEYS)
}

pub fn digest_of(text: &[u8]) -> Digest {
    *digest(&SHA256, text).as_ref().first_chunk().expect("SHA-256 is longer")
}

impl Subject<'_> {
    pub fn client(&self, hash_keys: bool) -> Client {
        let mut out = Client::new();
        self.write(&mut out, hash_keys, digest_of);
        out
    }

    /// Replaces `out`.
    #[inline]
    fn write(&self, out: &mut Client, hash_keys: bool, digest: impl FnOnce(&[u8]) -> Digest) {
        match *self {
            Self::Text(text) if hash_keys || text.len() > LONGEST_PLAIN_KEY => {
                let mut marked = [DIGEST_MARK; CLIENT_BYTES];
                const_hex::encode_to_slice(digest(text), &mut marked[1..=2 * DIGEST_BYTES])
                    .expect("two digits a byte");
                *out = Client::from_buf_and_len(marked, 1 + 2 * DIGEST_BYTES);
            }
            Self::Text(text) => {
                *out = Client::from_slice(&[PLAIN_MARK]);
                percent_encode(text, ESCAPED_IN_KEYS)
                    .for_each(|piece| out.extend_from_slice(piece.as_bytes()));
            }
            Self::Address(address) => {
                out.clear();
                address.write(out).expect("a vector takes any write");
            }
            Self::Stored(client) => *out = Client::from_slice(client),
        }
    }
}

/// The digests of the latest keys, by id. They spare a busy key SHA-256.
#[derive(Default)]
pub struct Digests(Vec<[(Id, Digest); 2]>);

impl Digests {
    /// With 30,000, a miss of the processor's cache cost more than the digest that it saved.
    const PAIRS: usize = 256;

    /// Replaces `out` with the subject as it stands in keys.
    #[inline]
    pub fn write(&mut self, out: &mut Client, id: Id, subject: Subject, hash_keys: bool) {
        subject.write(out, hash_keys, |text| {
            if self.0.is_empty() {
                self.0 = vec![Default::default(); Self::PAIRS];
            }
            let pair = &mut self.0[id as usize % Self::PAIRS];
            if pair[0].0 != id && pair[1].0 != id {
                *pair = [(id, digest_of(text)), pair[0]];
            }
            pair[usize::from(pair[0].0 != id)].1
        });
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct Name {
    pub text: String,
    /// Made up for a limiter that has no `name`. The mark keeps it apart from every given one.
    pub derived: bool,
}

/// As people write it.
impl std::fmt::Display for Name {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}{}", if self.derived { DERIVED_MARK } else { "" }, self.text)
    }
}

/// A name and a policy: one budget for each client.
#[derive(Debug)]
pub struct Scope {
    pub name: Name,
    pub policy: Policy,
    /// Equal for equal scopes.
    pub id: u64,
    /// The hash of the name as people write it, which rules go by.
    pub name_id: u64,
    /// Each tier's name, or else its label.
    pub tier_names: Vec<String>,
    /// For each key of a check.
    tails: Vec<Tail>,
    /// Its keys have a hash tag, which keeps them in one slot of a cluster.
    pub is_tagged: bool,
    /// Some of its tiers are named, so other scopes of the same name reach their counters.
    pub has_names: bool,
    /// It is one fixed window with no name, no parts and no lockout, as `{ window, max }` is. Such checks take short cuts.
    pub is_bare: bool,
    /// Each tier as a policy of its own, for a store that keeps it apart.
    pub alone: Vec<Policy>,
    /// One for each kind of subject, so that no text can pass for an address. They depend on the name alone.
    hashers: [SipHasher13; 3],
}

/// What follows the client in a key.
#[derive(Debug)]
struct Tail {
    text: String,
    /// The same with the whole policy in it, even for a named tier. Side keys have this.
    in_policy: String,
    has_part: bool,
    /// Set if a bucket ends the key.
    window: Option<Millis>,
    /// Turns a client's id into its id in this tier, which is the same in every scope that has the tier.
    salt: u64,
}

impl Scope {
    pub fn new(name: &Name, policy: Policy) -> Self {
        let mark = if name.derived { DERIVED_MARK } else { "" };
        let escaped = format!("{mark}{}", percent_encode(name.text.as_bytes(), ESCAPED_IN_NAMES));
        let text = format!("{escaped}~{}", policy.label());
        let (id, has_names) = (secret_hash(&text), policy.tiers.iter().any(|tier| tier.name.is_some()));
        let is_tagged = policy.key_count() > 1 || policy.tiers[0].per.is_some() || has_names;
        let tails = policy.key_names().enumerate().map(|(place, label)| {
            let tier = policy.tiers.get(place);
            let in_policy = if is_tagged { format!("}}:{text}~{label}") } else { format!(":{text}") };
            let is_named = tier.is_some_and(|tier| tier.name.is_some());
            let text = if is_named { format!("}}:{escaped}~{label}") } else { in_policy.clone() };
            Tail {
                salt: id ^ secret_hash((0, &text)),
                text,
                in_policy,
                has_part: tier.is_some_and(|tier| tier.per.is_some()),
                window: tier.filter(|tier| tier.algorithm == Algorithm::FixedWindow).map(|tier| tier.window),
            }
        });
        let secret = |salt: u8| secret_hash((salt, &escaped));
        let hashers = [1, 3, 5].map(|salt| SipHasher13::new_with_keys(secret(salt), secret(salt + 1)));
        let alone =
            policy.tiers.iter().map(|tier| Policy { tiers: vec![tier.clone()], lockout: None }).collect();
        Self {
            name: name.clone(),
            name_id: secret_hash(name.to_string()),
            tier_names: policy.tiers.iter().map(Tier::shown_name).collect(),
            tails: tails.collect(),
            is_tagged,
            has_names,
            is_bare: policy.is_plain() && !has_names,
            alone,
            id,
            hashers,
            policy,
        }
    }

    /// With no name, the only tier.
    pub fn tier_named(&self, name: Option<&str>) -> Option<usize> {
        match name {
            Some(name) => self.tier_names.iter().position(|other| other == name),
            None => (self.tier_names.len() == 1).then_some(0),
        }
    }

    pub fn identify(&self, subject: Subject) -> Id {
        let [addresses, texts, stored] = &self.hashers;
        let hash = match subject {
            Subject::Address(Address::V4(ip)) => addresses.hash(&ip.octets()),
            Subject::Address(Address::V6(net)) => {
                let mut bytes = [net.prefix_len(); 17];
                bytes[..16].copy_from_slice(&net.addr().octets());
                addresses.hash(&bytes)
            }
            Subject::Address(Address::Unknown) => addresses.hash(&[]),
            Subject::Text(text) => texts.hash(text),
            Subject::Stored(client) => stored.hash(client),
        };
        hash ^ self.id
    }

    /// Stands for a client in the tier at `place`.
    #[inline]
    pub fn identify_in_tier(&self, client: Id, place: usize) -> Id {
        client ^ self.tails[place].salt
    }

    /// Stands for one part of a client in the tier at `place`.
    pub fn identify_part(&self, client: Id, place: usize, part: &[u8]) -> Id {
        secret_hash((self.identify_in_tier(client, place), part))
    }

    /// Replaces `key` with the policy's key at `place`, as it is named at `time`. `part` is for a tier with `per`. A
    /// period's key lacks its start, which the request knows.
    #[inline]
    pub fn write_key(
        &self,
        key: &mut Vec<u8>,
        prefix: &str,
        client: &[u8],
        part: &[u8],
        place: usize,
        time: Millis,
    ) {
        let Tail { text: tail, has_part, window, .. } = &self.tails[place];
        key.clear();
        key.extend_from_slice(prefix.as_bytes());
        key.extend_from_slice(if self.is_tagged { b":{" } else { b":" });
        key.extend_from_slice(client);
        key.extend_from_slice(tail.as_bytes());
        if *has_part {
            key.push(b'~');
            key.extend_from_slice(part);
        }
        if let Some(window) = window {
            key.push(b':');
            key.extend_from_slice(itoa::Buffer::new().format(time.bucket(*window)).as_bytes());
        }
    }

    /// Where the client starts in one of its keys, or of their side keys.
    pub fn client_start(&self, key: &[u8], prefix: &str) -> usize {
        let tag = key[prefix.len()..].iter().position(|&byte| byte == b'{');
        match tag.map(|tag| prefix.len() + tag + 1) {
            Some(start) if self.is_tagged => start,
            // The tag of a side key is then the counter's whole key.
            start => start.unwrap_or(0) + prefix.len() + 1,
        }
    }

    /// Replaces `key` with one that lies beside the tier's counter, in the same slot of a cluster. The tiers that
    /// count the whole key share one.
    pub fn write_side_key(
        &self,
        key: &mut Vec<u8>,
        (prefix, kind): (&str, &str),
        client: &[u8],
        part: &[u8],
        tier: usize,
        time: Millis,
    ) {
        let is_alike = |&other: &usize| !self.tails[other].has_part && !self.tails[tier].has_part;
        let time = if self.policy.is_lone_fixed_window() { time } else { Millis::ZERO };
        let tier = (0..tier).find(is_alike).unwrap_or(tier);
        self.write_key(key, prefix, client, part, tier, time);
        if self.is_tagged {
            let (Tail { text, in_policy, .. }, start) = (&self.tails[tier], prefix.len() + 2 + client.len());
            key.splice(start..start + text.len(), in_policy.bytes());
            mark_side_key(key, prefix, kind);
        } else {
            key.splice(..0, [prefix, ":", kind, ":{"].concat().bytes());
            key.push(b'}');
        }
    }
}

/// For a key with a hash tag.
pub fn mark_side_key(key: &mut Vec<u8>, prefix: &str, kind: &str) {
    key.push(b':');
    key.extend_from_slice(kind.as_bytes());
    key[prefix.len()..].rotate_right(1 + kind.len());
}

pub fn is_marked(key: &[u8], prefix: &str, kind: &str) -> bool {
    key.starts_with(format!("{prefix}:{kind}:{{").as_bytes())
}

pub fn is_side_key(key: &[u8], prefix: &str) -> bool {
    [TURNS, SHARES, JOB, REPORTED, ACTIVITY].iter().any(|kind| is_marked(key, prefix, kind))
}

/// Whose counter a key is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Owner {
    pub client: String,
    pub name: Name,
    pub policy: Policy,
    /// For a tier with `per`: its place, and the part as it stands in the key.
    pub part: Option<(usize, String)>,
    /// For format 3's count of a period: the local date and time of its start.
    pub legacy_label: Option<String>,
}

impl Owner {
    /// `None` for every key that this format would not write under `prefix`, another app's among them.
    pub fn of_key(key: &[u8], prefix: &str) -> Option<Self> {
        let rest = str::from_utf8(key).ok()?.strip_prefix(prefix)?.strip_prefix(':')?;
        let of_account = rest.strip_prefix(ACCOUNT).and_then(|rest| rest.strip_prefix(':'));
        let (head, tail) = of_account.unwrap_or(rest).split_once('~')?;
        let (client, name) = head.rsplit_once(':')?;
        let client = client.trim_matches(['{', '}']);
        let (tail, bucket) = tail.split_once(':').unwrap_or((tail, "0"));
        let policy = Policy::from_label(tail.split('~').next()?)?;
        let is_period = policy.key_count() == 1 && policy.tiers[0].period.is_some();
        let (legacy_label, bucket) = match (is_period, of_account) {
            (true, Some(_)) => (None, 0),
            (true, None) => (Some(bucket.parse::<DateTime>().ok()?.to_string()), 0),
            (false, Some(_)) => return None,
            (false, None) => (None, bucket.parse::<u64>().ok()?),
        };
        let name = Name {
            text: percent_decode_str(name.trim_start_matches(DERIVED_MARK)).decode_utf8().ok()?.into_owned(),
            derived: name.starts_with(DERIVED_MARK),
        };
        let scope = Scope::new(&name, policy);
        let mut written = Vec::new();
        let part = tail.rsplit('~').next()?;
        let place = scope.tails.iter().enumerate().position(|(place, tail)| {
            let time = Millis(bucket.saturating_mul(tail.window.unwrap_or_default().0));
            scope.write_key(&mut written, prefix, client.as_bytes(), part.as_bytes(), place, time);
            written.extend(legacy_label.iter().flat_map(|label| b":".iter().chain(label.as_bytes())));
            if of_account.is_some() {
                mark_side_key(&mut written, prefix, ACCOUNT);
            }
            written == key
        })?;
        let part = scope.tails[place].has_part.then(|| (place, part.to_owned()));
        let is_ours = is_client(client) && part.as_ref().is_none_or(|(_, part)| is_client(part));
        is_ours.then(|| Self { client: client.to_owned(), name, policy: scope.policy, part, legacy_label })
    }

    /// Set if it is a quota: an account, or a count of format 3.
    pub fn period(&self) -> Option<Period> {
        self.policy.tiers[0].period.filter(|_| self.policy.key_count() == 1)
    }

    /// Set if its key is an account's.
    pub fn account_period(&self) -> Option<Period> {
        self.period().filter(|_| self.legacy_label.is_none())
    }

    /// The key of format 3's count of one of its periods, without the prefix.
    pub fn legacy_key(&self, label: &str) -> String {
        let (mut key, part) = (Vec::new(), self.part.as_ref().map_or("", |(_, part)| part));
        let scope = Scope::new(&self.name, self.policy.clone());
        scope.write_key(&mut key, "", self.client.as_bytes(), part.as_bytes(), 0, Millis::ZERO);
        format!("{}:{label}", String::from_utf8_lossy(&key))
    }

    /// Set if its key is that of a named tier, which is reached with no other.
    pub fn tier_name(&self) -> Option<&str> {
        self.policy.tiers[0].name.as_deref().filter(|_| self.policy.key_count() == 1)
    }

    /// With its part, as in `=acme user:=ann`.
    pub fn shown_client(&self) -> String {
        let part = self
            .part
            .as_ref()
            .and_then(|(place, part)| Some((self.policy.tiers[*place].per.as_ref()?, part)));
        part.map_or_else(|| self.client.clone(), |(per, part)| format!("{} {per}:{part}", self.client))
    }
}

fn is_client(text: &str) -> bool {
    match text.as_bytes() {
        [DIGEST_MARK, digits @ ..] => {
            digits.len() == 2 * DIGEST_BYTES && digits.iter().all(u8::is_ascii_hexdigit)
        }
        [PLAIN_MARK, ..] => {
            let plain: Vec<u8> = percent_decode_str(&text[1..]).collect();
            Subject::Text(&plain).client(false).as_slice() == text.as_bytes()
        }
        _ => text == "unknown" || text.parse::<Ipv4Addr>().is_ok() || text.parse::<Ipv6Net>().is_ok(),
    }
}

/// Appends JS text as WTF-8, which keeps lone surrogates apart where UTF-8 would make them all U+FFFD.
#[inline]
pub fn append_wtf8(out: &mut Vec<u8>, units: &[u16]) {
    let (start, mut all) = (out.len(), 0);
    out.extend(units.iter().map(|&unit| {
        all |= unit;
        unit as u8
    }));
    if all >= 0x80 {
        out.truncate(start);
        append_wide(out, units);
    }
}

#[cold]
fn append_wide(out: &mut Vec<u8>, units: &[u16]) {
    for decoded in char::decode_utf16(units.iter().copied()) {
        match decoded.map_err(|error| error.unpaired_surrogate()) {
            Ok(c) => out.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes()),
            Err(lone) => out.extend([0xED, 0x80 | (lone >> 6 & 0x3F) as u8, 0x80 | (lone & 0x3F) as u8]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::seeded;
    use proptest::prelude::*;

    const POLICIES: [&str; 8] = [
        "1m@user+1m/tokens+manual",
        "1s+concurrent@user",
        "1m",
        "1m.sw",
        "1500ms.sl",
        "1d.tb",
        "1m+lock15m",
        "1s+1h.tb",
    ];

    fn keys(name: &Name, policy: &str, units: &[u16], hash_keys: bool) -> Vec<Vec<u8>> {
        let scope = Scope::new(name, Policy::from_label(policy).unwrap());
        let mut text = Vec::new();
        append_wtf8(&mut text, units);
        let client = Subject::Text(&text).client(hash_keys);
        let key = |part| {
            let mut key = Vec::new();
            scope.write_key(&mut key, "cooper:rl", &client, &client, part, Millis(1_792_592_580_000));
            key
        };
        (0..scope.policy.key_count()).map(key).collect()
    }

    fn awkward_text() -> impl Strategy<Value = Vec<u16>> {
        let marks: Vec<u16> = "{}:~#=%@*\n\0 a1".encode_utf16().chain([0xD800, 0xDC00, 0xFFFD]).collect();
        prop::collection::vec(prop::sample::select(marks), 0..4)
    }

    fn names() -> impl Strategy<Value = Name> {
        ("[a:~@{}%é]{1,3}", any::<bool>()).prop_map(|(text, derived)| Name { text, derived })
    }

    #[test]
    fn keys_of_other_apps_have_no_owner() {
        for key in [
            "cooper:rl:203.0.113.7:29876543",
            "cooper:rl:shop:203.0.113.7:login~1m:29876543",
            "cooper:rl2:203.0.113.7:login~1m:29876543",
            "cooper:rl:=a:=b:login~1m:29876543",
            "cooper:rl:203.0.113.7:login~60s:29876543",
            "cooper:rl:203.0.113.7:login~1m",
            "cooper:rl:{=a}:api~month",
            "cooper:rl:account:{=a}:api~month:2027-01-31T00:00:00",
            "cooper:rl:account:{=a}:api~burst=1s.tb",
            "cooper:rl:account:=a:api~month",
            "cooper:rl:job:{=a}:api~month:ba7816bf8f01cfea414140de5dae2223",
            "cooper:rl:=\x1b[2J:login~1m:29876543",
        ] {
            assert_eq!(Owner::of_key(key.as_bytes(), "cooper:rl"), None, "{key}");
        }
    }

    #[test]
    fn an_account_and_its_count_of_format_3_have_one_owner() {
        let label = "2027-01-31T00:00:00";
        for rest in ["{=a}:api~quota=month", "{2001:db8::/56}:api~week/tokens@user~=ann"] {
            let account = Owner::of_key(format!("rl:account:{rest}").as_bytes(), "rl").unwrap();
            assert_eq!(account.legacy_key(label), format!(":{rest}:{label}"));
            let legacy = Owner::of_key(account.legacy_key(label).as_bytes(), "").unwrap();
            assert_eq!((account.account_period(), legacy.account_period()), (legacy.period(), None));
            assert_eq!(legacy, Owner { legacy_label: Some(label.into()), ..account });
        }
    }

    proptest! {
        #![proptest_config(seeded(2048))]

        #[test]
        fn different_clients_or_limiters_never_share_a_key(
            a in (names(), prop::sample::select(&POLICIES[..]), awkward_text()),
            b in (names(), prop::sample::select(&POLICIES[..]), awkward_text()),
            hash_keys: bool,
        ) {
            let mine = keys(&a.0, a.1, &a.2, hash_keys);
            for other in [(&b.0, a.1, &a.2), (&a.0, b.1, &a.2), (&a.0, a.1, &b.2), (&b.0, b.1, &b.2)] {
                let shared = keys(other.0, other.1, other.2, hash_keys).iter().any(|key| mine.contains(key));
                prop_assert_eq!(shared, other == (&a.0, a.1, &a.2));
            }
        }

        #[test]
        fn every_key_is_printable_and_reads_back(
            name in names(), policy in prop::sample::select(&POLICIES[..]), text in awkward_text(), hash_keys: bool,
        ) {
            let keys = keys(&name, policy, &text, hash_keys);
            for key in &keys {
                prop_assert!(key.iter().all(u8::is_ascii_graphic));
                prop_assert_eq!(key.iter().filter(|c| b"{}".contains(c)).count(), if keys.len() > 1 { 2 } else { 0 });
                let owner = Owner::of_key(key, "cooper:rl").unwrap();
                prop_assert_eq!((&owner.name, owner.policy.label()), (&name, policy.to_owned()));
            }
        }
    }
}

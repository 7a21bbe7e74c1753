//! The parsers that the JS layer checks options and reads addresses with. Each throws the bare reason.

use super::from_json;
use crate::address::{self, Address};
use crate::algorithm::{holds, period, sliding_log};
use crate::calendar::{self, Anchor, Period, Zone};
use crate::clock;
use crate::duration;
use crate::engine;
use crate::error::Invalid;
use crate::key::{Subject, append_wtf8};
use crate::policy::{self, Policy};
use crate::selector::{BadClient, Selector};
use crate::store::redis::settings::{Endpoint, Settings};
use ipnet::IpNet;
use napi::Result;
use napi::bindgen_prelude::{Either, Utf16String};
use napi_derive::napi;

#[napi]
pub const MAX_TIERS: u32 = policy::MAX_TIERS as u32;
#[napi]
pub const PRIORITY_STEP: f64 = crate::command::WaitPriority::STEP as f64;
#[napi]
pub const MAX_LOCK_STEPS: u32 = crate::algorithm::lockout::MAX_LOCK_STEPS as u32;
#[napi]
pub const MAX_WAITERS_OF_KEY: u32 = engine::MAX_WAITERS_OF_KEY as u32;
#[napi]
pub const MAX_WAITERS: u32 = engine::MAX_WAITERS as u32;
#[napi]
pub const MAX_LIMITERS: u32 = crate::activity::MAX_LIMITERS as u32;
#[napi]
pub const DEFAULT_TTL_MS: u32 = holds::DEFAULT_TTL.0 as u32;
#[napi]
pub const LARGEST_LOG: u32 = sliding_log::LARGEST_LOG as u32;
#[napi]
pub const MAX_THRESHOLDS: u32 = period::MAX_THRESHOLDS as u32;
#[napi]
pub const THRESHOLD_PARTS: u32 = period::THRESHOLD_PARTS as u32;
#[napi]
pub const EARLIEST: f64 = calendar::EARLIEST as f64;
#[napi]
pub const LATEST: f64 = calendar::LATEST as f64;

#[napi(object)]
pub struct Moment {
    pub time: f64,
    pub is_local: bool,
    /// The name in the text's brackets.
    pub zone: Option<String>,
}

#[napi(catch_unwind)]
pub fn parse_moment(text: String) -> Result<Moment> {
    let (anchor, zone) = Anchor::parse_with_zone(&text)?;
    let time = anchor.instant(Zone::default()).unwrap_or_default() as f64;
    Ok(Moment { time, is_local: matches!(anchor, Anchor::Local(_)), zone })
}

#[napi(catch_unwind)]
pub fn local_to_instant(time: f64, zone: u32) -> f64 {
    Anchor::Local(time as i64).instant(Zone(zone as usize)).unwrap_or_default() as f64
}

/// The id of any text as a key, as admin actions take it.
#[napi(catch_unwind)]
pub fn key_id(key: Utf16String) -> String {
    let mut text = Vec::new();
    append_wtf8(&mut text, &key);
    Selector::Key(text).id()
}

/// Each id that a store may give a key, or an address, by its `hashKeys` and its limiter's `ipv6Subnet`.
#[napi(catch_unwind)]
pub fn client_ids(key: Utf16String, is_address: bool) -> Vec<String> {
    let mut text = Vec::new();
    append_wtf8(&mut text, &key);
    let ids: Vec<_> = match is_address {
        true => {
            (1..=128).map(|subnet| Subject::Address(Address::parse(&text, subnet)).client(false)).collect()
        }
        false => [true, false].map(|hash_keys| Subject::Text(&text).client(hash_keys)).into(),
    };
    ids.iter().map(|id| String::from_utf8_lossy(id).into_owned()).collect()
}

#[napi(catch_unwind)]
pub fn parse_zone(name: String) -> Result<u32> {
    Ok(Zone::parse(&name)?.0 as u32)
}

#[napi(catch_unwind)]
pub fn longest_period(period: String) -> f64 {
    period.parse().map_or(0, |period: Period| period.window().0) as f64
}

#[napi(catch_unwind)]
pub fn parse_duration(text: String) -> Result<f64> {
    Ok(duration::parse(&text)?.0 as f64)
}

/// The policy's text in keys, then each tier's.
#[napi(catch_unwind)]
pub fn policy_labels(policy: String) -> Result<Vec<String>> {
    let policy: Policy = from_json(&policy)?;
    Ok([policy.label()].into_iter().chain(policy.tiers.iter().map(|tier| tier.label())).collect())
}

#[napi(object)]
pub struct ReadClient {
    /// What an action takes. It has a key's text, where that was given.
    pub selector: String,
    /// As a rule lists it.
    pub id: String,
    pub is_address: bool,
}

#[napi(object)]
pub struct RefusedClient {
    pub reason: String,
    pub advice: String,
}

#[napi(catch_unwind)]
pub fn read_client(
    #[napi(ts_arg_type = "'key' | 'ip' | 'id' | 'word'")] form: String,
    units: Utf16String,
) -> Either<ReadClient, RefusedClient> {
    let (text, mut key) = (String::from_utf16_lossy(&units), Vec::new());
    append_wtf8(&mut key, &units);
    let read = match &*form {
        "key" => Selector::from_key(&key),
        "ip" => Selector::from_ip(&text),
        "id" => Selector::from_id(&text),
        _ => Selector::from_word(&text),
    };
    match read {
        Ok(client) => Either::A(ReadClient {
            selector: client.id(),
            id: client.hashed().id(),
            is_address: matches!(client, Selector::Range(_)),
        }),
        Err(BadClient { reason, advice }) => Either::B(RefusedClient { reason: reason.into(), advice }),
    }
}

/// The clock that a memory store goes by, in epoch milliseconds.
#[napi(catch_unwind)]
pub fn now() -> f64 {
    clock::now().millis().0 as f64
}

#[napi(catch_unwind)]
pub fn check_url(url: String) -> Result<()> {
    Ok(Endpoint::parse(&url).map(drop)?)
}

/// True if they need the roots that the runtime trusts.
#[napi(catch_unwind)]
pub fn check_redis_options(options: String) -> Result<bool> {
    let settings = Settings::new(from_json(&options)?, None)?;
    Ok(settings.login.tls && settings.tls.needs_roots())
}

/// The clean form of an address.
#[napi(catch_unwind)]
pub fn clean_address(text: String) -> Option<String> {
    address::parse_ip(&text).map(|ip| ip.to_string())
}

/// The address that its client is counted by: for IPv6, the first of its network, or the IPv4 address inside it.
#[napi(catch_unwind)]
pub fn counted_address(text: String, ipv6_subnet: u8) -> Option<String> {
    Address::parse(text.as_bytes(), ipv6_subnet).ip().map(|ip| ip.to_string())
}

#[napi]
pub struct Ranges(Vec<IpNet>);

#[napi]
impl Ranges {
    #[napi(constructor, catch_unwind)]
    pub fn new(ranges: Vec<String>) -> Result<Self> {
        let parse = |text: &String| {
            address::parse_range(text)
                .ok_or_else(|| Invalid(format!("{text:?} is not an address or a range")))
        };
        Ok(Self(ranges.iter().map(parse).collect::<std::result::Result<_, _>>()?))
    }

    #[napi(catch_unwind)]
    pub fn contains(&self, address: String) -> bool {
        address::parse_ip(&address).is_some_and(|ip| self.0.iter().any(|range| range.contains(&ip)))
    }
}

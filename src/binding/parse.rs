//! The parsers that the JS layer checks options and reads addresses with. Each throws the bare reason.

use super::from_json;
use crate::address::{self, Address};
use crate::algorithm::{holds, sliding_log};
use crate::duration;
use crate::engine;
use crate::error::Invalid;
use crate::policy::{self, Policy};
use crate::store::redis::settings::{Endpoint, Settings};
use ipnet::IpNet;
use napi::Result;
use napi_derive::napi;

#[napi]
pub const MAX_TIERS: u32 = policy::MAX_TIERS as u32;
#[napi]
pub const MAX_WAITERS_OF_KEY: u32 = engine::MAX_WAITERS_OF_KEY as u32;
#[napi]
pub const MAX_WAITERS: u32 = engine::MAX_WAITERS as u32;
#[napi]
pub const DEFAULT_TTL_MS: u32 = holds::DEFAULT_TTL.0 as u32;
#[napi]
pub const LARGEST_LOG: u32 = sliding_log::LARGEST_LOG as u32;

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

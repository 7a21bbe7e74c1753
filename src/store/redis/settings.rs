//! Where Redis is and how to reach it, checked once.

pub use super::endpoint::{Endpoint, ServerAddress};
use super::password::Passwords;
use crate::clock::{Micros, Millis};
use crate::error::Invalid;
use crate::net::tls::{Tls, TlsOptions};
use serde::Deserialize;
use std::sync::Arc;

/// A connection may take this long even when checks may not, so a distant server with TLS can be joined.
/// With the pause between attempts, it keeps recovery within two seconds.
const CONNECT_TIMEOUT: Micros = Micros(1_500_000);
/// Between attempts to reach a server that is down, and between lookups.
pub const PROBE_PAUSE: Micros = Micros(250_000);

/// All that follows from `timeout`. The examples are for the default, 250 ms.
#[derive(Clone, Copy)]
pub struct Timing {
    pub timeout: Micros,
    /// What a timer may be late by: 5 ms.
    pub margin: Micros,
    /// A job is answered by then: 245 ms.
    pub deadline: Micros,
    /// A server that is silent for this long is down: 235 ms. Its breaker opens just before its jobs are due.
    pub silence: Micros,
    pub connect: Micros,
    /// How long one of several addresses or sources may keep the others waiting: 50 ms.
    pub stagger: Micros,
}

impl Timing {
    pub fn new(timeout: Micros) -> Self {
        let margin = (timeout / 40).clamp(Micros(1000), Micros(5000));
        let (deadline, silence) = (timeout.saturating_sub(margin), timeout.saturating_sub(margin * 3));
        Self {
            timeout,
            margin,
            deadline,
            silence,
            connect: timeout.max(CONNECT_TIMEOUT),
            stagger: (timeout / 5).min(PROBE_PAUSE),
        }
    }
}

/// `redisStore`'s options, as the JS layer resolved them.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Options {
    pub urls: Vec<String>,
    pub topology: Topology,
    pub username: Option<String>,
    pub password: Option<String>,
    pub tls: Option<TlsOptions>,
    pub prefix: String,
    pub timeout: Millis,
    pub hash_keys: bool,
    #[serde(default)]
    pub sharded: bool,
    #[serde(default)]
    pub runtime_roots: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Topology {
    Single,
    Cluster,
    /// With the name of the primary.
    Sentinel(String),
}

pub struct Settings {
    pub topology: Topology,
    /// The server, the cluster's seeds, or the sentinels.
    pub seeds: Vec<Endpoint>,
    /// How to log in to a server that holds counters.
    pub login: Endpoint,
    pub tls: Tls,
    pub prefix: String,
    pub timing: Timing,
    pub hash_keys: bool,
    /// A proxy routes each call by its first key.
    pub sharded: bool,
}

impl Settings {
    pub fn new(options: Options, passwords: Option<Arc<Passwords>>) -> Result<Self, Invalid> {
        let mut seeds = options.urls.iter().map(|url| Endpoint::parse(url)).collect::<Result<Vec<_>, _>>()?;
        seeds.iter_mut().for_each(|seed| seed.tls |= options.tls.is_some());
        let mut login = seeds.first().cloned().ok_or_else(|| Invalid::new("it has no address"))?;
        (login.tls, login.passwords) = (seeds.iter().any(|seed| seed.tls), passwords);
        if seeds.iter().any(|seed| login.tls && matches!(seed.address, ServerAddress::Unix(_))) {
            return Err(Invalid::new("a Unix socket has no TLS"));
        }
        if let Topology::Sentinel(_) = options.topology {
            // A sentinel's URL holds that sentinel's own credentials, and the primary's database.
            (login.username, login.password) = (options.username, options.password);
            seeds.iter_mut().for_each(|seed| seed.database = 0);
        } else {
            login.username = options.username.or(login.username);
            login.password = options.password.or(login.password);
            seeds
                .iter_mut()
                .for_each(|seed| *seed = Endpoint { address: seed.address.clone(), ..login.clone() });
        }
        Ok(Self {
            topology: options.topology,
            seeds,
            login,
            tls: Tls::new(options.tls.unwrap_or_default(), options.runtime_roots)?,
            prefix: options.prefix,
            timing: Timing::new(options.timeout.micros()),
            hash_keys: options.hash_keys,
            sharded: options.sharded,
        })
    }

    /// A server that holds counters.
    pub fn server(&self, address: ServerAddress) -> Endpoint {
        Endpoint { address, ..self.login.clone() }
    }
}

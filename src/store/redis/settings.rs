//! Where Redis is and how to reach it, checked once.

use super::tls::{Tls, TlsOptions};
use crate::clock::{Micros, Millis};
use crate::error::Invalid;
use redis::{ConnectionAddr, IntoConnectionInfo};
use serde::Deserialize;
use std::fmt;
use std::path::PathBuf;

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
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Topology {
    Single,
    Cluster,
    /// With the name of the primary.
    Sentinel(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Tcp(String, u16),
    Unix(PathBuf),
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp(host, port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp(host, port) => write!(f, "{host}:{port}"),
            Self::Unix(path) => write!(f, "{}", path.display()),
        }
    }
}

/// It has no `Debug`, so that the password cannot reach a message.
#[derive(Clone)]
pub struct Endpoint {
    pub address: Address,
    pub tls: bool,
    pub username: Option<String>,
    pub password: Option<String>,
    pub database: i64,
}

impl Endpoint {
    /// No reason given here repeats any part of the URL.
    pub fn parse(url: &str) -> Result<Self, Invalid> {
        let url = url.trim().trim_matches(['"', '\'']);
        let default_scheme = if url.starts_with('/') { "unix" } else { "redis" };
        let (scheme, rest) = url.split_once("://").unwrap_or((default_scheme, url));
        let unescaped =
            rest.rsplit_once('@').is_some_and(|(credentials, _)| credentials.contains(['/', '?', '#']));
        if unescaped && !scheme.contains("unix") {
            return Err(Invalid::new("a \"/\", \"?\" or \"#\" in its password must be percent-encoded"));
        }
        let info = format!("{scheme}://{rest}").into_connection_info().map_err(|error| {
            Invalid::new(match error.to_string().contains("database") {
                true => "its path is not a database number",
                false => "it is not a host, a socket's path, or a redis, rediss, valkey, valkeys or unix URL",
            })
        })?;
        let (address, tls) = match info.addr().clone() {
            ConnectionAddr::Tcp(host, port) => (Address::Tcp(host, port), false),
            ConnectionAddr::TcpTls { host, port, insecure: false, .. } => (Address::Tcp(host, port), true),
            ConnectionAddr::Unix(path) => (Address::Unix(path), false),
            _ => {
                return Err(Invalid::new("certificates are always verified, so pass a private CA as tls.ca"));
            }
        };
        if matches!(&address, Address::Tcp(host, _) if host.contains([',', '=', ';', '%'])) {
            return Err(Invalid::new("its host is not one host name"));
        }
        let login = info.redis_settings();
        let (username, password) = (login.username().map(str::to_owned), login.password().map(str::to_owned));
        Ok(Self { address, tls, username, password, database: login.db() })
    }
}

pub struct Settings {
    pub topology: Topology,
    /// The server, the cluster's seeds, or the sentinels.
    pub seeds: Vec<Endpoint>,
    /// How to log in to a server that holds counters.
    login: Endpoint,
    pub tls: Tls,
    pub prefix: String,
    pub timing: Timing,
    pub hash_keys: bool,
}

impl Settings {
    pub fn new(options: Options) -> Result<Self, Invalid> {
        let mut seeds = options.urls.iter().map(|url| Endpoint::parse(url)).collect::<Result<Vec<_>, _>>()?;
        seeds.iter_mut().for_each(|seed| seed.tls |= options.tls.is_some());
        let mut login = seeds.first().cloned().ok_or_else(|| Invalid::new("it has no address"))?;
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
            tls: Tls::new(options.tls.unwrap_or_default())?,
            prefix: options.prefix,
            timing: Timing::new(options.timeout.micros()),
            hash_keys: options.hash_keys,
        })
    }

    /// A server that holds counters.
    pub fn server(&self, address: Address) -> Endpoint {
        Endpoint { address, ..self.login.clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::seeded;
    use proptest::prelude::*;

    #[test]
    fn reads_addresses_as_people_paste_them() {
        for (url, address, tls) in [
            ("cache.internal", "cache.internal:6379", false),
            (" cache.internal:6380\n", "cache.internal:6380", false),
            ("\"redis://cache.internal/2\"", "cache.internal:6379", false),
            ("REDISS://user:p@ss@cache.internal", "cache.internal:6379", true),
            ("valkey://[::1]:7000", "[::1]:7000", false),
            #[cfg(unix)]
            ("/run/redis.sock", "/run/redis.sock", false),
        ] {
            let endpoint = Endpoint::parse(url).unwrap();
            assert_eq!((endpoint.address.to_string().as_str(), endpoint.tls), (address, tls), "{url}");
        }
    }

    proptest! {
        #![proptest_config(seeded(1024))]

        #[test]
        fn no_part_of_a_password_is_taken_for_the_host(password in "[0-9a@/?#:%,=]{1,6}") {
            if let Ok(endpoint) = Endpoint::parse(&format!("redis://user:{password}@cache:1")) {
                prop_assert_eq!(endpoint.address.to_string(), "cache:1");
            }
        }

        #[test]
        fn an_encoded_password_reads_back(password in ".{1,12}") {
            let encoded = percent_encoding::utf8_percent_encode(&password, percent_encoding::NON_ALPHANUMERIC);
            let endpoint = Endpoint::parse(&format!("redis://:{encoded}@cache")).unwrap();
            prop_assert_eq!(endpoint.password, Some(password));
        }
    }
}

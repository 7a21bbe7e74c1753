//! Where Redis is and how to reach it, checked once.

use super::tls::{Tls, TlsOptions};
use crate::clock::{Micros, Millis};
use crate::error::Invalid;
use redis::{ConnectionAddr, IntoConnectionInfo};
use serde::Deserialize;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

/// A connection may take this long even when checks may not, so a distant server with TLS can be joined.
/// With the pause between attempts, it keeps recovery within two seconds.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);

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
pub enum Place {
    Tcp(String, u16),
    Unix(PathBuf),
}

impl fmt::Display for Place {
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
    pub place: Place,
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
        let (place, tls) = match info.addr().clone() {
            ConnectionAddr::Tcp(host, port) => (Place::Tcp(host, port), false),
            ConnectionAddr::TcpTls { host, port, insecure: false, .. } => (Place::Tcp(host, port), true),
            ConnectionAddr::Unix(path) => (Place::Unix(path), false),
            _ => {
                return Err(Invalid::new("certificates are always verified, so pass a private CA as tls.ca"));
            }
        };
        if matches!(&place, Place::Tcp(host, _) if host.contains([',', '=', ';', '%'])) {
            return Err(Invalid::new("its host is not one host name"));
        }
        let login = info.redis_settings();
        let (username, password) = (login.username().map(str::to_owned), login.password().map(str::to_owned));
        Ok(Self { place, tls, username, password, database: login.db() })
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
    pub timeout: Micros,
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
            seeds.iter_mut().for_each(|seed| *seed = Endpoint { place: seed.place.clone(), ..login.clone() });
        }
        Ok(Self {
            topology: options.topology,
            seeds,
            login,
            tls: Tls::new(options.tls.unwrap_or_default())?,
            prefix: options.prefix,
            timeout: options.timeout * 1000,
            hash_keys: options.hash_keys,
        })
    }

    /// A server that holds counters.
    pub fn server(&self, place: Place) -> Endpoint {
        Endpoint { place, ..self.login.clone() }
    }

    pub fn connect_timeout(&self) -> Duration {
        CONNECT_TIMEOUT.max(Duration::from_micros(self.timeout))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::seeded;
    use proptest::prelude::*;

    #[test]
    fn reads_addresses_as_people_paste_them() {
        for (url, place, tls) in [
            ("cache.internal", "cache.internal:6379", false),
            (" cache.internal:6380\n", "cache.internal:6380", false),
            ("\"redis://cache.internal/2\"", "cache.internal:6379", false),
            ("REDISS://user:p@ss@cache.internal", "cache.internal:6379", true),
            ("valkey://[::1]:7000", "[::1]:7000", false),
            #[cfg(unix)]
            ("/run/redis.sock", "/run/redis.sock", false),
        ] {
            let endpoint = Endpoint::parse(url).unwrap();
            assert_eq!((endpoint.place.to_string().as_str(), endpoint.tls), (place, tls), "{url}");
        }
    }

    proptest! {
        #![proptest_config(seeded(1024))]

        #[test]
        fn no_part_of_a_password_is_taken_for_the_host(password in "[0-9a@/?#:%,=]{1,6}") {
            if let Ok(endpoint) = Endpoint::parse(&format!("redis://user:{password}@cache:1")) {
                prop_assert_eq!(endpoint.place.to_string(), "cache:1");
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

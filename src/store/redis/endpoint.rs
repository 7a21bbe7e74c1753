//! One server's address and login, read from a URL.

use super::password::Passwords;
use crate::error::Invalid;
use percent_encoding::percent_decode_str;
use redis::{ConnectionAddr, IntoConnectionInfo};
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ServerAddress {
    Tcp(String, u16),
    Unix(PathBuf),
}

impl fmt::Display for ServerAddress {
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
    pub address: ServerAddress,
    pub tls: bool,
    pub username: Option<String>,
    pub password: Option<String>,
    /// Gives the password anew for each connection.
    pub passwords: Option<Arc<Passwords>>,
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
            return Err(Invalid::new(
                "a \"/\", \"?\", \"#\" or \"@\" in its password must be percent-encoded",
            ));
        }
        if cfg!(windows) && scheme.contains("unix") {
            return Err(Invalid::new("a Unix socket cannot be used on Windows"));
        }
        let info = format!("{scheme}://{rest}").into_connection_info().map_err(|error| {
            Invalid::new(match error.to_string().contains("database") {
                true => "its path is not a database number",
                false => "it is not a host, a socket's path, or a redis, rediss, valkey, valkeys or unix URL",
            })
        })?;
        let (address, tls) = match info.addr().clone() {
            ConnectionAddr::Tcp(host, port) => (ServerAddress::Tcp(host, port), false),
            ConnectionAddr::TcpTls { host, port, insecure: false, .. } => {
                (ServerAddress::Tcp(host, port), true)
            }
            ConnectionAddr::Unix(path) => (ServerAddress::Unix(path), false),
            _ => {
                return Err(Invalid::new(
                    "#insecure is not read: pass tls.ca, or tls.rejectUnauthorized: false",
                ));
            }
        };
        if matches!(&address, ServerAddress::Tcp(host, _) if host.contains([',', '=', ';', '%'])) {
            return Err(Invalid::new("its host is not one host name"));
        }
        let login = info.redis_settings();
        let (username, password) = (login.username().map(str::to_owned), login.password().map(str::to_owned));
        let mut endpoint = Self { address, tls, username, password, passwords: None, database: login.db() };
        let query =
            rest.split('#').next().and_then(|rest| rest.split_once('?')).map_or("", |(_, query)| query);
        for (name, value) in query.split('&').map(|pair| pair.split_once('=').unwrap_or((pair, ""))) {
            // A "+" stays one, since access keys are pasted as they are.
            endpoint.apply(&name.to_lowercase(), &percent_decode_str(value).decode_utf8_lossy())?;
        }
        Ok(endpoint)
    }

    /// One parameter of the URL's query. Those that other clients read, such as `family`, are passed over.
    fn apply(&mut self, name: &str, value: &str) -> Result<(), Invalid> {
        let differs = match name {
            "db" => {
                let database = value.parse().map_err(|_| Invalid::new("its db is not a database number"))?;
                ![0, database].contains(&std::mem::replace(&mut self.database, database))
            }
            "username" | "password" if !value.is_empty() => {
                let field = if name == "username" { &mut self.username } else { &mut self.password };
                field.replace(value.to_owned()).is_some_and(|earlier| earlier != value)
            }
            // Each client spells it in its own way, and none of them may be sent in plain text.
            _ if name.contains("tls") || name.contains("ssl") => {
                let is_switch =
                    ["tls", "ssl", "sslmode", "usetls", "usessl", "use_tls", "use_ssl"].contains(&name);
                self.tls |= !is_switch
                    || !["false", "0", "no", "off", "disable"].contains(&value.to_lowercase().as_str());
                false
            }
            _ => false,
        };
        if differs { Err(Invalid(format!("it gives two values for {name}"))) } else { Ok(()) }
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
            ("cache.internal?tls=true", "cache.internal:6379", true),
            ("redis://cache.internal/?family=0&SSL=True", "cache.internal:6379", true),
            ("redis://cache.internal?ssl_cert_reqs=none", "cache.internal:6379", true),
            ("redis://cache.internal?tls", "cache.internal:6379", true),
            ("redis://cache.internal?tls=false", "cache.internal:6379", false),
            ("rediss://cache.internal?tls=false", "cache.internal:6379", true),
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

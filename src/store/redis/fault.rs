//! Makes a [`Fault`] of what Redis or a socket says.

use super::settings::Endpoint;
use crate::clock::Micros;
pub use crate::event::{Fault, FaultKind};
use redis::ServerError;
use std::error::Error;
use std::fmt::Display;

const LONGEST_DETAIL: usize = 200;

impl FaultKind {
    /// What an error from Redis says of the whole server. `None` if it may be about one key.
    pub fn of_reply(text: &str) -> Option<Self> {
        let has = |words: &[&str]| words.iter().any(|word| text.contains(word));
        // Before a login, Valkey 9 takes a long command for "Protocol error: unauthenticated multibulk length".
        if has(&["AUTH", "WRONGPASS", "unauthenticated"]) {
            Some(Self::Password)
        } else if has(&["NOPERM", "ACL failure", "The user executing the script"]) {
            Some(Self::Acl)
        } else {
            let codes =
                ["READONLY", "OOM ", "MISCONF", "NOREPLICAS", "LOADING", "BUSY", "MASTERDOWN", "CLUSTERDOWN"];
            has(&codes).then_some(Self::Refused)
        }
    }

    /// Such a server takes a connection and a probe, so only a counted check shows that it has recovered.
    pub fn passes_a_probe(self) -> bool {
        matches!(self, Self::Acl | Self::Refused)
    }
}

impl Fault {
    pub fn new(cause: FaultKind, endpoint: &Endpoint, detail: impl Display) -> Self {
        let mut detail = detail.to_string();
        if let Some(password) = endpoint.password.as_deref().filter(|password| !password.is_empty()) {
            detail = detail.replace(password, "***");
        }
        // A server repeats the arguments of a command that it does not know, and may cut them short.
        let detail = detail.split(", with args").next().unwrap_or_default();
        let detail = detail.chars().filter(|c| !c.is_control()).take(LONGEST_DETAIL).collect();
        Self { cause, server: endpoint.address.to_string(), detail }
    }

    pub fn of_reply(endpoint: &Endpoint, text: &str) -> Self {
        Self::new(FaultKind::of_reply(text).unwrap_or(FaultKind::Refused), endpoint, text)
    }

    pub fn of_error(endpoint: &Endpoint, error: &ServerError) -> Self {
        Self::of_reply(endpoint, &format!("{} {}", error.code(), error.details().unwrap_or_default()))
    }

    /// Whether this error reply would be the same for any key.
    pub fn is_of_server(&self) -> bool {
        matches!(FaultKind::of_reply(&self.detail), Some(FaultKind::Password | FaultKind::Refused))
    }

    /// Whether this error reply proves that nothing was written.
    pub fn is_rejection(&self) -> bool {
        FaultKind::of_reply(&self.detail).is_some() || self.detail.contains("WRONGTYPE")
    }

    pub fn timeout(endpoint: &Endpoint, waited: Micros) -> Self {
        match endpoint.passwords.as_ref().is_some_and(|passwords| passwords.is_awaited()) {
            true => Self::no_password(endpoint, format!("gave nothing within {} ms", waited.millis().0)),
            false => Self::new(FaultKind::Timeout, endpoint, format!("waited {} ms", waited.millis().0)),
        }
    }

    /// ts/queue/diagnostics.ts knows it by its first words.
    pub fn no_password(endpoint: &Endpoint, reason: String) -> Self {
        Self::new(FaultKind::Password, endpoint, format!("the password function {reason}"))
    }

    pub fn strange_reply(endpoint: &Endpoint) -> Self {
        Self::new(FaultKind::Refused, endpoint, "the reply is not one that Redis would give")
    }

    /// An error of the socket has `cause`, unless it comes from TLS's handling of a certificate.
    pub fn of_socket(cause: FaultKind, endpoint: &Endpoint, error: impl Error) -> Self {
        let text = error.to_string();
        let certificate = ["ertificate", "UnknownCA"].iter().any(|word| text.contains(word));
        Self::new(if certificate { FaultKind::Certificate } else { cause }, endpoint, text)
    }
}

//! The only place that names napi. It converts, and ties lifetimes to the JS side.

mod bare;
mod channel;
mod front;
mod parse;
mod scanner;
mod wire;

use crate::error::Invalid;
use serde::de::DeserializeOwned;

impl From<Invalid> for napi::Error {
    fn from(invalid: Invalid) -> Self {
        Self::from_reason(invalid.0)
    }
}

/// Settings cross as JSON. serde's message is left out, since it may quote a password.
fn from_json<T: DeserializeOwned>(json: &str) -> Result<T, Invalid> {
    serde_json::from_str(json).map_err(|_| Invalid::new("it holds text that is not well-formed Unicode"))
}

//! The command line's view of Redis. A fault is thrown as JSON.

use super::from_json;
use crate::key::{Owner, Subject, append_wtf8};
use crate::store::redis::fault::Fault;
use crate::store::redis::scan;
use crate::store::redis::settings::Settings;
use napi::bindgen_prelude::Utf16String;
use napi::{Env, Error, Result, Task};
use napi_derive::napi;
use std::panic::{AssertUnwindSafe, catch_unwind};

fn thrown(fault: Fault) -> Error {
    Error::from_reason(serde_json::to_string(&fault).unwrap_or_default())
}

#[napi]
pub struct Scanner(scan::Scanner);

#[napi]
impl Scanner {
    #[napi(constructor, catch_unwind)]
    pub fn new(options: String) -> Result<Self> {
        scan::Scanner::connect(Settings::new(from_json(&options)?, None)?).map(Self).map_err(thrown)
    }

    /// JSON: a list of counters, or null at the end.
    #[napi(catch_unwind)]
    pub fn next_page(&mut self) -> Result<String> {
        Ok(serde_json::to_string(&self.0.next_page().map_err(thrown)?)?)
    }

    /// For a period's key that a page gave.
    #[napi(catch_unwind)]
    pub fn delete(&mut self, server: u32, key: String) -> Result<()> {
        self.0.delete(server as usize, &[key.into_bytes()]).map_err(thrown)
    }

    /// In milliseconds: the round trip, and the time to connect.
    #[napi(catch_unwind)]
    pub fn probe(&mut self) -> Result<Vec<f64>> {
        self.0.probe().map(Vec::from).map_err(thrown)
    }

    /// JSON: for each server, its address, its INFO and its `save` setting.
    #[napi(catch_unwind)]
    pub fn info(&mut self) -> Result<String> {
        Ok(serde_json::to_string(&self.0.info())?)
    }
}

/// Runs on the runtime's pool of threads.
pub struct Clearing(pub Option<Settings>);

impl Task for Clearing {
    type Output = ();
    type JsValue = ();

    fn compute(&mut self) -> Result<()> {
        let clear = |settings| scan::Scanner::connect(settings)?.delete_all();
        let outcome = catch_unwind(AssertUnwindSafe(|| self.0.take().map_or(Ok(()), clear)));
        outcome.map_err(|_| Error::from_reason("an internal error"))?.map_err(thrown)
    }

    fn resolve(&mut self, _: Env, (): ()) -> Result<()> {
        Ok(())
    }
}

/// How a text stands in keys, with `hashKeys` on and off.
#[napi(catch_unwind)]
pub fn stored_forms(key: Utf16String) -> Vec<String> {
    let mut text = Vec::new();
    append_wtf8(&mut text, &key);
    [true, false].map(|hash| String::from_utf8_lossy(&Subject::Text(&text).client(hash)).into_owned()).into()
}

/// JSON: whose counter a key is, as a page of the scanner gives it, or null.
#[napi(catch_unwind)]
pub fn describe_key(key: String, prefix: String, used: Option<f64>, ttl: Option<f64>) -> Result<String> {
    let found = Owner::of_key(key.as_bytes(), &prefix).and_then(|owner| {
        scan::Found::new(owner, 0, key, used.map(|used| used as u64), ttl.map(|ttl| ttl as i64))
    });
    Ok(serde_json::to_string(&found)?)
}

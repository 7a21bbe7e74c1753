//! The command line's view of Redis. A fault is thrown as JSON.

use super::from_json;
use crate::admin::clients::search::{self, Search};
use crate::store::redis::fault::Fault;
use crate::store::redis::settings::Settings;
use napi::{Env, Error, Result, Task};
use napi_derive::napi;
use std::panic::{AssertUnwindSafe, catch_unwind};

fn thrown(fault: Fault) -> Error {
    Error::from_reason(serde_json::to_string(&fault).unwrap_or_default())
}

#[napi(js_name = "Scanner")]
pub struct JsScanner(search::Scanner);

#[napi]
impl JsScanner {
    #[napi(constructor, catch_unwind)]
    pub fn new(options: String) -> Result<Self> {
        search::Scanner::connect(Settings::new(from_json(&options)?, None)?).map(Self).map_err(thrown)
    }

    /// JSON in and out: the next page of a search, or null at the end.
    #[napi(catch_unwind)]
    pub fn next_page(&mut self, search: String) -> Result<String> {
        let page = from_json::<Search>(&search)?.next_page(&mut self.0).map_err(thrown)?;
        Ok(serde_json::to_string(&page)?)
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
        let clear = |settings| search::Scanner::connect(settings)?.clear();
        let outcome = catch_unwind(AssertUnwindSafe(|| self.0.take().map_or(Ok(()), clear)));
        outcome.map_err(|_| Error::from_reason("an internal error"))?.map_err(thrown)
    }

    fn resolve(&mut self, _: Env, (): ()) -> Result<()> {
        Ok(())
    }
}

//! The front, for `cooper-rate-limit front`.

use super::from_json;
use crate::front::{self, code_of};
use napi::bindgen_prelude::Function;
use napi::threadsafe_function::{ThreadsafeFunctionCallMode, UnknownReturnValue};
use napi::{Error, Result};
use napi_derive::napi;
use std::time::Duration;

#[napi(js_name = "Front")]
pub struct JsFront(front::Front);

#[napi]
impl JsFront {
    /// Settings and events cross as JSON. `report` keeps the process alive until the front has closed. If the front
    /// cannot listen, the error's message is a code such as EADDRINUSE.
    #[napi(constructor, catch_unwind)]
    pub fn new(
        settings: String,
        #[napi(ts_arg_type = "(event: string) => void")] report: Function<String, UnknownReturnValue>,
    ) -> Result<Self> {
        let report = report.build_threadsafe_function().build()?;
        let report = move |event| {
            let event = serde_json::to_string(&event).unwrap_or_default();
            report.call(event, ThreadsafeFunctionCallMode::NonBlocking);
        };
        let front = front::Front::start(from_json(&settings)?, report);
        front.map(Self).map_err(|error| Error::from_reason(code_of(&error)))
    }

    #[napi(getter)]
    pub fn url(&self) -> String {
        format!("http://{}", self.0.address)
    }

    #[napi]
    pub fn drain(&self, limit_ms: u32) {
        self.0.drain(Duration::from_millis(limit_ms.into()));
    }
}

//! One store as JS sees it: batches in and answers out, through arrays that are shared once.

use super::{from_json, wire};
use crate::clock;
use crate::engine::Engine;
use crate::key::{Name, Scope};
use crate::policy::Policy;
use crate::store::redis::settings::Settings;
use crate::store::redis::{Event, Redis};
use crate::store::{Limiter, OnStoreError};
use napi::bindgen_prelude::{Float64Array, Function, Uint16Array};
use napi::threadsafe_function::{ThreadsafeFunction, ThreadsafeFunctionCallMode, UnknownReturnValue};
use napi::{Env, Error, Result, Status, check_status, sys};
use napi_derive::napi;
use serde::Deserialize;
use slab::Slab;
use std::sync::Arc;

/// Weak: it keeps the process alive only while `exchange` says so.
type Bell = ThreadsafeFunction<(), UnknownReturnValue, (), Status, false, true>;

/// Added to the count that `exchange` returns.
const MORE_ANSWERS: u32 = 1 << 20;
const HAS_EVENTS: u32 = 1 << 21;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LimiterOptions {
    name: Name,
    policy: Policy,
    ipv6_subnet: u8,
    on_store_error: OnStoreError,
    #[serde(default)]
    sees_past_locks: bool,
}

#[napi]
pub struct Channel {
    engine: Engine<wire::Writer>,
    limiters: Slab<Arc<Limiter>>,
    operations: Float64Array,
    text: Uint16Array,
    answers: Float64Array,
    bell: Option<Arc<Bell>>,
    holds_process: bool,
    events: Vec<Event>,
    key: Vec<u8>,
}

#[napi]
impl Channel {
    #[napi(constructor, catch_unwind)]
    pub fn new(max_keys: u32, operations: Float64Array, text: Uint16Array, answers: Float64Array) -> Self {
        Self {
            engine: Engine::new(max_keys as usize, wire::Writer::default()),
            limiters: Slab::new(),
            operations,
            text,
            answers,
            bell: None,
            holds_process: false,
            events: Vec::new(),
            key: Vec::new(),
        }
    }

    /// From now on it counts in Redis, and calls `ring` when `exchange` has answers or events to give.
    #[napi(catch_unwind, ts_args_type = "options: string, ring: () => void")]
    pub fn connect(&mut self, options: String, ring: Function<(), UnknownReturnValue>) -> Result<()> {
        let settings = Settings::new(from_json(&options)?)?;
        let bell: Arc<Bell> = Arc::new(ring.build_threadsafe_function().weak::<true>().build()?);
        self.bell = Some(bell.clone());
        let ring = move || _ = bell.call((), ThreadsafeFunctionCallMode::NonBlocking);
        self.engine.count_in(Redis::start(settings, ring)?);
        Ok(())
    }

    /// Closes the connections and frees the counters. Nothing may be pending.
    #[napi(catch_unwind)]
    pub fn close(&mut self) {
        self.engine = Engine::new(1, wire::Writer::default());
        self.bell = None;
    }

    #[napi(catch_unwind)]
    pub fn add_limiter(&mut self, options: String) -> Result<u32> {
        let LimiterOptions { name, policy, ipv6_subnet, on_store_error, sees_past_locks } =
            from_json(&options)?;
        policy.validate()?;
        let limiter =
            Limiter { scope: Scope::new(&name, policy), ipv6_subnet, on_store_error, sees_past_locks };
        Ok(self.limiters.insert(Arc::new(limiter)) as u32)
    }

    #[napi(catch_unwind)]
    pub fn remove_limiter(&mut self, limiter: u32) {
        self.limiters.try_remove(limiter as usize);
    }

    /// Takes the first `count` numbers of operations, and returns how many numbers of answers it wrote.
    #[napi(catch_unwind)]
    pub fn exchange(&mut self, env: Env, count: u32) -> Result<u32> {
        let malformed = || Error::from_reason("the batch is malformed");
        let numbers = self.operations.get(..count as usize).ok_or_else(malformed)?;
        let mut reader = wire::Reader { numbers, text: &self.text };
        let now = clock::now();
        while !reader.numbers.is_empty() {
            let (op, subject, origin) = reader.next(&self.limiters, &mut self.key).ok_or_else(malformed)?;
            self.engine.submit(op, subject, origin, now);
        }
        self.engine.exchange(now, &mut self.events);
        self.hold_process(env, self.engine.pending() > 0)?;
        // SAFETY: only this thread's JS can reach the array, and it is waiting for this call.
        let written = self.engine.answers().take(unsafe { self.answers.as_mut() }) as u32;
        let more = if self.engine.answers().is_empty() { 0 } else { MORE_ANSWERS };
        Ok(written | more | if self.events.is_empty() { 0 } else { HAS_EVENTS })
    }

    /// JSON.
    #[napi(catch_unwind)]
    pub fn take_events(&mut self) -> Result<String> {
        Ok(serde_json::to_string(&std::mem::take(&mut self.events))?)
    }

    /// JSON.
    #[napi(catch_unwind)]
    pub fn stats(&self) -> Result<String> {
        Ok(serde_json::to_string(&self.engine.stats())?)
    }

    /// A pending check keeps the process alive, and an idle store does not.
    fn hold_process(&mut self, env: Env, hold: bool) -> Result<()> {
        let Some(bell) = self.bell.as_ref().filter(|bell| hold != self.holds_process && !bell.aborted())
        else {
            return Ok(());
        };
        self.holds_process = hold;
        let change =
            if hold { sys::napi_ref_threadsafe_function } else { sys::napi_unref_threadsafe_function };
        // SAFETY: this is the function's own thread, and `bell` keeps it from being released.
        check_status!(unsafe { change(env.raw(), bell.raw()) })
    }
}

//! One store as JS sees it: batches in and answers out, through arrays that are shared once.

use super::{bare, from_json, wire};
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
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

/// Weak: it keeps the process alive only while `exchange` says so.
type Bell = ThreadsafeFunction<(), UnknownReturnValue, (), Status, false, true>;

/// Added to the count of answers.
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
pub struct Channel(Rc<RefCell<State>>);

struct State {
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
        Self(Rc::new(RefCell::new(State {
            engine: Engine::new(max_keys as usize, wire::Writer::default()),
            limiters: Slab::new(),
            operations,
            text,
            answers,
            bell: None,
            holds_process: false,
            events: Vec::new(),
            key: Vec::new(),
        })))
    }

    /// From now on it counts in Redis, and calls `ring` when an exchange has answers or events to give.
    #[napi(catch_unwind, ts_args_type = "options: string, ring: () => void")]
    pub fn connect(&self, options: String, ring: Function<(), UnknownReturnValue>) -> Result<()> {
        let settings = Settings::new(from_json(&options)?)?;
        let bell: Arc<Bell> = Arc::new(ring.build_threadsafe_function().weak::<true>().build()?);
        let mut state = self.0.borrow_mut();
        state.bell = Some(bell.clone());
        let ring = move || _ = bell.call((), ThreadsafeFunctionCallMode::NonBlocking);
        state.engine.count_in(Redis::start(settings, ring)?);
        Ok(())
    }

    /// A function that takes the operations in the shared arrays, and leaves answers there.
    #[napi(catch_unwind, ts_return_type = "() => void")]
    pub fn exchanger<'env>(&self, env: &'env Env) -> Result<Function<'env, (), ()>> {
        let state = self.0.clone();
        bare::function(env, move |env| state.borrow_mut().exchange(env))
    }

    /// Closes the connections and frees the counters. Nothing may be pending.
    #[napi(catch_unwind)]
    pub fn close(&self) {
        let mut state = self.0.borrow_mut();
        state.engine = Engine::new(1, wire::Writer::default());
        state.bell = None;
    }

    #[napi(catch_unwind)]
    pub fn add_limiter(&self, options: String) -> Result<u32> {
        let LimiterOptions { name, mut policy, ipv6_subnet, on_store_error, sees_past_locks } =
            from_json(&options)?;
        policy.validate()?;
        let places = policy.sort();
        let limiter = Limiter {
            scope: Scope::new(&name, policy),
            places,
            ipv6_subnet,
            on_store_error,
            sees_past_locks,
        };
        Ok(self.0.borrow_mut().limiters.insert(Arc::new(limiter)) as u32)
    }

    #[napi(catch_unwind)]
    pub fn remove_limiter(&self, limiter: u32) {
        self.0.borrow_mut().limiters.try_remove(limiter as usize);
    }

    /// JSON.
    #[napi(catch_unwind)]
    pub fn take_events(&self) -> Result<String> {
        Ok(serde_json::to_string(&std::mem::take(&mut self.0.borrow_mut().events))?)
    }

    /// JSON.
    #[napi(catch_unwind)]
    pub fn stats(&self) -> Result<String> {
        Ok(serde_json::to_string(&self.0.borrow().engine.stats())?)
    }
}

impl State {
    /// The first number of each array says how many follow it.
    #[inline]
    fn exchange(&mut self, env: Env) -> Result<()> {
        let malformed = || Error::from_reason("the batch is malformed");
        let numbers = self.operations.first().and_then(|count| self.operations.get(1..=*count as usize));
        let mut reader = wire::Reader { numbers: numbers.ok_or_else(malformed)?, text: &self.text };
        let now = clock::now();
        while !reader.numbers.is_empty() {
            let (op, subject, origin) = reader.next(&self.limiters, &mut self.key).ok_or_else(malformed)?;
            self.engine.submit(op, subject, origin, now);
        }
        self.engine.exchange(now, &mut self.events);
        self.hold_process(env, self.engine.pending() > 0)?;
        // SAFETY: only this thread's JS can reach the array, and it is waiting for this call.
        let (count, answers) = unsafe { self.answers.as_mut() }.split_first_mut().ok_or_else(malformed)?;
        let written = self.engine.answers().take(answers) as u32;
        let more = if self.engine.answers().is_empty() { 0 } else { MORE_ANSWERS };
        *count = f64::from(written | more | if self.events.is_empty() { 0 } else { HAS_EVENTS });
        Ok(())
    }

    /// A pending check keeps the process alive, and an idle store does not.
    #[inline]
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

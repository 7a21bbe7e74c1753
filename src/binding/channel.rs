//! One store as JS sees it: batches in and answers out, through arrays that are shared once.

use super::scanner::Clearing;
use super::wire::{self, HAS_EVENTS, HAS_LEASES, HAS_PENDING, MORE_ANSWERS};
use super::{bare, from_json};
use crate::clock::{self, Micros, Millis};
use crate::command::{Command, Limiter, OnStoreError, Request};
use crate::engine::Engine;
use crate::key::{Name, Scope};
use crate::policy::Policy;
use crate::store::memory::Memory;
use crate::store::redis::Redis;
use crate::store::redis::password::Passwords;
use crate::store::redis::settings::Settings;
use napi::bindgen_prelude::{AsyncTask, Float64Array, Function, Uint16Array};
use napi::threadsafe_function::{ThreadsafeFunction, ThreadsafeFunctionCallMode, UnknownReturnValue};
use napi::{Env, Error, Result, Status, check_status, sys};
use napi_derive::napi;
use serde::Deserialize;
use slab::Slab;
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

/// Weak: it keeps the process alive only while `exchange` says so.
type Notifier = ThreadsafeFunction<(), UnknownReturnValue, (), Status, false, true>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LimiterOptions {
    name: Name,
    policy: Policy,
    ipv6_subnet: u8,
    on_store_error: OnStoreError,
    #[serde(default)]
    sees_past_locks: bool,
    tells_refills: bool,
    leases: bool,
}

#[napi]
pub struct Channel(Rc<RefCell<Option<State>>>);

struct State {
    engine: Engine<wire::Writer>,
    /// Each with its latest request.
    limiters: Slab<Request>,
    requests: Float64Array,
    text: Uint16Array,
    answers: Float64Array,
    notifier: Option<Arc<Notifier>>,
    passwords: Option<Arc<Passwords>>,
    hash_keys: bool,
    holds_process: bool,
    key: Vec<u8>,
}

#[napi]
impl Channel {
    /// With `redis`, the options as JSON, it calls `notify` when an exchange has answers or events to give, and
    /// `max_keys` bounds what is counted here during an outage. `ask_password` should lead to `give_password`.
    #[napi(constructor, catch_unwind)]
    pub fn new(
        requests: Float64Array,
        text: Uint16Array,
        answers: Float64Array,
        max_keys: u32,
        redis: Option<String>,
        #[napi(ts_arg_type = "() => void")] notify: Function<(), UnknownReturnValue>,
        #[napi(ts_arg_type = "() => void")] ask_password: Option<Function<(), UnknownReturnValue>>,
    ) -> Result<Self> {
        let (memory, mut notifier) = (Box::new(Memory::new(max_keys as usize)), None);
        let ask_password =
            ask_password.map(|ask| ask.build_threadsafe_function().weak::<true>().build()).transpose()?;
        let passwords = ask_password.map(|ask: Notifier| {
            Arc::new(Passwords::new(move || _ = ask.call((), ThreadsafeFunctionCallMode::NonBlocking)))
        });
        let mut hash_keys = false;
        let engine = match redis {
            None => Engine::new(memory, None, wire::Writer::default()),
            Some(options) => {
                let notify: Arc<Notifier> =
                    Arc::new(notify.build_threadsafe_function().weak::<true>().build()?);
                notifier = Some(notify.clone());
                let notify = move || _ = notify.call((), ThreadsafeFunctionCallMode::NonBlocking);
                let settings = Settings::new(from_json(&options)?, passwords.clone())?;
                hash_keys = settings.hash_keys;
                let redis = Redis::start(settings, notify)?;
                Engine::new(Box::new(redis), Some(memory), wire::Writer::default())
            }
        };
        let (limiters, key) = (Slab::new(), Vec::new());
        let state = State {
            engine,
            limiters,
            requests,
            text,
            answers,
            notifier,
            passwords,
            hash_keys,
            holds_process: false,
            key,
        };
        Ok(Self(Rc::new(RefCell::new(Some(state)))))
    }

    /// The default, once the channel is closed.
    fn with<T: Default>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        self.0.borrow_mut().as_mut().map(work).unwrap_or_default()
    }

    /// A function that takes the requests in the shared arrays, and leaves answers there.
    #[napi(catch_unwind, ts_return_type = "() => void")]
    pub fn exchanger<'env>(&self, env: &'env Env) -> Result<Function<'env, (), ()>> {
        let state = self.0.clone();
        bare::function(env, move |env| {
            state.borrow_mut().as_mut().map_or(Ok(()), |state| state.exchange(env))
        })
    }

    /// The password, or with `failed` why there is none. False if no connection was waiting for it.
    #[napi(catch_unwind)]
    pub fn give_password(&self, text: String, failed: bool) -> bool {
        let given = if failed { Err(text) } else { Ok(text) };
        self.with(|state| state.passwords.as_ref().is_some_and(|passwords| passwords.give(given)))
    }

    /// Forgets all that this process holds. `number` counts it among the store's resets.
    #[napi(catch_unwind)]
    pub fn clear(&self, number: f64) {
        self.with(|state| state.engine.clear(number as u64));
    }

    /// Deletes the store's counters in Redis, on a connection of its own. A fault is thrown as JSON.
    #[napi(catch_unwind, ts_return_type = "Promise<void>")]
    pub fn clear_redis(&self, options: String) -> Result<AsyncTask<Clearing>> {
        let settings = Settings::new(from_json(&options)?, self.with(|state| state.passwords.clone()))?;
        Ok(AsyncTask::new(Clearing(Some(settings))))
    }

    /// The next exchange gives back what is left of every share.
    #[napi(catch_unwind)]
    pub fn end_leases(&self) {
        self.with(|state| state.engine.end_leases());
    }

    /// No ticket that has been handed over will be answered, so each may be used again.
    #[napi(catch_unwind)]
    pub fn abandon(&self) {
        self.with(|state| state.engine.answers().abandon());
    }

    /// Closes the connections and frees the counters.
    #[napi(catch_unwind)]
    pub fn close(&self, env: Env) -> Result<()> {
        self.0.take().map_or(Ok(()), |mut state| state.hold_process(env, false))
    }

    #[napi(catch_unwind)]
    pub fn add_limiter(&self, options: String) -> Result<u32> {
        let LimiterOptions {
            name,
            mut policy,
            ipv6_subnet,
            on_store_error,
            sees_past_locks,
            tells_refills,
            leases,
        } = from_json(&options)?;
        policy.validate()?;
        let places = policy.sort();
        let limiter = Limiter {
            scope: Scope::new(&name, policy),
            places,
            ipv6_subnet,
            on_store_error,
            sees_past_locks,
            tells_refills,
            leases,
        };
        Ok(self.with(|state| state.limiters.insert(Request::new(0, Arc::new(limiter), 0, Command::Renew)))
            as u32)
    }

    #[napi(catch_unwind)]
    pub fn remove_limiter(&self, limiter: u32) {
        self.with(|state| state.limiters.try_remove(limiter as usize));
    }

    /// JSON.
    #[napi(catch_unwind)]
    pub fn take_events(&self) -> Result<String> {
        Ok(serde_json::to_string(&self.with(|state| std::mem::take(state.engine.events())))?)
    }

    /// JSON.
    #[napi(catch_unwind)]
    pub fn stats(&self) -> Result<String> {
        Ok(serde_json::to_string(&self.with(|state| Some(state.engine.stats())))?)
    }
}

impl State {
    /// Takes one request, or else exchanges with the store. wire.rs gives the layout.
    #[inline]
    fn exchange(&mut self, env: Env) -> Result<()> {
        let malformed = || Error::from_reason("the request is malformed");
        let (&time, numbers) = self.requests.split_first().ok_or_else(malformed)?;
        let now = || if time < 0.0 { clock::now() } else { Millis(time as u64).micros() };
        if numbers.first().is_some_and(|ticket| *ticket >= 0.0) {
            let mut reader = wire::Reader {
                numbers,
                text: &self.text,
                epoch: self.engine.answers().epoch,
                hash_keys: self.hash_keys,
            };
            let (request, subject) = reader.next(&mut self.limiters, &mut self.key).ok_or_else(malformed)?;
            let now = if self.engine.needs_time(request) { now() } else { Micros::ZERO };
            self.engine.submit(request, subject, now);
        } else {
            self.engine.exchange(now());
        }
        self.hold_process(env, self.engine.pending() > 0)?;
        // SAFETY: only this thread's JS can reach the array, and it is waiting for this call.
        let (count, answers) = unsafe { self.answers.as_mut() }.split_first_mut().ok_or_else(malformed)?;
        let written = self.engine.answers().take(answers) as u32;
        let flags = [
            (MORE_ANSWERS, !self.engine.answers().is_empty()),
            (HAS_EVENTS, !self.engine.events().is_empty()),
            (HAS_LEASES, self.engine.has_leases()),
            (HAS_PENDING, self.engine.pending() > 0),
        ];
        *count = flags
            .into_iter()
            .fold(written, |all, (flag, is_set)| if is_set { all | flag } else { all })
            .into();
        Ok(())
    }

    /// A pending check keeps the process alive, and an idle store does not.
    #[inline]
    fn hold_process(&mut self, env: Env, hold: bool) -> Result<()> {
        let Some(notifier) =
            self.notifier.as_ref().filter(|notifier| hold != self.holds_process && !notifier.aborted())
        else {
            return Ok(());
        };
        self.holds_process = hold;
        let change =
            if hold { sys::napi_ref_threadsafe_function } else { sys::napi_unref_threadsafe_function };
        // SAFETY: this is the function's own thread, and `notifier` keeps it from being released.
        check_status!(unsafe { change(env.raw(), notifier.raw()) })
    }
}

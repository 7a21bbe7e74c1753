//! One store as JS sees it: batches in and answers out, through arrays that are shared once.

use super::scanner::Clearing;
use super::wire::{Flag, Head, KeyForm, Reader, Writer};
use super::{bare, from_json};
use crate::activity::Heavy;
use crate::address::Address;
use crate::backend::Backend;
use crate::clock::{self, Millis};
use crate::command::{Command, Limiter, OnStoreError, Op, Request, TierLimit};
use crate::decision::RefusedBy;
use crate::engine::{Engine, Now};
use crate::event::Event;
use crate::key::{Name, Scope, Subject, append_wtf8};
use crate::ledger::LedgerReply;
use crate::policy::{Policy, Tier};
use crate::store::memory::Memory;
use crate::store::redis::Redis;
use crate::store::redis::password::Passwords;
use crate::store::redis::settings::Settings;
use napi::bindgen_prelude::{AsyncTask, Float64Array, Function, Uint16Array, Utf16String};
use napi::threadsafe_function::{ThreadsafeFunction, ThreadsafeFunctionCallMode, UnknownReturnValue};
use napi::{Env, Error, Result, Status, check_status, sys};
use napi_derive::napi;
use serde::Deserialize;
use slab::Slab;
use std::cell::RefCell;
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// Weak: it keeps the process alive only while `exchange` says so.
type Notifier = ThreadsafeFunction<(), UnknownReturnValue, (), Status, false, true>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LimiterOptions {
    name: Name,
    policy: Policy,
    ipv6_subnet: u8,
    on_store_error: OnStoreError,
    reports_refills: bool,
    leases: bool,
    handle: u32,
    shadow: bool,
    overshoot: u16,
    limits: Vec<TierLimit>,
}

#[napi]
pub struct Channel(Rc<RefCell<Option<ChannelState>>>);

struct ChannelState {
    backend: Backend<Writer>,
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
    clocks: Clocks,
    /// It waits for the next exchange, which brings the time.
    ledger_reply: Option<Option<LedgerReply>>,
}

/// JS reads its timers' clock for all but a plain check. Between two readings that clock runs like ours.
#[derive(Default)]
struct Clocks {
    last_given: Now,
}

impl Clocks {
    #[inline(always)]
    fn read(&mut self, reader: &Reader) -> Now {
        let (clock, timers) = reader.times();
        let store = clock.map_or_else(clock::now, Millis::micros);
        if let Some(timers) = timers {
            self.last_given = Now { store, timers };
        }
        Now { store, timers: self.last_given.timers + store.saturating_sub(self.last_given.store) }
    }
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
        // Small enough that the serials above it stay exact in a double.
        let process = RandomState::new().hash_one(clock::now().0) >> 12;
        let engine = match redis {
            None => Engine::new(memory, None, process, Writer::default()),
            Some(options) => {
                let notify: Arc<Notifier> =
                    Arc::new(notify.build_threadsafe_function().weak::<true>().build()?);
                notifier = Some(notify.clone());
                let notify = move || _ = notify.call((), ThreadsafeFunctionCallMode::NonBlocking);
                let settings = Settings::new(from_json(&options)?, passwords.clone())?;
                hash_keys = settings.hash_keys;
                let redis = Redis::start(settings, notify)?;
                Engine::new(Box::new(redis), Some(memory), process, Writer::default())
            }
        };
        let backend = Backend::new(engine);
        backend.admin.activity.hash_keys.set(hash_keys);
        let (limiters, key) = (Slab::new(), Vec::new());
        let state = ChannelState {
            backend,
            limiters,
            requests,
            text,
            answers,
            notifier,
            passwords,
            hash_keys,
            holds_process: false,
            key,
            clocks: Clocks::default(),
            ledger_reply: None,
        };
        Ok(Self(Rc::new(RefCell::new(Some(state)))))
    }

    /// The default, once the channel is closed.
    fn with<T: Default>(&self, work: impl FnOnce(&mut ChannelState) -> T) -> T {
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

    /// Forgets all that this process holds.
    #[napi(catch_unwind)]
    pub fn clear(&self) {
        self.with(|state| state.backend.engine.clear());
    }

    /// Deletes the store's counters in Redis, on a connection of its own. A fault is thrown as JSON.
    #[napi(catch_unwind, ts_return_type = "Promise<void>")]
    pub fn clear_redis(&self, options: String) -> Result<AsyncTask<Clearing>> {
        let settings = Settings::new(from_json(&options)?, self.with(|state| state.passwords.clone()))?;
        Ok(AsyncTask::new(Clearing(Some(settings))))
    }

    /// The two steps of closing a handle. An exchange must follow each.
    #[napi(catch_unwind)]
    pub fn end_waits(&self, handle: u32) {
        self.with(|state| state.backend.engine.end_waits(Some(handle)));
    }

    #[napi(catch_unwind)]
    pub fn close_handle(&self, handle: u32) {
        self.with(|state| state.backend.engine.close(handle));
    }

    /// Whether Redis has yet to confirm the charge of an estimate. They leave with the next exchange.
    #[napi(catch_unwind)]
    pub fn send_charges(&self) -> bool {
        self.with(|state| {
            state.backend.engine.send_charges();
            state.backend.engine.has_charges()
        })
    }

    #[napi(catch_unwind)]
    pub fn has_unconfirmed(&self) -> bool {
        self.with(|state| state.backend.engine.is_behind())
    }

    /// For a store in Redis: whether this process follows the rules that are stored there.
    #[napi(catch_unwind)]
    pub fn share_rules(&self, is_followed: bool) {
        self.with(|state| state.backend.share_rules(is_followed));
    }

    #[napi(catch_unwind)]
    pub fn count_activity(&self) {
        self.with(|state| state.backend.engine.count_activity(state.hash_keys));
    }

    /// `settings` are JSON.
    #[napi(catch_unwind)]
    pub fn keep_ledger(&self, settings: String) -> Result<()> {
        let settings = from_json(&settings)?;
        self.with(|state| state.backend.engine.keep_ledger(settings));
        Ok(())
    }

    /// As JSON, after a `ledgerDue` event.
    #[napi(catch_unwind)]
    pub fn ledger_batch(&self) -> Option<String> {
        self.with(|state| serde_json::to_string(state.backend.engine.ledger_batch()?).ok())
    }

    /// The ledger's answer as JSON, or nothing if it has failed. An exchange must follow. False unless it was an answer.
    #[napi(catch_unwind)]
    pub fn ledger_answered(&self, reply: Option<String>) -> bool {
        let reply = reply.and_then(|reply| from_json(&reply).ok());
        let is_answer = reply.is_some();
        self.with(|state| state.ledger_reply = Some(reply));
        is_answer
    }

    #[napi(catch_unwind)]
    pub fn hurry_ledger(&self) -> u32 {
        self.with(|state| state.backend.engine.hurry_ledger() as u32)
    }

    /// Says which client a `heavy` event is about. It returns the client's id if `label_client` should follow.
    #[napi(catch_unwind)]
    pub fn name_client(
        &self,
        tally: u32,
        busy: Option<u32>,
        refused: Option<u32>,
        limiter: u32,
        form: KeyForm,
        key: Utf16String,
    ) -> Option<String> {
        let mut text = Vec::new();
        append_wtf8(&mut text, &key);
        self.with(|state| {
            let ipv6_subnet = state.limiters.get(limiter as usize)?.limiter.ipv6_subnet;
            let subject = match form {
                KeyForm::Address => Subject::Address(Address::parse(&text, ipv6_subnet)),
                _ => Subject::Text(&text),
            };
            state.backend.name_client(Heavy { tally, busy, refused }, subject)
        })
    }

    #[napi(catch_unwind)]
    pub fn label_client(&self, tally: u32, id: String, label: String) {
        self.with(|state| state.backend.engine.context().activity.label(tally, &id, &label));
    }

    /// Starts an admin action, which is given as JSON. An exchange must follow. False if the channel is closed.
    #[napi(catch_unwind)]
    pub fn start_action(&self, number: f64, action: String, keeps_alive: bool) -> Result<bool> {
        let action = from_json(&action)?;
        Ok(self.with(|state| {
            state.backend.start(action, number as u64, keeps_alive);
            true
        }))
    }

    /// Leaves an event for the charges that Redis has not confirmed.
    #[napi(catch_unwind)]
    pub fn give_up(&self) {
        self.with(|state| state.backend.engine.give_up());
    }

    /// No ticket that has been handed over will be answered, so each may be used again.
    #[napi(catch_unwind)]
    pub fn abandon(&self) {
        self.with(|state| {
            let cx = state.backend.engine.context();
            cx.answers.abandon();
            cx.events.retain(|event| !matches!(event, Event::Threshold { .. } | Event::Heavy { .. }));
            state.backend.engine.end_waits(None);
        });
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
            reports_refills,
            leases,
            handle,
            shadow,
            overshoot,
            limits,
        } = from_json(&options)?;
        policy.validate()?;
        let places = policy.sort();
        let limit_at = |(&place, tier): (&usize, &Tier)| {
            Some(TierLimit { burst: tier.burst, ..limits.get(place)?.clone() })
        };
        let limits = places.iter().zip(&policy.tiers).filter_map(limit_at).collect();
        let plain = Limiter::new(Scope::new(&name, policy), on_store_error);
        let limiter = Limiter {
            places,
            ipv6_subnet,
            reports_refills,
            leases,
            handle,
            is_shadow: shadow,
            overshoot,
            limits,
            ..plain
        };
        Ok(self.with(|state| {
            let limiter = Arc::new(limiter);
            state.backend.add_limiter(&limiter);
            state.limiters.insert(Request::new(0, limiter, 0, Command::Renew)) as u32
        }))
    }

    /// A call has given the limiter another `max` than its own.
    #[napi(catch_unwind)]
    pub fn vary_max(&self, limiter: u32) {
        self.with(|state| {
            state.limiters.get(limiter as usize).map(|it| it.limiter.has_varied.store(true, Relaxed))
        });
    }

    /// As JSON, for the code in an answer.
    #[napi(catch_unwind)]
    pub fn refused_by(&self, limiter: u32, code: f64) -> Option<String> {
        self.with(|state| {
            let names = &state.limiters.get(limiter as usize)?.limiter.scope.tier_names;
            serde_json::to_string(&RefusedBy::new(code as u64, names)).ok()
        })
    }

    #[napi(catch_unwind)]
    pub fn remove_limiter(&self, limiter: u32) {
        self.with(|state| {
            let removed = state.limiters.try_remove(limiter as usize);
            removed.inspect(|request| state.backend.engine.remove_limiter(&request.limiter))
        });
    }

    /// JSON.
    #[napi(catch_unwind)]
    pub fn take_events(&self) -> Result<String> {
        Ok(serde_json::to_string(
            &self.with(|state| std::mem::take(&mut state.backend.engine.context().events)),
        )?)
    }

    /// JSON.
    #[napi(catch_unwind)]
    pub fn stats(&self) -> Result<String> {
        Ok(serde_json::to_string(&self.with(|state| Some(state.backend.engine.stats())))?)
    }
}

impl ChannelState {
    /// Takes one request, and leaves answers. wire.rs gives the layout.
    #[inline]
    fn exchange(&mut self, env: Env) -> Result<()> {
        let malformed = || Error::from_reason("the request is malformed");
        self.dispatch().ok_or_else(malformed)?;
        self.backend.catch_up();
        let is_pending = self.backend.engine.context().pending > 0;
        self.hold_process(env, is_pending || self.backend.has_awaited_actions())?;
        // SAFETY: only this thread's JS can reach the array, and it is waiting for this call.
        let (head, answers) = unsafe { self.answers.as_mut() }
            .split_at_mut_checked(Head::Length as usize)
            .ok_or_else(malformed)?;
        let keeps_alive = self.backend.engine.has_work_to_await();
        let cx = self.backend.engine.context();
        let count = if cx.answers.is_empty() { 0 } else { cx.answers.take(answers) };
        head[Head::Count as usize] = count as u32 as f64;
        head[Head::Deadline as usize] = cx.deadline().map_or(-1.0, |due| due.0 as f64 / 1000.0);
        let flags = [
            (Flag::MoreAnswers, !cx.answers.is_empty()),
            (Flag::HasEvents, !cx.events.is_empty()),
            (Flag::HasPending, is_pending),
            (Flag::HasUnsent, cx.has_unsent),
            (Flag::KeepsAlive, keeps_alive),
        ];
        head[Head::Flags as usize] =
            flags.into_iter().map(|(flag, is_set)| flag as u32 * u32::from(is_set)).sum::<u32>().into();
        Ok(())
    }

    #[inline]
    fn dispatch(&mut self) -> Option<()> {
        let cx = self.backend.engine.context();
        let mut reader =
            Reader::new(&self.requests, &self.text, cx.answers.epoch, cx.process, self.hash_keys)?;
        let op = reader.op()?;
        if op == Op::Exchange {
            let now = self.clocks.read(&reader);
            self.ledger_reply
                .take()
                .into_iter()
                .for_each(|reply| self.backend.engine.ledger_answered(reply, now));
            self.backend.exchange(now);
            return Some(());
        }
        let (request, subject) = reader.request(op, &mut self.limiters, &mut self.key)?;
        let now = if op != Op::Acquire || self.backend.engine.needs_time(request) {
            self.clocks.read(&reader)
        } else {
            self.backend.engine.context().now
        };
        match op {
            Op::Wait => self.backend.engine.wait(request, subject, reader.number(), reader.timeout(), now),
            Op::Leave => self.backend.engine.leave(request, reader.number(), now),
            Op::Confirm => {
                let failure = request.locking.is_provisional().then(|| reader.serial());
                self.backend.engine.confirm(request, subject, failure, now)
            }
            Op::Abandon => self.backend.engine.abandon(request, now),
            _ => self.backend.engine.submit(request, subject, now),
        }
        Some(())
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

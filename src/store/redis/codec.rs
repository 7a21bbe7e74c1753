//! From a batch to script calls, and from their replies to statuses.
//!
//! A call's first argument is the plan, in doubles. It is made of runs, and a run is a list of entries that differ only in their keys.
//! For batch.lua it starts with the time by which the buckets were named, the number of keys that only route the call, and this
//! process's number. If any entry stands for several equal checks, a second argument has a byte for each entry that says for how many.
//! A third is the version for rules_guard.lua.
//!
//! The reply is Redis's time, and then each entry's usage or a mark in its place. `REFUSED` is followed by how many
//! of the entry's checks were granted, and then by the usage. After the usage come the lock's end and step, a refusal's word on
//! shares, and the places in line, each only if the request has such keys. A settlement gives what it did. After all the
//! numbers come texts, in the order of the entries: each account that was reached, or the error of a `FAILED`.
//! `IN_PLACE` is an admission by usual_admission.lua, whose account is shown as it was before.

use super::accounts;
use super::calls::{self, ScriptCall};
use super::discovery::{SLOTS, announced};
use super::fault::{Fault, FaultKind};
use super::job::{Batch, Job, Jobs, Packing, Response, Status, differ_only_in_client};
use super::plan::put;
use super::script::{self, GENERAL};
use super::settings::Endpoint;
use super::shape::Shape;
use crate::account::Snapshot;
use crate::algorithm::period::Count;
use crate::algorithm::{
    Algorithm, DEEPEST_DEBT, Meter, Usage, first_request_window, fixed_window, holds, sliding_log,
    sliding_window, token_bucket,
};
use crate::clock::Millis;
use crate::command::{Command, OnRefusal, Reply, Request};
use crate::decision::{Place, Reading};
use crate::policy::{Claim, PerTier};
use crate::store::call::Operation;
use crate::store::rules::UNKNOWN_VERSION;
use hashbrown::HashSet;
use redis::{Cmd, RedisWrite, ServerError, Value};
use std::sync::Arc;

const STALE: f64 = -1.0;
const FAILED: f64 = -2.0;
const REFUSED: f64 = -3.0;
const OLD_STAMP: f64 = -4.0;
const IN_PLACE: f64 = -5.0;
/// In place of an algorithm, for a period whose account the command does not reach.
const UNTOUCHED: u64 = 0;
#[cfg(test)]
pub const MARKS: [f64; 5] = [STALE, FAILED, REFUSED, OLD_STAMP, IN_PLACE];

/// One connection's encoder.
#[derive(Default)]
pub struct Encoder {
    /// The scripts that the server has been sent. `None` is the general one.
    loaded: HashSet<Option<Shape>>,
    /// The database, until the server has confirmed it. The first calls leave with the SELECT, and would run on database 0
    /// if that failed. So they select it again themselves, and fail with it.
    pub unconfirmed_database: Option<u64>,
    /// The keys of one entry, each with the place at which its client starts.
    keys: Vec<(Vec<u8>, usize)>,
    plan: Vec<u8>,
}

/// What it takes to read a batch's replies, even if its jobs have timed out by then.
#[derive(Default)]
pub struct Decoder {
    /// For each command, how many entries it has. `None` for an ASKING.
    commands: Vec<Option<usize>>,
    /// For each entry, how many jobs it stands for.
    repeats: Vec<u8>,
    /// What entries have in common, with the first entry that it holds for.
    runs: Vec<(usize, Request)>,
    script: Option<Arc<Operation>>,
}

/// A request of a batch, with the job that carries it.
type BatchEntry<'a> = (&'a Request, &'a Job);

/// `None` unless it is a check that has a script of its own.
fn shape_of(request: &Request) -> Option<Shape> {
    let is_check = matches!(request.command, Command::Acquire(..)) && request.command.turn().is_none();
    Shape::of(request.policy()).filter(|_| is_check)
}

/// What a tier may reach. The charge of a check that was admitted already always has room.
fn room(request: &Request, capacity: u64) -> u64 {
    if request.command.is_charge() { DEEPEST_DEBT } else { capacity }
}

impl Encoder {
    pub fn encode(&mut self, batch: &Batch, jobs: &Jobs, prefix: &str) -> (Vec<Cmd>, Decoder) {
        let entries = batch.entries(jobs);
        if let Some((job, operation)) = entries.first().and_then(|job| Some((job, job.script()?))) {
            let script = self.admin_script(calls::encode(operation, prefix));
            let commands = job.asking.then(|| redis::cmd("ASKING")).into_iter().chain([script]);
            return (commands.collect(), Decoder { script: Some(operation.clone()), ..Decoder::default() });
        }
        let entries: Vec<BatchEntry> =
            entries.into_iter().filter_map(|job| Some((job.request()?, job))).collect();
        if batch.reloads {
            self.loaded.clear();
        }
        let (mut commands, mut decoder) =
            (Vec::new(), Decoder { repeats: batch.repeats.clone(), ..Decoder::default() });
        let per_call = if batch.packing == Packing::Together { entries.len() } else { 1 };
        for first in (0..entries.len().max(1)).step_by(per_call.max(1)) {
            if entries.get(first).is_some_and(|(_, job)| job.asking) {
                commands.push(redis::cmd("ASKING"));
                decoder.commands.push(None);
            }
            let entries = &entries[first..first + per_call];
            let anchor = match entries.first() {
                None => batch.probe_key.clone(),
                // A tier's key may change when its window turns, which would take the others to another server.
                Some((request, _))
                    if batch.packing == Packing::Anchored
                        && (request.policy().key_count() > 1 || request.limiter.scope.has_names) =>
                {
                    Some([prefix.as_bytes(), b":{", &request.client, b"}"].concat())
                }
                Some(_) => None,
            };
            commands.push(self.call(entries, first, prefix, anchor, &mut decoder));
        }
        (commands, decoder)
    }

    fn admin_script(&self, ScriptCall { source, keys, arguments }: ScriptCall) -> Cmd {
        match source {
            None => redis::cmd("GET").arg(keys).take(),
            Some(source) => self.eval(source).arg(keys.len()).arg(keys).arg(arguments).take(),
        }
    }

    fn eval(&self, source: &str) -> Cmd {
        let select =
            self.unconfirmed_database.map(|database| format!("redis.call('SELECT', '{database}')\n"));
        redis::cmd("EVAL").arg(select.unwrap_or_default() + source).take()
    }

    /// `first` is the place of the first of `entries` in its batch. The `anchor` is a first key that the script does
    /// not touch.
    fn call(
        &mut self,
        entries: &[BatchEntry],
        first: usize,
        prefix: &str,
        anchor: Option<Vec<u8>>,
        decoder: &mut Decoder,
    ) -> Cmd {
        let time = entries.last().map_or(Millis::ZERO, |(_, job)| job.bucket_time);
        let rules_version = entries.first().and_then(|(_, job)| job.rules_version());
        let runs: Vec<_> = entries.chunk_by(|a, b| differ_only_in_client(a.0, b.0)).collect();
        let key_count = runs.iter().map(|run| run.len() * run[0].0.key_count()).sum::<usize>()
            + anchor.iter().len()
            + rules_version.map_or(0, |_| super::rules::KEY_NAMES.len());
        let mut call = Cmd::with_capacity(key_count + 5, 128 + key_count * (prefix.len() + 80));
        let mut shapes = runs.iter().map(|run| shape_of(run[0].0));
        let shape =
            shapes.next().unwrap_or(Some(Shape::PLAIN)).filter(|&first| shapes.all(|it| it == Some(first)));
        let script = shape.map_or_else(|| &*GENERAL, script::for_shape);
        let is_known = self.unconfirmed_database.is_none()
            && !self.loaded.insert(shape)
            && !entries.iter().any(|(_, job)| job.needs_source);
        match is_known {
            true => _ = call.arg("EVALSHA").arg(&script.digest),
            false => call = self.eval(&script.source),
        }
        call.arg(key_count);
        self.plan.clear();
        let mut keys_before = anchor.iter().len();
        if shape.is_none() {
            self.put([time.0, keys_before as u64, entries.first().map_or(0, |(request, _)| request.process)]);
        }
        call.arg(anchor);
        let mut place = first;
        for run in runs {
            let request = run[0].0;
            // Which periods a reset clears depends on its parts.
            if !decoder.runs.last().is_some_and(|(_, last)| differ_only_in_client(last, request)) {
                decoder.runs.push((place, request.clone()));
            }
            place += run.len();
            match shape {
                Some(_) => self.plan_checks(run, keys_before, time),
                None => self.plan_run(run, time),
            }
            keys_before += run.len() * request.key_count();
            self.write_keys(&mut call, run, prefix, time);
        }
        let repeats = &decoder.repeats[first..place];
        call.arg(rules_version.map(|_| super::rules::keys(prefix))).arg(&self.plan);
        call.arg((rules_version.is_some() || repeats.iter().any(|count| *count > 1)).then_some(repeats));
        call.arg(rules_version);
        decoder.commands.push(Some(entries.len()));
        call
    }

    /// An entry's keys are mostly those of the one before, with another client of the same length written over it.
    fn write_keys(&mut self, call: &mut Cmd, run: &[BatchEntry], prefix: &str, time: Millis) {
        let key_count = run[0].0.key_count();
        if self.keys.len() < key_count {
            self.keys.resize_with(key_count, Default::default);
        }
        let mut length_before = None;
        for (request, _) in run {
            let client = &request.client[..];
            let is_like_last = length_before == Some(client.len()) && request.parts.is_none();
            length_before = request.parts.is_none().then_some(client.len());
            for (place, (key, start)) in self.keys[..key_count].iter_mut().enumerate() {
                if is_like_last {
                    key[*start..][..client.len()].copy_from_slice(client);
                } else {
                    request.write_key(key, prefix, place, time);
                    *start = request.limiter.scope.client_start(key, prefix);
                }
                call.write_arg(key);
            }
        }
    }

    /// For checks.lua.
    fn plan_checks(&mut self, run: &[BatchEntry], keys_before: usize, time: Millis) {
        let (request, policy) = (run[0].0, run[0].0.policy());
        // The keys of fixed windows are named for `time`, and hold only until the first of those windows ends.
        let fixed = policy.tiers.iter().filter(|tier| tier.algorithm == Algorithm::FixedWindow);
        let (starts, ends) = fixed.fold((0, i64::MAX as u64), |(starts, ends), tier| {
            let own_end = time + fixed_window::left(tier.window, time);
            (starts.max((own_end - tier.window).0), ends.min(own_end.0))
        });
        self.put([run.len(), keys_before, request.key_count()].map(|number| number as u64));
        self.put([request.process, starts, ends]);
        for terms in policy.terms(request.command.claims()) {
            self.put([terms.window.0, terms.cost, terms.max]);
            // `max: 0` refuses even a free check.
            put(
                &mut self.plan,
                [Some(room(request, terms.capacity) as i64).filter(|room| *room > 0).unwrap_or(-1)],
            );
        }
    }

    /// For batch.lua.
    fn plan_run(&mut self, run: &[BatchEntry], time: Millis) {
        let (request, entries) = (run[0].0, run.len() as u64);
        let (policy, claims) = (request.policy(), request.command.claims());
        self.put([
            request.command.op() as u64,
            entries,
            policy.tiers.len() as u64,
            request.key_count() as u64,
        ]);
        self.put(
            [policy.lockout.is_some(), request.has_marker(), request.command.turn().is_some()].map(u64::from),
        );
        self.put([request.hold]);
        for (place, tier) in policy.tiers.iter().enumerate() {
            let (claim, surplus) = match &request.command {
                Command::Settle(settlement) => (
                    Claim { cost: settlement.debt(policy, place), ..settlement.claims[place] },
                    settlement.surplus(place),
                ),
                _ => (claims.get(place).copied().unwrap_or_default(), Default::default()),
            };
            let terms = tier.terms(claim);
            let has_account = request.reaches_account(place);
            self.put([
                if tier.period.is_some() && !has_account { UNTOUCHED } else { tier.algorithm as u64 },
                tier.window.0,
                terms.cost,
                terms.max,
                room(request, terms.capacity),
                tier.is_whole_rate().into(),
                surplus.units,
                surplus.ends.0,
            ]);
            if has_account {
                accounts::plan(&mut self.plan, request, run.iter().map(|(request, _)| *request), place, time);
            }
        }
        match &request.command {
            &Command::Share { units, held, .. } => self.put([units, held]),
            Command::Reset(_) => {
                self.put([request.lifts_lock().into()]);
                let is_deleted = |place| request.resets(place) && request.quota(place).is_none();
                (0..policy.tiers.len()).for_each(|place| self.put([is_deleted(place).into()]));
            }
            Command::Place(placing) => self.put([placing.tier as u64 + 1, placing.turns]),
            _ => {}
        }
        if let Some(lockout) = &policy.lockout {
            let blocks_for = if let Command::Block { span, .. } = request.command { span.0 } else { 0 };
            let lengths = request.lockout().map_or(&[][..], |lockout| &lockout.0);
            self.put([
                policy.lock_kept_for(claims).0,
                lockout.steps_kept_for().0,
                blocks_for,
                request.is_failure().into(),
                lengths.len() as u64,
            ]);
            lengths.iter().for_each(|length| self.put([length.0]));
        }
        if let Some(turn) = request.command.turn() {
            self.put([turn.lasts.0, turn.stays.into(), turn.priority as u64]);
            policy
                .tiers
                .iter()
                .zip(&turn.behind)
                .for_each(|(tier, &behind)| self.put([behind, tier.per.is_some().into()]));
        }
    }

    fn put<const N: usize>(&mut self, numbers: [u64; N]) {
        put(&mut self.plan, numbers.map(|number| number as i64));
    }
}

/// The only errors after which a call may be sent again.
fn redirect(error: &ServerError, from: &Endpoint) -> Option<Status> {
    let target = || {
        let (slot, address) = error.details()?.split_once(' ')?;
        let (host, port) = address.rsplit_once(':')?;
        let slot = slot.parse().ok().filter(|slot| *slot < SLOTS)?;
        Some((slot, announced(host, port.parse().ok()?, &from.address)))
    };
    match error.code() {
        "MOVED" => target().map(|(slot, address)| Status::Moved(slot, address)),
        "ASK" => target().map(|(_, address)| Status::Ask(address)),
        "TRYAGAIN" => Some(Status::TryAgain),
        "CROSSSLOT" => Some(Status::CrossSlot),
        "NOSCRIPT" => Some(Status::NoScript),
        "ERR" if error.details()?.starts_with("CROSSSLOT") => Some(Status::CrossSlot),
        _ => None,
    }
}

fn decode_script(operation: &Operation, reply: Option<Value>, from: &Endpoint) -> Response {
    let called = |result| Status::Called(Box::new(result));
    let decoded = match reply {
        Some(Value::ServerError(error)) => {
            let fault = Fault::of_error(from, &error);
            // Without a login every call fails, and the server may hang up before it says so again.
            let server_fault = (fault.cause == FaultKind::Password).then(|| fault.clone());
            let status = redirect(&error, from).unwrap_or_else(|| called(Err(fault)));
            return Response { statuses: vec![status], server_fault, ..Response::default() };
        }
        Some(Value::BulkString(bytes)) => calls::decode(operation, bytes),
        // Only the `GET` of the rules' version can find nothing.
        Some(Value::Nil) => calls::decode(operation, UNKNOWN_VERSION.into()),
        // A long reply comes in pieces.
        Some(pieces @ Value::Array(_)) => redis::from_redis_value::<Vec<Vec<u8>>>(pieces)
            .ok()
            .and_then(|pieces| calls::decode(operation, pieces.concat())),
        _ => None,
    };
    let time = decoded.as_ref().and_then(|(_, time)| *time);
    let output = decoded.map(|(output, _)| output).ok_or_else(|| Fault::strange_reply(from));
    Response { time, statuses: vec![called(output)], ..Response::default() }
}

impl Decoder {
    /// A reply that is not the script's ends the statuses there, with a fault.
    pub fn decode(&self, mut replies: Vec<Value>, from: &Endpoint) -> Response {
        if let Some(operation) = &self.script {
            return decode_script(operation, replies.pop(), from);
        }
        let statuses = Vec::with_capacity(self.repeats.iter().map(|&count| usize::from(count)).sum());
        let (mut response, mut next) = (Response { statuses, ..Response::default() }, 0);
        for (entries, reply) in self.commands.iter().zip(replies) {
            let Some(entries) = entries.map(|count| next..next + count) else { continue };
            next = entries.end;
            let jobs = self.repeats[entries.clone()].iter().map(|&count| usize::from(count)).sum();
            if matches!(&reply, Value::SimpleString(status) if status == "OLDRULES") {
                response.statuses.extend(std::iter::repeat_n(Status::OldRules, jobs));
            } else if let Value::ServerError(error) = &reply {
                let status = redirect(error, from).unwrap_or_else(|| {
                    response.server_fault = Some(Fault::of_error(from, error));
                    // A proxy's own error, such as a timeout, does not say whether the server ran the call.
                    FaultKind::of_reply(&format!("{} ", error.code()))
                        .map_or(Status::Failed, |_| Status::Rejected)
                });
                response.statuses.extend(std::iter::repeat_n(status, jobs));
            } else if self.read(entries, &reply, from, &mut response).is_none() {
                response.server_fault = Some(Fault::strange_reply(from));
                break;
            }
        }
        response
    }

    fn read(
        &self,
        entries: std::ops::Range<usize>,
        reply: &Value,
        from: &Endpoint,
        response: &mut Response,
    ) -> Option<()> {
        let parts = if let Value::Array(parts) = reply { parts } else { std::slice::from_ref(reply) };
        let [Value::BulkString(packed), texts @ ..] = parts else { return None };
        let mut numbers = packed.as_chunks().0.iter().map(|bytes| f64::from_le_bytes(*bytes)).peekable();
        let (now, mut texts) = (Millis(numbers.next()? as u64), texts.iter());
        response.time = Some(now);
        for entry in entries {
            let (_, request) = &self.runs[self.runs.partition_point(|run| run.0 <= entry) - 1];
            let jobs = usize::from(self.repeats[entry]);
            let granted =
                match numbers.next_if(|number| *number < 0.0) {
                    None => None,
                    Some(REFUSED) => Some(numbers.next()? as u64),
                    Some(IN_PLACE) => {
                        let Value::BulkString(bytes) = texts.next()? else { return None };
                        let before = Snapshot::from_bytes(bytes)?;
                        let each = std::iter::repeat_n(before, jobs).zip(1..);
                        response.statuses.extend(each.map(|(before, nth)| {
                            Status::Done(accounts::admission(request, before, nth, now))
                        }));
                        continue;
                    }
                    Some(STALE) => {
                        response.statuses.extend(std::iter::repeat_n(Status::Stale, jobs));
                        continue;
                    }
                    Some(OLD_STAMP) => {
                        response.statuses.extend(std::iter::repeat_n(Status::OldStamp, jobs));
                        continue;
                    }
                    Some(FAILED) => {
                        let text: String = redis::from_redis_value_ref(texts.next()?).ok()?;
                        let blamed = if FaultKind::of_reply(&text).is_some() {
                            &mut response.server_fault
                        } else {
                            &mut response.key_fault
                        };
                        *blamed = Some(Fault::of_reply(from, &text));
                        // A server that will not write says so at a script's first write.
                        let is_rejected = FaultKind::of_reply(&text) == Some(FaultKind::Refused);
                        let status = if is_rejected { Status::Rejected } else { Status::Failed };
                        response.statuses.extend(std::iter::repeat_n(status, jobs));
                        continue;
                    }
                    Some(_) => return None,
                };
            let mut number = || numbers.next().map(|number| number as u64);
            let is_refused = granted.is_some();
            let mut with_accounts = |mut reading: Reading| {
                for tier in request.periods().filter(|&tier| request.reaches_account(tier)) {
                    let Value::BulkString(bytes) = texts.next()? else { return None };
                    reading.add_account(tier, Snapshot::from_bytes(bytes)?);
                }
                Some(reading)
            };
            let reply = match &request.command {
                // What `unmerge` gives, in short.
                Command::Acquire(claims, OnRefusal::Lock | OnRefusal::Charge)
                    if !is_refused && request.limiter.scope.is_bare =>
                {
                    let (last, cost) = (number()?, claims[0].cost);
                    let counts = (0..jobs as u64).rev().map(|later| last.saturating_sub(later * cost));
                    response.statuses.extend(counts.map(|count| Status::Counted(count, now)));
                    continue;
                }
                Command::Acquire(..) => {
                    let after = with_accounts(reading(request, is_refused, now, number)?)?;
                    let granted = granted.map_or(jobs, |granted| granted as usize);
                    let each = std::iter::repeat_n(after, jobs).enumerate();
                    response.statuses.extend(
                        each.map(|(place, after)| Status::Done(unmerge(request, after, place, granted))),
                    );
                    continue;
                }
                Command::Peek(_) | Command::Lock(_) | Command::Usage { .. } => Reply::Peek {
                    fits: !is_refused,
                    reading: with_accounts(reading(request, is_refused, now, number)?)?,
                },
                Command::Block { .. } => {
                    Reply::Block { reading: with_accounts(reading(request, false, now, number)?)? }
                }
                &Command::Share { units, .. } => Reply::Share {
                    units: granted.unwrap_or(units),
                    reading: reading(request, false, now, number)?,
                },
                Command::Place(_) => number().map(|_| Reply::Placed)?,
                Command::Settle(_) => {
                    let (bits, reading) = (number()?, with_accounts(Reading::unused(request.policy(), now))?);
                    Reply::Settle { returned: bits & 1 > 0, charged: bits & 2 > 0, reading }
                }
                Command::Renew | Command::Release => {
                    number().map(|bits| Reply::Held { had_lapsed: bits & 1 > 0 })?
                }
                Command::Reset(_) => {
                    number()?;
                    Reply::Reset { reading: with_accounts(Reading::unused(request.policy(), now))? }
                }
            };
            response.statuses.push(Status::Done(reply));
        }
        Some(())
    }
}

#[inline]
fn reading(
    request: &Request,
    is_refused: bool,
    at: Millis,
    mut number: impl FnMut() -> Option<u64>,
) -> Option<Reading> {
    let Request { limiter, command, .. } = request;
    let (policy, claims) = (&limiter.scope.policy, command.claims());
    let mut reading = Reading::new(at, PerTier::new());
    for (tier, terms) in policy.tiers.iter().zip(policy.terms(claims)) {
        reading.usage.push(match tier.algorithm {
            Algorithm::FixedWindow => Usage::Fixed(fixed_window::Counter { count: number()? }),
            Algorithm::SlidingWindow => {
                Usage::Sliding(sliding_window::Counters { previous: number()?, current: number()? })
            }
            Algorithm::TokenBucket => {
                Usage::Bucket(token_bucket::Bucket { spent: number()?, credit: number()?, rate: number()? })
            }
            Algorithm::FirstRequestWindow => Usage::FirstRequest(first_request_window::Window {
                count: number()?,
                ends: Millis(number()?),
            }),
            Algorithm::Concurrent => Usage::Holds(holds::Held { count: number()? }),
            Algorithm::Period => Usage::Period(Count { is_repeat: number()? > 0, ..Count::default() }),
            Algorithm::SlidingLog => {
                let (count, oldest, newest, blocker) =
                    (number()?, Millis(number()?), Millis(number()?), Millis(number()?));
                let excess = (count + terms.cost).saturating_sub(terms.capacity);
                let blocker_place = if blocker > Millis::ZERO { excess as u32 } else { 0 };
                Usage::Log(sliding_log::Summary {
                    count: count as u32,
                    oldest,
                    newest,
                    blocker,
                    blocker_place,
                })
            }
        });
    }
    if policy.lockout.is_some() {
        (reading.locked_until, reading.lock_step) = (Millis(number()?), number()? as u8);
    }
    reading.has_shares = is_refused && limiter.leases && number()? > 0;
    if command.turn().is_some() {
        let place = |_| {
            let [is_kept, waiting, turns, others, ahead, quiet_for] = [(); 6].map(|()| number());
            Some(Place {
                is_kept: is_kept? > 0,
                waiting: waiting?,
                turns: turns?,
                others: others?,
                ahead: ahead?,
                quiet_for: Millis(quiet_for?),
            })
        };
        reading.places = Some(Box::new(claims.iter().map(place).collect::<Option<_>>()?));
    }
    Some(reading)
}

/// One check's part of a merged entry, as if each had run alone. `reading` is the state after them all.
#[inline]
fn unmerge(request: &Request, mut reading: Reading, place: usize, granted: usize) -> Reply {
    let (admitted, claims) = (place < granted, request.command.claims());
    if admitted {
        reading.admit();
        let later = (granted - place - 1) as u64;
        for (usage, claim) in reading.usage.iter_mut().zip(claims).filter(|_| later > 0) {
            usage.uncharge(later * claim.cost);
        }
        if later > 0 {
            accounts::uncharge(request, &mut reading, later);
        }
    }
    Reply::Acquire { admitted, reading }
}

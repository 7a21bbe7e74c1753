//! From a batch to script calls, and from their replies to verdicts. protocol.lua gives the layout.

use super::discovery::{SLOTS, announced};
use super::fault::{Cause, Fault};
use super::job::{Batch, Job, Response, Verdict};
use super::script::{GENERAL, PLAIN};
use super::settings::Endpoint;
use crate::algorithm::{
    Algorithm, Meter, Usage, fixed_window, lockout, sliding_log, sliding_window, token_bucket,
};
use crate::clock::Millis;
use crate::command::{Charge, Command, Limiter, Reply, Request};
use crate::decision::Reading;
use crate::policy::{Claim, PerTier};
use redis::{Cmd, ServerError, Value};
use std::sync::Arc;

const STALE: f64 = -1.0;
const FAILED: f64 = -2.0;
const REFUSED: f64 = -3.0;
#[cfg(test)]
pub const MARKS: [f64; 3] = [STALE, FAILED, REFUSED];

/// One connection's encoder.
#[derive(Default)]
pub struct Encoder {
    /// Whether the server has been sent the general script, and the plain one.
    loaded: [bool; 2],
    key: Vec<u8>,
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
    runs: Vec<(usize, Arc<Limiter>, Command)>,
}

fn is_plain(job: &&Job) -> bool {
    matches!(&job.request.command, Command::Acquire(claims) if claims[0].cost > 0)
        && job.request.policy().is_plain()
}

impl Encoder {
    pub fn encode(&mut self, batch: &Batch, prefix: &str) -> (Vec<Cmd>, Decoder) {
        let (mut commands, mut decoder) = (Vec::new(), Decoder::default());
        for jobs in batch.calls() {
            if jobs.first().is_some_and(|job| job.asking) {
                commands.push(redis::cmd("ASKING"));
                decoder.commands.push(None);
            }
            commands.push(self.call(jobs, prefix, &mut decoder));
        }
        (commands, decoder)
    }

    fn call(&mut self, jobs: &[&Job], prefix: &str, decoder: &mut Decoder) -> Cmd {
        let (plain, first_entry) = (jobs.iter().all(is_plain), decoder.repeats.len());
        let time = jobs.last().map_or(Millis::ZERO, |job| job.bucket_time);
        let mut key_count = 0;
        self.plan.clear();
        self.put([time.0]);
        for run in jobs.chunk_by(|a, b| a.is_like(b)) {
            let (request, start) = (&run[0].request, decoder.repeats.len());
            let continues = |(_, limiter, command): &(_, _, Command)| {
                Arc::ptr_eq(limiter, &request.limiter) && *command == request.command
            };
            if !decoder.runs.last().is_some_and(continues) {
                decoder.runs.push((start, request.limiter.clone(), request.command.clone()));
            }
            decoder.repeats.extend(run.chunk_by(|a, b| a.merges_with(b)).map(|entry| entry.len() as u8));
            key_count += (decoder.repeats.len() - start) * request.policy().key_count();
            self.plan_run(request, (decoder.repeats.len() - start) as u64, plain);
        }
        let (repeats, script) = (&decoder.repeats[first_entry..], if plain { &PLAIN } else { &GENERAL });
        let mut call =
            Cmd::with_capacity(key_count + 5, 64 + key_count * (prefix.len() + 80) + self.plan.len());
        match std::mem::replace(&mut self.loaded[usize::from(plain)], true) {
            true => call.arg("EVALSHA").arg(&script.digest).arg(key_count),
            false => call.arg("EVAL").arg(&script.source).arg(key_count),
        };
        let mut place = 0;
        for &count in repeats {
            let Request { limiter, client, .. } = &jobs[place].request;
            for part in 0..limiter.scope.policy.key_count() {
                limiter.scope.write_key(&mut self.key, prefix, client, part, time);
                call.arg(&self.key);
            }
            place += usize::from(count);
        }
        call.arg(&self.plan).arg((repeats.len() < jobs.len()).then_some(repeats));
        decoder.commands.push(Some(repeats.len()));
        call
    }

    fn plan_run(&mut self, request: &Request, entries: u64, plain: bool) {
        let (policy, claims) = (request.policy(), request.command.claims());
        if plain {
            return self.put([entries, claims[0].cost, policy.tiers[0].window.0, claims[0].max]);
        }
        let (code, span, surplus) = match &request.command {
            Command::Acquire(_) => (0, Millis::ZERO, PerTier::new()),
            Command::Peek(_) => (1, Millis::ZERO, PerTier::new()),
            Command::Block { span, .. } => (2, *span, PerTier::new()),
            Command::Settle(settlement) => (3, Millis::ZERO, settlement.surplus().collect()),
            Command::Reset { .. } => (4, Millis::ZERO, PerTier::new()),
        };
        let (lockout, kept_for) = (policy.lockout.unwrap_or_default(), lockout::kept_for(policy, claims));
        self.put([code, entries, policy.tiers.len() as u64, lockout.0, kept_for.0, span.0]);
        for (place, tier) in policy.tiers.iter().enumerate() {
            let Charge { units, ends } = surplus.get(place).copied().unwrap_or_default();
            let terms = tier.terms(claims.get(place).copied().unwrap_or(Claim { cost: units, max: 0 }));
            self.put([tier.algorithm as u64, tier.window.0, terms.cost, terms.max, terms.capacity, ends.0]);
        }
    }

    fn put<const N: usize>(&mut self, numbers: [u64; N]) {
        self.plan.extend_from_slice(numbers.map(|number| (number as f64).to_le_bytes()).as_flattened());
    }

    /// A reply that is not the script's ends the verdicts there, with a fault.
    pub fn decode(&mut self, decoder: &Decoder, replies: Vec<Value>, from: &Endpoint) -> Response {
        let verdicts = Vec::with_capacity(decoder.repeats.iter().map(|&count| usize::from(count)).sum());
        let (mut response, mut next) = (Response { verdicts, ..Response::default() }, 0);
        for (entries, reply) in decoder.commands.iter().zip(replies) {
            let Some(entries) = entries.map(|count| next..next + count) else { continue };
            next = entries.end;
            if let Value::ServerError(error) = &reply {
                let verdict = self.redirect(error, from).unwrap_or_else(|| {
                    response.server_fault = Some(Fault::of_error(from, error));
                    Verdict::Failed
                });
                let jobs = decoder.repeats[entries].iter().map(|&count| usize::from(count)).sum();
                response.verdicts.extend(std::iter::repeat_n(verdict, jobs));
            } else if decoder.read(entries, &reply, from, &mut response).is_none() {
                response.server_fault = Some(Fault::strange_reply(from));
                break;
            }
        }
        response
    }

    /// The only errors after which a call may be sent again.
    fn redirect(&mut self, error: &ServerError, from: &Endpoint) -> Option<Verdict> {
        let target = || {
            let (slot, address) = error.details()?.split_once(' ')?;
            let (host, port) = address.rsplit_once(':')?;
            let slot = slot.parse().ok().filter(|slot| *slot < SLOTS)?;
            Some((slot, announced(host, port.parse().ok()?, &from.address)))
        };
        match error.code() {
            "MOVED" => target().map(|(slot, address)| Verdict::Moved(slot, address)),
            "ASK" => target().map(|(_, address)| Verdict::Ask(address)),
            "TRYAGAIN" => Some(Verdict::TryAgain),
            "CROSSSLOT" => Some(Verdict::CrossSlot),
            "NOSCRIPT" => {
                self.loaded = [false; 2];
                Some(Verdict::Retry)
            }
            _ => None,
        }
    }
}

impl Decoder {
    fn read(
        &self,
        entries: std::ops::Range<usize>,
        reply: &Value,
        from: &Endpoint,
        response: &mut Response,
    ) -> Option<()> {
        let parts = if let Value::Array(parts) = reply { parts } else { std::slice::from_ref(reply) };
        let [Value::BulkString(packed), faults @ ..] = parts else { return None };
        let mut numbers = packed.as_chunks().0.iter().map(|bytes| f64::from_le_bytes(*bytes)).peekable();
        let (now, mut faults) = (Millis(numbers.next()? as u64), faults.iter());
        response.time = Some(now);
        for entry in entries {
            let (_, limiter, command) = &self.runs[self.runs.partition_point(|run| run.0 <= entry) - 1];
            let jobs = usize::from(self.repeats[entry]);
            let granted = match numbers.next_if(|number| *number < 0.0) {
                None => jobs,
                Some(REFUSED) => numbers.next()? as usize,
                Some(STALE) => {
                    response.verdicts.extend(std::iter::repeat_n(Verdict::Retry, jobs));
                    continue;
                }
                Some(FAILED) => {
                    let text: String = redis::from_redis_value_ref(faults.next()?).ok()?;
                    let blamed = if Cause::of_reply(&text).is_some() {
                        &mut response.server_fault
                    } else {
                        &mut response.key_fault
                    };
                    *blamed = Some(Fault::of_reply(from, &text));
                    response.verdicts.extend(std::iter::repeat_n(Verdict::Failed, jobs));
                    continue;
                }
                Some(_) => return None,
            };
            let mut number = || numbers.next().map(|number| number as u64);
            let reply = match command {
                Command::Acquire(claims) => {
                    let after = reading(limiter, claims, now, number)?;
                    let each = std::iter::repeat_n(after, jobs).enumerate();
                    response.verdicts.extend(
                        each.map(|(place, after)| Verdict::Done(share(claims, after, place, granted))),
                    );
                    continue;
                }
                Command::Peek(claims) => {
                    Reply::Peek { fits: granted > 0, reading: reading(limiter, claims, now, number)? }
                }
                Command::Block { claims, .. } => {
                    Reply::Block { reading: reading(limiter, claims, now, number)? }
                }
                Command::Settle(_) => Reply::Settle { returned: number()? > 0 },
                Command::Reset { .. } => number().map(|_| Reply::Reset)?,
            };
            response.verdicts.push(Verdict::Done(reply));
        }
        Some(())
    }
}

#[inline]
fn reading(
    limiter: &Limiter,
    claims: &[Claim],
    at: Millis,
    mut number: impl FnMut() -> Option<u64>,
) -> Option<Reading> {
    let policy = &limiter.scope.policy;
    let mut reading = Reading { at, locked_until: Millis::ZERO, usage: PerTier::new() };
    for (tier, terms) in policy.tiers.iter().zip(policy.terms(claims)) {
        reading.usage.push(match tier.algorithm {
            Algorithm::FixedWindow => Usage::Fixed(fixed_window::Counter { count: number()? }),
            Algorithm::SlidingWindow => {
                Usage::Sliding(sliding_window::Counters { previous: number()?, current: number()? })
            }
            Algorithm::TokenBucket => {
                Usage::Bucket(token_bucket::Bucket { spent: number()?, credit: number()?, rate: number()? })
            }
            Algorithm::SlidingLog => {
                let (count, newest, blocker) = (number()?, Millis(number()?), Millis(number()?));
                let excess = (count + terms.cost).saturating_sub(terms.capacity);
                let blocker_place = if blocker > Millis::ZERO { excess as u32 } else { 0 };
                Usage::Log(sliding_log::Summary { count: count as u32, newest, blocker, blocker_place })
            }
        });
    }
    if policy.lockout.is_some() {
        reading.locked_until = Millis(number()?);
    }
    Some(reading)
}

/// One check's part of a merged entry, as if each had run alone. `reading` is the state after them all.
#[inline]
fn share(claims: &[Claim], mut reading: Reading, place: usize, granted: usize) -> Reply {
    let admitted = place < granted;
    if admitted {
        reading.locked_until = Millis::ZERO;
        let later = (granted - place - 1) as u64;
        for (usage, claim) in reading.usage.iter_mut().zip(claims).filter(|_| later > 0) {
            usage.uncharge(later * claim.cost);
        }
    }
    Reply::Acquire { admitted, reading }
}

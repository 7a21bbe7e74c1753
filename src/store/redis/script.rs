//! The two scripts: their text, their arguments and their replies.

use super::Job;
use crate::algorithm::{
    Algorithm, Meter, Usage, fixed_window, lockout, sliding_log, sliding_window, token_bucket,
};
use crate::clock::Millis;
use crate::decision::Reading;
use crate::store::{Action, Done, Op};
use bytes::{Buf, BufMut, BytesMut};
use redis::Value;
use std::sync::{Arc, LazyLock};

/// Each algorithm's file is the body of a branch, so a batch builds only the functions that it uses.
const GENERAL: &str = concat!(
    include_str!("prelude.lua"),
    include_str!("../../algorithm/muldiv.lua"),
    "local function algorithm(kind, window, max, capacity)\nif kind == 1 then\n",
    include_str!("../../algorithm/fixed_window.lua"),
    "elseif kind == 2 then\n",
    include_str!("../../algorithm/sliding_window.lua"),
    "elseif kind == 3 then\n",
    include_str!("../../algorithm/sliding_log.lua"),
    "else\n",
    include_str!("../../algorithm/token_bucket.lua"),
    "end\nend\nlocal function locks(lockout, kept_for)\n",
    include_str!("../../algorithm/lockout.lua"),
    "end\n",
    include_str!("batch.lua"),
    include_str!("reply.lua"),
);

const PLAIN: &str =
    concat!(include_str!("prelude.lua"), include_str!("plain.lua"), include_str!("reply.lua"));

/// Indexed by whether a call is plain.
const SOURCES: [&str; 2] = [GENERAL, PLAIN];
static SHAS: LazyLock<[String; 2]> =
    LazyLock::new(|| SOURCES.map(|source| redis::Script::new(source).get_hash().to_owned()));

/// The scripts that a server has been sent, and so is likely to know by their digests.
#[derive(Default)]
pub struct Known([bool; 2]);

fn is_plain(jobs: &[Job]) -> bool {
    let plain = |op: &Op| op.action == Action::Consume && op.amount > 0 && op.limiter.scope.policy.is_plain();
    jobs.iter().all(|job| plain(&job.op))
}

/// What one call may weigh, in plain fixed-window checks. It keeps Redis's pause well under a millisecond.
pub const CALL_WEIGHT: usize = 128;
/// How many checks one call may hold, whatever they weigh. The count of an entry's checks is one byte.
pub const CALL_JOBS: usize = u8::MAX as usize;
/// Dearer checks are not merged, so that their sum stays exact in a double.
const DEAREST_MERGED: u64 = u32::MAX as u64;

/// A dearer check can never fit a log, so it writes nothing.
const LARGEST_LOG: u64 = 10_000;

const STALE: f64 = -1.0;
const FAILED: f64 = -2.0;
const REFUSED: f64 = -3.0;

/// Roughly how long the script takes over one entry.
pub fn weight(op: &Op) -> usize {
    let policy = &op.limiter.scope.policy;
    let tiers = policy.tiers.iter().map(|tier| match tier.algorithm {
        Algorithm::FixedWindow => 1,
        Algorithm::SlidingWindow | Algorithm::TokenBucket => 2,
        Algorithm::SlidingLog => 2 + (op.cost().min(LARGEST_LOG) / 4) as usize,
    });
    tiers.sum::<usize>() + usize::from(policy.lockout.is_some())
}

/// What `job` adds to a call that ends with `last`. A plain check that joins its entry adds nothing.
pub fn weight_after(last: &Job, job: &Job) -> usize {
    if merges(last, job) && job.op.limiter.scope.policy.is_plain() { 0 } else { weight(&job.op) }
}

fn same_run(a: &Op, b: &Op) -> bool {
    Arc::ptr_eq(&a.limiter, &b.limiter)
        && (a.action, a.amount) == (b.action, b.amount)
        && a.per_tier == b.per_tier
}

/// Whether one entry can stand for both checks.
pub fn merges(a: &Job, b: &Job) -> bool {
    a.op.id == b.op.id
        && a.op.action == Action::Consume
        && a.op.amount <= DEAREST_MERGED
        && same_run(&a.op, &b.op)
        && a.client == b.client
}

/// Writes calls straight into a socket's buffer, with buffers of its own that it reuses.
#[derive(Default)]
pub struct Writer {
    key: Vec<u8>,
    keys: BytesMut,
    plan: Vec<u8>,
    repeats: Vec<u8>,
}

#[inline]
fn put_header(out: &mut BytesMut, mark: u8, length: usize) {
    match length {
        10..100 => {
            out.extend_from_slice(&[mark, b'0' + length as u8 / 10, b'0' + length as u8 % 10, b'\r', b'\n'])
        }
        _ => [&[mark], itoa::Buffer::new().format(length).as_bytes(), b"\r\n"]
            .iter()
            .for_each(|piece| out.put_slice(piece)),
    }
}

#[inline]
fn put_argument(out: &mut BytesMut, bytes: &[u8]) {
    put_header(out, b'$', bytes.len());
    out.extend_from_slice(bytes);
    out.extend_from_slice(b"\r\n");
}

impl Writer {
    /// `named` is the time by which buckets are named.
    pub fn write(
        &mut self,
        out: &mut BytesMut,
        jobs: &[Job],
        prefix: &str,
        named: Millis,
        known: &mut Known,
    ) {
        let plain = is_plain(jobs);
        let mut key_count = 0;
        self.keys.clear();
        self.plan.clear();
        self.repeats.clear();
        self.plan.put_f64_le(named as f64);
        for run in jobs.chunk_by(|a, b| same_run(&a.op, &b.op)) {
            let (scope, earlier) = (&run[0].op.limiter.scope, self.repeats.len());
            for entry in run.chunk_by(merges) {
                self.repeats.push(entry.len() as u8);
                for part in 0..scope.policy.key_count() {
                    scope.write_key(&mut self.key, prefix, &entry[0].client, part, named);
                    put_argument(&mut self.keys, &self.key);
                    key_count += 1;
                }
            }
            self.plan_run(&run[0].op, self.repeats.len() - earlier, plain);
        }
        let (merged, script) = (self.repeats.len() < jobs.len(), usize::from(plain));
        let call = match std::mem::replace(&mut known.0[script], true) {
            true => ["EVALSHA", &SHAS[script]],
            false => ["EVAL", SOURCES[script]],
        };
        put_header(out, b'*', key_count + 4 + usize::from(merged));
        for argument in call.into_iter().chain([itoa::Buffer::new().format(key_count)]) {
            put_argument(out, argument.as_bytes());
        }
        out.extend_from_slice(&self.keys);
        put_argument(out, &self.plan);
        if merged {
            put_argument(out, &self.repeats);
        }
    }

    fn plan_run(&mut self, op: &Op, entries: usize, plain: bool) {
        let policy = &op.limiter.scope.policy;
        if plain {
            let run = [entries as u64, op.amount, policy.tiers[0].window, op.per_tier[0]];
            return run.into_iter().for_each(|number| self.plan.put_f64_le(number as f64));
        }
        let lockout = policy.lockout.unwrap_or(0);
        let head = [op.action as u64, entries as u64, op.amount, policy.tiers.len() as u64, lockout];
        let tiers = policy.tiers.iter().zip(&op.per_tier);
        let tiers = tiers.flat_map(|(tier, &given)| {
            [tier.algorithm as u64, tier.window, given, tier.terms(given).capacity]
        });
        for number in head.into_iter().chain([lockout::kept_for(policy, &op.per_tier)]).chain(tiers) {
            self.plan.put_f64_le(number as f64);
        }
    }
}

/// What the script did with one job.
pub enum Verdict {
    Done(Done),
    /// Its bucket was not the current one, and nothing was written.
    Stale,
    Failed(String),
}

pub struct Reply {
    pub now: Millis,
    numbers: bytes::Bytes,
    faults: std::vec::IntoIter<Value>,
}

impl Reply {
    /// `None` for anything that the script would not return.
    pub fn new(value: Value) -> Option<Self> {
        let (first, faults) = match value {
            Value::Array(values) => {
                let mut values = values.into_iter();
                (values.next()?, values)
            }
            value => (value, Vec::new().into_iter()),
        };
        let Value::BulkString(numbers) = first else { return None };
        let mut reply = Self { now: 0, numbers: numbers.into(), faults };
        reply.now = reply.number()?;
        Some(reply)
    }

    fn number(&mut self) -> Option<u64> {
        self.numbers.try_get_f64_le().ok().map(|number| number as u64)
    }

    /// Appends one verdict for each job. `None` if the reply ends too soon.
    pub fn read(&mut self, jobs: &[Job], verdicts: &mut Vec<Verdict>) -> Option<()> {
        for entry in jobs.chunk_by(merges) {
            let op = &entry[0].op;
            match self.numbers.try_get_f64_le().ok()? {
                STALE => verdicts.extend(entry.iter().map(|_| Verdict::Stale)),
                FAILED => {
                    let fault: String = redis::from_redis_value(self.faults.next()?).ok()?;
                    verdicts.extend(entry.iter().map(|_| Verdict::Failed(fault.clone())));
                }
                status if op.action.frees() => {
                    verdicts.push(Verdict::Done(Done::Changed(status > 0.0)));
                }
                first => {
                    let (granted, after) = match first {
                        REFUSED => (self.number()? as usize, self.reading(op, None)?),
                        first => (entry.len(), self.reading(op, Some(first as u64))?),
                    };
                    let verdict = |(place, reading)| Verdict::Done(share(op, reading, place, granted));
                    verdicts.extend(std::iter::repeat_n(after, entry.len()).enumerate().map(verdict));
                }
            }
        }
        Some(())
    }

    /// `first` is the usage's first number, if that has been read already.
    #[inline]
    fn reading(&mut self, op: &Op, mut first: Option<u64>) -> Option<Reading> {
        let policy = &op.limiter.scope.policy;
        let mut reading = Reading { at: self.now, locked_until: 0, usage: Default::default() };
        for (tier, &max) in policy.tiers.iter().zip(&op.per_tier) {
            let first = first.take().or_else(|| self.number())?;
            reading.usage.push(match tier.algorithm {
                Algorithm::FixedWindow => Usage::Fixed(fixed_window::Counter { count: first }),
                Algorithm::SlidingWindow => {
                    Usage::Sliding(sliding_window::Counters { previous: first, current: self.number()? })
                }
                Algorithm::SlidingLog => {
                    let (newest, blocker) = (self.number()?, self.number()?);
                    let excess = (first + op.cost()).saturating_sub(tier.terms(max).capacity);
                    let blocker_place = if blocker > 0 { excess as u32 } else { 0 };
                    Usage::Log(sliding_log::Summary { count: first as u32, newest, blocker, blocker_place })
                }
                Algorithm::TokenBucket => {
                    let (credit, rate) = (self.number()?, self.number()?);
                    Usage::Bucket(token_bucket::Bucket { spent: first, credit, rate })
                }
            });
        }
        if policy.lockout.is_some() {
            reading.locked_until = self.number()?;
        }
        Some(reading)
    }
}

/// One check's part of a merged entry, as if each had run alone. `reading` is the state after them all.
#[inline]
fn share(op: &Op, mut reading: Reading, place: usize, granted: usize) -> Done {
    let admitted = place < granted;
    if admitted {
        reading.locked_until = 0;
        let later = (granted - place - 1) as u64 * op.amount;
        reading.usage.iter_mut().filter(|_| later > 0).for_each(|usage| usage.uncharge(later));
    }
    Done::Checked { admitted, reading }
}

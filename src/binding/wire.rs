//! Requests and answers as numbers, in arrays that both sides share. ts/wire.ts is the other end.
//!
//! The requests' array starts with the time by a test's clock, or -1, and then a ticket. With the ticket -1 it asks for
//! an exchange. Otherwise one request follows: its limiter, command, hold, the form of its key and its length, and then:
//!
//! | Command        | Once          | For each tier          |
//! |----------------|---------------|------------------------|
//! | acquire        | on refusal    | cost, max              |
//! | peek           |               | cost, max              |
//! | block          | span          | cost, max              |
//! | settle         | local, resets | units, ends, cost, max |
//! | reset          | its number    |                        |
//! | renew, release |               |                        |
//!
//! Last comes whether it names parts, and if so the length of each tier's, or -1. The key and the parts lie end to end
//! in an array of UTF-16 units.
//!
//! The answers' array starts with how many numbers follow. An answer is its ticket and a yes or no. A decision adds
//! twice its source to that, and goes on with the time, the tightest figures and, where there are several tiers, each
//! tier's. Each tier's refill may follow.

use crate::address::Address;
use crate::clock::Millis;
use crate::command::{Charge, Command, Limiter, OnRefusal, Part, Receipt, Request, Settlement};
use crate::decision::{Figures, NEVER};
use crate::engine::{Answers, Source};
use crate::key::{Id, Subject, append_wtf8};
use crate::policy::{Claim, PerTier};
use napi_derive::napi;
use slab::Slab;

#[napi]
#[derive(Clone, Copy)]
pub enum CommandCode {
    Acquire,
    Peek,
    Settle,
    Block,
    Reset,
    Renew,
    Release,
}

#[napi]
pub enum OnRefusalCode {
    Lock,
    Nothing,
    SleepAgain,
}

/// How a key is read.
#[napi]
#[derive(Clone, Copy)]
pub enum KeyForm {
    Text,
    Address,
    /// The client part of a key that a scan found.
    Stored,
}

const COMMANDS: [CommandCode; 7] = [
    CommandCode::Acquire,
    CommandCode::Peek,
    CommandCode::Settle,
    CommandCode::Block,
    CommandCode::Reset,
    CommandCode::Renew,
    CommandCode::Release,
];
const ON_REFUSAL: [OnRefusal; 3] = [OnRefusal::Lock, OnRefusal::Nothing, OnRefusal::SleepAgain];
const FORMS: [KeyForm; 3] = [KeyForm::Text, KeyForm::Address, KeyForm::Stored];

/// Flags beside the count of numbers that came back.
#[napi]
pub const MORE_ANSWERS: u32 = 1 << 20;
#[napi]
pub const HAS_EVENTS: u32 = 1 << 21;
#[napi]
pub const HAS_LEASES: u32 = 1 << 22;
#[napi]
pub const HAS_PENDING: u32 = 1 << 23;
/// With leases, an exchange is due this often.
#[napi]
pub const SWEEP_EVERY_MS: u32 = crate::engine::leases::SWEEP_EVERY.millis().0 as u32;

/// The name of each source, by its number.
#[napi(catch_unwind)]
pub fn source_names() -> Vec<String> {
    Source::ALL.iter().map(|source| format!("{source:?}").to_lowercase()).collect()
}

pub struct Reader<'a> {
    pub numbers: &'a [f64],
    pub text: &'a [u16],
    /// Goes into the upper half of each ticket.
    pub epoch: u32,
    pub hash_keys: bool,
}

#[inline]
fn whole(number: f64) -> u64 {
    // Through `i64`, which is one instruction.
    number as i64 as u64
}

impl Reader<'_> {
    /// It fills in the limiter's own request, so that one which is answered at once costs no copy. `None` for numbers
    /// that are no request.
    #[inline]
    pub fn next<'k>(
        &mut self,
        limiters: &'k mut Slab<Request>,
        key: &'k mut Vec<u8>,
    ) -> Option<(&'k mut Request, Subject<'k>)> {
        let [ticket, limiter, code, hold, form, length] = self.take()?;
        let request = limiters.get_mut(limiter as usize)?;
        let limiter = &*request.limiter;
        key.clear();
        append_wtf8(key, self.text.split_off(..length as usize)?);
        let subject = match FORMS.get(form as usize)? {
            KeyForm::Text => Subject::Text(key),
            KeyForm::Address => Subject::Address(Address::parse(key, limiter.ipv6_subnet)),
            KeyForm::Stored => Subject::Stored(key),
        };
        let claim = |[cost, max]: [u64; 2]| Claim { cost, max };
        let command = match COMMANDS.get(code as usize)? {
            CommandCode::Acquire => {
                let on_refusal = *ON_REFUSAL.get(self.take::<1>()?[0] as usize)?;
                Command::Acquire(self.tiers(limiter, claim)?, on_refusal)
            }
            CommandCode::Peek => Command::Peek(self.tiers(limiter, claim)?),
            CommandCode::Block => {
                Command::Block { span: Millis(self.take::<1>()?[0]), claims: self.tiers(limiter, claim)? }
            }
            CommandCode::Reset => Command::Reset { number: self.take::<1>()?[0] },
            CommandCode::Renew => Command::Renew,
            CommandCode::Release => Command::Release,
            CommandCode::Settle => {
                let [local, resets] = self.take()?;
                let tiers = self.tiers(limiter, |[units, ends, cost, max]| {
                    (Charge { units, ends: Millis(ends) }, Claim { cost, max })
                })?;
                let (charges, claims) = tiers.into_iter().unzip();
                Command::Settle(Box::new(Settlement {
                    receipt: Receipt { charges, local: local == 1, resets },
                    claims,
                }))
            }
        };
        let id = limiter.scope.identify(subject);
        request.parts = if self.take()? == [0] { None } else { Some(self.parts(limiter, id, subject)?) };
        (request.ticket, request.id, request.hold) = (u64::from(self.epoch) << 32 | ticket, id, hold);
        request.command = command;
        Some((request, subject))
    }

    /// They are text, unless the key is one that a scan found.
    fn parts(&mut self, limiter: &Limiter, client: Id, subject: Subject) -> Option<Box<[Option<Part>]>> {
        let mut given = Vec::new();
        for &length in self.numbers.split_off(..limiter.places.len())? {
            let mut text = Vec::new();
            append_wtf8(&mut text, self.text.split_off(..length as usize)?);
            let part =
                if let Subject::Stored(_) = subject { Subject::Stored(&text) } else { Subject::Text(&text) };
            given.push((length >= 0.0).then(|| part.client(self.hash_keys)));
        }
        let part = |(place, &from): (usize, &usize)| {
            given[from]
                .take()
                .map(|text| Part { id: limiter.scope.identify_part(client, place, &text), text })
        };
        Some(limiter.places.iter().enumerate().map(part).collect())
    }

    #[inline]
    fn take<const N: usize>(&mut self) -> Option<[u64; N]> {
        Some(self.numbers.split_off(..N)?.first_chunk()?.map(whole))
    }

    /// They come in the caller's order, and are put in the scope's.
    #[inline(always)]
    fn tiers<T: Default, const N: usize>(
        &mut self,
        limiter: &Limiter,
        read: impl Fn([u64; N]) -> T,
    ) -> Option<PerTier<T>> {
        Some(match self.numbers.split_off(..N * limiter.places.len())?.as_chunks().0 {
            [only] => PerTier::from_buf_and_len([read(only.map(whole)), T::default()], 1),
            given => limiter.places.iter().map(|&place| read(given[place].map(whole))).collect(),
        })
    }
}

/// Answers that JS has not taken yet.
#[derive(Default)]
pub struct Writer {
    /// Answers to the tickets of an earlier one are dropped.
    pub epoch: u32,
    numbers: Vec<f64>,
    /// Where each answer ends, so that none is handed over in part.
    ends: std::collections::VecDeque<usize>,
    taken: usize,
}

#[inline]
fn numbers(figures: Figures) -> [f64; 4] {
    let wait = if figures.wait == NEVER { f64::INFINITY } else { figures.wait.0 as i64 as f64 };
    [figures.limit as i64 as f64, figures.remaining as i64 as f64, figures.reset.0 as i64 as f64, wait]
}

impl Answers for Writer {
    #[inline]
    fn decided(
        &mut self,
        request: &Request,
        allowed: bool,
        source: Source,
        at: Millis,
        mut tiers: impl Iterator<Item = Figures>,
    ) {
        let Some(ticket) = self.ticket(request) else { return };
        let (head, places) = (
            [ticket, f64::from(source as u8 * 2 + u8::from(allowed)), at.0 as i64 as f64],
            &request.limiter.places,
        );
        if places.len() == 1 {
            let figures = tiers.next().unwrap_or_default();
            let [limit, remaining, reset, wait] = numbers(figures);
            self.numbers.extend_from_slice(&[head[0], head[1], head[2], limit, remaining, reset, wait]);
            self.numbers.extend(request.limiter.tells_refills.then_some(figures.refill.0 as f64));
        } else {
            self.numbers.extend(head);
            self.put_tiers(&request.limiter, tiers);
        }
        self.ends.push_back(self.numbers.len());
    }

    fn changed(&mut self, request: &Request, changed: bool) {
        let Some(ticket) = self.ticket(request) else { return };
        self.numbers.extend_from_slice(&[ticket, u8::from(changed).into()]);
        self.ends.push_back(self.numbers.len());
    }
}

impl Writer {
    /// The tightest figures, and then each tier's in the caller's order.
    #[inline(never)]
    fn put_tiers(
        &mut self,
        Limiter { places, tells_refills, .. }: &Limiter,
        tiers: impl Iterator<Item = Figures>,
    ) {
        let start = self.numbers.len();
        let (figures, refills) = (4 * (1 + places.len()), usize::from(*tells_refills) * places.len());
        self.numbers.resize(start + figures + refills, 0.0);
        let (figures, refills) = self.numbers[start..].split_at_mut(figures);
        let (slots, _) = figures.as_chunks_mut::<4>();
        let placed = tiers.zip(places).map(|(tier, place)| {
            slots[1 + place] = numbers(tier);
            refills.get_mut(*place).into_iter().for_each(|refill| *refill = tier.refill.0 as f64);
            tier
        });
        slots[0] = numbers(placed.reduce(Figures::tighter).unwrap_or_default());
    }

    #[inline]
    fn ticket(&self, request: &Request) -> Option<f64> {
        (request.ticket >> 32 == u64::from(self.epoch)).then_some((request.ticket as u32).into())
    }

    /// Drops every answer that is here or still to come.
    pub fn abandon(&mut self) {
        *self = Self { epoch: self.epoch.wrapping_add(1), ..Self::default() };
    }

    /// Moves as many whole answers as fit into `out`, and returns how many numbers that is.
    #[inline]
    pub fn take(&mut self, out: &mut [f64]) -> usize {
        if self.taken == 0
            && let Some(out) = out.get_mut(..self.numbers.len())
        {
            out.copy_from_slice(&self.numbers);
            self.numbers.clear();
            self.ends.clear();
            return out.len();
        }
        let whole = self.ends.partition_point(|end| end - self.taken <= out.len());
        let Some(end) = self.ends.drain(..whole).next_back() else { return 0 };
        let count = end - self.taken;
        out[..count].copy_from_slice(&self.numbers[self.taken..end]);
        self.taken = end;
        if self.ends.is_empty() {
            self.numbers.clear();
            self.taken = 0;
        }
        count
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }
}

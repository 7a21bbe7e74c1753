//! Requests and answers as numbers, in arrays that both sides share. The enums here are the whole layout: each field's
//! value is its offset, and ts/wire/wire.ts reads them from the binding.
//!
//! A request is an [`Ask`], and then an [`AskTier`] for each tier. Its key, its address, its parts and its job lie end to end in an array of
//! UTF-16 units. The answers' array is a [`Head`], and then answers. Each is an [`Answer`]. A decision goes on with a
//! [`Row`] of the tightest figures and, where there are several tiers, one for each. The answer to `usage` has a [`Used`]
//! for each tier.

use crate::account::period_holding;
use crate::address::{Address, parse_bytes};
use crate::algorithm::Meter;
use crate::algorithm::period::Quota;
use crate::calendar::{Anchor, Calendar, Zone};
use crate::clock::{Micros, Millis};
use crate::command::{
    Charge, Command, JobDigest, Limiter, Locking, OnRefusal, Op, Part, Purpose, Receipt, Request, Settlement,
};
use crate::decision::{Cause, Figures, NEVER, Reading, Source};
use crate::engine::{Answers, Verdict, figures};
use crate::key::{Id, Subject, append_wtf8, digest_of};
use crate::policy::{Claim, PerTier};
use napi_derive::napi;
use slab::Slab;
use std::fmt::Debug;
use std::sync::Arc;
use strum::VariantArray;

/// A time is in milliseconds, or -1 if there is none.
#[napi]
pub enum Ask {
    /// The time by a memory store's `clock`, and by JS's timers.
    Clock,
    Timers,
    Op,
    Ticket,
    Limiter,
    KeyForm,
    KeyLength,
    /// Of the address that a request with another key came from. 0 if there is none.
    AddressLength,
    HasParts,
    Locking,
    /// A waiter's number, which has its priority in it, the serial in a receipt, or the tier that a reset names, counted from 1.
    Number,
    /// A wait's timeout, a block's length, or the time that `usage` asks about.
    Span,
    /// From the receipt.
    Source,
    /// The last two are read only for a limiter with periods. Whether the check reserves, or did for a receipt.
    Reserves,
    /// Of the `jobId`, or -1 if there is none.
    JobLength,
    Length,
}

#[napi]
pub enum AskTier {
    /// -1 in a `charge` that names no cost for this tier.
    Cost,
    Max,
    /// -1 for a tier with no part.
    PartLength,
    /// From the receipt.
    Units,
    Ends,
    /// For a period. The anchor is NaN if there is none.
    Anchor,
    IsAnchorLocal,
    /// NaN unless the anchor is the start of given bounds. Both are then instants.
    AnchorEnds,
    Zone,
    /// Only the anchor's text names the zone.
    IsZoneImplied,
    Overage,
    Length,
}

#[napi]
pub enum Head {
    /// How many numbers of answers follow.
    Count,
    Flags,
    /// When the next exchange is due, by JS's timers.
    Deadline,
    Length,
}

#[napi]
pub enum Flag {
    MoreAnswers = 1,
    HasEvents = 2,
    HasPending = 4,
    /// Requests wait for an exchange to send them.
    HasUnsent = 8,
    /// The deadline must keep the process alive.
    KeepsAlive = 16,
}

#[napi]
pub enum Answer {
    Ticket,
    Kind,
    Source,
    /// Counted from this process's first, so that it stays a small integer.
    Serial,
    /// Of a refusal: its cause's code, which `Channel::refused_by` reads.
    Cause,
    /// How many numbers it has, its rows included.
    Size,
    Length,
}

#[napi]
pub enum Kind {
    Unchanged,
    Changed,
    Admitted,
    Refused,
    LineFull,
    Measured,
}

#[napi]
pub enum Row {
    Limit,
    Remaining,
    Reset,
    Wait,
    Refill,
    Ends,
    /// The `max` that applied, which a rule may have set.
    Max,
    Length,
}

/// It takes the room of a [`Row`]. Times are on the store's clock.
#[napi]
pub enum Used {
    /// With `at`, that of the period's last check, if it has had one.
    Limit,
    /// -1 for a period that has not begun, or is no longer kept.
    Count,
    /// NaN for a tier that has no period.
    Starts,
    Ends,
    Now,
    /// The part of the count that is reserved.
    Reserved,
}

/// How a key is read.
#[napi]
#[derive(Clone, Copy, VariantArray)]
pub enum KeyForm {
    Text,
    Address,
}

#[napi(object)]
pub struct Names {
    pub ops: Vec<String>,
    pub lockings: Vec<String>,
    pub sources: Vec<String>,
}

/// The core's enums, each as its names in the order of their numbers.
#[napi(catch_unwind)]
pub fn names() -> Names {
    fn of<T: VariantArray + Debug>() -> Vec<String> {
        T::VARIANTS.iter().map(|variant| format!("{variant:?}")).collect()
    }
    Names { ops: of::<Op>(), lockings: of::<Locking>(), sources: of::<Source>() }
}

type RowFields = [f64; Row::Length as usize];
type TierFields = [f64; AskTier::Length as usize];

pub struct Reader<'a> {
    ask: &'a [f64; Ask::Length as usize],
    tiers: &'a [TierFields],
    text: &'a [u16],
    /// Goes into the upper half of each ticket.
    epoch: u32,
    process: u64,
    hash_keys: bool,
}

/// For a number from 0 to 2^52. Adding 2^52 leaves it in the low bits, at a third of what a cast costs.
#[inline]
fn whole(number: f64) -> u64 {
    const TOP: u64 = 1 << 52;
    (number + TOP as f64).to_bits() % TOP
}

#[inline]
fn claim(tier: &TierFields) -> Claim {
    Claim { cost: whole(tier[AskTier::Cost as usize].max(0.0)), max: whole(tier[AskTier::Max as usize]) }
}

#[inline]
fn time(millis: f64) -> Option<Millis> {
    (millis >= 0.0).then_some(Millis(millis as u64))
}

#[inline]
fn micros(millis: f64) -> Option<Micros> {
    (millis >= 0.0).then(|| Micros(whole(millis * 1000.0)))
}

/// Each method gives `None` for numbers that are no request.
impl<'a> Reader<'a> {
    #[inline]
    pub fn new(
        numbers: &'a [f64],
        text: &'a [u16],
        epoch: u32,
        process: u64,
        hash_keys: bool,
    ) -> Option<Self> {
        let (ask, tiers) = numbers.split_first_chunk()?;
        Some(Self { ask, tiers: tiers.as_chunks().0, text, epoch, process, hash_keys })
    }

    #[inline]
    fn get(&self, field: Ask) -> u64 {
        whole(self.ask[field as usize])
    }

    #[inline]
    pub fn times(&self) -> (Option<Millis>, Option<Micros>) {
        (time(self.ask[Ask::Clock as usize]), micros(self.ask[Ask::Timers as usize]))
    }

    pub fn number(&self) -> u64 {
        self.get(Ask::Number)
    }

    /// The serial of the check that a receipt is for. JS has only its distance from this process's first.
    pub fn serial(&self) -> u64 {
        self.process + self.number()
    }

    pub fn timeout(&self) -> Micros {
        micros(self.ask[Ask::Span as usize]).unwrap_or(Micros::MAX)
    }

    #[inline]
    pub fn op(&self) -> Option<Op> {
        Op::VARIANTS.get(self.get(Ask::Op) as usize).copied()
    }

    /// It fills in the limiter's own request, so that one which is answered at once costs no copy.
    #[inline]
    pub fn request<'k>(
        &mut self,
        op: Op,
        limiters: &'k mut Slab<Request>,
        key: &'k mut Vec<u8>,
    ) -> Option<(&'k mut Request, Subject<'k>)> {
        let request = limiters.get_mut(self.get(Ask::Limiter) as usize)?;
        let limiter = &*request.limiter;
        self.tiers = self.tiers.get(..limiter.places.len())?;
        let units = self.text.split_off(..self.get(Ask::KeyLength) as usize)?;
        request.address = None;
        if self.get(Ask::AddressLength) > 0 {
            key.clear();
            append_wtf8(key, self.text.split_off(..self.get(Ask::AddressLength) as usize)?);
            request.address = parse_bytes(key);
        }
        key.clear();
        append_wtf8(key, units);
        let subject = match KeyForm::VARIANTS.get(self.get(Ask::KeyForm) as usize)? {
            KeyForm::Text => Subject::Text(key),
            KeyForm::Address => {
                request.address = parse_bytes(key);
                Subject::Address(Address::of(request.address, limiter.ipv6_subnet))
            }
        };
        (request.locking, request.hold) = (*Locking::VARIANTS.get(self.get(Ask::Locking) as usize)?, 0);
        (request.ticket, request.id) =
            (u64::from(self.epoch) << 32 | self.get(Ask::Ticket), limiter.scope.identify(subject));
        match &mut request.command {
            // Most checks are like the one before.
            Command::Acquire(claims, on_refusal @ (OnRefusal::Lock | OnRefusal::Charge))
                if op == Op::Acquire && limiter.scope.is_bare && request.locking == Locking::AtOnce =>
            {
                claims[0] = claim(self.tiers.first()?);
                if matches!(on_refusal, OnRefusal::Charge) {
                    *on_refusal = OnRefusal::Lock;
                }
            }
            _ => self.read_command(op, request)?,
        }
        Some((request, subject))
    }

    #[inline(never)]
    fn read_command(&mut self, op: Op, request: &mut Request) -> Option<()> {
        let limiter = &*request.limiter;
        let mut claims = self.each_tier(limiter, claim);
        if limiter.scope.has_names {
            self.read_quotas(limiter, &mut request.quotas, &mut claims);
        }
        request.command = match op {
            Op::Acquire => Command::Acquire(claims, request.locking.on_refusal()),
            Op::Wait | Op::Leave | Op::Confirm => Command::Acquire(claims, OnRefusal::Nothing),
            Op::Peek => Command::Peek(claims),
            Op::Block => Command::Block { span: Millis(self.get(Ask::Span)), claims },
            Op::Usage => Command::Usage { claims, at: time(self.ask[Ask::Span as usize]) },
            Op::Reset => {
                Command::Reset(limiter.places.iter().position(|&place| place as u64 + 1 == self.number()))
            }
            Op::Settle => {
                let receipt = self.receipt(limiter, request.quotas.is_some())?;
                Command::Settle(Box::new(Settlement::new(receipt, claims, Purpose::Correction)))
            }
            Op::Charge | Op::Restore => Command::Settle(Box::new(self.charge(op, limiter, claims)?)),
            Op::Release | Op::Abandon => {
                request.hold = self.serial();
                Command::Release
            }
            Op::Lock | Op::Share | Op::Place | Op::Renew | Op::Exchange => return None,
        };
        request.parts =
            if self.get(Ask::HasParts) == 0 { None } else { Some(self.parts(limiter, request.id)?) };
        if request.quotas.is_some() {
            request.reserves = matches!(op, Op::Acquire | Op::Wait) && self.get(Ask::Reserves) > 0;
            request.job = self.job()?;
        }
        Some(())
    }

    /// It keeps the last request's `quotas` if they are equal, since those know their periods already.
    fn read_quotas(
        &self,
        limiter: &Limiter,
        quotas: &mut Option<Arc<Vec<Option<Quota>>>>,
        claims: &mut [Claim],
    ) {
        let quota = |tier: usize| {
            let (period, given) =
                (limiter.scope.policy.tiers[tier].period?, &self.tiers[limiter.places[tier]]);
            let ends = given[AskTier::AnchorEnds as usize];
            let anchor = match given[AskTier::Anchor as usize] {
                none if none.is_nan() => Anchor::None,
                starts if !ends.is_nan() => Anchor::Bounds { starts: starts as i64, ends: ends as i64 },
                local if given[AskTier::IsAnchorLocal as usize] > 0.0 => Anchor::Local(local as i64),
                instant => Anchor::Instant(instant as i64),
            };
            let zone = Zone(whole(given[AskTier::Zone as usize]) as usize);
            let calendar = Calendar::new(period, anchor, zone)
                .labelled_in_utc(given[AskTier::IsZoneImplied as usize] > 0.0);
            Some(Quota { calendar, overage: whole(given[AskTier::Overage as usize]) })
        };
        let (mut has_periods, mut is_equal) = (false, true);
        for (tier, claim) in claims.iter_mut().enumerate() {
            let Some(new) = quota(tier) else { continue };
            is_equal &= quotas.as_ref().is_some_and(|quotas| quotas[tier].as_ref() == Some(&new));
            (has_periods, claim.max) = (true, claim.max + new.overage);
        }
        if has_periods && !is_equal {
            *quotas = Some(Arc::new((0..claims.len()).map(quota).collect()));
        }
    }

    /// A settlement of an admission that took nothing. A `restore` may name its period, as a receipt does.
    fn charge(&self, op: Op, limiter: &Limiter, mut claims: PerTier<Claim>) -> Option<Settlement> {
        let mut receipt = Receipt::empty(claims.len());
        let mut unnamed = 0;
        for (tier, &place) in limiter.places.iter().enumerate() {
            receipt.charges[tier].ends = Millis(whole(self.tiers[place][AskTier::Ends as usize]));
            unnamed |= u8::from(self.tiers[place][AskTier::Cost as usize] < 0.0) << tier;
            if limiter.scope.policy.tiers[tier].is_concurrent() {
                claims[tier].cost = 0;
            }
        }
        let purpose = if op == Op::Restore { Purpose::Restore } else { Purpose::Charge };
        Some(Settlement { unnamed, ..Settlement::new(receipt, claims, purpose) })
    }

    fn job(&mut self) -> Option<Option<JobDigest>> {
        let length = self.ask[Ask::JobLength as usize];
        if length < 0.0 {
            return Some(None);
        }
        let mut text = Vec::new();
        append_wtf8(&mut text, self.text.split_off(..length as usize)?);
        Some(Some(digest_of(&text)))
    }

    fn receipt(&self, limiter: &Limiter, has_periods: bool) -> Option<Receipt> {
        let charge = |tier: &TierFields| Charge {
            units: whole(tier[AskTier::Units as usize]),
            ends: Millis(whole(tier[AskTier::Ends as usize])),
        };
        let source = *Source::VARIANTS.get(self.get(Ask::Source) as usize)?;
        Some(Receipt {
            charges: self.each_tier(limiter, charge),
            source,
            serial: self.serial(),
            is_reserved: has_periods && self.get(Ask::Reserves) > 0,
        })
    }

    fn parts(&mut self, limiter: &Limiter, client: Id) -> Option<Box<[Option<Part>]>> {
        let mut given = Vec::new();
        for length in self.tiers.iter().map(|tier| tier[AskTier::PartLength as usize]) {
            let mut text = Vec::new();
            append_wtf8(&mut text, self.text.split_off(..length as usize)?);
            given.push((length >= 0.0).then(|| Subject::Text(&text).client(self.hash_keys)));
        }
        let part = |(place, &from): (usize, &usize)| {
            given[from]
                .take()
                .map(|text| Part { id: limiter.scope.identify_part(client, place, &text), text })
        };
        Some(limiter.places.iter().enumerate().map(part).collect())
    }

    /// They come in the caller's order, and are put in the scope's.
    #[inline(always)]
    fn each_tier<T: Default>(&self, limiter: &Limiter, read: impl Fn(&TierFields) -> T) -> PerTier<T> {
        match self.tiers {
            [only] => PerTier::from_buf_and_len([read(only), T::default()], 1),
            given => limiter.places.iter().map(|&place| read(&given[place])).collect(),
        }
    }
}

/// Answers that JS has not taken yet.
#[derive(Default)]
pub struct Writer {
    /// Answers to the tickets of an earlier one are dropped.
    pub epoch: u32,
    /// Those from `taken` to `end` are the answers. The rest is room for more.
    numbers: Vec<f64>,
    taken: usize,
    end: usize,
}

#[inline]
fn number(whole: u64) -> f64 {
    whole as i64 as f64
}

#[inline]
fn row(figures: Figures) -> RowFields {
    let mut row = [0.0; Row::Length as usize];
    row[Row::Limit as usize] = number(figures.limit);
    row[Row::Remaining as usize] = number(figures.remaining);
    row[Row::Reset as usize] = number(figures.reset.0);
    row[Row::Wait as usize] = if figures.wait == NEVER { f64::INFINITY } else { number(figures.wait.0) };
    row[Row::Refill as usize] = number(figures.refill.0);
    row[Row::Ends as usize] = number(figures.ends.0);
    row[Row::Max as usize] = number(figures.max);
    row
}

/// The tightest figures, and then each tier's in the caller's order.
#[inline(never)]
fn put_tiers(rows: &mut [RowFields], places: &[usize], figures_of: impl Fn(usize) -> Figures) {
    let placed = places.iter().enumerate().map(|(tier, place)| {
        let figures = figures_of(tier);
        rows[1 + place] = row(figures);
        figures
    });
    rows[0] = row(placed.reduce(Figures::tighter).unwrap_or_default());
}

impl Answers for Writer {
    #[inline]
    fn decided(&mut self, request: &Request, reading: &Reading, verdict: Verdict) {
        let kind = match verdict.refusal {
            None => Kind::Admitted,
            Some(Cause::LineFull) => Kind::LineFull,
            Some(_) => Kind::Refused,
        };
        let start = self.end;
        match &request.limiter.places[..] {
            [_] => {
                let figures = figures(request, reading, verdict, 0);
                self.append(request, kind, verdict.source, 1, |rows| rows[0] = row(figures));
            }
            places => self.append(request, kind, verdict.source, 1 + places.len(), |rows| {
                put_tiers(rows, places, |tier| figures(request, reading, verdict, tier))
            }),
        }
        if let Some(cause) = verdict.refusal.filter(|_| self.end > start) {
            self.numbers[start + Answer::Cause as usize] = number(cause.code());
        }
    }

    fn measured(&mut self, request: &Request, reading: Option<&Reading>) {
        let Some(reading) = reading else { return self.changed(request, false) };
        self.append(request, Kind::Measured, Source::Store, reading.usage.len(), |rows| {
            for (tier, (usage, terms)) in
                reading.tiers(request.policy(), request.command.claims()).enumerate()
            {
                let row = &mut rows[request.limiter.places[tier]];
                row[Used::Now as usize] = number(reading.at.0);
                let Some(account) = reading.account(tier) else {
                    let ends = reading.at + usage.reset(terms.window, reading.at);
                    (row[Used::Limit as usize], row[Used::Count as usize]) =
                        (number(terms.capacity), number(usage.used(terms.window, reading.at)));
                    (row[Used::Starts as usize], row[Used::Ends as usize]) = (f64::NAN, number(ends.0));
                    continue;
                };
                let time = request.time_in(tier, reading.at.0 as i64);
                let period = period_holding(&account.periods, time).map(|place| account.periods[place]);
                let Some(period) = period.filter(|period| time < period.ends) else {
                    (row[Used::Count as usize], row[Used::Starts as usize]) = (-1.0, time as f64);
                    continue;
                };
                let is_stored =
                    period.limit >= 0 && matches!(request.command, Command::Usage { at: Some(_), .. });
                row[Used::Limit as usize] =
                    if is_stored { period.limit as f64 } else { number(request.shown_max(tier)) };
                (row[Used::Count as usize], row[Used::Reserved as usize]) =
                    (number(period.used()), number(period.reserved()));
                (row[Used::Starts as usize], row[Used::Ends as usize]) =
                    (period.starts as f64, period.ends as f64);
            }
        });
    }

    #[inline]
    fn wants(&self, request: &Request) -> bool {
        request.ticket >> 32 == u64::from(self.epoch)
    }

    fn changed(&mut self, request: &Request, changed: bool) {
        self.append(request, if changed { Kind::Changed } else { Kind::Unchanged }, Source::Store, 0, |_| ());
    }
}

impl Writer {
    #[inline(always)]
    fn append(
        &mut self,
        request: &Request,
        kind: Kind,
        source: Source,
        rows: usize,
        fill: impl FnOnce(&mut [RowFields]),
    ) {
        if !self.wants(request) {
            return;
        }
        let (start, size) = (self.end, Answer::Length as usize + rows * Row::Length as usize);
        self.end += size;
        if self.numbers.len() < self.end {
            self.numbers.resize(self.end, 0.0);
        }
        let (answer, rows) = self.numbers[start..start + size].split_at_mut(Answer::Length as usize);
        answer[Answer::Ticket as usize] = (request.ticket as u32).into();
        answer[Answer::Kind as usize] = (kind as u8).into();
        answer[Answer::Source as usize] = (source as u8).into();
        answer[Answer::Serial as usize] = number(request.serial - request.process);
        answer[Answer::Size as usize] = number(size as u64);
        fill(rows.as_chunks_mut().0);
    }

    /// Drops every answer that is here or still to come.
    pub fn abandon(&mut self) {
        *self = Self { epoch: self.epoch.wrapping_add(1), ..Self::default() };
    }

    /// Moves as many whole answers as fit into `out`, and returns how many numbers that is.
    #[inline]
    pub fn take(&mut self, out: &mut [f64]) -> usize {
        let (left, mut count) = (&self.numbers[self.taken..self.end], 0);
        if left.len() <= out.len() {
            (count, self.taken, self.end) = (left.len(), 0, 0);
        } else {
            let size_at = |start: usize| left[start + Answer::Size as usize] as usize;
            while count + size_at(count) <= out.len() {
                count += size_at(count);
            }
            self.taken += count;
        }
        out[..count].copy_from_slice(&left[..count]);
        count
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.end == 0
    }
}

//! Counts what each limiter has decided, and for whom. ts/activity/ puts names to the clients, and stores the figures.

mod sketch;

use crate::clock::{Micros, Millis};
use crate::command::{Limiter, Request};
use crate::decision::{Cause, Source};
use crate::event::Event;
use crate::key::Id;
use crate::policy::MAX_TIERS;
use serde::Serialize;
use sketch::Sketch;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub const MAX_LIMITERS: usize = 200;
/// A limiter has one for each policy. The archive refuses the limiters that are too many, with a warning.
const MOST_TALLIES: usize = 3 * MAX_LIMITERS;
const MINUTE: Millis = Millis(60_000);
/// A sketch sees every one of this many checks. After that it sees one in 32 on average, which counts for those before it.
const UNSAMPLED: u64 = 50_000;
const LONGEST_GAP: u32 = 63;
/// Bans that are told apart in one tally.
const MOST_BANS: usize = 16;
/// After the tiers, in `Tally::causes`.
const OTHER_CAUSES: [&str; 5] = ["lock", "line", "outage", "overload", "rule"];

pub struct Activity {
    is_on: bool,
    /// All are of one minute.
    tallies: Vec<Tally>,
    /// On this process's clock.
    opened_at: Micros,
    closes_at: Micros,
    /// How many tallies have been opened.
    opened: u32,
}

/// One limiter's checks.
struct Tally {
    key: u64,
    number: u32,
    limiter: Arc<Limiter>,
    all: Stream,
    refused: Stream,
    /// What `onStoreError` has admitted and refused.
    outage: [u64; 2],
    causes: [u64; MAX_TIERS + OTHER_CAUSES.len()],
    bans: Vec<(u64, u64)>,
}

/// Checks of one kind. Most only count down.
struct Stream {
    /// Up to the last one that the sketch saw.
    seen: u64,
    gap: u32,
    left: u32,
    sketch: Sketch,
}

/// A closed tally.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    tally: u32,
    /// On the store's clock.
    at: Millis,
    checks: u64,
    refused: u64,
    outage: [u64; 2],
    /// In the caller's order.
    tiers: Vec<u64>,
    causes: Vec<(&'static str, u64)>,
    bans: Vec<(String, u64)>,
    busiest: Vec<(u32, u32)>,
    most_refused: Vec<(u32, u32)>,
}

impl Stream {
    fn new() -> Self {
        Self { seen: 0, gap: 1, left: 1, sketch: Sketch::default() }
    }

    fn total(&self) -> u64 {
        self.seen + u64::from(self.gap - self.left)
    }

    #[inline(always)]
    fn add(&mut self, id: Id) -> Option<u32> {
        self.left -= 1;
        if self.left > 0 { None } else { self.sample(id) }
    }

    #[inline(never)]
    fn sample(&mut self, id: Id) -> Option<u32> {
        let count = self.gap;
        self.seen += u64::from(count);
        self.gap = if self.seen < UNSAMPLED { 1 } else { fastrand::u32(1..=LONGEST_GAP) };
        self.left = self.gap;
        self.sketch.add(id, count)
    }
}

impl Activity {
    pub fn new(is_on: bool) -> Self {
        Self { is_on, tallies: Vec::new(), opened_at: Micros::ZERO, closes_at: Micros::ZERO, opened: 0 }
    }

    /// `offset` is the store's clock less this process's, in microseconds.
    #[inline(always)]
    pub fn count(
        &mut self,
        request: &Request,
        (source, refusal): (Source, Option<Cause>),
        (now, offset): (Micros, i64),
        events: &mut Vec<Event>,
    ) {
        let limiter = &request.limiter;
        let (key, mut place) = (limiter.scope.id ^ u64::from(limiter.is_shadow), limiter.tally.load(Relaxed));
        if now >= self.closes_at || self.tallies.get(place).is_none_or(|tally| tally.key != key) {
            let Some(found) = self.is_on.then(|| self.open(limiter, key, now, offset, events)).flatten()
            else {
                return;
            };
            place = found;
        }
        let tally = &mut self.tallies[place];
        let busy = tally.all.add(request.id);
        let refused = refusal.and_then(|cause| tally.refuse(request.id, cause));
        if source.is_outage() {
            tally.outage[usize::from(refusal.is_some())] += 1;
        }
        if busy.is_some() || refused.is_some() {
            events.push(Event::Heavy { ticket: request.ticket as u32, tally: tally.number, busy, refused });
        }
    }

    #[cold]
    fn open(
        &mut self,
        limiter: &Arc<Limiter>,
        key: u64,
        now: Micros,
        offset: i64,
        events: &mut Vec<Event>,
    ) -> Option<usize> {
        if now >= self.closes_at {
            self.close(offset, events);
            let into_minute = now.0.saturating_add_signed(offset) % MINUTE.micros().0;
            (self.opened_at, self.closes_at) = (now, now + MINUTE.micros() - Micros(into_minute));
        }
        let place = self.tallies.iter().position(|tally| tally.key == key).unwrap_or(self.tallies.len());
        if place == self.tallies.len() {
            (place < MOST_TALLIES).then_some(())?;
            self.opened = self.opened.wrapping_add(1);
            self.tallies.push(Tally {
                key,
                number: self.opened,
                limiter: limiter.clone(),
                all: Stream::new(),
                refused: Stream::new(),
                outage: [0; 2],
                causes: Default::default(),
                bans: Vec::new(),
            });
        }
        limiter.tally.store(place, Relaxed);
        Some(place)
    }

    /// Hands over all that has been counted.
    pub fn close(&mut self, offset: i64, events: &mut Vec<Event>) {
        let at = Micros(self.opened_at.0.saturating_add_signed(offset)).millis();
        events.extend(self.tallies.drain(..).map(|tally| Event::Tally(Box::new(tally.figures(at)))));
        self.closes_at = Micros::ZERO;
    }
}

impl Tally {
    #[inline(always)]
    fn refuse(&mut self, id: Id, cause: Cause) -> Option<u32> {
        match cause {
            Cause::Rate(tier) | Cause::Slot(tier) | Cause::Turn(tier) => self.causes[tier] += 1,
            Cause::Shares => self.causes[0] += 1,
            Cause::Lock => self.causes[MAX_TIERS] += 1,
            Cause::PlaceInLine(_) | Cause::LineFull => self.causes[MAX_TIERS + 1] += 1,
            Cause::Outage => self.causes[MAX_TIERS + 2] += 1,
            Cause::Overload => self.causes[MAX_TIERS + 3] += 1,
            Cause::Ban(rule) => self.ban(rule),
        }
        self.refused.add(id)
    }

    fn ban(&mut self, rule: u64) {
        match self.bans.iter().position(|(other, _)| *other == rule) {
            Some(place) => self.bans[place].1 += 1,
            None if self.bans.len() < MOST_BANS => self.bans.push((rule, 1)),
            None => self.causes[MAX_TIERS + 4] += 1,
        }
    }

    fn figures(&self, at: Millis) -> Figures {
        let mut tiers = vec![0; self.limiter.places.len()];
        self.limiter.places.iter().zip(self.causes).for_each(|(&place, count)| tiers[place] = count);
        Figures {
            tally: self.number,
            at,
            checks: self.all.total(),
            refused: self.refused.total(),
            outage: self.outage,
            tiers,
            causes: OTHER_CAUSES.into_iter().zip(self.causes[MAX_TIERS..].iter().copied()).collect(),
            bans: self.bans.iter().map(|(rule, count)| (format!("{rule:012x}"), *count)).collect(),
            busiest: self.all.sketch.heaviest(),
            most_refused: self.refused.sketch.heaviest(),
        }
    }
}

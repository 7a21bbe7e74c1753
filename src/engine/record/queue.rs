//! The waiters whom one thing holds up: the whole key, or one part of it.
//!
//! A queue lets one batch through at a time. After a refusal it sleeps until the retry time.

use crate::algorithm::{Meter, Terms, Usage};
use crate::clock::{Micros, Millis};
use crate::command::{Request, WaitPriority};
use crate::decision::{ADVISED_WAIT, Cause, Place, Reading, Source};
use crate::engine::answers::Verdict;
use crate::engine::shared::TRUSTED_FOR;
use crate::engine::timers::{QueueId, paced};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

/// While a hold is in the way. With the round trip, a slot that another process frees is seen within 100 ms.
pub const POLL_EVERY: Micros = Micros(85_000);
/// A long wait is checked this often, since another process may refund or reset meanwhile.
pub const LONGEST_SLEEP: Micros = Micros(1_000_000);
const SHORTEST_SLEEP: Micros = Micros(1000);
/// How often the process that is next asks, while turns follow each other quickly. A slot that is kept for it idles
/// for half of this.
const QUICKEST_POLL: Micros = Micros(4000);

/// Room is plenty if it would hold a batch this many times over.
const PLENTY: usize = 8;

pub const WHOLE: QueueId = None;

pub fn queue_of(request: &Request, tier: usize) -> QueueId {
    request.part(tier).map(|part| part.id)
}

/// In the order in which a waiter passes them.
pub fn queues_of(request: &Request) -> impl Iterator<Item = QueueId> {
    request.part_ids().map(Some).chain([WHOLE])
}

/// The tiers that a queue waits for.
pub fn tiers_of(request: &Request, queue: QueueId) -> impl Iterator<Item = usize> {
    (0..request.policy().tiers.len()).filter(move |&tier| queue_of(request, tier) == queue)
}

/// How a waiter's try ended. Times are on the timers' clock.
pub struct TryResult {
    pub request: Request,
    pub reading: Reading,
    pub verdict: Verdict,
    /// The time, and the latest serial, when it came.
    pub received: Micros,
    pub serial: u64,
    pub round_trip: Micros,
}

impl TryResult {
    pub fn priority(&self) -> Option<WaitPriority> {
        self.request.command.turn().map(|turn| turn.priority)
    }

    /// Another anchor may begin another period, and another limiter of the same policy may have another `onStoreError`.
    fn applies_to(&self, request: &Request) -> bool {
        self.request.quotas == request.quotas
            && (!self.verdict.source.is_outage() || Arc::ptr_eq(&self.request.limiter, &request.limiter))
    }

    /// The reading as it is now, if it is recent and tells this request's own figures.
    pub fn reading_for(&self, request: &Request, now: Micros) -> Option<Reading> {
        let (mut reading, age) = (self.reading.clone(), now.saturating_sub(self.received));
        reading.advance(request.policy(), reading.at + age.millis());
        // A log's summary still looks full when its wait is over.
        let is_exact = |(usage, terms): (&Usage, Terms)| {
            reading
                .exact_wait(usage, terms)
                .is_some_and(|wait| wait > Millis::ZERO || usage.fits(terms, reading.at))
        };
        let is_own = self.applies_to(request)
            && self.request.parts == request.parts
            && reading.tiers(request.policy(), request.command.claims()).all(is_exact);
        // A remembered refusal was old already when it came.
        (is_own && age <= TRUSTED_FOR && self.verdict.source != Source::Cache).then_some(reading)
    }

    /// For how long after this outcome the tiers certainly have no room for the request. Slots and shares may come
    /// back at any moment, so they count for nothing.
    pub fn certain_wait(&self, request: &Request, tiers: impl Iterator<Item = usize>) -> Micros {
        if !self.applies_to(request) {
            return Micros::ZERO;
        }
        let rates =
            tiers.filter(|&tier| !request.policy().tiers[tier].is_concurrent() && !self.reading.has_shares);
        let waits =
            rates.filter_map(|tier| self.reading.exact_wait(&self.reading.usage[tier], request.terms(tier)));
        // The wait began in the store and ends there, so a check that is sent a round trip early is on time.
        waits.fold(self.reading.lock(), Millis::max).micros().saturating_sub(self.round_trip)
    }
}

/// The window and the priority for which a queue has reserved a place, for how many waiters, and after how many turns.
#[derive(Default)]
pub struct Reservation(pub (u64, WaitPriority), pub u64, pub u64);

/// The pause before the next try, for room that another process frees or is kept.
fn poll_after(place: Place) -> Micros {
    match place.others {
        0 => POLL_EVERY,
        _ => (QUICKEST_POLL * (1 << place.ahead.min(5))).max(place.quiet_for.micros() / 2).min(POLL_EVERY),
    }
}

#[derive(Default)]
pub struct Queue {
    /// By number, which is the order of serving.
    pub waiters: BTreeSet<u64>,
    /// How many of them have each priority.
    counts: [u64; 3],
    pub deadlines: BTreeSet<(Micros, u64)>,
    /// For each priority, how many it has let through that have no answer yet.
    trying: [u64; 3],
    pub last: Option<Rc<TryResult>>,
    /// The latest serial when this process last made room.
    pub woken: u64,
    pub reservation: Reservation,
}

impl Queue {
    pub fn add(&mut self, number: u64, deadline: Micros) {
        self.counts[WaitPriority::of(number) as usize] += u64::from(self.waiters.insert(number));
        self.deadlines.insert((deadline, number));
    }

    pub fn remove(&mut self, number: u64, deadline: Micros) {
        self.counts[WaitPriority::of(number) as usize] -= u64::from(self.waiters.remove(&number));
        self.deadlines.remove(&(deadline, number));
    }

    pub fn count(&self, priority: WaitPriority) -> u64 {
        self.counts[priority as usize]
    }

    /// Those of a lower priority are left out. They may starve in the key's queue, and must not hold up their part meanwhile.
    pub fn trying(&self, priority: WaitPriority) -> u64 {
        self.trying[..=priority as usize].iter().sum()
    }

    pub fn count_trying(&mut self, number: u64, step: i64) {
        let trying = &mut self.trying[WaitPriority::of(number) as usize];
        *trying = trying.saturating_add_signed(step);
    }

    /// That of its first waiter.
    pub fn priority(&self) -> WaitPriority {
        self.waiters.first().copied().map(WaitPriority::of).unwrap_or_default()
    }

    /// The last outcome, unless this process has made room since that try left.
    pub fn current(&self) -> Option<&TryResult> {
        self.last.as_deref().filter(|last| last.request.serial > self.woken)
    }

    pub fn has_earlier_than(&self, number: u64) -> bool {
        self.waiters.first().is_some_and(|first| *first < number)
    }

    /// Whether those who are being tried could use a whole tier by themselves.
    pub fn is_saturated(&self, id: QueueId, request: &Request, priority: WaitPriority) -> bool {
        let trying = self.trying(priority);
        let is_full = |terms: Terms| terms.cost.saturating_mul(trying + 1) > terms.capacity;
        trying > 0 && tiers_of(request, id).any(|tier| is_full(request.terms(tier)))
    }

    /// When its first waiter is tried again, and until when that one certainly has no room. The key has `queues` in all.
    pub fn schedule(&self, id: QueueId, first: &Request, queues: usize) -> (Micros, Micros) {
        let Some(last) = self.current() else {
            return Default::default();
        };
        if last.verdict.refusal.is_some_and(Cause::is_uncounted) {
            return (last.received + ADVISED_WAIT.micros(), Micros::ZERO);
        }
        let (reading, certain) = (&last.reading, last.certain_wait(first, tiers_of(first, id)));
        let mut pause = certain.min(LONGEST_SLEEP);
        for tier in tiers_of(first, id) {
            let (place, is_full) =
                (reading.place(tier), !reading.usage[tier].fits(first.terms(tier), reading.at));
            if place.is_kept || is_full && (first.policy().tiers[tier].is_concurrent() || reading.has_shares)
            {
                pause = pause.max(paced(poll_after(place), queues).min(LONGEST_SLEEP));
            }
        }
        // Other processes still have this one down for another priority.
        if last.priority().is_some_and(|priority| priority != self.priority()) {
            pause = Micros::ZERO;
        }
        if last.verdict.refusal.is_some() && last.request.ticket == first.ticket {
            pause = pause.max(SHORTEST_SLEEP);
        }
        (last.received + pause, last.received.saturating_add(certain))
    }

    /// The first waiter, and with it those for whom the last reading shows room. Other processes may have taken that room,
    /// so a waiter who could then pass an earlier one goes along only while there is plenty.
    pub fn batch<'a>(&self, id: QueueId, request_of: impl Fn(u64) -> &'a Request) -> Vec<u64> {
        let requests = || self.waiters.iter().map(|number| request_of(*number));
        let (fitting, safe) =
            (self.count_fitting(id, requests(), 1), self.count_fitting(id, requests(), PLENTY));
        let pairs =
            requests().zip(requests().skip(1)).take(fitting.min(self.count(self.priority()) as usize - 1));
        let in_order = 1 + pairs.take_while(|(earlier, request)| !could_pass(request, earlier)).count();
        self.waiters.iter().take(fitting.min(in_order.max(safe)).max(1)).copied().collect()
    }

    /// For how many of the requests the last reading shows room, if each is charged that many `times`.
    fn count_fitting<'a>(
        &self,
        id: QueueId,
        requests: impl Iterator<Item = &'a Request>,
        times: usize,
    ) -> usize {
        let Some(mut reading) = self.last.as_ref().map(|last| last.reading.clone()) else { return 0 };
        let mut fits = |request: &Request| {
            let has_room = |tier: usize| {
                reading.usage[tier].fits(request.terms(tier), reading.at) && !reading.place(tier).is_kept
            };
            let fits = !reading.is_locked() && tiers_of(request, id).all(has_room);
            tiers_of(request, id)
                .for_each(|tier| reading.usage[tier].charge(request.terms(tier), reading.at));
            fits
        };
        requests.take_while(|request| (0..times).all(|_| fits(request))).count()
    }
}

/// Whether the request could fit where an earlier one does not.
pub fn could_pass(request: &Request, earlier: &Request) -> bool {
    let claims = request.command.claims().iter().zip(earlier.command.claims()).enumerate();
    claims
        .filter(|(tier, _)| request.part(*tier) == earlier.part(*tier))
        .any(|(_, (own, other))| own.cost < other.cost || own.max > other.max)
}

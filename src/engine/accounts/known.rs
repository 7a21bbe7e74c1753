//! What this process knows of one account: what it has charged, and what the store last showed.
//!
//! The first is what callers were answered, and is the truth. Whatever the store has of this writer beyond that, or short of it,
//! is posted as a correction.

use super::jobs::{JobWrite, MISSED, UNSEEN};
use crate::account::{
    AccountUpdate, Amount, DAY, JobChange, LedgerCount, MOST_MARKS, Mark, Offer, PRESENT, PREVIOUS, Posting,
    Snapshot, Stamp, StoredPeriod, period_holding,
};
use crate::calendar::Span;
use crate::ledger::KnownPeriod;
use smallvec::SmallVec;
use std::num::NonZeroU64;
use std::ops::Range;

/// How far this process's idea of the store's clock may be ahead, in milliseconds.
const CLOCK_ERROR: i64 = 5000;
/// How long before its failure a check may have run, in milliseconds.
const LONGEST_CHECK: i64 = 60_000;

/// This writer's dealings with one period.
#[derive(Clone, Default)]
struct Total {
    /// The earliest time at which it was used, and the lowest serial that it has booked. They tell which admissions are its.
    since: i64,
    first_serial: Option<NonZeroU64>,
    /// The times of what it has booked without the store. They stay its own when the store shows other bounds.
    booked: Range<i64>,
    is_shown: bool,
    /// The store's, or the calendar's until the store has shown the period.
    starts: i64,
    ends: i64,
    /// What the store should have of this writer, apart from reservations.
    units: i64,
    /// The open reservations of each generation, the younger first.
    reserved: [i64; 2],
    /// What the store last had of this writer, and what is on its way there.
    stored: Amount,
    in_flight: Amount,
    /// The most that lost replies may have added since: in all, and apart from reservations.
    unsure_units: i64,
    unsure_settled: i64,
    /// What lost replies may have added to an account that this writer never saw. A floor may include it.
    unsure_in_floor: i64,
    /// How much of that has come off. It is never more than the floor.
    taken_off: i64,
    /// The last reset or `clear()`, and the serial of the request whose reply showed it.
    wiped_at: i64,
    wiped_before: u64,
    /// The serial of this process's own last reset, which has also wiped what the store never got.
    own_reset: u64,
    /// The whole period, as it was last shown.
    count: Amount,
    legacy: i64,
    limit: i64,
    reset_at: i64,
    /// What jobs have been admitted since, in an outage.
    unconfirmed_jobs: i64,
    /// The thresholds that this writer has reported, and with a writer of 0 those that others have taken.
    marks: Vec<Mark>,
}

impl Total {
    fn due(&self) -> Amount {
        Amount { units: self.units, reserved: self.reserved[0] + self.reserved[1] }
    }

    /// What the store has yet to be sent.
    fn correction(&self) -> Amount {
        self.due() - self.stored - self.in_flight
    }

    /// The store no longer has this writer's total. The new one is what certainly never reached it. In doubt, that bills less.
    fn start_again(&mut self, why: Restart) {
        let unsent = self.units - self.stored.units;
        self.units = match why {
            // No offer includes a reservation, so those are put back here.
            Restart::Lost => unsent + self.stored.reserved - self.unsure_settled,
            Restart::Dropped => unsent - self.unsure_units,
            Restart::Wiped => (unsent - self.unsure_units).max(0),
            // A refund that is on its way is of something that the reset has wiped.
            Restart::OwnReset => self.in_flight.units.max(0),
        };
        if matches!(why, Restart::Wiped | Restart::OwnReset) {
            self.reserved = [0; 2];
        }
        (self.stored, self.unsure_units, self.unsure_settled, self.unsure_in_floor, self.taken_off) =
            Default::default();
    }

    fn wipe(&mut self, why: Restart, at: i64, serial: u64) {
        self.start_again(why);
        (self.wiped_at, self.wiped_before) = (at, serial);
        if matches!(why, Restart::OwnReset) {
            self.own_reset = serial;
        }
    }

    fn has_wiped(&self, when: When, serial: u64) -> bool {
        match when {
            When::InStore(time) => (time, serial) < (self.wiped_at, self.wiped_before),
            When::At(_) => serial < self.own_reset,
        }
    }

    fn note_serial(&mut self, serial: Option<NonZeroU64>) {
        self.first_serial = self.first_serial.into_iter().chain(serial).min();
    }

    fn note_booked(&mut self, times: Range<i64>) {
        let ranges = [self.booked.clone(), times].into_iter().filter(|range| !range.is_empty());
        self.booked = ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default();
    }

    fn add_mark(&mut self, new: Mark) {
        if !self.marks.iter().any(|mark| mark.is_same(&new)) {
            self.marks.drain(..self.marks.len().saturating_sub(2 * MOST_MARKS - 1));
            self.marks.push(new);
        }
    }

    /// The time by which a posting names the period.
    fn posting_time(&self) -> i64 {
        self.since.clamp(self.starts, self.ends - 1)
    }

    fn absorb(&mut self, other: Self) {
        self.since = self.since.min(other.since);
        self.note_booked(other.booked);
        self.note_serial(other.first_serial);
        self.is_shown |= other.is_shown;
        self.unsure_in_floor += other.unsure_in_floor;
        self.taken_off += other.taken_off;
        self.units += other.units;
        self.reserved = [0, 1].map(|age| self.reserved[age] + other.reserved[age]);
        self.in_flight += other.in_flight;
        self.unsure_units += other.unsure_units;
        self.unsure_settled += other.unsure_settled;
        if !other.marks.is_empty() {
            self.marks = other.marks;
        }
    }
}

#[derive(Clone, Copy)]
enum Restart {
    Lost,
    /// The account had no room for this writer, and has kept what it had charged.
    Dropped,
    /// By another process's reset, or by `clear()`.
    Wiped,
    OwnReset,
}

/// When something was admitted, and by whom.
#[derive(Clone, Copy)]
pub enum When {
    /// The store admitted it at this time of its own. A later change of bounds does not move it.
    InStore(i64),
    /// It belongs to whichever period holds this time.
    At(i64),
}

/// The request that a reply is to.
#[derive(Clone, Copy)]
pub struct Run {
    pub serial: u64,
    pub is_reset: bool,
    /// What it has added to this writer's totals, apart from reservations.
    pub added: i64,
    /// When the store ran it.
    pub at: i64,
}

/// What a reply has shown to be gone.
#[derive(Default)]
pub struct Losses {
    /// The store has lost the account or its last writes. This writer puts back so many units.
    pub put_back: Option<i64>,
    /// Units that are given up: they were for a period which is no longer kept, or nobody can tell whether they were counted.
    pub given_up: i64,
}

/// Whether the account has yet to get the offer, or a failover has lost it again.
fn is_lacking(offer: &Offer, shown: &Snapshot) -> bool {
    let lacks = |period: StoredPeriod| {
        (period.floor_birth == 0 || offer.is_later_than_floor(&period))
            && period.reset_at.max(shown.cleared_at) < offer.seen_at
    };
    offer.birth != shown.birth
        && offer.place_in(&shown.periods).is_some_and(|place| lacks(shown.periods[place]))
}

#[derive(Default)]
pub struct KnownAccount {
    writer: i64,
    opened_at: i64,
    epoch: u64,
    /// The latest epoch that the store is known to have. While it is behind, stored totals may change unseen.
    confirmed_epoch: u64,
    /// As last shown. The birth is 0 until then.
    birth: u64,
    version: u64,
    seen_at: i64,
    joined: u64,
    wrote_at: i64,
    job_writes: u64,
    /// Oldest first.
    totals: SmallVec<[Total; 1]>,
    /// The postings that are on their way, summed by their time. Each total's `in_flight` is worked out from these.
    postings: Vec<(i64, Amount)>,
    /// The offers for the last loss. They are kept, since a failover may lose them too.
    offers: Vec<Offer>,
    /// A check has come back unwritten, or a reply has shown a loss. Either way the store must get the offers.
    suspects_loss: bool,
    /// The store is being asked to free the marks that nobody has heard of, so none is reported meanwhile.
    is_freeing_marks: bool,
    /// The last reply had a mark for this writer that no hook has been called for. It must be freed for the next check.
    has_unreported: bool,
    /// The time of the earliest admission that the store may lack.
    late_since: Option<i64>,
    /// The first serial of each generation of reservations, and when the younger one began.
    generations: [u64; 2],
    generation_began: i64,
    /// A check has just come back unwritten, so the offers must go ahead of it.
    must_offer_now: bool,
    pub resets_in_flight: u32,
    /// The ledger's word, which the store has yet to get.
    pub ledger_count: Option<Box<LedgerCount>>,
}

impl KnownAccount {
    pub fn new(writer: i64, now: i64) -> Self {
        Self { writer, opened_at: now - CLOCK_ERROR, generation_began: now, ..Self::default() }
    }

    /// A check `is_guarded` against a lost account. Nothing else needs that, since its reply puts the totals right.
    #[inline]
    pub fn stamp(&self, is_guarded: bool) -> Stamp {
        let birth = if is_guarded && !self.suspects_loss { self.birth } else { 0 };
        Stamp { writer: self.writer, epoch: self.epoch, birth, has_ledger: false }
    }

    #[inline]
    pub fn writer(&self) -> i64 {
        self.writer
    }

    /// Whether a reset has wiped the admission with this serial. It never touches the period before.
    pub fn has_wiped(&self, when: When, serial: u64) -> bool {
        self.place_of_admission(when, serial).is_some_and(|place| self.totals[place].has_wiped(when, serial))
    }

    pub fn birth(&self) -> u64 {
        self.birth
    }

    /// The birth of the account that a job may have run on, if its reply is lost now.
    pub fn birth_in_doubt(&self) -> u64 {
        if self.birth == 0 { UNSEEN } else { self.birth }
    }

    /// The same, for a job that has waited for an account to be shown. It may have run on an earlier account, and so be in a count that
    /// is put back. If that has happened, it is not charged again. If that happens later, its cost comes off then.
    pub fn birth_once_shown(&mut self, shown: &Snapshot, job: &JobChange, now: i64) -> u64 {
        if !shown.may_be_born_since(self.opened_at, now) {
            return shown.birth;
        }
        if shown.periods.iter().any(|period| period.floor_birth != 0) {
            return MISSED;
        }
        if let Some(total) = self.totals.iter_mut().rfind(|total| total.starts <= job.time) {
            total.unsure_in_floor += Amount::new(job.units.unwrap_or(0), job.is_reserved).settled();
        }
        shown.birth
    }

    /// The end of its latest period.
    pub fn ends(&self) -> i64 {
        self.totals.last().map_or(0, |total| total.ends)
    }

    /// The period that holds `time`, with the version that showed it and the time by which this writer's units name it.
    #[inline]
    pub fn period(&self, time: i64) -> Option<(KnownPeriod, u64, i64)> {
        let total = self.totals.iter().rfind(|total| (total.starts..total.ends).contains(&time))?;
        let (&Total { starts, ends, reset_at, .. }, birth) = (total, self.birth * u64::from(total.is_shown));
        Some((
            KnownPeriod { starts, ends, is_given: false, birth, reset_at },
            self.version,
            total.posting_time().max(reset_at),
        ))
    }

    fn is_in_doubt(&self) -> bool {
        self.confirmed_epoch < self.epoch
    }

    /// Whether the store must be sent something.
    #[inline]
    pub fn needs_update(&self) -> bool {
        self.is_in_doubt()
            || self.suspects_loss
            || self.has_unreported
            || self.ledger_count.is_some()
            || self.totals.iter().any(|total| total.correction() != Amount::default())
    }

    /// The units that the store has not confirmed: charges, and refunds.
    pub fn unconfirmed(&self) -> impl Iterator<Item = i64> {
        self.totals.iter().map(|total| total.units - total.stored.units)
    }

    /// The total that has booked an admission. A later change of bounds does not move that.
    fn place_of_admission(&self, when: When, serial: u64) -> Option<usize> {
        self.totals.iter().rposition(|total| {
            total.first_serial.is_some_and(|first| first.get() <= serial)
                && match when {
                    When::InStore(time) => total.is_shown && total.since <= time,
                    When::At(time) => total.booked.contains(&time),
                }
        })
    }

    pub fn posting_time_of(&self, when: When, serial: u64) -> Option<i64> {
        self.place_of_admission(when, serial).map(|place| self.totals[place].posting_time())
    }

    /// The total for what happens at `time`. `span` gives the period of the request's calendar that holds a time.
    fn place_at(&mut self, time: i64, span: impl FnOnce(i64) -> Span) -> usize {
        let span = span(time);
        let holds =
            |total: &Total| (total.starts..total.ends).contains(&time) && !span.begins_after(total.starts);
        self.totals.iter().rposition(holds).unwrap_or_else(|| {
            let place = self.totals.partition_point(|total| total.starts <= time);
            let ended = self.totals[..place].last().map(|total| total.ends).filter(|ends| *ends <= time);
            let starts = span.starts.max(ended.unwrap_or(i64::MIN));
            self.totals.insert(place, Total { since: time, starts, ends: span.ends, ..Total::default() });
            place
        })
    }

    fn total_at(&mut self, time: i64, span: impl FnOnce(i64) -> Span) -> &mut Total {
        let place = self.place_at(time, span);
        &mut self.totals[place]
    }

    /// Reservations are kept in two generations of half a day, so that one which is never settled becomes the cost within a day.
    #[inline]
    pub fn age_reservations(&mut self, serial: u64, now: i64) {
        for _ in 0..((now - self.generation_began) / (DAY / 2)).min(2) {
            (self.generations, self.generation_began) = ([serial, self.generations[0]], now);
            self.totals.iter_mut().for_each(|total| total.reserved = [0, total.reserved[0]]);
        }
    }

    /// Records the admission with this serial, or a charge. It gives the posting that would tell the store.
    #[inline]
    pub fn book(
        &mut self,
        when: When,
        span: impl FnOnce(i64) -> Span,
        serial: u64,
        change: Amount,
    ) -> Posting {
        let place = match when {
            // Its reply has just shown the present period.
            When::InStore(_) => self.totals.iter().rposition(|total| total.is_shown).unwrap_or(0),
            When::At(time) => self.place_at(time, span),
        };
        if let When::At(time) = when {
            self.totals[place].note_booked(time..time + 1);
        }
        self.totals[place].note_serial(NonZeroU64::new(serial));
        self.add(place, serial, change)
    }

    /// As `book`, for a settlement of the admission with this serial.
    pub fn settle(
        &mut self,
        when: When,
        span: impl FnOnce(i64) -> Span,
        serial: u64,
        change: Amount,
    ) -> Posting {
        let (When::InStore(time) | When::At(time)) = when;
        let place = self.place_of_admission(when, serial).unwrap_or_else(|| self.place_at(time, span));
        self.add(place, serial, change)
    }

    #[inline]
    fn add(&mut self, place: usize, serial: u64, mut change: Amount) -> Posting {
        let (generation, total) =
            (self.generations.iter().position(|first| serial >= *first), &mut self.totals[place]);
        // A reservation that has become the cost is no longer open.
        change.reserved = generation.map_or(0, |age| change.reserved.max(-total.reserved[age]));
        total.reserved[generation.unwrap_or(0)] += change.reserved;
        total.units += change.units;
        Posting { time: total.posting_time(), change, late_since: None }
    }

    /// A job is in no total, but an outage must count it.
    pub fn book_job(&mut self, time: i64, span: impl FnOnce(i64) -> Span, units: i64) {
        self.total_at(time, span).unconfirmed_jobs += units;
    }

    /// Something that was booked at `time` has not reached the store.
    pub fn fall_behind(&mut self, time: i64) {
        self.late_since.get_or_insert(time);
    }

    pub fn start_posting(&mut self, posting: &Posting) {
        self.add_in_flight(posting.time, posting.change);
    }

    pub fn end_posting(&mut self, posting: &Posting) {
        self.add_in_flight(posting.time, Amount::default() - posting.change);
    }

    fn add_in_flight(&mut self, time: i64, change: Amount) {
        match self.postings.iter_mut().find(|(each, _)| *each == time) {
            Some((_, sum)) => *sum += change,
            None => self.postings.push((time, change)),
        }
        self.postings.retain(|(_, sum)| *sum != Amount::default());
        self.postings.shrink_to_fit();
        self.place_postings();
    }

    /// A posting lands in whichever period holds its time by then.
    fn place_postings(&mut self) {
        self.totals.iter_mut().for_each(|total| total.in_flight = Amount::default());
        for &(time, sum) in &self.postings {
            let total = self.totals.iter_mut().rev().find(|total| total.starts <= time);
            total.into_iter().for_each(|total| total.in_flight += sum);
        }
    }

    /// A request that may have added `change` at `time` has got no reply.
    pub fn doubt(&mut self, time: i64, span: impl FnOnce(i64) -> Span, change: Amount) {
        self.epoch += 1;
        let total = self.total_at(time, span);
        total.unsure_units += change.units.max(0);
        total.unsure_settled += change.settled().max(0);
    }

    /// A check has failed at `time`. If a period has only just begun, the store may have run it in the one before.
    pub fn doubt_check(&mut self, time: i64, span: impl Fn(i64) -> Span, change: Amount) {
        self.doubt(time, &span, change);
        let earliest = self.seen_at.max(self.opened_at).max(time - LONGEST_CHECK);
        let starts = self.total_at(time, &span).starts;
        if earliest < starts {
            self.doubt(starts - 1, &span, change);
        }
    }

    /// For a doubt that concerns no total.
    pub fn raise_epoch(&mut self) {
        self.epoch += 1;
    }

    /// A check with this stamp has come back unwritten.
    pub fn suspect_loss(&mut self, stamp: Stamp) {
        if stamp.birth != 0 && stamp.birth == self.birth && !self.suspects_loss {
            (self.suspects_loss, self.must_offer_now) = (true, true);
        }
    }

    pub fn take_must_offer_now(&mut self) -> bool {
        std::mem::take(&mut self.must_offer_now)
    }

    fn present_offers(&self) -> impl Iterator<Item = Offer> {
        let &Self { birth, version, seen_at, .. } = self;
        self.totals.iter().filter(move |total| birth != 0 && total.is_shown).map(move |total| {
            let &Total { starts, ends, limit, count, .. } = total;
            Offer { birth, version, seen_at, starts, ends, limit, units: count.settled() }
        })
    }

    /// What every update starts from. One that finds the account lost then makes it anew with the bounds and the count that it had.
    pub fn offering(&self) -> AccountUpdate {
        let earlier = self.offers.iter().filter(|_| self.suspects_loss).copied();
        let mut offers: Vec<_> = earlier.chain(self.present_offers()).collect();
        offers.sort_by_key(|offer| offer.starts);
        AccountUpdate { offers, marks: self.marks().to_vec(), ..AccountUpdate::default() }
    }

    /// All that the store should be sent now. While a reply is in doubt, the totals are read before they are corrected.
    pub fn next_update(&mut self) -> AccountUpdate {
        self.epoch += u64::from(std::mem::take(&mut self.has_unreported));
        let mut update = AccountUpdate { ends_doubt: self.is_in_doubt(), ..self.offering() };
        self.is_freeing_marks |= update.ends_doubt;
        if !update.ends_doubt && self.resets_in_flight == 0 {
            let corrections = self.totals.iter().filter(|total| total.correction() != Amount::default());
            update.postings.extend(corrections.map(|total| Posting {
                time: total.posting_time(),
                change: total.correction(),
                late_since: Some(self.late_since.unwrap_or(total.since)),
            }));
            update.postings.iter().for_each(|posting| self.start_posting(posting));
            update.ledger_count = self.ledger_count.as_deref().copied();
        }
        update
    }

    /// The store has run an update from `next_update`, which had this stamp.
    pub fn end_update(&mut self, update: &AccountUpdate, stamp: Stamp) {
        if update.ends_doubt {
            self.confirmed_epoch = self.confirmed_epoch.max(stamp.epoch);
            self.is_freeing_marks = false;
        }
        self.ledger_count.take_if(|count| Some(**count) == update.ledger_count);
        self.suspects_loss &= self.offers.iter().any(|offer| !update.offers.contains(offer));
        if !self.is_in_doubt() {
            self.totals.iter_mut().for_each(|total| (total.unsure_units, total.unsure_settled) = (0, 0));
        }
        if !self.needs_update() {
            self.late_since = None;
        }
    }

    fn was_dropped(&self, shown: &Snapshot) -> bool {
        self.joined != 0 && shown.own.joined != self.joined && shown.dropped_at >= self.wrote_at
    }

    /// Set if the account lacks writes about jobs that it has shown before. `is_one_more` if this reply is to such a write.
    #[inline]
    pub fn last_kept_job_write(&self, shown: &Snapshot, is_one_more: bool) -> Option<JobWrite> {
        let count = shown.own.job_writes.saturating_sub(is_one_more.into());
        (count < self.job_writes && shown.birth == self.birth && !self.was_dropped(shown))
            .then_some(JobWrite { joined: self.joined, count })
    }

    /// Takes in a reply, before what its request admitted is booked. It says nothing of a period that has begun between then and `now`.
    #[inline]
    pub fn take(&mut self, shown: &Snapshot, run: Run, now: i64) -> Losses {
        let since_then = shown.periods[PRESENT].ends..=now;
        if !self.totals.last().is_some_and(|total| !total.is_shown && since_then.contains(&total.starts)) {
            return self.take_periods(shown, run);
        }
        let later = self.totals.pop();
        let losses = self.take_periods(shown, run);
        self.totals.extend(later);
        self.place_postings();
        losses
    }

    #[inline]
    fn take_periods(
        &mut self,
        shown: &Snapshot,
        Run { serial, is_reset: is_own_reset, added, at: now }: Run,
    ) -> Losses {
        let mut losses = Losses::default();
        let is_as_known = |(total, period): (&Total, &StoredPeriod)| {
            total.is_shown && (total.starts, total.reset_at) == (period.starts, period.reset_at)
        };
        let is_usual = (shown.birth, shown.own.joined) == (self.birth, self.joined)
            && !is_own_reset
            && (self.totals.len() == 2
                || self.totals.len() == 1 && shown.own.totals[PREVIOUS] == Amount::default())
            && self.totals.iter().rev().zip(&shown.periods).all(is_as_known);
        if !is_usual {
            losses = self.take_changes(shown, serial, is_own_reset, now);
        }
        // As after a failover to a replica that was behind.
        if shown.birth == self.birth && shown.version < self.version {
            let stored = self.totals.last().map_or(0, |total| total.stored.units);
            losses.put_back = Some((stored - shown.own.totals[PRESENT].units).max(0));
        }
        self.suspects_loss |= self.offers.iter().any(|offer| is_lacking(offer, shown));
        let may_have_missed_one =
            self.birth == 0 && shown.birth != 0 && shown.may_be_born_since(self.opened_at, now);
        for (total, place) in self.totals.iter_mut().rev().zip([PRESENT, PREVIOUS]) {
            let StoredPeriod { starts, ends, count, legacy, limit, reset_at, floor, .. } =
                shown.periods[place];
            (total.starts, total.ends, total.count, total.legacy) = (starts, ends, count, legacy);
            (total.limit, total.reset_at, total.stored) = (limit, reset_at, shown.own.totals[place]);
            (total.is_shown, total.unconfirmed_jobs) = (true, 0);
            if may_have_missed_one {
                total.unsure_in_floor +=
                    (total.unsure_settled - (total.stored.settled() - added).max(0)).max(0);
            }
            let in_floor = (total.unsure_in_floor.min(floor) - total.taken_off).max(0);
            (total.units, total.taken_off) = (total.units - in_floor, total.taken_off + in_floor);
            losses.given_up += in_floor;
        }
        if !is_usual {
            self.place_postings();
        }
        (self.birth, self.version, self.seen_at) = (shown.birth, shown.version, now);
        (self.joined, self.wrote_at, self.job_writes) =
            (shown.own.joined, shown.own.wrote_at, shown.own.job_writes);
        if let Some(present) = self.totals.last_mut() {
            // Another writer frees its mark if it never got the reply. After a loss the marks are kept, to be put back.
            present.marks.retain(|mark| mark.writer == self.writer || self.suspects_loss);
            let others = shown.marks.iter().filter(|mark| mark.writer != self.writer);
            others.for_each(|mark| present.add_mark(Mark { writer: 0, ..*mark }));
        }
        self.review_marks(shown);
        losses
    }

    /// Leaves a total for the present period, and one for the previous if there is anything to know of it.
    #[cold]
    fn take_changes(&mut self, shown: &Snapshot, serial: u64, is_own_reset: bool, now: i64) -> Losses {
        let mut losses = Losses::default();
        let is_another = self.birth != 0 && shown.birth != self.birth;
        let mut restart = None;
        if is_another && shown.cleared_at >= self.seen_at {
            restart = Some(Restart::Wiped);
            self.offers.clear();
        } else if is_another {
            let offers: Vec<_> =
                self.present_offers().filter(|offer| offer.ends > shown.periods[PREVIOUS].starts).collect();
            losses.put_back = Some(offers.iter().map(|offer| offer.units).sum());
            // If the account is lost twice in a row, the earlier offers may be the higher ones.
            self.offers.retain(|old| {
                offers.iter().any(|new| new.starts == old.starts && new.units < old.units)
                    && self.suspects_loss
            });
            self.offers.extend(offers);
            (restart, self.suspects_loss) = (Some(Restart::Lost), true);
        } else if self.was_dropped(shown) {
            restart = Some(Restart::Dropped);
        }
        let mut kept: [Option<Total>; 2] = Default::default();
        for mut total in std::mem::take(&mut self.totals) {
            let is_same = |period: &StoredPeriod| period.starts == total.starts;
            let place = shown
                .periods
                .iter()
                .position(is_same)
                .or(period_holding(&shown.periods, total.posting_time()));
            let reset_at = place.map_or(0, |place| shown.periods[place].reset_at);
            let is_own_reset = is_own_reset && place == Some(PRESENT);
            let is_reset = total.is_shown && reset_at > total.reset_at && reset_at >= self.seen_at;
            if is_own_reset || is_reset {
                total.wipe(
                    if is_own_reset { Restart::OwnReset } else { Restart::Wiped },
                    reset_at.min(now),
                    serial,
                );
                self.offers.retain(|offer| offer.starts != total.starts);
            } else if let Some(Restart::Wiped) = restart {
                total.wipe(Restart::Wiped, shown.cleared_at, serial);
                total.marks.clear();
            } else if let Some(why) = restart {
                losses.given_up += total.unsure_settled;
                total.start_again(why);
            }
            match place.map(|place| &mut kept[place]) {
                Some(Some(first)) => first.absorb(total),
                Some(empty) => *empty = Some(total),
                None => losses.given_up += total.correction().units,
            }
        }
        let [present, previous] = kept;
        let mut present = present.unwrap_or(Total { since: now, ..Total::default() });
        present.since = present.since.min(now);
        if !present.is_shown {
            // Until then the store admitted in the period before.
            present.since = present.since.max(self.seen_at.min(now));
        }
        let has_past =
            shown.periods[PREVIOUS].count.units != 0 || shown.own.totals[PREVIOUS] != Amount::default();
        let past = || Total { since: shown.periods[PREVIOUS].starts, ..Total::default() };
        self.totals.extend(previous.or(has_past.then(past)));
        self.totals.push(present);
        losses
    }

    /// Adds what only this writer knows yet, so that a caller sees the true count.
    #[inline]
    pub fn complete(&self, shown: &mut Snapshot) {
        for (total, period) in self.totals.iter().rev().filter(|total| total.is_shown).zip(&mut shown.periods)
        {
            // A correction that only takes back a posting in flight is no part of the count yet.
            let (correction, lacking) = (total.correction(), total.due() - total.stored);
            let units = correction.units.clamp(lacking.units.min(0), lacking.units.max(0));
            period.count += Amount { units, ..correction };
            let pending = self
                .offers
                .iter()
                .filter(|_| self.suspects_loss && period.floor_birth == 0 && period.reset_at == 0);
            period.count.units += pending
                .filter(|offer| offer.starts == period.starts)
                .map(|offer| offer.units)
                .max()
                .unwrap_or(0);
        }
    }

    /// The bounds and the count that an outage goes on from.
    pub fn estimate(&mut self, time: i64, span: impl FnOnce(i64) -> Span) -> StoredPeriod {
        let total = self.total_at(time, span);
        let mut count = total.count + total.due() - total.stored;
        count.units += total.legacy + total.unconfirmed_jobs;
        StoredPeriod { count, ..StoredPeriod::empty(total.starts, total.ends) }
    }

    /// Those of the period that the store last showed as the present one.
    fn marks(&self) -> &[Mark] {
        self.totals.iter().rfind(|total| total.is_shown).map_or(&[], |total| &total.marks)
    }

    pub fn knows_mark(&self, threshold: u64, max: u64) -> bool {
        self.marks().iter().any(|mark| mark.covers(threshold, max))
    }

    /// The marks that the store has left for this writer to report.
    fn unreported<'a>(&'a self, shown: &'a Snapshot) -> impl Iterator<Item = &'a Mark> {
        let is_news = |mark: &&Mark| {
            mark.writer == self.writer && !self.marks().iter().any(|known| known.is_same(mark))
        };
        shown.marks.iter().filter(is_news).filter(|_| !self.is_freeing_marks)
    }

    #[inline]
    fn review_marks(&mut self, shown: &Snapshot) {
        let has_unreported = self.unreported(shown).next().is_some();
        self.has_unreported = has_unreported;
    }

    /// True if the store has left this mark for this writer, which is now to report it.
    pub fn take_mark(&mut self, shown: &Snapshot, threshold: u64, max: u64) -> bool {
        let mark =
            self.unreported(shown).find(|mark| (mark.threshold, mark.max) == (threshold, max)).copied();
        let Some((mark, present)) = mark.zip(self.totals.iter_mut().rfind(|total| total.is_shown)) else {
            return false;
        };
        present.add_mark(mark);
        self.review_marks(shown);
        true
    }
}

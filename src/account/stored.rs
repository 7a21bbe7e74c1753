//! What each command does to a stored account. stored.lua is its twin in Redis.

use super::data::{
    AccountUpdate, Amount, BIRTH_PART, DAY, JobChange, LARGEST_COUNT, LedgerCount, MOST_MARKS, MOST_WRITERS,
    Mark, Offer, PRESENT, PREVIOUS, Posting, Snapshot, Stamp, StoredPeriod, WriterTotals, period_holding,
};
use crate::calendar::{SAME_START_WITHIN, Span};
use smallvec::SmallVec;

/// The default is an account that is not stored.
#[derive(Clone, Debug, Default)]
pub struct Account {
    pub birth: u64,
    pub version: u64,
    /// When `clear()` left it in another's place, so that no writer puts that count back. store/redis/clear.lua does that.
    pub cleared_at: i64,
    pub dropped_at: i64,
    /// Both end at 0 until the account has been given a calendar.
    pub periods: [StoredPeriod; 2],
    /// The latest to write comes first.
    pub writers: SmallVec<[WriterTotals; 1]>,
    pub marks: Vec<Mark>,
}

/// What one job has taken from one account. It has a key of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StoredJob {
    /// The serial of the check that took it, or 0 once its cost is final.
    pub author: u64,
    pub units: u64,
    /// The place among the writers that has its open reservation, or 0.
    pub reserved_by: i64,
    /// The start of its period, and that period's `reset_at` and the account's birth at the time.
    pub starts: i64,
    pub reset_at: i64,
    pub birth: u64,
    /// A process with a ledger has charged it, so it is no part of the period's `outside`.
    pub is_in_ledger: bool,
}

impl StoredJob {
    fn settled(&self) -> i64 {
        Amount::new(self.units, self.reserved_by != 0).settled()
    }
}

impl Account {
    pub fn snapshot(&self, writer: i64) -> Snapshot {
        let &Self { birth, version, cleared_at, dropped_at, periods, .. } = self;
        let own = self.writer(writer).copied().unwrap_or_default();
        Snapshot { birth, version, cleared_at, dropped_at, periods, own, marks: self.marks.clone() }
    }

    fn writer(&self, writer: i64) -> Option<&WriterTotals> {
        self.writers.iter().find(|each| each.writer == writer)
    }

    /// Whether the writer has put its totals right since the request left.
    pub fn has_outlived(&self, stamp: Stamp) -> bool {
        self.writer(stamp.writer).is_some_and(|own| own.epoch > stamp.epoch)
    }

    /// Whether a check must be sent back unwritten.
    pub fn sends_back(&self, stamp: Stamp) -> bool {
        stamp.birth != 0 && stamp.birth != self.birth || self.has_outlived(stamp)
    }

    /// Brings it up to `now`, which is in `span` of the request's calendar. Periods never overlap, so a new calendar takes
    /// over only where the present period ends. Only a billing system's own bounds can end that early, or later.
    pub fn advance(&mut self, span: &Span, now: i64) {
        let present = self.periods[PRESENT];
        let empty_before = StoredPeriod::empty(span.before, span.starts);
        if present.ends == 0 {
            self.periods = [StoredPeriod::empty(span.starts, span.ends), empty_before];
        } else if span.is_given && (span.starts - present.starts).abs() <= SAME_START_WITHIN {
            self.periods[PRESENT].ends = present.ends.max(span.ends);
        } else if span.begins_after(present.starts) {
            self.begin_period(span.starts, span.ends, (present.ends <= span.before).then_some(empty_before));
        }
        let ended = self.periods[PRESENT].ends;
        if now >= ended {
            let aim = ended + span.ends - span.starts;
            let boundaries =
                [span.before, span.starts, span.ends, span.after].into_iter().filter(|each| *each > ended);
            match boundaries.min_by_key(|each| (each - aim).abs()).unwrap_or(aim) {
                ends if ends > now => self.begin_period(ended, ends, None),
                ends if ends == span.starts => {
                    self.begin_period(ends, span.ends, Some(StoredPeriod::empty(ended, ends)))
                }
                _ => self.begin_period(span.starts, span.ends, Some(empty_before)),
            }
        }
        if self.periods.iter().any(|period| period.count.reserved != 0) {
            (0..self.writers.len()).for_each(|place| {
                if self.writers[place].wrote_at + DAY <= now {
                    self.close_reservations(place);
                }
            });
        }
    }

    /// The present period becomes the previous one, unless a whole period has been `skipped` since.
    fn begin_period(&mut self, starts: i64, ends: i64, skipped: Option<StoredPeriod>) {
        let previous = skipped.unwrap_or(StoredPeriod { ends: starts, ..self.periods[PRESENT] });
        self.periods = [StoredPeriod::empty(starts, ends), previous];
        self.marks.clear();
        for writer in &mut self.writers {
            let kept = if skipped.is_some() { Amount::default() } else { writer.totals[PRESENT] };
            writer.totals = [Amount::default(), kept];
        }
    }

    /// A writer's open reservations become the cost.
    fn close_reservations(&mut self, place: usize) {
        for (period, total) in self.periods.iter_mut().zip(&mut self.writers[place].totals) {
            period.count.reserved -= std::mem::take(&mut total.reserved);
        }
    }

    /// Must come once before a command's changes, if it makes any. It gives the writer the first place.
    pub fn start_write(&mut self, stamp: Stamp, now: i64) {
        if self.birth == 0 {
            self.birth = (1 + stamp.writer % BIRTH_PART * BIRTH_PART + now % BIRTH_PART) as u64;
        }
        self.version += 1;
        if stamp.has_ledger {
            self.periods.iter_mut().for_each(|period| period.outside = Some(period.outside()));
        }
        if stamp.writer != 0 {
            let own = self.bring_forward(stamp.writer, now);
            (own.epoch, own.wrote_at) = (own.epoch.max(stamp.epoch), now);
        }
    }

    fn bring_forward(&mut self, writer: i64, wrote_at: i64) -> &mut WriterTotals {
        let place = self.writers.iter().position(|each| each.writer == writer).unwrap_or_else(|| {
            if self.writers.len() == MOST_WRITERS {
                self.close_reservations(MOST_WRITERS - 1);
                self.dropped_at = self.dropped_at.max(self.writers.pop().map_or(0, |last| last.wrote_at));
            }
            self.writers.push(WriterTotals {
                writer,
                joined: self.version,
                wrote_at,
                ..WriterTotals::default()
            });
            self.writers.len() - 1
        });
        self.writers[..=place].rotate_right(1);
        &mut self.writers[0]
    }

    fn count_job_write(&mut self, stamp: Stamp, has_job: bool) {
        if let Some(own) = self.writers.iter_mut().find(|each| each.writer == stamp.writer) {
            own.job_writes += u64::from(has_job);
        }
    }

    /// Adds to a period's count, and to the writer's total if the writer has a place.
    fn add(&mut self, writer: i64, period: usize, change: Amount) {
        let count = &mut self.periods[period].count;
        count.units = (count.units + change.units).min(LARGEST_COUNT);
        count.reserved += change.reserved;
        if let Some(own) = self.writers.iter_mut().find(|each| each.writer == writer) {
            own.totals[period] += change;
        }
    }

    /// For what is no job.
    fn add_to_total(&mut self, stamp: Stamp, period: usize, change: Amount) {
        self.add(stamp.writer, period, change);
        self.add_outside(period, if stamp.has_ledger { 0 } else { change.settled() });
    }

    fn add_outside(&mut self, period: usize, units: i64) {
        self.periods[period].outside.iter_mut().for_each(|outside| *outside += units);
    }

    /// Clears the present count, and takes the period's end from the request's calendar. What has been reported stays so.
    pub fn reset(&mut self, span: &Span, now: i64) {
        let StoredPeriod { starts, limit, reset_at, .. } = self.periods[PRESENT];
        self.periods[PRESENT] =
            StoredPeriod { limit, reset_at: now.max(reset_at + 1), ..StoredPeriod::empty(starts, span.ends) };
        self.writers.iter_mut().for_each(|writer| writer.totals[PRESENT] = Amount::default());
    }

    /// Charges a check that was admitted. `job` is what its job's key holds, if it has a job.
    pub fn charge(
        &mut self,
        stamp: Stamp,
        serial: u64,
        amount: Amount,
        job: Option<&mut Option<StoredJob>>,
        now: i64,
    ) {
        self.count_job_write(stamp, job.is_some());
        match job {
            None => self.add_to_total(stamp, PRESENT, amount),
            Some(Some(_)) => {}
            Some(job) => {
                let (units, is_reserved) = (Some(amount.units as u64), amount.reserved > 0);
                self.change_job(
                    stamp,
                    job,
                    JobChange { author: Some(serial), units, is_reserved, time: now, birth: 0 },
                    now,
                );
            }
        }
    }

    pub fn is_marked(&self, threshold: u64, max: u64) -> bool {
        self.marks.iter().any(|mark| mark.covers(threshold, max))
    }

    /// A mark for a lower `max` stays, since the new one's writer may free it. The oldest of those makes room, or else the oldest.
    pub fn mark(&mut self, mark: Mark) {
        if self.is_marked(mark.threshold, mark.max) {
            return;
        }
        self.marks.push(mark);
        if self.marks.len() > MOST_MARKS {
            let is_passed = |old: &Mark| self.is_marked(old.threshold, old.max + 1);
            self.marks.remove(self.marks.iter().position(is_passed).unwrap_or(0));
        }
    }

    /// The offers that are for an account which has been lost. A `clear()` is no loss.
    fn offers_of<'a>(&self, update: &'a AccountUpdate) -> impl Iterator<Item = &'a Offer> + use<'a> {
        let (birth, cleared_at) = (self.birth, self.cleared_at);
        update.offers.iter().filter(move |offer| offer.birth != birth && offer.seen_at > cleared_at)
    }

    /// Comes before `advance`. An account that is not stored starts from the bounds that were last seen.
    pub fn take_offered_bounds(&mut self, update: &AccountUpdate) {
        if self.periods[PRESENT].ends == 0
            && let Some(last) = self.offers_of(update).last()
        {
            let before = self.offers_of(update).find(|offer| offer.ends == last.starts);
            let starts = before.map_or(2 * last.starts - last.ends, |before| before.starts);
            self.periods =
                [StoredPeriod::empty(last.starts, last.ends), StoredPeriod::empty(starts, last.starts)];
        }
    }

    /// False for an update that only reads.
    pub fn is_changed_by(&self, update: &AccountUpdate, now: i64) -> bool {
        let present = &self.periods[PRESENT];
        let differs = |count: LedgerCount| {
            present.change_for(&count, now).is_some_and(|change| {
                change != 0 || (count.starts, count.ends) != (present.starts, present.ends)
            })
        };
        update.ends_doubt
            || update.ledger_count.is_some_and(differs)
            || !update.postings.is_empty()
            || update.job.is_some()
            || update.restore.is_some()
            || self.offers_of(update).next().is_some()
    }

    /// `job` is what the job's key holds, if the update is about a job.
    pub fn update(&mut self, stamp: Stamp, update: &AccountUpdate, job: &mut Option<StoredJob>, now: i64) {
        let offers: Vec<_> = self.offers_of(update).collect();
        self.start_write(stamp, now);
        self.count_job_write(stamp, update.job.is_some());
        for offer in offers {
            if self.take_offer(offer, now) == Some(PRESENT) {
                update.marks.iter().for_each(|mark| self.mark(Mark { writer: 0, ..*mark }));
            }
        }
        // A read may have shown the writer a period that has not been begun. Its marks are then not of this one.
        let is_ahead =
            |offer: &Offer| offer.birth == self.birth && offer.starts > self.periods[PRESENT].starts;
        if update.ends_doubt && !update.offers.iter().any(is_ahead) {
            let was_heard = |own: &Mark| update.marks.iter().any(|mark| mark.is_same(own));
            self.marks.retain(|mark| mark.writer != stamp.writer || was_heard(mark));
        }
        update.postings.iter().for_each(|posting| self.post(stamp, posting));
        if let Some(change) = update.job.filter(|change| change.birth == 0 || change.birth == self.birth) {
            self.change_job(stamp, job, change, now);
        }
        if let Some((time, count)) = update.restore
            && let Some(place) = period_holding(&self.periods, time)
        {
            let period = &mut self.periods[place];
            let raise = (count as i64 - period.count.units - period.legacy).max(0);
            period.count.units += raise;
            (period.restored, period.restored_at) = (period.restored + raise, now);
        }
        update.ledger_count.inspect(|count| self.follow_ledger(count, now));
    }

    fn follow_ledger(&mut self, count: &LedgerCount, now: i64) {
        let [present, previous] = &mut self.periods;
        let Some(change) = present.change_for(count, now) else { return };
        (present.count.units, present.restored) = (present.count.units + change, present.restored + change);
        (present.starts, present.ends, present.restored_at) = (count.starts, count.ends, now);
        (previous.starts, previous.ends) = (previous.starts.min(count.starts - 1), count.starts);
    }

    /// It gives the period that the offer is for. A repair is a floor, and never a sum: one offer stands for all.
    fn take_offer(&mut self, offer: &Offer, now: i64) -> Option<usize> {
        let mut place = offer.place_in(&self.periods)?;
        let period = self.periods[place];
        if period.reset_at >= offer.seen_at {
            return None;
        }
        // An earlier sight has put back a period that has been cut short since. The offer is for the next one, or for that one.
        let is_same_account = period.floor_birth == offer.birth;
        let is_news = period.floor_birth != 0 && (!is_same_account || offer.is_later_than_floor(&period));
        let is_next = is_same_account && offer.starts > period.starts;
        let is_cut = offer.starts == period.starts && offer.ends <= offer.seen_at && offer.ends < period.ends;
        if place == PRESENT && is_news && (is_next || is_cut) {
            let (starts, ends) = if is_next { (offer.starts, offer.ends) } else { (offer.ends, period.ends) };
            self.begin_period(starts, ends, None);
            self.periods[PRESENT].outside = period.outside.map(|_| 0);
            place = if is_next { PRESENT } else { PREVIOUS };
        } else if place == PREVIOUS && period.floor_birth == 0 {
            self.periods[PREVIOUS].starts = offer.starts.min(period.ends - 1);
        }
        // The account was made anew from a calendar that may have changed. The older bounds stand.
        if place == PRESENT
            && period.floor_birth == 0
            && (period.starts, period.ends) != (offer.starts, offer.ends)
        {
            if offer.ends > now {
                (self.periods[PRESENT].starts, self.periods[PRESENT].ends) = (offer.starts, offer.ends);
            } else {
                (self.periods[PRESENT].starts, self.periods[PREVIOUS].starts, place) =
                    (offer.ends, offer.starts, PREVIOUS);
            }
            let (ends, previous) = (self.periods[PRESENT].starts, &mut self.periods[PREVIOUS]);
            (previous.starts, previous.ends) = (previous.starts.min(ends - 1), ends);
        }
        let period = &mut self.periods[place];
        let is_better = match period.floor_birth {
            0 => true,
            birth if birth == offer.birth => offer.is_later_than_floor(period),
            _ => offer.units > period.floor,
        };
        if is_better {
            let raise = offer.units - std::mem::replace(&mut period.floor, offer.units);
            (period.floor_birth, period.floor_version, period.floor_seen_at) =
                (offer.birth, offer.version, offer.seen_at);
            period.limit = if period.limit < 0 { offer.limit } else { period.limit };
            period.count.units += raise;
            period.replace_restored(raise);
        }
        Some(place)
    }

    fn post(&mut self, stamp: Stamp, &Posting { time, change, late_since }: &Posting) {
        let Some(place) = period_holding(&self.periods, time) else { return };
        self.add_to_total(stamp, place, change);
        if late_since.is_some_and(|since| since <= self.periods[place].restored_at) {
            self.periods[place].replace_restored(change.units);
        }
    }

    fn change_job(&mut self, stamp: Stamp, job: &mut Option<StoredJob>, change: JobChange, now: i64) {
        // A repair or a ledger may have moved the start of the job's period.
        let [present, previous] = self.periods.map(|period| period.starts);
        let starts = job.map(|job| job.starts).filter(|&starts| starts <= previous || starts == present);
        let (old, place) = (*job, period_holding(&self.periods, starts.unwrap_or(change.time)));
        let Some(place) = place else { return };
        let is_changed = self.change_job_in(place, job, change, now) && (old, *job) != (None, None);
        // A job that a ledger gets leaves `outside`. What a process without one does to it later is the difference.
        let enters_ledger =
            stamp.has_ledger && change.units.is_some() && (change.author.is_none() || is_changed);
        if !is_changed && !enters_ledger {
            return;
        }
        let old = old.filter(|old| (old.reset_at, old.birth) == (self.periods[place].reset_at, self.birth));
        let was_in_ledger = old.is_some_and(|old| old.is_in_ledger);
        let is_in_ledger = enters_ledger || stamp.has_ledger && was_in_ledger;
        let before = match old {
            Some(old) if was_in_ledger => old.units as i64 * i64::from(!stamp.has_ledger),
            _ => old.map_or(0, |old| old.settled()),
        };
        job.iter_mut().for_each(|job| job.is_in_ledger = is_in_ledger);
        self.add_outside(place, job.filter(|_| !is_in_ledger).map_or(0, |job| job.settled()) - before);
    }

    /// Only the check that took a job can correct it, and nothing changes one that is final. One that is refunded whole is forgotten.
    /// False if it has done nothing.
    fn change_job_in(
        &mut self,
        place: usize,
        job: &mut Option<StoredJob>,
        change: JobChange,
        now: i64,
    ) -> bool {
        if job.is_some_and(|job| job.author == 0 || change.author.is_some_and(|author| author != job.author))
        {
            return false;
        }
        let is_said_again = |job: StoredJob| {
            change.author.is_some()
                && (change.units, change.is_reserved) == (Some(job.units), job.reserved_by != 0)
        };
        if job.is_some_and(is_said_again) {
            return false;
        }
        let StoredPeriod { starts, reset_at, .. } = self.periods[place];
        let is_no_debt = |old: StoredJob| change.author.is_some() && change.units <= Some(old.units);
        if job.is_some_and(|old| old.reset_at != reset_at && old.birth == self.birth && is_no_debt(old)) {
            return false;
        }
        // A reset has wiped what it took. A loss has wiped a reservation, which no offer includes.
        if let Some(old) =
            job.filter(|old| old.reset_at == reset_at && (old.birth == self.birth || old.reserved_by == 0))
        {
            let open = self
                .writer(old.reserved_by)
                .map_or(0, |holder| holder.totals[place].reserved.min(old.units as i64));
            self.add(old.reserved_by, place, Amount { units: -(old.units as i64), reserved: -open });
        }
        let units = change.units.or(job.map(|old| old.units)).unwrap_or(0);
        let mut reserved_by = 0;
        if change.is_reserved {
            // The jobs of half a day share a place, which is closed as that of an idle writer is.
            let half = now.div_euclid(DAY / 2);
            reserved_by = -1 - half;
            self.bring_forward(reserved_by, half * (DAY / 2));
        }
        self.add(reserved_by, place, Amount::new(units, change.is_reserved));
        let author = change.author.unwrap_or(0);
        *job = (units > 0 || author == 0).then_some(StoredJob {
            author,
            units,
            reserved_by,
            starts,
            reset_at,
            birth: self.birth,
            is_in_ledger: false,
        });
        true
    }
}

impl StoredPeriod {
    /// What a ledger's figure adds to the count, unless it is void.
    fn change_for(&self, count: &LedgerCount, now: i64) -> Option<i64> {
        let is_void = self.starts != count.seen_starts
            || self.reset_at > count.reset_at
            || !(count.starts..count.ends).contains(&now);
        (!is_void).then(|| (count.most_put_back - self.put_back()).min(0).max(count.settled - self.settled()))
    }

    /// For units that have just come back. `restore` may have put them back already.
    fn replace_restored(&mut self, units: i64) {
        let overlap = units.min(self.restored).max(0);
        self.restored -= overlap;
        self.count.units -= overlap;
    }
}

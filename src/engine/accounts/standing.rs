//! How one account in the store stands against the ledger. The ledger is right, and the store follows it.
//!
//! Each process writes about a second late, so the two often differ for a moment. A difference is acted on only once it has lasted,
//! unless the account has plainly been lost. A busy account is then right to within that much traffic, and a quiet one exactly.

use crate::account::{Amount, LARGEST_COUNT, LedgerCount, PRESENT, Snapshot, StoredPeriod};
use crate::clock::Micros;
use crate::ledger::LedgerPeriod;

/// How often an account that disagrees is read again after its last use. Whoever uses it later takes over.
const RECHECKS: u8 = 8;
/// By then every other process has written what it had charged or refunded.
const PATIENCE: Micros = Micros(1_500_000);

/// What a reply has shown that the ledger must hear of, or be asked about.
#[derive(Default)]
pub struct News {
    /// The store may lack a count that the ledger has.
    pub needs_read: bool,
    pub is_reset: bool,
    /// For each period: what it holds from before the ledger has changed.
    pub has_outside: [bool; 2],
}

/// When the store and the ledger were first seen to differ, with the ledger's sum and the store's period.
struct Difference {
    since: Micros,
    sum: i64,
    stored: StoredPeriod,
}

#[derive(Default)]
pub struct Standing {
    /// As the store last showed them.
    birth: u64,
    version: u64,
    present: StoredPeriod,
    outside: [(i64, i64); 2],
    /// The thresholds that the ledger has for the present period, once it has answered for this account.
    marks: Option<Vec<[u64; 3]>>,
    difference: Option<Box<Difference>>,
    rechecks: u8,
}

impl Standing {
    #[inline]
    pub fn take(&mut self, shown: &Snapshot) -> News {
        let (present, last) = (shown.periods[PRESENT], self.present);
        let outside = [0, 1].map(|place| (shown.periods[place].outside(), shown.periods[place].legacy));
        let is_another =
            (shown.birth, present.starts) != (self.birth, last.starts) || shown.version < self.version;
        let news = News {
            needs_read: is_another || present.put_back() != last.put_back(),
            is_reset: present.reset_at > last.reset_at,
            has_outside: [0, 1].map(|place| match is_another {
                true => outside[place] != (0, 0),
                false => outside[place] != self.outside[place],
            }),
        };
        if is_another || news.is_reset {
            (self.marks, self.difference) = (None, None);
        }
        (self.birth, self.version, self.present, self.outside) =
            (shown.birth, shown.version, present, outside);
        news
    }

    #[inline]
    pub fn note_use(&mut self) {
        self.rechecks = RECHECKS;
    }

    /// Whether an entry with this birth and start is about the present period.
    pub fn is_present(&self, birth: u64, starts: i64) -> bool {
        (birth, starts) == (self.birth, self.present.starts)
    }

    /// Whether the threshold has been reported. `None` until the ledger has answered for this account.
    pub fn is_reported(&self, threshold: u64, max: u64) -> Option<bool> {
        self.marks.as_ref().map(|marks| marks.iter().any(|mark| mark[0] == threshold && mark[1] >= max))
    }

    /// Takes the ledger's present period, which lacks what is `unsent`. It gives what the store must be sent, and whether the
    /// ledger must be read again. `now` is on the timers' clock, and `time` on the store's.
    pub fn compare(
        &mut self,
        ledger: &LedgerPeriod,
        unsent: i64,
        now: Micros,
        time: i64,
    ) -> (Option<LedgerCount>, bool) {
        let (present, reset_at) = (self.present, ledger.reset_at.unwrap_or(self.present.reset_at));
        if reset_at < present.reset_at {
            return (None, false);
        }
        let sum = (ledger.settled() + unsent).min(LARGEST_COUNT);
        self.marks = Some(ledger.marks.clone());
        let excess = |period: StoredPeriod| (period.settled() - sum).clamp(0, period.put_back().max(0));
        let has_other_bounds = (ledger.starts, ledger.ends) != (present.starts, present.ends);
        if sum <= present.settled() && excess(present) == 0 && !has_other_bounds {
            self.difference = None;
            // What was just put back may include a charge whose refund another process has yet to write.
            let is_fresh = present.restored > 0 && time < present.restored_at + PATIENCE.millis().0 as i64;
            return (None, is_fresh && self.may_recheck());
        }
        let count = |settled, most_put_back| {
            let (seen_starts, starts, ends) = (present.starts, ledger.starts, ledger.ends);
            LedgerCount { seen_starts, starts, ends, reset_at, settled, most_put_back }
        };
        let is_lost = has_other_bounds || self.birth != ledger.first_birth && present.put_back() == 0;
        let lasted =
            self.difference.take_if(|first| first.since + PATIENCE <= now).map(|first| {
                match excess(present) {
                    0 => count(first.sum.min(sum), LARGEST_COUNT),
                    _ => count(sum, first.stored.put_back() - excess(first.stored)),
                }
            });
        self.difference.get_or_insert_with(|| Box::new(Difference { since: now, sum, stored: present }));
        (lasted.or(is_lost.then(|| count(sum, LARGEST_COUNT))), self.may_recheck())
    }

    pub fn may_recheck(&mut self) -> bool {
        self.rechecks = self.rechecks.saturating_sub(1);
        self.rechecks > 0
    }
}

/// The period that holds `time`, for `usage`. `None` if the ledger adds nothing to what the store has shown.
pub fn truest(shown: &Snapshot, ledger: &LedgerPeriod, now: i64) -> Option<StoredPeriod> {
    let (stored, mut count) =
        (shown.periods[PRESENT], Amount { units: ledger.used, reserved: ledger.reserved });
    // The store also has what other processes have yet to write.
    if ledger.ends > now {
        let is_whole = shown.birth == ledger.first_birth && stored.put_back() == 0;
        if is_whole && stored.settled() >= ledger.settled() {
            return None;
        }
        count.reserved = count.reserved.max(stored.reserved() as i64);
        count.units = ledger.settled().max(stored.settled() - stored.put_back()) + count.reserved;
    }
    let limit = ledger.quota.unwrap_or(-1);
    Some(StoredPeriod { count, limit, ..StoredPeriod::empty(ledger.starts, ledger.ends) })
}

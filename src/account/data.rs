//! What an account holds, what a reply shows of it, and what a request says to it.

use derive_more::{Add, AddAssign, Sub, SubAssign};
use smallvec::SmallVec;

/// The longest that a reservation stays open, and the shortest that a job is remembered.
pub const DAY: i64 = 86_400_000;
/// No count goes past this, so that a double holds it exactly.
pub const LARGEST_COUNT: i64 = 2_000_000_000_000_000;
/// With these, an account stays under 4 KB.
pub const MOST_WRITERS: usize = 47;
pub const MOST_MARKS: usize = 16;
/// In place of a fraction of `max`: the threshold that the period's first refusal reaches.
pub const REFUSED: u64 = 0;

/// A birth is made of a writer's number and the time, each as a remainder of this.
pub const BIRTH_PART: i64 = 1 << 26;

/// Places in an account's periods, and in a writer's totals.
pub const PRESENT: usize = 0;
pub const PREVIOUS: usize = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Add, AddAssign, Sub, SubAssign)]
pub struct Amount {
    pub units: i64,
    /// The part of `units` that is an estimate.
    pub reserved: i64,
}

impl Amount {
    pub fn new(units: u64, is_reserved: bool) -> Self {
        Self { units: units as i64, reserved: if is_reserved { units as i64 } else { 0 } }
    }

    pub fn settled(self) -> i64 {
        self.units - self.reserved
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StoredPeriod {
    pub starts: i64,
    pub ends: i64,
    /// The `max` of its last check, without overage, or -1 if it has had none.
    pub limit: i64,
    /// `floor`, `restored`, and all that writers and jobs have added. It may be below 0 until a repair has come.
    pub count: Amount,
    /// What format 3 has counted in a key of its own, as last read. It is no part of `count`.
    pub legacy: i64,
    pub reset_at: i64,
    /// Set once a process with a ledger has written to it: the settled units that other processes had counted or count later.
    pub outside: Option<i64>,
    /// What `restore` and a ledger have added or taken, and when. A repair takes its place, and so never adds to it.
    pub restored: i64,
    pub restored_at: i64,
    /// The count that was put back after a loss, with the birth and the version of the account that it was seen in, and when.
    pub floor: i64,
    pub floor_birth: u64,
    pub floor_version: u64,
    pub floor_seen_at: i64,
}

impl StoredPeriod {
    pub fn empty(starts: i64, ends: i64) -> Self {
        Self { starts, ends, limit: -1, ..Self::default() }
    }

    /// What counts against the limit.
    pub fn used(&self) -> u64 {
        (self.count.units + self.legacy).max(0) as u64
    }

    pub fn settled(&self) -> i64 {
        self.count.settled() + self.legacy
    }

    /// The part of the count that was not spent in this account. A ledger's figure may replace it.
    pub fn put_back(&self) -> i64 {
        self.floor + self.restored
    }

    /// What no ledger has been sent, apart from `legacy`.
    pub fn outside(&self) -> i64 {
        self.outside.unwrap_or(self.count.settled())
    }

    pub fn reserved(&self) -> u64 {
        (self.count.reserved.max(0) as u64).min(self.used())
    }
}

/// Which of the two periods holds a time. The previous one ends where the present one starts.
pub fn period_holding(periods: &[StoredPeriod; 2], time: i64) -> Option<usize> {
    periods.iter().position(|period| time >= period.starts)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WriterTotals {
    /// Below 0 for the open reservations of the jobs of one half of a day.
    pub writer: i64,
    /// The account's version when the writer got this place. It tells a writer that was dropped from one that has stayed.
    pub joined: u64,
    /// The highest [`Stamp::epoch`] that it has written with.
    pub epoch: u64,
    pub wrote_at: i64,
    pub totals: [Amount; 2],
    /// How many of its writes were about a job. Those are in no total, so only this shows that a failover has lost some.
    pub job_writes: u64,
}

/// A threshold of the present period that has been reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    /// In parts of `max`, or [`REFUSED`].
    pub threshold: u64,
    /// The `max` that it was reached for. It is not reached again for a lower one.
    pub max: u64,
    /// Who is to report it. 0 if that has been done.
    pub writer: i64,
}

impl Mark {
    pub fn is_same(&self, other: &Self) -> bool {
        (self.threshold, self.max) == (other.threshold, other.max)
    }

    pub fn covers(&self, threshold: u64, max: u64) -> bool {
        self.threshold == threshold && self.max >= max
    }
}

/// An account as a reply shows it to one writer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Snapshot {
    /// Differs for each time that the account was made. 0 if it is not stored.
    pub birth: u64,
    /// Rises with every write.
    pub version: u64,
    pub cleared_at: i64,
    /// When the latest writer that was dropped had last written.
    pub dropped_at: i64,
    pub periods: [StoredPeriod; 2],
    /// All 0 if the writer has no place.
    pub own: WriterTotals,
    pub marks: Vec<Mark>,
}

impl Snapshot {
    /// False if the account was certainly made before `time`.
    pub fn may_be_born_since(&self, time: i64, now: i64) -> bool {
        (now - (self.birth as i64 - 1)).rem_euclid(BIRTH_PART) <= now - time
    }
}

/// What every request says of the account that it is about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    /// 0 for a request that is in no writer's totals, as in the local counts of an outage.
    pub writer: i64,
    /// Rises whenever one of the writer's replies is lost. A request with an older one changes nothing, so one that was
    /// delayed on a dead connection cannot land after the writer has put its totals right.
    pub epoch: u64,
    /// A check runs only on the account with this birth, so that a lost count is put back first. 0 for any.
    pub birth: u64,
    /// Its process also writes what it charges to a ledger.
    pub has_ledger: bool,
}

/// A change to the writer's total in the period that holds `time`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Posting {
    pub time: i64,
    pub change: Amount,
    /// Set if it makes up for what was admitted from this time on, which a later `restore` may have counted already.
    pub late_since: Option<i64>,
}

/// What a writer last saw of one period, for an account that has been lost since.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    pub birth: u64,
    pub version: u64,
    pub seen_at: i64,
    pub starts: i64,
    pub ends: i64,
    pub limit: i64,
    /// Without open reservations, which their writers put back themselves.
    pub units: i64,
}

impl Offer {
    /// Of two sights of one account the later is the truer, since a refund or a failover may lie between them.
    pub fn is_later_than_floor(&self, period: &StoredPeriod) -> bool {
        self.birth == period.floor_birth
            && (self.seen_at, self.version) > (period.floor_seen_at, period.floor_version)
    }

    /// Which of an account's periods it is for. The account may have been made anew from another calendar.
    pub fn place_in(&self, periods: &[StoredPeriod; 2]) -> Option<usize> {
        let same = periods.iter().position(|period| period.starts == self.starts);
        same.or(period_holding(periods, self.seen_at.min(self.ends - 1)))
    }
}

/// What a job costs. Saying it twice changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JobChange {
    /// The serial of the check that it corrects, which counts only if that check took the job. `None` for the final `charge`.
    pub author: Option<u64>,
    /// `None` leaves the units as they are.
    pub units: Option<u64>,
    pub is_reserved: bool,
    /// Names the period, if the job has none yet.
    pub time: i64,
    /// It may have run before, and so may be in a count that was put back. It runs only on the account with this birth. 0 for any.
    pub birth: u64,
}

/// What a ledger has of the present period. Saying it twice changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LedgerCount {
    /// It is void unless the present period still has this start, and no later reset than `reset_at`.
    pub seen_starts: i64,
    pub starts: i64,
    pub ends: i64,
    pub reset_at: i64,
    /// The count is raised to this, or lowered towards it until only `most_put_back` of it was put back.
    pub settled: i64,
    pub most_put_back: i64,
}

/// What a settlement does to one account, in this order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AccountUpdate {
    /// Oldest period first.
    pub offers: Vec<Offer>,
    /// The thresholds that the writer knows to have been reported. They are put back with an offer for the present period.
    pub marks: Vec<Mark>,
    /// The writer has lost a reply. The account takes its epoch, and frees the writer's marks that are not among `marks`.
    pub ends_doubt: bool,
    pub postings: SmallVec<[Posting; 1]>,
    pub job: Option<JobChange>,
    /// A time, and the count that its period is raised to.
    pub restore: Option<(i64, u64)>,
    pub ledger_count: Option<LedgerCount>,
}

impl AccountUpdate {
    /// What it charges, as far as that is known without the store.
    pub fn units(&self) -> i64 {
        let of_job = self.job.and_then(|job| job.units).unwrap_or(0) as i64;
        of_job + self.postings.iter().map(|posting| posting.change.units).sum::<i64>()
    }

    pub fn may_lower_count(&self) -> bool {
        self.job.is_some()
            || self.ledger_count.is_some()
            || self.postings.iter().any(|posting| posting.change.units < 0)
    }
}

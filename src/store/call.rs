//! Admin calls: what can be asked of a store apart from checks, and what it replies.
//!
//! An error in reply to one is no outage, and `stats()` does not count it. A `Counter` call is the exception, since it runs
//! as any request does.

use super::rules::{EditOutcome, RulesOperation, StoredRules};
use crate::activity::bucket::{BucketId, Totals};
use crate::activity::{Addition, KnownLimiter};
use crate::clock::Millis;
use crate::command::{Reply, Request};
use crate::event::Fault;
use crate::rules::Version;
use derive_more::TryInto;
use serde::Serialize;
use std::sync::Arc;
use tokio::sync::oneshot;

#[derive(Debug)]
pub enum Operation {
    AddActivity(Box<Addition>, Hints),
    ReadActivityIndex,
    ReadActivity {
        limiter: String,
        ids: Vec<BucketId>,
    },
    /// A write that leaves nothing behind. It fails where Redis answers and cannot count, as when it is full.
    Probe,
    /// Reads or resets one client's counters.
    Counter(Box<Request>),
    /// The next page of the keys that have this client as their hash tag. A memory store has no keys, so it refuses this and
    /// the next two.
    ScanClient {
        client: String,
        cursor: u64,
    },
    /// Here and in a `KeyPage`, a key has no prefix.
    ReadLegacyCount {
        key: String,
    },
    DeleteLegacyCount {
        key: String,
    },
    Rules(RulesOperation),
}

/// What a process knows as it adds activity. Each saves Redis a command.
#[derive(Clone, Copy, Debug)]
pub struct Hints {
    /// On the store's clock.
    pub now: Millis,
    /// It has not yet written to this minute.
    pub may_be_first: bool,
}

/// Each variant holds a type of its own, so that a caller names the one it expects.
#[derive(Clone, Debug, TryInto)]
pub enum Output {
    ActivityAdded(ActivityAdded),
    ActivityIndex(StoredIndex),
    Activity(StoredBuckets),
    Probed(()),
    Counter(Reply),
    Keys(KeyPage),
    LegacyCount(LegacyCount),
    RulesVersion(Version),
    Rules(StoredRules),
    RuleEdited(EditOutcome),
    RulesRewritten(Option<Version>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ActivityAdded {
    Yes,
    TooManyLimiters,
}

#[derive(Clone, Debug)]
pub struct StoredIndex {
    pub now: Millis,
    pub known: Vec<KnownLimiter>,
}

/// One for each id that was asked for. A bucket that the store does not have is empty.
#[derive(Clone, Debug)]
pub struct StoredBuckets(pub Vec<Totals>);

#[derive(Clone, Debug)]
pub struct KeyPage {
    /// 0 after the last page.
    pub cursor: u64,
    pub keys: Vec<String>,
}

/// Format 3's count of a period.
#[derive(Clone, Debug)]
pub struct LegacyCount {
    pub count: Option<u64>,
    /// `None` too if the Redis user may not read TTLs.
    pub ttl: Option<Millis>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CallError {
    /// Set if the store answered with an error. Otherwise the call met an outage.
    pub fault: Option<Fault>,
    /// False if it certainly changed nothing.
    pub may_have_run: bool,
}

pub struct Call {
    pub operation: Arc<Operation>,
    pub reply: oneshot::Sender<Result<Output, CallError>>,
}

impl Call {
    pub fn finish(self, result: Result<Output, CallError>) {
        // The caller is gone only if its store has closed.
        _ = self.reply.send(result);
    }
}

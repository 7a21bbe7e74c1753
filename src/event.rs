//! What the core reports to JS, apart from answers: warnings, calls of hooks, and the results of admin actions.

use crate::activity::Heavy;
use crate::clock::Millis;
use crate::key::Name;
use crate::rules::{LostChanges, OverrideProblem};
use serde::Serialize;

#[derive(Debug, Serialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Event {
    Down(Fault),
    Up {
        server: String,
        down_ms: Millis,
    },
    /// One key holds something that cannot be counted in.
    Key(Fault),
    /// Checks have run out of time, though no server is down.
    Late {
        server: String,
        timeout_ms: Millis,
    },
    /// A memory store has begun to forget clients whose windows have not ended.
    Full {
        max_keys: usize,
    },
    /// A hold had lapsed while its work went on.
    Lapsed {
        limiter: Name,
    },
    /// The request with this ticket is the one to report a threshold. Tiers and thresholds are in the caller's order.
    Threshold {
        ticket: u32,
        tier: usize,
        threshold: usize,
        used: u64,
        limit: u64,
        ends: i64,
        /// If set, the hook waits for the `Claim` with this number.
        claim: Option<u64>,
    },
    /// Whether the ledger has granted this process a threshold, which nobody has reported before.
    Claim {
        claim: u64,
        is_granted: bool,
    },
    /// A batch is ready for the ledger. `Engine::ledger_answered` must follow.
    LedgerDue,
    /// So many entries wait for the ledger, and further ones are dropped.
    LedgerFull {
        entries: usize,
    },
    /// Charges and refunds of this many units will never reach the ledger, or may not have.
    LedgerDropped {
        charged: u64,
        refunded: u64,
    },
    /// The ledger lacks so many writes that it had confirmed.
    LedgerWentBack {
        writes: u64,
    },
    /// A process with no ledger has charged an account since Redis lost it. Those charges look like a count that was put back,
    /// so they are not billed.
    LedgerBypassed,
    /// Charges and refunds of this many units will never reach the store, or may not have.
    Lost {
        charged: u64,
        refunded: u64,
    },
    /// The store has lost what so many accounts had counted, and this process puts back so many units.
    CountsLost {
        accounts: u64,
        units: u64,
    },
    /// The admin action with this number has ended.
    Admin {
        number: u64,
        #[serde(flatten)]
        result: Result<serde_json::Value, serde_json::Value>,
    },
    /// Redis gave an error in place of the rules, or else their list takes longer than the timeout.
    RulesUnread {
        fault: Option<Fault>,
    },
    /// So many rules are of no kind that this release knows.
    RulesUnknown {
        count: usize,
    },
    /// Redis has lost rules, or gone back to older ones.
    DataLost {
        #[serde(flatten)]
        lost: LostChanges,
        repair: Repair,
    },
    /// An override does not apply to this limiter as it was written.
    OverrideUnusable {
        rule: String,
        limiter: Name,
        problem: OverrideProblem,
    },
    /// The client of the request with this ticket is to be named, by `Backend::name_client`.
    Heavy {
        ticket: u32,
        #[serde(flatten)]
        heavy: Heavy,
    },
    /// Some activity is not stored. Redis gave this error, or else there are too many limiters.
    NoActivity {
        fault: Option<Fault>,
    },
}

/// What a process did about a loss.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Repair {
    /// It wrote its copy back.
    Done,
    /// Redis did not take the copy. The copy stays in force here, and the process tries again.
    Pending,
    /// The copy was too old to be trusted.
    TooOld,
    /// The rules were gone, and the process had none to write back.
    NoCopy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FaultKind {
    Unreachable,
    Timeout,
    Dropped,
    Password,
    Acl,
    Certificate,
    /// The server answers, but will not count: it is read-only, full, loading or busy.
    Refused,
}

/// Why a server could not be used, in words that are safe to log.
#[derive(Clone, Debug, Serialize)]
pub struct Fault {
    pub cause: FaultKind,
    pub server: String,
    pub detail: String,
}

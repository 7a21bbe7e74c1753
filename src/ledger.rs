//! What a process writes to a ledger, and what the ledger answers. ts/postgres/ledger.sql has the ledger's side.
//!
//! A process sends its changes in numbered batches, one at a time, and repeats a batch until it is answered. The ledger keeps
//! each process's last number, so a batch counts once however often it comes. Times are epoch milliseconds on the store's clock.

use crate::account::Amount;
use crate::key::{ACCOUNT, Client, Scope, Subject, mark_side_key};
use percent_encoding::percent_decode;
use serde::{Deserialize, Serialize};

/// A longer key is known by its digest alone, so that what waits for the ledger stays small.
const LONGEST_KEY_TEXT: usize = 1024;
/// A ledger keeps the open reservations of each hour apart, so that they can lapse.
pub const HOUR: i64 = 3_600_000;
/// The largest whole number that JS holds exactly.
pub const LARGEST_TOTAL: i64 = (1 << 53) - 1;

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LedgerSettings {
    pub prefix: String,
    pub hash_keys: bool,
}

/// A client as a ledger knows it.
#[derive(Debug)]
pub struct LedgerClient {
    id: Client,
    text: Option<String>,
}

impl LedgerClient {
    pub fn new(subject: Subject, hash_keys: bool) -> Self {
        let id = subject.client(hash_keys);
        let text = match subject {
            Subject::Text(text) => Some(text).filter(|text| !hash_keys && text.len() <= LONGEST_KEY_TEXT),
            _ => Some(&id[..]),
        };
        Self { text: text.map(lossy), id }
    }

    /// For a part, which comes as it stands in the store's keys. A store in memory hashes none.
    fn of_part(part: &[u8], hash_keys: bool) -> Self {
        match part.strip_prefix(b"=") {
            Some(text) => Self::new(Subject::Text(&percent_decode(text).collect::<Vec<_>>()), hash_keys),
            None => Self { id: part.into(), text: None },
        }
    }
}

fn lossy(text: &[u8]) -> String {
    String::from_utf8_lossy(text).into_owned()
}

/// Whose quota an account is. Postgres's text cannot hold a NUL, so `key` and `part` have U+FFFD in its place.
#[derive(Clone, Debug, Serialize)]
pub struct AccountName {
    /// Its key in Redis.
    pub account: String,
    limiter: String,
    tier: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    unit: Option<String>,
    client: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    per: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    part: Option<String>,
    /// `[key, part]` as JSON, if either has a NUL.
    #[serde(skip_serializing_if = "Option::is_none")]
    exact: Option<String>,
}

impl AccountName {
    pub fn new(
        LedgerSettings { prefix, hash_keys }: &LedgerSettings,
        (scope, tier): (&Scope, usize),
        client: &LedgerClient,
        part: Option<&[u8]>,
    ) -> Self {
        let (mut account, part) = (Vec::new(), part.map(|part| LedgerClient::of_part(part, *hash_keys)));
        let part_id = part.as_ref().map_or(&[][..], |part| &part.id);
        scope.write_key(&mut account, prefix, &client.id, part_id, tier, Default::default());
        mark_side_key(&mut account, prefix, ACCOUNT);
        let texts = [client.text.clone(), part.map(|part| part.text.unwrap_or_else(|| lossy(&part.id)))];
        let has_nul = texts.iter().flatten().any(|text| text.contains('\0'));
        let exact = has_nul.then(|| serde_json::json!(texts).to_string());
        let [key, part] = texts.map(|text| text.map(|text| text.replace('\0', "\u{FFFD}")));
        Self {
            account: lossy(&account),
            limiter: scope.name.to_string(),
            tier: scope.tier_names[tier].clone(),
            unit: scope.policy.tiers[tier].unit.clone(),
            client: lossy(&client.id),
            per: scope.policy.tiers[tier].per.clone(),
            key,
            part,
            exact,
        }
    }
}

/// A period as this process knows it. The ledger may have older bounds, and those stand.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct KnownPeriod {
    pub starts: i64,
    pub ends: i64,
    /// They are a billing system's own bounds.
    pub is_given: bool,
    /// Of the account that has shown it, or 0 if the bounds come from a calendar.
    pub birth: u64,
    pub reset_at: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum JobStep {
    Admission,
    /// Of the admission with the same `author`.
    Settlement,
    Charge,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum LedgerChange {
    Units {
        units: i64,
        reserved: i64,
    },
    Job {
        #[serde(serialize_with = "const_hex::serde::no_prefix::serialize")]
        job: [u8; 16],
        step: JobStep,
        author: u64,
        /// `None` leaves the admission's.
        units: Option<u64>,
        is_reserved: bool,
    },
    /// What the store has counted for processes with no ledger, and in format 3's key. Each replaces the last such figure.
    TakeOver {
        units: i64,
        legacy: i64,
    },
    /// Raises the count to this.
    Restore {
        units: u64,
    },
    /// A threshold is reached. The first to claim it reports it.
    Threshold {
        threshold: u64,
        max: u64,
        claim: u64,
        /// The hook waits for the ledger's answer.
        #[serde(skip)]
        is_held: bool,
    },
    /// It changes nothing. A call of `usage` waits for it under this number, for this tier.
    Read {
        #[serde(skip)]
        reader: Option<(u64, usize)>,
    },
}

impl LedgerChange {
    pub const NOTHING: Self = Self::Units { units: 0, reserved: 0 };

    pub fn of(Amount { units, reserved }: Amount) -> Self {
        Self::Units { units, reserved }
    }

    /// What it charges, as far as that is known without the ledger.
    pub fn units(&self) -> i64 {
        match *self {
            Self::Units { units, .. } => units,
            Self::Job { units, .. } => units.unwrap_or(0) as i64,
            _ => 0,
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct LedgerEntry {
    #[serde(flatten)]
    pub period: KnownPeriod,
    /// The account's, when it showed that period.
    pub version: u64,
    /// It names the period if the ledger has other bounds. All the units of one writer's total have the same, so that a refund finds
    /// its charge. For any other change it is `time`.
    pub moment: i64,
    /// Of the admission. It says when a reservation lapses.
    pub time: i64,
    /// When its first change was made, which a later `restore` may include.
    pub since: i64,
    /// When its latest work was admitted, which a later reset wipes.
    pub until: i64,
    /// The tier's `max`. Unless it `is_check`, this is only for a period that has no limit yet.
    pub quota: Option<u64>,
    pub is_check: bool,
    /// The store has just shown its period, so `reset_at` is certainly the latest, and that period has the change.
    pub is_current: bool,
    #[serde(flatten)]
    pub change: LedgerChange,
}

impl LedgerEntry {
    /// Adds a later entry to this one, if the ledger would do the same with both.
    #[inline]
    pub fn absorb(&mut self, later: &Self) -> bool {
        if (self.period, self.is_current) != (later.period, later.is_current) {
            return false;
        }
        let add = |sum: &mut i64, more: i64| *sum = (*sum + more).clamp(-LARGEST_TOTAL, LARGEST_TOTAL);
        match (&mut self.change, later.change) {
            (
                LedgerChange::Units { units, reserved },
                LedgerChange::Units { units: more, reserved: open },
            ) => {
                if open != 0 && self.time / HOUR != later.time / HOUR {
                    if *reserved != 0 {
                        return false;
                    }
                    self.time = later.time;
                }
                add(units, more);
                add(reserved, open);
            }
            (own @ LedgerChange::TakeOver { .. }, LedgerChange::TakeOver { .. }) => *own = later.change,
            (LedgerChange::Read { reader: None }, LedgerChange::Read { reader: None }) => {}
            _ => return false,
        }
        (self.version, self.until) = (later.version, self.until.max(later.until));
        if later.is_check || self.quota.is_none() {
            (self.quota, self.is_check) = (later.quota, later.is_check);
        }
        true
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct AccountEntries {
    #[serde(flatten)]
    pub name: AccountName,
    /// In the order in which they apply.
    pub entries: Vec<LedgerEntry>,
}

#[derive(Clone, Debug, Serialize)]
pub struct LedgerBatch {
    pub writer: u64,
    /// One that only reads has the number of the last that was `confirmed`, and so costs the ledger no write.
    pub sequence: u64,
    pub confirmed: u64,
    /// When it was made.
    pub now: i64,
    pub prefix: String,
    /// Sorted by key, so that all processes lock them in one order.
    pub accounts: Vec<AccountEntries>,
}

/// A period as the ledger has it, just after one entry.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct LedgerPeriod {
    pub starts: i64,
    pub ends: i64,
    pub used: i64,
    pub reserved: i64,
    /// `None` if the ledger has nothing of it. The bounds are then those that it would get.
    pub reset_at: Option<i64>,
    pub quota: Option<i64>,
    /// Of the first account that it was counted in, or 0.
    pub first_birth: u64,
    /// Each threshold that has been claimed, with its `max` and the claim.
    pub marks: Vec<[u64; 3]>,
}

impl LedgerPeriod {
    pub fn settled(&self) -> i64 {
        self.used - self.reserved
    }
}

#[derive(Debug, Default, Deserialize)]
pub struct LedgerReply {
    /// When the ledger was made.
    pub since: i64,
    /// How many of this process's earlier batches it no longer has, as after a backup was restored.
    pub missing: u64,
    /// One for each entry.
    pub periods: Vec<LedgerPeriod>,
}

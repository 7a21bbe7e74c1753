//! A command with all that it is about: the limiter, the client, and the keys that those make.

use super::{Command, OnRefusal, Purpose};
use crate::account::{AccountUpdate, Stamp};
use crate::algorithm::lockout::Lockout;
use crate::algorithm::period::{Count, Quota};
use crate::algorithm::{Terms, Usage};
use crate::calendar::Span;
use crate::clock::Millis;
use crate::decision::Reading;
use crate::key::{ACCOUNT, Client, Id, JOB, REPORTED, SHARES, Scope, TURNS, mark_side_key};
use crate::ledger::LedgerClient;
use crate::policy::{PerTier, Policy};
use serde::{Deserialize, Serialize};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use strum::VariantArray;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnStoreError {
    Local,
    Allow,
    Deny,
}

/// What a limiter's options say of one tier, for `explain`. A number is `None` if a function gives it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TierLimit {
    pub max: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub burst: Option<u64>,
    pub overage: Option<u64>,
    /// Its periods have an anchor or a zone.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_anchored: bool,
}

/// All that is constant for one limiter.
#[derive(Debug)]
pub struct Limiter {
    pub scope: Scope,
    /// Where each of the scope's tiers stands in the caller's list.
    pub places: PerTier<usize>,
    pub ipv6_subnet: u8,
    pub on_store_error: OnStoreError,
    /// For the `RateLimit` header: its decisions also report when each tier next gains budget.
    pub reports_refills: bool,
    /// Its busy keys are decided from shares of their budgets.
    pub leases: bool,
    /// How many checks of a key it may admit that Redis has not confirmed.
    pub overshoot: u16,
    /// The handle that it was made on. Handles share an engine, and close one by one.
    pub handle: u32,
    /// Its refusals are not acted on.
    pub is_shadow: bool,
    /// In the order of the scope's tiers. They do not hold once a call `has_varied` its `max`.
    pub limits: Vec<TierLimit>,
    pub has_varied: AtomicBool,
    /// Where its activity was last counted.
    pub tally: AtomicUsize,
}

impl Limiter {
    /// With the default of every other option.
    pub fn new(scope: Scope, on_store_error: OnStoreError) -> Self {
        Self {
            places: (0..scope.policy.tiers.len()).collect(),
            scope,
            ipv6_subnet: 56,
            on_store_error,
            reports_refills: false,
            leases: false,
            overshoot: 0,
            handle: 0,
            is_shadow: false,
            limits: Vec::new(),
            has_varied: AtomicBool::new(false),
            tally: AtomicUsize::new(0),
        }
    }
}

/// Who gets the reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sender {
    Caller,
    /// It is one of a waiter's tries.
    Line,
    /// It charges the periods of an exempt check, which is admitted afterwards.
    Exemption,
    /// Nobody waits for it.
    Engine,
}

/// When a caller's check starts the lockout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantArray)]
pub enum Locking {
    Never,
    /// When a rate of the whole key refuses it.
    AtOnce,
    /// When it has spent the last of such a rate, and is confirmed as a failure. Until then its charge may be refunded, and no
    /// lock starts while the key has such charges.
    OnFailure,
    /// The same, and also when it is refused. That is for a budget that no failure may be seen to spend.
    Provisional,
}

impl Locking {
    #[inline]
    pub fn is_provisional(self) -> bool {
        matches!(self, Self::OnFailure | Self::Provisional)
    }

    #[inline]
    pub fn on_refusal(self) -> OnRefusal {
        if matches!(self, Self::AtOnce | Self::Provisional) { OnRefusal::Lock } else { OnRefusal::Nothing }
    }
}

/// A command about one client of one limiter.
#[derive(Clone, Debug)]
pub struct Request {
    /// Names the caller who waits for the answer.
    pub ticket: u64,
    pub sender: Sender,
    /// A random number that names this process to others. Serials count up from it, in the order of sending.
    pub process: u64,
    pub serial: u64,
    pub locking: Locking,
    pub limiter: Arc<Limiter>,
    pub id: Id,
    /// Empty unless the store keeps its counters under keys.
    pub client: Client,
    pub command: Command,
    /// Names the hold that it takes, renews or releases, in every process. It is the serial of the check that took it.
    pub hold: u64,
    /// One for each tier, if any part of the client is named.
    pub parts: Option<Box<[Option<Part>]>>,
    /// One for each tier, if any has a period.
    pub quotas: Option<Arc<Vec<Option<Quota>>>>,
    /// Its charges to periods are estimates, until they are settled.
    pub reserves: bool,
    /// Names the piece of work that it is about, which periods count only once.
    pub job: Option<JobDigest>,
    /// Set if it has periods, and its store has a ledger.
    pub ledger_client: Option<Arc<LedgerClient>>,
    /// One for each tier, once the engine has sent a request with periods.
    pub stamps: PerTier<Stamp>,
    /// The whole address that it came from, whatever its key is. Rules go by it.
    pub address: Option<IpAddr>,
    /// Set if it was judged by a stale copy of the rules, which has this version. The store runs it only if that is current.
    pub rules_version: Option<Arc<[u8]>>,
}

/// Stands for a `jobId` in keys.
pub type JobDigest = crate::key::Digest;

/// The keys that a period has besides its account.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PeriodKey {
    /// Format 3's count.
    Legacy,
    /// Format 3's marks of the thresholds that were reported.
    LegacyMarks,
    Job,
}

/// One part of a client, for a tier with `per`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    pub id: Id,
    /// As it stands in a key.
    pub text: Client,
}

impl Request {
    pub fn new(ticket: u64, limiter: Arc<Limiter>, id: Id, command: Command) -> Self {
        let (sender, locking, client) = (Sender::Caller, Locking::AtOnce, Client::new());
        Self {
            ticket,
            sender,
            process: 0,
            serial: 0,
            locking,
            limiter,
            id,
            client,
            command,
            hold: 0,
            parts: None,
            quotas: None,
            reserves: false,
            job: None,
            ledger_client: None,
            stamps: PerTier::new(),
            address: None,
            rules_version: None,
        }
    }

    /// A request of the engine's own, about the same client, parts and hold.
    pub fn follow_up(&self, command: Command) -> Self {
        Self {
            command,
            sender: Sender::Engine,
            locking: Locking::Never,
            reserves: false,
            stamps: PerTier::new(),
            rules_version: None,
            ..self.clone()
        }
    }

    /// As `clone_from`, which a small vector does one item at a time.
    #[inline]
    pub fn copy_from(&mut self, other: &Self) {
        (self.ticket, self.id, self.hold) = (other.ticket, other.id, other.hold);
        (self.sender, self.locking) = (other.sender, other.locking);
        (self.process, self.serial) = (other.process, other.serial);
        if !Arc::ptr_eq(&self.limiter, &other.limiter) {
            self.limiter = other.limiter.clone();
        }
        if !self.command.equals(&other.command) {
            self.command = other.command.clone();
        }
        self.client = Client::from_slice(&other.client);
        if self.parts.is_some() || other.parts.is_some() {
            self.parts.clone_from(&other.parts);
        }
        self.rules_version.clone_from(&other.rules_version);
        self.address = other.address;
        if self.quotas.is_some() || other.quotas.is_some() {
            self.quotas.clone_from(&other.quotas);
            self.ledger_client.clone_from(&other.ledger_client);
            (self.reserves, self.job, self.stamps) =
                (other.reserves, other.job, PerTier::from_slice(&other.stamps));
        }
    }

    /// Whether one description serves both in a call to Redis.
    #[inline]
    pub fn is_like(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.limiter, &other.limiter)
            && self.command.equals(&other.command)
            && (self.quotas.is_none()
                || self.quotas == other.quotas
                    && (self.sender, self.reserves, self.job) == (other.sender, other.reserves, other.job))
    }

    /// Stands for the client in every limiter of this name. Those may share counters.
    #[inline]
    pub fn client_id(&self) -> Id {
        self.id ^ self.limiter.scope.id
    }

    pub fn part(&self, place: usize) -> Option<&Part> {
        self.parts.as_ref()?.get(place)?.as_ref()
    }

    pub fn part_ids(&self) -> impl Iterator<Item = Id> {
        self.parts.iter().flatten().flatten().map(|part| part.id)
    }

    /// Whether it reads or writes the marker that tells of shares.
    #[inline]
    pub fn has_marker(&self) -> bool {
        self.limiter.leases && (self.command.is_check() || matches!(self.command, Command::Share { .. }))
    }

    /// Its keys are the policy's, then the marker if it has one, each tier's line if it takes turns, and last its `period_keys`.
    #[inline]
    pub fn key_count(&self) -> usize {
        self.first_period_key() + if self.quotas.is_some() { self.period_keys().count() } else { 0 }
    }

    #[inline]
    pub fn first_period_key(&self) -> usize {
        let lines = self.command.turn().map_or(0, |turn| turn.behind.len());
        self.policy().key_count() + usize::from(self.has_marker()) + lines
    }

    #[inline]
    pub fn write_key(&self, key: &mut Vec<u8>, prefix: &str, place: usize, mut time: Millis) {
        let scope = &self.limiter.scope;
        if matches!(&self.command, Command::Place(placing) if placing.in_next_window) {
            time += scope.policy.tiers[0].window;
        }
        let Some(extra) = place.checked_sub(scope.policy.key_count()) else {
            scope.write_key(key, prefix, &self.client, self.part_text(place), place, time);
            if self.quota(place).is_some() {
                mark_side_key(key, prefix, ACCOUNT);
            }
            return;
        };
        if let Some((tier, kind)) =
            place.checked_sub(self.first_period_key()).and_then(|nth| self.period_keys().nth(nth))
        {
            return self.write_period_key(key, prefix, tier, kind, time);
        }
        let (kind, tier) =
            extra.checked_sub(self.has_marker().into()).map_or((SHARES, 0), |tier| (TURNS, tier));
        scope.write_side_key(key, (prefix, kind), &self.client, self.part_text(tier), tier, time);
    }

    #[inline]
    fn write_period_key(&self, key: &mut Vec<u8>, prefix: &str, tier: usize, kind: PeriodKey, time: Millis) {
        self.limiter.scope.write_key(key, prefix, &self.client, self.part_text(tier), tier, time);
        key.push(b':');
        match (kind, self.job, self.quota(tier)) {
            (PeriodKey::Job, Some(job), _) => key.extend_from_slice(const_hex::encode(job).as_bytes()),
            (.., Some(quota)) => quota
                .calendar
                .at(self.time_in(tier, time.0 as i64), |span| key.extend_from_slice(span.label.as_bytes())),
            _ => {}
        }
        match kind {
            PeriodKey::Legacy => {}
            PeriodKey::LegacyMarks => mark_side_key(key, prefix, REPORTED),
            PeriodKey::Job => mark_side_key(key, prefix, JOB),
        }
    }

    #[inline]
    fn part_text(&self, place: usize) -> &[u8] {
        self.part(place).map_or(&[], |part| &part.text)
    }

    /// Whether a reset clears this tier. It clears the tier or the parts that it names, or else the whole key. It leaves
    /// a period unless it names that, and it ends no hold, since that work is still going on.
    pub fn resets(&self, place: usize) -> bool {
        let tier = &self.policy().tiers[place];
        let is_cleared = match self.command {
            Command::Reset(Some(named)) => place == named && tier.per.is_some() == self.part(place).is_some(),
            _ => {
                tier.period.is_none()
                    && if self.parts.is_some() { self.part(place).is_some() } else { tier.per.is_none() }
            }
        };
        is_cleared && !tier.is_concurrent()
    }

    /// Only a reset of the whole key does.
    pub fn lifts_lock(&self) -> bool {
        self.command == Command::Reset(None) && self.parts.is_none()
    }

    /// The lockout that the store starts if it refuses this.
    pub fn lockout(&self) -> Option<&Lockout> {
        let may_lock = matches!(self.command, Command::Acquire(_, OnRefusal::Lock) | Command::Lock(_));
        self.policy().automatic_lockout().filter(|_| may_lock)
    }

    /// Whether it starts the lock for a failure.
    pub fn is_failure(&self) -> bool {
        matches!(self.command, Command::Lock(_)) && self.locking == Locking::OnFailure
    }

    pub fn terms(&self, tier: usize) -> Terms {
        self.policy().tiers[tier].terms(self.command.claims()[tier])
    }

    #[inline]
    pub fn policy(&self) -> &Policy {
        &self.limiter.scope.policy
    }
}

/// Periods.
impl Request {
    #[inline]
    pub fn quota(&self, tier: usize) -> Option<&Quota> {
        self.quotas.as_ref()?.get(tier)?.as_ref()
    }

    #[inline]
    pub fn periods(&self) -> impl Iterator<Item = usize> {
        (0..self.quotas.as_ref().map_or(0, |quotas| quotas.len())).filter(|&tier| self.quota(tier).is_some())
    }

    /// Whether it reads or writes the account of this tier.
    #[inline]
    pub fn reaches_account(&self, tier: usize) -> bool {
        self.quota(tier).is_some()
            && match self.command {
                Command::Settle(_) => self.update(tier).is_some(),
                Command::Reset(_) => self.resets(tier),
                Command::Share { .. } | Command::Place(_) | Command::Renew | Command::Release => false,
                _ => true,
            }
    }

    /// Each with its tier.
    #[inline]
    pub fn period_keys(&self) -> impl Iterator<Item = (usize, PeriodKey)> {
        self.periods().filter(|&tier| self.reaches_account(tier)).flat_map(|tier| {
            let has_job =
                self.job.is_some() && matches!(self.command, Command::Acquire(..) | Command::Settle(_));
            let kinds = [
                (PeriodKey::Legacy, true),
                (PeriodKey::LegacyMarks, !self.thresholds(tier).is_empty()),
                (PeriodKey::Job, has_job),
            ];
            kinds.into_iter().filter(|(_, is_needed)| *is_needed).map(move |(kind, _)| (tier, kind))
        })
    }

    #[inline]
    pub fn stamp(&self, tier: usize) -> Stamp {
        self.stamps.get(tier).copied().unwrap_or_default()
    }

    #[inline]
    pub fn update(&self, tier: usize) -> Option<&AccountUpdate> {
        let Command::Settle(settlement) = &self.command else { return None };
        settlement.updates.iter().find(|(place, _)| *place == tier).map(|(_, update)| update)
    }

    #[inline]
    pub fn is_repair(&self) -> bool {
        matches!(&self.command, Command::Settle(settlement) if settlement.purpose == Purpose::Repair)
    }

    /// The period of a tier's calendar that holds `time`.
    pub fn span(&self, tier: usize, time: i64) -> Span {
        self.quota(tier).map(|quota| quota.calendar.at(time, Span::clone)).unwrap_or_default()
    }

    /// A time in the period that it reads or restores, which is otherwise the present one.
    #[inline]
    pub fn time_in(&self, tier: usize, now: i64) -> i64 {
        match &self.command {
            Command::Usage { at: Some(at), .. } => at.0 as i64,
            _ => self.update(tier).and_then(|update| update.restore).map_or(now, |(time, _)| time),
        }
    }

    /// Stands for the client, or its part, in one tier.
    #[inline]
    pub fn id_in_tier(&self, tier: usize) -> Id {
        self.part(tier).map_or_else(|| self.limiter.scope.identify_in_tier(self.id, tier), |part| part.id)
    }

    /// For a reading that is not the store's latest word. A period that has ended, or that given bounds cut short, counts as unused.
    #[inline]
    pub fn align(&self, reading: &mut Reading) {
        for tier in self.periods() {
            if let (Usage::Period(known), Some(quota)) = (&mut reading.usage[tier], self.quota(tier)) {
                quota.calendar.at(reading.at.0 as i64, |span| {
                    if known.ends <= reading.at || span.begins_after(known.starts) {
                        *known =
                            Count { starts: span.starts, ends: Millis(span.ends as u64), ..Count::default() };
                    }
                });
            }
        }
    }

    /// A tier's `max` without its overage.
    #[inline]
    pub fn shown_max(&self, tier: usize) -> u64 {
        let claims = if let Command::Settle(settlement) = &self.command {
            &settlement.claims
        } else {
            self.command.claims()
        };
        let overage = self.quota(tier).map_or(0, |quota| quota.overage);
        claims.get(tier).map_or(0, |claim| claim.max.saturating_sub(overage))
    }

    /// Those that it reports if it finds them reached. Nobody would hear a request of the engine's own.
    #[inline]
    pub fn thresholds(&self, tier: usize) -> &[u64] {
        let reports = match &self.command {
            Command::Settle(settlement) => {
                matches!(settlement.purpose, Purpose::Correction | Purpose::Charge)
            }
            command => matches!(command, Command::Acquire(..)),
        };
        if reports && self.sender != Sender::Engine { &self.policy().tiers[tier].thresholds } else { &[] }
    }

    /// The tiers that have such thresholds.
    #[inline]
    pub fn reporting(&self) -> impl Iterator<Item = usize> {
        self.periods().filter(|&tier| !self.thresholds(tier).is_empty())
    }
}

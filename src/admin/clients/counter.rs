//! Reads and resets one counter as an app does, given only what its key says.

use super::period::{self, PresentPeriod, StoredIn};
use crate::address::Address;
use crate::admin::tasks::{Link, Message};
use crate::algorithm::{Algorithm, Meter};
use crate::calendar::{Period, Span};
use crate::clock::Millis;
use crate::command::{Command, Limiter, OnStoreError, Part, Reply, Request};
use crate::decision::Reading;
use crate::key::{Client, Owner, Scope, Subject};
use crate::policy::Tier;
use crate::selector::Selector;
use crate::store::call::{CallError, LegacyCount, Operation};
use serde::Serialize;
use std::collections::BTreeSet;
use std::sync::Arc;

/// One client of one limiter, or one of its parts, named tiers or quotas.
pub struct ClientCounter {
    pub owner: Owner,
    /// The text behind the owner's digest, where that is known.
    text: Option<Vec<u8>>,
    /// For a quota: the labels of the counts of format 3 that were found.
    pub legacy_labels: BTreeSet<String>,
}

/// A counter as `top --json` prints it, and what the tables need besides.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CounterReport {
    limiter: String,
    policy: String,
    client: String,
    locked_ms: Millis,
    tiers: Vec<TierCount>,
    /// For each tier its name, or nothing if it has an entry of its own.
    headings: Vec<Option<String>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct TierCount {
    window_ms: Millis,
    algorithm: Algorithm,
    used: u64,
    reset_ms: Millis,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    period: Option<Period>,
}

/// A tier whose counters could not be looked for. That needs `+scan`, and a store in Redis.
#[derive(Serialize)]
pub struct Unread {
    pub limiter: String,
    pub tier: String,
    #[serde(skip)]
    pub is_period: bool,
}

impl ClientCounter {
    pub fn new(mut owner: Owner, text: Option<Vec<u8>>) -> Self {
        Self { legacy_labels: owner.legacy_label.take().into_iter().collect(), owner, text }
    }

    /// The key has no prefix, and starts with its colon.
    pub fn of_key(key: &str) -> Option<Self> {
        Some(Self::new(Owner::of_key(key.as_bytes(), "")?, None))
    }

    /// `None` for a quota whose present period has no count.
    pub async fn read(&self, link: &Link) -> Result<Option<CounterReport>, CallError> {
        if self.owner.period().is_some() {
            let present = self.present_period(link).await?;
            return Ok(present.map(|present| self.entry(Millis::ZERO, |_| (present.used, present.left))));
        }
        Ok(self.reading(link).await?.map(|reading| {
            self.entry(reading.lock(), |place| {
                let (usage, window) = (&reading.usage[place], self.owner.policy.tiers[place].window);
                (usage.used(window, reading.at), usage.reset(window, reading.at))
            })
        }))
    }

    pub async fn reset(&self, link: &Link) -> Result<(), CallError> {
        let request = match self.owner.period() {
            None => self.request(Command::Reset(None), None),
            Some(_) => match self.present_period(link).await?.map(|present| present.stored_in) {
                None => return Ok(()),
                Some(StoredIn::Account(span)) => self.request(Command::Reset(Some(0)), Some(&span)),
                Some(StoredIn::LegacyKeys(keys)) => return self.delete_legacy_counts(link, keys).await,
            },
        };
        link.call::<Reply>(Operation::Counter(request.clone())).await?;
        link.send(Message::Reset(request));
        Ok(())
    }

    /// For a quota with no account in use. A reset command would make one, and its bounds would be a guess.
    async fn delete_legacy_counts(&self, link: &Link, keys: Vec<String>) -> Result<(), CallError> {
        for key in keys {
            link.call::<LegacyCount>(Operation::DeleteLegacyCount { key }).await?;
        }
        link.send(Message::Reset(self.request(Command::Reset(Some(0)), None)));
        Ok(())
    }

    async fn reading(&self, link: &Link) -> Result<Option<Reading>, CallError> {
        let usage = Command::Usage {
            claims: self.owner.policy.tiers.iter().map(Tier::widest_claim).collect(),
            at: None,
        };
        let mut reply: Reply = link.call(Operation::Counter(self.request(usage, None))).await?;
        Ok(reply.reading_mut().cloned())
    }

    async fn present_period(&self, link: &Link) -> Result<Option<PresentPeriod>, CallError> {
        let Some(reading) = self.reading(link).await? else { return Ok(None) };
        PresentPeriod::read(link, &self.owner, &reading, &self.legacy_labels).await
    }

    /// `count` gives what a tier has used, and how long it takes to be whole again.
    fn entry(&self, lock: Millis, count: impl Fn(usize) -> (u64, Millis)) -> CounterReport {
        let Self { owner, .. } = self;
        let is_own = |place: usize, tier: &Tier| match owner.part {
            Some((part_place, _)) => place == part_place,
            None => tier.per.is_none() && (tier.name.is_none() || owner.tier_name().is_some()),
        };
        let rows = owner.policy.tiers.iter().enumerate().map(|(place, tier)| {
            let heading = is_own(place, tier).then(|| tier.shown_name());
            let (used, reset_ms) = if heading.is_some() { count(place) } else { Default::default() };
            let Tier { window: window_ms, algorithm, name, period, .. } = tier.clone();
            (TierCount { window_ms, algorithm, used, reset_ms, name, period }, heading)
        });
        let (tiers, headings) = rows.unzip();
        CounterReport {
            limiter: owner.name.to_string(),
            policy: owner.policy.label(),
            client: owner.shown_client(),
            locked_ms: if owner.part.is_some() { Millis::ZERO } else { lock },
            tiers,
            headings,
        }
    }

    /// It has the id that the app's own requests have, unless only a digest of the key is known.
    fn request(&self, command: Command, span: Option<&Span>) -> Box<Request> {
        let Owner { client, name, policy, part, .. } = &self.owner;
        let scope = Scope::new(name, policy.clone());
        let id = match (&self.text, Selector::from_id(client)) {
            (Some(text), _) => scope.identify(Subject::Text(text)),
            (_, Ok(Selector::Key(text))) => scope.identify(Subject::Text(&text)),
            (_, Ok(Selector::Digest(_))) => scope.identify(Subject::Stored(client.as_bytes())),
            _ => scope.identify(Subject::Address(Address::from_stored(client))),
        };
        let parts = part.as_ref().map(|(place, text)| {
            let mut parts = vec![None; policy.tiers.len()];
            let id = scope.identify_part(id, *place, text.as_bytes());
            parts[*place] = Some(Part { id, text: Client::from_slice(text.as_bytes()) });
            parts.into()
        });
        let limiter = Arc::new(Limiter::new(scope, OnStoreError::Deny));
        Box::new(Request {
            client: Client::from_slice(client.as_bytes()),
            parts,
            quotas: period::quotas(policy, span),
            ..Request::new(0, limiter, id, command)
        })
    }
}

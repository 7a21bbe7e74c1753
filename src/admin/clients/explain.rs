//! Why a check of cost 1 would or would not be refused now, under each limiter that activity knows. It changes no count.

use super::{AT_ONCE, Clients, period};
use crate::account::{PRESENT, StoredPeriod};
use crate::activity::KnownLimiter;
use crate::address::Address;
use crate::admin::rules::{ClientLines, ListedRule};
use crate::algorithm::{Meter, Usage};
use crate::clock::Millis;
use crate::command::{Command, Limiter, OnStoreError, Part, Reply, Request, TierLimit};
use crate::decision::{Cause, Reading, RefusedBy};
use crate::key::{Client, Scope, Subject};
use crate::policy::{Claim, Policy, Tier};
use crate::rules::{Book, RuleLine, Ruling};
use crate::selector::Selector;
use crate::store::call::{CallError, Operation};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

#[derive(Debug, Deserialize)]
pub struct Question {
    pub client: Selector,
    limiter: Option<String>,
    /// The address that the check would come from, if its client is a key.
    pub ip: Option<Selector>,
    /// Each part's key, by its name in `per`.
    #[serde(default)]
    by: BTreeMap<String, Selector>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    limiter: String,
    /// The client as this limiter counts it, so an IPv6 address is its network.
    client: String,
    /// These two are `None` where they depend on a limit that cannot be known.
    allowed: Option<bool>,
    refused_by: Option<RefusedBy>,
    locked_until: Option<Millis>,
    /// It outlasts the lock, until the list starts again.
    lock_step: Option<u8>,
    rules: Vec<ListedRule>,
    tiers: Vec<ExplainedTier>,
    /// The parts that the question does not name. Their tiers are left out.
    missing_parts: BTreeSet<String>,
    shadow: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ExplainedTier {
    name: String,
    used: u64,
    limit: Option<u64>,
    /// `None` for a period that has not been used, if its bounds depend on the client's anchor.
    resets_at: Option<i64>,
    starts_at: Option<i64>,
    /// Only a period has it.
    reserved: Option<u64>,
    /// Whether it has room for one more.
    fits: Option<bool>,
}

/// The check that is asked about, under one limiter.
struct Case<'a> {
    known: KnownLimiter,
    request: Request,
    ruling: Ruling,
    lines: &'a ClientLines,
}

impl Clients<'_> {
    pub async fn explain(
        &self,
        question: &Question,
        lines: &ClientLines,
    ) -> Result<Vec<Explanation>, CallError> {
        let text = self.text_of(&question.client).await?;
        if text.is_none() && self.needs_text(&question.client) {
            return Ok(Vec::new());
        }
        let mut book = Book::default();
        lines.in_force.iter().for_each(|line| _ = book.add(line));
        let in_use = self.activity.in_use(question.limiter.as_deref()).await?;
        let cases = in_use.into_iter().filter_map(|known| {
            let request = usage_of(question, &known, text.as_deref(), self.link.is_remote)?;
            Some(Case { ruling: book.rule_on(&request, self.link.store_time()), known, request, lines })
        });
        let explain = async |case: Case| {
            let reply: Reply = self.link.call(Operation::Counter(Box::new(case.request.clone()))).await?;
            Ok::<_, CallError>(reply.map(|reading| reading).reading().map(|reading| case.explain(reading)))
        };
        let explained: Vec<_> = stream::iter(cases).map(explain).buffered(AT_ONCE).try_collect().await?;
        Ok(explained.into_iter().flatten().collect())
    }
}

/// A read of the counters that the check would meet. `None` if the client is a range, and so no one client of this limiter.
fn usage_of(
    question: &Question,
    known: &KnownLimiter,
    text: Option<&[u8]>,
    is_remote: bool,
) -> Option<Request> {
    let client = question.client.stored(known.ipv6_subnet, known.hash_keys)?;
    let mut policy = Policy::from_label(&known.policy)?;
    policy.tiers.iter_mut().zip(&known.limits).for_each(|(tier, limit)| tier.burst = limit.burst);
    let scope = Scope::new(&known.name, policy);
    let id = scope.identify(match (text, &question.client) {
        (Some(text), _) => Subject::Text(text),
        (_, Selector::Digest(_)) => Subject::Stored(client.as_bytes()),
        _ => Subject::Address(Address::from_stored(&client)),
    });
    let part = |(place, tier): (usize, &Tier)| {
        let text =
            question.by.get(tier.per.as_ref()?)?.stored(known.ipv6_subnet, known.hash_keys && is_remote)?;
        Some(Part {
            id: scope.identify_part(id, place, text.as_bytes()),
            text: Client::from_slice(text.as_bytes()),
        })
    };
    let parts: Box<[_]> = scope.policy.tiers.iter().enumerate().map(part).collect();
    let command =
        Command::Usage { claims: scope.policy.tiers.iter().map(Tier::widest_claim).collect(), at: None };
    let address = [&question.client].into_iter().chain(&question.ip).find_map(|each| match each {
        Selector::Range(range) => Some(range.addr()),
        _ => None,
    });
    let quotas = period::quotas(&scope.policy, None);
    let limiter = Limiter { leases: known.leases, ..Limiter::new(scope, OnStoreError::Deny) };
    Some(Request {
        client: Client::from_slice(client.as_bytes()),
        parts: parts.iter().any(Option::is_some).then_some(parts),
        quotas,
        address,
        ..Request::new(0, Arc::new(limiter), id, command)
    })
}

impl Case<'_> {
    fn is_its_own(&self, line: &RuleLine) -> bool {
        line.terms().and_then(|terms| terms.limiter).is_none_or(|name| name == self.known.name.to_string())
    }

    /// An override's, or the limiter's constant, or else the one that the last check has left in the counter.
    fn max(&self, place: usize, reading: &Reading) -> Option<u64> {
        let stored = match (reading.account(place), &reading.usage[place]) {
            (Some(account), _) => u64::try_from(account.periods[PRESENT].limit).ok(),
            (_, Usage::Bucket(bucket)) => Some(bucket.rate).filter(|_| bucket.spent > 0),
            _ => None,
        };
        let is_of_past_override = |max: u64| {
            let mut past = self.lines.past.iter().filter(|line| self.is_its_own(line));
            past.any(|line| line.terms().is_some_and(|terms| terms.max == Some(max)))
        };
        let constant = self.known.limits.get(place).and_then(|limit| limit.max);
        let of_rule = self.ruling.max.get(place).copied().flatten();
        of_rule.or(constant).or(stored.filter(|max| !is_of_past_override(*max)))
    }

    fn tier(&self, place: usize, reading: &Reading) -> ExplainedTier {
        let (tier, usage) = (&self.request.policy().tiers[place], &reading.usage[place]);
        let TierLimit { overage, is_anchored, .. } =
            self.known.limits.get(place).cloned().unwrap_or(TierLimit {
                overage: tier.period.map_or(Some(0), |_| None),
                is_anchored: true,
                ..TierLimit::default()
            });
        let max = self.max(place, reading);
        let fits_with =
            |extra: u64| Some(usage.fits(tier.terms(Claim { cost: 1, max: max? + extra }), reading.at));
        let period = reading.account(place).map(|account| account.periods[PRESENT]);
        let is_stored = |it: &StoredPeriod| !is_anchored || period::is_stored(it);
        let window_ends = (reading.at + usage.reset(tier.window, reading.at)).0 as i64;
        ExplainedTier {
            name: tier.shown_name(),
            used: usage.used(tier.window, reading.at),
            limit: max.map(|max| tier.terms(Claim { cost: 1, max }).capacity),
            resets_at: period
                .map_or(Some(window_ends), |period| Some(period.ends).filter(|_| is_stored(&period))),
            starts_at: period.filter(is_stored).map(|period| period.starts),
            reserved: period.map(|period| period.reserved()),
            fits: overage.map_or_else(|| fits_with(0).filter(|fits| *fits), fits_with),
        }
    }

    /// It follows `Reading::cause`. `tiers` has `None` for one that is left out.
    fn verdict(&self, tiers: &[Option<ExplainedTier>], reading: &Reading) -> (Option<bool>, Option<Cause>) {
        let policy = self.request.policy();
        if let Some((_, rule)) = self.ruling.ban {
            return (Some(false), Some(Cause::Ban(rule)));
        } else if self.ruling.is_exempt {
            return (Some(true), None);
        } else if reading.is_locked() {
            return (Some(false), Some(Cause::Lock));
        }
        let fits = |place: usize| tiers[place].as_ref().map_or(Some(true), |tier| tier.fits);
        let mut doubtful: Vec<_> = (0..tiers.len()).filter(|&place| fits(place) != Some(true)).collect();
        doubtful.sort_by_key(|&place| policy.tiers[place].per.is_none());
        let is_full = |place: &usize| fits(*place) == Some(false);
        let Some(&first) = doubtful.first() else { return (Some(true), None) };
        // A process may still admit from its share, which Redis counts as used.
        if reading.has_shares || !doubtful.iter().any(is_full) {
            return (None, None);
        }
        // The refusal by a rate starts the lockout, and so already has that for its cause.
        let starts_lock =
            |place: &&usize| policy.automatic_lockout().is_some() && policy.tiers[**place].is_whole_rate();
        let cause = match doubtful.iter().filter(starts_lock).map(is_full).max() {
            Some(is_sure) => is_sure.then_some(Cause::Lock),
            None => is_full(&first).then_some(Cause::Rate(first)),
        };
        (Some(false), cause)
    }

    fn explain(&self, reading: &Reading) -> Explanation {
        let Request { limiter, client, .. } = &self.request;
        let (policy, names) = (self.request.policy(), &limiter.scope.tier_names);
        let missing_part =
            |place: usize| policy.tiers[place].per.clone().filter(|_| self.request.part(place).is_none());
        let tier = |place| missing_part(place).is_none().then(|| self.tier(place, reading));
        let tiers: Vec<_> = (0..names.len()).map(tier).collect();
        let (allowed, cause) = self.verdict(&tiers, reading);
        let mut tiers: Vec<_> = tiers.into_iter().flatten().collect();
        tiers.sort_by_key(|tier| self.known.tiers.iter().position(|name| *name == tier.name));
        Explanation {
            limiter: self.known.name.to_string(),
            client: String::from_utf8_lossy(client).into_owned(),
            allowed,
            refused_by: cause.map(|cause| RefusedBy::new(cause.code(), names)),
            locked_until: reading.is_locked().then_some(reading.locked_until),
            lock_step: Some(reading.lock_step).filter(|step| *step > 0),
            rules: self.lines.in_force.iter().filter(|line| self.is_its_own(line)).map(Into::into).collect(),
            tiers,
            missing_parts: (0..names.len()).filter_map(missing_part).collect(),
            shadow: self.known.is_shadow,
        }
    }
}

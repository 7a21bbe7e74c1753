//! What an operator is shown beside the rules: which of them are about a client, and why a new one may meet nobody.

use super::new_rule::NewRule;
use crate::activity::KnownLimiter;
use crate::address::unwrap_ipv4;
use crate::rules::RuleLine;
use crate::selector::Selector;
use serde::Serialize;
use std::collections::BTreeSet;

/// `None` for a rule that is for everyone.
fn client_of(line: &RuleLine) -> Option<Selector> {
    Selector::from_id(&line.client_id()?).ok()
}

/// Whether the rule is for everyone, or names the client, a range that holds it, or a part of its range.
pub fn is_about(line: &RuleLine, client: &Selector) -> bool {
    client_of(line).map_or_else(|| line.client_id().is_none(), |named| named.overlaps(client))
}

/// Whether the rule applies to every check of the client. A part of its network is not enough.
pub fn meets(line: &RuleLine, client: &Selector) -> bool {
    match (client_of(line), client) {
        (Some(Selector::Range(named)), Selector::Range(own)) => {
            named.contains(own) || named.contains(&unwrap_ipv4(own.addr()))
        }
        _ => is_about(line, client),
    }
}

/// Why a rule may not do what was meant. Each has the names that activity knows instead.
#[derive(Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", content = "known", rename_all = "camelCase")]
pub enum Doubt {
    UnknownLimiter(BTreeSet<String>),
    UnknownTier(BTreeSet<String>),
    /// The override names no tier, and the limiter has several.
    SeveralTiers(BTreeSet<String>),
}

/// A list may have thousands of rules with a doubt, and each doubt names every known limiter.
const MOST_DOUBTS: usize = 30;

/// The first doubts, each with the place of its rule.
pub fn doubts_about(rules: &[NewRule], known: &[KnownLimiter]) -> Vec<(usize, Doubt)> {
    let doubts =
        rules.iter().enumerate().filter_map(|(place, rule)| Some((place, doubt_about(rule, known)?)));
    doubts.take(MOST_DOUBTS).collect()
}

fn doubt_about(rule: &NewRule, known: &[KnownLimiter]) -> Option<Doubt> {
    let limiter = rule.limiter.as_ref()?;
    let policies: Vec<_> = known.iter().filter(|each| each.name.to_string() == *limiter).collect();
    let tiers: BTreeSet<_> = policies.iter().flat_map(|policy| policy.tiers.clone()).collect();
    match &rule.tier {
        _ if policies.is_empty() => {
            Some(Doubt::UnknownLimiter(known.iter().map(|each| each.name.to_string()).collect()))
        }
        _ if rule.kind != "override" => None,
        Some(tier) => (!tiers.contains(tier)).then_some(Doubt::UnknownTier(tiers)),
        None => policies.iter().any(|policy| policy.tiers.len() > 1).then_some(Doubt::SeveralTiers(tiers)),
    }
}

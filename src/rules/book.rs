//! A copy of the rules, arranged so that a check costs about the same with any number of them.

use super::{Effect, OverrideProblem, Rule, RuleLine, Ruling, Target, key_of};
use crate::address::unwrap_ipv4;
use crate::clock::Millis;
use crate::command::Request;
use crate::key::Scope;
use crate::policy::PerTier;
use hashbrown::{DefaultHashBuilder, HashMap, HashSet};
use ipnet::IpNet;
use smallvec::{SmallVec, smallvec};
use std::collections::BTreeSet;
use std::hash::BuildHasher;

/// Sets of four places for the clients that no rule names. A larger table would fall out of the processor's cache.
const UNRULED: usize = 1 << 13;
/// How many reported problems are remembered. Past this many, they are reported again.
const MOST_REPORTED: usize = 1000;

/// Of two rules, the higher wins: by how narrow its target is, then if it names the limiter, then if it exempts.
type Rank = (u8, bool, bool);
const OF_KEY: u8 = u8::MAX;

#[derive(Default)]
pub struct Book {
    rules: HashMap<Target, Vec<Rule>>,
    /// The prefix lengths that ranges have or had, for IPv4 and for IPv6.
    lengths: [Vec<u8>; 2],
    has_keys: bool,
    has_limiters: bool,
    ends: BTreeSet<(Millis, u64)>,
    /// Clients that were looked up in vain, which saves their next checks a digest. A new `salt` forgets them. A
    /// client passes for one of them once in a billion, and only until the rules next change.
    unruled: Vec<[u32; 4]>,
    salt: u64,
    hasher: DefaultHashBuilder,
    /// The problems that were reported, each with its scope.
    reported: HashSet<(u64, OverrideProblem)>,
    /// Problems that the caller of `rule_on` must take and report, each with its rule's id.
    pub problems: Vec<(u64, OverrideProblem)>,
}

impl Book {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    pub fn next_end(&self, after: Millis) -> Millis {
        self.ends.range((after + Millis(1), 0)..).next().map_or(Millis::MAX, |(ends, _)| *ends)
    }

    /// False if the line is no rule that this release knows.
    pub fn add(&mut self, line: &RuleLine) -> bool {
        let Some((target, rule)) = Rule::parse(line) else { return false };
        match target {
            Target::Limiter(_) => self.has_limiters = true,
            Target::Key(_) => self.has_keys = true,
            Target::Range(range) => {
                let lengths = &mut self.lengths[usize::from(range.addr().is_ipv6())];
                lengths.extend((!lengths.contains(&range.prefix_len())).then_some(range.prefix_len()));
            }
        }
        self.ends.insert((rule.ends, rule.id));
        self.rules.entry(target).or_default().push(rule);
        self.unruled.resize(UNRULED, [0; 4]);
        self.salt = fastrand::u64(..);
        true
    }

    pub fn remove(&mut self, line: &RuleLine) {
        let Some((target, rule)) = Rule::parse(line) else { return };
        self.ends.remove(&(rule.ends, rule.id));
        let rules = self.rules.entry(target).or_default();
        rules.retain(|other| other.id != rule.id);
        if rules.is_empty() {
            self.rules.remove(&target);
        }
    }

    #[inline]
    fn mark(&self, request: &Request) -> u64 {
        let address = request.address.map_or(0, |address| self.hasher.hash_one(address));
        request.id ^ address ^ self.salt
    }

    #[inline]
    fn is_unruled(&self, mark: u64) -> bool {
        let tag = (mark >> 32) as u32;
        self.unruled
            .get(mark as usize % UNRULED)
            .is_some_and(|set| set.iter().fold(false, |any, &each| any | (each == tag)))
    }

    /// False if no rule is about the request.
    #[inline(always)]
    pub fn may_apply(&self, request: &Request) -> bool {
        !self.is_empty()
            && (!self.is_unruled(self.mark(request))
                || self.has_limiters
                    && self.rules.contains_key(&Target::Limiter(request.limiter.scope.name_id)))
    }

    pub fn needs_key(&self, request: &Request) -> bool {
        self.has_keys && !self.is_unruled(self.mark(request))
    }

    /// The request needs its `client` if it `needs_key`. `now` is on Redis's clock.
    pub fn rule_on(&mut self, request: &Request, now: Millis) -> Ruling {
        let key = self.needs_key(request).then(|| key_of(&request.client)).flatten();
        let (scope, mark) = (&request.limiter.scope, self.mark(request));
        let (is_unruled, mut findings, mut is_named) = (self.is_unruled(mark), Findings::default(), false);
        let mut look_up = |target, narrowness| {
            let rules = self.rules.get(&target).map_or(&[][..], Vec::as_slice);
            let rules = rules.iter().filter(|rule| rule.limiter.is_none_or(|name| name == scope.name_id));
            for rule in rules.filter(|rule| rule.ends > now) {
                is_named |= narrowness > 0;
                let problem = findings.add(rule, narrowness, scope);
                self.problems.extend(
                    problem
                        .filter(|kind| self.reported.insert((scope.id, *kind)))
                        .map(|kind| (rule.id, kind)),
                );
            }
        };
        look_up(Target::Limiter(scope.name_id), 0);
        if !is_unruled {
            key.into_iter().for_each(|key| look_up(Target::Key(key), OF_KEY));
            // A client behind a tunnel is counted as the IPv4 address inside it.
            let inner = request.address.map(unwrap_ipv4).filter(|inner| Some(*inner) != request.address);
            for address in request.address.into_iter().chain(inner) {
                for &length in &self.lengths[usize::from(address.is_ipv6())] {
                    look_up(Target::Range(IpNet::new_assert(address, length).trunc()), 1 + length);
                }
            }
        }
        if !is_named
            && !is_unruled
            && let Some(set) = self.unruled.get_mut(mark as usize % UNRULED)
        {
            *set = [(mark >> 32) as u32, set[0], set[1], set[2]];
        }
        if self.reported.len() > MOST_REPORTED {
            self.reported.clear();
        }
        findings.ruling()
    }
}

/// The rules that are about one request.
#[derive(Default)]
struct Findings {
    /// How narrow each is, when it ends, and its id.
    bans: SmallVec<[(u8, Millis, u64); 2]>,
    exemption: Option<Rank>,
    /// How narrow the narrowest exempt range is.
    exempt_range: u8,
    /// Empty, or the best for each tier.
    overrides: PerTier<Option<(Rank, u64)>>,
}

impl Findings {
    fn add(&mut self, rule: &Rule, narrowness: u8, scope: &Scope) -> Option<OverrideProblem> {
        let rank = (narrowness, rule.limiter.is_some(), rule.effect == Effect::Exempt);
        match rule.effect {
            Effect::Ban => self.bans.push((narrowness, rule.ends, rule.id)),
            Effect::Exempt => {
                self.exemption = self.exemption.max(Some(rank));
                self.exempt_range = self.exempt_range.max(if narrowness == OF_KEY { 0 } else { narrowness });
            }
            Effect::Override(max) => {
                let Some(tier) = scope.tier_named(rule.tier.as_deref()) else {
                    return Some(OverrideProblem::Tier);
                };
                let largest = scope.policy.tiers[tier].largest_max();
                if self.overrides.is_empty() {
                    self.overrides = smallvec![None; scope.policy.tiers.len()];
                }
                // With and without the name of a limiter's only tier, two rules are equals. The one with it wins.
                if self.overrides[tier].is_none_or(|(best, _)| (rank, rule.tier.is_some()) > (best, false)) {
                    self.overrides[tier] = Some((rank, max.min(largest)));
                }
                return (max > largest).then_some(OverrideProblem::Max);
            }
        }
        None
    }

    fn ruling(&self) -> Ruling {
        let bans = self.bans.iter().filter(|(narrowness, ..)| *narrowness >= self.exempt_range);
        let best_override = self.overrides.iter().flatten().map(|(rank, _)| *rank).max();
        Ruling {
            ban: bans.map(|&(_, ends, id)| (ends, id)).max(),
            is_exempt: self.exemption > best_override,
            max: self.overrides.iter().map(|best| best.map(|(_, max)| max)).collect(),
        }
    }
}

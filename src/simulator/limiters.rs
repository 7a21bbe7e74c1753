//! The limiters of a run, drawn from a seed.

use super::callers::Caller;
use crate::account::REFUSED;
use crate::algorithm::Algorithm;
use crate::clock::Millis;
use crate::command::{Limiter, OnStoreError};
use crate::key::{Name, Scope};
use crate::policy::{Policy, Tier};
use fastrand::Rng;
use std::sync::Arc;

const TTL: Millis = Millis(1500);
/// Few enough that each is busy.
const NAMES_IN_A_RUN: usize = 7;

/// Each row is one name, with the `max` of its rates for a whole key. Its first limiter is always made, and each other one may
/// be. They share counters, by having one policy or a named tier.
const NAMES: &[(u64, &[&str])] = &[
    (8, &["2s", "2s"]),
    (8, &["1m"]),
    (8, &["1s+1m.sw+lock3s"]),
    (8, &["5s.sl"]),
    (8, &["2s.fr+lock1s-2s-4s"]),
    (8, &["n=3s.fr+1s.fr@user", "n=3s.fr"]),
    (8, &["3s.tb"]),
    (8, &["concurrent", "concurrent"]),
    (8, &["4s+4s@user"]),
    (8, &["1s.sw@user+1s.tb+concurrent+lock1s-2s"]),
    (8, &["concurrent+concurrent@user"]),
    (8, &["slots=concurrent", "2s+slots=concurrent"]),
    (12, &["n=3s.tb+n2=3s.sl@user+lock1s", "n2=3s.sl@user", "1s+n=3s.tb"]),
    (90, &["700ms lease", "700ms"]),
    (400, &["3s+1m+manual lease", "3s+1m+manual"]),
    (100, &["2s+lock1s lease"]),
    (150, &["n=3s lease", "n=3s+5s.sl", "n=3s overshoot"]),
    (150, &["2s+n=4s lease", "n=4s"]),
    (40, &["300d overshoot", "300d"]),
    (40, &["2s overshoot", "2s", "2s lease"]),
    (40, &["2s.sw overshoot", "2s.sw"]),
    (40, &["2s.tb overshoot", "2s.tb"]),
    (40, &["3s.tb+4s@user overshoot"]),
    (40, &["n=2s.sl overshoot", "1s+n=2s.sl+lock1s", "n=2s.sl+5s overshoot"]),
    (60, &["day"]),
    (600, &["quota=day", "quota=day"]),
    (40, &["1s.tb+quota=day+lock1s", "quota=day", "quota=day+concurrent"]),
    (80, &["day+day@user"]),
    (50, &["4s.sl+day@user", "day@user"]),
];

/// `text` is a policy's label, and perhaps an option.
fn draw_limiter(rng: &mut Rng, name: &str, text: &str) -> Limiter {
    let (label, option) = text.split_once(' ').unwrap_or((text, ""));
    let mut policy = Policy { tiers: Vec::new(), lockout: None };
    for part in label.split('+') {
        let one = Policy::from_label(part).or_else(|| Policy::from_label(&format!("1s+{part}"))).expect(part);
        if one.lockout.is_some() { policy.lockout = one.lockout } else { policy.tiers.extend(one.tiers) }
    }
    policy.sort();
    for tier in &mut policy.tiers {
        match tier.algorithm {
            Algorithm::Concurrent => tier.window = TTL,
            Algorithm::Period if rng.u8(..4) > 0 => {
                tier.thresholds = vec![REFUSED, 250_000_000, 1_000_000_000]
            }
            Algorithm::TokenBucket if rng.u8(..4) == 0 => tier.burst = Some(rng.u64(3..20)),
            _ => {}
        }
    }
    let on_store_error =
        [OnStoreError::Local, OnStoreError::Local, OnStoreError::Allow, OnStoreError::Deny][rng.usize(..4)];
    Limiter {
        reports_refills: rng.bool(),
        leases: option == "lease",
        overshoot: if option == "overshoot" { rng.u16(1..6) } else { 0 },
        ..Limiter::new(Scope::new(&Name { text: name.into(), derived: false }, policy), on_store_error)
    }
}

/// One caller for each limiter. A few have another `max` than the rest of their name.
pub fn draw_callers(rng: &mut Rng) -> Vec<Caller> {
    let mut callers = Vec::new();
    for row in rng.choose_multiple(0..NAMES.len(), NAMES_IN_A_RUN) {
        let (max, limiters) = NAMES[row];
        for (place, text) in limiters.iter().enumerate() {
            let limiter = Arc::new(draw_limiter(rng, &format!("name{row}"), text));
            let max = if place > 0 && rng.u8(..4) == 0 { max * 2 } else { max };
            let max_of = |tier: &Tier| match tier {
                _ if tier.is_concurrent() => 3,
                Tier { per: Some(_), .. } => max * 3 / 8,
                _ if limiter.leases && tier.window > Millis(5000) => max * 20,
                _ => max,
            };
            let max: Vec<_> = limiter.scope.policy.tiers.iter().map(max_of).collect();
            callers.extend((place == 0 || rng.u8(..3) > 0).then(|| Caller::new(&limiter, 0, &max)));
        }
    }
    callers
}

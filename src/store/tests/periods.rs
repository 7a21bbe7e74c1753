//! Random sequences on periods. `Pair` compares the counts, and the thresholds to report, at every step.

use super::{Lua, Pair, Seen};
use crate::algorithm::period::Quota;
use crate::calendar::{Anchor, Calendar, Zone};
use crate::clock::Millis;
use crate::command::{Charge, Command, OnRefusal, Purpose, Receipt, Settlement};
use crate::decision::Source;
use crate::policy::Policy;
use std::sync::Arc;

const POLICIES: [&str; 6] = [
    "day",
    "quota=month",
    "week@user",
    "burst=1h.tb+quota=month",
    "1d.sl+day+year/tokens+lock1h",
    "1h+day@user+week",
];
const ZONES: [&str; 3] = ["UTC", "America/Santiago", "Australia/Lord_Howe"];

fn draw_pair<'a>(lua: &'a Lua, rng: &mut fastrand::Rng) -> Pair<'a> {
    let mut policy = Policy::from_label(rng.choice(POLICIES).unwrap()).unwrap();
    let mut quotas = Vec::new();
    for tier in &mut policy.tiers {
        let time = super::EPOCH as i64 + rng.i64(-100_000_000_000..100_000_000_000);
        let anchor = rng.choice([Anchor::None, Anchor::Instant(time), Anchor::Local(time)]).unwrap();
        let zone = Zone::parse(rng.choice(ZONES).unwrap()).unwrap();
        let overage = rng.u64(..3);
        quotas
            .push(tier.period.map(|period| Quota { calendar: Calendar::new(period, anchor, zone), overage }));
        if tier.period.is_some() && rng.bool() {
            tier.thresholds = vec![70_000_000, 500_000_000, 1_000_000_000];
        }
    }
    let max: Vec<_> = policy.tiers.iter().map(|_| rng.u64(3..30)).collect();
    let mut pair = Pair::new(lua, policy, &max);
    pair.quotas = Some(Arc::new(quotas));
    pair
}

fn step(pair: &mut Pair, admitted: &mut Vec<Seen>, rng: &mut fastrand::Rng) {
    let policy = pair.limiter.scope.policy.clone();
    let (tier, cost) = (policy.tiers.len() - 1, rng.u64(..5));
    let window = policy.tiers[tier].window.0;
    pair.user = Some(rng.u8(..2));
    let settle = |pair: &mut Pair, purpose, charge| {
        let mut claims = pair.claims(&[0]);
        let mut charges: crate::policy::PerTier<_> = claims.iter().map(|_| Charge::default()).collect();
        (claims[tier].cost, charges[tier]) = (cost * 3, charge);
        let receipt = Receipt { charges, source: Source::Store, serial: 0 };
        pair.run(Command::Settle(Box::new(Settlement { receipt, claims, purpose })), 1);
    };
    match rng.u8(..20) {
        0..2 => pair.now += rng.u64(..window) >> rng.u8(..6),
        // To the last millisecond of the period, or the first of the next.
        2 => pair.now = pair.peek().tiers[tier].ends.0 - rng.u64(..2),
        3..6 if !admitted.is_empty() => {
            let seen = admitted.swap_remove(rng.usize(..admitted.len()));
            pair.settle(&seen, &[cost * rng.u64(..3)]);
        }
        6 => settle(pair, Purpose::Restore, Charge::default()),
        7 => settle(pair, Purpose::Correction, Charge::default()),
        // A late charge is dropped once its period is no longer kept.
        8 if admitted.last().is_some_and(|seen| seen.tiers[tier].ends.0 + window > pair.now) => settle(
            pair,
            Purpose::Late,
            Charge { units: rng.u64(..8), ends: admitted.last().unwrap().tiers[tier].ends },
        ),
        9 => {
            _ = pair.run(Command::Usage { claims: pair.claims(&[1]), at: Some(Millis(pair.now - window)) }, 1)
        }
        10 => _ = pair.run(Command::Reset(rng.bool().then_some(tier)), 1),
        11 => pair.max[tier] = rng.u64(3..30),
        _ => {
            let all = pair.run(Command::Acquire(pair.claims(&[cost]), OnRefusal::Lock), rng.usize(1..5));
            admitted.extend(all.into_iter().flatten().filter(|seen| seen.allowed));
        }
    }
}

#[test]
fn rust_and_lua_agree_on_periods_and_thresholds() {
    let (lua, mut reported) = (Lua::start(), 0);
    for seed in 0..150 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut pair, mut admitted) = (draw_pair(&lua, &mut rng), Vec::new());
        for _ in 0..60 {
            step(&mut pair, &mut admitted, &mut rng);
            pair.peek();
        }
        let longest = pair.limiter.scope.policy.tiers.iter().map(|tier| tier.window.0).max().unwrap();
        assert!(lua.expiries().iter().all(|(_, expiry)| *expiry <= pair.now + 20 * longest), "seed {seed}");
        reported += pair.reported;
    }
    assert!(reported > 100, "only {reported} thresholds were reported");
}

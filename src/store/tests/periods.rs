//! Random sequences on accounts. `Pair` compares all that a reply shows of one, at every step.

use super::{Lua, Pair};
use crate::account::{
    AccountUpdate, Amount, JobChange, LedgerCount, Mark, Offer, PRESENT, Posting, REFUSED, Stamp,
};
use crate::algorithm::period::Quota;
use crate::calendar::{Anchor, Calendar, Zone};
use crate::clock::Millis;
use crate::command::{Command, OnRefusal, Purpose, Settlement};
use crate::policy::Policy;
use fastrand::Rng;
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
const THRESHOLDS: [u64; 4] = [70_000_000, 500_000_000, 1_000_000_000, REFUSED];

fn draw_calendars(pair: &mut Pair, rng: &mut Rng) {
    let quota = |tier: &crate::policy::Tier| {
        let window = tier.window.0 as i64;
        let time = pair.now as i64 + rng.i64(-2 * window..window);
        let bounds = Anchor::Bounds { starts: time, ends: time + rng.i64(window / 2..3 * window) };
        let anchor = rng.choice([Anchor::None, Anchor::Instant(time), Anchor::Local(time), bounds]).unwrap();
        let zone = Zone::parse(rng.choice(ZONES).unwrap()).unwrap();
        Some(Quota { calendar: Calendar::new(tier.period?, anchor, zone), overage: rng.u64(..3) })
    };
    pair.quotas = Some(Arc::new(pair.limiter.scope.policy.tiers.iter().map(quota).collect()));
}

fn draw_pair<'a>(lua: &'a Lua, rng: &mut Rng) -> Pair<'a> {
    let mut policy = Policy::from_label(rng.choice(POLICIES).unwrap()).unwrap();
    for tier in policy.tiers.iter_mut().filter(|tier| tier.period.is_some()) {
        tier.thresholds = THRESHOLDS[rng.usize(..3)..rng.usize(2..=4)].to_vec();
    }
    let max: Vec<_> = policy.tiers.iter().map(|_| rng.u64(3..60)).collect();
    let mut pair = Pair::new(lua, policy, &max);
    draw_calendars(&mut pair, rng);
    pair
}

/// Each part is there now and then, whether or not an engine would send it so.
fn draw_update(pair: &Pair, window: i64, rng: &mut Rng) -> AccountUpdate {
    let (now, shown) = (pair.now as i64, &pair.account);
    let time = |rng: &mut Rng| now - (rng.i64(0..2 * window) >> rng.u8(..8));
    let offer = |period: usize, rng: &mut Rng| {
        let shift = rng.choice([0, 0, window / 3]).unwrap();
        Offer {
            birth: rng.choice([shown.birth, 7, 8]).unwrap(),
            version: rng.u64(..9),
            seen_at: time(rng),
            starts: shown.periods[period].starts - shift,
            ends: shown.periods[period].ends - shift,
            limit: rng.i64(-1..30),
            units: rng.i64(0..20),
        }
    };
    let posting = |rng: &mut Rng| Posting {
        time: time(rng),
        change: Amount { units: rng.i64(-5..9), reserved: rng.choice([0, 0, -2, 3]).unwrap() },
        late_since: rng.bool().then(|| time(rng)),
    };
    let job = |rng: &mut Rng| JobChange {
        author: rng.bool().then(|| rng.u64(1..3)),
        units: rng.bool().then(|| rng.u64(..9)),
        is_reserved: rng.bool(),
        time: time(rng),
        birth: rng.choice([0, shown.birth, 7]).unwrap(),
    };
    let offers = [1, PRESENT].into_iter().filter(|_| shown.periods[PRESENT].ends > 0);
    AccountUpdate {
        offers: offers.filter_map(|period| Some(offer(period, rng)).filter(|_| rng.u8(..3) == 0)).collect(),
        marks: vec![Mark { threshold: rng.choice(THRESHOLDS).unwrap(), max: rng.u64(3..60), writer: 0 }],
        ends_doubt: rng.u8(..4) == 0,
        postings: (0..rng.u8(..3)).map(|_| posting(rng)).collect(),
        job: pair.job.map(|_| job(rng)),
        restore: (rng.u8(..5) == 0).then(|| (time(rng), rng.u64(..30))),
        ledger_count: (rng.u8(..3) == 0).then(|| {
            let (present, shift) = (shown.periods[PRESENT], rng.choice([0, 0, window / 5]).unwrap());
            LedgerCount {
                seen_starts: present.starts,
                starts: present.starts - shift,
                ends: present.ends + shift,
                reset_at: rng.choice([0, now]).unwrap(),
                settled: rng.i64(0..30),
                most_put_back: rng.i64(0..20),
            }
        }),
    }
}

fn step(pair: &mut Pair, rng: &mut Rng) {
    let policy = pair.limiter.scope.policy.clone();
    let (tier, cost) = (policy.tiers.len() - 1, rng.u64(..5));
    let window = policy.tiers[tier].window.0;
    let birth = if policy.tiers.len() == 1 && rng.bool() { pair.account.birth } else { 0 };
    pair.stamp = Stamp { writer: rng.i64(0..4), epoch: rng.u64(..20) / 19, birth, has_ledger: rng.bool() };
    (pair.user, pair.serial, pair.reserves) = (Some(rng.u8(..2)), rng.u64(1..3), rng.u8(..9) == 0);
    pair.job = (rng.u8(..4) == 0).then(|| [rng.u8(..3); _]);
    let check = Command::Acquire(pair.claims(&[cost]), OnRefusal::Lock);
    match rng.u8(..24) {
        0..2 => pair.now += rng.u64(..3 * window) >> rng.u8(..8),
        // To the last millisecond of the period, or the first of the next.
        2 => {
            pair.now = pair.now.max((pair.account.periods[PRESENT].ends as u64).saturating_sub(rng.u64(..2)))
        }
        3..8 => {
            let updates = vec![(tier, draw_update(pair, window as i64, rng))];
            let mut settlement = Settlement { updates, ..Settlement::empty(tier + 1, Purpose::Charge) };
            settlement.claims = pair.claims(&[0]);
            pair.run(Command::Settle(Box::new(settlement)), 1);
        }
        8 => draw_calendars(pair, rng),
        9 => {
            _ = pair.run(Command::Usage { claims: pair.claims(&[1]), at: Some(Millis(pair.now - window)) }, 1)
        }
        10 => _ = pair.run(Command::Reset(rng.bool().then_some(tier)), 1),
        11 => pair.max[tier] = rng.u64(3..60),
        12 if rng.u8(..8) == 0 => (10..70).for_each(|writer| {
            pair.stamp.writer = writer;
            pair.run(Command::Acquire(pair.claims(&[writer as u64 % 8 / 7]), OnRefusal::Lock), 1);
        }),
        // A merged entry is one write, where an admission and the first refusal are two.
        _ if pair.job.is_some() || policy.tiers.iter().any(|tier| tier.thresholds.contains(&REFUSED)) => {
            pair.run(check, 1);
        }
        _ => _ = pair.run(check, rng.usize(1..5)),
    }
}

#[test]
fn rust_and_lua_agree_on_accounts() {
    let lua = Lua::start();
    let (mut marked, mut repaired, mut dropped) = (0, 0, 0);
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let mut pair = draw_pair(&lua, &mut rng);
        for _ in 0..80 {
            step(&mut pair, &mut rng);
            marked += pair.account.marks.len();
            repaired += usize::from(pair.account.periods[PRESENT].floor > 0);
            dropped += usize::from(pair.account.dropped_at > 0);
        }
        let longest = pair.limiter.scope.policy.tiers.iter().map(|tier| tier.window.0).max().unwrap();
        assert!(lua.expiries().iter().all(|(_, expiry)| *expiry <= pair.now + 20 * longest), "seed {seed}");
    }
    assert!(
        marked.min(repaired).min(dropped) > 50,
        "{marked} marked, {repaired} repaired, {dropped} dropped"
    );
}

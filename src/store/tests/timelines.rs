//! Sequences that were worked out on paper.

use super::{EPOCH, Lua, Pair, Seen, Store};
use crate::policy::Policy;
use Step::*;

const NEVER: u64 = crate::decision::NEVER.0;

enum Step {
    /// Moves the clock to this many milliseconds from the start of a window.
    At(u64),
    Max(u64),
    /// Cost, then the remaining budget and the time until it is whole.
    Pass(u64, u64, u64),
    /// Cost, then the remaining budget and the wait.
    Fail(u64, u64, u64),
    /// Each tier's remaining budget.
    Peek(&'static [u64]),
    /// Which `Pass`, from 0, and whether anything is returned.
    Refund(usize, bool),
    Block(u64),
    Reset,
    Keys(usize),
}

fn play(policy: &str, burst: Option<u64>, max: &[u64], steps: &[Step]) {
    let lua = Lua::start();
    let mut policy = Policy::from_label(policy).unwrap();
    policy.tiers[0].burst = burst;
    let (mut pair, mut passed) = (Pair::new(&lua, policy, max), Vec::<Seen>::new());
    for (place, step) in steps.iter().enumerate() {
        match *step {
            At(time) => pair.now = EPOCH + time,
            Max(max) => pair.max[0] = max,
            Pass(cost, remaining, reset) => {
                let seen = pair.acquire(&[cost]);
                let figures = seen.overall();
                let got = (seen.allowed, figures.remaining, figures.reset.0, figures.wait.0);
                assert_eq!(got, (true, remaining, reset, 0), "step {place}");
                passed.push(seen);
            }
            Fail(cost, remaining, wait) => {
                let seen = pair.acquire(&[cost]);
                let got = (seen.allowed, seen.overall().remaining, seen.overall().wait.0);
                assert_eq!(got, (false, remaining, wait), "step {place}");
            }
            Peek(remaining) => {
                let got: Vec<_> = pair.peek().tiers.iter().map(|tier| tier.remaining).collect();
                assert_eq!(got, remaining, "step {place}");
            }
            Refund(which, returned) => assert_eq!(pair.refund(&passed[which]), returned, "step {place}"),
            Block(span) => pair.block(span),
            Reset => pair.reset(),
            Keys(count) => {
                assert_eq!(
                    (lua.expiries().len(), pair.memory.traffic().local_keys),
                    (count, count.min(1)),
                    "step {place}"
                )
            }
        }
    }
}

const SINGLES: [&str; 5] = ["10s", "10s.sw", "10s.sl", "10s.tb", "10s.fr"];

#[test]
#[rustfmt::skip]
fn a_fixed_window_ends_with_its_bucket_and_a_refusal_spends_nothing() {
    play("1m", None, &[10], &[
        At(15_000), Pass(8, 2, 45_000), Fail(5, 2, 45_000), Pass(1, 1, 45_000), Fail(11, 1, NEVER),
        At(59_999), Fail(2, 1, 1),
        At(60_000), Pass(2, 8, 60_000), Refund(0, false), Peek(&[8]), Refund(2, true), Peek(&[10]),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_sliding_window_weighs_the_previous_one() {
    play("1m.sw", None, &[10], &[
        At(59_000), Pass(10, 0, 61_000), Fail(1, 0, 7_000),
        At(65_999), Fail(1, 0, 1),
        At(66_000), Pass(1, 0, 114_000),
        At(90_000), Peek(&[4]), Fail(9, 4, 30_000), Fail(10, 4, 90_000), Refund(0, true), Peek(&[9]),
        At(180_000), Refund(1, false), Peek(&[10]),
    ]);
    play("1m.sw", None, &[1], &[Pass(1, 0, 120_000), Fail(1, 0, 120_000)]);
}

#[test]
#[rustfmt::skip]
fn a_sliding_log_frees_each_unit_one_window_after_it() {
    play("10s.sl", None, &[5], &[
        At(1_000), Pass(2, 3, 10_000),
        At(4_000), Pass(1, 2, 10_000),
        At(9_000), Pass(2, 0, 10_000), Fail(2, 0, 2_000), Fail(3, 0, 5_000), Fail(4, 0, 10_000),
        At(11_000), Refund(0, false), Peek(&[2]), Refund(1, true), Pass(3, 0, 10_000), Fail(1, 0, 8_000),
    ]);
    play("10s.sl", None, &[10_000], &[Pass(9_999, 1, 10_000), At(1), Pass(1, 0, 10_000), Fail(10_000, 0, 10_000)]);
}

#[test]
#[rustfmt::skip]
fn a_token_bucket_refills_evenly_up_to_its_burst() {
    play("1m.tb", Some(3), &[6], &[
        Pass(1, 2, 10_000), Pass(2, 0, 30_000), Fail(1, 0, 10_000), Fail(4, 0, NEVER),
        At(9_999), Fail(1, 0, 1),
        At(15_000), Pass(1, 0, 25_000), Fail(1, 0, 5_000), Refund(0, false),
        At(15_100), Refund(2, true), Peek(&[1]),
        At(600_000), Peek(&[3]), Pass(1, 2, 10_000), At(600_050), Refund(3, true), Keys(0),
    ]);
    // A third of a second is no whole number of milliseconds, and the error must not add up.
    play("1s.tb", None, &[3], &[Pass(3, 0, 1000), Fail(1, 0, 334), At(334), Pass(1, 0, 1000), Fail(1, 0, 333)]);
}

#[test]
#[rustfmt::skip]
fn tiers_are_charged_together_or_not_at_all() {
    play("1s+1h", None, &[1, 100], &[
        Pass(1, 0, 1000), Fail(1, 0, 1000), Fail(1, 0, 1000), Fail(1, 0, 1000), Fail(1, 0, 1000), Peek(&[0, 99]),
    ]);
    play("1s+1h", None, &[5, 2], &[
        Pass(2, 0, 3_600_000), At(1_500), Fail(1, 0, 3_598_500), Peek(&[5, 0]), Refund(0, true), Peek(&[5, 2]),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_lockout_starts_once_and_early_retries_do_not_extend_it() {
    play("10s+lock1m", None, &[1], &[
        Pass(1, 0, 10_000), At(2_000), Fail(1, 0, 60_000), At(61_999), Fail(1, 0, 1),
        At(62_000), Pass(1, 0, 8_000), Fail(1, 0, 60_000), Reset, Pass(1, 0, 8_000),
    ]);
    play("1m+lock10s", None, &[1], &[
        Pass(1, 0, 60_000), Fail(1, 0, 60_000), At(59_999), Fail(1, 0, 1), At(60_000), Pass(1, 0, 60_000),
    ]);
    play("1m+lock10s", None, &[5], &[
        Block(500_000), Block(1_000), Fail(1, 0, 500_000), At(500_000), Pass(1, 4, 40_000),
    ]);
}

#[test]
#[rustfmt::skip]
fn each_lock_takes_the_next_length_until_the_list_starts_again() {
    const DAY: u64 = 86_400_000;
    play("1s+lock10s-20s-40s", None, &[1], &[
        Pass(1, 0, 1_000), Fail(1, 0, 10_000), At(9_000), Fail(1, 0, 1_000),
        At(10_000), Pass(1, 0, 1_000), Fail(1, 0, 20_000),
        At(30_000), Block(5_000), At(35_000), Pass(1, 0, 1_000), Fail(1, 0, 40_000),
        At(75_000), Pass(1, 0, 1_000), Fail(1, 0, 40_000),
        At(114_000 + DAY), Pass(1, 0, 1_000), At(114_999 + DAY), Fail(1, 0, 40_000),
        At(154_999 + 2 * DAY), Pass(1, 0, 1), Fail(1, 0, 10_000),
        Reset, Pass(1, 0, 1), Fail(1, 0, 10_000),
    ]);
    // A block takes no step, though the time until the list starts again counts from its end.
    play("1s+lock10s-3d", None, &[1], &[
        Block(5_000), At(5_000), Pass(1, 0, 1_000), Fail(1, 0, 10_000), Block(DAY),
        At(4 * DAY), Pass(1, 0, 1_000), Fail(1, 0, 3 * DAY),
        At(10 * DAY), Pass(1, 0, 1_000), Fail(1, 0, 10_000),
    ]);
    play("1m+lock10s-20s", None, &[1], &[
        Pass(1, 0, 60_000), Fail(1, 0, 60_000), At(30_000), Fail(1, 0, 30_000),
        At(115_000), Pass(1, 0, 5_000), Fail(1, 0, 20_000),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_first_request_window_starts_with_its_first_charge() {
    play("10s.fr", None, &[3], &[
        At(1_000), Peek(&[3]), Fail(4, 3, NEVER), At(7_000), Pass(2, 1, 10_000), At(12_000), Fail(2, 1, 5_000),
        Pass(1, 0, 5_000), At(16_999), Fail(1, 0, 1), At(17_000), Peek(&[3]), Refund(1, false),
        At(18_000), Pass(1, 2, 10_000), Refund(0, false), At(19_000), Pass(2, 0, 9_000), Refund(3, true), Peek(&[2]),
        Refund(2, true), Keys(0), At(20_000), Pass(1, 2, 10_000),
    ]);
}

#[test]
fn a_changed_max_applies_to_what_is_spent() {
    for (policy, reset) in SINGLES.into_iter().zip([10_000, 20_000, 10_000, 5_000, 10_000]) {
        play(policy, None, &[10], &[Pass(5, 5, reset), Max(20), Peek(&[15]), Max(4), Peek(&[0])]);
    }
}

#[test]
fn a_bucket_expires_a_window_after_it_is_whole() {
    let lua = Lua::start();
    let mut pair = Pair::new(&lua, Policy::from_label("1m.tb").unwrap(), &[6]);
    assert_eq!(pair.acquire(&[2]).overall().reset.0, 20_000);
    assert_eq!(lua.expiries()[0].1, EPOCH + 80_001);
}

#[test]
fn only_a_charge_creates_a_key() {
    for policy in SINGLES {
        let free = Pass(0, 3, 0);
        play(
            policy,
            None,
            &[3],
            &[Peek(&[3]), Reset, free, Fail(4, 3, NEVER), Max(0), Fail(0, 0, NEVER), Keys(0)],
        );
    }
}

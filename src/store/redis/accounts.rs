//! A period's part of a call's plan, which accounts.lua reads, and each check's part of an account that the reply shows.

use super::plan::put;
use crate::account::{AccountUpdate, Amount, PRESENT, Snapshot};
use crate::algorithm::period::level;
use crate::clock::Millis;
use crate::command::{PeriodKey, Reply, Request};
use crate::decision::Reading;

fn put_list<const N: usize>(plan: &mut Vec<u8>, items: impl ExactSizeIterator<Item = [i64; N]>) {
    put(plan, [items.len() as i64]);
    items.for_each(|item| put(plan, item));
}

/// For a tier whose account `request` reaches. `run` has each entry's request, and `time` names the keys.
pub fn plan<'a>(
    plan: &mut Vec<u8>,
    request: &Request,
    run: impl Iterator<Item = &'a Request>,
    tier: usize,
    time: Millis,
) {
    let Some((quota, period)) = request.quota(tier).zip(request.policy().tiers[tier].period) else { return };
    let (time, max) = (time.0 as i64, request.shown_max(tier));
    let key_place = |kind| {
        let nth = request.period_keys().position(|key| key == (tier, kind));
        nth.map_or(0, |nth| (request.first_period_key() + nth + 1) as i64)
    };
    put(
        plan,
        quota
            .calendar
            .at(time, |span| [span.before, span.starts, span.ends, span.after, span.is_given.into()]),
    );
    let legacy_starts = quota.calendar.at(request.time_in(tier, time), |span| span.starts);
    put(plan, [legacy_starts, period.kept_for().0 as i64, max as i64]);
    put(plan, [request.reserves, request.command.is_check(), request.stamp(tier).has_ledger].map(i64::from));
    put(plan, [PeriodKey::Legacy, PeriodKey::LegacyMarks, PeriodKey::Job].map(key_place));
    put(plan, [request.update(tier).is_some().into()]);
    put_list(plan, request.thresholds(tier).iter().map(|&each| [each as i64, level(each, max) as i64]));
    request.update(tier).into_iter().for_each(|update| put_update(plan, update));
    for request in run {
        let stamp = request.stamp(tier);
        put(plan, [stamp.writer, stamp.epoch as i64, stamp.birth as i64, request.serial as i64]);
    }
}

fn put_update(plan: &mut Vec<u8>, update: &AccountUpdate) {
    let or_none = |number: Option<u64>| number.map_or(-1, |number| number as i64);
    put(plan, [update.ends_doubt.into()]);
    let offers = update.offers.iter();
    put_list(
        plan,
        offers.map(|it| {
            [it.birth as i64, it.version as i64, it.seen_at, it.starts, it.ends, it.limit, it.units]
        }),
    );
    put_list(plan, update.marks.iter().map(|mark| [mark.threshold as i64, mark.max as i64]));
    let postings = update.postings.iter();
    put_list(
        plan,
        postings.map(|it| [it.time, it.change.units, it.change.reserved, it.late_since.unwrap_or(i64::MAX)]),
    );
    let job = update.job.iter();
    put_list(
        plan,
        job.map(|it| {
            [or_none(it.author), or_none(it.units), it.is_reserved.into(), it.time, it.birth as i64]
        }),
    );
    put_list(plan, update.restore.iter().map(|&(time, count)| [time, count as i64]));
    let count = update.ledger_count.iter();
    put_list(
        plan,
        count.map(|it| [it.seen_starts, it.starts, it.ends, it.reset_at, it.settled, it.most_put_back]),
    );
}

/// The reply to the `nth` check of an entry that usual_admission.lua has admitted, from the `account` as it was before.
#[inline]
pub fn admission(request: &Request, mut account: Snapshot, nth: u64, now: Millis) -> Reply {
    let amount = Amount::new(nth * request.terms(0).cost, false);
    account.version += nth;
    account.periods[PRESENT].count += amount;
    account.own.totals[PRESENT] += amount;
    account.own.wrote_at = now.0 as i64;
    let mut reading = Reading::unused(request.policy(), now);
    reading.add_account(0, account);
    Reply::Acquire { admitted: true, reading }
}

/// Takes so many `later` checks of a merged entry out of its accounts.
pub fn uncharge(request: &Request, reading: &mut Reading, later: u64) {
    for tier in request.periods() {
        let amount = Amount::new(later * request.terms(tier).cost, request.reserves);
        if let Some(account) = reading.account_mut(tier) {
            account.version -= later;
            let present = &mut account.periods[PRESENT];
            present.count -= amount;
            let is_outside = !request.stamp(tier).has_ledger;
            present.outside = present.outside.map(|units| units - amount.settled() * i64::from(is_outside));
            if account.own.writer != 0 {
                account.own.totals[PRESENT] -= amount;
            }
        }
        reading.sum_up_account(tier);
    }
}

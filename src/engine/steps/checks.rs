//! A check's way: a share or a remembered refusal answers it, else the store, else `onStoreError`.

use super::locks::missed_lock;
use crate::command::{Command, OnStoreError, Reply, Request, Sender};
use crate::decision::{Cause, Reading, Source};
use crate::engine::answers::Verdict;
use crate::engine::context::Context;
use crate::engine::record::Record;
use crate::policy::PerTier;
use crate::store::{Failure, Finished};

impl Record {
    /// Answers a check from what is known here. True if it must be sent to the store instead.
    #[inline(always)]
    pub fn check(&mut self, request: &mut Request, cx: &mut Context) -> bool {
        self.put_off_lock(request);
        if let Some(reading) = self.lease.as_mut().and_then(|lease| lease.spend(request, cx)) {
            let verdict = Verdict { source: Source::Lease, refusal: None };
            if request.sender == Sender::Caller && !request.locking.is_provisional() {
                cx.answer(request, reading, verdict);
            } else {
                let reading = reading.clone();
                self.conclude(request, &reading, verdict, cx);
            }
            return false;
        }
        // Only the store knows whether a job has been charged, and so needs no room.
        if let Some(reading) = cx.remembered.recent_refusal(request, cx.now.store)
            && request.job.is_none()
            && !(request.quotas.is_some() && cx.accounts.may_be_first_refusal(request, &reading))
        {
            let verdict = Verdict::of(request, false, &reading, Source::Cache);
            if request.sender != Sender::Caller || request.locking.is_provisional() {
                self.conclude(request, &reading, verdict, cx);
                return false;
            }
            // A plain check has no `client` until it is sent, so no command that starts a lock can be made from it before.
            if missed_lock(request, &reading, verdict).is_none() {
                cx.answer(request, &reading, verdict);
                return false;
            }
        }
        self.note_sent(request);
        true
    }

    /// Sends a check to the store, whatever is known here.
    pub fn send(&mut self, mut check: Request, cx: &mut Context) {
        self.note_sent(&mut check);
        cx.outbox.push_back(check);
    }

    /// For a check that the store has sent back. It gets a new serial, since it now runs after all that has been sent meanwhile.
    pub fn send_again(&mut self, check: &Request, cx: &mut Context) {
        let mut again = Request { rules_version: None, ..check.clone() };
        if let Command::Lock(_) = again.command {
            self.provisional.in_flight -= u32::from(again.locking.is_provisional());
            return self.lock_later(again, cx);
        }
        self.put_off_lock(&mut again);
        cx.stamp(&mut again);
        again.hold = if check.hold == 0 { 0 } else { again.serial };
        if check.sender == Sender::Line {
            self.line().renumber_try(check.serial, again.serial);
        }
        cx.outbox.push_back(again);
    }

    #[inline]
    fn note_sent(&mut self, request: &mut Request) {
        self.provisional.in_flight += u32::from(request.locking.is_provisional());
        let takes_slot = request.policy().has_holds() && matches!(request.command, Command::Acquire(..));
        request.hold = if takes_slot { request.serial } else { 0 };
    }

    #[inline]
    pub fn checked(&mut self, finished: &Finished, cx: &mut Context) {
        let request = finished.request;
        self.provisional.in_flight -= u32::from(request.locking.is_provisional());
        let (allowed, reading) = match finished.outcome {
            Ok(Reply::Acquire { admitted: allowed, reading } | Reply::Peek { fits: allowed, reading }) => {
                (allowed, reading)
            }
            outcome => return self.stand_in(finished, outcome.err().unwrap_or(Failure::Outage), cx),
        };
        // A try's thresholds go to whichever waiter gets its answer.
        if request.sender != Sender::Line {
            cx.report_thresholds(request, reading, !allowed);
        }
        if cx.is_remote() {
            if self.lease_takes_over(request, allowed, reading, cx) {
                return;
            }
            if allowed && let Some(corrected) = self.holds.over_the_cap(request, reading, cx) {
                self.give_back(request, reading, Source::Store, cx);
                let verdict = Verdict::of(request, false, &corrected, Source::Store);
                return self.conclude(request, &corrected, verdict, cx);
            }
            cx.remembered.learn(request, allowed, reading, finished.at);
        }
        let mut verdict = Verdict::of(request, allowed, reading, Source::Store);
        // This process's own share may be on its way back, and a peek does not send it back.
        let is_shared = || cx.remembered.is_changing(request) || self.has_share();
        if request.limiter.leases
            && is_shared()
            && let Some(Cause::Rate(tier)) = verdict.refusal
        {
            verdict.refusal = Some(Cause::Shares(tier));
        }
        self.conclude(request, reading, verdict, cx);
    }

    /// Decides a check that the store did not. A refusal that is known stands to its end, whatever `onStoreError` says.
    #[cold]
    fn stand_in(&mut self, finished: &Finished, failure: Failure, cx: &mut Context) {
        let (request, now) = (finished.request, cx.now.store.millis());
        let mut reading = Reading::unused(request.policy(), now);
        let known = cx.remembered.standing_refusal(request, cx.now.store);
        let verdict = match (known, failure, request.limiter.on_store_error) {
            (Some(known), ..) => {
                reading = known;
                Verdict::of(request, false, &reading, Source::Cache)
            }
            (_, Failure::Overload, _) => Verdict::uncounted(Cause::Overload),
            (.., OnStoreError::Deny) => Verdict::uncounted(Cause::Outage),
            (.., on_store_error) => {
                let mut allowed = reading.admits(request.policy(), request.command.claims());
                if let Some(local) = cx.local.as_mut().filter(|_| on_store_error == OnStoreError::Local) {
                    for tier in request.periods() {
                        let period = cx.accounts.estimate(request, tier, now.0 as i64);
                        period.into_iter().for_each(|period| local.set_count(request, tier, period, now));
                    }
                    local.run(
                        &Request { stamps: PerTier::new(), job: None, ..request.clone() },
                        now,
                        &mut |reply| {
                            if let Reply::Acquire { admitted: yes, reading: counted }
                            | Reply::Peek { fits: yes, reading: counted } = reply
                            {
                                (allowed, reading) = (yes, counted.clone());
                            }
                        },
                    );
                }
                Verdict::of(request, allowed, &reading, Source::Outage)
            }
        };
        if matches!(request.command, Command::Acquire(..)) {
            cx.accounts.stand_in(finished, verdict.refusal.is_none(), now.0 as i64, cx.moment());
        }
        // The store may have given it a slot.
        if request.hold != 0 && verdict.refusal.is_some() && finished.may_have_run {
            self.holds.let_go(request.follow_up(Command::Release), cx);
        }
        self.conclude(request, &reading, verdict, cx);
    }

    /// Hands a check's verdict to whoever sent it.
    #[inline]
    pub fn conclude(&mut self, request: &Request, reading: &Reading, verdict: Verdict, cx: &mut Context) {
        if request.hold != 0 && verdict.refusal.is_none() {
            self.holds.add(request, verdict.source == Source::Store, cx);
        }
        match request.sender {
            Sender::Caller if cx.answers.wants(request) => self.answer(request, reading, verdict, cx),
            Sender::Line => self.tried(request, reading, verdict, cx),
            _ if verdict.refusal.is_none() && matches!(request.command, Command::Acquire(..)) => {
                self.give_back(request, reading, verdict.source, cx)
            }
            _ => {}
        }
    }
}

//! Locks that a check cannot start by itself, since some of the key's count may still come back, or since it is a failure
//! that starts them.

use crate::clock::Millis;
use crate::command::{Command, Locking, OnRefusal, Request};
use crate::decision::{Cause, Reading};
use crate::engine::answers::Verdict;
use crate::engine::context::Context;
use crate::engine::record::Record;
use crate::policy::{Claim, PerTier};

impl Record {
    /// No lock starts while some of the key's count may still come back.
    #[inline(always)]
    pub(super) fn put_off_lock(&self, check: &mut Request) {
        if let Command::Acquire(_, on_refusal @ OnRefusal::Lock) = &mut check.command
            && (!self.provisional.is_empty() || self.has_share())
        {
            *on_refusal = OnRefusal::Nothing;
        }
    }

    /// Answers a caller. If its refusal should have started a lock and has not, a command is sent to start it.
    #[inline(always)]
    pub fn answer(&mut self, request: &Request, reading: &Reading, verdict: Verdict, cx: &mut Context) {
        if request.locking.is_provisional() && verdict.refusal.is_none() {
            self.admit_provisionally(request, reading);
        }
        let Some(span) = missed_lock(request, reading, verdict) else {
            return cx.answer(request, reading, verdict);
        };
        let claims = request.command.claims().into();
        self.provisional.lock = Some(Box::new(request.follow_up(Command::Lock(claims))));
        let locked_until = if self.start_lock(cx) { reading.at + span } else { Millis::ZERO };
        cx.answer(request, &Reading { locked_until, ..reading.clone() }, verdict);
    }

    /// The budget is spent when the next attempt cannot fit. Where attempts may differ, that is one of cost 1.
    fn admit_provisionally(&mut self, check: &Request, reading: &Reading) {
        self.provisional.admitted += 1;
        let most = if check.locking == Locking::OnFailure { u64::MAX } else { 1 };
        let next = |claim: &Claim| Claim { cost: claim.cost.min(most), ..*claim };
        let claims: PerTier<_> = check.command.claims().iter().map(next).collect();
        if reading.is_over_rate(check.policy(), &claims) {
            let lock =
                Request { job: None, locking: check.locking, ..check.follow_up(Command::Lock(claims)) };
            self.provisional.last_attempt = Some(Box::new(lock));
        }
    }

    pub fn confirm(&mut self, failure: Option<u64>, cx: &mut Context) {
        let provisional = &mut self.provisional;
        provisional.admitted = provisional.admitted.saturating_sub(1);
        let of_failure = provisional.last_attempt.take_if(|lock| Some(lock.serial) == failure);
        provisional.lock = of_failure.or(provisional.lock.take());
        self.start_lock(cx);
    }

    /// For a lock that the store has sent back. Attempts may have been admitted meanwhile, and it must wait for those too.
    pub(super) fn lock_later(&mut self, lock: Request, cx: &mut Context) {
        self.provisional.lock.get_or_insert_with(|| Box::new(lock));
        self.start_lock(cx);
    }

    fn start_lock(&mut self, cx: &mut Context) -> bool {
        if self.provisional.admitted > 0 {
            return false;
        }
        self.provisional.last_attempt = None;
        let Some(mut check) = self.provisional.lock.take() else { return false };
        // A share that was taken since the refusal must not count against the client.
        self.end_lease(cx);
        cx.stamp(&mut check);
        cx.remembered.outdate(&check);
        self.send(*check, cx);
        true
    }
}

/// The length of the lock that a caller's refusal calls for, if its check was not sent to start one.
#[inline]
pub(super) fn missed_lock(request: &Request, reading: &Reading, verdict: Verdict) -> Option<Millis> {
    let lockout = request.policy().automatic_lockout()?;
    let is_missed = matches!(verdict.refusal, Some(Cause::Rate(_) | Cause::Slot(_)))
        && request.locking.on_refusal() == OnRefusal::Lock
        && request.lockout().is_none()
        && reading.locked_until == Millis::ZERO
        && reading.is_over_rate(request.policy(), request.command.claims());
    is_missed.then(|| lockout.length_after(reading.lock_step))
}

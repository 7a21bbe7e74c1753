//! Starts and ends a key's lease, and gives back what is left of its shares. record/lease.rs sizes and spends them.

use crate::clock::Micros;
use crate::command::{Command, Reply, Request};
use crate::decision::{Reading, Source};
use crate::engine::answers::Verdict;
use crate::engine::context::Context;
use crate::engine::record::Record;
use crate::engine::record::lease::{Lease, Unused};
use crate::store::Finished;

impl Record {
    /// Whether this process holds units of the key, or is about to.
    #[inline]
    pub fn has_share(&self) -> bool {
        self.lease.as_ref().is_some_and(|lease| lease.asking().is_some() || lease.has_units())
    }

    /// Shows the lease what the store has said to a check, and starts one for a busy key. This process's own share must
    /// refuse nobody. So it is true if the share has admitted a refused check, or has gone back for the check to be sent again.
    #[inline]
    pub fn lease_takes_over(
        &mut self,
        request: &Request,
        allowed: bool,
        reading: &Reading,
        cx: &mut Context,
    ) -> bool {
        let now = cx.now.store;
        if (self.lease.is_none() && !request.limiter.leases)
            || !matches!(request.command, Command::Acquire(..))
        {
            return false;
        }
        let Some(lease) = self.lease.as_mut().filter(|_| !reading.is_locked()) else {
            self.end_lease(cx);
            if allowed
                && cx.sightings.is_busy(request.id, now)
                && (0..reading.usage.len())
                    .all(|tier| cx.remembered.last_reset(request, tier).serial < request.serial)
            {
                cx.sightings.leases += 1;
                self.lease = Some(Box::new(Lease::start(request, reading, cx)));
                self.review_lease(cx);
            }
            return false;
        };
        lease.learn(reading, now);
        if allowed || !lease.has_units() {
            return false;
        }
        if let Some(reading) = lease.spend(request, cx).cloned() {
            self.conclude(request, &reading, Verdict { source: Source::Lease, refusal: None }, cx);
            return true;
        }
        lease.pause(now);
        let unused = lease.give_up_share();
        self.return_units(unused, cx);
        // A waiter goes back into its queue if another has come before it meanwhile.
        if self.line.as_ref().is_some_and(|line| line.is_try_behind(request.serial)) {
            return false;
        }
        self.send(request.clone(), cx);
        true
    }

    pub fn take_share(&mut self, &Finished { request, outcome, .. }: &Finished, cx: &mut Context) {
        let lease = self.lease.as_mut().filter(|lease| lease.asking() == Some(request.serial));
        let unused = match (lease, outcome) {
            (Some(_), Ok(Reply::Share { reading, .. })) if reading.is_locked() => return self.end_lease(cx),
            (Some(lease), Ok(Reply::Share { units, reading })) => {
                lease.take_share(request, units, reading, cx.now.store)
            }
            (Some(lease), _) => return lease.miss_share(cx.now.store),
            // Its lease has ended meanwhile.
            (None, Ok(Reply::Share { units, reading })) => Some(Unused::new(request, units, reading.clone())),
            (None, _) => None,
        };
        self.return_units(unused, cx);
    }

    pub fn review_lease(&mut self, cx: &mut Context) {
        match self.lease.as_mut().filter(|lease| !lease.is_quiet(cx.now.store)) {
            Some(lease) => {
                let unused = lease.review(cx);
                self.return_units(unused, cx);
            }
            None => self.end_lease(cx),
        }
    }

    pub fn end_lease(&mut self, cx: &mut Context) {
        if let Some(mut lease) = self.lease.take() {
            cx.sightings.leases -= 1;
            cx.timers.set(lease.timer(), Micros::MAX);
            self.return_units(lease.give_up_share(), cx);
        }
    }

    fn return_units(&mut self, unused: Option<Unused>, cx: &mut Context) {
        if let Some(Unused { admission, reading }) = unused {
            self.give_back(&admission, &reading, Source::Store, cx);
        }
    }
}

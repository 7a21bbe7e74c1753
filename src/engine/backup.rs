//! What this process knows without a remote store, and how it answers when that store does not.

use super::output::Output;
use super::refusals::Refusals;
use super::{Answers, Source};
use crate::clock::Micros;
use crate::command::{Command, OnRefusal, OnStoreError, Reply, Request};
use crate::decision::Reading;
use crate::store::{Failure, Finished, LocalStore};

pub struct Backup {
    pub refusals: Refusals,
    /// Counts during an outage.
    pub local: Box<dyn LocalStore>,
}

impl Backup {
    #[inline]
    pub fn finish(
        &mut self,
        Finished { request, outcome, at }: Finished,
        now: Micros,
        out: &mut Output<impl Answers>,
    ) {
        let reply = match outcome {
            Ok(reply) => reply,
            Err(failure) => return self.stand_in(request, failure, now, out),
        };
        // This process's holds are kept here too, so that they still count in an outage.
        if request.hold != 0 && matches!(reply, Reply::Acquire { admitted: true, .. }) {
            self.mirror(&Request { command: Command::Renew, ..request.clone() }, now);
        }
        self.refusals.learn(request, &reply, at);
        out.reply(request, reply, Source::Store);
    }

    /// True if the request needs no trip to the store.
    #[inline]
    pub fn answer_early(&mut self, request: &Request, now: Micros, out: &mut Output<impl Answers>) -> bool {
        match &request.command {
            Command::Acquire(_, OnRefusal::SleepAgain) => {}
            Command::Acquire(..) => {
                return self
                    .refusals
                    .recent(request, now, |known| out.decide(request, false, known, Source::Cache));
            }
            Command::Settle(settlement) if settlement.receipt.local => {
                self.count_locally(request, now, out);
                return true;
            }
            Command::Reset { .. } | Command::Renew | Command::Release => self.mirror(request, now),
            Command::Peek(_) | Command::Settle(_) | Command::Block { .. } => {}
        }
        self.refusals.sent(request, now);
        false
    }

    /// Answers a request that the store did not.
    pub fn stand_in(
        &mut self,
        request: &Request,
        failure: Failure,
        now: Micros,
        out: &mut Output<impl Answers>,
    ) {
        self.refusals.failed(request);
        match request.command {
            Command::Acquire(..) | Command::Peek(_) => return self.check(request, failure, now, out),
            Command::Renew | Command::Release => {}
            // A refund is lost. A debt at least delays the checks that are counted here.
            Command::Settle(ref settlement) => {
                let mut debts = settlement.clone();
                if debts.keep_only_debts() {
                    self.mirror(&Request { command: Command::Settle(debts), ..request.clone() }, now);
                }
            }
            Command::Block { span, .. } => {
                self.refusals.block(request, span, now);
                self.mirror(request, now);
            }
            // Again, since the checks before it have only now been counted here.
            Command::Reset { .. } => self.mirror(request, now),
        }
        out.answers.changed(request, false);
    }

    fn check(&mut self, request: &Request, failure: Failure, now: Micros, out: &mut Output<impl Answers>) {
        if self.refusals.standing(request, now, |known| out.decide(request, false, known, Source::Cache)) {
            return;
        }
        match (failure, request.limiter.on_store_error) {
            (Failure::Overload, _) => out.uncounted(request, Source::Overload, now.millis()),
            (Failure::Outage, OnStoreError::Deny) => out.uncounted(request, Source::Outage, now.millis()),
            (Failure::Outage, OnStoreError::Allow) => {
                let reading = Reading::unused(request.policy(), now.millis());
                let fits = reading.admits(request.policy(), request.command.claims());
                out.decide(request, fits, &reading, Source::Outage);
            }
            (Failure::Outage, OnStoreError::Local) => self.count_locally(request, now, out),
        }
    }

    /// Runs a request on the local counters too, and answers nobody.
    fn mirror(&mut self, request: &Request, now: Micros) {
        self.local.run(request, now.millis(), &mut |_| ());
    }

    fn count_locally(&mut self, request: &Request, now: Micros, out: &mut Output<impl Answers>) {
        self.local.run(request, now.millis(), &mut |reply| out.reply(request, reply, Source::Outage));
    }
}

//! From a store's reply to a caller's answer.

use super::{Answers, Source};
use crate::clock::{Micros, Millis};
use crate::command::{Command, Reply, Request};
use crate::decision::{Figures, Reading};
use crate::stats::Counts;
use crate::store::Finished;

/// When a check that could not be counted should be tried again.
const RETRY_UNCOUNTED: Millis = Millis(1000);

pub struct Output<A> {
    pub answers: A,
    pub counts: Counts,
}

impl<A: Answers> Output<A> {
    #[inline]
    pub fn finish(&mut self, Finished { request, outcome, .. }: Finished, now: Micros) {
        match outcome {
            Ok(reply) => self.reply(request, reply, Source::Store),
            Err(_) => self.uncounted(request, Source::Outage, now.millis()),
        }
    }

    #[inline(always)]
    pub fn reply(&mut self, request: &Request, reply: Reply<&Reading>, source: Source) {
        match reply {
            Reply::Acquire { admitted: allowed, reading } | Reply::Peek { fits: allowed, reading } => {
                self.decide(request, allowed, reading, source);
            }
            Reply::Settle { returned, charged } => self.answers.changed(request, returned || charged),
            Reply::Block { .. } | Reply::Reset | Reply::Held => self.answers.changed(request, true),
        }
    }

    /// Refuses a check that nobody counted.
    pub fn uncounted(&mut self, request: &Request, source: Source, now: Millis) {
        let reading =
            Reading { locked_until: now + RETRY_UNCOUNTED, ..Reading::unused(request.policy(), now) };
        self.decide(request, false, &reading, source);
    }

    #[inline]
    pub fn decide(&mut self, request: &Request, allowed: bool, reading: &Reading, source: Source) {
        if let Command::Acquire(..) = request.command {
            self.counts.checks += 1;
            self.counts.refusals += u64::from(!allowed);
            self.counts.cache_hits += u64::from(source == Source::Cache);
            self.counts.outage_decisions += u64::from(source == Source::Outage);
            self.counts.overload_decisions += u64::from(source == Source::Overload);
        }
        let tiers = reading.tiers(request.policy(), request.command.claims());
        let figures = tiers.map(|(usage, terms)| match request.limiter.sees_past_locks {
            true => Figures { wait: reading.lock(), ..reading.unlocked_figures(usage, terms, true) },
            false if request.limiter.tells_refills => {
                Figures { refill: reading.refill(usage, terms), ..reading.figures(usage, terms, allowed) }
            }
            false => reading.figures(usage, terms, allowed),
        });
        self.answers.decided(request, allowed, source, reading.at, figures);
    }
}

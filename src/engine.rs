//! Answers every request: from the refusal cache, else from the store, else by `onStoreError`.
//!
//! An engine lives on its JS thread. Only the Redis store behind it has another.

use crate::clock::{Micros, Millis};
use crate::command::{Command, OnStoreError, Reply, Request};
use crate::decision::{Figures, Reading};
use crate::key::{Id, Subject};
use crate::policy::PerTier;
use crate::refusals::Refusals;
use crate::stats::{Counts, Stats};
use crate::store::{Event, Failure, Finished, LocalStore, Store};
use crate::table::{Entry, Table};

/// Requests that may wait for a remote store at once. It is more than Redis answers within the default timeout.
pub const MAX_PENDING: usize = 100_000;
/// When a check that could not be counted should be tried again.
const RETRY_UNCOUNTED: Millis = Millis(1000);
/// Resets are remembered so that they void the receipts from before them.
const MAX_RESETS: usize = 50_000;
const RESETS_KEPT_FOR: Millis = Millis(3_600_000);

/// Who decided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Store,
    Cache,
    Outage,
    Overload,
}

impl Source {
    pub const ALL: [Self; 4] = [Self::Store, Self::Cache, Self::Outage, Self::Overload];
}

/// Where answers go.
pub trait Answers {
    /// For an acquire or a peek. An admission's receipt is its costs, each of which ends at `at` plus its
    /// tier's `reset`.
    fn decided(
        &mut self,
        request: &Request,
        allowed: bool,
        source: Source,
        at: Millis,
        tiers: impl Iterator<Item = Figures>,
    );
    /// For a settlement, a block or a reset: whether it changed anything in the store.
    fn changed(&mut self, request: &Request, changed: bool);
}

pub struct Engine<A> {
    store: Box<dyn Store>,
    /// `None` for a store in this process, which cannot fail and is as quick as a cache.
    backup: Option<Backup>,
    resets: Table<Reset>,
    /// The number of the reset that cleared every client.
    cleared: u64,
    pending: usize,
    out: Output<A>,
    events: Vec<Event>,
}

/// What this process knows without a remote store.
struct Backup {
    refusals: Refusals,
    /// Counts during an outage.
    local: Box<dyn LocalStore>,
}

struct Output<A> {
    answers: A,
    counts: Counts,
}

struct Reset {
    number: u64,
    expires: Millis,
}

impl Entry for Reset {
    fn expires(&self) -> Millis {
        self.expires
    }
}

impl<A: Answers> Engine<A> {
    /// A store that can fail needs a `local` one to stand in for it.
    pub fn new(store: Box<dyn Store>, local: Option<Box<dyn LocalStore>>, answers: A) -> Self {
        Self {
            store,
            backup: local.map(|local| Backup { refusals: Refusals::new(), local }),
            resets: Table::new(MAX_RESETS),
            cleared: 0,
            pending: 0,
            out: Output { answers, counts: Counts::default() },
            events: Vec::new(),
        }
    }

    pub fn answers(&mut self) -> &mut A {
        &mut self.out.answers
    }

    pub fn events(&mut self) -> &mut Vec<Event> {
        &mut self.events
    }

    /// Requests that wait for the store.
    pub fn pending(&self) -> usize {
        self.pending
    }

    /// Answers the request now, or holds it for the next `exchange`.
    #[inline]
    pub fn submit(&mut self, mut request: Request, subject: Subject, now: Micros) {
        if self.is_voided(&mut request, now.millis()) {
            return self.out.answers.changed(&request, false);
        }
        let Some(backup) = &mut self.backup else {
            return self.store.submit(request, now, &mut |finished| self.out.finish(finished, now));
        };
        if backup.answer_early(&request, now, &mut self.out) {
            return;
        }
        if self.pending >= MAX_PENDING {
            return backup.stand_in(&request, Failure::Overload, now, &mut self.out);
        }
        request.client = self.store.client(request.id, subject);
        self.pending += 1;
        self.store.submit(request, now, &mut |finished| {
            self.pending -= 1;
            backup.finish(finished, now, &mut self.out);
        });
    }

    /// Hands the store what is held for it, and answers what it has finished.
    pub fn exchange(&mut self, now: Micros) {
        self.store.exchange(now, &mut self.events, &mut |finished| {
            self.pending -= 1;
            match &mut self.backup {
                Some(backup) => backup.finish(finished, now, &mut self.out),
                None => self.out.finish(finished, now),
            }
        });
        if let Some(backup) = &mut self.backup {
            backup.local.take_events(&mut self.events);
        }
    }

    /// Forgets all that this process holds, as the reset with this number.
    pub fn clear(&mut self, number: u64) {
        self.cleared = number;
        self.store.forget();
        if let Some(backup) = &mut self.backup {
            backup.local.forget();
            backup.refusals.forget();
        }
    }

    /// Notes a reset. A settlement gives back nothing that a reset has wiped, since that would free someone else's
    /// charge. True if it then has nothing left to do.
    #[inline]
    fn is_voided(&mut self, request: &mut Request, now: Millis) -> bool {
        let ids = |request: &Request, with_client: bool| -> PerTier<Id> {
            request.part_ids().chain(with_client.then_some(request.id)).collect()
        };
        match &request.command {
            Command::Settle(settlement) => {
                let earlier = settlement.receipt.resets;
                let is_reset =
                    |id| self.resets.update(id, now, |reset| reset.number > earlier).unwrap_or(false);
                let is_wiped = self.cleared > earlier || ids(request, true).into_iter().any(is_reset);
                let Command::Settle(settlement) = &mut request.command else { return false };
                is_wiped && !settlement.keep_only_debts()
            }
            &Command::Reset { number } => {
                for id in ids(request, request.parts.is_none()) {
                    self.resets.remove(id);
                    self.resets.insert(id, Reset { number, expires: now + RESETS_KEPT_FOR }, now);
                }
                false
            }
            Command::Acquire(..)
            | Command::Peek(_)
            | Command::Block { .. }
            | Command::Renew
            | Command::Release => false,
        }
    }

    #[cfg(test)]
    pub fn is_bounded(&self) -> bool {
        let refusals = self.backup.as_ref().is_none_or(|backup| backup.refusals.is_bounded_by(self.pending));
        refusals && self.pending <= MAX_PENDING && self.resets.len() <= MAX_RESETS
    }

    pub fn stats(&self) -> Stats {
        let mut traffic = self.store.traffic();
        traffic.local_keys += self.backup.as_ref().map_or(0, |backup| backup.local.traffic().local_keys);
        Stats { counts: self.out.counts, traffic, pending: self.pending }
    }
}

impl Backup {
    #[inline]
    fn finish(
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
            self.local.run(
                &Request { command: Command::Renew, ..request.clone() },
                now.millis(),
                &mut |_| (),
            );
        }
        self.refusals.learn(request, &reply, at);
        out.reply(request, reply, Source::Store);
    }

    /// True if the request needs no trip to the store.
    #[inline]
    fn answer_early(&mut self, request: &Request, now: Micros, out: &mut Output<impl Answers>) -> bool {
        match &request.command {
            Command::Acquire(..) => {
                return self
                    .refusals
                    .recent(request, now, |known| out.decide(request, false, known, Source::Cache));
            }
            Command::Settle(settlement) if settlement.receipt.local => {
                self.count_locally(request, now, out);
                return true;
            }
            Command::Reset { .. } | Command::Renew | Command::Release => {
                self.local.run(request, now.millis(), &mut |_| ())
            }
            Command::Peek(_) | Command::Settle(_) | Command::Block { .. } => {}
        }
        self.refusals.sent(request, now);
        false
    }

    /// Answers a request that the store did not.
    fn stand_in(&mut self, request: &Request, failure: Failure, now: Micros, out: &mut Output<impl Answers>) {
        self.refusals.failed(request);
        match request.command {
            Command::Acquire(..) | Command::Peek(_) => return self.check(request, failure, now, out),
            Command::Renew | Command::Release => {}
            // A refund is lost. A debt at least delays the checks that are counted here.
            Command::Settle(ref settlement) => {
                let mut debts = settlement.clone();
                if debts.keep_only_debts() {
                    self.local.run(
                        &Request { command: Command::Settle(debts), ..request.clone() },
                        now.millis(),
                        &mut |_| (),
                    );
                }
            }
            Command::Block { span, .. } => {
                self.refusals.block(request, span, now);
                self.local.run(request, now.millis(), &mut |_| ());
            }
            // Again, since the checks before it have only now been counted here.
            Command::Reset { .. } => self.local.run(request, now.millis(), &mut |_| ()),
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

    fn count_locally(&mut self, request: &Request, now: Micros, out: &mut Output<impl Answers>) {
        self.local.run(request, now.millis(), &mut |reply| out.reply(request, reply, Source::Outage));
    }
}

impl<A: Answers> Output<A> {
    #[inline]
    fn finish(&mut self, Finished { request, outcome, .. }: Finished, now: Micros) {
        match outcome {
            Ok(reply) => self.reply(request, reply, Source::Store),
            Err(_) => self.uncounted(request, Source::Outage, now.millis()),
        }
    }

    #[inline]
    fn reply(&mut self, request: &Request, reply: Reply<&Reading>, source: Source) {
        match reply {
            Reply::Acquire { admitted: allowed, reading } | Reply::Peek { fits: allowed, reading } => {
                self.decide(request, allowed, reading, source);
            }
            Reply::Settle { returned, charged } => self.answers.changed(request, returned || charged),
            Reply::Block { .. } | Reply::Reset | Reply::Held => self.answers.changed(request, true),
        }
    }

    /// Refuses a check that nobody counted.
    fn uncounted(&mut self, request: &Request, source: Source, now: Millis) {
        let reading =
            Reading { locked_until: now + RETRY_UNCOUNTED, ..Reading::unused(request.policy(), now) };
        self.decide(request, false, &reading, source);
    }

    #[inline]
    fn decide(&mut self, request: &Request, allowed: bool, reading: &Reading, source: Source) {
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

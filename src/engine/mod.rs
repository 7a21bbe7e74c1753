//! Answers every request: from a lease or the refusal cache, else from the store, else by `onStoreError`.
//!
//! An engine lives on its JS thread. Only the Redis store behind it has another.

mod backup;
pub mod leases;
mod output;
mod refusals;
mod resets;

use crate::clock::{Micros, Millis};
use crate::command::{Command, OnRefusal, Reply, Request};
use crate::decision::Figures;
use crate::key::Subject;
use crate::stats::{Counts, Stats};
use crate::store::{Event, Failure, Finished, LocalStore, Store};
use backup::Backup;
use leases::Leases;
use output::Output;
use refusals::Refusals;
use resets::Resets;

/// Requests that may wait for a remote store at once. It is more than Redis answers within the default timeout.
pub const MAX_PENDING: usize = 100_000;

/// Who decided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Store,
    Cache,
    Outage,
    Overload,
    Lease,
}

impl Source {
    pub const ALL: [Self; 5] = [Self::Store, Self::Cache, Self::Outage, Self::Overload, Self::Lease];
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
    /// For any other command: whether it changed anything in the store.
    fn changed(&mut self, request: &Request, changed: bool);
}

pub struct Engine<A> {
    store: Box<dyn Store>,
    /// `None` for a store in this process, which cannot fail and is as quick as a cache or a lease.
    backup: Option<Backup>,
    leases: Leases,
    resets: Resets,
    pending: usize,
    out: Output<A>,
    events: Vec<Event>,
}

impl<A: Answers> Engine<A> {
    /// A store that can fail needs a `local` one to stand in for it.
    pub fn new(store: Box<dyn Store>, local: Option<Box<dyn LocalStore>>, answers: A) -> Self {
        Self {
            store,
            backup: local.map(|local| Backup { refusals: Refusals::new(), local }),
            leases: Leases::default(),
            resets: Resets::new(),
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

    /// While it has, `exchange` must be called every [`leases::SWEEP_EVERY`].
    pub fn has_leases(&self) -> bool {
        !self.leases.is_empty()
    }

    /// False for a check that can only wait for the next `exchange`. Any `now` will do for it, which saves reading a
    /// clock.
    #[inline]
    pub fn needs_time(&self, request: &Request) -> bool {
        let is_plain_check = matches!(request.command, Command::Acquire(..)) && !request.limiter.leases;
        !(is_plain_check
            && self.pending < MAX_PENDING
            && self.backup.as_ref().is_some_and(|backup| backup.refusals.is_empty()))
    }

    /// Answers the request within the call if it can. Otherwise it waits for the next `exchange`.
    #[inline]
    pub fn submit(&mut self, request: &mut Request, subject: Subject, now: Micros) {
        match &request.command {
            Command::Acquire(..) if !request.limiter.leases => {}
            Command::Acquire(claims, _) => {
                if self.leases.admit(request, claims, self.resets.latest, now, &mut self.out) {
                    return self.keep_up(now);
                }
                // A refusal that this process's own share causes must lock nobody out.
                if let Command::Acquire(_, on_refusal @ OnRefusal::Lock) = &mut request.command
                    && self.leases.has_units(request.id)
                {
                    *on_refusal = OnRefusal::Nothing;
                }
            }
            command => {
                if matches!(command, Command::Reset { .. } | Command::Block { .. }) {
                    self.leases.end(request.id);
                }
                if self.resets.voids(request, now.millis()) {
                    return self.out.answers.changed(request, false);
                }
            }
        }
        let Some(backup) = &mut self.backup else {
            self.store.submit(request, now, &mut |finished| self.out.finish(finished, now));
            return self.keep_up(now);
        };
        if backup.answer_early(request, now, &mut self.out) {
            return self.keep_up(now);
        }
        if self.pending >= MAX_PENDING {
            return backup.stand_in(request, Failure::Overload, now, &mut self.out);
        }
        request.client = self.store.client(request.id, subject);
        if request.limiter.leases && matches!(request.command, Command::Acquire(..)) {
            self.leases.notice(request, self.resets.latest, now);
        }
        self.send(request, now);
    }

    /// A caller that is answered at once may not let the event loop turn, so shares and replies must not wait for that.
    #[inline]
    fn keep_up(&mut self, now: Micros) {
        if !self.leases.outbox.is_empty() || self.store.has_news() {
            self.exchange(now);
        }
    }

    /// Hands the store what is held for it, and answers what it has finished.
    pub fn exchange(&mut self, now: Micros) {
        self.leases.sweep(self.resets.latest, now);
        loop {
            for mut request in std::mem::take(&mut self.leases.outbox) {
                if let Some(backup) = &mut self.backup
                    && !self.resets.voids(&mut request, now.millis())
                {
                    backup.refusals.sent(&request, now);
                    self.send(&request, now);
                }
            }
            self.store.exchange(now, &mut self.events, &mut |finished| {
                self.pending -= 1;
                finish(finished, &mut self.backup, &mut self.leases, self.resets.latest, now, &mut self.out);
            });
            if self.leases.outbox.is_empty() {
                break;
            }
        }
        if let Some(backup) = &mut self.backup {
            backup.local.take_events(&mut self.events);
        }
    }

    #[inline]
    fn send(&mut self, request: &Request, now: Micros) {
        self.pending += 1;
        self.store.submit(request, now, &mut |finished| {
            self.pending -= 1;
            finish(finished, &mut self.backup, &mut self.leases, self.resets.latest, now, &mut self.out);
        });
    }

    /// The next `exchange` gives back what is left of every share.
    pub fn end_leases(&mut self) {
        self.leases.end_all();
    }

    /// Forgets all that this process holds, as the reset with this number.
    pub fn clear(&mut self, number: u64) {
        self.resets.clear(number);
        self.leases.end_all();
        self.store.forget();
        if let Some(backup) = &mut self.backup {
            backup.local.forget();
            backup.refusals.forget();
        }
    }

    #[cfg(test)]
    pub fn is_bounded(&self) -> bool {
        self.backup.as_ref().is_none_or(|backup| backup.refusals.is_bounded_by(self.pending))
            && self.pending <= 2 * MAX_PENDING
    }

    pub fn stats(&self) -> Stats {
        let mut traffic = self.store.traffic();
        traffic.local_keys += self.backup.as_ref().map_or(0, |backup| backup.local.traffic().local_keys);
        Stats { counts: self.out.counts, traffic, pending: self.pending }
    }
}

#[inline]
fn finish(
    finished: Finished,
    backup: &mut Option<Backup>,
    leases: &mut Leases,
    resets: u64,
    now: Micros,
    out: &mut Output<impl Answers>,
) {
    let Some(backup) = backup else { return out.finish(finished, now) };
    let request = finished.request;
    if leases::is_own(request.ticket) {
        leases.receive(&finished, now);
        return match finished.outcome {
            Ok(reply @ Reply::Settle { .. }) => backup.refusals.learn(request, &reply, finished.at),
            _ => backup.refusals.failed(request),
        };
    }
    if let Ok(Reply::Acquire { admitted, reading }) = finished.outcome
        && !leases.is_empty()
    {
        leases.learn(request, reading);
        // A share may have come while the check was out, with the very units that Redis lacked.
        if !admitted
            && request.limiter.leases
            && leases.admit(request, request.command.claims(), resets, now, out)
        {
            return;
        }
    }
    backup.finish(finished, now, out);
}

//! No slot is given twice, each hold is renewed while its work goes on, and each is released afterwards.

use super::ledger::Counter;
use super::{Answer, Oracle, SLOP};
use crate::clock::{Micros, Millis};
use crate::command::{Command, Request};
use crate::decision::Source;
use std::collections::{BTreeMap, HashMap};

#[derive(Default)]
pub struct Holds {
    /// By cap and hold: until when its process has been told that it stands.
    promised: HashMap<Counter, HashMap<u64, Micros>>,
    wiped_at: Micros,
    /// By process and cap: the holds that its callers have, and by when each must next be renewed.
    owned: HashMap<(usize, Counter), BTreeMap<u64, Micros>>,
    /// By hold: the job that wrote it, if no release has run since.
    written: BTreeMap<u64, usize>,
    /// By hold: the latest job that was to release it.
    releases: HashMap<u64, usize>,
}

pub fn caps(request: &Request) -> impl Iterator<Item = Counter> {
    Counter::all(request).filter(|counter| request.policy().tiers[counter.place].is_concurrent())
}

fn ttl(request: &Request, cap: Counter) -> Millis {
    request.policy().tiers[cap.place].window
}

impl Holds {
    pub fn wipe(&mut self, now: Micros) {
        (self.promised, self.wiped_at) = (HashMap::new(), now);
    }

    pub fn stalled(&mut self, process: usize, span: Micros) {
        let owned = self.owned.iter_mut().filter(|(of, _)| of.0 == process);
        owned.flat_map(|(_, holds)| holds.values_mut()).for_each(|due| *due += span);
    }

    /// Whether a caller has the request's hold.
    pub fn is_owned(&self, process: usize, request: &Request) -> bool {
        caps(request)
            .any(|cap| self.owned.get(&(process, cap)).is_some_and(|owned| owned.contains_key(&request.hold)))
    }

    pub fn count(&self, process: usize, cap: Counter) -> u64 {
        self.owned.get(&(process, cap)).map_or(0, |holds| holds.len() as u64)
    }
}

impl Oracle {
    fn renewal_due(&self, request: &Request, cap: Counter) -> Micros {
        self.now + ttl(request, cap).micros() / 3 + self.timeout + SLOP
    }

    pub(super) fn hold_given(&mut self, answer: &Answer) {
        let record = &self.records[answer.ticket];
        for cap in caps(&record.request) {
            let (max, due) =
                (record.request.command.claims()[cap.place].max, self.renewal_due(&record.request, cap));
            // Even a Redis that has lost its data lets no one process pass a cap of the whole key.
            let is_within = self.holds.count(record.process, cap) < max || cap.part.is_some();
            require!(
                7,
                is_within || answer.source != Some(Source::Store),
                "{} passes its own cap",
                self.describe(answer.ticket)
            );
            self.holds.owned.entry((record.process, cap)).or_default().insert(answer.hold, due);
        }
    }

    /// For a renewal or a release, from a caller or to the store.
    pub(super) fn hold_touched(&mut self, process: usize, request: &Request) {
        for cap in caps(request) {
            let next = self.renewal_due(request, cap);
            let owned = self.holds.owned.entry((process, cap)).or_default();
            let due = owned.remove(&request.hold);
            require!(7, due.is_none_or(|due| self.now <= due), "hold {} is renewed too late", request.hold);
            match request.command {
                Command::Renew => owned.extend(due.map(|_| (request.hold, next))),
                _ => _ = self.holds.promised.entry(cap).or_default().remove(&request.hold),
            }
        }
    }

    pub(super) fn release_submitted(&mut self, number: usize) {
        let job = &self.jobs[number];
        require!(
            7,
            !self.holds.is_owned(job.process, &job.request),
            "job {number} releases a hold whose work goes on"
        );
        self.holds.releases.insert(job.request.hold, number);
    }

    /// A server has admitted a check, or run a renewal or a release.
    pub(super) fn hold_ran(&mut self, number: usize) {
        let request = &self.jobs[number].request;
        match request.command {
            Command::Release => self.holds.written.remove(&request.hold),
            _ => self.holds.written.insert(request.hold, number),
        };
        for (cap, claim) in
            caps(request).filter_map(|cap| Some((cap, request.command.claims().get(cap.place)?)))
        {
            let promised = self.holds.promised.entry(cap).or_default();
            promised.retain(|_, until| *until > self.now);
            require!(7, (promised.len() as u64) < claim.max, "job {number} takes a slot too many");
        }
    }

    /// The reply to an admission or a renewal has come.
    pub(super) fn hold_confirmed(&mut self, number: usize) {
        let job = &self.jobs[number];
        if job.submitted_at > self.holds.wiped_at && !self.holds.releases.contains_key(&job.request.hold) {
            for cap in caps(&job.request) {
                let until = job.submitted_at + (ttl(&job.request, cap) - Millis(1)).micros();
                self.holds.promised.entry(cap).or_default().insert(job.request.hold, until);
            }
        }
    }

    /// A slot may be left to its `ttl` only if its process died, if its release failed for all that time, or if a job
    /// whose reply was lost ran after the release.
    pub(super) fn require_no_slot_taken(&self) {
        for (hold, &number) in &self.holds.written {
            let (job, release) =
                (&self.jobs[number], self.holds.releases.get(hold).map(|&job| &self.jobs[job]));
            let lapsed_at = job.submitted_at + job.request.policy().ttls().min().unwrap_or_default().micros();
            let is_excused = release.is_some_and(|release| match release.outcome {
                Some(Ok(())) => job.outcome != Some(Ok(())),
                _ => release.finished_at >= lapsed_at,
            });
            require!(
                12,
                is_excused || self.processes[job.process].is_dead,
                "the slot that job {number} wrote is never released"
            );
        }
    }
}

//! No slot is given twice, each hold is renewed while its work goes on, and each is released afterwards.

use super::counts::{CounterId, Reached};
use super::{Answered, Asked, ByCounter, Oracle, SLOP, Trip};
use crate::algorithm::Terms;
use crate::clock::{Micros, Millis};
use crate::command::{Command, Request};
use crate::decision::Source;
use hashbrown::HashMap;

#[derive(Default)]
pub struct Slots {
    /// By cap and hold: the job whose reply confirmed the hold to its process.
    promised: HashMap<CounterId, HashMap<u64, usize>>,
    /// By key: the holds that its callers have, and by when each must next be renewed.
    owned: ByCounter<HashMap<u64, Micros>>,
    /// By hold: the job that wrote it, if no release has run since.
    written: HashMap<u64, usize>,
    /// By hold: the latest job that was to release it.
    releases: HashMap<u64, usize>,
}

fn ttl(request: &Request) -> Millis {
    request.policy().ttls().min().unwrap_or_default()
}

impl Slots {
    pub fn stalled(&mut self, process: usize, span: Micros) {
        let owned = self.owned.iter_mut().filter(|(of, _)| of.0 == process);
        owned.flat_map(|(_, holds)| holds.values_mut()).for_each(|due| *due += span);
    }

    /// It requires that the hold was renewed in time. False if no caller has it.
    fn take(&mut self, of: (usize, CounterId), hold: u64, now: Micros) -> bool {
        let due = self.owned.get_mut(&of).and_then(|owned| owned.remove(&hold));
        require!(7, due.is_none_or(|due| now <= due), "hold {hold:x} is renewed too late");
        due.is_some()
    }
}

impl Oracle {
    fn own_hold(&mut self, of: (usize, CounterId), hold: u64, ttl: Millis) {
        self.holds
            .owned
            .entry(of)
            .or_default()
            .insert(hold, self.now + ttl.micros() / 3 + self.timeout + SLOP);
    }

    /// Whether this process's own holds fill a cap of the whole key. Even a Redis that has lost its data lets none past that.
    pub(super) fn has_filled_a_cap(&self, process: usize, reached: &Reached, terms: &[Terms]) -> bool {
        let own = self.holds.owned.get(&(process, reached.key)).map_or(0, |owned| owned.len() as u64);
        let is_full = |(&counter, terms): (&CounterId, &Terms)| {
            self.counts.get(counter).is_cap() && !self.counts.get(counter).is_part && own >= terms.max
        };
        reached.tiers.iter().zip(terms).any(is_full)
    }

    pub(super) fn hold_given(&mut self, answer: &Answered) {
        let Asked { process, request, reached, .. } = &self.commands[answer.ticket];
        let is_within =
            answer.source != Some(Source::Store) || !self.has_filled_a_cap(*process, reached, &answer.terms);
        require!(7, is_within, "{} passes its own cap", self.describe(answer.ticket));
        for (_, cap) in reached.caps(request) {
            self.outages[*process].counts.edit(cap).keep(answer.hold, self.now.millis());
        }
        self.own_hold((*process, reached.key), answer.hold, ttl(request));
    }

    /// A caller's work has ended. The slot is free in its process at once.
    pub(super) fn hold_released(&mut self, ticket: usize) {
        let Asked { process, request, reached, .. } = &self.commands[ticket];
        self.holds.take((*process, reached.key), request.hold, self.now);
        self.outages[*process].counts.change(reached, request, self.now.millis());
    }

    /// For a renewal or a release.
    pub(super) fn hold_submitted(&mut self, number: usize) {
        let Trip { process, request, reached, .. } = &self.jobs[number];
        let is_owned = self.holds.take((*process, reached.key), request.hold, self.now);
        if request.command == Command::Release {
            require!(7, !is_owned, "job {number} releases a hold whose work goes on");
            self.holds.releases.insert(request.hold, number);
        } else if is_owned {
            self.own_hold((*process, reached.key), request.hold, ttl(request));
        }
    }

    /// A server has admitted a check, or run a renewal or a release.
    pub(super) fn hold_ran(&mut self, number: usize) {
        let Trip { request, reached, .. } = &self.jobs[number];
        match request.command {
            Command::Release => self.holds.written.remove(&request.hold),
            _ => self.holds.written.insert(request.hold, number),
        };
        for (place, cap) in reached.caps(request).filter(|_| request.command.is_check()) {
            let mut promised = self.holds.promised.remove(&cap).unwrap_or_default();
            promised.retain(|hold, job| {
                let Trip { submitted_at, request, .. } = &self.jobs[*job];
                self.now < *submitted_at + (ttl(request) - Millis(1)).micros()
                    && !self.holds.releases.contains_key(hold)
                    && !self.has_lost(cap, *submitted_at)
            });
            require!(
                7,
                (promised.len() as u64) < request.terms(place).max,
                "job {number} takes a slot too many"
            );
            self.holds.promised.insert(cap, promised);
        }
    }

    /// The reply to an admission or a renewal has come.
    pub(super) fn hold_confirmed(&mut self, number: usize) {
        let Trip { request, reached, .. } = &self.jobs[number];
        for (_, cap) in reached.caps(request) {
            self.holds.promised.entry(cap).or_default().insert(request.hold, number);
        }
    }

    /// A slot may be left to its `ttl` only if its process died, if its release failed for all that time, or if a job
    /// whose reply was lost ran after the release.
    pub(super) fn require_no_slot_taken(&mut self) {
        for (hold, &number) in &self.holds.written {
            let (job, release) =
                (&self.jobs[number], self.holds.releases.get(hold).map(|&job| &self.jobs[job]));
            let is_excused = release.is_some_and(|release| match release.outcome {
                Some(Ok(())) => job.outcome != Some(Ok(())),
                _ => release.finished_at >= job.submitted_at + ttl(&job.request).micros(),
            });
            self.focus = job.request.client_id();
            require!(
                12,
                is_excused || self.processes[job.process].is_dead,
                "job {number}'s slot is never released"
            );
        }
    }
}

//! A wait ends on time, the first to come is served first, and a line never stops asking.

use super::ledger::Counter;
use super::{Answer, Oracle, SECOND, SLOP};
use crate::clock::Micros;
use crate::command::{Command, OnRefusal};
use crate::decision::Cause;
use crate::key::Id;
use std::collections::{BTreeMap, HashMap};

/// A place lasts this long after its process last asked, and two round trips more.
const PLACE_LASTS: Micros = Micros(1_250_000);

struct Waiter {
    deadline: Micros,
    /// How many of its jobs were submitted after that.
    late_jobs: usize,
    has_left: bool,
    /// Its own part may have held it up, so those of other parts may pass it.
    may_be_passed: bool,
    /// The latest time at which it stood behind another, or was refused for another's turn.
    behind_until: Micros,
}

/// One process's waiters for one key, by ticket.
#[derive(Default)]
struct Line {
    waiters: BTreeMap<usize, Waiter>,
    /// When it last did anything, moved on by any stall since.
    active_at: Micros,
}

/// One process's tries for one key.
#[derive(Default)]
struct Tries {
    in_flight: usize,
    ended_at: Micros,
    /// For each tier: the costs of all who have waited since there was last no line and no try.
    costs: [u64; 4],
}

#[derive(Default)]
pub struct Waiters {
    /// By key and process.
    tries: HashMap<(Id, usize), Tries>,
    /// By key and process. None is empty.
    lines: BTreeMap<(Id, usize), Line>,
    /// By key and process: when a server last ran a job that may have written its place.
    placed_at: HashMap<Id, BTreeMap<usize, Micros>>,
    /// By key and process: when a server last kept room from it.
    kept_at: HashMap<(Id, usize), Micros>,
}

impl Waiters {
    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    pub fn stalled(&mut self, process: usize, span: Micros) {
        self.lines.iter_mut().filter(|(of, _)| of.1 == process).for_each(|(_, line)| line.active_at += span);
    }

    pub fn died(&mut self, process: usize) {
        self.lines.retain(|of, _| of.1 != process);
    }
}

/// A waiter who cannot be served in time has a last try, or a peek.
fn is_last(command: &Command) -> bool {
    !matches!(command, Command::Acquire(_, OnRefusal::TakePlace(turn)) if turn.stays)
}

impl Oracle {
    fn line_of(&self, ticket: usize) -> (Id, usize) {
        (self.records[ticket].request.id, self.records[ticket].process)
    }

    fn waiter(&mut self, ticket: usize) -> Option<&mut Waiter> {
        self.waiters.lines.get_mut(&self.line_of(ticket))?.waiters.get_mut(&ticket)
    }

    pub(super) fn waiting(&self) -> impl Iterator<Item = usize> {
        self.waiters.lines.values().flat_map(|line| line.waiters.keys().copied())
    }

    pub(super) fn join_line(&mut self, ticket: usize, timeout: Micros) {
        let (request, of) = (&self.records[ticket].request, self.line_of(ticket));
        let is_part_full = self.knowledge.has_full_part(of.1, request);
        let tries = self.waiters.tries.entry(of).or_default();
        if tries.in_flight == 0 && !self.waiters.lines.contains_key(&of) {
            tries.costs.fill(0);
        }
        tries.costs.iter_mut().zip(request.command.claims()).for_each(|(sum, claim)| *sum += claim.cost);
        let line =
            self.waiters.lines.entry(of).or_insert_with(|| Line { active_at: self.now, ..Line::default() });
        let has_same_part = |other: &usize| self.records[*other].request.parts == request.parts;
        let may_be_passed =
            request.parts.is_some() && (is_part_full || line.waiters.keys().rev().any(has_same_part));
        let (deadline, behind_until) = (self.now.saturating_add(timeout), Micros::ZERO);
        line.waiters
            .insert(ticket, Waiter { deadline, late_jobs: 0, has_left: false, may_be_passed, behind_until });
    }

    /// Returns its key.
    pub fn left(&mut self, ticket: usize) -> Id {
        self.waiter(ticket).into_iter().for_each(|waiter| waiter.has_left = true);
        self.line_of(ticket).0
    }

    pub(super) fn waiter_tried(&mut self, ticket: usize, goes_again: bool) {
        let (now, of) = (self.now, self.line_of(ticket));
        self.waiters.lines.entry(of).and_modify(|line| line.active_at = now);
        self.waiters.tries.entry(of).or_default().in_flight += 1;
        let Some(waiter) = self.waiter(ticket) else {
            return require!(11, goes_again, "{} is tried after its end", self.describe(ticket));
        };
        waiter.late_jobs += usize::from(now > waiter.deadline && !goes_again);
        require!(
            11,
            waiter.late_jobs <= 1,
            "{} makes a second trip after its timeout",
            self.describe(ticket)
        );
    }

    /// A server has run a job that takes turns. If it refused a check that had room, another process must have a place.
    pub(super) fn turn_taken(&mut self, number: usize, is_kept: bool) {
        let (job, now) = (&self.jobs[number], self.now);
        let places = self.waiters.placed_at.entry(job.request.id).or_default();
        places.insert(job.process, now);
        let lasts = PLACE_LASTS + self.longest_wait * 2;
        let is_deserved =
            !is_kept || places.iter().any(|(other, at)| *other != job.process && now <= *at + lasts);
        require!(10, is_deserved, "job {number} is refused for the turn of nobody");
        if is_kept {
            self.waiters.kept_at.insert((job.request.id, job.process), now);
        }
    }

    pub(super) fn waiter_job_finished(&mut self, number: usize, ticket: usize) {
        let (job, now) = (&self.jobs[number], self.now);
        let is_part_full = match job.run.as_ref().filter(|_| job.outcome == Some(Ok(()))) {
            Some(run) => {
                let tiers = Counter::all(&job.request).zip(&run.meters).zip(job.request.command.claims());
                run.is_kept
                    || tiers
                        .into_iter()
                        .any(|((of, meter), claim)| of.part.is_some() && !meter.fits(claim.cost, run.at))
            }
            None => true,
        };
        self.waiters.lines.entry(self.line_of(ticket)).and_modify(|line| line.active_at = now);
        let tries = self.waiters.tries.entry(self.line_of(ticket)).or_default();
        (tries.in_flight, tries.ended_at) = (tries.in_flight - 1, now);
        self.waiter(ticket).into_iter().for_each(|waiter| waiter.may_be_passed |= is_part_full);
    }

    /// What this process may have admitted for a key without telling anyone yet. A waiter's admission is kept back until the
    /// earlier tries have ended, so it is the costs of the waiters behind a try that is on its way.
    pub(super) fn kept_back(&self, process: usize, key: Id, tier: usize) -> u64 {
        let tries = self.waiters.tries.get(&(key, process));
        tries
            .filter(|tries| tries.in_flight > 0 || tries.ended_at == self.now)
            .map_or(0, |tries| tries.costs[tier])
    }

    /// Whether another process's turn has lately held up a waiter of this one's key.
    pub(super) fn has_met_a_turn(&self, ticket: usize) -> bool {
        let kept_at = self.waiters.kept_at.get(&self.line_of(ticket));
        kept_at.is_some_and(|at| self.now <= *at + SECOND + self.longest_wait)
    }

    /// Returns whether it has stood behind another waiter within the last second, or since its time was up.
    pub(super) fn judge_wait(&mut self, answer: &Answer) -> bool {
        let (ticket, now, of) = (answer.ticket, self.now, self.line_of(answer.ticket));
        let line = self.waiters.lines.get_mut(&of).expect("it waits");
        let waiter = line.waiters.remove(&ticket).expect("it waits");
        line.active_at = line.active_at.max(now);
        // Whoever is next has stood behind it until now, and hands that on in turn.
        if let Some((_, next)) = line.waiters.range_mut(ticket..).next() {
            next.behind_until = now;
        }
        let (line, name) = (&self.waiters.lines[&of], || self.describe(ticket));
        let request = &self.records[ticket].request;
        let was_behind = line.waiters.range(..ticket).next().is_some()
            || waiter.behind_until + SECOND >= self.decided_from(ticket).min(waiter.deadline);
        match answer.cause {
            _ if answer.source.is_none() => {
                require!(11, waiter.has_left, "{} is dropped from its line", name())
            }
            None => {
                for (&earlier, other) in line.waiters.range(..ticket) {
                    let is_of_another_part = self.records[earlier].request.parts != request.parts;
                    let is_leaving = other.deadline <= now
                        || self.job_of(earlier).is_some_and(|job| is_last(&job.request.command))
                        || !self.can_fit(earlier);
                    let may_pass = is_leaving || is_of_another_part && other.may_be_passed;
                    require!(11, may_pass, "{} passes {}", name(), self.describe(earlier));
                }
            }
            Some(Cause::LineFull) => {
                require!(10, line.waiters.len() >= 9_999, "{} finds no full line", name())
            }
            Some(_) => {
                let room_at = now.saturating_add(answer.wait().micros()).saturating_add(SLOP);
                require!(
                    11,
                    room_at >= waiter.deadline || was_behind,
                    "{} gives up early: {answer:?}",
                    name()
                );
            }
        }
        let process = &self.processes[of.1];
        let is_prompt =
            now <= waiter.deadline.max(process.awake_at).saturating_add(SLOP) || process.finished_at == now;
        require!(
            11,
            is_prompt || waiter.has_left,
            "{} outstays its timeout with no trip to wait for",
            name()
        );
        if line.waiters.is_empty() {
            self.waiters.lines.remove(&of);
        }
        was_behind
    }

    /// However long its wait, a line asks once a second, since another process may have made room.
    pub(super) fn require_lines_to_move(&self) {
        for line in self.waiters.lines.values() {
            let first = *line.waiters.keys().next().expect("no line is empty");
            require!(
                11,
                self.now <= line.active_at + SECOND + self.timeout + SLOP,
                "{} is forgotten",
                self.describe(first)
            );
        }
    }
}

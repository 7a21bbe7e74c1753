//! A wait ends on time, the first to come of the highest priority is served first, and a line never stops asking.

use super::counts::CounterId;
use super::{Answered, Asked, ByCounter, Oracle, SECOND, SLOP, Trip, terms_of};
use crate::clock::Micros;
use crate::command::{Command, OnRefusal, Request, Sender, WaitPriority};
use crate::decision::{Cause, Source};
use crate::engine::MAX_WAITERS_OF_KEY;
use hashbrown::HashMap;
use std::collections::BTreeMap;
use std::sync::Arc;

/// A place lasts this long after its process last asked, and two round trips more.
const PLACE_LASTS: Micros = Micros(1_250_000);

struct InLine {
    deadline: Micros,
    /// How many of its jobs were submitted after that.
    late_jobs: usize,
    /// Its own part may have held it up, so those of other parts may pass it.
    may_be_passed: bool,
    /// The latest time at which it stood behind another.
    behind_until: Micros,
}

/// One process's waiters for one key, by number.
#[derive(Default)]
struct Waiting {
    waiters: BTreeMap<usize, InLine>,
    /// When it last did anything, moved on by any stall since.
    active_at: Micros,
}

#[derive(Default)]
pub struct Waiters {
    /// None is empty.
    lines: ByCounter<Waiting>,
    /// By key, for each process: when a server last ran a job that may have written its place.
    placed_at: HashMap<CounterId, BTreeMap<usize, Micros>>,
    /// When a server last kept room from the process.
    kept_at: ByCounter<Micros>,
    /// By serial: the jobs of the tries that have ended.
    tries: HashMap<u64, usize>,
    /// By job, for one that stands for an earlier try: when that try left. It was sent back, or its admission went to another waiter.
    first_left_at: HashMap<usize, Micros>,
    /// The last waiter whose admission went to an earlier one, and when.
    last_trade: Option<(usize, Micros)>,
    /// The job of the try that ended last.
    last_try: Option<usize>,
}

impl Waiters {
    pub fn stalled(&mut self, process: usize, span: Micros) {
        self.lines.iter_mut().filter(|(of, _)| of.0 == process).for_each(|(_, line)| line.active_at += span);
    }

    pub fn died(&mut self, process: usize) {
        self.lines.retain(|of, _| of.0 != process);
    }
}

/// Whether an admission of one would serve the other just as well.
fn are_alike(one: &Asked, other: &Asked) -> bool {
    let are_equals = one.priority == other.priority;
    let (one, other) = (&one.request, &other.request);
    are_equals
        && Arc::ptr_eq(&one.limiter, &other.limiter)
        && (&one.command, &one.parts, one.locking) == (&other.command, &other.parts, other.locking)
        && (&one.quotas, one.job, one.reserves) == (&other.quotas, other.job, other.reserves)
}

fn ticket_of(number: usize) -> usize {
    number % WaitPriority::STEP as usize
}

impl Oracle {
    /// A waiter's place in the order of serving.
    pub fn number(&self, ticket: usize) -> usize {
        self.commands[ticket].priority as usize * WaitPriority::STEP as usize + ticket
    }

    fn line_of(&self, ticket: usize) -> (usize, CounterId) {
        (self.commands[ticket].process, self.commands[ticket].reached.key)
    }

    /// It also takes note that the waiter's line is moving.
    fn waiter(&mut self, ticket: usize) -> Option<&mut InLine> {
        let number = self.number(ticket);
        let line = self.waiters.lines.get_mut(&self.line_of(ticket))?;
        line.active_at = self.now;
        line.waiters.get_mut(&number)
    }

    pub(super) fn join_line(&mut self, ticket: usize, timeout: Micros) {
        let (command, of, number) = (&self.commands[ticket], self.line_of(ticket), self.number(ticket));
        let line = self
            .waiters
            .lines
            .entry(of)
            .or_insert_with(|| Waiting { active_at: self.now, ..Waiting::default() });
        let has_same_part =
            |other: &usize| self.commands[ticket_of(*other)].request.parts == command.request.parts;
        let may_be_passed = command.request.parts.is_some()
            && (self.knowledge.has_full_part(command, self.rules.lowest_max(&command.request))
                || line.waiters.keys().rev().any(has_same_part));
        // Those of a lower priority now stand behind it for their part.
        for (_, other) in line.waiters.range_mut(number..).filter(|(other, _)| has_same_part(other)) {
            other.may_be_passed = true;
        }
        let deadline = command.asked_at.saturating_add(timeout);
        line.waiters
            .insert(number, InLine { deadline, late_jobs: 0, may_be_passed, behind_until: Micros::ZERO });
    }

    pub(super) fn waiter_tried(&mut self, ticket: usize, goes_again: bool) {
        let (now, is_try) = (self.now, !goes_again && !self.is_exempt(ticket));
        let Some(waiter) = self.waiter(ticket) else {
            return require!(11, goes_again, "{} is tried after its end", self.describe(ticket));
        };
        waiter.late_jobs += usize::from(now > waiter.deadline && is_try);
        require!(
            11,
            waiter.late_jobs <= 1,
            "{} makes a second trip after its timeout",
            self.describe(ticket)
        );
    }

    /// Whom a new job serves. A try that goes again keeps its ticket, though a trade has made it another waiter's.
    pub(super) fn served_by(&self, request: &Request) -> usize {
        let ticket = request.ticket as usize;
        let is_traded = request.sender == Sender::Line && self.commands[ticket].answer.is_some();
        let is_same = |last: &&Trip| (last.request.ticket, last.finished_at) == (request.ticket, self.now);
        let last = self.waiters.last_try.filter(|_| is_traded).map(|job| &self.jobs[job]).filter(is_same);
        last.and_then(|last| last.command).unwrap_or(ticket)
    }

    pub(super) fn try_goes_again(&mut self, earlier: usize, job: usize) {
        self.waiters.first_left_at.insert(job, self.tried_at(earlier));
    }

    /// A server has run a job that takes turns. If it refused a check that had room, another process must have a place.
    pub(super) fn turn_taken(&mut self, number: usize, is_kept: bool) {
        let (job, now) = (&self.jobs[number], self.now);
        let places = self.waiters.placed_at.entry(job.reached.key).or_default();
        places.insert(job.process, now);
        if is_kept {
            let lasts = PLACE_LASTS + self.longest_wait * 2;
            let is_deserved = places.iter().any(|(other, at)| *other != job.process && now <= *at + lasts);
            require!(10, is_deserved, "job {number} is refused for the turn of nobody");
            self.waiters.kept_at.insert((job.process, job.reached.key), now);
        }
    }

    pub(super) fn try_finished(&mut self, number: usize) {
        let job = &self.jobs[number];
        self.waiters.tries.insert(job.request.serial, number);
        self.waiters.last_try = Some(number);
        let is_part_full = job.ran.as_ref().filter(|_| job.outcome == Some(Ok(()))).is_none_or(|ran| {
            let mut tiers = ran.after.iter().zip(terms_of(&job.request));
            ran.is_kept || tiers.any(|(gauge, terms)| gauge.is_part && !gauge.fits(terms, ran.at))
        });
        if let Some(waiter) = job.command.and_then(|ticket| self.waiter(ticket)) {
            waiter.may_be_passed |= is_part_full;
        }
    }

    /// Whether another process's turn has lately held up a waiter of this one's key.
    pub(super) fn has_met_a_turn(&self, ticket: usize) -> bool {
        let kept_at = self.waiters.kept_at.get(&self.line_of(ticket));
        kept_at.is_some_and(|at| self.now <= *at + SECOND + self.longest_wait)
    }

    fn is_being_tried(&self, ticket: usize) -> bool {
        self.job_of(ticket).is_some_and(|job| job.outcome.is_none())
    }

    /// A try that a share admits has no job. If its admission goes to a waiter who has one, it was a newcomer's, or else a last try.
    fn tried_on_a_share(&self, ticket: usize) -> Option<usize> {
        let line = self.waiters.lines.get(&self.line_of(ticket)).filter(|_| self.is_being_tried(ticket))?;
        let later = line
            .waiters
            .range(self.number(ticket)..)
            .map(|(other, waiter)| (ticket_of(*other), waiter))
            .filter(|&(other, _)| {
                !self.is_being_tried(other) && are_alike(&self.commands[ticket], &self.commands[other])
            });
        let is_new = |other: usize| {
            other == self.processes[self.commands[other].process].started
                && self.commands[other].started_at == Some(self.now)
        };
        later.min_by_key(|&(other, waiter)| (!is_new(other), waiter.deadline)).map(|(other, _)| other)
    }

    /// An admission goes to the earliest waiter that asks for the same. That one and the waiter who was tried then trade jobs.
    fn trade_jobs(&mut self, answer: &Answered) {
        let (ticket, job) = (answer.ticket, self.waiters.tries.remove(&answer.serial));
        let tried = job.map_or_else(|| self.tried_on_a_share(ticket), |job| self.jobs[job].command);
        let Some(tried) = tried.filter(|tried| *tried != ticket) else { return };
        let is_fair = are_alike(&self.commands[ticket], &self.commands[tried]);
        require!(11, is_fair, "{} takes the admission of {}", self.describe(ticket), self.describe(tried));
        let own = std::mem::replace(&mut self.commands[ticket].job, job);
        self.commands[tried].job = own;
        self.waiters.last_trade = Some((tried, self.now));
        if let Some((job, own)) = job.zip(own).filter(|&(_, own)| self.jobs[own].outcome.is_none()) {
            self.waiters.first_left_at.insert(own, self.tried_at(job).min(self.tried_at(own)));
        }
        for (job, owner) in [(job, ticket), (own, tried)] {
            job.into_iter().for_each(|job| self.jobs[job].command = Some(owner));
        }
        self.waiter(tried)
            .into_iter()
            .for_each(|waiter| (waiter.behind_until, waiter.may_be_passed) = (answer.given_at, true));
    }

    /// Whether the waiter's own try has just ended, with an admission that went to an earlier one.
    pub(super) fn has_just_traded(&self, ticket: usize) -> bool {
        self.waiters.last_trade == Some((ticket, self.now))
    }

    /// A waiter who has handed its admission to an earlier one loses nothing by that, so it counts as tried when it first was.
    fn tried_at(&self, job: usize) -> Micros {
        self.waiters.first_left_at.get(&job).copied().unwrap_or(self.jobs[job].submitted_at)
    }

    /// Whether a waiter may be admitted before an earlier one.
    fn may_pass(&self, ticket: usize, earlier: usize, state: &InLine) -> bool {
        let (own, other) = (&self.commands[ticket], &self.commands[earlier]);
        // A waiter who cannot be served in time has a last try, or a peek.
        let is_last = |job: &Trip| !matches!(&job.request.command, Command::Acquire(_, OnRefusal::TakePlace(turn)) if turn.stays);
        let is_leaving = state.deadline <= self.now || self.job_of(earlier).is_some_and(is_last);
        // Room may come or go between two tries that are on their way together.
        let sent_at = own.job.map_or(self.now, |job| self.tried_at(job));
        let went_together = self.job_of(earlier).is_some_and(|its| its.finished_at >= sent_at);
        // Running work is never stopped, and nor is a try that has left.
        let came_later = earlier > ticket && other.started_at >= Some(sent_at);
        is_leaving
            || came_later
            || other.request.parts != own.request.parts && state.may_be_passed
            || went_together && !are_alike(own, other)
    }

    /// Returns whether it has stood behind another waiter within the last second, or since its time was up.
    pub(super) fn judge_wait(&mut self, answer: &Answered) -> bool {
        let (ticket, now, of) = (answer.ticket, self.now, self.line_of(answer.ticket));
        let (has_left, number) = (self.commands[ticket].has_left, self.number(ticket));
        require!(
            11,
            answer.source.is_some() || has_left,
            "{} is dropped from its line",
            self.describe(ticket)
        );
        let was_being_tried = self.is_being_tried(ticket);
        if answer.yes && answer.source != Some(Source::Rule) {
            self.trade_jobs(answer);
        }
        // It may have left while it waited for the rules.
        let Some(line) = self.waiters.lines.get_mut(&of) else { return false };
        let Some(waiter) = line.waiters.remove(&number) else { return false };
        line.active_at = line.active_at.max(now);
        // Whoever is next has stood behind it until now, and hands that on in turn.
        if let Some((_, next)) = line.waiters.range_mut(number..).next() {
            next.behind_until = now;
        }
        let (line, name) = (&self.waiters.lines[&of], || self.describe(ticket));
        let was_behind = line.waiters.range(..number).next().is_some()
            || waiter.behind_until + SECOND >= now.min(waiter.deadline);
        match answer.cause {
            _ if matches!(answer.source, None | Some(Source::Rule)) => {}
            None => {
                for (earlier, other) in
                    line.waiters.range(..number).map(|(each, other)| (ticket_of(*each), other))
                {
                    require!(
                        11,
                        self.may_pass(ticket, earlier, other),
                        "{} passes {}",
                        name(),
                        self.describe(earlier)
                    );
                }
            }
            Some(Cause::LineFull) => {
                require!(10, line.waiters.len() + 1 >= MAX_WAITERS_OF_KEY, "{} finds no full line", name())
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
        let process = &self.processes[of.0];
        let is_prompt = now <= waiter.deadline.max(process.awake_at).saturating_add(SLOP)
            || process.finished_at == now
            || was_being_tried
            || self.has_just_read_rules(of.0);
        require!(11, is_prompt || has_left, "{} outstays its timeout with no trip to wait for", name());
        if line.waiters.is_empty() {
            self.waiters.lines.remove(&of);
        }
        was_behind
    }

    /// However long its wait, a line asks once a second, since another process may have made room. It pauses for stale rules.
    pub(super) fn require_lines_to_move(&mut self) {
        for (&(process, _), line) in &self.waiters.lines {
            let first = ticket_of(*line.waiters.keys().next().expect("no line is empty"));
            self.focus = self.commands[first].request.client_id();
            let is_moving = self.now <= line.active_at + SECOND + self.timeout + SLOP;
            require!(
                11,
                is_moving || self.is_reading_rules(process),
                "{} is forgotten",
                self.describe(first)
            );
        }
    }
}

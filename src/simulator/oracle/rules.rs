//! A check follows the rules within a second, and a change that a running process has read outlives Redis's data.
//!
//! The simulator's rules each name one key, and carry that client in their note.

use super::{Answered, Asked, Oracle, SECOND, SLOP, Trip};
use crate::clock::{Micros, Millis};
use crate::command::{Command, Request, Sender};
use crate::decision::{Cause, Source};
use crate::rules::{RuleChange, RuleSet, RuleTerms};
use crate::store::Failure;
use crate::store::call::{CallError, Output};
use crate::store::rules::{EditOutcome, RulesOperation};

/// The rules of which each replaces the one before. A change is known by its place here, from 1. At 0 there was none.
struct Succession {
    slot: String,
    /// As it stands in a key.
    client: Vec<u8>,
    changes: Vec<(RuleChange, RuleTerms)>,
    /// Which change the servers have had, and from when.
    stored: Vec<(Micros, usize)>,
    /// By process: the latest change that it has read or made.
    read: Vec<usize>,
}

impl Succession {
    /// A rule that is put back after its lift was lost may be lifted again. Either lift then stands for both.
    fn place_of(&self, change: &RuleChange) -> usize {
        let is_same = |other: &RuleChange| (other.is_lift(), &other.line) == (change.is_lift(), &change.line);
        self.changes.iter().rposition(|(other, _)| is_same(other)).map_or(0, |place| place + 1)
    }

    fn latest_stored(&self) -> usize {
        self.stored.last().map_or(0, |(_, place)| *place)
    }

    /// The oldest change that the servers have had at any time since then.
    fn oldest_since(&self, time: Micros) -> usize {
        let first = self.stored.partition_point(|(from, _)| *from < time) - 1;
        self.stored[first..].iter().map(|(_, place)| *place).min().unwrap_or(0)
    }
}

/// One process's calls about rules.
#[derive(Clone, Default)]
struct Reads {
    in_flight: usize,
    /// When one last ended, and when one last failed. A guarded check counts as one.
    ended_at: Micros,
    failed_at: Micros,
    /// The list has failed to come, so tries slow down until it does.
    lacks_list: bool,
    /// When the last two reads of the version were sent, of those that have ended.
    versions_sent_at: [Micros; 2],
    /// What replies have brought since the process last ran.
    arrived: Vec<RuleChange>,
}

#[derive(Default)]
pub struct RuleHistory {
    successions: Vec<Succession>,
    reads: Vec<Reads>,
    /// A process learns Redis's clock from a reply, which a stall may have held up.
    pub longest_stall: Micros,
}

/// What the rules did to a check.
#[derive(Debug)]
enum Treatment<'a> {
    Banned,
    Exempt,
    /// With each tier's `max`.
    Counted(&'a [u64]),
}

impl RuleHistory {
    pub fn new(processes: usize) -> Self {
        Self { reads: vec![Reads::default(); processes], ..Self::default() }
    }

    /// The servers have these rules now. Only a loss of data may take one back to an earlier change.
    pub fn stored(&mut self, rules: &RuleSet, is_loss: bool, now: Micros) {
        let changes = rules.changes();
        for change in &changes {
            let (slot, terms) = (change.line.slot(), change.line.terms().expect("it is a rule"));
            if self.successions.iter().all(|each| each.slot != slot) {
                let client = terms.note.as_ref().expect("it has a note").get().trim_matches('"').into();
                let (stored, read) = (vec![(Micros::ZERO, 0)], vec![0; self.reads.len()]);
                self.successions.push(Succession {
                    slot: slot.into(),
                    client,
                    changes: Vec::new(),
                    stored,
                    read,
                });
            }
            let succession =
                self.successions.iter_mut().find(|each| each.slot == slot).expect("it was added");
            if succession.changes.iter().all(|(other, _)| other != *change) {
                succession.changes.push(((*change).clone(), terms));
            }
        }
        for succession in &mut self.successions {
            let place = changes.iter().map(|change| succession.place_of(change)).max().unwrap_or(0);
            require!(
                18,
                is_loss || place >= succession.latest_stored(),
                "{:?} is undone",
                succession.changes.last()
            );
            succession.stored.push((now, place));
        }
    }

    /// The lowest `max` that any override has given the request's client in its limiter.
    pub(super) fn lowest_max(&self, request: &Request) -> u64 {
        let changes = self
            .successions
            .iter()
            .filter(|each| each.client == *request.client)
            .flat_map(|each| &each.changes);
        let its =
            changes.filter(|(_, terms)| terms.limiter.as_ref() == Some(&request.limiter.scope.name.text));
        its.filter_map(|(_, terms)| terms.max).min().unwrap_or(u64::MAX)
    }

    pub fn call_sent(&mut self, process: usize) {
        self.reads[process].in_flight += 1;
    }

    /// `span` is from when it was sent to when it ended.
    pub fn call_ended(
        &mut self,
        process: usize,
        operation: &RulesOperation,
        result: &Result<Output, CallError>,
        [sent_at, now]: [Micros; 2],
    ) {
        let reads = &mut self.reads[process];
        (reads.in_flight, reads.ended_at) = (reads.in_flight - 1, now);
        match (operation, result) {
            (RulesOperation::Version { .. }, Ok(_)) => {
                reads.versions_sent_at = [reads.versions_sent_at[1], sent_at]
            }
            (RulesOperation::Version { .. }, Err(_)) => reads.failed_at = now,
            (RulesOperation::Read, Err(_)) => (reads.failed_at, reads.lacks_list) = (now, true),
            (_, Ok(Output::Rules(stored))) => {
                reads.arrived.extend(stored.rules.changes().into_iter().cloned());
                // Until now every read has ended as a failure.
                reads.failed_at = if std::mem::take(&mut reads.lacks_list) { now } else { reads.failed_at };
            }
            (_, Ok(Output::RuleEdited(EditOutcome::Made(made)))) => reads.arrived.push(made.change.clone()),
            _ => {}
        }
    }

    /// The process has run, and so has taken in every reply.
    pub fn caught_up(&mut self, process: usize) {
        for change in self.reads[process].arrived.drain(..) {
            for succession in &mut self.successions {
                succession.read[process] = succession.read[process].max(succession.place_of(&change));
            }
        }
    }
}

impl Oracle {
    pub(super) fn has_just_read_rules(&self, process: usize) -> bool {
        let ended_at = self.rules.reads[process].ended_at;
        let (awake_at, stall) = (self.processes[process].awake_at, self.rules.longest_stall);
        self.now <= ended_at + SLOP || self.now <= awake_at + SLOP && awake_at <= ended_at + SLOP + stall
    }

    pub(super) fn is_reading_rules(&self, process: usize) -> bool {
        self.rules.reads[process].in_flight > 0 || self.has_just_read_rules(process)
    }

    /// A guarded check has run only if its copy was current. Otherwise it has come back, or its process has met an outage.
    pub(super) fn guard_ended(&mut self, number: usize) {
        let job = &self.jobs[number];
        self.rules.reads[job.process].ended_at = self.now;
        if let (Some(ticket), Some(Ok(()))) = (job.command, job.outcome) {
            let max: Vec<_> = job.request.command.claims().iter().map(|claim| claim.max).collect();
            self.require_rules_followed(ticket, Treatment::Counted(&max), job.submitted_at);
        }
    }

    /// A check that goes again for a share or for its stamp keeps the `max` that it had.
    pub(super) fn judge_ruled_job(&self, ticket: usize, number: usize, was_sent_back: bool) {
        let job @ Trip { request, .. } = &self.jobs[number];
        if request.rules_version.is_some() || self.shares.has_just_returned(job, self.now) || was_sent_back {
            return;
        }
        let claims = match &request.command {
            _ if request.sender == Sender::Exemption => {
                return self.require_rules_followed(ticket, Treatment::Exempt, self.now);
            }
            Command::Acquire(claims, _) | Command::Peek(claims) => claims,
            _ => return,
        };
        let max: Vec<_> = claims.iter().map(|claim| claim.max).collect();
        self.require_rules_followed(ticket, Treatment::Counted(&max), self.now);
    }

    /// An answer that a job has just brought stands under the rules that the job left with.
    pub(super) fn judge_ruling(&self, answer @ &Answered { ticket, .. }: &Answered) {
        let max: Vec<_> = answer.terms.iter().map(|terms| terms.max).collect();
        let has_job = |job: &Trip| job.finished_at == self.now && job.outcome != Some(Err(Failure::OldRules));
        let treatment = match (answer.source, answer.cause) {
            (_, Some(Cause::Ban(_))) => Treatment::Banned,
            (Some(Source::Rule), _) if !self.is_exempt(ticket) => Treatment::Exempt,
            _ if answer.cause == Some(Cause::LineFull) || self.job_of(ticket).is_some_and(has_job) => return,
            _ if self.has_just_traded(ticket) => return,
            _ => Treatment::Counted(&max),
        };
        self.require_rules_followed(ticket, treatment, self.now);
    }

    /// The oldest time whose rules a check may go by, if it is judged now. After a failed read the last copy stays in force.
    fn fresh_from(&self, command: &Asked) -> Micros {
        let reads = &self.rules.reads[command.process];
        // A waiter is judged again and again, by a copy that may have taken long to come.
        let began = if command.is_waiter() && command.started_at < Some(self.now) {
            self.now
        } else {
            command.asked_at
        };
        let is_copy_new =
            command.is_waiter() && self.now <= reads.ended_at + SECOND + self.rules.longest_stall;
        match reads.lacks_list || began <= reads.failed_at + SECOND + SLOP + self.rules.longest_stall {
            true => Micros(1),
            false if is_copy_new => (began - SECOND - SLOP).min(reads.versions_sent_at[0]).max(Micros(1)),
            false => began - SECOND - SLOP,
        }
    }

    /// The process had judged the check by `judged_at`.
    fn require_rules_followed(&self, ticket: usize, treatment: Treatment, judged_at: Micros) {
        let command @ Asked { request, process, .. } = &self.commands[ticket];
        let (scope, slack) =
            (&request.limiter.scope, (self.timeout + self.rules.longest_stall + SLOP).millis());
        let time = judged_at.millis() + self.skew;
        // The rules of one kind that the check may have met. `None` stands for no rule in force.
        let possible = |kind: &str, tier: Option<usize>| {
            let is_its = |terms: &RuleTerms| {
                terms.kind == kind
                    && terms.limiter.as_ref().is_none_or(|name| *name == scope.name.text)
                    && (tier.is_none() || scope.tier_named(terms.tier.as_deref()) == tier)
            };
            let mut successions = self.rules.successions.iter();
            let Some(its) =
                successions.find(|each| each.client == *request.client && is_its(&each.changes[0].1))
            else {
                return vec![None];
            };
            let read = if judged_at == self.now { its.read[*process] } else { 0 };
            let oldest = its.oldest_since(self.fresh_from(command)).max(read);
            let changes = its.changes[oldest.max(1) - 1..].iter();
            let is_over = |change: &RuleChange| change.is_lift() || change.line.ends <= self.time() + slack;
            let may_be_none = oldest == 0 || changes.clone().any(|(change, _)| is_over(change));
            let may_hold = |change: &RuleChange| {
                !change.is_lift() && change.line.ends > time.saturating_sub(slack + Millis(1))
            };
            let rules =
                changes.filter(|(change, _)| may_hold(change)).map(|(_, terms)| Some(terms.max.unwrap_or(0)));
            rules.chain(may_be_none.then_some(None)).collect()
        };
        let is_own =
            |max: &[u64]| request.command.claims().iter().map(|claim| claim.max).eq(max.iter().copied());
        let is_named = self.rules.successions.iter().any(|each| each.client == *request.client);
        let is_right = match treatment {
            Treatment::Counted(max) if !is_named => is_own(max),
            Treatment::Banned => possible("ban", None).iter().any(Option::is_some),
            _ if !possible("ban", None).contains(&None) => false,
            Treatment::Exempt => possible("exempt", None).iter().any(Option::is_some),
            Treatment::Counted(max) => {
                let is_possible = |(tier, max): (usize, &u64)| {
                    let (own, overage) =
                        (request.terms(tier).max, request.quota(tier).map_or(0, |quota| quota.overage));
                    possible("override", Some(tier))
                        .iter()
                        .any(|rule| *max == rule.map_or(own, |max| max + overage))
                };
                possible("exempt", None).contains(&None) && max.iter().enumerate().all(is_possible)
            }
        };
        require!(14, is_right, "{} is {treatment:?}, against the rules", self.describe(ticket));
    }

    /// When every process has had traffic for a while: Redis has each change that a running process has read, or a later one.
    pub fn require_rules_put_back(&self) {
        for succession in &self.rules.successions {
            let read = succession.read.iter().zip(&self.processes).filter(|(_, process)| !process.is_dead);
            let latest = read.map(|(place, _)| *place).max().unwrap_or(0);
            require!(
                18,
                succession.latest_stored() >= latest,
                "{:?} is not put back",
                succession.changes[latest - 1].0
            );
        }
    }
}

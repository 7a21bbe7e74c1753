//! Follows each unit of a share, from the server that charged it to the check that used it, or back.

use super::counts::{CounterId, Reached};
use super::{Answered, ByCounter, Oracle, SECOND, Trip, terms_of};
use crate::algorithm::Terms;
use crate::clock::{Micros, Millis};
use crate::command::Command;
use hashbrown::HashMap;

/// A share is at most this fraction of what was left.
const FRACTION: u64 = 8;

/// One process's shares of one counter in one window.
#[derive(Debug, Default)]
struct Stake {
    process: usize,
    ends: Millis,
    /// What the process has been given, and has neither used nor sent back.
    held: u64,
    /// What Redis counts for it, and no check has used. A lost reply or return leaves this above `held`.
    unused: u64,
    /// When the process first asked for a share that it got, and when it last did.
    since: Micros,
    asked_at: Micros,
    /// When a check last used some of it, on Redis's clock.
    used_at: Millis,
    /// Another process reset the counter, so this one need not give back what it holds.
    is_void: bool,
}

#[derive(Default)]
pub struct Shares {
    stakes: HashMap<CounterId, Vec<Stake>>,
    /// By key: when a block ran, and when it ends.
    blocks: HashMap<CounterId, (Micros, Micros)>,
    /// By key: when its process last gave units back.
    returned_at: ByCounter<Micros>,
    /// How many shares were asked for or given back.
    pub calls: usize,
}

impl Shares {
    fn stake(&mut self, counter: CounterId, process: usize, ends: Millis) -> &mut Stake {
        let stakes = self.stakes.entry(counter).or_default();
        let place = stakes.iter().rposition(|stake| (stake.process, stake.ends) == (process, ends));
        let place = place.unwrap_or_else(|| {
            stakes.push(Stake { process, ends, since: Micros::MAX, ..Stake::default() });
            stakes.len() - 1
        });
        &mut stakes[place]
    }

    /// A process gives back nothing that it took before its own reset.
    pub fn reset_by(&mut self, process: usize, counter: CounterId) {
        let stakes = self.stakes.get_mut(&counter).into_iter().flatten();
        stakes.filter(|stake| stake.process == process).for_each(|stake| (stake.held, stake.unused) = (0, 0));
    }

    pub(super) fn has_just_returned(&self, job: &Trip, now: Micros) -> bool {
        self.returned_at.get(&(job.process, job.reached.key)) == Some(&now)
    }
}

impl Oracle {
    /// Whether a refused check would fit, but for units of shares that are under a second old.
    pub(super) fn shares_explain(&self, reached: &Reached, terms: &[Terms]) -> bool {
        let is_explained = |(&counter, &terms): (&CounterId, &Terms)| {
            let (gauge, stakes) =
                (self.counts.get(counter), self.shares.stakes.get(&counter).into_iter().flatten());
            let is_live = |stake: &&Stake| {
                stake.ends > self.time()
                    && self.now < stake.asked_at + SECOND
                    && !self.has_lost(counter, stake.since)
            };
            gauge.excess(terms, self.time())
                <= stakes.filter(is_live).map(|stake| stake.unused.min(stake.held)).sum()
        };
        !self.counts.fits(reached, terms, self.time()) && reached.tiers.iter().zip(terms).all(is_explained)
    }

    /// Whether the command's own process has used a share of its counters since then.
    pub(super) fn has_used_share_since(&self, ticket: usize, time: Millis) -> bool {
        let command = &self.commands[ticket];
        let mut stakes =
            command.reached.tiers.iter().filter_map(|counter| self.shares.stakes.get(counter)).flatten();
        stakes.any(|stake| stake.process == command.process && stake.used_at >= time)
    }

    pub(super) fn require_no_share_held(&self) {
        for (&counter, stakes) in &self.shares.stakes {
            for stake in
                stakes.iter().filter(|stake| stake.held > 0 && !self.processes[stake.process].is_dead)
            {
                require!(
                    12,
                    stake.is_void || self.has_lost(counter, stake.since),
                    "{stake:?} is never given back"
                );
            }
        }
    }

    pub(super) fn share_sent_back(&mut self, number: usize) {
        let (Trip { process, reached, .. }, corrections) = (&self.jobs[number], self.corrections_by(number));
        self.shares.calls += 1;
        self.shares.returned_at.insert((*process, reached.key), self.now);
        reached
            .tiers
            .iter()
            .for_each(|&counter| self.knowledge.overrule_refusal(*process, counter, self.now));
        for (&counter, correction) in
            reached.tiers.iter().zip(corrections).filter(|(_, each)| each.units != 0)
        {
            let stake = self.shares.stake(counter, *process, correction.ends.unwrap_or_default());
            let left = stake.held.checked_add_signed(correction.units).filter(|left| *left < stake.held);
            require!(17, left.is_some(), "job {number} gives back {correction:?} of {stake:?}");
            stake.held = left.unwrap_or(0);
        }
    }

    /// A server is about to charge a share.
    pub(super) fn share_taken(&mut self, number: usize, units: u64) {
        let (at, Trip { process, request, reached, .. }) = (self.time(), &self.jobs[number]);
        let Command::Share { held, .. } = request.command else { unreachable!() };
        for (&counter, terms) in reached.tiers.iter().zip(terms_of(request)) {
            let gauge = self.counts.get(counter);
            let left = gauge.remaining(terms, at);
            require!(
                8,
                units <= left.min((left + held) / FRACTION),
                "job {number} takes {units} of {left} left"
            );
            self.shares.stake(counter, *process, gauge.end_of_charge(at)).unused += units;
        }
    }

    /// A server has run any job.
    pub(super) fn shares_ran(&mut self, number: usize) {
        let Trip { process, request, reached, command, .. } = &self.jobs[number];
        match request.command {
            Command::Block { span, .. } => {
                self.shares.blocks.insert(reached.key, (self.now, self.now + span.micros()));
            }
            Command::Reset(_) => {
                for counter in reached.cleared_by(request) {
                    self.shares.blocks.remove(&counter);
                    for stake in self.shares.stakes.get_mut(&counter).into_iter().flatten() {
                        (stake.unused, stake.is_void) = (0, true);
                    }
                }
            }
            Command::Settle(_) if command.is_none() && request.limiter.leases => {
                for (&counter, correction) in reached.tiers.iter().zip(self.corrections_by(number)) {
                    let stake = self.shares.stake(counter, *process, correction.ends.unwrap_or_default());
                    stake.unused = stake.unused.saturating_add_signed(correction.units);
                }
            }
            _ => {}
        }
    }

    pub(super) fn share_received(&mut self, number: usize) {
        let job = &self.jobs[number];
        let ran = job.ran.as_ref().expect("it has a reply");
        for (&counter, gauge) in job.reached.tiers.iter().zip(&ran.after) {
            if self.is_reset_since(job.process, counter, number) {
                continue;
            }
            let stake = self.shares.stake(counter, job.process, gauge.end_of_charge(ran.at));
            stake.held += ran.units;
            (stake.since, stake.asked_at) =
                (stake.since.min(job.submitted_at), stake.asked_at.max(job.submitted_at));
        }
        // A refund from before another process's reset may have taken a count below what is held. The process then takes the key
        // for reset, and gives nothing back.
        let mut stakes = job.reached.tiers.iter().zip(&ran.after).map(|(&counter, gauge)| (counter, gauge));
        let is_short = stakes.clone().any(|(counter, gauge)| {
            gauge.used(ran.at) < self.shares.stake(counter, job.process, gauge.end_of_charge(ran.at)).held
        });
        for (counter, gauge) in stakes.by_ref().filter(|_| is_short) {
            self.shares.stake(counter, job.process, gauge.end_of_charge(ran.at)).is_void = true;
        }
    }

    pub(super) fn judge_leased(&mut self, answer: &Answered) {
        let (ticket, now, time) = (answer.ticket, self.now, self.time());
        let (command, cost) = (&self.commands[ticket], answer.terms[0].cost);
        let block = self.shares.blocks.get(&command.reached.key);
        let is_blocked = block.is_some_and(|&(at, ends)| {
            (at + SECOND..ends).contains(&now) && !self.has_lost(command.reached.key, at)
        });
        require!(8, !is_blocked, "{} is admitted a second after a block", self.describe(ticket));
        require!(
            10,
            answer.yes && command.request.limiter.leases,
            "{} gets {answer:?}",
            self.describe(ticket)
        );
        command
            .reached
            .tiers
            .iter()
            .for_each(|&counter| self.knowledge.overrule_refusal(command.process, counter, now));
        for (&counter, tier) in command.reached.tiers.iter().zip(&answer.tiers).filter(|_| cost > 0) {
            let stake = self.shares.stake(counter, command.process, tier.ends);
            let is_covered = cost <= stake.held && time < stake.ends && now <= stake.asked_at + SECOND;
            (stake.held, stake.unused) = (stake.held.saturating_sub(cost), stake.unused.saturating_sub(cost));
            stake.used_at = time;
            require!(8, is_covered, "{} uses no share of this window and second", self.describe(ticket));
        }
    }
}

//! When all is quiet, each period holds what was admitted in it.
//!
//! A bill is worked out from the commands and their answers. It is one figure, unless something that this file names makes it a
//! range: a reset, a loss of data, a dead process, a job that several have tried, or a `restore`.

use super::counts::TURN;
use super::periods::{History, era_of};
use super::{Asked, Manner, Oracle, Ran, SLOP, Trip};
use crate::account::{PRESENT, Snapshot};
use crate::command::{Command, Purpose, Request};
use crate::decision::{Reading, Source};
use crate::policy::PerTier;
use crate::simulator::postgres::LedgerTables;
use std::collections::BTreeMap;

/// One admission with its settlement, one `charge`, or all that was said of one job.
#[derive(Debug)]
pub struct Work {
    pub tickets: Vec<usize>,
    /// What it may cost in the end, and the most that it ever did.
    pub least: i64,
    pub most: i64,
    pub peak: i64,
    /// The periods that it may belong to.
    pub eras: [bool; 2],
    /// How many jobs had run, on all servers, before its first command was asked for, and when the last had been confirmed.
    began: usize,
    pub confirmed: usize,
    is_job: bool,
    pub has_died: bool,
}

fn cost_of(request: &Request, tier: usize) -> i64 {
    match &request.command {
        Command::Settle(settlement) => settlement.claims[tier].cost as i64,
        _ => request.terms(tier).cost as i64,
    }
}

pub fn has_purpose(request: &Request, purpose: Purpose) -> bool {
    matches!(&request.command, Command::Settle(settlement) if settlement.purpose == purpose)
}

impl Oracle {
    fn has_died(&self, process: usize) -> bool {
        self.processes[process].is_dead
    }

    /// The job by which Redis has run a command, if the reply has come.
    pub(super) fn confirmation(&self, ticket: usize) -> Option<&Trip> {
        self.job_of(ticket).filter(|job| job.outcome == Some(Ok(())))
    }

    /// Redis names the period of a check that it admits. Otherwise a process's clock does, which is seconds behind.
    fn eras_of(&self, history: &History, ticket: usize, tier: usize) -> [bool; 2] {
        let Asked { asked_at, answer, .. } = &self.commands[ticket];
        let is_from_store = answer.as_ref().is_some_and(|answer| answer.source == Some(Source::Store));
        // A repair may move the bounds of an account that was made anew from another anchor.
        let is_sure = is_from_store && (history.losses.is_empty() || !history.has_other_anchors);
        if let Some(shown) = self.confirmation(ticket).and_then(|job| job.shown(tier)).filter(|_| is_sure) {
            return [0, 1].map(|era| era == era_of(&shown.periods[PRESENT]));
        }
        let latest = answer.as_ref().map_or(self.now, |answer| answer.given_at) + self.longest_wait + SLOP;
        [asked_at.millis() < TURN || history.has_other_anchors, latest.millis() + self.skew >= TURN]
    }

    /// `commands` are those of one piece of work, each with its tier.
    fn work_of(&self, history: &History, commands: &[(usize, usize)]) -> Work {
        let tickets: Vec<_> = commands.iter().map(|(ticket, _)| *ticket).collect();
        let run_of =
            |&ticket: &usize| self.confirmation(ticket).and_then(|job| Some(job.ran.as_ref()?.order));
        let (mut eras, mut costs, mut charged) = ([false; 2], BTreeMap::new(), None);
        let mut peak = 0;
        for &(ticket, tier) in commands {
            let Asked { request, manner, .. } = &self.commands[ticket];
            let (cost, mut admission) = (cost_of(request, tier), ticket);
            match manner {
                Manner::Settles(earlier) => admission = *earlier,
                _ => eras = [0, 1].map(|era| eras[era] || self.eras_of(history, ticket, tier)[era]),
            }
            costs.insert(admission, cost);
            charged = charged.or(has_purpose(request, Purpose::Charge).then_some(cost));
            peak = peak.max(cost);
        }
        let first = &self.commands[tickets[0]];
        let mut work = Work {
            // Of a job's checks, whichever reached Redis first counts. Its `charge` replaces that.
            least: charged.or(costs.values().copied().min()).unwrap_or(0),
            most: charged.or(costs.values().copied().max()).unwrap_or(0),
            peak,
            eras,
            began: first.runs_before,
            confirmed: tickets.iter().map(|ticket| run_of(ticket).unwrap_or(usize::MAX)).max().unwrap_or(0),
            is_job: first.request.job.is_some(),
            has_died: tickets.iter().any(|&ticket| self.has_died(self.commands[ticket].process)),
            tickets,
        };
        // A loss can make an account anew from another anchor. When the old bounds come back, only a living writer moves its total,
        // and a job is in none.
        if (work.has_died || work.is_job) && history.has_other_anchors && !history.losses.is_empty() {
            work.eras = [true; 2];
        }
        // A repeat that is settled after the first check's refund goes by its time, which an upgrade may have taken over.
        work.eras[1] |= work.is_job && history.has_other_anchors && costs.len() > 1;
        // Redis takes its bounds from a ledger, which may have had others first.
        if self.has_ledger && self.may_differ_in_bounds(history) {
            work.eras = [true; 2];
        }
        // A check that took the job and was then withdrawn takes the job with it, though a repeat was admitted meanwhile.
        let withdrawn =
            self.withdrawn(history).filter(|(job, _)| work.is_job && job.request.job == first.request.job);
        for (job, tier) in withdrawn {
            work.least *= i64::from(charged.is_some());
            work.eras[era_of(&job.shown(tier).expect("it ran").periods[PRESENT])] = true;
            work.began = work.began.min(job.ran.as_ref().expect("it ran").order - 1);
            work.peak = work.peak.max(cost_of(&job.request, tier));
        }
        work
    }

    /// The checks that Redis has admitted, and whose callers did not get that answer.
    fn withdrawn(&self, history: &History) -> impl Iterator<Item = (&Trip, usize)> {
        history.jobs.iter().filter_map(|&(number, tier)| {
            let job = &self.jobs[number];
            let is_admitted = matches!(job.request.command, Command::Acquire(..)) && job.ran.as_ref()?.yes;
            let is_told = job.command.map(|ticket| &self.commands[ticket]).is_some_and(|command| {
                let answer = command.answer.as_ref();
                command.job == Some(number)
                    && answer.is_some_and(|it| it.yes && it.source == Some(Source::Store))
            });
            (is_admitted && !is_told).then_some((job, tier))
        })
    }

    pub(super) fn works_of(&self, history: &History) -> Vec<Work> {
        let mut works = BTreeMap::<_, Vec<_>>::new();
        for &(ticket, tier) in &history.commands {
            let command @ Asked { request, manner, answer, .. } = &self.commands[ticket];
            let is_told = match request.command {
                Command::Settle(_) => !has_purpose(request, Purpose::Restore),
                // An exempt check is charged before its answer.
                _ => {
                    command.is_acquire()
                        && answer.as_ref().map_or(self.is_exempt(ticket), |answer| answer.yes)
                }
            };
            let admission = if let Manner::Settles(admission) = manner { *admission } else { ticket };
            is_told.then(|| works.entry(request.job.ok_or(admission)).or_default().push((ticket, tier)));
        }
        works.values().map(|commands| self.work_of(history, commands)).collect()
    }

    /// The units of the jobs that may have run and got no reply. A check that failed after the turn is in doubt in each of the `periods`.
    fn units_in_doubt(&self, history: &History, periods: usize) -> i64 {
        let units = |&(number, tier): &(usize, usize)| {
            let Trip { request, outcome, is_in_doubt, finished_at, .. } = &self.jobs[number];
            // As its process reckons it, which may be ahead by part of a round trip.
            let is_after_turn = *finished_at >= (TURN - self.skew).micros() - self.timeout;
            match request.update(tier) {
                _ if outcome.is_some() && !is_in_doubt => 0,
                Some(update) => update
                    .postings
                    .iter()
                    .map(|each| each.change.units.abs().max(each.change.settled()))
                    .sum(),
                None if matches!(request.command, Command::Acquire(..)) => {
                    cost_of(request, tier) * if is_after_turn { periods as i64 } else { 1 }
                }
                None => 0,
            }
        };
        history.jobs.iter().map(units).sum()
    }

    /// Each job that has run, with its tier and its account as it was shown.
    pub(super) fn runs_of(&self, history: &History) -> impl Iterator<Item = (&Trip, usize, &Ran, &Snapshot)> {
        history.jobs.iter().filter_map(|&(number, tier)| {
            let job = &self.jobs[number];
            Some((job, tier, job.ran.as_ref()?, job.shown(tier)?))
        })
    }

    /// The least and the most that these periods may hold together, with the number of the invariant that says so.
    fn bill(&self, history: &History, works: &[Work], eras: &[usize]) -> (i64, i64, u8) {
        let runs = || self.runs_of(history);
        let last_loss = history.losses.last().copied();
        // If it is lost twice before it is made anew for the last time, the offer that stands may be from before the first loss.
        let mut births = BTreeMap::new();
        for (.., ran, shown) in runs().filter(|(.., shown)| shown.birth != 0) {
            births.entry(shown.birth).and_modify(|first| *first = ran.order.min(*first)).or_insert(ran.order);
        }
        let born = births.into_values().max().unwrap_or(0);
        let is_lost_again = history.losses.iter().filter(|loss| **loss < born).count() > 1;
        let resets: Vec<_> =
            runs().filter(|(job, ..)| matches!(job.request.command, Command::Reset(_))).collect();
        let (mut least, mut most) = (0, 0);
        for work in works.iter().filter(|work| eras.iter().any(|&era| work.eras[era])) {
            let (mut low, mut high) = (work.least, work.most);
            let met_a_loss = last_loss.is_some_and(|loss| work.began < loss || work.confirmed == usize::MAX);
            if work.has_died && (met_a_loss || work.confirmed == usize::MAX) || met_a_loss && is_lost_again {
                (low, high) = (0, work.peak);
            }
            // Its refund may have landed before it had put back its reservation, or on an offer that lacks its charge.
            if met_a_loss && (work.has_died || is_lost_again) {
                low = work.least - work.peak;
            }
            // A job is in no writer's totals, and a repeat counts again once its key is lost.
            if work.is_job && met_a_loss {
                (low, high) = (0, work.peak * work.tickets.len().min(history.losses.len() + 1) as i64);
            }
            for (job, _, ran, shown) in &resets {
                let era = era_of(&shown.periods[PRESENT]);
                let is_before =
                    work.began < ran.order || self.commands[work.tickets[0]].asked_at <= job.finished_at;
                let may_be_its = work.eras[era] || last_loss.is_some() && history.has_other_anchors;
                if !is_before || !may_be_its {
                    continue;
                }
                // A process that lives has seen the reset, and no later loss has undone it or that sight.
                let stands = history.losses.iter().all(|loss| *loss < ran.order)
                    || !ran.is_lost_alone
                        && job.outcome == Some(Ok(()))
                        && !self.has_died(job.process)
                        && !is_lost_again;
                // Work that a failover has lost is unconfirmed until it is put back.
                let is_lost = |&ticket: &usize| {
                    self.job_of(ticket).and_then(|job| job.ran.as_ref()).is_some_and(|ran| ran.is_lost_alone)
                };
                let is_confirmed = work.confirmed < ran.order && !work.tickets.iter().any(is_lost);
                let is_wiped = stands && is_confirmed && !work.eras[1 - era];
                // A refund that crosses a reset may be taken from other work.
                (low, high) =
                    if is_wiped { (0, 0) } else { (low.min(work.least - work.peak), high.max(work.peak)) };
                if is_wiped {
                    break;
                }
            }
            let is_sure = (0..2).all(|era| !work.eras[era] || eras.contains(&era));
            (least, most) = (least + if is_sure { low } else { low.min(0) }, most + high);
        }
        // Nobody takes back what a dead process had in flight. If the account is lost again, an older offer may include another's.
        let phantoms = self.withdrawn(history).filter(|(job, _)| {
            self.has_died(job.process) || is_lost_again || job.request.job.is_some() && last_loss.is_some()
        });
        most += phantoms.map(|(job, tier)| cost_of(&job.request, tier)).sum::<i64>();
        // A process that has not seen the second of two accounts put right cannot tell that a call in doubt is in a third's floor.
        most += if is_lost_again { self.units_in_doubt(history, 1) } else { 0 };
        // In doubt, bill less: after a loss or a reset nobody can tell whether these ran, or in which period.
        if last_loss.is_some() || !resets.is_empty() {
            // Another anchor may show the two periods of a process to be one.
            least -= self.units_in_doubt(history, if history.has_other_anchors { 2 } else { eras.len() });
        }
        // A `restore` raises the count to its figure. Only what Redis had not been asked for by then adds to that.
        let mut restores = [0; 2];
        for (job, tier, ran, shown) in runs().filter(|(job, ..)| has_purpose(&job.request, Purpose::Restore))
        {
            let count = job
                .request
                .update(tier)
                .and_then(|update| update.restore)
                .map_or(0, |(_, count)| count as i64);
            let is_later = |work: &&Work| {
                work.confirmed > ran.order
                    && (work.is_job || last_loss >= Some(ran.order) || !self.is_late_for(work, job))
            };
            let later: i64 =
                works.iter().filter(is_later).map(|work| work.peak * work.tickets.len() as i64).sum();
            let era = era_of(&shown.periods[PRESENT]);
            let is_near_turn = era == 1 && (history.has_other_anchors || job.submitted_at.millis() < TURN);
            for era in
                [era].into_iter().chain([0, 1].into_iter().filter(|_| is_near_turn || last_loss.is_some()))
            {
                restores[era] = restores[era].max(count + later);
            }
        }
        let restored: Vec<_> = eras.iter().map(|&era| restores[era]).collect();
        most = if let [one] = restored[..] { most.max(one) } else { most + restored.iter().sum::<i64>() };
        let invariant = match last_loss {
            _ if !resets.is_empty() => 21,
            Some(_) => 20,
            None => 13,
        };
        (least, most, invariant)
    }

    /// Whether an outage had admitted all of the work before the `restore` was made, so that the saved count has it.
    fn is_late_for(&self, work: &Work, restore: &Trip) -> bool {
        work.tickets.iter().all(|&ticket| {
            let answer = self.commands[ticket].answer.as_ref();
            answer.is_some_and(|it| {
                it.source == Some(Source::Outage) && it.given_at + SLOP < restore.submitted_at
            })
        })
    }

    /// With a ledger, the present period may have its count instead, and the one before is not kept right.
    fn judge_bill(&self, history: &History, stored: &Snapshot, follows_ledger: Option<bool>) {
        let works = self.works_of(history);
        let is_in = |era: usize| stored.periods.iter().find(|period| era_of(period) == era);
        let present = stored.periods[PRESENT];
        let is_judged =
            |eras: &&[usize]| follows_ledger.is_none_or(|follows| **eras == [era_of(&present)] && !follows);
        for eras in [&[0][..], &[1], &[0, 1]].into_iter().filter(is_judged) {
            let held: i64 = eras.iter().filter_map(|&era| is_in(era)).map(|period| period.count.units).sum();
            let (least, most, invariant) = self.bill(history, &works, eras);
            // The ledger takes back what was put back, if a process was killed before it wrote.
            let least = least + present.restored.min(0);
            assert!(
                (least..=most).contains(&held),
                "invariant {invariant}: periods {eras:?} hold {held}, and not {least} to {most}, after losses at {:?}: {stored:?}",
                history.losses
            );
        }
        // Callers settle every reservation. A job's may be left behind when a ledger moves its period's bounds.
        let may_be_open = works.iter().any(|work| work.is_job && !history.losses.is_empty())
            || follows_ledger.is_some() && history.has_other_anchors
            || history.jobs.iter().any(|(job, _)| self.has_died(self.jobs[*job].process));
        let is_closed = stored.periods.iter().all(|period| period.count.reserved == 0);
        require!(13, is_closed || may_be_open, "a reservation stays open: {stored:?}");
    }

    /// One command, with its process, for each living process and each account of which Redis has lost something, if the process has
    /// used it. With a ledger, the first process also reads those, and those that a dead process has used.
    pub fn users_of_lost_accounts(&self) -> Vec<(usize, usize)> {
        let users_of = |history: &History| {
            let users = history.commands.iter().map(|(ticket, _)| (self.commands[*ticket].process, *ticket));
            let mut users: BTreeMap<_, _> = users.collect();
            let has_lost =
                !history.losses.is_empty() || self.has_ledger && users.keys().any(|it| self.has_died(*it));
            users.extend(self.has_ledger.then_some((0, history.commands[history.commands.len() - 1].0)));
            users.retain(|process, _| has_lost && !self.has_died(*process));
            users.into_iter().map(|(process, ticket)| (ticket, process))
        };
        self.accounts.values().flat_map(users_of).collect()
    }

    pub(super) fn balance_accounts(
        &mut self,
        read: &mut impl FnMut(&Request) -> Reading,
        ledger: Option<&LedgerTables>,
    ) {
        for history in std::mem::take(&mut self.accounts).values() {
            let (ticket, tier) = history.commands[0];
            let request = &self.commands[ticket].request;
            self.focus = request.client_id();
            let claims = PerTier::from_elem(Default::default(), request.policy().tiers.len());
            let reading = read(&request.follow_up(Command::Usage { claims, at: None }));
            let stored = reading.account(tier).expect("it is a period");
            self.account_in_focus = ledger.map(|_| self.account_key(history)).unwrap_or_default();
            let follows_ledger = ledger.map(|tables| self.judge_ledger(history, stored, tables));
            self.judge_bill(history, stored, follows_ledger);
            self.judge_thresholds(history, stored);
        }
    }
}

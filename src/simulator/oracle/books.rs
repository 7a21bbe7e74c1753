//! The true count, and the books.
//!
//! When a server runs a command's job, the true count takes in what the *caller* asked for, as the docs describe it. So if
//! the engine changes, drops or repeats a charge on the way, the servers and the true count come to differ.
//!
//! A fault may lose these, and nothing else. `bills` asks more of a period.
//!
//! - A check whose reply was lost stays charged, once. `holds` says what becomes of its slot.
//! - A settlement, block or reset that met an outage runs once or not at all.
//! - A share whose reply was lost, or that could not be given back, stays charged. `shares` bounds its size.
//! - A process that dies loses what it was about to give back.
//! - A server that restarts, fails over or evicts loses what it had counted.

use super::counts::{Correction, CounterId};
use super::{Answered, Asked, ByCounter, Manner, Oracle, Ran, Trip, terms_of};
use crate::algorithm::{Meter, Terms};
use crate::clock::{Micros, Millis};
use crate::command::{Command, OnRefusal, Purpose, Reply, Request, Sender};
use crate::decision::{Cause, Reading, Source};
use crate::policy::PerTier;
use crate::simulator::postgres::LedgerTables;
use hashbrown::{HashMap, HashSet};

#[derive(Default)]
pub struct Books {
    /// The job of each process's last reset.
    resets: ByCounter<usize>,
    /// When the servers last lost anything of a counter.
    pub lost_at: HashMap<CounterId, Micros>,
    /// By serial: the jobs of admissions whose replies have come, and that are neither handed to a caller nor undone.
    unclaimed: HashMap<u64, usize>,
    /// By key: how many provisional charges are not confirmed, and since when there have been any.
    provisional: ByCounter<(usize, Micros)>,
}

impl Oracle {
    /// Whether the servers have lost anything of the counter since then.
    pub(super) fn has_lost(&self, counter: CounterId, since: Micros) -> bool {
        self.books.lost_at.get(&counter).is_some_and(|at| *at >= since)
    }

    /// Whether the process has reset the counter, by this job or a later one.
    pub(super) fn is_reset_since(&self, process: usize, counter: CounterId, job: usize) -> bool {
        self.books.resets.get(&(process, counter)).is_some_and(|reset| *reset >= job)
    }

    pub(super) fn was_reset_in_wait(&self, ticket: usize, counter: CounterId) -> bool {
        let command = &self.commands[ticket];
        let reset = self.books.resets.get(&(command.process, counter));
        command.is_waiter() && reset.is_some_and(|&job| self.jobs[job].finished_at >= command.asked_at)
    }

    /// A reset acts on its own process at once, even if it never reaches Redis.
    pub(super) fn reset_submitted(&mut self, number: usize) {
        let Trip { process, request, reached, .. } = &self.jobs[number];
        for counter in reached.cleared_by(request) {
            self.books.resets.insert((*process, counter), number);
            self.knowledge.lift(*process, counter);
            self.shares.reset_by(*process, counter);
        }
    }

    /// A job asks for the costs that its caller gave, and for the `max` that the rules give.
    pub(super) fn judge_job(&mut self, ticket: usize, number: usize, was_sent_back: bool) {
        let (Asked { request: asked, reached, .. }, job) = (&self.commands[ticket], &self.jobs[number]);
        let costs =
            |request: &Request| terms_of(request).iter().map(|terms| terms.cost).collect::<PerTier<_>>();
        let is_same = job.request.sender == Sender::Exemption || costs(asked) == costs(&job.request);
        require!(
            12,
            is_same && reached.tiers == job.reached.tiers,
            "job {number} is not what {ticket} asked"
        );
        self.judge_ruled_job(ticket, number, was_sent_back);
    }

    pub(super) fn admission_received(&mut self, number: usize) {
        let request = &self.jobs[number].request;
        if !request.command.is_charge() {
            self.books.unclaimed.insert(request.serial, number);
        }
    }

    /// A settlement of the engine's own is an estimate's late charge or a repair, returns units of a share, or else undoes an admission. That is only for
    /// a waiter who has gone, and for a hold that a Redis which has lost data gave past the cap.
    pub(super) fn own_settlement_submitted(&mut self, number: usize) {
        let Command::Settle(settlement) = &self.jobs[number].request.command else { unreachable!() };
        if matches!(settlement.purpose, Purpose::Late | Purpose::Repair) {
            return;
        }
        let Some(admission) = self.books.unclaimed.remove(&settlement.receipt.serial) else {
            return self.share_sent_back(number);
        };
        let job = &self.jobs[admission];
        let answer = job.command.and_then(|ticket| self.commands[ticket].answer.as_ref());
        let has_gone =
            answer.is_some_and(|answer| answer.source.is_none() || answer.cause == Some(Cause::LineFull));
        let is_over_cap = self.has_filled_a_cap(job.process, &job.reached, &terms_of(&job.request));
        require!(17, has_gone || is_over_cap, "job {number} undoes job {admission}");
        let given: Vec<_> = self.corrections_by(number).iter().map(|each| (each.units, each.ends)).collect();
        let due: Vec<_> = self.refunds_of(admission).collect();
        require!(12, given == due, "job {number} gives back {given:?} of job {admission}, and not {due:?}");
    }

    /// For each tier: what undoes an admission, and the end of its charge. `bills` judges a period.
    fn refunds_of(&self, admission: usize) -> impl Iterator<Item = (i64, Option<Millis>)> {
        let job = &self.jobs[admission];
        let ran = job.ran.as_ref().expect("it was admitted");
        job.reached.tiers.iter().zip(&ran.after).zip(terms_of(&job.request)).map(
            move |((&counter, gauge), terms)| {
                let ends = gauge.end_of_charge(ran.at);
                let is_void = terms.cost == 0
                    || gauge.is_cap()
                    || gauge.is_period()
                    || self.is_reset_since(job.process, counter, admission);
                if is_void { (0, None) } else { (-(terms.cost as i64), Some(ends)) }
            },
        )
    }

    pub(super) fn book_admission(&mut self, answer: &Answered) {
        let (ticket, job) = (answer.ticket, self.commands[answer.ticket].job);
        let mut ends = answer.tiers.iter().map(|tier| tier.ends).collect();
        if answer.source == Some(Source::Store) {
            let is_charged = job.is_some() && self.books.unclaimed.remove(&answer.serial) == job;
            require!(3, is_charged, "{} is admitted on no charge of its own", self.describe(ticket));
            let ran = self.job_of(ticket).and_then(|job| job.ran.as_ref()).expect("it is charged");
            ends =
                ran.after.iter().take(answer.tiers.len()).map(|gauge| gauge.end_of_charge(ran.at)).collect();
        }
        let precedes =
            job.filter(|&job| self.jobs[job].request.serial == answer.serial).unwrap_or(self.jobs.len());
        let command = &mut self.commands[ticket];
        (command.precedes, command.ends) = (precedes, ends);
        if command.request.locking.is_provisional() && answer.source != Some(Source::Rule) {
            let (count, since) =
                self.books.provisional.entry((command.process, command.reached.key)).or_default();
            (*since, *count) = (if *count == 0 { self.now } else { *since }, *count + 1);
        }
    }

    /// A provisional charge is final.
    pub(super) fn confirmed(&mut self, ticket: usize) {
        let Asked { process, reached, .. } = &self.commands[ticket];
        self.books.provisional.entry((*process, reached.key)).and_modify(|(count, _)| *count -= 1);
    }

    /// For a job whose refusal would start a lock.
    pub(super) fn require_leave_to_lock(&self, number: usize) {
        let Trip { process, request, reached, .. } = &self.jobs[number];
        let provisional = self.books.provisional.get(&(*process, reached.key));
        let may_be_refunded = provisional.is_some_and(|(count, since)| *count > 0 && *since < self.now);
        let Asked { request: check, is_failure, .. } = &self.commands[request.ticket as usize];
        let is_asked_to = check.locking.on_refusal() == OnRefusal::Lock || *is_failure;
        require!(10, is_asked_to && !may_be_refunded, "job {number} would start a lock, though it may not");
    }

    /// What a caller's settlement or `charge` should do. A tier that its process has reset since gets nothing back, and an
    /// exempt check and a job's `charge` touch only periods.
    pub(super) fn corrections_of(&self, ticket: usize) -> Vec<Correction> {
        let command = &self.commands[ticket];
        let Command::Settle(settlement) = &command.request.command else { unreachable!() };
        let correction = |(place, &counter): (usize, &CounterId)| {
            let (kept, source) = (settlement.claims[place].cost as i64, settlement.receipt.source);
            let Manner::Settles(admission) = command.manner else {
                let is_void = command.request.job.is_some() && command.request.quota(place).is_none();
                return Correction { units: if is_void { 0 } else { kept }, ..Correction::default() };
            };
            let Asked { request, precedes, ends, .. } = &self.commands[admission];
            let units = kept - request.terms(place).cost as i64;
            let is_void = source == Source::Rule && request.quota(place).is_none()
                || units < 0
                    && request.quota(place).is_none()
                    && self.is_reset_since(command.process, counter, *precedes);
            let ends = (units < 0).then_some(ends[place]);
            Correction { units: if is_void { 0 } else { units }, ends, max: 0 }
        };
        command.reached.tiers.iter().enumerate().map(correction).collect()
    }

    /// What a job that settles does to each tier. For a command that is what the caller asked for, whatever the job says.
    pub(super) fn corrections_by(&self, number: usize) -> PerTier<Correction> {
        let Trip { request, command, .. } = &self.jobs[number];
        let Command::Settle(settlement) = &request.command else { unreachable!() };
        let correction = |place: usize| {
            let (charge, claim) = (settlement.receipt.charges[place], settlement.claims[place]);
            let (units, ends) = match command.map(|ticket| &self.commands[ticket]) {
                Some(exempt) if exempt.is_acquire() => (0, None),
                Some(command) => return Correction { max: claim.max, ..command.corrections[place] },
                None => {
                    let units = claim.cost as i64 - charge.units as i64;
                    (units, (units < 0).then_some(charge.ends))
                }
            };
            Correction { units, ends, max: claim.max }
        };
        (0..settlement.claims.len()).map(correction).collect()
    }

    pub(super) fn book_run(&mut self, job: usize, reply: &Reply) -> Ran {
        let (at, request, reached) =
            (self.time(), self.jobs[job].request.clone(), self.jobs[job].reached.clone());
        let reading = reply.map(|reading| reading).reading();
        if let Some(reading) = reading {
            self.follow_accounts(job, reading, matches!(reply, Reply::Acquire { admitted: true, .. }));
        }
        let mut ran =
            Ran { at, order: self.runs, yes: true, before: self.counts.copy(&reached), ..Ran::default() };
        let terms = terms_of(&request);
        match (&request.command, reply) {
            (Command::Acquire(..), Reply::Acquire { admitted: true, .. }) => {
                let fits = self.counts.fits(&reached, &terms, at) || request.command.is_charge();
                require!(3, fits, "job {job} is admitted past max: {:?}", ran.before);
                self.admission_ran(job, &terms);
                self.counts.charge(&reached, &terms, request.hold, at);
            }
            (Command::Share { .. }, &Reply::Share { units, .. }) => {
                self.share_taken(job, units);
                let terms: PerTier<_> = terms.iter().map(|terms| Terms { cost: units, ..*terms }).collect();
                self.counts.charge(&reached, &terms, 0, at);
                ran.units = units;
            }
            (_, Reply::Acquire { admitted: yes, .. } | Reply::Peek { fits: yes, .. }) => ran.yes = *yes,
            (Command::Settle(_), &Reply::Settle { returned, .. }) => {
                ran.yes = returned;
                self.counts.correct(&reached, &self.corrections_by(job), at);
                let key = self.counts.get(reached.key);
                if returned && key.is_locked_by_failure && key.locked_until > at {
                    let key = self.counts.edit(reached.key);
                    (key.locked_until, key.locks) = (Millis::ZERO, key.locks - 1);
                }
            }
            _ => self.counts.change(&reached, &request, at),
        }
        self.shares_ran(job);
        self.estimates.charged_by(&self.jobs[job]);
        if let Some(reading) = reading {
            self.follow_accounts(job, reading, false);
            self.judge_bounds(job, reading);
            ran.accounts.extend(reading.accounts.iter().flat_map(|accounts| accounts.iter().cloned()));
            // The reply to a change shows only its periods.
            if !terms.is_empty() {
                self.compare(&request, &reached.tiers, reading);
                self.judge_check(job, &terms, reading, &mut ran);
            }
        }
        ran.after = self.counts.copy(&reached);
        ran
    }

    /// A server refuses only for want of room, for a lock, or for another process's turn. It locks only whom it may.
    fn judge_check(&mut self, number: usize, terms: &[Terms], reading: &Reading, ran: &mut Ran) {
        let Trip { request, reached, .. } = &self.jobs[number];
        let (at, locked_until) = (ran.at, reading.locked_until);
        ran.is_kept = !ran.yes && self.counts.fits(reached, terms, at) && locked_until <= at;
        require!(
            10,
            !ran.is_kept || request.command.turn().is_some(),
            "job {number} is refused with room for it"
        );
        ran.is_due_to_shares = !ran.yes && request.limiter.leases && self.shares_explain(reached, terms);
        let earlier = self.counts.get(reached.key).locked_until;
        if locked_until > earlier.max(at) && !matches!(request.command, Command::Block { .. }) {
            require!(10, !ran.is_due_to_shares, "job {number} is locked out by units that shares hold");
            let key = self.counts.edit(reached.key);
            let due = request
                .lockout()
                .map(|lockout| at + lockout.0[usize::from(key.locks).min(lockout.0.len() - 1)]);
            require!(
                10,
                due == Some(locked_until),
                "job {number} locks until {locked_until:?}, and not {due:?}"
            );
            let steps = request.lockout().map_or(0, |lockout| lockout.0.len() as u8);
            (key.locks, key.is_locked_by_failure) = ((key.locks + 1).min(steps), request.is_failure());
        }
        if let Command::Block { .. } = request.command {
            self.counts.edit(reached.key).is_locked_by_failure = false;
        }
        if locked_until != earlier {
            self.counts.edit(reached.key).locked_until = locked_until;
        }
    }

    fn compare(&self, request: &Request, counters: &[CounterId], reading: &Reading) {
        for ((&counter, usage), tier) in counters.iter().zip(&reading.usage).zip(&request.policy().tiers) {
            let gauge = self.counts.get(counter);
            let (kept, counted) = (gauge.used(reading.at), usage.used(tier.window, reading.at));
            require!(
                12,
                counted == kept || gauge.is_period(),
                "Redis counts {counted} for {kept} kept in {}",
                tier.label()
            );
        }
    }

    /// A change is never dropped, unless it has nothing to do or settles what an outage decided.
    pub(super) fn change_answered(&mut self, answer @ &Answered { ticket, .. }: &Answered) {
        let command = &self.commands[ticket];
        if let Command::Settle(settlement) = &command.request.command {
            if settlement.receipt.source.is_outage() {
                return self.settle_locally(answer);
            } else if command
                .corrections
                .iter()
                .enumerate()
                .all(|(tier, each)| each.units == 0 || command.request.quota(tier).is_some())
            {
                return;
            }
        }
        let is_tried = self.job_of(ticket).is_some_and(|job| job.outcome.is_some());
        require!(12, is_tried, "{} is dropped", self.describe(ticket));
    }

    /// When all is quiet: every counter is the sum of what was kept, no share is held, and no slot is taken. `read` gives what
    /// the servers have for a `usage`.
    pub fn balance(&mut self, mut read: impl FnMut(&Request) -> Reading, ledger: Option<&LedgerTables>) {
        let mut seen = HashSet::new();
        for Trip { request, reached, .. } in self.jobs.iter().filter(|job| job.ran.is_some()) {
            if reached.tiers.iter().filter(|&&counter| seen.insert(counter)).count() > 0 {
                self.focus = request.client_id();
                let claims: PerTier<_> = reached.tiers.iter().map(|_| Default::default()).collect();
                let usage = request.follow_up(Command::Usage { claims, at: None });
                self.compare(request, &reached.tiers, &read(&usage));
            }
        }
        for &job in self.books.unclaimed.values() {
            self.focus = self.jobs[job].request.client_id();
            let is_void = self.refunds_of(job).all(|(units, _)| units == 0);
            require!(
                12,
                is_void || self.processes[self.jobs[job].process].is_dead,
                "job {job} admits nobody"
            );
        }
        self.balance_accounts(&mut read, ledger);
        self.balance_estimates();
        self.require_no_slot_taken();
        self.require_no_share_held();
    }
}

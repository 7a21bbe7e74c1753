//! The true count, and the books.
//!
//! When a server runs a command's job, the ledger takes in what the *caller* asked for, as the docs describe it. So if
//! the engine changes, drops or repeats a charge on the way, the servers and the ledger come to differ.
//!
//! A fault may lose these, and nothing else:
//!
//! - A check whose reply was lost stays charged, once. `holds` says what becomes of its slot.
//! - A settlement, block or reset that met an outage runs once or not at all.
//! - A share whose reply was lost, or that could not be given back, stays charged. `shares` bounds its size.
//! - A process that dies loses what it was about to give back.

use super::ledger::{Counter, Ledger};
use super::{Answer, Job, Kind, Oracle, Run};
use crate::algorithm::Meter as _;
use crate::clock::{Micros, Millis};
use crate::command::{Command, Locking, Reply, Request};
use crate::decision::{Reading, Source};
use crate::key::Id;
use crate::policy::Claim;
use std::collections::{BTreeMap, HashMap};

#[derive(Default)]
pub struct Books {
    pub ledger: Ledger,
    /// By process: the ticket of its last reset of each counter.
    resets: HashMap<(usize, Counter), usize>,
    /// By settlement: the tiers whose charges its process has reset since. Those get nothing back.
    voided: HashMap<usize, Vec<bool>>,
    /// By client: when its lock ends.
    locks: HashMap<Id, Millis>,
    /// The ticket of a check for each client and part, with which to read its counters at the end.
    checks: BTreeMap<(Id, Vec<Id>), usize>,
    /// By process and serial: admissions whose replies have come, and that are neither handed to a caller nor undone.
    unclaimed: BTreeMap<(usize, u64), usize>,
    /// By process and client: how many provisional charges are not confirmed, and since when there have been any.
    provisional: HashMap<(usize, Id), (usize, Micros)>,
}

impl Books {
    pub fn wipe(&mut self) {
        self.ledger.wipe();
        self.locks.clear();
    }
}

impl Oracle {
    pub(super) fn book_command(&mut self, ticket: usize) {
        let (record, books) = (&self.records[ticket], &mut self.books);
        let (process, request) = (record.process, &record.request);
        match request.command {
            Command::Acquire(ref claims, _) => {
                books.ledger.meters(request, claims);
                books.checks.insert((request.id, request.part_ids().collect()), ticket);
            }
            Command::Reset(_) => {
                books.resets.extend(Counter::cleared_by(request).map(|counter| ((process, counter), ticket)));
                self.shares.reset_by(process, request.id, self.jobs.len());
            }
            _ => {}
        }
        if let Kind::Settles(admission) = record.kind {
            let voided =
                Counter::all(request).map(|counter| self.is_reset_since(admission, counter)).collect();
            self.books.voided.insert(ticket, voided);
        }
    }

    pub(super) fn is_reset_since(&self, admission: usize, counter: Counter) -> bool {
        let record = &self.records[admission];
        self.books.resets.get(&(record.process, counter)).is_some_and(|reset| *reset >= record.precedes)
    }

    pub(super) fn charge_confirmed(&mut self, number: usize) {
        self.books.unclaimed.insert((self.jobs[number].process, self.jobs[number].request.serial), number);
    }

    /// A settlement of the engine's own undoes an admission that nobody wants, or else returns units of a share.
    pub(super) fn return_submitted(&mut self, number: usize) {
        let job = &self.jobs[number];
        let Command::Settle(settlement) = &job.request.command else { unreachable!("it is a settlement") };
        let Some(admission) = self.books.unclaimed.remove(&(job.process, settlement.receipt.serial)) else {
            return self.share_sent_back(number);
        };
        let Job { request, run, .. } = &self.jobs[admission];
        let (run, claims) = (run.as_ref().expect("it was admitted"), request.command.claims());
        for (counter, meter) in Counter::all(request)
            .zip(&run.meters)
            .filter(|(of, meter)| !meter.is_cap() && claims[of.place].cost > 0)
        {
            let (surplus, cost) = (settlement.surplus(counter.place), claims[counter.place].cost);
            let is_whole = surplus.units == cost && surplus.ends == meter.end_of_charge(run.at);
            let is_void = surplus.units == 0 && self.books.resets.contains_key(&(job.process, counter));
            require!(12, is_whole || is_void, "job {number} undoes {surplus:?} of job {admission}");
        }
    }

    pub(super) fn book_admission(&mut self, answer: &Answer) {
        let record = &self.records[answer.ticket];
        if answer.source == Some(Source::Store) {
            let is_charged = self.books.unclaimed.remove(&(record.process, answer.serial)).is_some();
            require!(3, is_charged, "{} is admitted on no charge of its own", self.describe(answer.ticket));
        }
        if record.request.locking == Locking::Provisional {
            let (count, since) =
                self.books.provisional.entry((record.process, record.request.id)).or_default();
            (*since, *count) = (if *count == 0 { self.now } else { *since }, *count + 1);
        }
    }

    /// A provisional charge is final. Returns its key.
    pub fn confirmed(&mut self, ticket: usize) -> Id {
        let record = &self.records[ticket];
        self.books
            .provisional
            .entry((record.process, record.request.id))
            .and_modify(|(count, _)| *count -= 1);
        record.request.id
    }

    /// For a job whose refusal would start a lock.
    pub(super) fn require_leave_to_lock(&self, number: usize) {
        let Job { process, request, .. } = &self.jobs[number];
        let may_be_refunded = self
            .books
            .provisional
            .get(&(*process, request.id))
            .is_some_and(|(count, since)| *count > 0 && *since < self.now);
        let is_asked_to = self.records[request.ticket as usize].request.locking != Locking::Never;
        require!(10, is_asked_to && !may_be_refunded, "job {number} would start a lock, though it may not");
    }

    /// For each tier of a settlement: what it should return, when that charge ends, and its debt with the tier's `max`.
    pub(super) fn corrections(&self, ticket: usize) -> Vec<(u64, Millis, Claim)> {
        let record = &self.records[ticket];
        let (Command::Settle(settlement), Kind::Settles(admission)) = (&record.request.command, record.kind)
        else {
            unreachable!("it is a settlement")
        };
        let admission = &self.records[admission];
        let tiers = admission.request.command.claims().iter().zip(&settlement.claims).enumerate();
        let correction = |(place, (charged, kept)): (usize, (&Claim, &Claim))| {
            let surplus =
                if self.books.voided[&ticket][place] { 0 } else { charged.cost.saturating_sub(kept.cost) };
            let ends = admission.ends.get(place).copied().unwrap_or_default();
            (surplus, ends, Claim { cost: kept.cost.saturating_sub(charged.cost), ..*kept })
        };
        tiers.map(correction).collect()
    }

    pub(super) fn book_run(&mut self, job: usize, reply: &Reply) -> Run {
        let (at, Job { command, request, .. }) = (self.time(), &self.jobs[job]);
        let (command, mut request) = (*command, request.clone());
        let mut run = Run {
            at,
            yes: true,
            meters: vec![],
            locked_until: Millis::ZERO,
            is_due_to_shares: false,
            is_kept: false,
            units: 0,
        };
        if let (Some(ticket), Command::Acquire(claims, _)) = (command, &mut request.command) {
            *claims = self.records[ticket].request.command.claims().into();
        }
        match (&request.command, reply) {
            (Command::Acquire(claims, _), &Reply::Acquire { admitted: true, .. }) => {
                self.require_room(job, &request, claims);
                let ends = self.books.ledger.charge(&request, claims, at);
                // A job may run after its process has given up on it, and has counted the check by itself.
                if let Some(ticket) = command.filter(|_| self.jobs[job].outcome.is_none()) {
                    self.records[ticket].ends = ends;
                }
            }
            (Command::Share { claims, .. }, &Reply::Share { units, .. }) => {
                let claims: Vec<_> = claims.iter().map(|claim| Claim { cost: units, ..*claim }).collect();
                self.books.ledger.meters(&request, &claims);
                self.share_taken(job, units);
                self.books.ledger.charge(&request, &claims, at);
                run.units = units;
            }
            (Command::Place(_), _) => {}
            (_, Reply::Acquire { admitted: yes, .. } | Reply::Peek { fits: yes, .. }) => run.yes = *yes,
            (Command::Settle(settlement), &Reply::Settle { returned, .. }) => {
                run.yes = returned;
                let corrections = match command {
                    Some(ticket) => self.corrections(ticket),
                    None => {
                        self.share_returned(job);
                        let tiers = settlement.receipt.charges.iter().zip(&settlement.claims);
                        tiers
                            .map(|(charge, claim)| {
                                (charge.units - claim.cost, charge.ends, Claim { cost: 0, ..*claim })
                            })
                            .collect()
                    }
                };
                settle(&mut self.books.ledger, &request, &corrections, at);
            }
            (Command::Reset(_), _) => {
                self.books.ledger.reset(&request);
                if request.parts.is_none() {
                    self.books.locks.remove(&request.id);
                    self.shares.reset(request.id);
                }
            }
            (Command::Block { span, .. }, _) => self.shares.block(request.id, self.now, *span),
            (Command::Renew, _) => {
                self.books.ledger.edit_caps(&request, |cap| cap.keep(request.hold, cap.end_of_charge(at)))
            }
            (Command::Release, _) => self.books.ledger.edit_caps(&request, |cap| cap.release(request.hold)),
            _ => unreachable!("{reply:?} answers {:?}", request.command),
        }
        if let Reply::Acquire { reading, .. }
        | Reply::Peek { reading, .. }
        | Reply::Block { reading }
        | Reply::Share { reading, .. } = reply
        {
            self.compare(&request, reading);
            run.meters = self.books.ledger.meters(&request, request.command.claims());
            run.locked_until = reading.locked_until;
            let has_room = run
                .meters
                .iter()
                .zip(request.command.claims())
                .all(|(meter, claim)| meter.fits(claim.cost, at));
            run.is_kept = !run.yes && has_room && reading.locked_until <= at;
            require!(
                10,
                !run.is_kept || request.command.turn().is_some(),
                "job {job} is refused with room for it"
            );
            run.is_due_to_shares =
                !run.yes && request.limiter.leases && self.shares.explain(&request, &run, self.now);
            let earlier = self.books.locks.insert(request.id, reading.locked_until).unwrap_or_default();
            if reading.locked_until > earlier.max(at) && matches!(reply, Reply::Acquire { .. }) {
                let may_be_spent = self.kept_back(self.jobs[job].process, request.id, 0) > 0;
                let is_deserved = !run.is_due_to_shares || may_be_spent;
                require!(10, is_deserved, "job {job} is locked out by units that shares hold");
                require!(10, request.lockout().is_some(), "job {job} starts a lock, though it may not");
            }
        }
        run
    }

    fn require_room(&mut self, job: usize, check: &Request, claims: &[Claim]) {
        let at = self.time();
        for (meter, claim) in self.books.ledger.meters(check, claims).iter().zip(claims) {
            require!(3, meter.fits(claim.cost, at), "job {job} is admitted past max: {meter:?}");
        }
    }

    fn compare(&self, check: &Request, reading: &Reading) {
        for (counter, usage) in Counter::all(check).zip(&reading.usage) {
            let counted = usage.used(check.policy().tiers[counter.place].window, reading.at);
            let kept = self.books.ledger.get(counter).map_or(0, |meter| meter.used(reading.at));
            let label = || check.policy().label();
            require!(
                12,
                counted == kept,
                "Redis counts {counted} for {kept} kept: {counter:x?} of {}",
                label()
            );
        }
    }

    /// Whether the key was reset while the settled check waited. Its admission may have been kept back, and so wiped.
    fn was_reset_in_its_wait(&self, ticket: usize) -> bool {
        let Kind::Settles(admission) = self.records[ticket].kind else { return false };
        let record = &self.records[admission];
        let reset = self.books.resets.get(&(record.process, Counter::of(&record.request, 0)));
        reset.is_some_and(|reset| (admission..record.precedes).contains(reset))
    }

    /// A change is never dropped, unless it has nothing to do.
    pub(super) fn book_change(&mut self, &Answer { ticket, .. }: &Answer) {
        let is_void = match &self.records[ticket].request.command {
            Command::Settle(settlement) => {
                settlement.receipt.source.is_outage()
                    || settlement.receipt.source == Source::Lease && self.was_reset_in_its_wait(ticket)
                    || self.corrections(ticket).iter().all(|(surplus, _, debt)| surplus + debt.cost == 0)
            }
            _ => false,
        };
        let is_tried = self.job_of(ticket).is_some_and(|job| job.outcome.is_some());
        require!(12, is_void || is_tried, "{} is dropped", self.describe(ticket));
    }

    /// When all is quiet: every counter is the sum of what was kept, no share is held, and no slot is taken.
    pub fn balance(&mut self, mut read: impl FnMut(&Request) -> Reading) {
        for check in self.books.checks.values().map(|ticket| &self.records[*ticket].request) {
            self.compare(check, &read(check));
        }
        for job in self.books.unclaimed.values().map(|&number| &self.jobs[number]) {
            let is_void = |counter: Counter| {
                job.request.policy().tiers[counter.place].is_concurrent()
                    || job.request.command.claims()[counter.place].cost == 0
                    || self
                        .books
                        .resets
                        .get(&(job.process, counter))
                        .is_some_and(|reset| *reset >= job.precedes)
            };
            let is_lost = self.processes[job.process].is_dead || Counter::all(&job.request).all(is_void);
            require!(
                12,
                is_lost,
                "{} is charged, and not admitted",
                self.describe(job.request.ticket as usize)
            );
        }
        self.balance_quotas(&mut read);
        self.require_no_slot_taken();
        self.require_no_share_held();
    }
}

pub fn settle(ledger: &mut Ledger, request: &Request, corrections: &[(u64, Millis, Claim)], now: Millis) {
    for (place, &(surplus, ends, debt)) in corrections.iter().enumerate() {
        let meter = ledger.edit(request, place, debt.max);
        if !meter.is_cap() {
            meter.refund(surplus, ends, now);
            meter.charge(debt.cost, now);
        }
    }
}

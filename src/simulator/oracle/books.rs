//! The true count, and the books.
//!
//! When a server runs a command's job, the ledger takes in what the *caller* asked for, as the docs describe it. So if
//! the engine changes, drops or repeats a charge on the way, the servers and the ledger come to differ.
//!
//! A fault may lose these, and nothing else:
//!
//! - A check whose reply was lost stays charged, once. Its slot is free by `ttl`.
//! - A settlement, block or reset that met an outage runs once or not at all.
//! - A share whose reply was lost, or that could not be given back, stays charged. `shares` bounds its size.

use super::ledger::{Counter, Ledger};
use super::{Answer, Job, Oracle, Run};
use crate::algorithm::Meter as _;
use crate::clock::{Micros, Millis};
use crate::command::{Command, Reply, Request};
use crate::decision::Reading;
use crate::engine::Source;
use crate::key::Id;
use crate::policy::Claim;
use crate::store::Failure;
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
    /// By cap and hold: until when its process has been told that it stands.
    promised: HashMap<Counter, HashMap<u64, Micros>>,
    wiped_at: Micros,
}

impl Books {
    pub fn wipe(&mut self, now: Micros) {
        self.ledger.wipe();
        (self.locks, self.promised, self.wiped_at) = (HashMap::new(), HashMap::new(), now);
    }
}

fn caps(request: &Request) -> impl Iterator<Item = Counter> {
    Counter::all(request).filter(|counter| request.policy().tiers[counter.place].is_concurrent())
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
            Command::Reset { .. } => {
                books.resets.extend(Counter::cleared_by(request).map(|counter| ((process, counter), ticket)))
            }
            Command::Settle(_) => {
                let is_void = |counter| books.resets.get(&(process, counter)).copied() > record.settles;
                books.voided.insert(ticket, Counter::all(request).map(is_void).collect());
            }
            Command::Release => {
                caps(request).for_each(|cap| _ = books.promised.entry(cap).or_default().remove(&request.hold))
            }
            _ => {}
        }
    }

    /// For each tier of a settlement: what it should return, when that charge ends, and its debt with the tier's `max`.
    pub(super) fn corrections(&self, ticket: usize) -> Vec<(u64, Millis, Claim)> {
        let record = &self.records[ticket];
        let (Command::Settle(settlement), Some(admission)) = (&record.request.command, record.settles) else {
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
        let (command, request) =
            (*command, command.map_or(request, |ticket| &self.records[ticket].request).clone());
        let mut run =
            Run { at, yes: true, meters: vec![], locked_until: Millis::ZERO, is_due_to_shares: false };
        match (&request.command, reply) {
            (Command::Acquire(claims, _), &Reply::Acquire { admitted: true, .. }) => {
                self.require_room(job, &request, claims);
                if command.is_none() {
                    self.share_taken(job, claims[0].cost);
                }
                let ends = self.books.ledger.charge(&request, claims, at);
                command.into_iter().for_each(|ticket| self.records[ticket].ends = ends.clone());
            }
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
            (Command::Reset { .. }, _) => {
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
        if let Reply::Acquire { reading, .. } | Reply::Peek { reading, .. } | Reply::Block { reading } = reply
        {
            self.compare(&request, reading);
            run.meters = self.books.ledger.meters(&request, request.command.claims());
            run.locked_until = reading.locked_until;
            run.is_due_to_shares = !run.yes && self.shares.explain(&request, &run, self.now);
            let earlier = self.books.locks.insert(request.id, reading.locked_until).unwrap_or_default();
            if reading.locked_until > earlier.max(at) && matches!(reply, Reply::Acquire { .. }) {
                require!(10, !run.is_due_to_shares, "job {job} is locked out by units that shares hold");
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
        for cap in caps(check) {
            let promised = self.books.promised.entry(cap).or_default();
            promised.retain(|_, until| *until > self.now);
            require!(7, (promised.len() as u64) < claims[cap.place].max, "job {job} takes a slot too many");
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

    pub(super) fn book_answer(&mut self, answer: &Answer) {
        let (ticket, record) = (answer.ticket, &self.records[answer.ticket]);
        let (request, job) = (&record.request, self.job_of(ticket));
        let is_confirmed = job.is_some_and(|job| job.outcome == Some(Ok(())));
        match &request.command {
            Command::Acquire(..) if is_confirmed && record.admitted == Some(true) => {
                let is_told = answer.yes && answer.source == Some(Source::Store);
                require!(12, is_told, "{} is charged, and not told so", self.describe(ticket));
            }
            Command::Acquire(..) | Command::Peek(_) => {}
            Command::Settle(settlement) if settlement.receipt.local => {}
            Command::Settle(_) if job.is_none() => {
                let is_due =
                    self.corrections(ticket).iter().any(|(surplus, _, debt)| surplus + debt.cost > 0);
                require!(12, !is_due, "{} is dropped", self.describe(ticket));
            }
            _ => {
                let is_tried = is_confirmed || self.failure_of(ticket) == Some(Failure::Outage);
                require!(12, is_tried, "{} is shed", self.describe(ticket));
            }
        }
        let keeps = matches!(request.command, Command::Acquire(..) | Command::Renew);
        if keeps && is_confirmed && answer.yes && record.asked_at > self.books.wiped_at {
            for cap in caps(request) {
                let ttl = request.policy().tiers[cap.place].window - Millis(1);
                self.books
                    .promised
                    .entry(cap)
                    .or_default()
                    .insert(request.hold, record.asked_at + ttl.micros());
            }
        }
    }

    /// When all is quiet: every counter is the sum of what was kept, no share is held, and no slot is taken.
    pub fn balance(&self, mut read: impl FnMut(&Request) -> Reading) {
        for check in self.books.checks.values().map(|ticket| &self.records[*ticket].request) {
            let peek = Request { command: Command::Peek(check.command.claims().into()), ..check.clone() };
            self.compare(check, &read(&peek));
            let taken = caps(check).filter_map(|cap| self.books.ledger.get(cap)?.holds(self.time()).next());
            require!(12, taken.count() == 0, "a slot of {:x} is still taken", check.id);
        }
        self.shares.require_none_held(self.time());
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

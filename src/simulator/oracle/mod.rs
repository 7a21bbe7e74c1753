//! Watches all that is asked, sent, run and answered, and panics when an invariant breaks.
//!
//! It follows the docs, and reads none of the engine's state. A *command* is what a caller asks of an engine. A *job*
//! is what an engine asks of its store, for a command or on its own account.
//! docs/internals/architecture.md numbers the invariants.
//!
//! | File       | Checks                                                     |
//! | ---------- | ---------------------------------------------------------- |
//! | `delivery` | Each command is answered once and in time, and runs once   |
//! | `books`    | The servers count what the callers kept, and no more       |
//! | `shares`   | Each unit of a share is used or given back                 |
//! | `holds`    | No slot is given twice, and each is renewed and released   |
//! | `waiters`  | A wait ends on time, and the first to come is served first |
//! | `refusals` | A refusal is deserved, and stands through an outage        |
//! | `outages`  | `onStoreError` decides as it should, and the user is told  |
//! | `quotas`   | Periods: late charges are paid, and thresholds told, once  |

/// Panics with the invariant's number unless the condition holds.
macro_rules! require {
    ($invariant:literal, $condition:expr, $($message:tt)+) => {
        if !$condition {
            $crate::simulator::oracle::broken($invariant, concat!(file!(), ":", line!()), format!($($message)+));
        }
    };
}

mod books;
mod delivery;
mod history;
mod holds;
mod ledger;
mod outages;
mod quotas;
mod refusals;
mod shares;
mod waiters;

use super::process::Answer;
use crate::clock::{Micros, Millis};
use crate::command::{Command, OnRefusal, Reply, Request, Sender};
use crate::decision::Cause;
use crate::decision::Source;
use crate::key::Id;
use crate::store::Failure;
use ledger::Meter;
pub use quotas::TURN;
use std::rc::Rc;

const SECOND: Micros = Micros(1_000_000);

/// For timers that fire late, and for times that are rounded to milliseconds.
const SLOP: Micros = Micros(3000);

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Plain,
    /// With its timeout.
    Wait(Micros),
    /// With the ticket of its admission.
    Settles(usize),
}

#[derive(Clone, Default)]
struct Process {
    is_dead: bool,
    /// When its last stall ended, and when its last job did.
    awake_at: Micros,
    finished_at: Micros,
    /// Of the waiters' tries that finished at that time, when the first was submitted.
    tried_at: Micros,
}

pub fn broken(invariant: u8, place: &str, message: String) {
    panic!("invariant {invariant}: {message} ({place})");
}

/// One command's life, by its ticket.
pub struct Record {
    pub process: usize,
    pub request: Request,
    pub asked_at: Micros,
    due: Micros,
    kind: Kind,
    /// Commands from this ticket on came after its charge was asked for.
    precedes: usize,
    /// Its latest job.
    job: Option<usize>,
    /// When each tier's charge leaves by itself.
    ends: Vec<Millis>,
    /// Whether a server admitted it, once one has run it.
    pub admitted: Option<bool>,
    pub answer: Option<Answer>,
}

/// One job's life.
struct Job {
    process: usize,
    request: Request,
    /// The ticket of the command that it serves, if any.
    command: Option<usize>,
    /// Commands from this ticket on came after it.
    precedes: usize,
    submitted_at: Micros,
    was_sent: bool,
    finished_at: Micros,
    /// It was sent, and no reply has proved that it did not run.
    may_have_run: bool,
    has_run: bool,
    run: Option<Run>,
    /// `Ok` if the engine got the reply.
    outcome: Option<Result<(), Failure>>,
}

/// What a server did with a job, and the true count just after.
struct Run {
    at: Millis,
    /// A check fitted, or a settlement returned something.
    yes: bool,
    meters: Vec<Rc<Meter>>,
    locked_until: Millis,
    /// It was refused only because of units that live processes hold in shares.
    is_due_to_shares: bool,
    /// It had room, which was kept for another process.
    is_kept: bool,
    /// The size of a share.
    units: u64,
}

pub struct Oracle {
    pub now: Micros,
    /// How far Redis's clock is ahead of the processes'.
    pub skew: Millis,
    /// It checks only invariants 1, 2 and 6, for a run that has a judge of its own. A check may then take three trips.
    pub is_witness: bool,
    timeout: Micros,
    /// The key that is being judged.
    focus: Id,
    /// The longest that any job has taken, stalls included.
    longest_wait: Micros,
    processes: Vec<Process>,
    pub records: Vec<Record>,
    jobs: Vec<Job>,
    /// All before this ticket are answered.
    oldest: usize,
    /// Checks from then on must reach Redis.
    pub counts_from: Option<Micros>,
    books: books::Books,
    holds: holds::Holds,
    pub waiters: waiters::Waiters,
    pub shares: shares::Shares,
    pub quotas: quotas::Quotas,
    knowledge: refusals::Knowledge,
    outages: Vec<outages::Outages>,
}

impl Oracle {
    pub fn new(processes: usize, timeout: Micros, now: Micros) -> Self {
        Self {
            now,
            skew: Millis::ZERO,
            is_witness: false,
            timeout,
            focus: 0,
            longest_wait: Micros::ZERO,
            processes: vec![Process::default(); processes],
            holds: Default::default(),
            waiters: Default::default(),
            records: Vec::new(),
            jobs: Vec::new(),
            oldest: 0,
            counts_from: None,
            books: Default::default(),
            shares: Default::default(),
            quotas: Default::default(),
            knowledge: Default::default(),
            outages: (0..processes).map(|_| Default::default()).collect(),
        }
    }

    /// Redis's clock.
    fn time(&self) -> Millis {
        self.now.millis() + self.skew
    }

    /// For a message.
    fn describe(&self, ticket: usize) -> String {
        let Record { process, request, asked_at, .. } = &self.records[ticket];
        let (label, age) = (request.policy().label(), (self.now - *asked_at).0);
        format!(
            "{ticket} of process {process} ({label}, key {:x}, {:?}, {age} µs old)",
            request.id, request.command
        )
    }

    pub fn asked(&mut self, process: usize, request: &Request, kind: Kind) {
        let ticket = self.records.len();
        self.focus = request.id;
        // A release waits for its hold's renewal, if that is in flight.
        let patience = match kind {
            // An earlier waiter's try may go twice, and this one's answer waits for it.
            Kind::Wait(timeout) if request.limiter.leases => timeout.saturating_add(SLOP + self.timeout),
            Kind::Wait(timeout) => timeout.saturating_add(SLOP),
            _ if request.command == Command::Release => self.timeout,
            _ => Micros::ZERO,
        };
        let patience = patience.saturating_add(self.timeout * if self.is_witness { 2 } else { 0 });
        self.records.push(Record {
            process,
            request: request.clone(),
            asked_at: self.now,
            due: (self.now + self.timeout).saturating_add(patience),
            kind,
            precedes: ticket + 1,
            job: None,
            ends: Vec::new(),
            admitted: None,
            answer: None,
        });
        if self.is_witness {
            return;
        }
        if request.quotas.is_some() {
            return self.quota_asked(ticket);
        }
        self.book_command(ticket);
        self.mirror(process, request);
        match (kind, &request.command) {
            (Kind::Wait(timeout), _) => self.join_line(ticket, timeout),
            (_, Command::Reset(_)) => self.knowledge.lift(process, request, self.jobs.len()),
            (_, Command::Release) => self.hold_touched(process, request),
            _ => {}
        }
    }

    /// The engine has handed its store a job. Jobs are numbered in this order.
    pub fn submitted(&mut self, process: usize, request: Request) {
        let job = self.jobs.len();
        self.focus = request.id;
        let command = (request.sender != Sender::Engine).then_some(request.ticket as usize);
        self.jobs.push(Job {
            process,
            request: request.clone(),
            command,
            precedes: self.records.len(),
            was_sent: false,
            submitted_at: self.now,
            finished_at: Micros::MAX,
            may_have_run: false,
            has_run: false,
            run: None,
            outcome: None,
        });
        if self.is_witness {
            return;
        }
        self.outages[process].note_backlog(1, self.now);
        command.into_iter().for_each(|ticket| self.link(ticket, job));
        match request.command {
            _ if request.quotas.is_some() => {}
            Command::Acquire(_, OnRefusal::Lock) => self.require_leave_to_lock(job),
            Command::Settle(_) if command.is_none() => self.return_submitted(job),
            Command::Share { .. } => self.shares.calls += 1,
            Command::Renew | Command::Release => {
                (request.command == Command::Release).then(|| self.release_submitted(job));
                self.hold_touched(process, &request);
                // The hold of an admission that is kept back may be given up unseen, while this renewal is on its way.
                if request.command == Command::Release || self.holds.is_owned(process, &request) {
                    self.mirror(process, &request);
                }
            }
            _ => {}
        }
    }

    pub fn ran(&mut self, job: usize, reply: &Reply) {
        self.focus = self.jobs[job].request.id;
        require!(2, !std::mem::replace(&mut self.jobs[job].has_run, true), "job {job} ran twice");
        if self.is_witness {
            return;
        }
        if self.jobs[job].request.quotas.is_some() {
            return self.quota_ran(job, reply);
        }
        let run = self.book_run(job, reply);
        if let Some(ticket) = self.jobs[job].command {
            self.records[ticket].admitted = Some(run.yes);
        }
        if self.jobs[job].request.hold != 0 && run.yes {
            self.hold_ran(job);
        }
        if self.jobs[job].request.command.turn().is_some() {
            self.turn_taken(job, run.is_kept);
        }
        self.jobs[job].run = Some(run);
    }

    /// The store has handed the engine a job's outcome, which it got `at` that time.
    pub fn finished(&mut self, number: usize, outcome: Result<(), Failure>, at: Micros) {
        let job = &mut self.jobs[number];
        self.focus = job.request.id;
        require!(1, job.outcome.replace(outcome).is_none(), "job {number} finished twice");
        let process = &mut self.processes[job.process];
        let tried_at = if job.request.sender == Sender::Line { job.submitted_at } else { self.now };
        process.tried_at =
            tried_at.min(if process.finished_at == self.now { process.tried_at } else { self.now });
        (job.finished_at, process.finished_at) = (self.now, self.now);
        if self.is_witness {
            return;
        }
        self.longest_wait = self.longest_wait.max(self.now - job.submitted_at);
        self.outages[job.process].note_backlog(-1, self.now);
        if job.request.quotas.is_some() {
            return self.quota_finished(number, outcome);
        }
        if let Some(ticket) = job.command.filter(|_| job.request.sender == Sender::Line) {
            self.waiter_job_finished(number, ticket);
        }
        if let Err(failure) = outcome {
            return self.judge_failure(number, failure);
        }
        self.learn(number, at);
        match self.jobs[number].request.command {
            Command::Acquire(..) if self.jobs[number].run.as_ref().is_some_and(|run| run.yes) => {
                self.charge_confirmed(number);
                self.hold_confirmed(number);
            }
            Command::Renew => self.hold_confirmed(number),
            Command::Share { .. } => self.share_received(number),
            _ => {}
        }
    }

    pub fn answered(&mut self, answer: &Answer) {
        self.focus = self.records[answer.ticket].request.id;
        self.judge_delivery(answer);
        if self.is_witness {
            return;
        }
        let record = &self.records[answer.ticket];
        if record.request.quotas.is_some() {
            return self.quota_answered(answer);
        }
        let (is_waiter, is_acquire) =
            (matches!(record.kind, Kind::Wait(_)), matches!(record.request.command, Command::Acquire(..)));
        let was_behind = is_waiter && self.judge_wait(answer);
        match (answer.source, answer.cause) {
            (None, _) if is_waiter => {}
            (None, _) => {
                self.book_change(answer);
                self.mirror_change(answer);
            }
            (_, Some(Cause::LineFull)) => {}
            (_, Some(Cause::PlaceInLine(_))) => self.judge_place_in_line(answer, was_behind),
            (Some(Source::Store), Some(_)) if is_waiter => self.judge_remembered(answer),
            (Some(Source::Store), _) => self.judge_reply(answer),
            (Some(Source::Cache), _) => self.judge_remembered(answer),
            (Some(Source::Lease), _) => self.judge_leased(answer),
            (Some(Source::Outage | Source::Late), _) => {
                self.require_no_known_refusal(answer);
                self.judge_fallback(answer);
            }
            (Some(Source::Rule | Source::Estimate), _) => unreachable!("those have judges of their own"),
            (Some(Source::Overload), _) => self.judge_overload(answer),
        }
        // Not before `judge_leased`, which must see a reset that came while this admission was kept back.
        if is_waiter && answer.source == Some(Source::Lease) {
            self.records[answer.ticket].precedes = self.records.len();
        }
        if is_acquire && answer.yes {
            self.book_admission(answer);
            self.hold_given(answer);
            self.mirror_hold(answer);
        }
    }

    pub fn died(&mut self, process: usize) {
        self.processes[process].is_dead = true;
        self.waiters.died(process);
    }

    /// The servers have lost their counters.
    pub fn wiped(&mut self) {
        self.books.wipe();
        self.holds.wipe(self.now);
        self.shares.wipe();
        self.quotas.wipe();
    }

    /// The latest job of a command.
    fn job_of(&self, ticket: usize) -> Option<&Job> {
        self.records[ticket].job.map(|job| &self.jobs[job])
    }

    /// The earliest time at which an answer may have been decided. A waiter's is held until earlier tries have ended.
    fn decided_from(&self, ticket: usize) -> Micros {
        let (record, process) = (&self.records[ticket], &self.processes[self.records[ticket].process]);
        let may_be_held = matches!(record.kind, Kind::Wait(_)) && process.finished_at == self.now;
        if may_be_held { process.tried_at.max(record.asked_at) } else { self.now }
    }

    fn can_fit(&self, ticket: usize) -> bool {
        let request = &self.records[ticket].request;
        request.policy().terms(request.command.claims()).all(|terms| terms.cost <= terms.capacity)
    }

    /// When `onStoreError` decided a check. That is when its job failed, though a waiter may get its answer later.
    fn fell_back_at(&self, ticket: usize) -> Micros {
        self.failure_of(ticket).and(self.job_of(ticket)).map_or(self.now, |job| job.finished_at)
    }

    fn failure_of(&self, ticket: usize) -> Option<Failure> {
        self.job_of(ticket)?.outcome?.err()
    }
}

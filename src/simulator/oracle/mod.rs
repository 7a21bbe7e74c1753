//! Watches all that is asked, sent, run and answered, and panics when an invariant breaks.
//!
//! It follows the docs, and reads none of the engine's state. A *command* is what a caller asks of an engine. A *job*
//! is what an engine asks of its store, for a command or on its own account. docs/architecture.md numbers the invariants.
//!
//! | File       | Checks                                                     |
//! | ---------- | ---------------------------------------------------------- |
//! | `delivery` | Each command is answered once and in time, and runs once   |
//! | `books`    | The servers count what the callers kept, and no more       |
//! | `shares`   | Each unit of a share is used or given back                 |
//! | `refusals` | A refusal is deserved, and stands through an outage        |
//! | `outages`  | `onStoreError` decides as it should, and the user is told  |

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
mod ledger;
mod outages;
mod refusals;
mod shares;

use super::process::Answer;
use crate::clock::{Micros, Millis};
use crate::command::{Command, Reply, Request};
use crate::engine::Source;
use crate::store::Failure;
use ledger::Meter;
use std::rc::Rc;

const SECOND: Micros = Micros(1_000_000);

pub fn broken(invariant: u8, place: &str, message: String) {
    if std::env::var("SURVEY").is_ok() {
        return println!("BROKEN {invariant} {place} {message}");
    } // SURVEY
    panic!("invariant {invariant}: {message} ({place})");
}

/// One command's life, by its ticket.
pub struct Record {
    pub process: usize,
    pub request: Request,
    pub asked_at: Micros,
    due: Micros,
    /// For a settlement, the ticket of its admission.
    settles: Option<usize>,
    /// Its latest job.
    job: Option<usize>,
    /// When each tier's charge leaves by itself.
    ends: Vec<Millis>,
    /// Whether a server admitted it, once one has run it.
    pub admitted: Option<bool>,
    pub answered: Option<(Micros, Option<Source>)>,
}

/// One job's life.
struct Job {
    process: usize,
    request: Request,
    /// The ticket of the command that it serves, if any.
    command: Option<usize>,
    submitted_at: Micros,
    sent_at: Micros,
    /// It was sent, and no reply has proved that it did not run.
    may_have_run: bool,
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
}

pub struct Oracle {
    pub now: Micros,
    /// How far Redis's clock is ahead of the processes'.
    pub skew: Millis,
    timeout: Micros,
    pub records: Vec<Record>,
    jobs: Vec<Job>,
    /// All before this ticket are answered.
    oldest: usize,
    /// Checks from then on must reach Redis.
    pub counts_from: Option<Micros>,
    books: books::Books,
    pub shares: shares::Shares,
    knowledge: refusals::Knowledge,
    outages: Vec<outages::Outages>,
}

impl Oracle {
    pub fn new(processes: usize, timeout: Micros, now: Micros) -> Self {
        Self {
            now,
            skew: Millis::ZERO,
            timeout,
            records: Vec::new(),
            jobs: Vec::new(),
            oldest: 0,
            counts_from: None,
            books: Default::default(),
            shares: Default::default(),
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

    pub fn asked(&mut self, process: usize, request: &Request, settles: Option<usize>) {
        let ticket = self.records.len();
        self.records.push(Record {
            process,
            request: request.clone(),
            asked_at: self.now,
            due: self.now + self.timeout,
            settles,
            job: None,
            ends: Vec::new(),
            admitted: None,
            answered: None,
        });
        self.book_command(ticket);
        self.mirror_command(ticket);
        if let Command::Reset { .. } = request.command {
            self.knowledge.lift(process, request, self.jobs.len());
        }
    }

    /// The engine has handed its store a job. Jobs are numbered in this order.
    pub fn submitted(&mut self, process: usize, request: Request) {
        let (job, command) = (self.jobs.len(), usize::try_from(request.ticket).ok());
        let command = command.filter(|ticket| *ticket < self.records.len());
        self.jobs.push(Job {
            process,
            request,
            command,
            submitted_at: self.now,
            sent_at: self.now,
            may_have_run: false,
            run: None,
            outcome: None,
        });
        self.outages[process].note_backlog(1, self.now);
        match command {
            Some(ticket) => self.link(ticket, job),
            None => self.share_job_submitted(job),
        }
    }

    pub fn ran(&mut self, job: usize, reply: &Reply) {
        require!(2, self.jobs[job].run.is_none(), "job {job} ran twice");
        let run = self.book_run(job, reply);
        if let Some(ticket) = self.jobs[job].command {
            self.records[ticket].admitted = Some(run.yes);
        }
        self.jobs[job].run = Some(run);
    }

    /// The store has handed the engine a job's outcome, which it got `at` that time.
    pub fn finished(&mut self, job: usize, outcome: Result<(), Failure>, at: Micros) {
        require!(1, self.jobs[job].outcome.replace(outcome).is_none(), "job {job} finished twice");
        self.outages[self.jobs[job].process].note_backlog(-1, self.now);
        match outcome {
            Ok(()) => self.learn(job, at),
            Err(failure) => self.judge_failure(job, failure),
        }
        if self.jobs[job].command.is_none() {
            self.share_job_finished(job);
        }
    }

    pub fn answered(&mut self, answer: &Answer) {
        self.judge_delivery(answer);
        self.book_answer(answer);
        if self.is_stored_admission(answer) {
            self.mirror_hold(answer.ticket);
        }
        match answer.source {
            Some(Source::Store) => self.judge_reply(answer),
            Some(Source::Cache) => self.judge_remembered(answer),
            Some(Source::Lease) => self.judge_leased(answer),
            Some(Source::Outage) => {
                self.require_no_known_refusal(answer);
                self.judge_fallback(answer);
            }
            Some(Source::Overload) => self.judge_overload(answer),
            None => self.mirror_change(answer),
        }
    }

    /// The servers have lost their counters.
    pub fn wiped(&mut self) {
        self.books.wipe(self.now);
        self.shares.wipe();
    }

    /// The latest job of a command.
    fn job_of(&self, ticket: usize) -> Option<&Job> {
        self.records[ticket].job.map(|job| &self.jobs[job])
    }

    fn failure_of(&self, ticket: usize) -> Option<Failure> {
        self.job_of(ticket)?.outcome?.err()
    }
}

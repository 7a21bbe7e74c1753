//! Watches all that is asked, sent, run and answered, and panics when an invariant breaks.
//!
//! It follows the docs, and reads none of the engine's state. A *command* is what a caller asks of an engine. A *job*
//! is what an engine asks of its store, for a command or on its own account. docs/internals/architecture.md numbers the
//! invariants.
//!
//! | File        | Checks                                                              |
//! | ----------- | ------------------------------------------------------------------- |
//! | `delivery`  | Each command is answered once and in time, and runs once, in order  |
//! | `books`     | The servers count what the callers kept, and no more                |
//! | `shares`    | Each unit of a share is used or given back                          |
//! | `holds`     | No slot is given twice, and each is renewed and released            |
//! | `waiters`   | A wait ends on time, and the first to come is served first          |
//! | `refusals`  | A refusal is deserved, and stands through an outage                 |
//! | `outages`   | `onStoreError` decides as it should, and the user is warned         |
//! | `periods`   | Periods never overlap, and a threshold is reported once             |
//! | `bills`     | Each period holds what was admitted in it                        |
//! | `ledger`    | The ledger holds that too, whatever Redis loses, and Redis follows  |
//! | `estimates` | `overshoot` stays within its bound                                  |
//! | `rules`     | Checks follow the rules, and the rules outlive Redis's data         |
//! | `activity`  | The stored totals are those of the decisions                        |

/// Panics with the invariant's number unless the condition holds.
macro_rules! require {
    ($invariant:literal, $condition:expr, $($message:tt)+) => {
        assert!($condition, "invariant {}: {}", $invariant, format_args!($($message)+))
    };
}

mod activity;
mod bills;
mod books;
mod counts;
mod delivery;
mod estimates;
mod holds;
mod ledger;
mod outages;
mod periods;
mod refusals;
mod rules;
mod shares;
mod waiters;

use super::process::Answered;
use crate::account::Snapshot;
use crate::algorithm::Terms;
use crate::clock::{Micros, Millis};
use crate::command::{Command, OnRefusal, Reply, Request, Sender, WaitPriority};
use crate::decision::{Cause, Source};
use crate::event::Event;
use crate::key::Id;
use crate::policy::PerTier;
use crate::store::Failure;
pub use counts::TURN;
use counts::{Correction, CounterId, Directory, Gauges, Reached, TrueCounts};
use hashbrown::HashMap;
use std::collections::BTreeSet;
use std::rc::Rc;

const SECOND: Micros = Micros(1_000_000);
/// For timers that fire late, an event loop that is busy, and times that are rounded to milliseconds.
const SLOP: Micros = Micros(4000);

/// What is kept for each process and counter.
type ByCounter<T> = HashMap<(usize, CounterId), T>;

/// What a request does not say of its command.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Manner {
    Plain,
    /// With its timeout.
    Wait(Micros),
    /// With the ticket of its admission.
    Settles(usize),
}

/// One command's life, by its ticket.
pub struct Asked {
    pub process: usize,
    pub request: Request,
    reached: Reached,
    manner: Manner,
    priority: WaitPriority,
    pub asked_at: Micros,
    /// How many jobs had run by then, on all servers.
    runs_before: usize,
    /// When it stopped waiting for the rules.
    started_at: Option<Micros>,
    due: Micros,
    /// Its latest job.
    job: Option<usize>,
    has_left: bool,
    /// For a provisional charge: its caller has confirmed it as a failure.
    pub is_failure: bool,
    /// For an admission: jobs from this number on came after its charge was asked for, and when each tier's charge leaves.
    precedes: usize,
    ends: PerTier<Millis>,
    /// For a settlement: what it should do.
    corrections: Vec<Correction>,
    pub answer: Option<Answered>,
}

impl Asked {
    fn is_waiter(&self) -> bool {
        matches!(self.manner, Manner::Wait(_))
    }

    fn is_acquire(&self) -> bool {
        matches!(self.request.command, Command::Acquire(..))
    }
}

/// One job's life, by its number.
struct Trip {
    process: usize,
    request: Rc<Request>,
    reached: Reached,
    /// The ticket of the command that it serves, if any.
    command: Option<usize>,
    submitted_at: Micros,
    finished_at: Micros,
    /// How often it has been sent.
    sent: u8,
    /// It was sent, and no reply has proved that it did not run.
    may_have_run: bool,
    /// It was sent, and has failed before any such proof came.
    is_in_doubt: bool,
    ran: Option<Ran>,
    /// `Ok` if the engine got the reply.
    outcome: Option<Result<(), Failure>>,
}

/// What a server did with a job.
#[derive(Default)]
struct Ran {
    at: Millis,
    /// Its place among all jobs that have run, from 1 on.
    order: usize,
    /// A failover has lost it, and left the account as it was before.
    is_lost_alone: bool,
    /// A check fitted, or a settlement returned something.
    yes: bool,
    /// The true count just before, and just after.
    before: Gauges,
    after: Gauges,
    /// It was refused only because of units that live processes hold in shares.
    is_due_to_shares: bool,
    /// It had room, which was kept for another process.
    is_kept: bool,
    /// The size of a share.
    units: u64,
    /// Each with its tier.
    accounts: Vec<(usize, Snapshot)>,
}

impl Ran {
    fn locked_until(&self) -> Millis {
        self.after[self.after.len() - 1].locked_until
    }
}

/// What has become of one process.
#[derive(Clone, Default)]
struct Vitals {
    is_dead: bool,
    /// If it is dead: the ledger has what it had answered by this time.
    written_before: Micros,
    /// When its last stall ended, and when its last job did.
    awake_at: Micros,
    finished_at: Micros,
    /// The latest ticket that it has started.
    started: usize,
}

#[derive(Default)]
pub struct Oracle {
    pub now: Micros,
    /// How far Redis's clock is ahead of the processes'.
    pub skew: Millis,
    timeout: Micros,
    /// The client who is being judged.
    pub focus: Id,
    pub account_in_focus: String,
    pub has_ledger: bool,
    /// Until then, a write to the ledger may have been slow or have failed.
    pub ledger_delayed_until: Micros,
    /// The longest that any job has taken, stalls included.
    longest_wait: Micros,
    /// Checks from then on must reach Redis.
    pub counts_from: Option<Micros>,
    /// A write of activity may have been lost, with its reply or with a server's data.
    pub may_lack_activity: bool,
    processes: Vec<Vitals>,
    pub commands: Vec<Asked>,
    jobs: Vec<Trip>,
    /// How many of them have run.
    runs: usize,
    directory: Directory,
    /// The true count.
    counts: TrueCounts,
    delivery: delivery::Delivery,
    books: books::Books,
    holds: holds::Slots,
    waiters: waiters::Waiters,
    pub shares: shares::Shares,
    accounts: periods::Accounts,
    /// The claims of thresholds that a ledger has granted.
    granted: BTreeSet<u64>,
    estimates: estimates::Guesses,
    knowledge: refusals::Knowledge,
    outages: Vec<outages::Outages>,
    pub rules: rules::RuleHistory,
}

/// Each tier's terms for a request. Those of a job and of an answer have the `max` that the rules gave.
fn terms_of(request: &Request) -> PerTier<Terms> {
    request.policy().terms(request.command.claims()).collect()
}

/// Redis has written nothing, and the check goes again.
fn is_sent_back(failure: Failure) -> bool {
    matches!(failure, Failure::OldRules | Failure::OldStamp)
}

fn can_fit(terms: &[Terms]) -> bool {
    terms.iter().all(|terms| terms.cost <= terms.capacity)
}

impl Oracle {
    pub fn new(processes: usize, timeout: Micros, now: Micros) -> Self {
        let outages = (0..processes).map(|_| Default::default()).collect();
        let (rules, processes) = (rules::RuleHistory::new(processes), vec![Vitals::default(); processes]);
        Self { now, timeout, processes, outages, rules, ..Self::default() }
    }

    /// Redis's clock.
    pub fn time(&self) -> Millis {
        self.now.millis() + self.skew
    }

    /// For a message.
    fn describe(&self, ticket: usize) -> String {
        let Asked { process, request, asked_at, .. } = &self.commands[ticket];
        let (label, age) = (request.policy().label(), (self.now - *asked_at).0);
        format!("{ticket} of process {process} ({label}, {:?}, {age} µs old)", request.command)
    }

    fn reach(&mut self, request: &Request) -> Reached {
        self.focus = request.client_id();
        let reached = self.directory.reach(request);
        self.counts.follow(&self.directory);
        self.outages.iter_mut().for_each(|outages| outages.counts.follow(&self.directory));
        reached
    }

    fn command(&mut self, ticket: usize) -> &mut Asked {
        self.focus = self.commands[ticket].request.client_id();
        &mut self.commands[ticket]
    }

    /// The latest job of a command.
    fn job_of(&self, ticket: usize) -> Option<&Trip> {
        self.commands[ticket].job.map(|job| &self.jobs[job])
    }

    fn failure_of(&self, ticket: usize) -> Option<Failure> {
        self.job_of(ticket)?.outcome?.err().filter(|failure| !is_sent_back(*failure))
    }

    /// Whether a server admitted the command, once one has run it.
    pub fn was_admitted(&self, ticket: usize) -> Option<bool> {
        Some(self.job_of(ticket)?.ran.as_ref()?.yes)
    }

    pub fn asked(&mut self, process: usize, priority: WaitPriority, request: Request, manner: Manner) {
        let (reached, due) = (self.reach(&request), self.due_while_held(manner));
        self.commands.push(Asked {
            process,
            request,
            reached,
            manner,
            priority,
            asked_at: self.now,
            runs_before: self.runs,
            started_at: None,
            due,
            job: None,
            has_left: false,
            is_failure: false,
            precedes: usize::MAX,
            ends: PerTier::new(),
            corrections: Vec::new(),
            answer: None,
        });
        self.account_asked(self.commands.len() - 1);
    }

    /// A call takes effect, perhaps after a wait for the rules. With the ticket of an admission, it is that one's `confirm`.
    pub fn started(&mut self, ticket: usize) {
        if self.command(ticket).answer.is_some() {
            return self.confirmed(ticket);
        }
        self.judge_start(ticket);
        match (self.commands[ticket].manner, &self.commands[ticket].request.command) {
            (Manner::Wait(timeout), _) => self.join_line(ticket, timeout),
            (_, Command::Settle(_)) => {
                self.commands[ticket].corrections = self.corrections_of(ticket);
                self.refund_periods_locally(ticket);
            }
            (_, Command::Release) => self.hold_released(ticket),
            _ => {}
        }
    }

    /// A waiter has hung up.
    pub fn left(&mut self, ticket: usize) {
        self.commands[ticket].has_left = true;
    }

    /// The engine has handed its store a job. Jobs are numbered in this order.
    pub fn submitted(&mut self, process: usize, request: Rc<Request>) {
        let (job, reached) = (self.jobs.len(), self.reach(&request));
        let serves = request.sender != Sender::Engine || request.command.is_charge();
        let command = serves.then(|| self.served_by(&request));
        self.jobs.push(Trip {
            process,
            request: request.clone(),
            reached,
            command,
            submitted_at: self.now,
            finished_at: Micros::MAX,
            sent: 0,
            may_have_run: false,
            is_in_doubt: false,
            ran: None,
            outcome: None,
        });
        if let Some(ticket) = command {
            let was_sent_back =
                self.job_of(ticket).is_some_and(|job| job.outcome == Some(Err(Failure::OldStamp)));
            self.link(ticket, job, was_sent_back);
            self.judge_job(ticket, job, was_sent_back);
        }
        self.local_submitted(job);
        self.account_submitted(job);
        match &request.command {
            Command::Acquire(_, OnRefusal::Lock) | Command::Lock(_) => self.require_leave_to_lock(job),
            Command::Settle(_) if command.is_none() => self.own_settlement_submitted(job),
            Command::Reset(_) => self.reset_submitted(job),
            Command::Share { .. } => self.shares.calls += 1,
            Command::Renew | Command::Release => self.hold_submitted(job),
            _ => {}
        }
    }

    pub fn ran(&mut self, job: usize, reply: &Reply) {
        self.focus = self.jobs[job].request.client_id();
        require!(2, self.jobs[job].ran.is_none(), "job {job} ran twice");
        self.require_order(job);
        self.runs += 1;
        let ran = self.book_run(job, reply);
        if self.jobs[job].request.hold != 0 && ran.yes {
            self.hold_ran(job);
        }
        if self.jobs[job].request.command.turn().is_some() {
            self.turn_taken(job, ran.is_kept);
        }
        self.jobs[job].ran = Some(ran);
    }

    /// The store has handed the engine a job's outcome.
    pub fn finished(&mut self, number: usize, outcome: Result<(), Failure>, may_have_run: bool) {
        let job = &mut self.jobs[number];
        self.focus = job.request.client_id();
        require!(1, job.outcome.replace(outcome).is_none(), "job {number} finished twice");
        (job.finished_at, self.processes[job.process].finished_at) = (self.now, self.now);
        // A reply that sends a job back may have come just after the store gave up on it.
        job.may_have_run |=
            may_have_run && job.sent > 0 && (self.now - job.submitted_at) * 10 >= self.timeout * 9;
        job.is_in_doubt = outcome.is_err() && job.may_have_run;
        self.longest_wait = self.longest_wait.max(self.now - job.submitted_at);
        let request = job.request.clone();
        if request.rules_version.is_some() {
            self.guard_ended(number);
        }
        if request.sender == Sender::Line {
            self.try_finished(number);
        }
        if request.command.is_charge() {
            self.charge_finished(number);
        }
        self.account_finished(number);
        self.local_finished(number, outcome);
        if outcome.is_err() {
            return;
        }
        self.learn(number);
        match request.command {
            Command::Acquire(..) if self.jobs[number].ran.as_ref().is_some_and(|ran| ran.yes) => {
                self.admission_received(number);
                self.hold_confirmed(number);
            }
            Command::Renew => self.hold_confirmed(number),
            Command::Share { .. } => self.share_received(number),
            _ => {}
        }
    }

    pub fn answered(&mut self, answer: &Answered) {
        let ticket = answer.ticket;
        let is_waiter = self.command(ticket).is_waiter();
        self.judge_delivery(answer);
        let was_behind = is_waiter && self.judge_wait(answer);
        let Some(source) = answer.source else {
            return if !is_waiter {
                self.change_answered(answer)
            };
        };
        self.judge_ruling(answer);
        if answer.yes && self.commands[ticket].is_acquire() {
            self.book_admission(answer);
        }
        match (source, answer.cause) {
            (Source::Rule, _) | (_, Some(Cause::LineFull)) => {}
            (_, Some(Cause::PlaceInLine(_))) => self.judge_place_in_line(answer, was_behind),
            (Source::Store, Some(_)) if is_waiter => self.judge_remembered(answer),
            (Source::Store, _) => self.judge_reply(answer),
            (Source::Cache, _) => self.judge_remembered(answer),
            (Source::Lease, _) => self.judge_leased(answer),
            (Source::Estimate, _) => self.judge_estimate(answer),
            (Source::Outage, _) => self.judge_fallback(answer),
            (Source::Overload, _) => self.judge_overload(answer),
        }
        if answer.yes && answer.hold != 0 {
            self.hold_given(answer);
        }
    }

    /// The events of one call, before its answers.
    pub fn reported(&mut self, process: usize, events: &[Event]) {
        self.outages[process].take_events(events, self.now);
        events.iter().for_each(|event| self.threshold_reported(process, event));
    }

    pub fn died(&mut self, process: usize) {
        if !std::mem::replace(&mut self.processes[process].is_dead, true) {
            self.processes[process].written_before = self.written_before(process);
        }
        self.waiters.died(process);
    }

    /// The servers have lost what these jobs did, by a restart, a failover or an eviction. They are in the order of running.
    /// `is_whole` says that their keys are gone.
    pub fn lost(&mut self, jobs: &[usize], is_whole: bool) {
        for &job in jobs {
            self.account_lost(job);
            self.jobs[job].ran.as_mut().expect("it ran").is_lost_alone = !is_whole;
        }
        let now = self.time();
        for Trip { request, reached, ran, .. } in jobs.iter().rev().map(|&job| &self.jobs[job]) {
            let (ran, window) = (ran.as_ref().expect("it ran"), request.policy().tiers[0].window);
            // Each window of such a policy has a key of its own, perhaps on another server.
            let is_over =
                request.policy().is_lone_fixed_window() && ran.at.bucket(window) != now.bucket(window);
            if !is_over {
                self.counts.put_back(reached, &ran.before);
                self.books.lost_at.extend(reached.all().map(|counter| (counter, self.now)));
            }
        }
    }
}

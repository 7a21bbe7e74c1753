//! Follows each unit of a share, from the server that charged it to the check that used it, or back.

use super::ledger::Counter;
use super::{Answer, Oracle, Run, SECOND};
use crate::clock::{Micros, Millis};
use crate::command::{Command, Request};
use crate::key::Id;

use std::collections::{BTreeMap, HashMap};

/// A share is at most this fraction of what was left.
const FRACTION: u64 = 8;

/// One process's shares of one key in one window.
#[derive(Debug, Default)]
struct Account {
    /// What the process has been given, and has neither used nor sent back.
    held: u64,
    /// What Redis counts for it, and no check has used. A lost reply or return leaves this above `held`.
    unused: u64,
    /// When it last asked for a share that it got.
    asked_at: Micros,
    /// The key was reset, so the process need not give back what it holds.
    is_void: bool,
}

#[derive(Default)]
pub struct Shares {
    /// By key, then by process and by when each tier's window ends.
    accounts: HashMap<Id, BTreeMap<(usize, Vec<Millis>), Account>>,
    /// By key: from when to when a block must stop every lease.
    blocks: HashMap<Id, (Micros, Micros)>,
    /// By process and key: jobs before this number came before its last reset.
    resets: HashMap<(usize, Id), usize>,
    /// How many shares were asked for or given back.
    pub calls: usize,
}

fn window_ends(request: &Request, at: Millis) -> Vec<Millis> {
    request.policy().tiers.iter().map(|tier| tier.window * (at.bucket(tier.window) + 1)).collect()
}

/// The windows that a return is for, and its units.
fn returned(request: &Request) -> Option<(Vec<Millis>, u64)> {
    let Command::Settle(settlement) = &request.command else { return None };
    let charges = &settlement.receipt.charges;
    Some((charges.iter().map(|charge| charge.ends).collect(), charges[0].units))
}

impl Shares {
    fn account(&mut self, key: Id, process: usize, ends: Vec<Millis>) -> &mut Account {
        self.accounts.entry(key).or_default().entry((process, ends)).or_default()
    }

    pub fn block(&mut self, key: Id, now: Micros, span: Millis) {
        self.blocks.insert(key, (now + SECOND, now + span.micros()));
    }

    pub fn reset(&mut self, key: Id) {
        self.blocks.remove(&key);
        for account in self.accounts.get_mut(&key).into_iter().flat_map(BTreeMap::values_mut) {
            (account.unused, account.is_void) = (0, true);
        }
    }

    /// A process gives back nothing that it took before its own reset, even if that reset never reaches Redis.
    pub fn reset_by(&mut self, process: usize, key: Id, next_job: usize) {
        self.resets.insert((process, key), next_job);
        let accounts = self.accounts.get_mut(&key).into_iter().flatten();
        accounts
            .filter(|(of, _)| of.0 == process)
            .for_each(|(_, account)| (account.held, account.unused) = (0, 0));
    }

    pub fn wipe(&mut self) {
        self.blocks.clear();
        self.accounts.keys().copied().collect::<Vec<_>>().into_iter().for_each(|key| self.reset(key));
    }

    /// Whether a refused check would fit, but for units of shares that are under a second old.
    pub(super) fn explain(&self, check: &Request, run: &Run, now: Micros) -> bool {
        let Some(accounts) = self.accounts.get(&check.id) else { return false };
        let (ends, claims) = (window_ends(check, run.at), check.command.claims());
        let excesses =
            || run.meters.iter().zip(claims).map(|(meter, claim)| meter.excess(claim.cost, run.at));
        let unused = |place: usize| {
            let live = accounts
                .iter()
                .filter(|(of, account)| of.1[place] == ends[place] && now < account.asked_at + SECOND);
            live.map(|(_, account)| account.unused.min(account.held)).sum::<u64>()
        };
        excesses().any(|excess| excess > 0)
            && excesses().enumerate().all(|(place, excess)| excess <= unused(place))
    }
}

impl Oracle {
    pub(super) fn require_no_share_held(&mut self) {
        for (key, accounts) in &self.shares.accounts {
            self.focus = *key;
            for ((process, _), account) in accounts {
                let is_settled = account.held == 0 || account.is_void || self.processes[*process].is_dead;
                require!(12, is_settled, "process {process} keeps {account:?} of {key:x}");
            }
        }
    }

    pub(super) fn share_sent_back(&mut self, job: usize) {
        let (process, request) = (self.jobs[job].process, &self.jobs[job].request);
        self.shares.calls += 1;
        let (ends, units) = returned(request).expect("it is a settlement");
        let account = self.shares.account(request.id, process, ends);
        require!(3, units <= account.held, "job {job} gives back {units} of {account:?}");
        account.held = account.held.saturating_sub(units);
    }

    /// A server is about to charge a share.
    pub(super) fn share_taken(&mut self, job: usize, units: u64) {
        let (at, process, request) = (self.time(), self.jobs[job].process, &self.jobs[job].request);
        let left =
            Counter::all(request).filter_map(|counter| Some(self.books.ledger.get(counter)?.remaining(at)));
        let Command::Share { held, .. } = request.command else { unreachable!("it is a share") };
        let (left, account) =
            (left.min().unwrap(), self.shares.account(request.id, process, window_ends(request, at)));
        require!(
            8,
            units <= left && units <= (left + held) / FRACTION,
            "job {job} takes a share of {units} with {left} left"
        );
        account.unused += units;
    }

    pub(super) fn share_returned(&mut self, job: usize) {
        let (process, request) = (self.jobs[job].process, &self.jobs[job].request);
        let (ends, units) = returned(request).expect("it is a settlement");
        if let Some(account) =
            self.shares.accounts.get_mut(&request.id).and_then(|all| all.get_mut(&(process, ends)))
        {
            account.unused = account.unused.saturating_sub(units);
        }
    }

    pub(super) fn share_received(&mut self, number: usize) {
        let job = &self.jobs[number];
        let is_current =
            self.shares.resets.get(&(job.process, job.request.id)).is_none_or(|reset| number >= *reset);
        if let Some(run) = job.run.as_ref().filter(|_| is_current) {
            let account = self.shares.account(job.request.id, job.process, window_ends(&job.request, run.at));
            (account.held, account.asked_at) =
                (account.held + run.units, job.submitted_at.max(account.asked_at));
            // A refund from before another process's reset may have taken the count below what is held.
            account.is_void |= run.meters.iter().any(|meter| meter.used(run.at) < account.held);
        }
    }

    pub(super) fn judge_leased(&mut self, answer: &Answer) {
        let (ticket, record, now) =
            (answer.ticket, &self.records[answer.ticket], self.decided_from(answer.ticket));
        let (request, cost) = (&record.request, record.request.command.claims()[0].cost);
        let is_blocked =
            self.shares.blocks.get(&request.id).is_some_and(|(from, to)| (*from..*to).contains(&now));
        require!(8, !is_blocked, "{} is admitted a second after a block", self.describe(ticket));
        require!(10, answer.yes, "{} is refused by a lease", self.describe(ticket));
        if cost == 0 {
            return;
        }
        let ends: Vec<_> = answer.tiers.iter().map(|tier| tier.ends).collect();
        let is_in_window = ends.iter().all(|end| now.millis() + self.skew < *end);
        let is_reset_since = now < self.now && self.is_reset_since(ticket, Counter::of(request, 0));
        let account = self.shares.account(request.id, record.process, ends.clone());
        let is_covered =
            (cost <= account.held || is_reset_since) && is_in_window && now <= account.asked_at + SECOND;
        (account.held, account.unused) =
            (account.held.saturating_sub(cost), account.unused.saturating_sub(cost));
        require!(8, is_covered, "{} uses no share of this window and second", self.describe(ticket));
        self.records[ticket].ends = ends;
    }
}

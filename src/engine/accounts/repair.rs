//! Which account is put right or read next, and how fast.

use super::jobs::{JobKey, RECENT};
use super::known::Losses;
use super::table::{AccountTable, OpenAccount};
use crate::account::AccountUpdate;
use crate::clock::Micros;
use crate::command::{Command, Purpose, Request, Settlement};
use crate::engine::timers::{Timer, Timers};
use crate::event::Event;
use crate::id::Id;
use std::collections::VecDeque;

/// More at once would delay the checks that come meanwhile. On a slow server they would time out, and so renew the outage.
const MOST_IN_FLIGHT: usize = 64;
/// Until the store is back, one repair is tried this often.
const RETRY_AFTER: Micros = Micros(250_000);
/// While there is traffic, one account is read this often, so that a loss is found even if its client has gone quiet.
const READ_ONE_EVERY: Micros = Micros(1_000_000);
/// After a loss has been found, all are read, at 100 a second.
const ROUND_STEP: Micros = Micros(100_000);
const READ_IN_STEP: usize = 10;
/// A store that evicts all the time would otherwise be read all the time.
const ROUND_AT_MOST_EVERY: Micros = Micros(600_000_000);
/// Losses that are found together get one warning.
const WARN_AT_MOST_EVERY: Micros = Micros(10_000_000);

pub enum Due {
    Account(Id),
    Job(JobKey),
}

#[derive(Default)]
pub struct Repairs {
    /// Accounts and jobs take turns, so that thousands of jobs do not hold up the one total that has most of the units.
    accounts: VecDeque<Id>,
    jobs: VecDeque<JobKey>,
    is_turn_of_jobs: bool,
    in_flight: usize,
    /// A failure adds one and a success takes one. Each lets one fewer be in flight, and at none the queue sleeps.
    setbacks: usize,
    /// The place in the table of the next account to be read, and when traffic next has one read.
    cursor: usize,
    read_one_at: Micros,
    /// How many accounts the round has yet to read, and when the next may start.
    round_left: usize,
    next_round_at: Micros,
    /// Not yet reported: how many accounts the store has lost, and how many units are put back.
    found: (u64, u64),
    warned_at: Option<Micros>,
    /// Not yet reported: charges and refunds that will never reach the store.
    lost: [u64; 2],
    has_news: bool,
}

pub fn request_with(open: &OpenAccount, update: AccountUpdate) -> Request {
    open.request(|tiers| {
        let settlement =
            Settlement { updates: vec![(open.tier, update)], ..Settlement::empty(tiers, Purpose::Repair) };
        Command::Settle(Box::new(settlement))
    })
}

/// Reads the account, and sends it whatever it lacks.
pub fn request_for(open: &mut OpenAccount) -> Request {
    let update = open.account.next_update();
    request_with(open, update)
}

impl Repairs {
    pub fn queue(&mut self, open: &mut OpenAccount) {
        if !std::mem::replace(&mut open.is_updating, true) {
            self.accounts.push_back(open.id);
            self.has_news = true;
        }
    }

    /// True if the store lacks something.
    #[inline]
    pub fn queue_if_behind(&mut self, open: &mut OpenAccount) -> bool {
        let is_behind = open.account.needs_update();
        // A reset's reply settles what is due, and a correction that left before that would land after it.
        if is_behind && open.account.resets_in_flight == 0 {
            self.queue(open);
        }
        is_behind
    }

    pub fn queue_job(&mut self, key: JobKey) {
        self.jobs.push_back(key);
        self.has_news = true;
    }

    #[inline]
    pub fn next(&mut self) -> Option<Due> {
        if self.is_empty() || self.in_flight + self.setbacks >= MOST_IN_FLIGHT {
            return None;
        }
        self.is_turn_of_jobs = self.accounts.is_empty() || !self.is_turn_of_jobs && !self.jobs.is_empty();
        match self.is_turn_of_jobs {
            true => self.jobs.pop_front().map(Due::Job),
            false => self.accounts.pop_front().map(Due::Account),
        }
    }

    #[inline]
    fn is_empty(&self) -> bool {
        self.accounts.is_empty() && self.jobs.is_empty()
    }

    pub fn start(&mut self) {
        self.in_flight += 1;
    }

    pub fn end(&mut self, has_succeeded: bool) {
        self.in_flight -= 1;
        self.setbacks = if has_succeeded {
            self.setbacks.saturating_sub(2)
        } else {
            MOST_IN_FLIGHT.min(self.setbacks + 1)
        };
        self.has_news = true;
    }

    pub fn try_one(&mut self) {
        self.setbacks = self.setbacks.min(MOST_IN_FLIGHT - 1);
    }

    pub fn try_all(&mut self) {
        self.setbacks = 0;
    }

    pub fn forget(&mut self) {
        *self = Self { in_flight: self.in_flight, has_news: true, ..Self::default() };
    }

    pub fn lose(&mut self, units: i64) {
        let lost = &mut self.lost[usize::from(units < 0)];
        (*lost, self.has_news) = (lost.saturating_add(units.unsigned_abs()), true);
    }

    pub fn report_lost(&mut self, events: &mut Vec<Event>) {
        let [charged, refunded] = std::mem::take(&mut self.lost);
        if charged > 0 || refunded > 0 {
            events.push(Event::Lost { charged, refunded });
        }
    }

    #[inline]
    pub fn note_losses(&mut self, Losses { put_back, given_up }: Losses) {
        if let Some(units) = put_back.filter(|units| *units > 0) {
            (self.found, self.has_news) =
                ((self.found.0 + 1, self.found.1.saturating_add(units as u64)), true);
        }
        if given_up != 0 {
            self.lose(given_up);
        }
    }

    #[inline]
    pub fn note_traffic(&mut self, table: &mut AccountTable, now: Micros, time: i64) {
        if now >= self.read_one_at {
            self.read_one_at = now + READ_ONE_EVERY;
            self.read_next(table, now.saturating_sub(READ_ONE_EVERY), time);
        }
    }

    /// It passes over an account that is in use, that was shown after `seen_since`, or whose periods have long ended.
    fn read_next(&mut self, table: &mut AccountTable, seen_since: Micros, time: i64) {
        let Some(cursor) = (self.cursor + 1).checked_rem(table.all().len()) else { return };
        self.cursor = cursor;
        let open = table.at(cursor);
        if open.users == 0 && open.confirmed_at < seen_since && open.is_kept_at(time) {
            self.queue(open);
        }
    }

    pub fn recheck_recent(&mut self, table: &mut AccountTable, now: Micros) {
        self.next_round_at = Micros::ZERO;
        for place in 0..table.all().len() {
            let open = table.at(place);
            if (now.saturating_sub(RECENT)..now).contains(&open.confirmed_at) && open.account.birth() != 0 {
                self.queue(open);
            }
        }
    }

    /// For [`Timer::Round`].
    pub fn go_on_with_round(&mut self, table: &mut AccountTable, time: i64) {
        for _ in 0..READ_IN_STEP.min(self.round_left) {
            self.round_left -= 1;
            self.read_next(table, Micros::MAX, time);
        }
        self.has_news = true;
    }

    /// Sets the timers, and gives the warnings that are due. `now` is on the timers' clock.
    #[inline]
    pub fn review(&mut self, accounts: usize, now: Micros, timers: &mut Timers, events: &mut Vec<Event>) {
        if std::mem::take(&mut self.has_news) {
            self.take_news(accounts, now, timers, events);
        }
    }

    fn take_news(&mut self, accounts: usize, now: Micros, timers: &mut Timers, events: &mut Vec<Event>) {
        if self.found.0 > 0 && self.round_left == 0 && now >= self.next_round_at {
            (self.round_left, self.next_round_at) = (accounts, now + ROUND_AT_MOST_EVERY);
            timers.set(Timer::Round, now + ROUND_STEP);
        }
        if self.found.0 > 0 && self.warned_at.is_none_or(|at| now >= at + WARN_AT_MOST_EVERY) {
            let (accounts, units) = std::mem::take(&mut self.found);
            events.push(Event::CountsLost { accounts, units });
            self.warned_at = Some(now);
        }
        if self.is_empty() && self.in_flight == 0 {
            self.report_lost(events);
        }
        let is_asleep = !self.is_empty() && self.in_flight == 0;
        // The round's timer also brings a warning that has been put off.
        let round_pause = if self.round_left > 0 { ROUND_STEP } else { WARN_AT_MOST_EVERY };
        for (timer, is_needed, pause) in [
            (Timer::Repairs, is_asleep, RETRY_AFTER),
            (Timer::Round, self.round_left > 0 || self.found.0 > 0, round_pause),
        ] {
            if !is_needed || !timers.is_set(timer) {
                timers.set(timer, if is_needed { now + pause } else { Micros::MAX });
            }
        }
    }
}

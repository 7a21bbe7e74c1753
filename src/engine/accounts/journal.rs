//! What waits to be written to the ledger, and when it leaves.

use crate::account::DAY;
use crate::clock::Micros;
use crate::command::Request;
use crate::engine::timers::{Timer, Timers};
use crate::event::Event;
use crate::id::Id;
use crate::ledger::{
    AccountEntries, AccountName, JobStep, LedgerBatch, LedgerChange, LedgerEntry, LedgerSettings,
};
use hashbrown::HashMap;
use keyed_priority_queue::KeyedPriorityQueue;
use std::cmp::Reverse;

/// A busy account has one or two, and each step of a job has one. As many again are kept for changes to what was charged.
pub const MOST_ENTRIES: usize = 200_000;
/// One statement locks this many accounts at most, so that other processes do not wait long for them.
const ENTRIES_IN_BATCH: usize = 2000;
const RETRY_AFTER: Micros = Micros(1_000_000);
/// The ledger forgets a process after seven days, and could then count its batch twice.
const REPEATED_FOR: i64 = 6 * DAY;

#[derive(Clone, Copy)]
pub enum Pace {
    Usual,
    /// The store may lack a count that the ledger has.
    Soon,
    /// A caller waits for it.
    First,
}

/// A batch that the ledger has not answered, with the id of each of its accounts.
pub struct Unanswered {
    pub batch: LedgerBatch,
    pub ids: Vec<Id>,
}

pub struct Journal {
    pub settings: LedgerSettings,
    writer: u64,
    sequence: u64,
    accounts: HashMap<Id, AccountEntries>,
    due: KeyedPriorityQueue<Id, Reverse<Micros>>,
    entries: usize,
    unanswered: Option<Unanswered>,
    is_writing: bool,
    /// Set while the last write has failed.
    retry_at: Option<Micros>,
    /// Some change has not been tried yet.
    has_untried: bool,
    /// Not yet reported: charges and refunds that the ledger will never get.
    dropped: [u64; 2],
    is_full: bool,
    has_news: bool,
}

fn is_change(entry: &LedgerEntry) -> bool {
    !matches!(entry.change, LedgerChange::Read { .. })
}

impl Journal {
    pub fn new(settings: LedgerSettings, writer: u64) -> Self {
        Self {
            settings,
            writer,
            sequence: 0,
            accounts: HashMap::new(),
            due: KeyedPriorityQueue::new(),
            entries: 0,
            unanswered: None,
            is_writing: false,
            retry_at: None,
            has_untried: false,
            dropped: [0; 2],
            is_full: false,
            has_news: false,
        }
    }

    /// For the account of the request's tier. `now` is on the timers' clock. False if there is no room for it.
    #[inline]
    pub fn add(
        &mut self,
        request: &Request,
        tier: usize,
        entry: LedgerEntry,
        pace: Pace,
        now: Micros,
    ) -> bool {
        let id = request.id_in_tier(tier);
        // Nothing passes a restore, which must see the count as it was.
        let earlier =
            self.accounts.get_mut(&id).into_iter().flat_map(|it| it.entries.iter_mut().rev().take(8));
        let is_absorbed = earlier
            .take_while(|earlier| !matches!(earlier.change, LedgerChange::Restore { .. }))
            .any(|earlier| earlier.absorb(&entry));
        self.has_untried |= is_change(&entry);
        if !is_absorbed && !self.push(request, tier, entry) {
            return false;
        }
        if !is_absorbed || !matches!(pace, Pace::Usual) {
            self.schedule(id, pace, now);
        }
        true
    }

    fn push(&mut self, request: &Request, tier: usize, entry: LedgerEntry) -> bool {
        // To drop a refund, or a job's true cost, would bill too much.
        let may_lower = match entry.change {
            LedgerChange::Job { step, .. } => step != JobStep::Admission,
            change => change.units() < 0,
        };
        let has_room = self.entries < MOST_ENTRIES * (1 + usize::from(may_lower));
        let Some(client) = request.ledger_client.as_ref().filter(|_| has_room) else {
            self.count_dropped(&entry);
            return false;
        };
        let account = self.accounts.entry(request.id_in_tier(tier)).or_insert_with(|| {
            let part = request.part(tier).map(|part| &part.text[..]);
            let name = AccountName::new(&self.settings, (&request.limiter.scope, tier), client, part);
            AccountEntries { name, entries: Vec::with_capacity(1) }
        });
        // A reset goes first, so that it wipes nothing which came after it and was booked before it was seen.
        let is_new_reset = entry.change == LedgerChange::NOTHING
            && entry.period.reset_at > 0
            && account.entries.iter().all(|other| other.period.reset_at < entry.period.reset_at);
        account.entries.insert(if is_new_reset { 0 } else { account.entries.len() }, entry);
        self.entries += 1;
        true
    }

    fn schedule(&mut self, id: Id, pace: Pace, now: Micros) {
        // At round times, so that many accounts share a statement.
        let due = Micros(match pace {
            Pace::Usual => (now.0 + 1).next_multiple_of(1_000_000),
            Pace::Soon => (now.0 + 1).next_multiple_of(100_000),
            Pace::First => 0,
        });
        if self.due.get_priority(&id).is_none_or(|Reverse(set)| due < *set) {
            self.due.push(id, Reverse(due));
            self.has_news = true;
        }
    }

    /// Makes all entries due. It gives how many batches it will take until the ledger has every change.
    pub fn hurry(&mut self) -> usize {
        if !self.has_unwritten() {
            return 0;
        }
        self.accounts.keys().for_each(|id| _ = self.due.push(*id, Reverse(Micros::ZERO)));
        (self.retry_at, self.has_news) = (self.retry_at.map(|_| Micros::ZERO), true);
        let unsent: usize = self.accounts.values().map(|account| account.entries.len()).sum();
        usize::from(self.unanswered.is_some()) + unsent.div_ceil(ENTRIES_IN_BATCH)
    }

    /// What this process has charged to a period since the last batch left, apart from jobs and open reservations.
    pub fn unsent(&self, id: Id, starts: i64) -> i64 {
        let settled = |entry: &LedgerEntry| match entry.change {
            LedgerChange::Units { units, reserved } if entry.period.starts == starts => units - reserved,
            _ => 0,
        };
        self.accounts.get(&id).map_or(0, |account| account.entries.iter().map(settled).sum())
    }

    pub fn is_down(&self) -> bool {
        self.retry_at.is_some()
    }

    /// A change keeps the process alive until it has been tried once.
    #[inline]
    pub fn has_untried(&self) -> bool {
        self.has_untried
    }

    fn waiting(&self) -> impl Iterator<Item = &LedgerEntry> {
        let sent = self.unanswered.iter().flat_map(|sent| &sent.batch.accounts);
        sent.chain(self.accounts.values()).flat_map(|account| &account.entries)
    }

    fn has_unwritten(&self) -> bool {
        self.waiting().any(is_change)
    }

    /// The batch that an `Event::LedgerDue` has announced.
    pub fn batch(&self) -> Option<&LedgerBatch> {
        self.unanswered.as_ref().map(|sent| &sent.batch)
    }

    /// The ledger has answered that batch.
    pub fn confirm(&mut self) -> Option<Unanswered> {
        let answered = self.unanswered.take()?;
        (self.is_writing, self.retry_at, self.has_news) = (false, None, true);
        self.entries -= answered.batch.accounts.iter().map(|account| account.entries.len()).sum::<usize>();
        self.has_untried = self.has_unwritten();
        Some(answered)
    }

    /// The write has failed, or its reply is lost. It gives the batch if that is now too old to be repeated.
    pub fn fail(&mut self, now: Micros, time: i64) -> Option<Unanswered> {
        let is_too_old = self.batch().is_some_and(|batch| time > batch.now + REPEATED_FOR);
        let given_up = if is_too_old { self.confirm() } else { None };
        let accounts = given_up.iter().flat_map(|sent| &sent.batch.accounts);
        accounts.flat_map(|account| &account.entries).for_each(|entry| self.count_dropped(entry));
        (self.is_writing, self.has_untried, self.has_news) = (false, false, true);
        self.retry_at = Some(now + RETRY_AFTER);
        given_up
    }

    /// For [`Timer::Ledger`].
    pub fn wake(&mut self) {
        self.has_news = true;
    }

    /// Starts the write that is due, or sets the timer. `now` is on the timers' clock, and `time` on the store's.
    #[inline]
    pub fn review(&mut self, now: Micros, time: i64, timers: &mut Timers, events: &mut Vec<Event>) {
        if std::mem::take(&mut self.has_news) {
            self.take_news(now, time, timers, events);
        }
    }

    fn take_news(&mut self, now: Micros, time: i64, timers: &mut Timers, events: &mut Vec<Event>) {
        if !self.is_down() && self.entries < MOST_ENTRIES / 2 {
            self.report_dropped(events);
        } else if self.dropped != [0; 2] && !std::mem::replace(&mut self.is_full, true) {
            events.push(Event::LedgerFull { entries: MOST_ENTRIES });
        }
        let due = self.retry_at.or(self.due.peek().map(|(_, Reverse(due))| *due));
        if !self.is_writing && due.is_some_and(|due| due <= now) {
            self.unanswered = self.unanswered.take().or_else(|| Some(self.next_batch(now, time)));
            self.is_writing = true;
            events.push(Event::LedgerDue);
        }
        timers.set(Timer::Ledger, due.filter(|_| !self.is_writing).unwrap_or(Micros::MAX));
    }

    fn next_batch(&mut self, now: Micros, time: i64) -> Unanswered {
        let (mut taken, mut room) = (Vec::new(), ENTRIES_IN_BATCH);
        while let Some((&id, _)) = self.due.peek().filter(|(_, Reverse(due))| *due <= now && room > 0) {
            let account = self.accounts.get_mut(&id).expect("each that is due has entries");
            if account.entries.len() > room {
                let entries = account.entries.drain(..room).collect();
                taken.push((id, AccountEntries { name: account.name.clone(), entries }));
                break;
            }
            room -= account.entries.len();
            self.due.pop();
            taken.extend(self.accounts.remove_entry(&id));
        }
        taken.sort_unstable_by(|(_, one), (_, other)| one.name.account.cmp(&other.name.account));
        let (ids, accounts): (_, Vec<_>) = taken.into_iter().unzip();
        let confirmed = self.sequence;
        self.sequence += u64::from(accounts.iter().flat_map(|account| &account.entries).any(is_change));
        let (writer, sequence, prefix) = (self.writer, self.sequence, self.settings.prefix.clone());
        Unanswered { batch: LedgerBatch { writer, sequence, confirmed, now: time, prefix, accounts }, ids }
    }

    fn count_dropped(&mut self, entry: &LedgerEntry) {
        let units = entry.change.units();
        let sum = &mut self.dropped[usize::from(units < 0)];
        (*sum, self.has_news) = (sum.saturating_add(units.unsigned_abs()), true);
    }

    fn report_dropped(&mut self, events: &mut Vec<Event>) {
        let [charged, refunded] = std::mem::take(&mut self.dropped);
        if charged > 0 || refunded > 0 {
            events.push(Event::LedgerDropped { charged, refunded });
        }
        self.is_full = false;
    }

    /// For when the process or the store ends. An event gives what the ledger has not confirmed.
    pub fn give_up(&mut self, events: &mut Vec<Event>) {
        self.waiting().copied().collect::<Vec<_>>().iter().for_each(|entry| self.count_dropped(entry));
        self.report_dropped(events);
        *self = Self { sequence: self.sequence, ..Self::new(self.settings.clone(), self.writer) };
    }
}

//! This process's copy of the rules, how fresh it is, and the calls that wait for a fresher one.
//!
//! A check is charged only under the rules that decide it. So with a stale copy it waits for a read, and later calls wait
//! behind it. Where the store can compare versions, a plain check is *guarded* instead: it leaves with the copy's version, and
//! comes back unwritten if that is no longer current.

use crate::clock::{Micros, Millis};
use crate::command::Request;
use crate::engine::timers::Timer;
use crate::event::Event;
use crate::rules::{Book, Version};
use crate::store::{Failure, Finished};
use std::collections::VecDeque;

/// While there is traffic, the version is read this often.
pub const READ_EVERY: Micros = Micros(500_000);
/// A check may go by a copy that was current this long before it began.
const TRUSTED_FOR: Micros = Micros(1_000_000);

/// A guard compares only the version. A read also finds a list that was evicted, and keeps the copy fit to be written back.
const READ_DESPITE_GUARDS_AFTER: Micros = Micros(5_000_000);

/// Which of the engine's methods a call was made to.
#[derive(Clone, Copy, PartialEq)]
pub enum Step {
    Submit,
    /// With the waiter's number, and its deadline on the timers' clock.
    Wait(u64, Micros),
    Confirm(Option<u64>),
    /// A wait that was ended while it was held.
    Left,
}

pub struct HeldCall {
    pub request: Request,
    pub step: Step,
    since: Micros,
    /// The highest number of any waiter up to this one, by which a waiter is found.
    last_waiter: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Read {
    Idle,
    Wanted,
    Running { since: Micros },
}

pub struct Rulebook {
    pub book: Book,
    version: Version,
    /// Other processes can change the rules.
    is_shared: bool,
    /// When the copy was last known to be current, or last failed to be read.
    current_at: Micros,
    read: Read,
    read_ended_at: Micros,
    last_read_failed: bool,
    /// Why it failed. If checks fail too, that is an outage with a warning of its own, so this waits until one is answered.
    warning: Option<Event>,
    /// The store has answered a request since the last read began, and that reply gave its time.
    knows_time: bool,
    held: VecDeque<HeldCall>,
    /// How many guarded checks are in flight, and when the first of them left.
    guarded: usize,
    guarded_since: Micros,
    /// How many have come back unwritten. They are at the front of `held`.
    returned: usize,
    /// Handles that have begun to close while waits were held.
    pub closing: Vec<u32>,
    /// The timers of queues that came due while the copy was stale, as after a stall. They fire when the read has ended.
    pub paused_queues: Vec<Timer>,
    /// Until then every call goes straight on.
    pub due: Micros,
    /// Waiters must be judged again by then, on the store's clock.
    pub judged_until: Millis,
}

impl Rulebook {
    pub fn new() -> Self {
        Self {
            book: Book::default(),
            version: Version::default(),
            is_shared: false,
            current_at: Micros::ZERO,
            read: Read::Idle,
            read_ended_at: Micros::ZERO,
            last_read_failed: false,
            warning: None,
            knows_time: false,
            held: VecDeque::new(),
            guarded: 0,
            guarded_since: Micros::ZERO,
            returned: 0,
            closing: Vec::new(),
            paused_queues: Vec::new(),
            due: Micros::MAX,
            judged_until: Millis::MAX,
        }
    }

    pub fn share(&mut self) {
        self.is_shared = true;
        self.set_due();
    }

    fn set_due(&mut self) {
        self.due = match self.read {
            _ if !self.is_shared => Micros::MAX,
            _ if self.is_holding() => Micros::ZERO,
            Read::Idle => self.current_at + READ_EVERY,
            Read::Wanted | Read::Running { .. } => self.current_at + TRUSTED_FOR,
        };
    }

    /// Whether it can change with no word from this process.
    pub fn may_change(&self) -> bool {
        self.is_shared || self.judged_until != Millis::MAX
    }

    pub fn is_stale(&self, now: Micros) -> bool {
        self.is_shared && now > self.current_at + TRUSTED_FOR
    }

    /// Waiters go by a copy that has only just come, however long that took, or a slow store would never serve them.
    pub fn pauses_waiters(&self, now: Micros) -> bool {
        self.is_stale(now) && (self.current_at == Micros::ZERO || now > self.read_ended_at + READ_EVERY)
    }

    /// Whether earlier calls may have yet to take effect, so that a new one must wait behind them.
    pub fn is_holding(&self) -> bool {
        !self.held.is_empty() || self.guarded > 0
    }

    /// Called for traffic. It asks for a read, if one is due.
    pub fn refresh(&mut self, now: Micros) {
        if self.is_shared && self.read == Read::Idle && now >= self.current_at + READ_EVERY {
            self.read = Read::Wanted;
            self.set_due();
        }
    }

    #[inline]
    pub fn wants_read(&self) -> bool {
        self.read == Read::Wanted
    }

    /// It gives whether the read must bring the store's time too, for rules to end by. `time` is that, as far as it is known.
    pub fn start_read(&mut self, now: Micros, time: Millis) -> bool {
        self.read = Read::Running { since: now };
        !std::mem::take(&mut self.knows_time) && self.book.next_end(time) != Millis::MAX
    }

    /// After a failure the last copy stays in force, for want of a better one.
    pub fn end_read(&mut self, result: Result<(), Option<Event>>, now: Micros) {
        let Read::Running { since } = std::mem::replace(&mut self.read, Read::Idle) else { return };
        (self.read_ended_at, self.last_read_failed) = (now, result.is_err());
        self.current_at = self.current_at.max(if result.is_ok() { since } else { now });
        self.warning = result.err().and_then(|warning| warning.or(self.warning.take()));
        self.set_due();
    }

    pub fn change(&mut self, version: Version, change: impl FnOnce(&mut Book)) {
        change(&mut self.book);
        (self.version, self.judged_until) = (version, Millis::ZERO);
    }

    /// The next check waits for a read that has yet to leave.
    pub fn distrust(&mut self) {
        self.current_at = Micros::ZERO;
        if let Read::Running { since } = &mut self.read {
            *since = Micros::ZERO;
        }
        self.set_due();
    }

    /// An outage has ended. It may have caused the last read's fault, and otherwise the next read meets that again.
    pub fn recover(&mut self) {
        self.warning.take_if(|warning| matches!(warning, Event::RulesUnread { fault: Some(_) }));
        if self.last_read_failed {
            self.distrust();
        }
    }

    /// The store has answered a request. It gives the warning that was waiting for that.
    pub fn note_answer(&mut self) -> Option<Event> {
        self.knows_time = true;
        self.warning.take()
    }

    /// The version to guard a check with, unless the check must wait.
    pub fn guard(&mut self, now: Micros) -> Option<Version> {
        let has_copy = self.read_ended_at > Micros::ZERO && !self.last_read_failed;
        (has_copy && self.held.is_empty()).then_some(())?;
        if !self.version.is_empty() && now >= self.read_ended_at + READ_DESPITE_GUARDS_AFTER {
            self.refresh(now);
        }
        if self.guarded == 0 {
            self.guarded_since = now;
        }
        self.guarded += 1;
        self.set_due();
        Some(self.version.clone())
    }

    /// Takes the end of a guarded check. True if it has come back unwritten, and is now held.
    #[cold]
    pub fn end_guard(&mut self, &Finished { request, outcome, .. }: &Finished) -> bool {
        self.guarded -= 1;
        let is_returned = matches!(outcome, Err(Failure::OldRules));
        if is_returned {
            let request = Request { rules_version: None, ..request.clone() };
            self.held.insert(
                self.returned,
                HeldCall { request, step: Step::Submit, since: self.guarded_since, last_waiter: 0 },
            );
            (self.returned, self.current_at) = (self.returned + 1, Micros::ZERO);
        } else if outcome.is_ok() && request.rules_version.as_ref() == Some(&self.version) {
            self.current_at = self.current_at.max(self.guarded_since);
        }
        self.set_due();
        is_returned
    }

    pub fn hold(&mut self, request: Request, step: Step, now: Micros) {
        let last_waiter = match step {
            Step::Wait(number, _) => number,
            _ => self.held.back().map_or(0, |held| held.last_waiter),
        };
        self.held.push_back(HeldCall { request, step, since: now, last_waiter });
        self.set_due();
    }

    /// Ends a wait that is held. It gives the request to answer.
    pub fn leave(&mut self, number: u64) -> Option<&Request> {
        let place = self.held.partition_point(|held| held.last_waiter < number);
        let held = self
            .held
            .range_mut(place..)
            .take_while(|held| held.last_waiter == number)
            .find(|held| matches!(held.step, Step::Wait(..)))?;
        held.step = Step::Left;
        Some(&held.request)
    }

    /// The numbers of the waits that are held.
    pub fn waiters(&self) -> Vec<u64> {
        self.held
            .iter()
            .filter(|held| matches!(held.step, Step::Wait(..)))
            .map(|held| held.last_waiter)
            .collect()
    }

    /// The held calls that the copy is now fresh enough for. It asks for a read for the rest.
    pub fn release(&mut self) -> Vec<HeldCall> {
        if self.held.is_empty() || self.guarded > 0 {
            return Vec::new();
        }
        let count = self.held.partition_point(|held| held.since <= self.current_at + TRUSTED_FOR);
        let released = self.held.drain(..count).collect();
        self.returned = 0;
        if self.held.is_empty() {
            self.held.shrink_to_fit();
        } else if self.read == Read::Idle {
            self.read = Read::Wanted;
        }
        self.set_due();
        released
    }
}

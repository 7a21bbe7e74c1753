//! Keeps this process's copy of the rules current. rules.rs applies it.

use crate::clock::{Micros, Millis};
use crate::command::{Errand, Request, Sender};
use crate::rules::Book;
use crate::store::Event;
use crate::store::redis::fault::Fault;
use crate::store::redis::script::RULES;

/// While there is traffic, the version is read this often.
pub const READ_EVERY: Micros = Micros(500_000);
/// A check may go by a copy that was current this long before it began.
const TRUSTED_FOR: Micros = Micros(1_000_000);
const QUICK_TRIES: u32 = 3;

pub struct Rulebook {
    pub book: Book,
    /// The version's key and the list's. `None` if there is nothing to read.
    keys: Option<[String; 2]>,
    version: Vec<u8>,
    /// Redis's clock less this process's, in milliseconds.
    clock_offset: i64,
    /// When the read that is on its way left, and when the last one did that has ended.
    reading_since: Option<Micros>,
    read_at: Micros,
    /// Whether the last read did.
    has_failed: bool,
    /// A long list may not fit into the timeout. Each try would then be an outage, so after a few they become rare.
    list_failures: u32,
    list_paused_until: Micros,
    /// Until then there is nothing to do.
    pub due: Micros,
    /// Checks have left beside the read, with a stale copy. No reply is acted on until the read has ended.
    pub is_in_doubt: bool,
    /// Waiters must be judged again by then, on Redis's clock.
    pub judged_until: Millis,
}

impl Rulebook {
    pub fn new(keys: Option<[String; 2]>) -> Self {
        Self {
            book: Book::default(),
            due: if keys.is_some() { Micros::ZERO } else { Micros::MAX },
            keys,
            version: Vec::new(),
            clock_offset: 0,
            reading_since: None,
            read_at: Micros::ZERO,
            has_failed: false,
            list_failures: 0,
            list_paused_until: Micros::ZERO,
            is_in_doubt: false,
            judged_until: Millis::MAX,
        }
    }

    /// Whether it can change with no word from this process.
    pub fn may_change(&self) -> bool {
        self.keys.is_some() || self.judged_until != Millis::MAX
    }

    /// While the copy is in doubt, and after a change until the waiters have been judged by it.
    #[inline]
    pub fn holds_replies(&self) -> bool {
        self.is_in_doubt || self.judged_until == Millis::ZERO
    }

    /// The time by which rules end.
    pub fn time(&self, now: Micros) -> Millis {
        Millis(now.millis().0.saturating_add_signed(self.clock_offset))
    }

    /// Called for traffic. It gives a read to send, if one is due.
    pub fn refresh(&mut self, now: Micros) -> Option<Request> {
        let [version, _] = self.keys.as_ref().filter(|_| now >= self.due)?;
        self.is_in_doubt |= now > self.read_at + TRUSTED_FOR;
        self.due = if self.is_in_doubt { Micros::ZERO } else { self.read_at + TRUSTED_FOR };
        if self.reading_since.is_some() {
            return None;
        }
        self.reading_since = Some(now);
        Some(Errand::new(None, vec![version.clone()], Vec::new()).into_request(Sender::Engine, 0))
    }

    /// Takes the reply to a read, or `None` in an outage. It gives the next read, if the rules have changed.
    pub fn take(
        &mut self,
        errand: &Errand,
        reply: Option<Result<Vec<u8>, Fault>>,
        at: Micros,
        events: &mut Vec<Event>,
    ) -> Option<Request> {
        self.has_failed = reply.as_ref().is_none_or(Result::is_err);
        match reply {
            Some(Ok(list)) if errand.script.is_some() => self.load(&list, at, events),
            Some(Ok(version)) if version == self.version => {}
            Some(Ok(version)) if version.is_empty() => self.replace(Book::default(), version, at, events),
            Some(Ok(_)) if at < self.list_paused_until => {}
            Some(Ok(_)) => {
                let list = Errand::new(Some(RULES), self.keys.clone()?.into(), vec![b"list".into()]);
                return Some(list.into_request(Sender::Engine, 0));
            }
            // The check beside it reports that, as an outage.
            Some(Err(fault)) if fault.is_of_server() => {}
            Some(Err(fault)) => events.push(Event::RulesUnread { fault: Some(fault) }),
            None if errand.script.is_some() => {
                self.list_failures += 1;
                if let Some(doublings) = self.list_failures.checked_sub(QUICK_TRIES) {
                    self.list_paused_until = at + TRUSTED_FOR * (2 << doublings.min(5));
                    events.push(Event::RulesUnread { fault: None });
                }
            }
            None => {}
        }
        self.read_at = self.reading_since.take().unwrap_or_default();
        (self.due, self.is_in_doubt) = (self.read_at + READ_EVERY, false);
        None
    }

    /// The reply is Redis's time and the version on one line, and then a line for each rule.
    fn load(&mut self, reply: &[u8], at: Micros, events: &mut Vec<Event>) {
        let mut lines = reply.split(|&byte| byte == b'\n');
        let mut head = lines.next().unwrap_or_default().splitn(2, |&byte| byte == b'\t');
        let time = head.next().and_then(|time| str::from_utf8(time).ok()?.parse::<i64>().ok());
        self.clock_offset = time.map_or(0, |time| time - at.millis().0 as i64);
        self.list_failures = 0;
        let mut book = Book::default();
        let count = lines.filter(|line| !line.is_empty() && !book.add(line)).count();
        events.extend((count > 0).then_some(Event::RulesUnknown { count }));
        self.replace(book, head.next().unwrap_or_default().into(), at, events);
    }

    fn replace(&mut self, book: Book, version: Vec<u8>, at: Micros, events: &mut Vec<Event>) {
        // One that ends within a moment may have ended in Redis already.
        let count = self.book.count(self.time(at + TRUSTED_FOR));
        events.extend((version.is_empty() && count > 0).then_some(Event::RulesGone { count }));
        (self.book, self.version, self.judged_until) = (book, version, Millis::ZERO);
    }

    /// This process has changed the rules in Redis, so its next check reads them.
    pub fn distrust(&mut self, are_gone: bool) {
        if self.keys.is_some() {
            (self.read_at, self.due) = (Micros::ZERO, Micros::ZERO);
        }
        if are_gone {
            (self.book, self.version, self.judged_until) = (Book::default(), Vec::new(), Millis::ZERO);
        }
    }

    /// An outage has ended. The copy was only kept for want of a better one.
    pub fn recover(&mut self) {
        if self.has_failed {
            self.distrust(false);
        }
    }

    /// For a store in memory, whose rules are nowhere else.
    pub fn change(&mut self, added: Option<&str>, removed: &[String]) {
        removed.iter().for_each(|line| self.book.remove(line.as_bytes()));
        added.into_iter().for_each(|line| _ = self.book.add(line.as_bytes()));
        self.judged_until = Millis::ZERO;
    }
}

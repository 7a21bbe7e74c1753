//! Keeps this process's copy of the rules current.

use super::tasks::{Link, Message};
use crate::clock::{Micros, Millis};
use crate::event::Event;
use crate::rules::{Book, Version};
use crate::store::call::{CallError, Operation, StoredRules};
use std::cell::{Cell, RefCell};

const QUICK_TRIES: u32 = 3;
const FIRST_PAUSE: Micros = Micros(2_000_000);

#[derive(Default)]
pub struct Follower {
    version: RefCell<Version>,
    /// When the last rule of the copy ends.
    count: Cell<usize>,
    /// A long list may not fit into the timeout. Each try would then be an outage, so after a few they become rare.
    list_failures: Cell<u32>,
    list_paused_until: Cell<Micros>,
}

impl Follower {
    pub async fn read(&self, link: &Link, with_time: bool) {
        link.send(Message::RulesRead(self.update(link, with_time).await));
    }

    async fn update(&self, link: &Link, with_time: bool) -> Result<(), Option<Event>> {
        let version: Version = link.call(Operation::RulesVersion { with_time }).await.map_err(warning)?;
        if version == *self.version.borrow() {
            return Ok(());
        }
        if link.now() < self.list_paused_until.get() {
            return Err(None);
        }
        let stored: StoredRules =
            link.call(Operation::ReadRules).await.map_err(|error| match error.fault {
                Some(_) => warning(error),
                None => self.pause(link),
            })?;
        self.list_failures.set(0);
        let mut book = Book::default();
        let lines = stored.lines.split(|&byte| byte == b'\n');
        let count = lines.filter(|line| !line.is_empty() && !book.add(line)).count();
        if count > 0 {
            link.send(Message::Event(Event::RulesUnknown { count }));
        }
        let count = self.count.replace(book.count(Millis(u64::MAX - 2)));
        if count > 0 && stored.version.is_empty() {
            link.send(Message::Event(Event::RulesGone { count }));
        }
        self.version.replace(stored.version.clone());
        link.send(Message::Rules(stored.version, Box::new(|copy| *copy = book)));
        Ok(())
    }

    fn pause(&self, link: &Link) -> Option<Event> {
        self.list_failures.update(|failures| failures + 1);
        let doublings = self.list_failures.get().checked_sub(QUICK_TRIES)?;
        self.list_paused_until.set(link.now() + FIRST_PAUSE * (1 << doublings.min(5)));
        Some(Event::RulesUnread { fault: None })
    }
}

/// A fault of the whole server gets none, since the next check reports it as an outage.
fn warning(error: CallError) -> Option<Event> {
    error.fault.filter(|fault| !fault.is_of_server()).map(|fault| Event::RulesUnread { fault: Some(fault) })
}

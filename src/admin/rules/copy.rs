//! This process's copy of the rules: how it follows the store, and how it puts back what the store has lost.

use crate::admin::tasks::{Link, Message};
use crate::clock::{Micros, Millis};
use crate::event::{Event, Repair};
use crate::rules::{Book, LostChanges, RuleSet, Version};
use crate::store::call::{CallError, Operation};
use crate::store::rules::{MadeEdit, RulesOperation, StoredRules, is_stored};
use std::cell::{Cell, RefCell};
use tokio::sync::{Mutex, MutexGuard};

/// A copy is written back only if it was current this recently. An older one may hold many rules that were lifted since.
const WRITTEN_BACK_FOR: Millis = Millis(3_600_000);
/// The version does not show that another key was evicted, so that is checked this often. A failed rewrite is retried then too.
const THOROUGH_EVERY: Micros = Micros(5_000_000);
/// How often a rewrite is tried at once, when other processes get in between the read and the write.
const REWRITE_TRIES: u32 = 5;
const QUICK_TRIES: u32 = 3;
const FIRST_PAUSE: Micros = Micros(2_000_000);
/// A store with no rules is marked as such this often. A process that lives for only a moment marks nothing.
const MARK_EVERY: Micros = Micros(3_600_000_000);
/// The version of a copy that matches no state of the store.
const NO_VERSION: &[u8] = b"-";

#[derive(Default)]
pub struct RuleCopy {
    /// Set for a process that follows no rules. It can still list and change them.
    pub is_ignored: Cell<bool>,
    /// Reads and changes take turns, so that the copy takes them in the store's order.
    contents: Mutex<Contents>,
    version: RefCell<Version>,
    /// When the store last had all that the copy has. It is on the store's clock, which runs on while this host is suspended.
    current_at: Cell<Millis>,
    /// The store needs a rewrite that this process has not been able to make.
    is_rewrite_pending: Cell<bool>,
    thorough_at: Cell<Micros>,
    /// The store has no rules, and its version says so.
    is_marked: Cell<bool>,
    /// Set from the first read on.
    marks_at: Cell<Option<Micros>>,
    /// A long list may not fit into the timeout. Each try would then be an outage, so after a few they become rare.
    list_failures: Cell<u32>,
    list_paused_until: Cell<Micros>,
}

#[derive(Default)]
pub struct Contents {
    pub rules: RuleSet,
    /// As in [`StoredRules`]. These rules are in force, but are never written back.
    unrecorded: Vec<Box<str>>,
    /// The version that the store had when `rules` were read.
    read_version: Version,
    /// What the store has lost, until it is put back. It counts nothing if that is only history or authors.
    lost: Option<LostChanges>,
}

impl RuleCopy {
    pub async fn lock(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().await
    }

    fn has_version(&self, version: &Version) -> bool {
        *self.version.borrow() == *version
    }

    /// The read that the engine asks for. Checks may be waiting for it, so they are released before any rewrite.
    pub async fn follow(&self, link: &Link, with_time: bool) {
        let contents = self.read_if_changed(link, with_time).await;
        let (result, contents) =
            contents.map_or_else(|warning| (Err(warning), None), |contents| (Ok(()), contents));
        link.send(Message::RulesRead(result));
        if let Some(mut contents) = contents.filter(|_| self.is_rewrite_pending.get()) {
            _ = self.rewrite(link, &mut contents).await;
        }
    }

    async fn read_if_changed(
        &self,
        link: &Link,
        with_time: bool,
    ) -> Result<Option<MutexGuard<'_, Contents>>, Option<Event>> {
        let is_due = link.now() >= self.thorough_at.get();
        self.marks_at.update(|at| at.or(Some(link.now() + THOROUGH_EVERY / 2)));
        let thorough = with_time || is_due && !self.is_marked.get();
        let is_current = self.is_current(link, thorough).await.map_err(warning)?;
        if is_due {
            self.thorough_at.set(link.now() + THOROUGH_EVERY);
        }
        if is_current && !(is_due && self.is_rewrite_pending.get()) {
            return Ok(None);
        }
        if link.now() < self.list_paused_until.get() {
            return Err(None);
        }
        let mut contents = self.lock().await;
        self.read(link, &mut contents).await.map_err(|error| match error.fault {
            Some(_) => warning(error),
            None => self.pause(link),
        })?;
        Ok(Some(contents))
    }

    fn pause(&self, link: &Link) -> Option<Event> {
        self.list_failures.update(|failures| failures + 1);
        let doublings = self.list_failures.get().checked_sub(QUICK_TRIES)?;
        self.list_paused_until.set(link.now() + FIRST_PAUSE * (1 << doublings.min(5)));
        Some(Event::RulesUnread { fault: None })
    }

    async fn is_current(&self, link: &Link, thorough: bool) -> Result<bool, CallError> {
        // To a plain read, an unmarked store with no rules looks the same as one whose version was evicted.
        let thorough = thorough || !is_stored(&self.version.borrow()) && !self.is_marked.get();
        let version = link.call(Operation::Rules(RulesOperation::Version { thorough })).await?;
        let is_current = self.has_version(&version);
        if !is_current && self.is_marked.take() {
            self.marks_at.set(None);
        }
        if is_current && !self.is_rewrite_pending.get() {
            self.current_at.set(link.store_time());
        }
        Ok(is_current)
    }

    /// Most stores have no rules. The mark saves those four commands in each read, and some hosts bill each command.
    pub async fn mark_if_empty(&self, link: &Link) {
        if self.has_version(&Version::default()) && self.marks_at.get().is_some_and(|at| at <= link.now()) {
            self.marks_at.set(Some(link.now() + MARK_EVERY));
            let version: Result<Version, _> = link.call(Operation::Rules(RulesOperation::MarkIfEmpty)).await;
            self.is_marked.set(version.is_ok_and(|version| version.is_empty() && self.has_version(&version)));
        }
    }

    /// Brings the copy up to date for a listing. That writes to the store only to put back what it has lost.
    pub async fn refresh(&self, link: &Link, contents: &mut Contents) -> Result<(), CallError> {
        if !self.is_current(link, true).await? || contents.lost.is_some() {
            self.read(link, contents).await?;
            if contents.lost.is_some() {
                _ = self.rewrite(link, contents).await;
            }
        }
        Ok(())
    }

    /// Makes the copy what the store has, joined with what the store has lost.
    pub async fn read(&self, link: &Link, contents: &mut Contents) -> Result<(), CallError> {
        let StoredRules { time, version, rules: stored, needs_rewrite, is_emptied, unrecorded } =
            link.call(Operation::Rules(RulesOperation::Read)).await?;
        self.list_failures.set(0);
        self.list_paused_until.set(Micros::ZERO);
        contents.unrecorded.iter().for_each(|slot| contents.rules.forget(slot));
        let mut rules = stored.clone();
        let mut lost = rules.join(&contents.rules, time);
        if !self.is_recent(time) {
            rules = stored;
            report(link, lost.take(), Repair::TooOld);
        }
        if is_emptied && lost.is_none() && !self.is_rewrite_pending.get() {
            link.send(Message::Event(Event::DataLost {
                lost: LostChanges::default(),
                repair: Repair::NoCopy,
            }));
        }
        if lost.is_none() {
            self.current_at.set(time);
        }
        self.is_rewrite_pending.set(needs_rewrite || lost.is_some());
        let (book, count) = book_of(&rules, time);
        if count > 0 && !self.is_ignored.get() {
            link.send(Message::Event(Event::RulesUnknown { count }));
        }
        *contents = Contents { rules, unrecorded, read_version: version.clone(), lost };
        self.publish(link, version, |copy| *copy = book);
        Ok(())
    }

    /// Stores the copy, which must just have been read. If another process writes first, this joins what that wrote.
    pub async fn rewrite(&self, link: &Link, contents: &mut Contents) -> Result<(), CallError> {
        let result = self.try_rewrite(link, contents).await;
        if self.is_rewrite_pending.get() {
            report(link, contents.lost, Repair::Pending);
        } else {
            report(link, contents.lost.take(), Repair::Done);
        }
        result
    }

    async fn try_rewrite(&self, link: &Link, contents: &mut Contents) -> Result<(), CallError> {
        for _ in 0..REWRITE_TRIES {
            if let Some(version) = self.write(link, contents, contents.rules.clone()).await? {
                self.publish(link, version, |_| {});
                break;
            }
            self.read(link, contents).await?;
            if !self.is_rewrite_pending.get() {
                break;
            }
        }
        Ok(())
    }

    /// Stores `rules` in place of the copy, which must just have been read. False if another process has written since.
    pub async fn replace_all(
        &self,
        link: &Link,
        contents: &mut Contents,
        rules: RuleSet,
    ) -> Result<bool, CallError> {
        let Some(version) = self.write(link, contents, rules).await? else { return Ok(false) };
        report(link, contents.lost.take(), Repair::Done);
        let (book, _) = book_of(&contents.rules, link.store_time());
        self.publish(link, version, |copy| *copy = book);
        Ok(true)
    }

    /// Gives the new version, and the copy takes `rules`. `None` if the store has changed since the copy was read.
    async fn write(
        &self,
        link: &Link,
        contents: &mut Contents,
        mut rules: RuleSet,
    ) -> Result<Option<Version>, CallError> {
        let (expected, now) = (contents.read_version.clone(), link.store_time());
        rules.trim(now);
        let operation =
            RulesOperation::Rewrite { expected, rules: rules.clone(), now, nonce: fastrand::u64(..) };
        let version: Option<Version> = link.call(Operation::Rules(operation)).await?;
        if version.is_some() {
            contents.rules = rules;
            contents.unrecorded.clear();
            self.is_rewrite_pending.set(false);
            self.current_at.set(now);
        }
        Ok(version)
    }

    /// Takes in a change that this process has made. If the copy was not current before it, the next read finds that out.
    pub fn take_edit(&self, link: &Link, contents: &mut Contents, edit: &MadeEdit) {
        let was_current = self.has_version(&edit.previous);
        if !was_current && !self.is_recent(edit.time) {
            // The rest is too old to be written back, but this change is not.
            *contents = Contents::default();
            self.current_at.set(edit.time);
        } else if was_current && !self.is_rewrite_pending.get() {
            self.current_at.set(edit.time);
        }
        contents.unrecorded.retain(|slot| **slot != *edit.change.line.slot());
        let (change, removed) = (edit.change.clone(), edit.removed.clone());
        let earlier = contents.rules.apply(change.clone()).map(|earlier| earlier.line);
        let is_current = was_current && !self.is_rewrite_pending.get();
        self.publish(link, if is_current { edit.version.clone() } else { NO_VERSION.into() }, move |book| {
            earlier.iter().chain(&removed).for_each(|line| book.remove(line));
            if !change.is_lift() {
                book.add(&change.line);
            }
        });
    }

    fn is_recent(&self, now: Millis) -> bool {
        now <= self.current_at.get() + WRITTEN_BACK_FOR
    }

    fn publish(&self, link: &Link, version: Version, change: impl FnOnce(&mut Book) + 'static) {
        self.version.replace(version.clone());
        self.is_marked.update(|is_marked| is_marked && version.is_empty());
        if !self.is_ignored.get() {
            link.send(Message::Rules(version, Box::new(change)));
        }
    }
}

/// With the number of rules that this release does not know.
fn book_of(rules: &RuleSet, now: Millis) -> (Book, usize) {
    let mut book = Book::default();
    let unknown = rules.in_force(now).filter(|line| !book.add(line)).count();
    (book, unknown)
}

fn report(link: &Link, lost: Option<LostChanges>, repair: Repair) {
    if let Some(lost) = lost.filter(|lost| *lost != LostChanges::default()) {
        link.send(Message::Event(Event::DataLost { lost, repair }));
    }
}

/// A fault of the whole server gets none, since the next check reports it as an outage.
fn warning(error: CallError) -> Option<Event> {
    error.fault.filter(|fault| !fault.is_of_server()).map(|fault| Event::RulesUnread { fault: Some(fault) })
}

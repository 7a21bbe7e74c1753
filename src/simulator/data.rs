//! What the modelled servers hold, and how they lose it. The memory store does the counting, and answers admin calls.

use super::scripts::Scripts;
use crate::clock::{Micros, Millis};
use crate::command::{Command, Reply, Request};
use crate::decision::Reading;
use crate::store::Store;
use crate::store::call::{Call, Operation, Output};
use crate::store::memory::{Memory, MemoryRules};
use crate::store::redis::discovery::{SLOTS, slot};
use crate::store::rules::{EditOutcome, RulesOperation, UNKNOWN_VERSION, is_stored};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::rc::Rc;
use std::sync::Arc;
use tokio::sync::oneshot;

/// Keys lie in this many ranges of slots. A server has whole ranges, and loses them one by one.
pub const RANGES: usize = 8;

pub fn range_of(slot: usize) -> usize {
    slot * RANGES / SLOTS
}

/// The slot of a request's keys, as they are named at `time`.
pub fn slot_of(request: &Request, time: Millis) -> usize {
    let mut key = Vec::with_capacity(128);
    request.write_key(&mut key, "rl", 0, time);
    slot(&key)
}

/// An entry of a batch that has run.
pub struct Write {
    pub request: Rc<Request>,
    pub jobs: Vec<usize>,
    /// The time by which its keys were named, and the time of running.
    pub named: Millis,
    pub at: Millis,
}

/// The three keys of the rules. The changes alone hold them all, and so does the list.
#[derive(Clone, Default)]
pub struct RuleKeys {
    pub stored: MemoryRules,
    /// A key has been evicted, which the script finds out.
    lacks_a_key: bool,
    /// The empty version is stored.
    is_marked: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Evicted {
    Version,
    List,
    ListAndChanges,
}

pub struct ServerData {
    /// Each with all that has run there. Data is lost by running the rest again.
    ranges: [(Scripts, Vec<Write>); RANGES],
    pub rules: RuleKeys,
    /// The rules as they were before each change, with its time.
    earlier_rules: Vec<(Millis, RuleKeys)>,
    activity: Memory,
}

impl ServerData {
    pub fn new() -> Self {
        let ranges = std::array::from_fn(|_| (Scripts::new(), Vec::new()));
        Self { ranges, rules: RuleKeys::default(), earlier_rules: Vec::new(), activity: Memory::new(1) }
    }

    pub fn run(&mut self, range: usize, write: Write) -> Vec<Reply> {
        let (scripts, log) = &mut self.ranges[range];
        let replies = scripts.run(&write.request, write.jobs.len(), write.named, write.at);
        log.push(write);
        replies
    }

    pub fn sends_back(&mut self, range: usize, request: &Request, now: Millis) -> bool {
        self.ranges[range].0.sends_back(request, now)
    }

    /// What a check would find.
    pub fn read(&mut self, check: &Request, now: Millis) -> Reading {
        self.ranges[range_of(slot_of(check, now))].0.read(check, now)
    }

    pub fn latest_write(&self, range: usize) -> Option<Rc<Request>> {
        self.ranges[range].1.last().map(|write| write.request.clone())
    }

    /// Undoes some of a range's writes, and gives the jobs among them that touched counters.
    pub fn lose(&mut self, range: usize, is_lost: impl Fn(&Write) -> bool) -> Vec<usize> {
        let (lost, kept): (Vec<_>, Vec<_>) =
            std::mem::take(&mut self.ranges[range].1).into_iter().partition(is_lost);
        if lost.is_empty() {
            self.ranges[range].1 = kept;
        } else {
            self.ranges[range].0 = Scripts::new();
            kept.into_iter().for_each(|write| _ = self.run(range, write));
        }
        let counted = lost.into_iter().filter(|write| !matches!(write.request.command, Command::Place(_)));
        counted.flat_map(|write| write.jobs).collect()
    }

    pub fn lose_rules_since(&mut self, time: Millis) {
        let first = self.earlier_rules.partition_point(|(at, _)| *at < time);
        if let Some((_, rules)) = self.earlier_rules.drain(first..).next() {
            self.rules = rules;
        }
    }

    pub fn evict_rules(&mut self, evicted: Evicted, now: Millis) {
        self.rules.is_marked = false;
        if self.rules.stored.rules.slot_count() > 0 {
            self.earlier_rules.push((now, self.rules.clone()));
            self.rules.lacks_a_key = true;
            let stored = &mut self.rules.stored;
            match evicted {
                Evicted::Version => {
                    let digest =
                        BuildHasherDefault::<DefaultHasher>::new().hash_one(format!("{:?}", stored.rules));
                    stored.version = format!("?{digest}").into_bytes().into();
                }
                Evicted::List => {}
                Evicted::ListAndChanges if is_stored(&stored.version) => stored.rules = Default::default(),
                Evicted::ListAndChanges => self.rules = RuleKeys::default(),
            }
        }
    }

    pub fn lose_activity(&mut self) {
        self.activity = Memory::new(1);
    }

    pub fn call(&mut self, operation: &Arc<Operation>, now: Micros) -> Output {
        if let Operation::Rules(operation) = &**operation {
            return self.call_rules(operation, now);
        }
        let (reply, mut replied) = oneshot::channel();
        self.activity.call(Call { operation: operation.clone(), reply }, now);
        replied.try_recv().expect("memory replies within the call").expect("memory cannot fail")
    }

    fn call_rules(&mut self, operation: &RulesOperation, now: Micros) -> Output {
        let (lacks_a_key, has_version) = (self.rules.lacks_a_key, is_stored(&self.rules.stored.version));
        match operation {
            RulesOperation::Version { thorough: false } if !has_version && !self.rules.is_marked => {
                return Output::RulesVersion(UNKNOWN_VERSION.into());
            }
            RulesOperation::MarkIfEmpty => self.rules.is_marked = self.rules.stored.version.is_empty(),
            RulesOperation::Version { thorough: true } if lacks_a_key && has_version => {
                return Output::RulesVersion(UNKNOWN_VERSION.into());
            }
            RulesOperation::Edit { .. } if lacks_a_key => {
                return Output::RuleEdited(EditOutcome::NeedsRewrite);
            }
            RulesOperation::Edit { .. } | RulesOperation::Rewrite { .. } => {
                self.earlier_rules.push((now.millis(), self.rules.clone()))
            }
            _ => {}
        }
        let mut output = self.rules.stored.call(operation, now);
        match &mut output {
            Output::Rules(stored) => {
                (stored.needs_rewrite, stored.is_emptied) =
                    (lacks_a_key, lacks_a_key && stored.rules.slot_count() == 0)
            }
            Output::RulesRewritten(Some(_)) => self.rules.lacks_a_key = false,
            _ => {}
        }
        output
    }
}

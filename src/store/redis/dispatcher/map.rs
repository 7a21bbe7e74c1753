//! Which node serves each slot, and when the cluster or the sentinels are asked again.

use super::breaker::Breaker;
use crate::clock::Micros;
use crate::store::redis::discovery::{Map, SLOTS};
use crate::store::redis::job::JobId;
use crate::store::redis::settings::PROBE_PAUSE;

#[derive(Clone, Copy, PartialEq)]
pub enum Lookup {
    /// Nothing suggests that the servers have changed.
    Settled,
    Wanted,
    /// `again` if a reason came up after it had started.
    Running {
        again: bool,
    },
}

pub struct Routing {
    /// Empty until the servers are known.
    pub map: Map,
    /// The node of each slot: the map, with what MOVED has said since.
    pub slots: Vec<Option<u16>>,
    pub lookup: Lookup,
    pub looked_up_at: Micros,
    /// Whether the last lookup got an answer.
    pub answered: bool,
    /// Open while there is no map and no answer to be had, and half open while a slot has no node.
    pub breaker: Breaker,
    /// Jobs that wait for the lookup, and until when. With no map, they wait to their deadlines.
    pub held: Vec<JobId>,
    pub held_until: Option<Micros>,
}

impl Routing {
    pub fn new() -> Self {
        Self {
            map: Map::new(),
            slots: vec![None; SLOTS],
            lookup: Lookup::Settled,
            looked_up_at: Micros::ZERO,
            answered: false,
            breaker: Breaker::Closed,
            held: Vec::new(),
            held_until: None,
        }
    }

    pub fn want_lookup(&mut self) {
        self.lookup = match self.lookup {
            Lookup::Settled | Lookup::Wanted => Lookup::Wanted,
            Lookup::Running { .. } => Lookup::Running { again: true },
        };
    }

    /// `troubled` says that a server is down.
    pub fn looks_up_at(&self, troubled: bool) -> Option<Micros> {
        let is_due = match self.lookup {
            Lookup::Settled => troubled || self.map.is_empty(),
            Lookup::Wanted => true,
            Lookup::Running { .. } => false,
        };
        is_due.then(|| self.looked_up_at + PROBE_PAUSE)
    }

    pub fn end_lookup(&mut self, answered: bool, now: Micros) {
        self.lookup =
            if self.lookup == (Lookup::Running { again: true }) { Lookup::Wanted } else { Lookup::Settled };
        (self.looked_up_at, self.answered) = (now, answered);
    }
}

//! A queue in which a busy client waits behind its own work, and not in front of everyone's.
//!
//! While there is room for all, it is first in, first out. Past that it works like FQ-CoDel: a client with nothing
//! queued goes first, and the others take turns by weight. One client's items keep their order, except that an
//! urgent item passes the whole backlog.

use crate::id::Id;
use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, VecDeque};

/// An item that weighs more takes its turn, even as its client's only one.
const LIGHT: u64 = 128;

/// An item's turn, which is 0 for one that goes first, and then its number in the order of arrival.
pub type Position = (u64, u64);

pub struct FairQueue<T> {
    /// With their weights. They came while there was room.
    fifo: VecDeque<(T, u64)>,
    fifo_weight: u64,
    /// The place of the last urgent item in `fifo`, from 1.
    last_urgent: usize,
    backlog: BTreeMap<Position, (T, Id, u64)>,
    /// For each client in the backlog: its latest turn, and the positions of its items, oldest first.
    clients: HashMap<Id, (u64, VecDeque<Position>)>,
    /// The latest turn that was served.
    turn: u64,
    arrivals: u64,
}

impl<T: Copy> FairQueue<T> {
    pub fn new() -> Self {
        Self {
            fifo: VecDeque::new(),
            fifo_weight: 0,
            last_urgent: 0,
            backlog: BTreeMap::new(),
            clients: HashMap::new(),
            turn: 0,
            arrivals: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.fifo.len() + self.backlog.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// `room` is the weight that could be served at once. An item that joins the backlog gets a position.
    #[inline]
    pub fn push(&mut self, item: T, client: Id, weight: u64, room: u64) -> Option<Position> {
        if self.backlog.is_empty() && self.fifo_weight + weight <= room {
            self.fifo.push_back((item, weight));
            self.fifo_weight += weight;
            return None;
        }
        let (turn, queued) = self.clients.entry(client).or_default();
        *turn = (*turn).max(self.turn) + weight;
        self.arrivals += 1;
        let position = (if queued.is_empty() && weight <= LIGHT { 0 } else { *turn }, self.arrivals);
        queued.push_back(position);
        self.backlog.insert(position, (item, client, weight));
        Some(position)
    }

    /// It never joins the backlog, and so gets no position.
    pub fn push_urgent(&mut self, item: T, weight: u64) -> Option<Position> {
        self.fifo.push_back((item, weight));
        (self.fifo_weight, self.last_urgent) = (self.fifo_weight + weight, self.fifo.len());
        None
    }

    /// Takes a client's items out of the backlog, so that the next urgent item comes after them.
    pub fn promote(&mut self, client: Id) {
        for position in self.clients.remove(&client).map(|(_, queued)| queued).unwrap_or_default() {
            if let Some((item, _, weight)) = self.backlog.remove(&position) {
                self.push_urgent(item, weight);
            }
        }
    }

    pub fn has_urgent(&self) -> bool {
        self.last_urgent > 0
    }

    /// The next item, and whether it is a busy client's.
    #[inline]
    pub fn peek(&self) -> Option<(T, bool)> {
        let first = self.fifo.front().map(|&(item, _)| (item, false));
        first.or_else(|| self.backlog.first_key_value().map(|(&(turn, _), &(item, ..))| (item, turn > 0)))
    }

    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        if let Some((item, weight)) = self.fifo.pop_front() {
            (self.fifo_weight, self.last_urgent) =
                (self.fifo_weight - weight, self.last_urgent.saturating_sub(1));
            return Some(item);
        }
        let (&position, _) = self.backlog.first_key_value()?;
        self.turn = self.turn.max(position.0);
        self.remove(position)
    }

    pub fn remove(&mut self, position: Position) -> Option<T> {
        let (item, client, _) = self.backlog.remove(&position)?;
        if let Entry::Occupied(mut entry) = self.clients.entry(client) {
            let queued = &mut entry.get_mut().1;
            queued.binary_search(&position).into_iter().for_each(|place| _ = queued.remove(place));
            if queued.is_empty() {
                entry.remove();
            }
        }
        Some(item)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(room: u64, items: &[(&'static str, u64)]) -> String {
        let mut queue = FairQueue::new();
        for &(name, weight) in items {
            queue.push(name, name.as_bytes()[0].into(), weight, room);
        }
        let order: Vec<_> = std::iter::from_fn(|| queue.pop()).collect();
        assert!(queue.clients.is_empty());
        order.join(" ")
    }

    #[test]
    fn with_room_for_all_it_keeps_the_order_of_arrival() {
        assert_eq!(order(10, &[("a1", 1), ("a2", 1), ("b1", 1), ("a3", 1)]), "a1 a2 b1 a3");
    }

    #[test]
    fn in_a_backlog_a_newcomer_goes_first_and_the_others_take_turns_by_weight() {
        let items = [("a1", 200), ("a2", 200), ("b1", 90), ("b2", 90), ("b3", 90), ("c1", 1)];
        assert_eq!(order(0, &items), "b1 c1 b2 a1 b3 a2");
    }
}

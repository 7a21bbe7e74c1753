//! A bounded map from clients to entries that expire. It serves the memory store and the engine's caches.
//!
//! A table that is nearly full must still count a new client, so it puts newcomers on probation, where nothing evicts
//! them. The oldest of those then joins the main part, and the main part evicts its lowest priority.

use crate::clock::Millis;
use crate::id::Id;
use hashbrown::HashTable;
use std::collections::VecDeque;

/// A shard of about this many entries grows, or is searched, in tens of microseconds.
const SHARD_ENTRIES: usize = 4096;
/// Buckets looked at for expired entries with each insertion. A table is about half empty, so this clears
/// faster than insertions fill.
const SWEPT_BUCKETS: usize = 8;
/// Entries compared to choose one to evict.
const SAMPLE: usize = 8;
/// Probation takes a quarter of the table, up to this many, so that its one shard stays quick to grow.
const MAX_PROBATION: usize = 50_000;

/// What forgetting an entry would give its client. A lower standing is always evicted first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Under,
    Spent,
    Refused,
    /// By a call to `block`, which no client can make.
    Blocked,
}

/// How many entries have each standing.
type Census = [usize; Standing::Blocked as usize + 1];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Priority {
    pub standing: Standing,
    /// Orders entries of one standing: the share of the budget that is used, in 255ths.
    pub used: u8,
}

impl Priority {
    pub const LOWEST: Self = Self { standing: Standing::Under, used: 0 };

    /// Of a client who was admitted, and has now used this much of a budget.
    #[inline]
    pub fn admitted(used: u64, budget: u64) -> Self {
        match used >= budget {
            true => Self { standing: Standing::Spent, used: u8::MAX },
            false => Self {
                standing: Standing::Under,
                used: (used as i64 as f32 / budget as i64 as f32 * 254.0) as u8,
            },
        }
    }
}

pub trait Entry {
    fn expires(&self) -> Millis;

    fn priority(&self) -> Priority {
        Priority::LOWEST
    }
}

struct Shard<E> {
    /// An id is already a keyed hash, so it is its own hash here.
    entries: HashTable<(Id, E)>,
    census: Census,
    cursor: usize,
}

pub struct Table<E> {
    /// The main part, and last the shard of those on probation.
    shards: Vec<Shard<E>>,
    /// Who was put on probation, oldest first. Some may have left since.
    probation: VecDeque<Id>,
    census: Census,
    capacity: usize,
    evictions: u64,
}

impl<E: Entry> Table<E> {
    pub fn new(capacity: usize) -> Self {
        let shard = |_| Shard { entries: HashTable::new(), census: Census::default(), cursor: 0 };
        Self {
            shards: (0..=capacity.div_ceil(SHARD_ENTRIES).next_power_of_two()).map(shard).collect(),
            probation: VecDeque::new(),
            census: Census::default(),
            capacity: capacity.max(1),
            evictions: 0,
        }
    }

    /// Counts expired entries too, until they are swept.
    pub fn len(&self) -> usize {
        self.census.iter().sum()
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// How many entries have been dropped before they expired.
    pub fn evictions(&self) -> u64 {
        self.evictions
    }

    fn probation_shard(&self) -> usize {
        self.shards.len() - 1
    }

    /// Middle bits: the hash table takes its bucket from the low ones and its tag from the high ones.
    fn main_shard(&self, id: Id) -> usize {
        (id >> 32) as usize & (self.probation_shard() - 1)
    }

    /// Expired or not.
    #[inline]
    pub fn get(&self, id: Id) -> Option<&E> {
        let find = |shard: usize| self.shards[shard].entries.find(id, |(other, _)| *other == id);
        find(self.main_shard(id)).or_else(|| find(self.probation_shard())).map(|(_, entry)| entry)
    }

    /// Runs `change` on the entry if there is one, expired or not. It is removed if that leaves it expired.
    #[inline]
    pub fn update<R>(&mut self, id: Id, now: Millis, change: impl FnOnce(&mut E) -> R) -> Option<R> {
        self.update_or_return(id, now, change, |entry, change| change(entry)).ok()
    }

    /// The same with an `argument` for `change`, which is returned if there is no entry.
    #[inline]
    pub fn update_or_return<T, R>(
        &mut self,
        id: Id,
        now: Millis,
        argument: T,
        change: impl FnOnce(&mut E, T) -> R,
    ) -> Result<R, T> {
        let on_probation = self.shards[self.probation_shard()].contains(id);
        let index = if on_probation { self.probation_shard() } else { self.main_shard(id) };
        let Ok(mut found) = self.shards[index].entries.find_entry(id, |(other, _)| *other == id) else {
            return Err(argument);
        };
        let entry = &mut found.get_mut().1;
        let before = entry.priority().standing;
        let result = change(entry, argument);
        let after = (entry.expires() > now).then(|| entry.priority().standing);
        if after != Some(before) {
            if after.is_none() {
                found.remove();
            }
            self.recount(index, Some(before), after);
        }
        Ok(result)
    }

    #[inline]
    pub fn remove(&mut self, id: Id) {
        if self.len() > 0 {
            self.update(id, Millis::MAX, |_| ());
        }
    }

    /// The id must not be present.
    pub fn insert(&mut self, id: Id, entry: E, now: Millis) {
        self.sweep(self.main_shard(id), now);
        self.sweep(self.probation_shard(), now);
        let on_probation = (self.capacity / 4).clamp(2, MAX_PROBATION).min(self.capacity);
        if self.len() < self.capacity - on_probation {
            return self.put(self.main_shard(id), id, entry);
        }
        if self.probation.len() >= on_probation {
            self.end_oldest_probation();
        }
        if self.len() >= self.capacity {
            self.evict(self.main_shard(id), now);
        }
        self.probation.push_back(id);
        self.put(self.probation_shard(), id, entry);
    }

    fn put(&mut self, shard: usize, id: Id, entry: E) {
        self.recount(shard, None, Some(entry.priority().standing));
        self.shards[shard].entries.insert_unique(id, (id, entry), |(id, _)| *id);
    }

    fn end_oldest_probation(&mut self) {
        let (shard, Some(id)) = (self.probation_shard(), self.probation.pop_front()) else { return };
        if let Ok(found) = self.shards[shard].entries.find_entry(id, |(other, _)| *other == id) {
            let ((_, entry), _) = found.remove();
            self.recount(shard, Some(entry.priority().standing), None);
            self.put(self.main_shard(id), id, entry);
        }
    }

    fn recount(&mut self, shard: usize, from: Option<Standing>, to: Option<Standing>) {
        for census in [&mut self.census, &mut self.shards[shard].census] {
            from.into_iter().for_each(|standing| census[standing as usize] -= 1);
            to.into_iter().for_each(|standing| census[standing as usize] += 1);
        }
    }

    fn sweep(&mut self, shard: usize, now: Millis) {
        if self.shards[shard].entries.is_empty() {
            return;
        }
        for _ in 0..SWEPT_BUCKETS {
            if let Some(&(id, _)) =
                self.shards[shard].next_bucket().filter(|(_, entry)| entry.expires() <= now)
            {
                self.remove(id);
            }
        }
    }

    /// Removes an expired entry if it meets one, else the lowest of a few with the main part's lowest standing.
    fn evict(&mut self, first_shard: usize, now: Millis) {
        let Some((probation, main)) = self.shards.split_last_mut() else { return };
        let Some(lowest) = (0..self.census.len()).find(|&at| self.census[at] > probation.census[at]) else {
            return;
        };
        let (before, after) = main.split_at_mut(first_shard);
        let Some(shard) = after.iter_mut().chain(before).find(|shard| shard.census[lowest] > 0) else {
            return;
        };
        let wanted = SAMPLE.min(shard.census[lowest]);
        let (mut seen, mut found, mut victim) = (0, 0, None);
        while found == 0 || (found < wanted && seen < 4 * SAMPLE) {
            let Some((id, entry)) = shard.next_bucket() else { continue };
            let priority = (entry.expires() > now).then(|| entry.priority());
            seen += 1;
            if priority.is_none_or(|priority| priority.standing as usize == lowest) {
                found += 1;
                victim = victim.into_iter().chain([(priority, entry.expires(), *id)]).min();
            }
        }
        if let Some((priority, _, id)) = victim {
            self.evictions += u64::from(priority.is_some());
            self.remove(id);
        }
    }
}

impl<E> Shard<E> {
    #[inline]
    fn contains(&self, id: Id) -> bool {
        !self.entries.is_empty() && self.entries.find(id, |(other, _)| *other == id).is_some()
    }

    fn next_bucket(&mut self) -> Option<&(Id, E)> {
        self.cursor = (self.cursor + 1) & (self.entries.num_buckets() - 1);
        self.entries.get_bucket(self.cursor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Standing::*;
    use siphasher::sip::SipHasher13;

    struct Plain(Millis, Standing);

    impl Entry for Plain {
        fn expires(&self) -> Millis {
            self.0
        }

        fn priority(&self) -> Priority {
            Priority { standing: self.1, used: 0 }
        }
    }

    fn id(n: u64) -> Id {
        SipHasher13::new().hash(&n.to_le_bytes())
    }

    fn fill(table: &mut Table<Plain>, ids: std::ops::Range<u64>, standing: Standing) {
        ids.for_each(|n| table.insert(id(n), Plain(Millis(100), standing), Millis::ZERO));
    }

    fn holds(table: &mut Table<Plain>, mut ids: std::ops::Range<u64>) -> bool {
        ids.all(|n| table.update(id(n), Millis::ZERO, |_| ()).is_some())
    }

    #[test]
    fn a_flood_evicts_nobody_of_a_higher_standing() {
        for (kept, flood) in [(Spent, Under), (Refused, Spent), (Blocked, Refused)] {
            for (capacity, outside_probation) in [(3, 1), (10_000, 7500)] {
                let mut table = Table::new(capacity);
                fill(&mut table, 0..outside_probation, kept);
                fill(&mut table, 10_000..30_000, flood);
                assert!(table.len() == capacity && holds(&mut table, 0..outside_probation));
            }
        }
    }

    #[test]
    fn a_full_table_keeps_its_latest_newcomers_whoever_else_it_holds() {
        for (capacity, probation) in [(1, 1), (2, 2), (10, 2), (10_000, 2500)] {
            let mut table = Table::new(capacity);
            fill(&mut table, 0..capacity as u64, Blocked);
            fill(&mut table, 10_000..20_000, Under);
            assert!(holds(&mut table, 20_000 - probation..20_000));
            assert_eq!((table.len(), table.evictions()), (capacity, 10_000));
        }
    }

    #[test]
    fn the_newcomer_who_takes_the_last_free_place_is_kept_too() {
        let mut table = Table::new(1000);
        fill(&mut table, 0..999, Spent);
        fill(&mut table, 999..1249, Under);
        assert!(holds(&mut table, 999..1249));
    }

    #[test]
    fn expired_entries_make_room_before_the_table_is_full() {
        let mut table = Table::new(1_000_000);
        (0..100_000).for_each(|n| table.insert(id(n), Plain(Millis(n + 1000), Refused), Millis(n)));
        assert!(table.len() < 3000, "{} entries for 1000 live clients", table.len());
        assert_eq!(table.evictions(), 0);
    }
}

//! A bounded map from clients to entries that expire. It serves the memory store and the engine's caches.

use crate::clock::Millis;
use crate::key::Id;
use hashbrown::HashTable;

/// A shard of about this many entries grows, or is searched, in tens of microseconds.
const SHARD_ENTRIES: usize = 4096;
/// Buckets looked at for expired entries with each insertion. A table is about half empty, so this clears
/// faster than insertions fill.
const SWEPT_BUCKETS: usize = 8;
/// Entries compared to choose one to evict.
const SAMPLE: usize = 8;

/// What forgetting an entry would give its client. A lower standing always goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Under,
    Spent,
    Refused,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Worth {
    pub standing: Standing,
    /// Orders entries of one standing: the share of the budget that is used, in 255ths.
    pub share: u8,
}

pub trait Entry {
    fn expires(&self) -> Millis;

    fn worth(&self) -> Worth {
        Worth { standing: Standing::Under, share: 0 }
    }
}

struct Shard<E> {
    /// An id is already a keyed hash, so it is its own hash here.
    entries: HashTable<(Id, E)>,
    by_standing: [usize; 3],
    cursor: usize,
}

pub struct Table<E> {
    shards: Vec<Shard<E>>,
    by_standing: [usize; 3],
    capacity: usize,
}

impl<E: Entry> Table<E> {
    pub fn new(capacity: usize) -> Self {
        let shard = |_| Shard { entries: HashTable::new(), by_standing: [0; 3], cursor: 0 };
        let shards = (0..capacity.div_ceil(SHARD_ENTRIES).next_power_of_two()).map(shard).collect();
        Self { shards, by_standing: [0; 3], capacity: capacity.max(1) }
    }

    /// Counts expired entries too, until they are swept.
    pub fn len(&self) -> usize {
        self.by_standing.iter().sum()
    }

    /// Middle bits: the hash table takes its bucket from the low ones and its tag from the high ones.
    fn shard_of(&self, id: Id) -> usize {
        (id >> 32) as usize & (self.shards.len() - 1)
    }

    /// Runs `change` on the entry if there is one, expired or not. It is removed if that leaves it expired.
    #[inline]
    pub fn update<R>(&mut self, id: Id, now: Millis, change: impl FnOnce(&mut E) -> R) -> Option<R> {
        let index = self.shard_of(id);
        let shard = &mut self.shards[index];
        let mut found = shard.entries.find_entry(id, |(other, _)| *other == id).ok()?;
        let entry = &mut found.get_mut().1;
        let before = entry.worth().standing;
        let result = change(entry);
        let after = (entry.expires() > now).then(|| entry.worth().standing);
        if after != Some(before) {
            if after.is_none() {
                found.remove();
            }
            self.recount(index, Some(before), after);
        }
        Some(result)
    }

    pub fn contains(&self, id: Id) -> bool {
        self.shards[self.shard_of(id)].entries.find(id, |(other, _)| *other == id).is_some()
    }

    pub fn remove(&mut self, id: Id) {
        self.update(id, Millis::MAX, |_| ());
    }

    /// The id must not be present.
    pub fn insert(&mut self, id: Id, entry: E, now: Millis) {
        let index = self.shard_of(id);
        self.sweep(index, now);
        if self.len() >= self.capacity {
            self.evict(index, now);
        }
        self.recount(index, None, Some(entry.worth().standing));
        self.shards[index].entries.insert_unique(id, (id, entry), |(id, _)| *id);
    }

    fn recount(&mut self, shard: usize, from: Option<Standing>, to: Option<Standing>) {
        for counts in [&mut self.by_standing, &mut self.shards[shard].by_standing] {
            from.into_iter().for_each(|standing| counts[standing as usize] -= 1);
            to.into_iter().for_each(|standing| counts[standing as usize] += 1);
        }
    }

    fn sweep(&mut self, shard: usize, now: Millis) {
        for _ in 0..SWEPT_BUCKETS {
            if let Some((id, _)) =
                self.shards[shard].next_bucket().filter(|(_, entry)| entry.expires() <= now)
            {
                let id = *id;
                self.remove(id);
            }
        }
    }

    /// Removes an expired entry if it meets one, else the cheapest of a few with the lowest standing.
    fn evict(&mut self, first_shard: usize, now: Millis) {
        let Some(lowest) = self.by_standing.iter().position(|count| *count > 0) else { return };
        let (before, after) = self.shards.split_at_mut(first_shard);
        let Some(shard) = after.iter_mut().chain(before).find(|shard| shard.by_standing[lowest] > 0) else {
            return;
        };
        let wanted = SAMPLE.min(shard.by_standing[lowest]);
        let (mut seen, mut found, mut cheapest) = (0, 0, None);
        while found == 0 || (found < wanted && seen < 4 * SAMPLE) {
            let Some((id, entry)) = shard.next_bucket() else { continue };
            let worth = (entry.expires() > now).then(|| entry.worth());
            seen += 1;
            if worth.is_none_or(|worth| worth.standing as usize == lowest) {
                found += 1;
                cheapest = cheapest.into_iter().chain([(worth, entry.expires(), *id)]).min();
            }
        }
        cheapest.into_iter().for_each(|(_, _, id)| self.remove(id));
    }
}

impl<E> Shard<E> {
    fn next_bucket(&mut self) -> Option<&(Id, E)> {
        self.cursor = (self.cursor + 1) & (self.entries.num_buckets() - 1);
        self.entries.get_bucket(self.cursor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use siphasher::sip::SipHasher13;

    struct Plain(Millis, Standing);

    impl Entry for Plain {
        fn expires(&self) -> Millis {
            self.0
        }

        fn worth(&self) -> Worth {
            Worth { standing: self.1, share: 0 }
        }
    }

    fn id(n: u64) -> Id {
        SipHasher13::new().hash(&n.to_le_bytes())
    }

    #[test]
    fn a_flood_evicts_no_refused_client_while_one_cheaper_entry_exists() {
        for (capacity, flood) in [(3, Standing::Under), (10_000, Standing::Under), (10_000, Standing::Spent)]
        {
            let mut table = Table::new(capacity as usize);
            (1..capacity).for_each(|n| table.insert(id(n), Plain(100, Standing::Refused), 0));
            (capacity..capacity + 2000).for_each(|n| table.insert(id(n), Plain(100, flood), 0));
            assert_eq!(table.len(), capacity as usize);
            assert!((1..capacity).all(|n| table.update(id(n), 0, |_| ()).is_some()));
        }
    }

    #[test]
    fn expired_entries_make_room_before_the_table_is_full() {
        let mut table = Table::new(1_000_000);
        (0..100_000).for_each(|n| table.insert(id(n), Plain(n + 1000, Standing::Refused), n));
        assert!(table.len() < 3000, "{} entries for 1000 live clients", table.len());
    }
}

//! Finds a limiter's heaviest clients in fixed memory.
//!
//! A client's id picks a pair of seats. A newcomer wears down the lighter of the two who are there, and takes its seat
//! when that has no weight left. So a count is never too high, and misses only the checks from before its client got in.

use super::bucket::TOP;
use crate::key::Id;

const PAIRS: usize = 512;
/// After this many clients have been named, only those are that may be among the heaviest.
const NAMED_AT_ONCE: u32 = 16;
const MOST_NAMED: u32 = 2048;

#[derive(Clone, Copy, Default)]
struct Seat {
    tag: u32,
    count: u32,
    weight: u32,
    /// In the order of naming, from 1.
    number: u32,
}

#[derive(Default)]
pub struct Sketch {
    pairs: Vec<[Seat; 2]>,
    named: u32,
    /// The numbers and counts of named clients that have lost their seats.
    displaced: Vec<(u32, u32)>,
    /// A client is named when its count is above this.
    floor: u32,
}

impl Sketch {
    /// An id does not say who the client is. If the client is one to be named, this gives the number that its name is filed under.
    pub fn add(&mut self, id: Id, count: u32) -> Option<u32> {
        self.pairs.resize(PAIRS, Default::default());
        let (pair, tag) = (&mut self.pairs[id as usize % PAIRS], (id >> 32) as u32);
        let is_second = pair[0].tag != tag && (pair[1].tag == tag || pair[1].weight < pair[0].weight);
        let seat = &mut pair[usize::from(is_second)];
        if seat.tag != tag && seat.weight >= count {
            seat.weight -= count;
            return None;
        }
        if seat.tag != tag {
            self.displaced.extend((seat.number > 0).then_some((seat.number, seat.count)));
            *seat = Seat { tag, ..Seat::default() };
        }
        (seat.count, seat.weight) = (seat.count.saturating_add(count), seat.weight.saturating_add(count));
        if seat.number > 0 || seat.count <= self.floor || self.named >= MOST_NAMED {
            return Some(seat.number).filter(|number| *number > 0);
        }
        self.named += 1;
        seat.number = self.named;
        if self.named.is_multiple_of(NAMED_AT_ONCE) {
            self.floor = self.floor.max(self.heaviest().get(TOP).map_or(1, |(_, count)| *count));
        }
        Some(self.named)
    }

    /// Their numbers and counts, heaviest first. It gives more than a bucket keeps, since the next one's count is the error of a merge.
    pub fn heaviest(&self) -> Vec<(u32, u32)> {
        let named = self.pairs.as_flattened().iter().filter(|seat| seat.number > 0);
        let mut all: Vec<_> = named.map(|seat| (seat.number, seat.count)).collect();
        all.extend(&self.displaced);
        all.sort_unstable_by_key(|&(number, count)| (u32::MAX - count, number));
        all.truncate(2 * TOP);
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashMap;

    #[test]
    fn the_heaviest_are_found_among_many_light_ones_and_never_overcounted() {
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let heavy: Vec<Id> = (0..TOP).map(|_| rng.u64(..)).collect();
            let (mut sketch, mut truth, mut names) = (Sketch::default(), HashMap::new(), HashMap::new());
            for n in 0..50_000 {
                // Each heavy client sends a hundredth of the checks, and the last begins late.
                let id = match heavy.get(rng.usize(..100)) {
                    Some(&id) if id != heavy[0] || n > 25_000 => id,
                    _ => rng.u64(..),
                };
                *truth.entry(id).or_insert(0) += 1;
                names.extend(sketch.add(id, 1).map(|number| (number, id)));
            }
            assert!(names.len() < 100, "{} were named", names.len());
            for (number, count) in &sketch.heaviest()[..TOP] {
                let (id, error) = (names[number], 50_000 / PAIRS as u32);
                assert!(
                    heavy.contains(&id) && *count <= truth[&id] && count + error >= truth[&id],
                    "seed {seed}"
                );
            }
        }
    }
}

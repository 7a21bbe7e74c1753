//! Finds the keys that are busy enough for a lease, with no record for the others.

use crate::clock::Micros;
use crate::key::Id;

const MAX_LEASES: usize = 20_000;
/// A key that is seen this often within a second gets a lease.
pub const BUSY_AFTER: u32 = 10;
/// Keys are counted in this many places until then. A key keeps its place to the end of the second or until it has its
/// lease, so two busy keys that meet in one place get theirs in turn.
const PLACES: usize = 1 << 15;

#[derive(Default)]
pub struct Sightings {
    /// A key, a second, and how often the key was seen in it. Empty until a limiter leases.
    places: Vec<(Id, u32, u32)>,
    pub leases: usize,
}

impl Sightings {
    pub fn is_busy(&mut self, id: Id, now: Micros) -> bool {
        self.places.resize(PLACES, (0, 0, 0));
        let (place, second) = (&mut self.places[id as usize % PLACES], (now.0 / 1_000_000) as u32);
        if place.1 != second || place.2 >= BUSY_AFTER {
            *place = (id, second, 0);
        }
        place.2 += u32::from(place.0 == id);
        place.2 >= BUSY_AFTER && self.leases < MAX_LEASES
    }
}

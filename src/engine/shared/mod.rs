//! What the engine knows of counters and rules. It belongs to no record, since several limiters may reach one counter.

mod backlog;
mod estimates;
mod remembered;
mod rulebook;
mod sightings;

pub use backlog::Backlog;
pub use estimates::Estimates;
pub use remembered::{Remembered, TRUSTED_FOR};
pub use rulebook::{HeldCall, READ_EVERY, Rulebook, Step};
pub use sightings::{BUSY_AFTER, Sightings};

//! Who was refused, by what and when. The engine feeds the [`Recorder`], and src/admin stores and reads what it has counted.

pub mod bucket;
mod index;
mod recorder;
pub mod report;
mod sketch;

pub use index::{Addition, KnownLimiter, MAX_LIMITERS};
pub use recorder::{Heavy, Recorder};

//! The numbers that stand for clients inside this process.

use std::hash::{BuildHasher, Hash};
use std::sync::LazyLock;

/// Secret to this process, so that clients cannot choose keys that collide in its tables.
#[cfg(not(test))]
static SECRET: LazyLock<std::hash::RandomState> = LazyLock::new(Default::default);
/// With a fixed one, a seed of the simulator always gives the same run.
#[cfg(test)]
static SECRET: LazyLock<std::hash::BuildHasherDefault<std::hash::DefaultHasher>> =
    LazyLock::new(Default::default);

pub fn secret_hash(value: impl Hash) -> u64 {
    SECRET.hash_one(value)
}

/// Stands for one client of one limiter inside this process.
pub type Id = u64;

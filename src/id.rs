//! The numbers that stand for clients inside this process.

use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::LazyLock;

/// Secret to this process, so that clients cannot choose keys that collide in its tables.
static SECRET: LazyLock<RandomState> = LazyLock::new(RandomState::new);

pub fn secret_hash(value: impl Hash) -> u64 {
    SECRET.hash_one(value)
}

/// Stands for one client of one limiter inside this process.
pub type Id = u64;

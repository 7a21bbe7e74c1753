//! What a process has under way with the ledger. ledger.rs moves it on.

use super::journal::Journal;
use crate::command::Request;
use crate::decision::Reading;
use std::collections::BTreeMap;

pub struct LedgerLink {
    pub journal: Journal,
    /// The calls of `usage` that wait for the ledger, each with how many of its periods are still to come.
    pub readers: BTreeMap<u64, (Request, Reading, usize)>,
    /// The last number that a claim or a reader was given. It starts at this process's own, so no other process has it.
    pub numbers: u64,
}

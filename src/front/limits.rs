//! How long the front waits for a client, and how many it takes. docs/reference/front.md lists these.

use serde::Deserialize;
use std::time::Duration;

/// hyper's default buffer, and so about what Cooper takes. hyper also takes at most 100 fields, and a target of 64 KiB.
pub const LARGEST_HEAD: usize = 408 * 1024;

/// For the runtime's own files, and for the clients who are being refused because the front is full.
const SPARE_FILES: u64 = 128;

/// Only tests change these.
#[derive(Clone, Copy, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Limits {
    /// From a head's first byte to its last.
    head_ms: u64,
    /// Between two pieces of a request's body.
    body_ms: u64,
    /// A load balancer before the front must be the one to close an idle connection, or it may send a request into one
    /// that is closing. AWS keeps them for 60 s, and Google Cloud for 600 s.
    idle_ms: u64,
    /// In place of all three when the front is nearly full, so that silent connections keep nobody out.
    crowded_ms: u64,
    pub connections: usize,
    /// To clients and to Cooper together. A stream takes one of each.
    pub sockets: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            head_ms: 60_000,
            body_ms: 120_000,
            idle_ms: 620_000,
            crowded_ms: 10_000,
            connections: 50_000,
            sockets: usize::MAX,
        }
    }
}

/// What the front may be waiting for a client to do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    /// To begin a request.
    Request,
    /// To finish a head.
    Head,
    /// To send more of a body.
    Body,
    /// To read some of what it was sent.
    Read,
}

impl Limits {
    /// A quarter of the files that the process may open is left for the connections to Cooper.
    pub fn within_open_files(self) -> Self {
        let files = rlimit::increase_nofile_limit(u64::MAX).unwrap_or(u64::MAX);
        let connections = (files / 4 * 3).min(self.connections as u64) as usize;
        let sockets = files.saturating_sub(SPARE_FILES).max(files / 4).min(self.sockets as u64) as usize;
        Self { connections, sockets, ..self }
    }

    /// How long a client gets, while the front has that many.
    pub fn patience(&self, wait: Wait, clients: usize) -> Duration {
        let usual = match wait {
            Wait::Head => self.head_ms,
            Wait::Body => self.body_ms,
            Wait::Request | Wait::Read => self.idle_ms,
        };
        let is_crowded = clients * 10 >= self.connections * 9;
        Duration::from_millis(if is_crowded { usual.min(self.crowded_ms) } else { usual })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_docs_give_each_limit() {
        let (docs, limits) = (include_str!("../../docs/reference/front.md"), Limits::default());
        for ms in [limits.head_ms, limits.body_ms, limits.idle_ms, limits.crowded_ms] {
            assert!(docs.contains(&format!(" {} s", ms / 1000)), "{ms}");
        }
        assert!(docs.contains(&format!(" {},000", limits.connections / 1000)));
        assert!(docs.contains(&format!(" {} KiB", LARGEST_HEAD / 1024)));
    }
}

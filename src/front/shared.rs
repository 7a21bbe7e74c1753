//! What all workers share: the settings, and the counts of clients and sockets.

use super::limits::Limits;
use super::report::{FrontEvent, Reporter};
use crate::net::tls::Tls;
use hyper::header::HeaderValue;
use serde::Deserialize;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A worker gets this many clients before the next gets any. Light traffic then wakes one thread, and shares its pool.
const CLIENTS_IN_A_ROW: usize = 8;
/// Past the limit, this many clients at once get a 503. The connections of any more are only closed.
const MOST_REFUSED: usize = 64;

/// Where Cooper listens.
#[derive(Deserialize)]
pub struct Origin {
    pub hostname: String,
    pub port: u16,
    pub authority: String,
}

/// What all workers share. The last to end drops it.
pub struct Shared {
    pub target: Origin,
    /// For a request that has no `Host`.
    pub default_host: HeaderValue,
    pub secret: Option<HeaderValue>,
    pub tls: Option<Tls>,
    pub limits: Limits,
    /// How many clients each worker has.
    pub clients: Box<[AtomicUsize]>,
    /// How many connections to Cooper are open.
    pub links: AtomicUsize,
    pub reporter: Reporter,
}

impl Shared {
    pub fn client_count(&self) -> usize {
        self.clients.iter().map(|count| count.load(Relaxed)).sum()
    }

    pub fn sockets_left(&self) -> usize {
        self.limits.sockets.saturating_sub(self.client_count() + self.links.load(Relaxed))
    }
}

/// One client in its worker's count, until it is dropped.
pub struct WorkerSeat {
    shared: Arc<Shared>,
    pub worker: usize,
    /// The front was full when this client came.
    pub is_refused: bool,
}

impl WorkerSeat {
    pub fn take(shared: &Arc<Shared>) -> Option<Self> {
        let (clients, connections) = (shared.client_count(), shared.limits.connections);
        // A client needs a socket to Cooper too.
        let is_refused = clients >= connections || shared.sockets_left() < 2;
        if is_refused {
            shared.reporter.report(FrontEvent::Full { connections: clients.min(connections) });
        }
        if clients >= connections + MOST_REFUSED
            || clients + shared.links.load(Relaxed) >= shared.limits.sockets.saturating_add(MOST_REFUSED)
        {
            return None;
        }
        let counts = shared.clients.iter().enumerate();
        let (worker, count) = counts.min_by_key(|(_, count)| count.load(Relaxed) / CLIENTS_IN_A_ROW)?;
        count.fetch_add(1, Relaxed);
        Some(Self { shared: shared.clone(), worker, is_refused })
    }
}

impl Drop for WorkerSeat {
    fn drop(&mut self) {
        self.shared.clients[self.worker].fetch_sub(1, Relaxed);
    }
}

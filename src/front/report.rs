//! What the front reports to JS, which words it and writes it to stderr. Nothing here comes from a client.

use parking_lot::Mutex;
use serde::Serialize;
use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::mem::{Discriminant, discriminant};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// An outage fails every request, and must not flood the log.
const REPORT_EVERY: Duration = Duration::from_secs(10);

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "camelCase")]
pub enum FrontEvent {
    /// Cooper gave no response.
    Unanswered {
        code: String,
    },
    NotAccepted {
        code: String,
    },
    Full {
        connections: usize,
    },
    Closed {
        cut: usize,
    },
}

/// Dropping it reports `Closed`.
pub struct Reporter {
    report: Box<dyn Fn(FrontEvent) + Send + Sync>,
    reported_at: Mutex<HashMap<Discriminant<FrontEvent>, Instant>>,
    /// Connections that were still in use at the end of a drain.
    pub cut: AtomicUsize,
}

impl Reporter {
    pub fn new(report: impl Fn(FrontEvent) + Send + Sync + 'static) -> Self {
        Self { report: Box::new(report), reported_at: Mutex::default(), cut: AtomicUsize::new(0) }
    }

    pub fn report(&self, event: FrontEvent) {
        let mut reported_at = self.reported_at.lock();
        if reported_at.get(&discriminant(&event)).is_none_or(|at| at.elapsed() >= REPORT_EVERY) {
            reported_at.insert(discriminant(&event), Instant::now());
            (self.report)(event);
        }
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        (self.report)(FrontEvent::Closed { cut: self.cut.load(Relaxed) });
    }
}

/// The name that Node gives this error on every system, or else the error's own words.
pub fn code_of(error: &io::Error) -> String {
    let code = match error.kind() {
        ErrorKind::ConnectionRefused => "ECONNREFUSED",
        ErrorKind::ConnectionReset | ErrorKind::ConnectionAborted => "ECONNRESET",
        ErrorKind::TimedOut => "ETIMEDOUT",
        ErrorKind::HostUnreachable => "EHOSTUNREACH",
        ErrorKind::NetworkUnreachable => "ENETUNREACH",
        ErrorKind::NotFound => "ENOTFOUND",
        ErrorKind::AddrInUse => "EADDRINUSE",
        ErrorKind::AddrNotAvailable => "EADDRNOTAVAIL",
        ErrorKind::PermissionDenied => "EACCES",
        _ => return error.to_string(),
    };
    code.into()
}

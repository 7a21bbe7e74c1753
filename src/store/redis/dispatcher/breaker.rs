//! A circuit breaker. It gives one event for the start of an outage, and one for its end.

use crate::clock::Micros;
use crate::event::Event;
use crate::store::redis::fault::{Fault, FaultKind};

#[derive(Default)]
pub enum Breaker {
    #[default]
    Closed,
    /// Jobs fail at once, while a probe tries the server.
    Open(Outage),
    /// Jobs are tried, but the outage is not known to be over.
    HalfOpen(Outage),
}

pub struct Outage {
    since: Micros,
    fault: Fault,
}

impl Breaker {
    pub fn is_open(&self) -> bool {
        matches!(self, Self::Open(_))
    }

    pub fn is_closed(&self) -> bool {
        matches!(self, Self::Closed)
    }

    /// `state` is `Open` or `HalfOpen`.
    pub fn fail(&mut self, state: fn(Outage) -> Self, fault: Fault, now: Micros) -> Option<Event> {
        let (outage, is_news) = match std::mem::take(self) {
            Self::Closed => (Outage { since: now, fault: fault.clone() }, true),
            Self::Open(known) | Self::HalfOpen(known) => {
                // These need a person, so one that turns up during an outage is reported too.
                let needs_a_person =
                    matches!(fault.cause, FaultKind::Password | FaultKind::Acl | FaultKind::Certificate);
                match needs_a_person && fault.cause != known.fault.cause {
                    true => (Outage { fault: fault.clone(), ..known }, true),
                    false => (known, false),
                }
            }
        };
        *self = state(outage);
        is_news.then_some(Event::Down(fault))
    }

    /// The server has answered. A full or read-only one does that too, so its outage ends only when it has `written`.
    #[inline]
    pub fn succeed(&mut self, written: bool, now: Micros) -> Option<Event> {
        let (Self::Open(outage) | Self::HalfOpen(outage)) = std::mem::take(self) else { return None };
        if !written && outage.fault.cause.passes_a_probe() {
            *self = Self::HalfOpen(outage);
            return None;
        }
        Some(Event::Up { server: outage.fault.server, down_ms: (now - outage.since).millis() })
    }
}

//! Whether one script call may hold the keys of several clients.
//!
//! A proxy such as twemproxy runs a script on the server of its first key, and never says that the other keys belong
//! elsewhere. So a plain URL is treated as such a proxy until a probe (shard_probe.rs) has shown a single server.

use super::node::LinkId;
use crate::clock::Micros;
use crate::store::redis::settings::{Settings, Topology};

/// A probe starts only after this many requests. A store that is idle or short-lived never pays for one.
const REQUESTS_BEFORE_PROBE: usize = 32;
/// After a probe that shows no single server, the next waits this long, and each later one twice as long as the last.
/// The cause may pass, as when Redis was full.
const SHORTEST_PAUSE: Micros = Micros(1_000_000);
const LONGEST_PAUSE: Micros = Micros(600_000_000);

pub enum Sharding {
    /// The options or an error from Redis have said that it has shards.
    Sharded,
    /// Sentinels name a single server.
    Single,
    Unknown(ProbeState),
}

#[derive(Default)]
pub struct ProbeState {
    /// The connection that leads to a single server. The next one may not, since an address can pass to a proxy.
    single_on: Option<LinkId>,
    is_running: bool,
    /// How many requests Redis has answered since the last probe, without that knowledge.
    requests: usize,
    pause: Micros,
    paused_until: Micros,
}

impl Sharding {
    pub fn new(settings: &Settings) -> Self {
        match settings.topology {
            _ if settings.sharded => Self::Sharded,
            Topology::Cluster => Self::Sharded,
            Topology::Sentinel(_) => Self::Single,
            Topology::Single => Self::Unknown(ProbeState::default()),
        }
    }

    pub fn is_single(&self, is_in_use: impl FnOnce(LinkId) -> bool) -> bool {
        match self {
            Self::Sharded => false,
            Self::Single => true,
            Self::Unknown(probe) => probe.single_on.is_some_and(is_in_use),
        }
    }

    pub fn note_answers(&mut self, link: LinkId, count: usize) {
        if let Self::Unknown(probe) = self
            && probe.single_on != Some(link)
        {
            probe.requests = probe.requests.saturating_add(count);
        }
    }

    /// True if a probe is to start now. It sets no timer, so only traffic starts one.
    pub fn start_probe(&mut self, now: Micros) -> bool {
        let Self::Unknown(probe) = self else { return false };
        let is_due =
            !probe.is_running && probe.requests >= REQUESTS_BEFORE_PROBE && now >= probe.paused_until;
        probe.is_running |= is_due;
        is_due
    }

    pub fn end_probe(&mut self, link: LinkId, is_single: bool, now: Micros) {
        let Self::Unknown(probe) = self else { return };
        let pause = (probe.pause * 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        *probe = match is_single {
            true => ProbeState { single_on: Some(link), ..ProbeState::default() },
            false => ProbeState { pause, paused_until: now + pause, ..ProbeState::default() },
        };
    }
}

//! Walks a store's keys for the command line. It blocks, and has connections of its own.

use super::discovery;
use super::fault::{Cause, Fault};
use super::link::{Link, within};
use super::probe::run_empty_batch;
use super::settings::{Place, Settings, Topology};
use crate::key::Owner;
use redis::{Cmd, FromRedisValue};
use tokio::runtime::Runtime;

/// Keys that one SCAN looks at. It holds Redis for under a millisecond.
const PAGE: usize = 1000;

pub struct Scanner {
    settings: Settings,
    /// Every primary, with its cursor while there is more to scan.
    servers: Vec<(Link, Option<u64>)>,
    runtime: Runtime,
}

async fn open(settings: &Settings, place: Place) -> Result<Link, Fault> {
    let endpoint = settings.server(place);
    within(settings.connect_timeout(), &endpoint, Link::open(&endpoint, settings)).await
}

async fn ask<T: FromRedisValue>(settings: &Settings, link: &mut Link, command: &Cmd) -> Result<T, Fault> {
    within(settings.connect_timeout(), &link.endpoint.clone(), link.query(command)).await
}

async fn primaries(settings: &Settings) -> Result<Vec<(Link, Option<u64>)>, Fault> {
    let map = match discovery::locate(settings, settings.seeds.clone()).await {
        // A plain server has no CLUSTER command, or its user may not run it.
        Err(fault) if settings.topology == Topology::Single && fault.cause.passes_a_probe() => {
            discovery::whole(settings.seeds[0].place.clone())
        }
        located => located?,
    };
    let mut servers: Vec<(Link, _)> = Vec::new();
    for (_, place) in map {
        if servers.iter().all(|(link, _)| link.endpoint.place != place) {
            servers.push((open(settings, place).await?, Some(0)));
        }
    }
    Ok(servers)
}

impl Scanner {
    pub fn connect(settings: Settings) -> Result<Self, Fault> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| Fault::new(Cause::Unreachable, &settings.seeds[0], error))?;
        Ok(Self { servers: runtime.block_on(primaries(&settings))?, settings, runtime })
    }

    /// The owners of some more keys, perhaps none, perhaps seen before. `None` when every server is done.
    pub fn next_page(&mut self) -> Result<Option<Vec<Owner>>, Fault> {
        let Some((link, cursor)) = self.servers.iter_mut().find(|(_, cursor)| cursor.is_some()) else {
            return Ok(None);
        };
        let prefix = &self.settings.prefix;
        let pattern: String = prefix.chars().flat_map(|c| ['\\', c]).chain([':', '*']).collect();
        let mut scan = redis::cmd("SCAN");
        scan.arg(*cursor).arg("MATCH").arg(pattern).arg("COUNT").arg(PAGE);
        let (next, keys): (u64, Vec<Vec<u8>>) = self.runtime.block_on(ask(&self.settings, link, &scan))?;
        *cursor = (next != 0).then_some(next);
        Ok(Some(keys.iter().filter_map(|key| Owner::of_key(key, prefix)).collect()))
    }

    /// Whether every primary runs the script.
    pub fn probe(&mut self) -> Result<(), Fault> {
        let probe = |(link, _): &mut (Link, _)| {
            self.runtime.block_on(run_empty_batch(link, &self.settings)).map(drop)
        };
        self.servers.iter_mut().try_for_each(probe)
    }

    /// Each primary's address, with its answer to INFO if it gives one.
    pub fn info(&mut self) -> Vec<(String, Option<String>)> {
        let info = |(link, _): &mut (Link, _)| {
            let text = self.runtime.block_on(ask(&self.settings, link, &redis::cmd("INFO")));
            (link.endpoint.place.to_string(), text.ok())
        };
        self.servers.iter_mut().map(info).collect()
    }
}

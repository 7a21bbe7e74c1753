//! Walks a store's keys for the command line and for `clear()`. It blocks, and has connections of its own.

use super::clients::starting_with;
use super::codec::Encoder;
use super::connection::Connection;
use super::discovery::{self, Map};
use super::fault::{Fault, FaultKind};
use super::job::{Batch, Jobs};
use super::script::CLEAR;
use super::settings::{Endpoint, Settings, Topology};
use crate::account::{PRESENT, Snapshot};
use crate::key::{ACCOUNT, Owner, is_marked, is_side_key};
use redis::{Cmd, FromRedisValue, Value};
use std::time::Instant;
use tokio::runtime::Runtime;

/// Keys that one SCAN looks at. It holds Redis for under a millisecond.
const PAGE: usize = 1000;
/// A double holds any of these exactly, and 0 is for an account that is not stored.
const BIRTHS: std::ops::Range<u64> = 1..1 << 52;

pub struct Scanner {
    settings: Settings,
    map: Map,
    connect_ms: f64,
    /// Every primary, with its cursor while there is more to scan.
    servers: Vec<(Connection, Option<u64>)>,
    runtime: Runtime,
}

async fn in_time<T>(
    settings: &Settings,
    endpoint: &Endpoint,
    work: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    let limit = settings.timing.connect;
    tokio::time::timeout(limit.duration(), work).await.map_err(|_| Fault::timeout(endpoint, limit))?
}

async fn ask<T: FromRedisValue>(
    settings: &Settings,
    server: &mut Connection,
    command: Cmd,
) -> Result<T, Fault> {
    in_time(settings, &server.endpoint.clone(), server.query(command)).await
}

async fn locate(settings: &Settings) -> Result<Map, Fault> {
    let whole = discovery::whole(settings.seeds[0].address.clone());
    // A proxy closes the connection at a command that it does not know.
    if settings.sharded && settings.topology == Topology::Single {
        return Ok(whole);
    }
    match discovery::survey(settings, settings.seeds.clone(), Vec::new()).await.0.elect(&Map::new(), false) {
        // A plain server has no CLUSTER command, or its user may not run it.
        Err(fault) if settings.topology == Topology::Single && fault.cause.passes_a_probe() => Ok(whole),
        Err(fault) if settings.topology == Topology::Single && fault.cause == FaultKind::Dropped => {
            let cause = "it hung up. If it is a sharding proxy, it has no SCAN: use each server behind it, or doctor --sharded";
            Err(Fault::new(fault.cause, &settings.seeds[0], cause))
        }
        elected => elected,
    }
}

fn millis_since(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1000.0
}

/// One command for each key that is ours, since a cluster takes no command across slots.
fn clearing(keys: &[Vec<u8>], prefix: &str) -> Vec<Cmd> {
    let mut is_loaded = false;
    let command = |key: &Vec<u8>| {
        let owner = Owner::of_key(key, prefix);
        let Some(period) = owner.as_ref().and_then(Owner::account_period) else {
            return (owner.is_some() || is_side_key(key, prefix)).then(|| redis::cmd("DEL").arg(key).take());
        };
        let (name, script) = if std::mem::replace(&mut is_loaded, true) {
            ("EVALSHA", &CLEAR.digest)
        } else {
            ("EVAL", &CLEAR.source)
        };
        Some(
            redis::cmd(name)
                .arg(script)
                .arg(1)
                .arg(key)
                .arg(fastrand::u64(BIRTHS))
                .arg(period.kept_for().0)
                .take(),
        )
    };
    keys.iter().filter_map(command).collect()
}

impl Scanner {
    pub fn connect(settings: Settings) -> Result<Self, Fault> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime =
            runtime.map_err(|error| Fault::new(FaultKind::Unreachable, &settings.seeds[0], error))?;
        let start = Instant::now();
        let map = runtime.block_on(locate(&settings))?;
        let lookup_ms = if settings.topology == Topology::Single { 0.0 } else { millis_since(start) };
        let (mut servers, mut open_ms) = (Vec::<(Connection, _)>::new(), 0.0_f64);
        for endpoint in map.iter().map(|(_, address)| settings.server(address.clone())) {
            if servers.iter().all(|(server, _)| server.endpoint.address != endpoint.address) {
                let (start, opening) = (Instant::now(), Connection::open(endpoint.clone(), &settings));
                servers.push((runtime.block_on(in_time(&settings, &endpoint, opening))?, Some(0)));
                open_ms = open_ms.max(millis_since(start));
            }
        }
        Ok(Self { settings, map, servers, connect_ms: lookup_ms + open_ms, runtime })
    }

    /// Some more keys, each without the prefix. `None` when every server is done.
    pub fn next_page(&mut self) -> Result<Option<Vec<String>>, Fault> {
        let Some(server) = self.unfinished() else { return Ok(None) };
        let keys = self.scan(server)?;
        let keys = self.without_cleared_accounts(server, keys)?;
        let rest =
            |key: &Vec<u8>| Some(str::from_utf8(key).ok()?.strip_prefix(&*self.settings.prefix)?.to_owned());
        Ok(Some(keys.iter().filter_map(rest).collect()))
    }

    fn without_cleared_accounts(&mut self, server: usize, keys: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>, Fault> {
        let (accounts, mut keys): (Vec<_>, Vec<_>) =
            keys.into_iter().partition(|key| is_marked(key, &self.settings.prefix, ACCOUNT));
        let reads = accounts.iter().map(|key| redis::cmd("GET").arg(key).take()).collect();
        let server = &mut self.servers[server].0;
        let values = self.runtime.block_on(in_time(
            &self.settings,
            &server.endpoint.clone(),
            server.try_all(reads),
        ))?;
        let is_cleared = |value: &Value| {
            let Value::BulkString(bytes) = value else { return false };
            Snapshot::from_bytes(bytes).is_some_and(|account| account.periods[PRESENT].ends == 0)
        };
        keys.extend(
            accounts.into_iter().zip(values).filter(|(_, value)| !is_cleared(value)).map(|(key, _)| key),
        );
        Ok(keys)
    }

    /// Deletes every counter and side key. An account is cleared instead, since a missing one would be repaired.
    pub fn clear(&mut self) -> Result<(), Fault> {
        while let Some(server) = self.unfinished() {
            let keys = self.scan(server)?;
            let commands = clearing(&keys, &self.settings.prefix);
            let server = &mut self.servers[server].0;
            self.runtime.block_on(in_time(
                &self.settings,
                &server.endpoint.clone(),
                server.query_all(commands),
            ))?;
        }
        Ok(())
    }

    fn unfinished(&self) -> Option<usize> {
        self.servers.iter().position(|(_, cursor)| cursor.is_some())
    }

    /// One server's next keys under the prefix.
    fn scan(&mut self, index: usize) -> Result<Vec<Vec<u8>>, Fault> {
        let (server, cursor) = &mut self.servers[index];
        let pattern = starting_with(&self.settings.prefix);
        let mut scan = redis::cmd("SCAN");
        scan.arg(*cursor).arg("MATCH").arg(pattern).arg("COUNT").arg(PAGE);
        let (next, keys): (u64, Vec<Vec<u8>>) = self.runtime.block_on(ask(&self.settings, server, scan))?;
        *cursor = (next != 0).then_some(next);
        Ok(keys)
    }

    /// Runs the script on every primary. It returns the furthest one's round trip, and how long connecting took.
    pub fn probe(&mut self) -> Result<[f64; 2], Fault> {
        let mut furthest = 0.0_f64;
        for (server, _) in &mut self.servers {
            let serves = |slot| {
                self.map
                    .iter()
                    .any(|(slots, address)| slots.contains(&slot) && *address == server.endpoint.address)
            };
            let (probe, mut encoder) = (Batch::probe(&self.settings.prefix, 0, serves), Encoder::default());
            let mut quickest = f64::INFINITY;
            for _ in 0..3 {
                let (start, (mut commands, _)) =
                    (Instant::now(), encoder.encode(&probe, &Jobs::default(), ""));
                self.runtime.block_on(ask::<Value>(&self.settings, server, commands.remove(0)))?;
                quickest = quickest.min(millis_since(start));
            }
            furthest = furthest.max(quickest);
        }
        Ok([furthest, self.connect_ms])
    }

    /// Each primary's address, with its answer to INFO and its `save` setting, as far as it gives them.
    pub fn info(&mut self) -> Vec<(String, Option<String>, Option<String>)> {
        let info = |(server, _): &mut (Connection, _)| {
            let text = self.runtime.block_on(ask(&self.settings, server, redis::cmd("INFO")));
            let save = self.runtime.block_on(ask(
                &self.settings,
                server,
                redis::cmd("CONFIG").arg("GET").arg("save").take(),
            ));
            (
                server.endpoint.address.to_string(),
                text.ok(),
                save.ok().map(|(_, value): (String, String)| value),
            )
        };
        self.servers.iter_mut().map(info).collect()
    }
}

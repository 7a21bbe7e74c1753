//! Walks a store's keys for the command line. It blocks, and has connections of its own.

use super::codec::Encoder;
use super::connection::Connection;
use super::discovery::{self, Map};
use super::fault::{Cause, Fault};
use super::job::{Batch, Jobs};
use super::settings::{Endpoint, Settings, Topology};
use crate::key::Owner;
use redis::{Cmd, FromRedisValue, Value};
use tokio::runtime::Runtime;

/// Keys that one SCAN looks at. It holds Redis for under a millisecond.
const PAGE: usize = 1000;

pub struct Scanner {
    settings: Settings,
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

async fn primaries(settings: &Settings) -> Result<Vec<(Connection, Option<u64>)>, Fault> {
    let (survey, _) = discovery::survey(settings, settings.seeds.clone(), Vec::new()).await;
    let map = match survey.elect(&Map::new(), false) {
        // A plain server has no CLUSTER command, or its user may not run it.
        Err(fault) if settings.topology == Topology::Single && fault.cause.passes_a_probe() => {
            discovery::whole(settings.seeds[0].address.clone())
        }
        elected => elected?,
    };
    let mut servers: Vec<(Connection, _)> = Vec::new();
    for endpoint in map.into_iter().map(|(_, address)| settings.server(address)) {
        if servers.iter().all(|(server, _)| server.endpoint.address != endpoint.address) {
            servers.push((
                in_time(settings, &endpoint, Connection::open(endpoint.clone(), settings)).await?,
                Some(0),
            ));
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
        let Some((server, cursor)) = self.servers.iter_mut().find(|(_, cursor)| cursor.is_some()) else {
            return Ok(None);
        };
        let prefix = &self.settings.prefix;
        let pattern: String = prefix.chars().flat_map(|c| ['\\', c]).chain([':', '*']).collect();
        let mut scan = redis::cmd("SCAN");
        scan.arg(*cursor).arg("MATCH").arg(pattern).arg("COUNT").arg(PAGE);
        let (next, keys): (u64, Vec<Vec<u8>>) = self.runtime.block_on(ask(&self.settings, server, scan))?;
        *cursor = (next != 0).then_some(next);
        Ok(Some(keys.iter().filter_map(|key| Owner::of_key(key, prefix)).collect()))
    }

    /// Whether every primary runs the script.
    pub fn probe(&mut self) -> Result<(), Fault> {
        let probe = |(server, _): &mut (Connection, _)| {
            let (mut commands, _) = Encoder::default().encode(&Batch::default(), &Jobs::default(), "");
            self.runtime.block_on(ask::<Value>(&self.settings, server, commands.remove(0))).map(drop)
        };
        self.servers.iter_mut().try_for_each(probe)
    }

    /// Each primary's address, with its answer to INFO if it gives one.
    pub fn info(&mut self) -> Vec<(String, Option<String>)> {
        let info = |(server, _): &mut (Connection, _)| {
            let text = self.runtime.block_on(ask(&self.settings, server, redis::cmd("INFO")));
            (server.endpoint.address.to_string(), text.ok())
        };
        self.servers.iter_mut().map(info).collect()
    }
}

//! Finds out whether an address is a single server. dispatcher/sharding.rs decides when to ask.
//!
//! The probe has a connection of its own, since twemproxy hangs up on a command that it cannot route.

use super::connection::Connection;
use super::fault::Fault;
use super::settings::{Endpoint, Settings};
use std::hash::{BuildHasher, RandomState};

/// With two equal shards, this many random keys all belong to one of them once in two billion times.
const KEYS: usize = 32;
/// The keys expire, in case the connection is lost before they are deleted.
const WRITE: &str = "for _, key in ipairs(KEYS) do redis.call('SET', key, '', 'PX', 10000) end";
const DELETE: &str = "return redis.call('DEL', unpack(KEYS))";
/// The probe may take this many times as long as connecting may.
const PATIENCE: u64 = 3;

/// False for a proxy, and after any fault.
pub async fn is_single_server(endpoint: Endpoint, settings: &Settings) -> bool {
    let limit = (settings.timing.connect * PATIENCE).duration();
    matches!(tokio::time::timeout(limit, probe(endpoint, settings)).await, Ok(Ok(true)))
}

async fn probe(endpoint: Endpoint, settings: &Settings) -> Result<bool, Fault> {
    let mut connection = Connection::open(endpoint, settings).await?;
    // twemproxy and Envoy refuse a script with no key, even while only one of their shards is in service.
    connection.query::<u8>(redis::cmd("EVAL").arg("return 1").arg(0).take()).await?;

    // Another proxy may run that. It writes all these keys on the first one's shard, but sends a DEL to each key's own.
    let random = RandomState::new();
    let keys: Vec<_> =
        (0..KEYS).map(|n| format!("{}:probe{:016x}", settings.prefix, random.hash_one(n))).collect();
    let script = |source: &str| redis::cmd("EVAL").arg(source).arg(KEYS).arg(&keys).take();
    connection.query::<()>(script(WRITE)).await?;
    let is_single = matches!(connection.query(redis::cmd("DEL").arg(&keys).take()).await, Ok(KEYS));
    if !is_single {
        connection.query::<usize>(script(DELETE)).await?;
    }
    Ok(is_single)
}

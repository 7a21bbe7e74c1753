//! Finds which servers hold the counters, by asking a cluster or its sentinels.

use super::connection::Connection;
use super::fault::{Fault, FaultKind};
use super::settings::{Endpoint, ServerAddress, Settings, Topology};
use crc::{CRC_16_XMODEM, Crc, Table};
use futures_util::stream::{FuturesUnordered, StreamExt};
use redis::{Value, from_redis_value_ref};
use std::collections::HashMap;
use std::ops::RangeInclusive;
use tokio::time::{Instant, timeout_at};

pub const SLOTS: usize = 16384;
static CRC: Crc<u16, Table<16>> = Crc::<u16, Table<16>>::new(&CRC_16_XMODEM);

/// Each primary with a range of slots that it serves. A lone server has them all.
pub type Map = Vec<(RangeInclusive<usize>, ServerAddress)>;

pub fn whole(address: ServerAddress) -> Map {
    vec![(0..=SLOTS - 1, address)]
}

pub fn slot(key: &[u8]) -> usize {
    let tag = || {
        let rest = &key[key.iter().position(|c| *c == b'{')? + 1..];
        Some(&rest[..rest.iter().position(|c| *c == b'}')?]).filter(|tag| !tag.is_empty())
    };
    CRC.checksum(tag().unwrap_or(key)) as usize % SLOTS
}

/// A node with no name for itself means the host that was asked. So does "?", a name that the node does not know.
pub fn announced(host: &str, port: u16, asked: &ServerAddress) -> ServerAddress {
    match asked {
        ServerAddress::Tcp(asked, _) if ["", "?"].contains(&host) => ServerAddress::Tcp(asked.clone(), port),
        _ => ServerAddress::Tcp(host.trim_matches(['[', ']']).to_owned(), port),
    }
}

/// What each source that was asked has said.
pub struct Survey(pub Vec<Result<Map, Fault>>);

impl Survey {
    /// The map that most sources give, or the most informative fault. One stale source must not move the store, so
    /// `current` stands against a minority and in a tie, unless it has a server that is down.
    pub fn elect(self, current: &Map, troubled: bool) -> Result<Map, Fault> {
        let maps = || self.0.iter().flatten();
        let votes = |map: &Map| maps().filter(|other| *other == map).count();
        match maps().max_by_key(|map| (votes(map), (*map == current) != troubled)) {
            Some(map) if troubled || current.is_empty() || 2 * votes(map) >= self.0.len() => Ok(map.clone()),
            Some(_) => Ok(current.clone()),
            None => {
                let vague =
                    |fault: &Fault| matches!(fault.cause, FaultKind::Unreachable | FaultKind::Timeout);
                Err(self.0.into_iter().filter_map(Result::err).min_by_key(vague).expect("a source was asked"))
            }
        }
    }
}

/// Asks all `sources` at once, and waits only a little for the rest once some have answered. It reuses the `kept`
/// connections, and returns those that worked.
pub async fn survey(
    settings: &Settings,
    sources: Vec<Endpoint>,
    mut kept: Vec<Connection>,
) -> (Survey, Vec<Connection>) {
    let timing = settings.timing;
    let mut answers = vec![None; sources.len()];
    let ask = |(place, source): (usize, Endpoint)| {
        let found = kept.iter().position(|connection| connection.endpoint.address == source.address);
        let old = found.map(|found| kept.swap_remove(found));
        async move {
            // The source may have closed it meanwhile.
            if let Some(mut connection) = old
                && let Ok(map) = ask(&mut connection, settings).await
            {
                return (place, Ok((map, connection)));
            }
            let fresh = async {
                let mut connection = Connection::open(source, settings).await?;
                Ok((ask(&mut connection, settings).await?, connection))
            };
            (place, fresh.await)
        }
    };
    let mut asking: FuturesUnordered<_> = sources.iter().cloned().enumerate().map(ask).collect();
    let mut deadline = Instant::now() + timing.connect.duration();
    kept.clear();
    while let Ok(Some((place, answer))) = timeout_at(deadline, asking.next()).await {
        answers[place] = Some(answer.map(|(map, connection)| {
            kept.push(connection);
            let patience = if 2 * kept.len() >= sources.len() { timing.stagger } else { timing.stagger * 2 };
            deadline = deadline.min(Instant::now() + patience.duration());
            map
        }));
    }
    let or_silence = |(answer, source): (Option<_>, _)| {
        answer.unwrap_or_else(|| Err(Fault::timeout(source, timing.connect)))
    };
    (Survey(answers.into_iter().zip(&sources).map(or_silence).collect()), kept)
}

async fn ask(connection: &mut Connection, settings: &Settings) -> Result<Map, Fault> {
    let Topology::Sentinel(name) = &settings.topology else { return ask_cluster(connection).await };
    let primary: Option<(String, u16)> =
        connection.query(redis::cmd("SENTINEL").arg("get-master-addr-by-name").arg(name).take()).await?;
    let unknown = || {
        Fault::new(
            FaultKind::Refused,
            &connection.endpoint,
            format!("the sentinel knows no primary {name:?}"),
        )
    };
    primary.map(|(host, port)| whole(ServerAddress::Tcp(host, port))).ok_or_else(unknown)
}

async fn ask_cluster(connection: &mut Connection) -> Result<Map, Fault> {
    let rows: Vec<Value> = connection.query(redis::cmd("CLUSTER").arg("SLOTS").take()).await?;
    let range = |row: &Value| {
        let [first, last, primary, ..] = row.as_sequence()? else { return None };
        let [host, port, more @ ..] = primary.as_sequence()? else { return None };
        let mut host: Option<String> = from_redis_value_ref(host).ok()?;
        if host.as_deref() == Some("?") {
            let others: Option<HashMap<String, String>> =
                more.get(1).and_then(|others| from_redis_value_ref(others).ok());
            host = others.and_then(|mut others| others.remove("ip"));
        }
        let address = announced(
            &host.unwrap_or_default(),
            from_redis_value_ref(port).ok()?,
            &connection.endpoint.address,
        );
        let slots = from_redis_value_ref(first).ok()?..=from_redis_value_ref(last).ok()?;
        (*slots.end() < SLOTS && slots.start() <= slots.end()).then_some((slots, address))
    };
    let mut map = rows
        .iter()
        .map(range)
        .collect::<Option<Map>>()
        .ok_or_else(|| Fault::strange_reply(&connection.endpoint))?;
    map.sort_by_key(|(slots, _)| *slots.start());
    match map.is_empty() {
        true => Err(Fault::new(FaultKind::Refused, &connection.endpoint, "the cluster serves no slots")),
        false => Ok(map),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn slots_are_those_of_redis() {
        let slots = [&b"somekey"[..], b"foo{hash_tag}", b"123456789"].map(super::slot);
        assert_eq!(slots, [11058, 2515, 0x31C3]);
    }
}

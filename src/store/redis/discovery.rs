//! Finds which servers hold the counters, by asking a cluster or its sentinels.

use super::fault::{Cause, Fault};
use super::link::{Link, within};
use super::settings::{Endpoint, Place, Settings, Topology};
use futures_util::stream::{FuturesUnordered, StreamExt};
use redis::{Value, from_redis_value_ref};
use std::ops::RangeInclusive;
use std::time::Duration;

pub const SLOTS: usize = 16384;

/// The next source is asked this much later, so a silent one delays the answer little.
const STAGGER: Duration = Duration::from_millis(50);

/// Each primary with a range of slots that it serves. A lone server has them all.
pub type Map = Vec<(RangeInclusive<usize>, Place)>;

pub fn whole(place: Place) -> Map {
    vec![(0..=SLOTS - 1, place)]
}

pub fn slot(key: &[u8]) -> usize {
    let tag = || {
        let rest = &key[key.iter().position(|c| *c == b'{')? + 1..];
        Some(&rest[..rest.iter().position(|c| *c == b'}')?]).filter(|tag| !tag.is_empty())
    };
    crc16::State::<crc16::XMODEM>::calculate(tag().unwrap_or(key)) as usize % SLOTS
}

/// A node with no name for itself means the host that was asked.
pub fn announced(host: &str, port: u16, asked: &Place) -> Place {
    match asked {
        Place::Tcp(asked, _) if host.is_empty() => Place::Tcp(asked.clone(), port),
        _ => Place::Tcp(host.trim_matches(['[', ']']).to_owned(), port),
    }
}

/// The first answer from any of `sources`, or the most telling fault.
pub async fn locate(settings: &Settings, sources: Vec<Endpoint>) -> Result<Map, Fault> {
    let ask = |(endpoint, place): (Endpoint, u32)| async move {
        if place > 0 {
            tokio::time::sleep(STAGGER * place).await;
        }
        let work = async {
            let mut link = Link::open(&endpoint, settings).await?;
            match &settings.topology {
                Topology::Sentinel(name) => ask_sentinel(&mut link, name).await,
                Topology::Cluster | Topology::Single => ask_cluster(&mut link).await,
            }
        };
        within(settings.connect_timeout(), &endpoint, work).await
    };
    let mut answers: FuturesUnordered<_> = sources.into_iter().zip(0..).map(ask).collect();
    let mut faults = Vec::new();
    while let Some(answer) = answers.next().await {
        match answer {
            Ok(map) => return Ok(map),
            Err(fault) => faults.push(fault),
        }
    }
    let vague = |fault: &Fault| matches!(fault.cause, Cause::Unreachable | Cause::Timeout);
    Err(faults.into_iter().min_by_key(vague).expect("settings have at least one seed"))
}

async fn ask_sentinel(link: &mut Link, name: &str) -> Result<Map, Fault> {
    let primary: Option<(String, u16)> =
        link.query(redis::cmd("SENTINEL").arg("get-master-addr-by-name").arg(name)).await?;
    let unknown =
        || Fault::new(Cause::Refused, &link.endpoint, format!("the sentinel knows no primary {name:?}"));
    primary.map(|(host, port)| whole(Place::Tcp(host, port))).ok_or_else(unknown)
}

pub async fn ask_cluster(link: &mut Link) -> Result<Map, Fault> {
    let rows: Vec<Value> = link.query(redis::cmd("CLUSTER").arg("SLOTS")).await?;
    let range = |row: &Value| {
        let [first, last, primary, ..] = row.as_sequence()? else { return None };
        let [host, port, ..] = primary.as_sequence()? else { return None };
        let host: Option<String> = from_redis_value_ref(host).ok()?;
        let place =
            announced(&host.unwrap_or_default(), from_redis_value_ref(port).ok()?, &link.endpoint.place);
        let slots = from_redis_value_ref(first).ok()?..=from_redis_value_ref(last).ok()?;
        (*slots.end() < SLOTS && slots.start() <= slots.end()).then_some((slots, place))
    };
    let map = rows.iter().map(range).collect::<Option<Map>>().ok_or_else(|| link.strange_reply())?;
    match map.is_empty() {
        true => Err(Fault::new(Cause::Refused, &link.endpoint, "the cluster serves no slots")),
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

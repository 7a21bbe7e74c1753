//! activity.lua and the memory store keep the same activity.

use super::{EPOCH, Lua};
use crate::activity::bucket::{BucketEntry, EntryKind, HOURS, MINUTES, Totals};
use crate::activity::{Addition, KnownLimiter};
use crate::clock::Millis;
use crate::command::OnStoreError;
use crate::policy::Policy;
use crate::store::Store;
use crate::store::call::{Call, Hints, Operation, Output, StoredBuckets};
use crate::store::memory::Memory;
use crate::store::redis::calls;
use crate::testing::limiter;
use strum::VariantArray;
use tokio::sync::oneshot;

fn in_redis(lua: &Lua, operation: &Operation, now: Millis) -> Output {
    let calls::ScriptCall { source, keys, arguments } = calls::encode(operation, "rl");
    let keys: Vec<_> = keys.into_iter().map(String::into_bytes).collect();
    let reply = lua.call(source.unwrap(), &keys, &arguments, now).unwrap();
    calls::decode(operation, redis::from_redis_value(reply).unwrap()).unwrap().0
}

fn in_memory(memory: &mut Memory, operation: Operation, now: Millis) -> Output {
    let (reply, mut replied) = oneshot::channel();
    memory.call(Call { operation: operation.into(), reply }, now.micros());
    replied.try_recv().unwrap().unwrap()
}

fn known() -> KnownLimiter {
    KnownLimiter::new(&limiter(Policy::from_label("1m").unwrap(), OnStoreError::Deny), true)
}

fn add(entries: &[BucketEntry], at: Millis, hints: Hints) -> Operation {
    Operation::AddActivity(
        Box::new(Addition { limiter: known(), at, totals: Totals(entries.to_vec()) }),
        hints,
    )
}

fn read(at: Millis) -> Operation {
    Operation::ReadActivity { limiter: known().name.to_string(), ids: vec![MINUTES.at(at), HOURS.at(at)] }
}

/// The script writes the kinds in turns, which changes nothing that is reported.
fn by_kind(output: Output) -> Vec<Totals> {
    let StoredBuckets(mut buckets) = output.try_into().unwrap();
    buckets.iter_mut().for_each(|bucket| bucket.0.sort_by_key(|entry| entry.kind as u8));
    buckets
}

#[test]
fn the_script_merges_and_expires_buckets_as_memory_does() {
    let lua = Lua::start();
    for seed in 0..20 {
        lua.clear();
        let (mut rng, mut memory, mut now) = (fastrand::Rng::with_seed(seed), Memory::new(1), Millis(EPOCH));
        for _ in 0..12 {
            now += Millis(rng.choice([0, 0, 0, 25_000, HOURS.step.0]).unwrap());
            let entry = |_| {
                let (kind, client) = (*rng.choice(EntryKind::VARIANTS).unwrap(), rng.u8(..25));
                let id = if client % 2 == 0 { format!("#{client:032x}") } else { client.to_string() };
                let label = rng.choice(["", "x", "é"]).unwrap().into();
                BucketEntry { label, ..BucketEntry::new(kind, id, rng.u64(1..10)) }
            };
            let entries: Vec<_> = (0..60).map(entry).collect();
            // After an outage a process adds what it counted earlier.
            let at = now - MINUTES.step * rng.choice([0, 0, 0, 1, 60, 61, 49 * 60]).unwrap();
            let hints = Hints { now, may_be_first: rng.bool() };
            in_redis(&lua, &add(&entries, at, hints), now);
            in_memory(&mut memory, add(&entries, at, hints), now);
            for time in [at, now - HOURS.step] {
                let stored = by_kind(in_redis(&lua, &read(time), now));
                assert_eq!(stored, by_kind(in_memory(&mut memory, read(time), now)), "seed {seed}");
            }
        }
    }
}

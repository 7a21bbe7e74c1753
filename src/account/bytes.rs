//! An account as Redis holds it: little-endian doubles, which stored.lua writes.
//!
//! First come `cleared_at`, `dropped_at`, the number of marks, the previous period, the present one, the birth and the version.
//! Then come the writers, and last the marks. So all that a usual check changes lies side by side.

use super::data::{Amount, Mark, Snapshot, StoredPeriod, WriterTotals};

/// Sizes, in doubles. A new field of a period goes at its start, since usual_admission.lua counts from its end.
const PERIOD: usize = 15;
const WRITER: usize = 9;
const MARK: usize = 3;
const PREVIOUS_AT: usize = 3;
const PRESENT_AT: usize = PREVIOUS_AT + PERIOD;
const BIRTH_AT: usize = PRESENT_AT + PERIOD;
const HEAD: usize = BIRTH_AT + 2;

/// The layout as a script's constants: formats for `struct`, sizes in bytes, and places that count from 1.
pub fn layout_in_lua() -> String {
    let parts = [("PERIOD", PERIOD), ("WRITER", WRITER), ("MARK", MARK)].map(|(name, size)| {
        format!("local {name}_FORMAT, {name}_BYTES = '<{}', {}\n", "d".repeat(size), 8 * size)
    });
    let places = [
        ("MARK_COUNT", PREVIOUS_AT - 1),
        ("PREVIOUS", PREVIOUS_AT),
        ("PRESENT", PRESENT_AT),
        ("BIRTH", BIRTH_AT),
        ("WRITERS", HEAD),
    ];
    parts.concat() + &places.map(|(name, at)| format!("local {name}_AT = {}\n", 8 * at + 1)).concat()
}

fn whole<const N: usize>(fields: &[[u8; 8]; N]) -> [i64; N] {
    fields.map(|bytes| f64::from_le_bytes(bytes) as i64)
}

fn period(fields: &[[u8; 8]; PERIOD]) -> StoredPeriod {
    let [
        outside,
        floor_seen_at,
        floor,
        birth,
        version,
        restored,
        restored_at,
        reset_at,
        has_ledger,
        starts,
        ends,
        limit,
        legacy,
        units,
        reserved,
    ] = whole(fields);
    let (count, floor_birth, floor_version) = (Amount { units, reserved }, birth as u64, version as u64);
    StoredPeriod {
        starts,
        ends,
        limit,
        count,
        legacy,
        reset_at,
        restored,
        restored_at,
        floor,
        floor_birth,
        floor_version,
        floor_seen_at,
        outside: (has_ledger != 0).then_some(outside),
    }
}

fn writer_totals(fields: &[[u8; 8]; WRITER]) -> WriterTotals {
    let [writer, joined, epoch, wrote_at, units, reserved, past_units, past_reserved, job_writes] =
        whole(fields);
    let totals = [Amount { units, reserved }, Amount { units: past_units, reserved: past_reserved }];
    WriterTotals {
        writer,
        joined: joined as u64,
        epoch: epoch as u64,
        wrote_at,
        totals,
        job_writes: job_writes as u64,
    }
}

fn mark(fields: &[[u8; 8]; MARK]) -> Mark {
    let [threshold, max, writer] = whole(fields);
    Mark { threshold: threshold as u64, max: max as u64, writer }
}

impl Snapshot {
    /// Its own totals are the first writer's, which in a reply is the one who asked. `None` if the bytes are no account.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (fields, []) = bytes.as_chunks::<8>() else { return None };
        let (head, rest) = fields.split_first_chunk::<HEAD>()?;
        let ([cleared_at, dropped_at, marks], [birth, version]) =
            (whole(head.first_chunk()?), whole(head.last_chunk()?));
        let (writers, marks) =
            rest.split_at(rest.len().checked_sub(usize::try_from(marks).ok()?.checked_mul(MARK)?)?);

        Some(Self {
            birth: birth as u64,
            version: version as u64,
            cleared_at,
            dropped_at,
            periods: [period(head[PRESENT_AT..].first_chunk()?), period(head[PREVIOUS_AT..].first_chunk()?)],
            own: writers.first_chunk().map(writer_totals).unwrap_or_default(),
            marks: marks.as_chunks().0.iter().map(mark).collect(),
        })
    }
}

//! Counts what each limiter has decided, and for whom.

use super::bucket::{self, BucketEntry, EntryKind, MINUTES, Totals};
use super::index::{Addition, KnownLimiter, MAX_LIMITERS};
use super::sketch::Sketch;
use crate::clock::{Micros, Millis};
use crate::command::{Limiter, Request};
use crate::decision::{BAN_CODES, Cause, RefusedBy, Source};
use crate::key::{Id, Subject};
use serde::Serialize;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// A limiter has one for each policy. The store refuses the limiters that are too many, with a warning.
const MOST_TALLIES: usize = 3 * MAX_LIMITERS;
/// In bytes. A longer id takes too much of a bucket, so the client's digest stands for it.
const LONGEST_ID: usize = 65;
const LONGEST_LABEL: usize = 64;
/// In characters.
const LONGEST_KEPT_KEY: usize = 256;
/// A sketch sees every one of this many checks. After that it sees one in 32 on average, which counts for those before it.
const UNSAMPLED: u64 = 50_000;
const LONGEST_GAP: u32 = 63;
/// Bans that one tally counts separately.
const MOST_BANS: usize = 16;

/// The default one counts nothing.
#[derive(Default)]
pub struct Recorder {
    is_on: bool,
    hash_keys: bool,
    /// Whether it keeps the key behind each digest, for a memory store.
    keeps_keys: bool,
    /// The open ones. All are of one minute.
    tallies: Vec<Tally>,
    /// Those of an earlier minute. Their last clients may still have to be named.
    closed: Vec<Tally>,
    /// When the first open tally was opened, on the store's clock.
    opened_at: Millis,
    /// On this process's clock.
    closes_at: Micros,
    /// How many tallies have been opened.
    opened: u32,
}

/// One limiter's checks.
struct Tally {
    key: u64,
    number: u32,
    limiter: Arc<Limiter>,
    /// A time in its minute, on the store's clock.
    at: Millis,
    /// The store's clock less this process's, in microseconds.
    offset: i64,
    all: Stream,
    refused: Stream,
    /// What `onStoreError` has admitted and refused.
    outage: [u64; 2],
    /// By their codes. The last is for the bans that `bans` has no room for.
    causes: [u64; BAN_CODES as usize],
    bans: Vec<(u64, u64)>,
    /// The clients that have been named, by id.
    clients: HashMap<String, NamedClient>,
}

struct NamedClient {
    label: String,
    key: Option<Vec<u8>>,
}

/// Checks of one kind. Most only count down.
struct Stream {
    /// Up to the last one that the sketch saw.
    seen: u64,
    gap: u32,
    left: u32,
    sketch: Sketch,
    /// The ids of the named clients, by the sketch's numbers.
    ids: HashMap<u32, String>,
    /// For each number from 1 on: when the sketch last saw that client, on this process's clock, and the code of what refused it.
    latest: Vec<(Micros, u64)>,
    sampled_at: Micros,
}

/// A client that may be among the heaviest. The engine has only a hash of it, so whoever made the check passes the client
/// to [`Recorder::name`]. The numbers are the tally's, and the client's in each sketch that wants its name.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Heavy {
    pub tally: u32,
    pub busy: Option<u32>,
    pub refused: Option<u32>,
}

impl Stream {
    fn new() -> Self {
        Self {
            seen: 0,
            gap: 1,
            left: 1,
            sketch: Sketch::default(),
            ids: HashMap::new(),
            latest: Vec::new(),
            sampled_at: Micros::ZERO,
        }
    }

    fn total(&self) -> u64 {
        self.seen + u64::from(self.gap - self.left)
    }

    #[inline(always)]
    fn add(&mut self, id: Id, now: Micros, cause: u64) -> Option<u32> {
        self.left -= 1;
        if self.left > 0 { None } else { self.sample(id, now, cause) }
    }

    /// It gives the client's number if someone must now say who that is.
    #[inline(never)]
    fn sample(&mut self, id: Id, now: Micros, cause: u64) -> Option<u32> {
        let count = self.gap;
        self.seen += u64::from(count);
        self.gap = if self.seen < UNSAMPLED { 1 } else { fastrand::u32(1..=LONGEST_GAP) };
        (self.left, self.sampled_at) = (self.gap, now);
        let number = self.sketch.add(id, count)?;
        if let Some(latest) = self.latest.get_mut(number as usize - 1) {
            *latest = (now, cause);
            return None;
        }
        self.latest.push((now, cause));
        Some(number)
    }
}

impl Recorder {
    /// A memory store names its clients by their digests, whatever `hash_keys` is.
    pub fn new(hash_keys: bool, is_in_memory: bool) -> Self {
        Self {
            is_on: true,
            hash_keys: hash_keys || is_in_memory,
            keeps_keys: is_in_memory,
            ..Self::default()
        }
    }

    pub fn is_on(&self) -> bool {
        self.is_on
    }

    /// `offset` is the store's clock less this process's, in microseconds.
    #[inline(always)]
    pub fn count(
        &mut self,
        request: &Request,
        (source, refusal): (Source, Option<Cause>),
        (now, offset): (Micros, i64),
    ) -> Option<Heavy> {
        let limiter = &request.limiter;
        let (key, mut place) = (limiter.scope.id ^ u64::from(limiter.is_shadow), limiter.tally.load(Relaxed));
        if now >= self.closes_at || self.tallies.get(place).is_none_or(|tally| tally.key != key) {
            place = self.is_on.then(|| self.open(limiter, key, now, offset))??;
        }
        let tally = &mut self.tallies[place];
        let busy = tally.all.add(request.id, now, 0);
        let refused = refusal.and_then(|cause| tally.refuse(request.id, cause, now));
        if source.is_outage() {
            tally.outage[usize::from(refusal.is_some())] += 1;
        }
        (busy.is_some() || refused.is_some()).then_some(Heavy { tally: tally.number, busy, refused })
    }

    #[cold]
    fn open(&mut self, limiter: &Arc<Limiter>, key: u64, now: Micros, offset: i64) -> Option<usize> {
        let (time, minute) = (now.shifted(offset), MINUTES.step.micros());
        if now >= self.closes_at {
            self.close();
            self.closes_at = now + minute - Micros(time.0 % minute.0);
            self.opened_at = time.millis();
        }
        let place = self.tallies.iter().position(|tally| tally.key == key).unwrap_or(self.tallies.len());
        if place == self.tallies.len() {
            (place < MOST_TALLIES).then_some(())?;
            self.opened = self.opened.wrapping_add(1);
            self.tallies.push(Tally {
                key,
                number: self.opened,
                limiter: limiter.clone(),
                at: self.opened_at,
                offset,
                all: Stream::new(),
                refused: Stream::new(),
                outage: [0; 2],
                causes: Default::default(),
                bans: Vec::new(),
                clients: HashMap::new(),
            });
        }
        limiter.tally.store(place, Relaxed);
        Some(place)
    }

    fn tally(&mut self, number: u32) -> Option<&mut Tally> {
        self.tallies.iter_mut().chain(&mut self.closed).find(|tally| tally.number == number)
    }

    /// Says who a heavy client is. It returns the client's id if the tally meets it for the first time, and so wants its label.
    pub fn name(&mut self, heavy: Heavy, subject: Subject) -> Option<String> {
        let id = Some(subject.client(self.hash_keys)).filter(|id| id.len() <= LONGEST_ID);
        let id = String::from_utf8_lossy(&id.unwrap_or_else(|| subject.client(true))).into_owned();
        let key = match subject {
            Subject::Text(key) if self.keeps_keys && is_short(key) => Some(key.to_vec()),
            _ => None,
        };
        let tally = self.tally(heavy.tally)?;
        tally.all.ids.extend(heavy.busy.map(|number| (number, id.clone())));
        tally.refused.ids.extend(heavy.refused.map(|number| (number, id.clone())));
        (!tally.clients.contains_key(&id)).then(|| {
            tally.clients.insert(id.clone(), NamedClient { label: String::new(), key });
            id
        })
    }

    /// A label that comes after its tally was taken is dropped. A long one is cut between characters.
    pub fn label(&mut self, tally: u32, id: &str, label: &str) {
        if let Some(client) = self.tally(tally).and_then(|tally| tally.clients.get_mut(id)) {
            let end = (0..=LONGEST_LABEL).rfind(|&end| label.is_char_boundary(end));
            client.label = label[..end.unwrap_or(0)].to_owned();
        }
    }

    /// Closes the open tallies. The next check opens a new one.
    pub fn close(&mut self) {
        // This is reached only if nobody takes them.
        self.closed.truncate(MOST_TALLIES);
        self.closed.append(&mut self.tallies);
        self.closes_at = Micros::ZERO;
    }

    /// Clients are named in the order of their checks. So once one of an open tally is, the closed tallies are complete.
    pub fn has_complete_tallies(&self, named: Heavy) -> bool {
        !self.closed.is_empty() && self.closed.iter().all(|tally| tally.number != named.tally)
    }

    pub fn take_closed(&mut self) -> Vec<Addition> {
        self.closed.drain(..).map(|tally| tally.addition(self.hash_keys)).collect()
    }

    pub fn forget(&mut self) {
        self.close();
        self.closed.clear();
    }
}

/// A key is WTF-8, in which each character has one byte that is not of the form `10xxxxxx`.
fn is_short(key: &[u8]) -> bool {
    key.iter().filter(|&&byte| byte >> 6 != 0b10).nth(LONGEST_KEPT_KEY).is_none()
}

impl Tally {
    #[inline(always)]
    fn refuse(&mut self, id: Id, cause: Cause, now: Micros) -> Option<u32> {
        let code = cause.code();
        match self.causes.get_mut(code as usize) {
            Some(count) => *count += 1,
            None => self.ban(code),
        }
        self.refused.add(id, now, code)
    }

    fn ban(&mut self, code: u64) {
        match self.bans.iter().position(|(other, _)| *other == code) {
            Some(place) => self.bans[place].1 += 1,
            None if self.bans.len() < MOST_BANS => self.bans.push((code, 1)),
            None => self.causes[BAN_CODES as usize - 1] += 1,
        }
    }

    fn addition(&self, hash_keys: bool) -> Addition {
        let limiter = KnownLimiter::new(&self.limiter, hash_keys);
        // A shadow limiter lets every request through.
        let (stopped, stopped_in_outage) =
            if self.limiter.is_shadow { (0, 0) } else { (self.refused.total(), self.outage[1]) };
        let totals = [
            (bucket::ADMITTED, self.all.total() - stopped),
            (bucket::REFUSED, stopped),
            (bucket::WOULD_REFUSE, self.refused.total() - stopped),
            (bucket::ADMITTED_IN_OUTAGE, self.outage[0] + self.outage[1] - stopped_in_outage),
            (bucket::REFUSED_IN_OUTAGE, stopped_in_outage),
        ];
        // Tiers come in the order of the limiter's `limits`.
        let mut causes: Vec<_> = (0..).zip(self.causes).chain(self.bans.iter().copied()).collect();
        causes
            .sort_by_key(|&(code, _)| self.limiter.places.get(code as usize).copied().unwrap_or(usize::MAX));
        let causes = causes.into_iter().map(|(code, count)| (self.cause_id(code), count));
        let in_use = BucketEntry::new(EntryKind::InUse, limiter.id(), self.all.total());
        let entries = (totals.into_iter().map(|(id, count)| BucketEntry::new(EntryKind::Total, id, count)))
            .chain(causes.map(|(id, count)| BucketEntry::new(EntryKind::Cause, id, count)))
            .chain(self.heaviest(EntryKind::Refused, &self.refused))
            .chain(self.heaviest(EntryKind::Busy, &self.all))
            .chain(self.last_refusals())
            .chain([in_use.dated(self.all.sampled_at.shifted(self.offset).millis(), "")]);
        let totals = Totals(entries.filter(|entry| entry.count > 0).collect());
        Addition { limiter, at: self.at, totals }
    }

    fn cause_id(&self, code: u64) -> String {
        RefusedBy::id(code, &self.limiter.scope.tier_names)
    }

    fn last_refusals(&self) -> impl Iterator<Item = BucketEntry> {
        self.refused.sketch.heaviest().into_iter().filter_map(|(number, count)| {
            let (id, (at, code)) = (self.refused.ids.get(&number)?, self.refused.latest[number as usize - 1]);
            let entry = BucketEntry::new(EntryKind::LastRefusal, id, count.into());
            Some(entry.dated(at.shifted(self.offset).millis(), &self.cause_id(code)))
        })
    }

    /// A client that nobody has named is left out.
    fn heaviest(&self, kind: EntryKind, stream: &Stream) -> impl Iterator<Item = BucketEntry> {
        stream.sketch.heaviest().into_iter().filter_map(move |(number, count)| {
            let id = stream.ids.get(&number)?;
            let NamedClient { label, key } = self.clients.get(id)?;
            Some(BucketEntry {
                label: label.clone(),
                key: key.clone(),
                ..BucketEntry::new(kind, id, count.into())
            })
        })
    }
}

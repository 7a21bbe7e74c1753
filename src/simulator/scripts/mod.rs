//! What the scripts do, in Rust. The memory store counts, and this adds what only Redis has: the marker of shares, and
//! turns between processes. src/store/tests compares it with the real scripts.

mod turns;

use crate::algorithm::Meter;
use crate::clock::Millis;
use crate::command::{Command, OnRefusal, Reply, Request};
use crate::decision::Reading;
use crate::store::LocalStore;
use crate::store::memory::Memory;
use std::collections::HashMap;
use turns::Lines;

const MARKED_FOR: Millis = Millis(1500);
/// In a marker, in place of a process's number.
const SEVERAL: u64 = 0;

pub struct Scripts {
    counters: Memory,
    /// By key: who may hold a share, and when that is forgotten.
    markers: HashMap<Vec<u8>, (u64, Millis)>,
    lines: Lines,
}

/// The key at this place after the policy's own.
fn side_key(request: &Request, place: usize, now: Millis) -> Vec<u8> {
    let mut key = Vec::new();
    request.write_key(&mut key, "rl", request.policy().key_count() + place, now);
    key
}

impl Scripts {
    pub fn new() -> Self {
        Self { counters: Memory::new(100_000), markers: HashMap::new(), lines: Lines::default() }
    }

    /// Runs one entry of a batch, which stands for `times` equal requests. Its keys were `named` by that time.
    pub fn run(&mut self, request: &Request, times: usize, named: Millis, now: Millis) -> Vec<Reply> {
        if let Command::Place(placing) = &request.command {
            self.lines.place(request, placing, named, now);
            return vec![Reply::Placed];
        }
        let has_shares = request.has_marker()
            && self
                .markers
                .get(&side_key(request, 0, now))
                .is_some_and(|&(holder, until)| until > now && holder != request.process);
        let turns = request.command.turn().map(|turn| {
            let before = self.read(request, now);
            let tiers = before.tiers(request.policy(), request.command.claims());
            let rooms: Vec<_> = tiers
                .map(|(usage, terms)| terms.capacity as i64 - usage.used(terms.window, now) as i64)
                .collect();
            self.lines.take(request, turn, times as i64, &rooms, before.is_locked(), now)
        });
        // A refusal that shares may have caused starts no lock.
        let spared = match &request.command {
            Command::Acquire(claims, OnRefusal::Lock) if has_shares => Some(Request {
                command: Command::Acquire(claims.clone(), OnRefusal::Nothing),
                ..request.clone()
            }),
            Command::Lock(claims) if has_shares => {
                Some(Request { command: Command::Peek(claims.clone()), ..request.clone() })
            }
            _ => None,
        };
        let run = |n| {
            let mut reply = match &turns {
                Some((granted, _)) if n >= *granted => {
                    Reply::Acquire { admitted: false, reading: self.read(request, now) }
                }
                _ => self.count(spared.as_ref().unwrap_or(request), now),
            };
            match &mut reply {
                Reply::Acquire { admitted: yes, reading } | Reply::Peek { fits: yes, reading } => {
                    reading.has_shares = has_shares;
                    reading.places = turns.as_ref().map(|(_, places)| Box::new(places[..].into()));
                    yes.then(|| reading.admit());
                }
                Reply::Share { units: 1.., .. } => {
                    let holder = if has_shares { SEVERAL } else { request.process };
                    self.markers.insert(side_key(request, 0, now), (holder, now + MARKED_FOR));
                }
                _ => {}
            }
            reply
        };
        (0..times).map(run).collect()
    }

    /// Whether the request is a check whose stamp is old. Such a one must not be run.
    pub fn sends_back(&mut self, request: &Request, now: Millis) -> bool {
        let mut is_unanswered = request.quotas.is_some() && request.command.is_check();
        if is_unanswered {
            let peek = Request { command: Command::Peek(request.command.claims().into()), ..request.clone() };
            self.counters.run(&peek, now, &mut |_| is_unanswered = false);
        }
        is_unanswered
    }

    /// What a check would find.
    pub fn read(&mut self, check: &Request, now: Millis) -> Reading {
        let command = match &check.command {
            usage @ Command::Usage { .. } => usage.clone(),
            command => Command::Peek(command.claims().into()),
        };
        match self.count(&Request { command, ..check.clone() }, now) {
            Reply::Peek { reading, .. } => reading,
            reply => unreachable!("{reply:?} answers a peek"),
        }
    }

    fn count(&mut self, request: &Request, now: Millis) -> Reply {
        let mut found = None;
        self.counters.run(request, now, &mut |reply| found = Some(reply.map(|&lent| lent.clone())));
        found.expect("memory replies within the call")
    }
}

//! Watches all that is asked, sent, run and answered, and panics when an invariant breaks.

use crate::clock::{Micros, Millis};
use crate::command::{Charge, Command, Receipt, Reply, Request};
use crate::decision::Figures;
use crate::engine::leases::is_own;
use crate::engine::{Answers, Source};
use crate::key::Id;
use crate::policy::PerTier;
use crate::store::redis::job::Verdict;
use std::collections::HashMap;

pub struct Answer {
    pub request: Request,
    pub yes: bool,
    /// `None` for a command that is no check.
    pub source: Option<Source>,
    pub at: Millis,
    pub tiers: PerTier<Figures>,
}

impl Answer {
    pub fn receipt(&self, resets: u64) -> Receipt {
        let charges = self.request.command.claims().iter().zip(&self.tiers);
        let charges =
            charges.map(|(claim, tier)| Charge { units: claim.cost, ends: self.at + tier.reset }).collect();
        Receipt { charges, local: self.source == Some(Source::Outage), resets }
    }
}

impl Answers for Vec<Answer> {
    fn decided(
        &mut self,
        request: &Request,
        yes: bool,
        source: Source,
        at: Millis,
        tiers: impl Iterator<Item = Figures>,
    ) {
        self.push(Answer { request: request.clone(), yes, source: Some(source), at, tiers: tiers.collect() });
    }

    fn changed(&mut self, request: &Request, yes: bool) {
        self.push(Answer {
            request: request.clone(),
            yes,
            source: None,
            at: Millis::ZERO,
            tiers: PerTier::new(),
        });
    }
}

/// One command's life, by its ticket.
#[derive(Debug, Default)]
pub struct Record {
    pub process: usize,
    pub asked_at: Micros,
    pub due: Micros,
    /// It was sent, and no reply has proved that it did not run.
    may_have_run: bool,
    /// Whether a server admitted it, once one has run it.
    pub admitted: Option<bool>,
    pub answered: Option<(Micros, Option<Source>)>,
}

#[derive(Default)]
pub struct Oracle {
    pub records: Vec<Record>,
    /// All before this ticket are answered.
    oldest: usize,
    /// By client and window of a fixed first tier: the units that were admitted, less those that were given back.
    spent: HashMap<(Id, u64), i64>,
    /// By process and client: a cost that Redis refused, until when, and for which parts.
    refusals: HashMap<(usize, Id), (u64, Micros, Vec<Id>)>,
    /// By process and client: the last reset's ticket, which outdates the refusals before it.
    resets: HashMap<(usize, Id), u64>,
    /// By client and hold: until when its process has been told that it stands.
    holds: HashMap<Id, HashMap<u64, Micros>>,
    wiped_at: Micros,
    /// By client: from when to when a block must stop every lease.
    blocks: HashMap<Id, (Micros, Micros)>,
    /// How many shares were asked for or given back.
    pub share_calls: usize,
    /// Invariant 6: checks from then on must reach Redis.
    pub counts_from: Option<Micros>,
}

impl Oracle {
    pub fn asked(&mut self, process: usize, request: &Request, now: Micros, due: Micros) {
        self.records.push(Record { process, asked_at: now, due, ..Record::default() });
        if request.command == Command::Release {
            self.holds.entry(request.id).or_default().remove(&request.hold);
        }
        if let Command::Reset { .. } = request.command {
            self.refusals.remove(&(process, request.id));
            self.resets.insert((process, request.id), request.ticket);
        }
    }

    pub fn stalled(&mut self, process: usize, span: Micros) {
        self.records[self.oldest..]
            .iter_mut()
            .filter(|record| record.process == process)
            .for_each(|record| record.due += span);
    }

    pub fn sent(&mut self, ticket: u64) {
        let Some(record) = self.records.get_mut(ticket as usize) else { return self.share_calls += 1 };
        assert!(!std::mem::replace(&mut record.may_have_run, true), "invariant 2: {ticket} is sent again");
    }

    pub fn replied(&mut self, ticket: u64, verdict: &Verdict) {
        if let Some(record) = self.records.get_mut(ticket as usize) {
            record.may_have_run = matches!(verdict, Verdict::Done(_) | Verdict::Failed);
        }
    }

    pub fn ran(&mut self, request: &Request, reply: &Reply, time: Millis, now: Micros) {
        if is_own(request.ticket) {
            return;
        }
        match request.command {
            Command::Block { span, .. } => {
                _ = self.blocks.insert(request.id, (now + Micros(1_000_000), now + span.micros()))
            }
            Command::Reset { .. } => _ = self.blocks.remove(&request.id),
            _ => {}
        }
        if request.hold != 0 && matches!(reply, Reply::Acquire { admitted: true, .. }) {
            let standing =
                self.holds.entry(request.id).or_default().values().filter(|until| **until > now).count();
            assert!(
                (standing as u64) < request.command.claims()[0].max,
                "invariant 7: {} takes a slot too many",
                request.ticket
            );
        }
        let spent =
            self.spent.entry((request.id, time.bucket(request.policy().tiers[0].window))).or_default();
        match (&request.command, reply) {
            (Command::Settle(settlement), Reply::Settle { returned: true, .. }) => {
                *spent -= settlement.receipt.charges[0].units as i64
            }
            (Command::Reset { .. }, _) => *spent -= 1_000_000,
            _ => {}
        }
        let admitted =
            matches!(reply, Reply::Acquire { admitted: true, .. } | Reply::Peek { fits: true, .. });
        let earlier = self.records[request.ticket as usize].admitted.replace(admitted);
        assert!(earlier.is_none(), "invariant 2: {} ran twice", request.ticket);
    }

    /// The servers have lost their counters. Answers that are on their way may still add to the old ones.
    pub fn wiped(&mut self, now: Micros) {
        (self.holds, self.blocks, self.wiped_at) = (HashMap::new(), HashMap::new(), now);
        self.spent.values_mut().for_each(|spent| *spent -= 1_000_000);
    }

    pub fn answered(&mut self, answer: &Answer, now: Micros, skew: Millis) {
        let (request, ticket) = (&answer.request, answer.request.ticket);
        let record = &mut self.records[ticket as usize];
        assert!(
            record.answered.replace((now, answer.source)).is_none(),
            "invariant 1: {ticket} is answered twice"
        );
        assert!(now <= record.due, "invariant 1: {ticket} is answered late: {record:?}");
        let is_kept =
            answer.yes && (answer.source == Some(Source::Store) || request.command == Command::Renew);
        if request.hold != 0 && is_kept && record.asked_at > self.wiped_at {
            let ttl = request.policy().tiers[0].window - Millis(1);
            self.holds.entry(request.id).or_default().insert(request.hold, record.asked_at + ttl.micros());
        }
        let parts: Vec<_> = request.part_ids().collect();
        let known = (record.process, request.id);
        let Some(source) = answer.source else {
            // What worked in Redis has outdated what was known.
            if answer.yes {
                self.refusals.remove(&known);
            }
            return;
        };
        let is_counted = matches!(source, Source::Store | Source::Cache | Source::Lease);
        assert!(
            is_counted || self.counts_from.is_none_or(|from| record.asked_at < from),
            "invariant 6: {record:?}"
        );
        let claim = request.command.claims()[0];
        if source == Source::Lease {
            let (window, is_blocked) = (
                request.policy().tiers[0].window,
                self.blocks.get(&request.id).is_some_and(|(from, to)| (*from..*to).contains(&now)),
            );
            assert!(!is_blocked, "invariant 8: {ticket} is admitted a second after a block");
            assert_eq!(
                (now.millis() + skew).bucket(window),
                answer.at.bucket(window),
                "invariant 8: {ticket} uses a share past its window"
            );
            return self.spend(answer);
        }
        if source != Source::Store {
            let stands = self
                .refusals
                .get(&known)
                .is_some_and(|(cost, until, of)| claim.cost >= *cost && now < *until && *of == parts);
            return assert!(
                !(stands && answer.yes),
                "invariant 4: {ticket} lifts a refusal of {:?} under {}",
                str::from_utf8(&request.client),
                request.policy().label()
            );
        }
        assert_eq!(
            record.admitted,
            Some(answer.yes),
            "invariant 3: {ticket} got an answer that no server gave"
        );
        let wait = answer.tiers.iter().map(|tier| tier.wait).max().unwrap_or_default();
        self.refusals.remove(&known);
        if !answer.yes
            && !request.policy().tiers[0].is_concurrent()
            && wait != Millis::MAX
            && self.resets.get(&known).is_none_or(|reset| *reset < ticket)
        {
            self.refusals.insert(
                known,
                (claim.cost, record.asked_at + wait.saturating_sub(Millis(1)).micros(), parts),
            );
        }
        if answer.yes
            && request.policy().tiers[0].algorithm.mark().is_empty()
            && matches!(request.command, Command::Acquire(..))
        {
            self.spend(answer);
        }
    }

    fn spend(&mut self, Answer { request, at, .. }: &Answer) {
        let (claim, window) = (request.command.claims()[0], request.policy().tiers[0].window);
        let spent = self.spent.entry((request.id, at.bucket(window))).or_default();
        *spent += claim.cost as i64;
        assert!(*spent <= claim.max as i64, "invariant 3: {} makes {spent} of {}", request.ticket, claim.max);
    }

    /// True if all are answered.
    pub fn none_is_overdue(&mut self, now: Micros) -> bool {
        self.oldest +=
            self.records[self.oldest..].iter().take_while(|record| record.answered.is_some()).count();
        let oldest = self.records.get(self.oldest);
        assert!(
            oldest.is_none_or(|record| now <= record.due),
            "invariant 1: {} has no answer: {oldest:?}",
            self.oldest
        );
        oldest.is_none()
    }
}

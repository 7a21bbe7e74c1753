//! What is sent to a node, what comes back, and what happens when nothing does.

use super::breaker::{Breaker, Outage};
use super::node::{LinkState, Node};
use super::sharding::Sharding;
use super::{Dispatcher, LinkId, Transmit};
use crate::clock::Micros;
use crate::command::Reply;
use crate::event::Event;
use crate::store::Failure;
use crate::store::redis::fault::{Fault, FaultKind};
use crate::store::redis::job::{Batch, Job, JobId, Packing, Response, Status};
use crate::store::redis::settings::PROBE_PAUSE;

/// A job that is sent back more often, or with TRYAGAIN, pauses before each try.
const QUICK_RETRIES: u8 = 3;
const RETRY_PAUSE: Micros = Micros(10_000);
/// A fault that is no outage is reported this often at most.
const REMIND_EVERY: Micros = Micros(60_000_000);

impl Dispatcher {
    pub(super) fn poll_node(&mut self, index: usize, transmit: &mut impl FnMut(Transmit)) {
        let (now, timing, packing) = (self.now, self.settings.timing, self.packing());
        let Some(node) = self.nodes.get_mut(index) else { return };
        if node.opens_at(now).is_some_and(|due| due <= now) {
            self.links_opened += 1;
            node.link = LinkState::Opening { serial: self.links_opened, since: now };
            transmit(Transmit::Open(LinkId { node: index, serial: self.links_opened }, &node.endpoint));
        }
        let LinkState::Open { serial, proven } = node.link else { return };
        let (link, is_due) =
            (LinkId { node: index, serial }, node.sends_at(now).is_some_and(|due| due <= now));
        while is_due && let Some(batch) = node.next_batch(&mut self.jobs, packing, timing, now) {
            match packing {
                _ if batch.is_script => {}
                Packing::Together => self.batch_size.record(batch.jobs.len() as u64),
                _ => batch.repeats.iter().for_each(|&count| self.batch_size.record(count.into())),
            }
            transmit(Transmit::Send(link, &batch, &self.jobs));
            node.note_sent(batch, now, self.stalled);
        }
        if !proven && node.flights.is_empty() {
            let probe = Batch::probe(&self.settings.prefix, serial, |slot| {
                self.routing.slots[slot] == Some(index as u16)
            });
            transmit(Transmit::Send(link, &probe, &self.jobs));
            node.note_sent(probe, now, self.stalled);
        }
        if proven && self.sharding.start_probe(now) {
            transmit(Transmit::ProbeShards(link));
        }
    }

    pub(super) fn receive(&mut self, link: LinkId, response: Response) {
        let (now, node) = (self.now, &mut self.nodes[link.node]);
        let Some(flight) = node.take_flight() else { return };
        if let Some(time) = response.time {
            // The script may have run before a stall or after it, so the offset moves only as far as it must.
            let offset = |stalled: Micros| time.micros().0 as i64 + 500 - (flight.sent_at + stalled).0 as i64;
            self.redis_offset = self.redis_offset.clamp(offset(self.stalled), offset(flight.stalled));
        }
        if flight.is_script {
            node.last_reply = now;
            let status = response.statuses.into_iter().next().unwrap_or(Status::Failed);
            self.follow(flight.jobs[0], status);
            if let Some(fault) = response.server_fault {
                self.trip(link.node, fault);
            }
            return;
        }
        // A longer one would leave no job time to be sent, and nothing would be measured again.
        let round_trip = (now - flight.sent_at).min(self.settings.timing.silence);
        node.load.measure(round_trip, flight.leads && node.flights.is_empty(), now);
        node.lost_scripts |= response.statuses.iter().any(|status| matches!(status, Status::NoScript));
        if response.time.is_some() && !flight.jobs.is_empty() {
            self.latency.record((now - flight.sent_at).0);
            self.sharding.note_answers(link, flight.jobs.len());
        }
        self.links_changed |= !node.is_proven();
        (node.link, node.last_reply) = (LinkState::Open { serial: link.serial, proven: true }, now);
        let (mut statuses, mut written) = (response.statuses.into_iter(), false);
        for id in flight.jobs {
            let status = statuses.next().unwrap_or(Status::Failed);
            let is_charge = |id| {
                let request = self.jobs.pending.get(id).and_then(Job::request);
                request.is_some_and(|request| request.command.claims().iter().any(|claim| claim.cost > 0))
            };
            written = written
                || matches!(
                    status,
                    Status::Counted(..) | Status::Done(Reply::Acquire { admitted: true, .. })
                ) && is_charge(id);
            self.follow(id, status);
        }
        if let Some(fault) = response.key_fault.filter(|_| now >= self.key_fault_at + REMIND_EVERY) {
            self.key_fault_at = now;
            self.report(Some(Event::Key(fault)));
        }
        let node = &mut self.nodes[link.node];
        if let Some(fault) = response.server_fault.or(node.refusal.take()) {
            // A server that refuses writes still answers, and only its replies prove that the other batches did not run.
            if fault.cause == FaultKind::Refused && node.flights.iter().any(|flight| !flight.is_script) {
                node.refusal = Some(fault.clone());
                return self.fail_breaker(link.node, Breaker::Open, fault, Vec::new());
            }
            return self.trip(link.node, fault);
        }
        let event = self.nodes[link.node].breaker.succeed(written, now);
        self.report(event);
    }

    #[inline(always)]
    fn follow(&mut self, id: JobId, status: Status) {
        let (mut importer, mut pauses) = (None, false);
        match status {
            Status::Done(reply) => return self.jobs.finish(id, Ok(reply), self.now),
            Status::Counted(count, time) => return self.jobs.finish_counted(id, count, time, self.now),
            Status::Failed => return self.jobs.finish(id, Err(Failure::Outage), self.now),
            Status::Called(result) => return self.jobs.finish_script(id, *result),
            Status::Rejected => return self.jobs.finish_unrun(id, Failure::Outage, self.now),
            Status::OldRules => return self.jobs.finish_unrun(id, Failure::OldRules, self.now),
            Status::OldStamp => return self.jobs.finish_unrun(id, Failure::OldStamp, self.now),
            Status::Stale => {}
            Status::NoScript => {
                self.jobs.pending.get_mut(id).into_iter().for_each(|job| job.needs_source = true)
            }
            Status::TryAgain => pauses = true,
            Status::CrossSlot => self.sharding = Sharding::Sharded,
            Status::Ask(address) => importer = Some(self.cluster_node(address)),
            Status::Moved(slot, address) => {
                let node = self.cluster_node(address);
                (self.routing.slots[slot], self.nodes[node].retired) = (Some(node as u16), false);
                self.routing.want_lookup();
            }
        }
        let Some(job) = self.jobs.pending.get_mut(id) else { return };
        (job.node, job.asking, job.may_have_run) = (None, importer.is_some(), false);
        job.note_retry();
        match importer {
            Some(node) => self.enqueue(id, node),
            None if pauses || job.retries > QUICK_RETRIES => {
                self.retries.push_back((self.now + RETRY_PAUSE, id))
            }
            None => self.route(id),
        }
    }

    /// What was sent may have run, so it fails. What was not can wait for a new connection.
    pub(super) fn lose_link(&mut self, index: usize, fault: Fault) {
        let node = &mut self.nodes[index];
        if fault.cause != FaultKind::Dropped || !node.is_proven() {
            return self.trip(index, fault);
        }
        self.links_changed = true;
        node.link = LinkState::Idle;
        if !node.flights.is_empty() {
            node.link = LinkState::Paused { until: self.now };
            self.fail_node(index, Breaker::HalfOpen, fault);
        }
    }

    pub(super) fn trip(&mut self, index: usize, fault: Fault) {
        self.nodes[index].link = LinkState::Paused { until: self.now + PROBE_PAUSE };
        self.fail_node(index, Breaker::Open, fault);
    }

    fn fail_node(&mut self, index: usize, state: fn(Outage) -> Breaker, fault: Fault) {
        let node = &mut self.nodes[index];
        node.refusal = None;
        let lost = std::iter::from_fn(|| node.take_flight()).flat_map(|flight| flight.jobs).collect();
        self.fail_breaker(index, state, fault, lost);
    }

    /// Fails the jobs that are `lost`, and those in the queue that the node no longer takes.
    fn fail_breaker(
        &mut self,
        index: usize,
        state: fn(Outage) -> Breaker,
        fault: Fault,
        mut lost: Vec<JobId>,
    ) {
        let node = &mut self.nodes[index];
        node.takes_admin_calls = fault.cause == FaultKind::Refused;
        let event = node.breaker.fail(state, fault, self.now);
        if node.breaker.is_open() {
            let queued: Vec<_> = std::iter::from_fn(|| node.queue.pop()).collect();
            for id in queued {
                match self.jobs.pending.get_mut(id).filter(|job| node.takes(job)) {
                    Some(job) => node.push(id, job, self.settings.timing),
                    None => lost.push(id),
                }
            }
        }
        self.fail(lost);
        self.report(event);
        self.routing.want_lookup();
    }

    /// Opens the breakers of servers that are silent, and answers the jobs whose time is up.
    pub(super) fn expire(&mut self) {
        let (now, timing) = (self.now, self.settings.timing);
        let is_silent = |(_, node): &(usize, &Node)| node.times_out_at(timing).is_some_and(|due| due <= now);
        while let Some((index, node)) = self.nodes.iter().find(is_silent) {
            let waited = if node.flights.is_empty() { timing.connect } else { timing.timeout };
            self.trip(index, Fault::timeout(&node.endpoint, waited));
        }
        while let Some(id) =
            self.jobs.pending.front_index().filter(|&id| self.jobs.pending[id].since + timing.deadline <= now)
        {
            let (job, mut failure) = (&self.jobs.pending[id], Failure::Outage);
            if let Some(index) = job.node {
                let node = &mut self.nodes[index];
                job.position.and_then(|position| node.queue.remove(position));
                match node.link {
                    // The attempt goes on, since a distant server may take longer to join than to answer.
                    LinkState::Opening { since, .. } if since + timing.silence <= now => {
                        let fault = Fault::timeout(&node.endpoint, timing.timeout);
                        self.fail_node(index, Breaker::Open, fault);
                    }
                    // The job timed out while connecting. Warn, or a short-lived process would count nothing in silence.
                    LinkState::Opening { .. } | LinkState::Open { proven: false, .. }
                        if job.retries == 0
                            && node.breaker.is_closed()
                            && node.load.failure(job.since) == Failure::Outage =>
                    {
                        let event = node.breaker.fail(
                            Breaker::HalfOpen,
                            Fault::timeout(&node.endpoint, timing.timeout),
                            now,
                        );
                        self.report(event);
                    }
                    _ => failure = node.load.failure(job.since),
                }
            } else if self.routing.map.is_empty() {
                self.lose_map(Fault::timeout(&self.settings.seeds[0], timing.timeout));
            }
            self.jobs.run_out(id, failure, now);
        }
    }

    /// Jobs can run out of time while every server answers. They fall back to `onStoreError`, so the user gets a warning.
    pub(super) fn report_lateness(&mut self) {
        let is_all_well = || {
            self.routing.breaker.is_closed() && self.nodes.iter().all(|(_, node)| node.breaker.is_closed())
        };
        if std::mem::take(&mut self.jobs.were_late)
            && self.now >= self.late_at + REMIND_EVERY
            && is_all_well()
        {
            self.late_at = self.now;
            let server = self.settings.seeds[0].address.to_string();
            self.report(Some(Event::Late { server, timeout_ms: self.settings.timing.timeout.millis() }));
        }
    }
}

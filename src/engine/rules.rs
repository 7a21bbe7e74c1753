//! Applies the rules to checks and waiters. shared/rulebook.rs says when a call must wait for them.

use super::answers::{Answers, Verdict};
use super::record::{Line, Waiter};
use super::shared::{HeldCall, READ_EVERY, Step};
use super::timers::{RecordId, Timer};
use super::{Context, Engine, MAX_PENDING, is_plain_check};
use crate::clock::{Micros, Millis};
use crate::command::{Command, Purpose, Receipt, Request, Sender, Settlement};
use crate::decision::{Cause, Reading, Source};
use crate::event::Event;
use crate::key::Subject;
use crate::policy::{Claim, PerTier};
use crate::rules::{Book, Ruling, Version};

/// The wait that a ban with no end advises.
const ENDLESS_BAN: Millis = Millis(3_600_000);

/// For whoever reads the rules.
impl<A: Answers + 'static> Engine<A> {
    /// From now on the engine asks for the rules to be read, since other processes can change them.
    pub fn follow_rules(&mut self) {
        self.cx.rules.share();
    }

    #[inline]
    pub fn wants_rules(&self) -> bool {
        self.cx.rules.wants_read()
    }

    /// If it `wants_rules`, this gives whether the read must bring the store's time too. `end_reading_rules` must follow.
    pub fn start_reading_rules(&mut self) -> Option<bool> {
        let (now, time) = (self.cx.now.store, self.cx.store_time());
        self.wants_rules().then(|| self.cx.rules.start_read(now, time))
    }

    pub fn end_reading_rules(&mut self, result: Result<(), Option<Event>>) {
        self.cx.rules.end_read(result, self.cx.now.store);
        for timer in std::mem::take(&mut self.cx.rules.paused_queues) {
            self.cx.timers.set(timer, Micros::ZERO);
        }
        self.run();
        self.release_held();
    }

    /// `change` brings the copy to this version.
    pub fn change_rules(&mut self, version: Version, change: impl FnOnce(&mut Book)) {
        self.cx.rules.change(version, change);
        self.judge_waiters();
        self.run();
    }
}

impl<A: Answers + 'static> Engine<A> {
    /// For a call that comes when the copy is due to be read. False if the call may go straight on.
    #[cold]
    pub(super) fn wait_for_rules(&mut self, request: &mut Request, subject: Subject, step: Step) -> bool {
        let now = self.cx.now.store;
        let needs_rules = !matches!(step, Step::Confirm(_)) && is_ruled(request);
        let is_stale = needs_rules && self.cx.rules.is_stale(now);
        if is_stale && step == Step::Submit && self.send_guarded(request, subject) {
            return true;
        }
        if needs_rules {
            self.cx.rules.refresh(now);
        }
        if !is_stale && !self.cx.rules.is_holding() {
            return false;
        }
        if self.cx.pending >= MAX_PENDING && needs_rules && request.command.is_check() {
            let cause = if step == Step::Submit { Cause::Overload } else { Cause::LineFull };
            self.cx.refuse_uncounted(request, cause);
        } else {
            self.store.name_client(request, subject);
            self.cx.pending += 1;
            self.cx.rules.hold(request.clone(), step, now);
        }
        true
    }

    /// Only a check that no rule and no record acts on is guarded, since it must be able to start again as it came.
    fn send_guarded(&mut self, request: &mut Request, subject: Subject) -> bool {
        if is_plain_check(request)
            && self.store.compares_rules()
            && !request.limiter.leases
            && self.records.of_client(request.client_id()).next().is_none()
            && self.ruling(request, subject) == Ruling::default()
            && let Some(version) = self.cx.rules.guard(self.cx.now.store)
        {
            self.prepare(request, subject);
            self.send(&mut Request { rules_version: Some(version), ..request.clone() });
            return true;
        }
        false
    }

    /// Starts the held calls that the copy is now fresh enough for, in the order in which they were made.
    pub(super) fn release_held(&mut self) {
        let released = self.cx.rules.release();
        if released.is_empty() {
            return;
        }
        self.cx.pending -= released.len();
        for HeldCall { mut request, step, .. } in released {
            let client = request.client.clone();
            match step {
                Step::Submit => self.start(&mut request, Subject::Stored(&client)),
                Step::Wait(number, deadline) => {
                    self.start_wait(&mut request, Subject::Stored(&client), number, deadline)
                }
                Step::Confirm(failure) => self.finish_provisional(&request, failure),
                Step::Left => {}
            }
        }
        std::mem::take(&mut self.cx.rules.closing)
            .into_iter()
            .for_each(|handle| self.end_waits(Some(handle)));
        self.run();
    }

    fn ruling(&mut self, request: &mut Request, subject: Subject) -> Ruling {
        if self.cx.rules.book.needs_key(request) {
            self.name_for_rules(request, subject);
        }
        rule_on(request, &mut self.cx)
    }

    /// A store in memory has no keys, but rules go by a client's digest.
    pub(super) fn name_for_rules(&mut self, request: &mut Request, subject: Subject) {
        match self.cx.is_remote() {
            true => self.store.name_client(request, subject),
            false => request.client = subject.client(false),
        }
    }

    /// True if a ban or an exemption has answered the request.
    #[inline(never)]
    pub(super) fn apply_rules(&mut self, request: &mut Request, subject: Subject) -> bool {
        if !is_ruled(request) {
            return false;
        }
        let ruling = self.ruling(request, subject);
        override_max(request, &ruling);
        let is_decided = ruling.decides(&request.command);
        if is_decided {
            // Only an exempt check's periods reach the store.
            if request.quotas.is_some() {
                self.store.name_client(request, subject);
            }
            self.obey(request, &ruling);
        }
        is_decided
    }

    /// Answers a check that is banned or exempt. Periods count an exempt one first.
    fn obey(&mut self, request: &mut Request, ruling: &Ruling) {
        self.cx.stamp(request);
        let mut reading = Reading::unused(request.policy(), self.cx.store_time());
        let is_counted =
            |tier| request.quota(tier).is_some() && matches!(request.command, Command::Acquire(..));
        if let Some((ends, id)) = ruling.ban {
            reading.locked_until = if ends == Millis::MAX { reading.at + ENDLESS_BAN } else { ends };
            self.cx.answer(
                request,
                &reading,
                Verdict { source: Source::Rule, refusal: Some(Cause::Ban(id)) },
            );
        } else if request.periods().any(|tier| is_counted(tier) && request.terms(tier).cost > 0) {
            let claim = |(tier, claim): (usize, &Claim)| Claim {
                cost: claim.cost * u64::from(is_counted(tier)),
                ..*claim
            };
            let claims: PerTier<_> = request.command.claims().iter().enumerate().map(claim).collect();
            let mut settlement = Settlement::new(Receipt::empty(claims.len()), claims, Purpose::Correction);
            // The charge and its receipt must name the same period.
            let ends = self.cx.store_time() + Millis(1);
            request.periods().for_each(|tier| settlement.receipt.charges[tier].ends = ends);
            let charge = Request {
                sender: Sender::Exemption,
                reserves: request.reserves,
                ..request.follow_up(Command::Settle(Box::new(settlement)))
            };
            self.visit(RecordId::of(request), |record, cx| record.change(charge, cx));
            self.run();
        } else {
            self.cx.answer(request, &reading, Verdict { source: Source::Rule, refusal: None });
        }
    }

    /// Applies the rules to the waiters again, if a rule has changed or ended since they were last judged.
    pub(super) fn judge_waiters(&mut self) {
        let time = self.cx.store_time();
        let (judged_until, next_end) = (self.cx.rules.judged_until, self.cx.rules.book.next_end(time));
        if time < judged_until {
            // If the store's clock has gone back, a rule that had ended is in force again, and will end again.
            self.cx.rules.judged_until = judged_until.min(next_end);
            return;
        }
        self.cx.rules.judged_until = next_end;
        let lines: Vec<RecordId> = self.cx.lines.iter().map(|(id, _)| *id).collect();
        let decided: Vec<_> = lines
            .into_iter()
            .flat_map(|id| self.visit(id, |record, cx| record.line.as_mut().map(|line| judge_line(line, cx))))
            .flatten()
            .collect();
        decided.into_iter().for_each(|(mut request, ruling)| self.obey(&mut request, &ruling));
        self.cx.timers.set(Timer::Rules, Micros::MAX);
        self.watch_for_waiters();
    }

    /// Waiters are traffic, even while they sleep.
    pub(super) fn watch_for_waiters(&mut self) {
        let cx = &mut self.cx;
        if cx.waiters > 0 && cx.rules.may_change() && !cx.timers.is_set(Timer::Rules) {
            let until_read =
                Some(cx.rules.due.saturating_sub(cx.now.store)).filter(|left| *left > Micros::ZERO);
            let until_end = cx.rules.judged_until.saturating_sub(cx.store_time());
            let until_end = Some(until_end.micros()).filter(|left| *left > Micros::ZERO);
            let pause = until_read.into_iter().chain(until_end).fold(READ_EVERY, Micros::min);
            cx.timers.set(Timer::Rules, cx.now.timers + pause);
        }
    }

    /// For that timer.
    pub(super) fn review_rules(&mut self) {
        if self.cx.waiters > 0 {
            self.cx.rules.refresh(self.cx.now.store);
            self.judge_waiters();
            self.watch_for_waiters();
        }
    }
}

/// A ban or an exemption decides a check, and an override also gives a settlement its `max`.
fn is_ruled(request: &Request) -> bool {
    request.command.is_check() || matches!(request.command, Command::Settle(_))
}

fn rule_on(request: &Request, cx: &mut Context) -> Ruling {
    let (time, book) = (cx.store_time(), &mut cx.rules.book);
    let ruling = if book.is_empty() { Ruling::default() } else { book.rule_on(request, time) };
    for (id, problem) in book.problems.drain(..) {
        cx.events.push(Event::OverrideUnusable {
            rule: format!("{id:012x}"),
            limiter: request.limiter.scope.name.clone(),
            problem,
        });
    }
    ruling
}

fn override_max(request: &mut Request, ruling: &Ruling) {
    for (tier, max) in ruling.max.iter().enumerate() {
        let overage = request.quota(tier).map_or(0, |quota| quota.overage);
        if let Some((claim, max)) = request.command.claims_mut().get_mut(tier).zip(*max) {
            claim.max = max + overage;
        }
    }
}

/// Gives the waiters their present `max`, and removes those whom a rule decides. A try that is on its way stands under the
/// rules that it left with, so its waiter is judged only if that try is refused.
fn judge_line(line: &mut Line, cx: &mut Context) -> Vec<(Request, Ruling)> {
    let mut decided = Vec::new();
    for number in line.waiters.keys().copied().collect::<Vec<_>>() {
        let Waiter { request, asked, queue, .. } = &line.waiters[&number];
        let mut judged = Request { command: asked.clone(), ..request.clone() };
        let ruling = rule_on(&judged, cx);
        override_max(&mut judged, &ruling);
        match ruling.decides(asked) {
            false if judged.command == request.command => {}
            _ if queue.is_none() => cx.rules.judged_until = Millis::ZERO,
            false => line.change_request(number, judged, cx),
            true => decided.extend(line.remove(number, cx).map(|_| (judged, ruling))),
        }
    }
    decided
}

//! Applies the rules to checks and waiters.
//!
//! A check is judged as it comes. If the copy is stale it leaves beside a read, and every reply is held until that has
//! ended. A check that the new copy judges otherwise is then undone, and starts again. So does a waiter.

use super::context::{Context, Timer, Verdict};
use super::line::Line;
use super::rulebook::READ_EVERY;
use super::{Answers, Engine, receive};
use crate::clock::{Micros, Millis};
use crate::command::{Command, OnRefusal, Purpose, Receipt, Reply, Request, Sender, Settlement};
use crate::decision::{Cause, Reading, Source};
use crate::key::{Id, Subject};
use crate::policy::{Claim, PerTier};
use crate::rules::{Case, Key, Ruling, key_of};
use crate::store::{Event, Finished, Outcome};
use std::collections::HashSet;
use std::sync::Arc;

/// The wait that a ban with no end advises.
const ENDLESS_BAN: Millis = Millis(3_600_000);

/// Requests that start again, once what they took is on its way back.
#[derive(Default)]
pub struct Appeals {
    pub held: Vec<Outcome>,
    pub checks: Vec<Request>,
    /// With their numbers and deadlines. One who was about to leave has no deadline, and does not start again.
    waiters: Vec<(Request, u64, Option<Micros>)>,
}

impl<A: Answers + 'static> Engine<A> {
    /// Puts the request under the rules. True if they have answered it. A waiter may be judged again at any time.
    #[inline]
    pub(super) fn is_ruled(&mut self, request: &mut Request, subject: Subject, is_waiter: bool) -> bool {
        let rules = &self.cx.rules;
        (self.cx.now.store >= rules.due || is_waiter || rules.book.may_apply(request))
            && self.judge(request, subject, is_waiter)
    }

    #[inline(never)]
    fn judge(&mut self, request: &mut Request, subject: Subject, is_waiter: bool) -> bool {
        if !request.command.is_check() && !matches!(request.command, Command::Settle(_)) {
            return false;
        }
        self.read_rules();
        let is_in_doubt = self.cx.rules.is_in_doubt && request.command.is_check();
        let may_appeal = is_in_doubt || is_waiter;
        if !may_appeal && !self.cx.rules.book.may_apply(request) {
            return false;
        }
        let needs_key = may_appeal || self.cx.rules.book.needs_key(request);
        self.store.name_client(request, subject);
        let key = needs_key.then(|| key_of(subject, &request.client)).flatten();
        let ruling = rule_on(request, key, &mut self.cx);
        request.case = may_appeal
            .then(|| Arc::new(Case { key, asked: request.command.clone(), ruling: ruling.clone() }));
        set_max(request, &ruling);
        if !ruling.decides(&request.command) {
            return false;
        }
        if !is_in_doubt {
            self.obey(request, &ruling);
        } else if is_waiter {
            self.cx.rules.judged_until = Millis::ZERO;
        } else {
            // The rule is likely to stand, so nothing is taken that would have to be undone.
            request.command = Command::Peek(request.command.claims().into());
        }
        !is_in_doubt
    }

    fn read_rules(&mut self) {
        if let Some(read) = self.cx.rules.refresh(self.cx.now.store) {
            self.send_errand(&read);
        }
    }

    /// Answers a check that is banned or exempt. Periods count an exempt one first.
    fn obey(&mut self, request: &mut Request, ruling: &Ruling) {
        self.cx.stamp(request);
        let mut reading = Reading::unused(request.policy(), self.cx.rules.time(self.cx.now.store));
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
            let settlement =
                Settlement { receipt: Receipt::empty(claims.len()), claims, purpose: Purpose::Correction };
            let charge = Request {
                sender: Sender::Exemption,
                ..request.follow_up(Command::Settle(Box::new(settlement)))
            };
            self.visit(request.id, |record, cx| record.change(charge, cx));
        } else {
            self.cx.answer(request, &reading, Verdict { source: Source::Rule, refusal: None });
        }
    }

    /// Called when replies have been taken in, or the rules have changed.
    pub(super) fn hear_appeals(&mut self) {
        let (cx, rules) = (&self.cx, &self.cx.rules);
        let time = rules.time(cx.now.store);
        if rules.is_in_doubt
            || time < rules.judged_until && cx.appeals.held.is_empty() && cx.appeals.checks.is_empty()
        {
            return;
        }
        if time >= rules.judged_until {
            self.cx.rules.judged_until = rules.book.next_end(time);
            let lines: Vec<Id> = self.cx.lines.iter().map(|(id, _)| *id).collect();
            lines.into_iter().for_each(|id| {
                self.visit(id, |record, cx| {
                    record.line.iter_mut().for_each(|line| overrule_waiters(line, cx))
                })
            });
        }
        let overruled: HashSet<u64> =
            self.cx.appeals.waiters.iter().map(|(waiter, ..)| waiter.ticket).collect();
        for outcome in std::mem::take(&mut self.cx.appeals.held) {
            // Redis has marked what the try found as told, though the try is now nobody's.
            if let (Ok(Reply::Acquire { reading, .. }), request) = (&outcome.result, &outcome.request)
                && request.sender == Sender::Line
                && overruled.contains(&request.ticket)
            {
                self.cx.tell_thresholds(request, reading);
            }
            receive(&mut self.records, outcome.lend(), &mut self.cx);
        }
        for mut check in std::mem::take(&mut self.cx.appeals.checks) {
            if !self.start_again(&mut check) {
                check.case = None;
                self.visit(check.id, |record, cx| record.submit(&mut check, cx));
            }
        }
        for (mut waiter, number, deadline) in std::mem::take(&mut self.cx.appeals.waiters) {
            match deadline.map(|deadline| deadline.saturating_sub(self.cx.now.timers)) {
                None => self.cx.answers.changed(&waiter, false),
                Some(_) if self.start_again(&mut waiter) => {}
                Some(timeout) => self.visit(waiter.id, |record, cx| record.wait(waiter, number, timeout, cx)),
            }
        }
        self.watch_for_waiters();
    }

    /// True if the rules have answered it.
    fn start_again(&mut self, request: &mut Request) -> bool {
        let Some(Case { key, asked, .. }) = request.case.as_deref() else { return false };
        let (key, asked) = (*key, asked.clone());
        (request.command, request.hold) = (asked.clone(), 0);
        let ruling = rule_on(request, key, &mut self.cx);
        set_max(request, &ruling);
        let is_decided = ruling.decides(&asked);
        if is_decided {
            self.obey(request, &ruling)
        } else {
            self.cx.stamp(request)
        }
        request.case = Some(Arc::new(Case { key, asked, ruling }));
        is_decided
    }

    /// Waiters are traffic, even while they sleep.
    pub(super) fn watch_for_waiters(&mut self) {
        let cx = &mut self.cx;
        if cx.waiters > 0 && cx.rules.may_change() && !cx.has_timer(0, Timer::Rules) {
            let until_read =
                Some(cx.rules.due.saturating_sub(cx.now.store)).filter(|left| *left > Micros::ZERO);
            let until_end = cx.rules.judged_until.saturating_sub(cx.rules.time(cx.now.store)).max(Millis(1));
            let pause = until_read.unwrap_or(READ_EVERY).min(READ_EVERY).min(until_end.micros());
            cx.set_timer(0, Timer::Rules, cx.now.timers + pause, 0);
        }
    }

    /// For that timer, and for a change that this process has made.
    pub(super) fn review_rules(&mut self) {
        if self.cx.waiters > 0 {
            self.read_rules();
            self.hear_appeals();
            self.watch_for_waiters();
        }
    }
}

fn rule_on(request: &Request, key: Option<Key>, cx: &mut Context) -> Ruling {
    let (time, book) = (cx.rules.time(cx.now.store), &mut cx.rules.book);
    let ruling = if book.is_empty() { Ruling::default() } else { book.rule_on(request, key, time) };
    for (id, misfit) in book.misfits.drain(..) {
        cx.events.push(Event::Misfit {
            rule: format!("{id:012x}"),
            limiter: request.limiter.scope.name.clone(),
            misfit,
        });
    }
    ruling
}

fn set_max(request: &mut Request, ruling: &Ruling) {
    for (tier, max) in ruling.max.iter().enumerate() {
        let overage = request.quota(tier).map_or(0, |quota| quota.overage);
        if let Some((claim, max)) = request.command.claims_mut().get_mut(tier).zip(*max) {
            claim.max = max + overage;
        }
    }
}

/// Whether the present rules judge it otherwise than it was sent.
fn is_overruled(request: &Request, cx: &mut Context) -> bool {
    request
        .case
        .as_deref()
        .is_some_and(|case| case.ruling.decides(&case.asked) || rule_on(request, case.key, cx) != case.ruling)
}

fn overrule_waiters(line: &mut Line, cx: &mut Context) {
    let overruled = line.waiters.iter().filter(|(_, waiter)| is_overruled(&waiter.request, cx));
    let overruled =
        overruled.map(|(number, waiter)| (*number, (!waiter.is_closing).then_some(waiter.deadline)));
    for (number, deadline) in overruled.collect::<Vec<_>>() {
        let request = line.remove(number, cx);
        cx.appeals.waiters.extend(request.map(|request| (request, number, deadline)));
    }
    line.disown_tries();
}

/// For the reply to a caller's check that has a case. If it is overruled, it gives the request to take the reply as,
/// which nobody waits for. Such an admission is given back.
pub fn appeal(finished: &Finished, cx: &mut Context) -> Option<Request> {
    let request = finished.request;
    if request.sender != Sender::Caller || !is_overruled(request, cx) {
        return None;
    }
    if let Ok(Reply::Acquire { reading, .. }) = finished.outcome {
        cx.tell_thresholds(request, reading);
    }
    cx.appeals.checks.push(request.clone());
    Some(Request { sender: Sender::Engine, case: None, ..request.clone() })
}

/// Admits an exempt check, now that its periods have been charged or could not be.
pub fn admit_exempt(finished: &Finished, settlement: &Settlement, cx: &mut Context) {
    let check = finished.request.follow_up(Command::Acquire(settlement.claims.clone(), OnRefusal::Nothing));
    let mut reading = match finished.outcome {
        Ok(Reply::Settle { reading, .. }) => reading.clone(),
        _ => Reading::unused(check.policy(), cx.now.store.millis()),
    };
    reading.locked_until = Millis::ZERO;
    reading.forget_tiers(check.policy(), |tier| check.quota(tier).is_none());
    cx.answer(&check, &reading, Verdict { source: Source::Rule, refusal: None });
}

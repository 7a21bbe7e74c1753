//! What a caller can do, as the JS layer would do it.

use super::oracle::{Manner, TURN};
use super::process::Answered;
use super::world::World;
use crate::algorithm::period::Quota;
use crate::calendar::{Anchor, Calendar, Zone};
use crate::clock::Micros;
use crate::command::{
    Charge, Command, Limiter, Locking, OnRefusal, Part, Purpose, Receipt, Request, Settlement, WaitPriority,
};
use crate::key::{Subject, digest_of};
use crate::policy::{Claim, PerTier, Tier};
use std::rc::Rc;
use std::sync::Arc;

/// The part of a period's `max` that is overage.
const OVERAGE: u64 = 4;

/// One client of one limiter, in one process.
#[derive(Clone)]
pub struct Caller {
    pub process: usize,
    pub limiter: Arc<Limiter>,
    pub client: Rc<str>,
    /// Whom the tiers with `per` count.
    pub user: Option<u32>,
    pub max: PerTier<u64>,
    /// For `consume`, `Never` is only for a limiter that starts no lock.
    pub locking: Locking,
    pub priority: WaitPriority,
    /// These three matter only to periods.
    pub anchor: Anchor,
    pub reserves: bool,
    pub job: Option<u64>,
}

impl Caller {
    /// The last `max` goes for the tiers after it too.
    pub fn new(limiter: &Arc<Limiter>, client: impl ToString, max: &[u64]) -> Self {
        let max = (0..limiter.scope.policy.tiers.len()).map(|tier| max[tier.min(max.len() - 1)]).collect();
        let (limiter, client) = (limiter.clone(), client.to_string().into());
        let (locking, anchor) = (Locking::AtOnce, Anchor::Instant(TURN.0 as i64));
        Self {
            process: 0,
            limiter,
            client,
            user: None,
            max,
            locking,
            priority: WaitPriority::Normal,
            anchor,
            reserves: false,
            job: None,
        }
    }

    pub fn on(&self, process: usize) -> Self {
        Self { process, ..self.clone() }
    }

    pub fn by(&self, user: u32) -> Self {
        Self { user: Some(user), ..self.clone() }
    }

    /// A hold is always one slot.
    pub fn claims(&self, cost: u64) -> PerTier<Claim> {
        let tiers = self.limiter.scope.policy.tiers.iter().zip(&self.max);
        tiers.map(|(tier, &max)| Claim { cost: if tier.is_concurrent() { 1 } else { cost }, max }).collect()
    }

    pub fn subject(&self) -> Subject<'_> {
        Subject::Text(self.client.as_bytes())
    }

    pub fn request(&self, command: Command) -> Request {
        let scope = &self.limiter.scope;
        let id = scope.identify(self.subject());
        let part = |(place, tier): (usize, &Tier)| {
            let text = format!("={}", self.user.filter(|_| tier.per.is_some())?).into_bytes();
            Some(Part { id: scope.identify_part(id, place, &text), text: text[..].into() })
        };
        let parts: Box<[_]> = scope.policy.tiers.iter().enumerate().map(part).collect();
        let locking = if let Command::Acquire(..) = command { self.locking } else { Locking::Never };
        let parts = parts.iter().any(Option::is_some).then_some(parts);
        let calendar = |period| Calendar::new(period, self.anchor, Zone::default());
        let quota = |tier: &Tier| Some(Quota { calendar: calendar(tier.period?), overage: OVERAGE });
        let quotas: Vec<_> = scope.policy.tiers.iter().map(quota).collect();
        let quotas = quotas.iter().any(Option::is_some).then(|| Arc::new(quotas));
        let client = self.subject().client(false);
        let is_acquire = matches!(command, Command::Acquire(..));
        let reserves = self.reserves && is_acquire && quotas.is_some();
        let has_job = quotas.is_some() && (is_acquire || matches!(command, Command::Settle(_)));
        let job = self.job.filter(|_| has_job).map(|job| digest_of(&job.to_le_bytes()));
        Request {
            client,
            parts,
            quotas,
            locking,
            reserves,
            job,
            ..Request::new(0, self.limiter.clone(), id, command)
        }
    }
}

/// Each returns its command's ticket.
impl World {
    pub fn ask(&mut self, caller: &Caller, command: Command) -> usize {
        self.submit(caller, caller.request(command), Manner::Plain)
    }

    pub fn consume(&mut self, caller: &Caller, cost: u64) -> usize {
        self.ask(caller, Command::Acquire(caller.claims(cost), caller.locking.on_refusal()))
    }

    pub fn wait(&mut self, caller: &Caller, cost: u64, timeout: Micros) -> usize {
        let request = caller.request(Command::Acquire(caller.claims(cost), OnRefusal::Nothing));
        self.submit(caller, request, Manner::Wait(timeout))
    }

    pub fn settle(&mut self, admission: &Answered, cost: u64) -> usize {
        let (caller, check) =
            (self.callers[admission.ticket].clone(), &self.oracle.commands[admission.ticket].request);
        let tiers = check.command.claims().iter().zip(&admission.tiers);
        let charges = tiers.map(|(claim, tier)| Charge { units: claim.cost, ends: tier.ends }).collect();
        let source = admission.source.expect("it was decided");
        let receipt = Receipt { charges, source, serial: admission.serial, is_reserved: check.reserves };
        let settlement = Settlement::new(receipt, caller.claims(cost), Purpose::Correction);
        self.submit(
            &caller,
            caller.request(Command::Settle(Box::new(settlement))),
            Manner::Settles(admission.ticket),
        )
    }

    pub fn release(&mut self, admission: &Answered) -> usize {
        let caller = self.callers[admission.ticket].clone();
        self.submit(
            &caller,
            Request { hold: admission.hold, ..caller.request(Command::Release) },
            Manner::Plain,
        )
    }

    /// Records a cost with no check. It takes no slot.
    pub fn charge(&mut self, caller: &Caller, cost: u64) -> usize {
        let mut claims = caller.claims(cost);
        let tiers = claims.iter_mut().zip(&caller.limiter.scope.policy.tiers);
        tiers.filter(|(_, tier)| tier.is_concurrent()).for_each(|(claim, _)| claim.cost = 0);
        let settlement = Settlement::new(Receipt::empty(claims.len()), claims, Purpose::Charge);
        self.ask(caller, Command::Settle(Box::new(settlement)))
    }

    /// Raises the count of each present period.
    pub fn restore(&mut self, caller: &Caller, count: u64) -> usize {
        let mut claims = caller.claims(count);
        let tiers = claims.iter_mut().zip(&caller.limiter.scope.policy.tiers);
        tiers.filter(|(_, tier)| tier.period.is_none()).for_each(|(claim, _)| claim.cost = 0);
        let settlement = Settlement::new(Receipt::empty(claims.len()), claims, Purpose::Restore);
        self.ask(&Caller { job: None, ..caller.clone() }, Command::Settle(Box::new(settlement)))
    }

    /// A waiter hangs up.
    pub fn leave(&mut self, ticket: usize) {
        self.oracle.left(ticket);
        let request = self.oracle.commands[ticket].request.clone();
        let number = self.oracle.number(ticket) as u64;
        self.call(self.callers[ticket].process, |backend, now| backend.engine.leave(&request, number, now));
    }

    /// A provisional charge is final.
    pub fn confirm(&mut self, ticket: usize, is_failure: bool) {
        self.oracle.commands[ticket].is_failure = is_failure;
        let failure = is_failure.then(|| self.answer(ticket).serial);
        let (caller, mut request) =
            (self.callers[ticket].clone(), self.oracle.commands[ticket].request.clone());
        self.call(caller.process, |backend, now| {
            backend.engine.confirm(&mut request, caller.subject(), failure, now)
        });
    }

    /// It panics if there is none yet.
    pub fn answer(&self, ticket: usize) -> Answered {
        self.oracle.commands[ticket].answer.clone().expect("it is answered")
    }

    /// What each tier has left in Redis, read behind the processes' backs.
    pub fn stored_remaining(&mut self, caller: &Caller) -> Vec<u64> {
        let peek = caller.request(Command::Peek(caller.claims(1)));
        let reading = self.servers.data.read(&peek, self.oracle.time());
        let tiers = reading.tiers(peek.policy(), peek.command.claims());
        tiers.map(|(usage, terms)| reading.unlocked_figures(usage, terms, true).remaining).collect()
    }

    pub fn took(&self, ticket: usize) -> Micros {
        self.answer(ticket).given_at - self.oracle.commands[ticket].asked_at
    }
}

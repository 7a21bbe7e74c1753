//! Invariant 14: a check follows the rules as they were within the second before it began, or since.
//!
//! An operator changes rules in Redis at random. A process that cannot read them keeps the copy that it last read.

use super::callers::Caller;
use super::process::Answer;
use super::world::World;
use crate::clock::{Micros, Millis};
use crate::command::{Command, OnStoreError};
use crate::decision::{Cause, Source};
use crate::key::Subject;
use crate::policy::Policy;
use crate::testing::{leasing, limiter};

const SECOND: Micros = Micros(1_000_000);
const CLIENTS: usize = 4;
const OWN_MAX: u64 = 400;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Effect {
    Ban,
    Exempt,
    Max(u64),
}

/// Each client has one rule at most, with its end on the processes' clock.
type State = [Option<(Effect, Micros)>; CLIENTS];

struct Run {
    world: World,
    callers: Vec<Caller>,
    /// Each with when it began.
    states: Vec<(Micros, State)>,
}

impl Run {
    fn new(seed: u64) -> Self {
        let mut world = World::drawn(seed);
        world.oracle.is_witness = true;
        for process in &mut world.processes {
            process.engine.read_rules_from(["rl:rules:{all}:version".into(), "rl:rules:{all}:list".into()]);
        }
        let exact = ["300d", "300d.sw+lock2s", "1s.tb", "day"]
            .map(|label| limiter(Policy::from_label(label).unwrap(), OnStoreError::Local));
        let limiters = exact.into_iter().chain([leasing("200d")]);
        // A period's `max` here includes its overage.
        let callers =
            limiters.map(|each| Caller::new(&each, 0, &[OWN_MAX + 4 * u64::from(each.scope.has_names)]));
        Self { world, callers: callers.collect(), states: vec![(Micros::ZERO, State::default())] }
    }

    fn change_a_rule(&mut self) {
        let (now, skew, rng) = (self.world.now, self.world.oracle.skew, &mut self.world.rng);
        let mut state = self.states[self.states.len() - 1].1;
        let effect = rng.choice([Effect::Ban, Effect::Exempt, Effect::Max(3), Effect::Max(9000)]).unwrap();
        let ends = if rng.bool() { Micros::MAX } else { now + Micros(rng.u64(..3_000_000)) };
        state[rng.usize(..CLIENTS)] = (rng.u8(..3) > 0).then_some((effect, ends));
        self.states.push((now, state));
        let line = |(client, rule): (usize, &Option<(Effect, Micros)>)| {
            let (effect, ends) = (*rule)?;
            let key = String::from_utf8(Subject::Text(client.to_string().as_bytes()).client(true).to_vec())
                .unwrap();
            let rest = match effect {
                Effect::Ban => r#""type":"ban""#.to_owned(),
                Effect::Exempt => r#""type":"exempt","limiter":"test""#.to_owned(),
                Effect::Max(max) => format!(r#""type":"override","limiter":"test","max":{max}"#),
            };
            let ends = if ends == Micros::MAX { Millis::ZERO } else { ends.millis() + skew };
            Some(format!("0\t{client}\t{}\t0\t{{\"key\":\"{key}\",{rest}}}\n", ends.0))
        };
        let lines: String = state.iter().enumerate().filter_map(line).collect();
        let version = if lines.is_empty() { String::new() } else { self.states.len().to_string() };
        self.world.servers.rules = (version, lines);
    }

    /// Each process has spells of silence, after which its copy is stale.
    fn run_for(&mut self, span: Micros, with_faults: bool) {
        let end = self.world.now + span;
        while self.world.now < end {
            let (now, world) = (self.world.now, &mut self.world);
            let process = world.rng.usize(..world.processes.len());
            let is_silent = (now.0 / 1_300_000 + process as u64).is_multiple_of(3);
            if now >= world.processes[process].stalled_until && !is_silent {
                let mut caller = world.rng.choice(&self.callers).unwrap().on(process);
                caller.client = world.rng.usize(..CLIENTS).to_string().into();
                for _ in 0..world.rng.choice([1, 1, 2, 12]).unwrap() {
                    let timeout = Micros(world.rng.u64(..2_500_000));
                    match world.rng.u8(..10) {
                        0 => world.ask(&caller, Command::Peek(caller.claims(1))),
                        1 if process > 0 => world.wait(&caller, 1, timeout),
                        _ => world.consume(&caller, 1),
                    };
                }
            }
            let pause = Micros(world.rng.u64(..16_000));
            world.run_for(pause);
            match world.rng.u8(..60) {
                0 => self.change_a_rule(),
                1 | 2 if with_faults => world.draw_fault(true),
                _ => {}
            }
        }
    }

    /// The oldest time whose rules the process may have gone by at `time`.
    fn oldest_copy(
        &self,
        reads: &[(Micros, Micros, bool, bool)],
        time: Micros,
        answered_at: Micros,
    ) -> Micros {
        let (mut copied_at, mut is_behind, mut has_failed) = (Micros::ZERO, false, false);
        for (place, &(sent, ended, is_list, succeeded)) in
            reads.iter().enumerate().filter(|(_, read)| read.0 <= answered_at)
        {
            is_behind = if is_list { !succeeded } else { is_behind };
            let is_whole = succeeded && !is_behind && reads.get(place + 1).is_none_or(|next| !next.2);
            if is_whole && ended <= time {
                (copied_at, has_failed) = (sent, false);
            }
            has_failed |= !succeeded || is_behind;
        }
        // A read that takes over a second is as fresh as any can be.
        let slowest =
            reads.iter().filter(|read| read.0 <= time && read.1 >= time - SECOND).map(|read| read.0).min();
        if has_failed { copied_at.min(time - SECOND) } else { slowest.unwrap_or(time).min(time - SECOND) }
    }

    fn judge(&self, reads: &[(Micros, Micros, bool, bool)], answer: &Answer) {
        let (caller, record) =
            (&self.world.callers[answer.ticket], &self.world.oracle.records[answer.ticket]);
        // A waiter is judged again and again. What counts is its last try, which may have taken a whole timeout.
        let stalled_for = self.world.processes[caller.process].stalled_for;
        let began =
            record.asked_at.max(answer.given_at - self.world.settings.timing.timeout * 3 - stalled_for);
        let (from, slack) = (self.oldest_copy(reads, began, answer.given_at), self.slack(stalled_for));
        let given = match (answer.source, answer.cause) {
            (_, Some(Cause::Ban(_))) => Effect::Ban,
            (Some(Source::Rule), _) => Effect::Exempt,
            _ => Effect::Max(answer.tiers[0].limit),
        };
        let first = self.states.partition_point(|(since, _)| *since <= from) - 1;
        let is_right = self.states[first..].iter().take_while(|(since, _)| *since <= answer.given_at).any(
            |(_, state)| {
                let (effect, ends) =
                    state[caller.client.parse::<usize>().unwrap()].unwrap_or((given, Micros::ZERO));
                given == effect && began < ends.saturating_add(slack) && ends > Micros::ZERO
                    || given == Effect::Max(OWN_MAX) && answer.given_at + slack >= ends
            },
        );
        let ago = |time: Micros| (answer.given_at - time).0;
        assert!(
            is_right,
            "invariant 14: {answer:?} of process {}, client {}, asked {} µs before, follows none of {:?}",
            caller.process,
            caller.client,
            ago(record.asked_at),
            &self.states[first..]
        );
    }

    /// A process learns Redis's clock from a reply, which took time to come.
    fn slack(&self, stalled_for: Micros) -> Micros {
        self.world.settings.timing.timeout + stalled_for + Micros(3000)
    }

    /// With no faults, all that an overruled check took has gone back, and only periods have counted an exempt one.
    fn balance(&mut self) {
        for caller in self
            .callers
            .clone()
            .iter()
            .filter(|caller| caller.limiter.scope.policy.tiers[0].window > Millis(1000))
        {
            for client in 0..CLIENTS {
                let caller = Caller {
                    client: client.to_string().into(),
                    max: [1_000_000][..].into(),
                    ..caller.clone()
                };
                let id = caller.request(Command::Renew).id;
                let is_charged = |answer: &&Answer| {
                    answer.yes && (answer.source != Some(Source::Rule) || caller.limiter.scope.has_names)
                };
                let checks = self.world.oracle.records.iter().filter(|record| record.request.id == id);
                let checks = checks.filter(|record| matches!(record.request.command, Command::Acquire(..)));
                let admitted =
                    checks.filter_map(|record| record.answer.as_ref()).filter(is_charged).count() as u64;
                let label = caller.limiter.scope.policy.label();
                // The day of `Caller` turns during the run.
                let stored = 1_000_000 - self.world.stored_remaining(&caller)[0];
                let is_right = stored == admitted || caller.limiter.scope.has_names && stored < admitted;
                assert!(
                    is_right,
                    "invariant 12: {label} counts {stored} for client {client}, who had {admitted}"
                );
            }
        }
    }
}

#[test]
fn checks_follow_the_rules_within_a_second() {
    let setting = |name: &str| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let (first, mut ruled) = (setting("SIM_SEED").unwrap_or(0), 0);
    for seed in first..first + setting("SIM_SEEDS").unwrap_or(30) {
        let (mut run, with_faults) = (Run::new(seed), seed % 4 > 0);
        run.run_for(Micros(10_000_000), with_faults);
        let recovered = run.world.heal();
        run.run_for(recovered + SECOND - run.world.now, false);
        run.world.run_for(SECOND * 4);
        run.world.finish();
        for process in 0..run.world.processes.len() {
            let reads: Vec<_> = run.world.oracle.reads_of(process).collect();
            let versions: Vec<_> = reads.iter().filter(|read| !read.2).collect();
            let is_paced = |pair: &[&(Micros, Micros, bool, bool)]| pair[1].0 - pair[0].0 >= SECOND / 2;
            assert!(with_faults || versions.windows(2).all(is_paced), "the version is read too often");
            for answer in &run.world.processes[process].answers {
                run.judge(&reads, answer);
                ruled += usize::from(answer.source == Some(Source::Rule));
            }
        }
        if !with_faults && run.world.outages == 0 {
            run.balance();
        }
    }
    assert!(ruled > 0);
}

//! The way between the processes and the ledger. It is slow, or down, or the ledger commits and its reply is lost.

use super::postgres::LedgerTables;
use super::world::World;
use crate::clock::Micros;
use crate::ledger::{LedgerBatch, LedgerReply, LedgerSettings};

/// No write takes longer to be answered or given up.
pub const LONGEST_WRITE: Micros = Micros(3_000_000);
pub const USUAL_WRITE: Micros = Micros(30_000);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum LedgerCondition {
    #[default]
    Well,
    Slow,
    Down,
    /// It commits, perhaps long after the process has given up.
    LosesReplies,
}

enum Leg {
    /// With whether the process will get the reply.
    Arrival(LedgerBatch, bool),
    Answer(Option<LedgerReply>),
}

#[derive(Default)]
pub struct ModelledLedger {
    pub tables: LedgerTables,
    pub condition: LedgerCondition,
    /// Each with when it happens, and its process.
    legs: Vec<(Micros, usize, Leg)>,
}

pub fn ledger_settings() -> LedgerSettings {
    LedgerSettings { prefix: "rl".into(), hash_keys: false }
}

impl World {
    pub fn add_ledger(&mut self) {
        (self.ledger, self.oracle.has_ledger) = (Some(ModelledLedger::default()), true);
        self.processes.iter_mut().for_each(|process| process.backend.engine.keep_ledger(ledger_settings()));
    }

    /// For an `Event::LedgerDue`.
    pub fn send_to_ledger(&mut self, process: usize) {
        let batch = self.processes[process].backend.engine.ledger_batch().expect("one is due").clone();
        let ledger = self.ledger.as_mut().expect("there is one");
        let mut within = |span: Micros| self.now + Micros(self.rng.u64(1..span.0));
        let longest = if ledger.condition == LedgerCondition::Well { USUAL_WRITE } else { LONGEST_WRITE };
        let is_answered = matches!(ledger.condition, LedgerCondition::Well | LedgerCondition::Slow);
        if ledger.condition != LedgerCondition::Down {
            ledger.legs.push((within(longest), process, Leg::Arrival(batch, is_answered)));
        }
        if !is_answered {
            ledger.legs.push((within(LONGEST_WRITE / 4), process, Leg::Answer(None)));
        }
        if ledger.condition != LedgerCondition::Well {
            self.oracle.ledger_delayed_until = self.now + LONGEST_WRITE;
        }
    }

    /// When the next thing happens on the way, and its place. A process that is stalled takes its answer later.
    pub fn next_ledger_leg(&self) -> Option<(Micros, usize)> {
        let due = |(place, (at, process, leg)): (usize, &(Micros, usize, Leg))| match leg {
            Leg::Arrival(..) => (*at, place),
            Leg::Answer(_) => (self.processes[*process].stalled_until.max(*at), place),
        };
        self.ledger.as_ref()?.legs.iter().enumerate().map(due).min()
    }

    pub fn take_ledger_leg(&mut self, place: usize) {
        let ledger = self.ledger.as_mut().expect("there is one");
        match ledger.legs.remove(place) {
            (_, process, Leg::Arrival(batch, is_answered)) => {
                let reply = ledger.tables.record(&batch);
                let shown = reply.periods.clone();
                ledger.legs.extend(is_answered.then_some((self.now, process, Leg::Answer(Some(reply)))));
                self.note_batch(process, &batch, &shown);
            }
            (_, process, Leg::Answer(reply)) => self.call(process, |backend, now| {
                backend.engine.ledger_answered(reply, now);
                backend.exchange(now);
            }),
        }
    }
}

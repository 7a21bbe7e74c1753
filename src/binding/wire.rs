//! Operations and answers as numbers in arrays that both sides share. ts/wire.ts is the other end.
//!
//! An operation: ticket, limiter, action, form of the key, its length, amount, resets, then one number for
//! each tier. The first number of either array says how many follow. Keys lie end to end in an array of UTF-16 units.
//!
//! An answer: ticket, source * 2 + allowed, and for a decision the time, the tightest figures and, where
//! there are several tiers, each tier's.

use crate::address::Address;
use crate::clock::Millis;
use crate::decision::{Figures, NEVER};
use crate::engine::{Answers, Origin, Source};
use crate::key::{Subject, append_wtf8};
use crate::policy::PerTier;
use crate::store::{Action, Limiter, Op};
use slab::Slab;
use std::sync::Arc;

const HEAD: usize = 7;
/// A refund of a charge that was made in this process during an outage.
const LOCAL_REFUND: u8 = 5;

pub struct Reader<'a> {
    pub numbers: &'a [f64],
    pub text: &'a [u16],
}

impl Reader<'_> {
    /// `None` at the end, or for numbers that are no operation.
    #[inline]
    pub fn next<'k>(
        &mut self,
        limiters: &Slab<Arc<Limiter>>,
        key: &'k mut Vec<u8>,
    ) -> Option<(Op, Subject<'k>, Origin)> {
        let (&[ticket, limiter, code, form, length, amount, resets], rest) =
            self.numbers.split_first_chunk::<HEAD>()?;
        let limiter = limiters.get(limiter as usize)?.clone();
        let (per_tier, rest) = rest.split_at_checked(limiter.scope.policy.tiers.len())?;
        let (units, text) = self.text.split_at_checked(length as usize)?;
        (self.numbers, self.text) = (rest, text);
        key.clear();
        append_wtf8(key, units);
        let subject = match form as u8 {
            0 => Subject::Text(key),
            1 => Subject::Address(Address::parse(key, limiter.ipv6_subnet)),
            _ => Subject::Stored(key),
        };
        let actions =
            [Action::Consume, Action::Peek, Action::Block, Action::Refund, Action::Reset, Action::Refund];
        let per_tier = match per_tier {
            [only] => PerTier::from_buf_and_len([*only as i64 as u64, 0], 1),
            _ => limiter.places.iter().map(|&place| per_tier[place] as u64).collect(),
        };
        let op = Op {
            ticket: ticket as u32,
            id: limiter.scope.identify(subject),
            limiter,
            action: *actions.get(code as usize)?,
            amount: amount as u64,
            per_tier,
        };
        Some((op, subject, Origin { resets: resets as u64, local: code as u8 == LOCAL_REFUND }))
    }
}

/// Answers that JS has not taken yet.
#[derive(Default)]
pub struct Writer {
    numbers: Vec<f64>,
    /// Where each answer ends, so that none is handed over in part.
    ends: std::collections::VecDeque<usize>,
    taken: usize,
}

#[inline]
fn numbers(figures: Figures) -> [f64; 4] {
    let wait = if figures.wait == NEVER { f64::INFINITY } else { figures.wait as i64 as f64 };
    [figures.limit as i64 as f64, figures.remaining as i64 as f64, figures.reset as i64 as f64, wait]
}

fn status(yes: bool, source: Source) -> f64 {
    f64::from(source as u8 * 2 + u8::from(yes))
}

impl Answers for Writer {
    #[inline]
    fn decided(
        &mut self,
        op: &Op,
        allowed: bool,
        source: Source,
        at: Millis,
        mut tiers: impl Iterator<Item = Figures>,
    ) {
        let head = [op.ticket.into(), status(allowed, source), at as i64 as f64];
        if op.per_tier.len() == 1 {
            let [limit, remaining, reset, wait] = numbers(tiers.next().unwrap_or_default());
            self.numbers.extend_from_slice(&[head[0], head[1], head[2], limit, remaining, reset, wait]);
        } else {
            self.numbers.extend(head);
            let start = self.numbers.len();
            self.numbers.resize(start + 4 * (1 + op.per_tier.len()), 0.0);
            let (slots, _) = self.numbers[start..].as_chunks_mut::<4>();
            let placed = tiers.zip(&op.limiter.places).map(|(tier, place)| {
                slots[1 + place] = numbers(tier);
                tier
            });
            slots[0] = numbers(placed.reduce(Figures::tighter).unwrap_or_default());
        }
        self.ends.push_back(self.numbers.len());
    }

    fn changed(&mut self, op: &Op, changed: bool, source: Source) {
        self.numbers.extend_from_slice(&[op.ticket.into(), status(changed, source)]);
        self.ends.push_back(self.numbers.len());
    }
}

impl Writer {
    /// Moves as many whole answers as fit into `out`, and returns how many numbers that is.
    #[inline]
    pub fn take(&mut self, out: &mut [f64]) -> usize {
        let whole = self.ends.partition_point(|end| end - self.taken <= out.len());
        let Some(end) = self.ends.drain(..whole).next_back() else { return 0 };
        let count = end - self.taken;
        out[..count].copy_from_slice(&self.numbers[self.taken..end]);
        self.taken = end;
        if self.ends.is_empty() {
            self.numbers.clear();
            self.taken = 0;
        }
        count
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }
}

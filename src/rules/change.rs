//! One change of the rules: who did what to which rule, and when.

use super::line::{Author, RuleLine};
use crate::clock::{Micros, Millis};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RuleAction {
    Added,
    Replaced,
    Lifted,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuleChange {
    /// On the store's clock, but always later than the store's previous change.
    pub at: Micros,
    pub action: RuleAction,
    /// Only a lift has one. The author of any other change is that of its line.
    pub lifter: Author,
    /// The new rule, or the one that was lifted.
    pub line: RuleLine,
}

impl RuleChange {
    pub fn addition(at: Micros, line: RuleLine, replaces_one: bool) -> Self {
        let action = if replaces_one { RuleAction::Replaced } else { RuleAction::Added };
        Self { at, action, lifter: None, line }
    }

    pub fn lift(at: Micros, line: RuleLine, lifter: Author) -> Self {
        Self { at, action: RuleAction::Lifted, lifter, line }
    }

    pub fn is_lift(&self) -> bool {
        self.action == RuleAction::Lifted
    }

    pub fn author(&self) -> &Author {
        if self.is_lift() { &self.lifter } else { &self.line.author }
    }

    pub fn in_force(&self, now: Millis) -> Option<&RuleLine> {
        (!self.is_lift() && self.line.ends > now).then_some(&self.line)
    }

    /// For two changes of one slot. An id is added only once, so its lift is the later change whatever the clocks said.
    pub(super) fn follows(&self, other: &Self) -> bool {
        if self.line.id() == other.line.id() {
            return self.is_lift() && !other.is_lift();
        }
        (self.at, self.line.id()) > (other.at, other.line.id())
    }

    /// A change that was worked out from format 3's list has no author, and may not know that it replaced a rule. This takes
    /// both from another record of the same change. False if that adds nothing.
    pub(super) fn fill_in(&mut self, other: &Self) -> bool {
        if self == other || (self.line.id(), self.is_lift()) != (other.line.id(), other.is_lift()) {
            return false;
        }
        let before = self.clone();
        self.lifter = self.lifter.take().or_else(|| other.lifter.clone());
        self.line.author = self.line.author.take().or_else(|| other.line.author.clone());
        if other.action == RuleAction::Replaced {
            self.action = other.action;
        }
        *self != before
    }
}

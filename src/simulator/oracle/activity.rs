//! Activity's stored totals never exceed what was decided, and they equal it unless a fault has lost some.

use super::{Asked, Oracle};
use serde_json::Value;
use std::collections::BTreeMap;

impl Oracle {
    /// `report` is of the whole run, and was read after every process had flushed.
    pub fn judge_activity(&self, report: &Value) {
        let mut decided = BTreeMap::<&str, [u64; 2]>::new();
        for Asked { request, answer, .. } in self.commands.iter().filter(|command| command.is_acquire()) {
            if let Some(answer) = answer.as_ref().filter(|answer| answer.source.is_some()) {
                decided.entry(&request.limiter.scope.name.text).or_default()[usize::from(!answer.yes)] += 1;
            }
        }
        let may_lack = self.may_lack_activity || self.processes.iter().any(|process| process.is_dead);
        for (name, decided) in decided {
            let mut limiters = report["limiters"].as_array().expect("it is a report").iter();
            let limiter = limiters.find(|limiter| limiter["limiter"] == name).unwrap_or(&Value::Null);
            let stored = ["admitted", "refused"].map(|total| limiter[total].as_u64().unwrap_or(0));
            let is_right =
                stored == decided || may_lack && stored[0] <= decided[0] && stored[1] <= decided[1];
            require!(19, is_right, "activity has {stored:?} for {name}, which decided {decided:?}");
        }
    }
}

//! Prints what became of one key, for whoever must explain a broken invariant.

use super::Oracle;
use crate::clock::Micros;
use crate::command::{Command, Request};

/// A seed that is run again by itself prints all.
const LINES_PRINTED: usize = 200;

fn summary(request: &Request) -> String {
    let part =
        request.parts.iter().flatten().flatten().next().map(|part| String::from_utf8_lossy(&part.text));
    let detail = match &request.command {
        Command::Acquire(claims, on_refusal) => format!("Acquire {} {on_refusal:?}", claims[0].cost),
        Command::Peek(claims) => format!("Peek {}", claims[0].cost),
        command => format!("{command:?}"),
    };
    format!("{detail} {} hold {:x}", part.unwrap_or_default(), request.hold)
}

impl Oracle {
    /// The latest commands and jobs of the key that was last judged. Times are in microseconds from `start`.
    pub fn print_history(&self, start: Micros) {
        let mut lines = Vec::new();
        for (ticket, record) in
            self.records.iter().enumerate().filter(|(_, record)| record.request.id == self.focus)
        {
            let (request, process) = (&record.request, record.process);
            let asked =
                format!("asks {ticket}: {} {:?} {:?}", summary(request), record.kind, request.locking);
            lines.push((record.asked_at, 0, process, asked));
            lines.extend(record.answer.iter().map(|answer| {
                let left: Vec<_> = answer.tiers.iter().map(|tier| tier.remaining).collect();
                let (yes, source, cause, wait) = (answer.yes, answer.source, answer.cause, answer.wait().0);
                (
                    answer.given_at,
                    2,
                    process,
                    format!("answers {ticket}: {yes} {source:?} {cause:?}, {left:?} left, wait {wait}"),
                )
            }));
        }
        for (number, job) in self.jobs.iter().enumerate().filter(|(_, job)| job.request.id == self.focus) {
            let submitted = format!("submits job {number} for {:?}: {}", job.command, summary(&job.request));
            lines.push((job.submitted_at, 3, job.process, submitted));
            let run = job.run.as_ref().map(|run| {
                let used: Vec<_> = run.meters.iter().map(|meter| meter.used(run.at)).collect();
                let (at, lock) = (
                    (run.at - self.skew).micros().saturating_sub(start).0,
                    run.locked_until.saturating_sub(run.at).0,
                );
                format!("ran at {at}: {}, {used:?} used, lock {lock}, share {}", run.yes, run.units)
            });
            let finished = format!("job {number} is {:?}, {}", job.outcome, run.unwrap_or_default());
            lines.push((job.finished_at.min(self.now), 1, job.process, finished));
        }
        lines.sort_by_key(|line| (line.0, line.1));
        let printed = if std::env::var("SIM_SEED").is_ok() { lines.len() } else { LINES_PRINTED };
        for (at, _, process, line) in &lines[lines.len().saturating_sub(printed)..] {
            eprintln!("{:>10} µs  process {process} {line}", (*at - start).0);
        }
    }
}

//! What an engine would make of a checkpoint.

use narrowcast_jobs::{Engine, Status, Verdict};

/// The width of the column of engines' names.
const NAME_WIDTH: usize = 14;

/// A line with the engine's status and the splits that it loads, then a line for each reason.
pub(super) fn verdict_lines(verdict: &Verdict) -> Vec<String> {
    let status = match verdict.status {
        Status::Loads => "loads",
        Status::Caveat => "loads, with a caveat",
        Status::Unverified => "unverified",
        Status::Misreads => "ANSWERS WRONGLY",
        _ => "does not load",
    };
    let mut summary = format!("{:<NAME_WIDTH$}{status}", verdict.engine);
    for (label, sizes) in [("tp", &verdict.tp), ("by a fallback at tp", &verdict.tp_by_fallback), ("ep", &verdict.ep)] {
        if verdict.engine != Engine::Transformers && !sizes.is_empty() {
            let numbers: Vec<String> = sizes.iter().map(usize::to_string).collect();
            summary += &format!("; {label} {}", numbers.join(", "));
        }
    }
    let mut lines = vec![summary];
    lines.extend(verdict.reasons.iter().map(|reason| format!("{:NAME_WIDTH$}{reason}", "")));
    lines
}

//! What an engine would make of a checkpoint.

use narrowcast_jobs::{Engine, GpuVerdict, KernelReport, Status, Verdict};

/// The width of the column of engines' names.
const NAME_WIDTH: usize = 14;

/// A line with the engine's status and the splits that it loads, then its reasons, its kernels and the other GPUs.
pub(super) fn verdict_lines(verdict: &Verdict) -> Vec<String> {
    let mut summary = format!("{:<NAME_WIDTH$}{}", verdict.engine, outcome(verdict.status));
    for (label, sizes) in [("tp", &verdict.tp), ("by a fallback at tp", &verdict.tp_by_fallback), ("ep", &verdict.ep)] {
        if verdict.engine != Engine::Transformers && !sizes.is_empty() {
            let numbers: Vec<String> = sizes.iter().map(usize::to_string).collect();
            summary += &format!("; {label} {}", numbers.join(", "));
        }
    }
    let mut details = verdict.reasons.clone();
    if let Some(generation) = verdict.generation.filter(|_| verdict.status.is_usable()) {
        details.extend(
            verdict.kernels.iter().filter_map(kernel).map(|line| format!("on {}, {line}", generation.typical_gpu())),
        );
    }
    details.extend(other_gpus(verdict));
    [summary].into_iter().chain(details.iter().map(|detail| format!("{:NAME_WIDTH$}{detail}", ""))).collect()
}

/// How some layers are run, if that is known.
pub(super) fn kernel(report: &KernelReport) -> Option<String> {
    let layers = if report.experts { "experts" } else { "linear layers" };
    let inputs =
        report.inputs.as_ref().map_or("unrounded inputs".to_owned(), |rounding| format!("inputs in {rounding}"));
    Some(format!("{} {layers} run in {}, with {inputs}", report.format, report.kernel.as_ref()?))
}

fn outcome(status: Status) -> &'static str {
    match status {
        Status::Loads => "loads",
        Status::Caveat => "loads, with a caveat",
        Status::Unverified => "unverified",
        Status::Misreads => "ANSWERS WRONGLY",
        _ => "does not load",
    }
}

/// The GPUs on which the verdict holds, and then a line for each other outcome.
fn other_gpus(verdict: &Verdict) -> Vec<String> {
    if verdict.gpus.iter().all(|gpu| !gpu.status.is_usable()) {
        return Vec::new();
    }
    let mut groups: Vec<(String, Vec<&str>)> = vec![("the same verdict".to_owned(), Vec::new())];
    for gpu in &verdict.gpus {
        let difference = difference(verdict, gpu).unwrap_or_else(|| groups[0].0.clone());
        match groups.iter_mut().find(|(known, _)| *known == difference) {
            Some((_, names)) => names.push(&gpu.gpu),
            None => groups.push((difference, vec![&gpu.gpu])),
        }
    }
    groups.retain(|(_, names)| !names.is_empty());
    groups.into_iter().map(|(difference, names)| format!("on {}: {difference}", names.join(", "))).collect()
}

/// `None` if it has the verdict's status and flags.
fn difference(verdict: &Verdict, gpu: &GpuVerdict) -> Option<String> {
    if gpu.status == verdict.status && gpu.flags == verdict.flags {
        return None;
    }
    let own_prefix = format!("on {}, ", gpu.gpu);
    let reason = gpu.reasons.iter().find(|reason| !verdict.reasons.contains(reason));
    let mut text = outcome(gpu.status).to_owned();
    if let Some(reason) = reason {
        text += &format!(": {}", reason.strip_prefix(&own_prefix).unwrap_or(reason));
    }
    let dropped: Vec<_> = verdict.flags.iter().filter(|flag| !gpu.flags.contains(flag)).cloned().collect();
    if gpu.status.is_usable() && !dropped.is_empty() {
        text += &format!("; leave out {}", dropped.join(" "));
    }
    Some(text)
}

use narrowcast_jobs::{Balance, CalibrationRecord, ConvertReport, Engine, Outcome, PartReport, Status, Verdict};

use super::{count, device, files, paragraphs, section, size, table};

pub fn convert(report: &ConvertReport) -> String {
    if let Some(PartReport { part, shards, .. }) =
        report.part.as_ref().filter(|_| report.outcome == Outcome::PartWritten)
    {
        return format!(
            "Wrote part {part} of {} in {:.1} s: {} of {}, {} from an earlier run\n  The folder loads once every part has run, and then `narrowcast finish`",
            report.output,
            report.seconds,
            shards.len(),
            count(report.shards, "shard"),
            report.reused_shards
        );
    }
    let worst =
        report.worst_tensors.iter().map(|tensor| format!("{:5.2}%  {}", 100.0 * tensor.relative_error, tensor.name));
    let fallbacks = report.fallbacks.iter().map(|fallback| {
        format!("{} {} (such as {})", count(fallback.count, "tensor"), fallback.reason, fallback.examples[0])
    });
    let [removed, renamed] = files::replaced(
        &report.output,
        report.outcome != Outcome::Planned,
        &report.removed_files,
        &report.renamed_files,
    );
    paragraphs([
        Some(heading(report)),
        Some(groups(report)),
        section("Calibration", report.calibration.iter().flat_map(calibration).chain(report.device.iter().map(device))),
        section("The busiest rank's load over the mean", report.balance.iter().flat_map(balance)),
        section("Largest relative errors", worst),
        section("Fallbacks", fallbacks),
        section("Assumed", report.assumptions.clone()),
        files::copied(&report.copied_files),
        files::skipped(&report.skipped_files),
        section("Written without the source's local paths", report.files_without_local_paths.clone()),
        removed,
        renamed,
        section("Engines", report.engines.iter().flat_map(|engine| verdict(&engine.verdict))),
        section("Serve it", report.engines.iter().filter_map(|engine| engine.command.clone())),
    ])
}

/// What goes to stderr, with `--json` too.
pub fn warnings(report: &ConvertReport) -> Vec<String> {
    let chosen = report.recipe.engine.unwrap_or(Engine::Vllm);
    let verdicts = report.engines.iter().map(|engine| &engine.verdict);
    let alarms = verdicts.filter_map(|Verdict { engine, status, reasons, .. }| match status {
        Status::Caveat | Status::Unverified
            if *engine == chosen || (*status == Status::Caveat && *engine != Engine::Transformers) =>
        {
            Some(format!("{engine}: {}", reasons.join("; ")))
        }
        _ => None,
    });
    report.warnings.iter().cloned().chain(alarms).collect()
}

fn heading(report: &ConvertReport) -> String {
    let ConvertReport { source, output, spelling, .. } = report;
    let action = match report.outcome {
        Outcome::Planned => format!("Dry run: {source} would become {output}"),
        Outcome::UpToDate => format!("{output} already holds this conversion of {source}"),
        _ => format!("Converted {source} to {output} in {:.1} s", report.seconds),
    };
    let mut text = format!(
        "{action}\n  {} -> {} in {}; {:.1}% of the source's bytes quantized\n  family {}, spelling {spelling}",
        size(report.source_bytes),
        size(report.weight_bytes),
        count(report.shards, "shard"),
        100.0 * report.quantized_share,
        report.family.as_deref().unwrap_or("unknown"),
    );
    text.extend(report.recipe.layout.map(|layout| format!(", layout {layout}")));
    match (report.outcome, report.changed_values) {
        (Outcome::Planned, _) => text += &format!("; at most {} of memory", size(report.memory_bytes)),
        (_, Some(0)) => text += "; every value is the source's, exactly",
        (_, changed) => {
            text += &format!("; {} rounded by the {} kernels", count(changed.unwrap_or(0), "value"), report.kernels)
        }
    }
    if report.outcome == Outcome::Planned && report.calibration.is_some() {
        text += &format!(" and {} of scratch space", size(report.scratch_bytes));
    }
    if report.reused_layers > 0 {
        text += &format!("\n  resumed: {} had already been calibrated", count(report.reused_layers, "layer"));
    }
    if report.outcome == Outcome::Written && report.reused_shards > 0 {
        text += &format!("\n  resumed: {} had already been written", count(report.reused_shards, "shard"));
    }
    text
}

fn calibration(record: &CalibrationRecord) -> Vec<String> {
    let mut data =
        format!("{} in {}, from {}", count(record.tokens, "token"), count(record.sequences, "sequence"), record.data);
    for (number, noun, fate) in [
        (record.cut_records, "record", "cut"),
        (record.plain_chats, "chat", "read as plain text"),
        (record.folds, "fold", "made"),
    ] {
        if number > 0 {
            data += &format!("; {} {fate}", count(number, noun));
        }
    }
    let experts = record.expert_tokens.map(|[fewest, median, most]| {
        format!("tokens for each expert: from {fewest} to {most}, with a median of {median}")
    });
    let proof = record.held_out.as_ref().map(|held| {
        format!(
            "on {} held out: mean KL {:.5} and top-1 {:.1}%, where plain rounding gives {:.5} and {:.1}%",
            count(held.tokens, "token"),
            held.mean_kl,
            100.0 * held.top1,
            held.rtn_mean_kl,
            100.0 * held.rtn_top1
        )
    });
    let rejected = record.held_out.as_ref().filter(|held| held.rejected);
    let rejected =
        rejected.map(|_| "that is worse by more than its error bar, so the output is plainly rounded".to_owned());
    [Some(data), experts, proof, rejected].into_iter().flatten().collect()
}

fn balance(balance: &Balance) -> [String; 2] {
    [("in order", balance.before), ("as placed", balance.after)]
        .map(|(name, [mean, worst])| format!("{name:11}{mean:.3} in a mean layer, {worst:.3} in the worst"))
}

fn groups(report: &ConvertReport) -> String {
    let mut rows: Vec<([&String; 2], [u64; 2])> = Vec::new();
    for role in &report.roles {
        match rows.iter_mut().find(|(key, _)| *key == [&role.group, &role.format]) {
            Some((_, [tensors, bytes])) => (*tensors, *bytes) = (*tensors + role.tensors, *bytes + role.bytes),
            None => rows.push(([&role.group, &role.format], [role.tensors, role.bytes])),
        }
    }
    let cells = rows
        .into_iter()
        .map(|([group, format], [tensors, bytes])| [group.clone(), format.clone(), tensors.to_string(), size(bytes)]);
    table(["role", "format", ">tensors", ">size"], cells)
}

pub(super) fn verdict(verdict: &Verdict) -> Vec<String> {
    let status = match verdict.status {
        Status::Loads => "loads",
        Status::Caveat => "loads, with a caveat",
        Status::Unverified => "unverified",
        Status::Misreads => "ANSWERS WRONGLY",
        _ => "does not load",
    };
    let mut line = format!("{:<14}{status}", verdict.engine);
    for (label, sizes) in [("tp", &verdict.tp), ("by a fallback at tp", &verdict.tp_by_fallback), ("ep", &verdict.ep)] {
        if verdict.engine != Engine::Transformers && !sizes.is_empty() {
            line += &format!("; {label} {}", sizes.iter().map(usize::to_string).collect::<Vec<_>>().join(", "));
        }
    }
    [line].into_iter().chain(verdict.reasons.iter().map(|reason| format!("{:14}{reason}", ""))).collect()
}

//! The report of `convert`, `repack` and `place`.

use narrowcast_jobs::{
    Balance, CalibrationRecord, ConvertReport, Engine, Outcome, PartReport, PlaceReport, Status, Verdict,
};

use super::table::{Column, Table};
use super::text::{activations, count, device, paragraphs, section, size};
use super::{engines, files};

/// No other engine follows a map of experts.
const BALANCE_IN_SGLANG: &str = "The busiest rank's load over the mean, in SGLang";

pub fn convert(report: &ConvertReport) -> String {
    if let Some(part) = &report.part
        && report.outcome == Outcome::PartWritten
    {
        return part_written(report, part);
    }
    let worst =
        report.worst_tensors.iter().map(|tensor| format!("{:5.2}%  {}", 100.0 * tensor.relative_error, tensor.name));
    let fallbacks = report.fallbacks.iter().map(|fallback| {
        format!("{} {} (such as {})", count(fallback.count, "tensor"), fallback.reason, fallback.examples[0])
    });
    let is_done = report.outcome != Outcome::Planned;
    paragraphs([
        Some(heading(report)),
        Some(groups(report).to_text()),
        section("Calibration", report.calibration.iter().flat_map(calibration).chain(report.device.iter().map(device))),
        section(balance_title(report), report.balance.iter().flat_map(balance)),
        section("Largest relative errors", worst),
        section("Fallbacks", fallbacks),
        section("Assumed", report.assumptions.clone()),
        files::copied(&report.copied_files),
        files::skipped(&report.skipped_files),
        section("Written without the source's local paths", report.files_without_local_paths.clone()),
        files::removed(&report.output, is_done, &report.removed_files),
        files::renamed(&report.output, is_done, &report.renamed_files),
        section("Engines", report.engines.iter().flat_map(|engine| engines::verdict_lines(&engine.verdict))),
        section("Serve it", report.engines.iter().flat_map(|engine| engine.commands.clone())),
        files::upload(Some(&report.output).filter(|_| is_done && !report.failed_verification)),
    ])
}

pub fn place(report: &PlaceReport) -> String {
    paragraphs([
        Some(format!("Placed the experts of {} in {}", report.checkpoint, report.output)),
        section(BALANCE_IN_SGLANG, balance(&report.balance)),
        section("Serve it", report.commands.clone()),
    ])
}

fn balance_title(report: &ConvertReport) -> &'static str {
    if report.recipe.is_grouped() { "The busiest rank's load over the mean" } else { BALANCE_IN_SGLANG }
}

/// What goes to stderr, with `--json` too.
pub fn warnings(report: &ConvertReport) -> Vec<String> {
    let chosen = report.recipe.engine.unwrap_or(Engine::Vllm);
    let mut warnings = report.warnings.clone();
    for Verdict { engine, status, reasons, .. } in report.engines.iter().map(|entry| &entry.verdict) {
        let deserves_warning = match status {
            Status::Caveat => *engine == chosen || *engine != Engine::Transformers,
            Status::Unverified => *engine == chosen,
            _ => false,
        };
        if deserves_warning {
            warnings.push(format!("{engine}: {}", reasons.join("; ")));
        }
    }
    warnings
}

fn part_written(report: &ConvertReport, part: &PartReport) -> String {
    format!(
        "Wrote part {} of {} in {:.1} s: {} of {}, {} from an earlier run\n  \
         The folder loads once every part has run, and then `narrowcast finish`",
        part.part,
        report.output,
        report.seconds,
        part.shards.len(),
        count(report.shards, "shard"),
        report.reused_shards
    )
}

fn heading(report: &ConvertReport) -> String {
    let ConvertReport { source, output, spelling: convention, .. } = report;
    let action = match report.outcome {
        Outcome::Planned => format!("Dry run: {source} would become {output}"),
        Outcome::UpToDate => format!("{output} already holds this conversion of {source}"),
        _ => format!("Converted {source} to {output} in {:.1} s", report.seconds),
    };
    let mut text = format!(
        "{action}\n  {} -> {} in {}; {:.1}% of the source's bytes quantized\n  family {}, convention {convention}",
        size(report.source_bytes),
        size(report.weight_bytes),
        count(report.shards, "shard"),
        100.0 * report.quantized_share,
        report.family.as_deref().unwrap_or("unknown"),
    );
    if let Some(layout) = report.recipe.layout {
        text += &format!(", layout {layout}");
    }
    if report.outcome == Outcome::Planned {
        text += &format!("; at most {} of memory", size(report.memory_bytes));
        if let Some(memory) = &report.calibration_memory {
            if memory.device_bytes > 0 {
                text += &format!(", {} of the GPU's", size(memory.device_bytes));
            }
            text += &format!(" and {} of scratch space", size(report.scratch_bytes));
            text += &format!("\n  {}", activations(memory, report.scratch_bytes));
        }
    } else if report.changed_values == Some(0) {
        text += "; every value is the source's, exactly";
    } else {
        let changed = count(report.changed_values.unwrap_or(0), "value");
        text += &format!("; {changed} rounded by the {} kernels", report.kernels);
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
    for (number, noun, treatment) in [
        (record.cut_records, "record", "cut"),
        (record.empty_records, "empty record", "skipped"),
        (record.plain_chats, "chat", "read as plain text"),
        (record.folds, "site", "smoothed"),
    ] {
        if number > 0 {
            data += &format!("; {} {treatment}", count(number, noun));
        }
    }
    let mut lines = vec![data];
    if let Some([fewest, median, most]) = record.expert_tokens {
        lines.push(format!("tokens for each expert: from {fewest} to {most}, with a median of {median}"));
    }
    if let Some(held_out) = &record.held_out {
        lines.push(format!(
            "on {} held out: mean KL {:.5} and top-1 {:.1}%, where plain rounding gives {:.5} and {:.1}%",
            count(held_out.tokens, "token"),
            held_out.mean_kl,
            100.0 * held_out.top1,
            held_out.rtn_mean_kl,
            100.0 * held_out.rtn_top1
        ));
        if held_out.repeated_tokens > 0 {
            lines.push(format!(
                "that leaves out {}, which the calibration data has too",
                count(held_out.repeated_tokens, "token")
            ));
        }
        if held_out.rejected {
            lines.push("that is worse by more than its error bar, so the output is plainly rounded".to_owned());
        }
    }
    lines
}

fn balance(balance: &Balance) -> [String; 2] {
    let line =
        |name: &str, [mean, worst]: [f64; 2]| format!("{name:11}{mean:.3} in a mean layer, {worst:.3} in the worst");
    [line("in order", balance.before), line("as placed", balance.after)]
}

/// The sum of the roles that share a group and a format.
struct GroupTotal<'a> {
    group: &'a str,
    format: &'a str,
    tensors: u64,
    bytes: u64,
}

fn groups(report: &ConvertReport) -> Table {
    let mut totals: Vec<GroupTotal> = Vec::new();
    for role in &report.roles {
        match totals.iter_mut().find(|total| total.group == role.group && total.format == role.format) {
            Some(total) => {
                total.tensors += role.tensors;
                total.bytes += role.bytes;
            }
            None => totals.push(GroupTotal {
                group: &role.group,
                format: &role.format,
                tensors: role.tensors,
                bytes: role.bytes,
            }),
        }
    }
    let columns = [Column::left("role"), Column::left("format"), Column::right("tensors"), Column::right("size")];
    let rows = totals
        .iter()
        .map(|total| [total.group.to_owned(), total.format.to_owned(), total.tensors.to_string(), size(total.bytes)]);
    Table::new(columns, rows)
}

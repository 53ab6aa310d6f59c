//! The reports of `verify`, `reference` and `logits`. The page of `verify` shares its figures.

use narrowcast_jobs::{
    AssistantReport, BaselineKind, ExportReport, LayerReport, LossLevel, TextFigures, TextReport, TokenReport,
    VerifyReport,
};
use serde::Serialize;

use super::table::{Column, Table};
use super::text::{count, device, paragraphs, section, size};

// The text is a summary, and `--json` has more.
const LISTED_FAILURES: usize = 8;
const LISTED_TOKENS: usize = 5;
const CONTEXT_CHARACTERS: usize = 44;
const LAYERS_IN_A_LINE: usize = 8;
/// A share this large is written as a plain number, since a percentage would be unreadable.
const LARGEST_PERCENT_SHARE: f64 = 1e4;

/// A line of the table of results.
#[derive(Serialize)]
pub struct Metric {
    name: &'static str,
    value: String,
    note: String,
}

pub fn verify(report: &VerifyReport) -> String {
    let metrics = metrics(report)
        .into_iter()
        .map(|Metric { name, value, note }| format!("{name:<18}{value:<22}{note}").trim_end().to_owned());
    let worst_tensors = report.tensors.iter().flat_map(|tensors| &tensors.worst).map(|tensor| {
        format!(
            "{:>7} of {:>6}  {} ({})",
            percent(tensor.relative_error),
            percent(tensor.limit),
            tensor.name,
            tensor.format
        )
    });
    let unused = report.unused_tensors.iter().map(|unused| {
        format!("{}: {} (such as {})", count(unused.names.len() as u64, "tensor"), unused.reason, unused.names[0])
    });
    paragraphs([
        Some(format!(
            "{} against {}, in {:.1} s {}\n  {}",
            report.candidate,
            report.source,
            report.seconds,
            device(&report.device),
            describe_text(&report.text)
        )),
        section("Figures", metrics),
        by_text(&report.texts),
        section("Error after each layer", report.layers.chunks(LAYERS_IN_A_LINE).map(layer_line)),
        worst_tokens(&report.worst_tokens),
        section("Tensors nearest to their limits", worst_tensors),
        section("Never used by this text", unused),
        section("Not available from these inputs", report.unavailable.clone()),
        section(
            loss_heading(report.loss.level),
            [&report.loss.summary].into_iter().chain(&report.loss.advice).cloned(),
        ),
        report
            .recorded
            .then(|| format!("The verdict is recorded in the manifest and the card of {}", report.candidate)),
        Some(verdict(report)),
    ])
}

pub fn export(report: &ExportReport) -> String {
    let ExportReport { model, output, bytes, seconds, .. } = report;
    format!("Wrote {output} ({}) from {model} in {seconds:.1} s\n  {}", size(*bytes), describe_text(&report.text))
}

pub fn describe_text(text: &TextReport) -> String {
    let mut line =
        format!("{} in {}, from {}", count(text.tokens, "token"), count(text.sequences, "sequence"), text.name);
    if text.cut_records > 0 {
        line += &format!("; {} cut at --length", count(text.cut_records, "record"));
    }
    if text.empty_records > 0 {
        line += &format!("; {} skipped", count(text.empty_records, "empty record"));
    }
    if text.plain_chats > 0 {
        line += &format!("; {} without a chat template", count(text.plain_chats, "chat"));
    }
    line
}

pub fn metrics(report: &VerifyReport) -> Vec<Metric> {
    let mut metrics = Vec::new();
    let mut add = |name, value, note| metrics.push(Metric { name, value, note });

    let mean_kl = format!("{} ± {}", figure(report.mean_kl), figure(report.kl_standard_error));
    // Several texts have limits of their own.
    let limit = |limit: String| if report.texts.len() == 1 { format!("limit {limit}") } else { String::new() };
    add("mean KL", mean_kl, limit(report.limits.max_kl.to_string()));
    if let Some(baseline) = &report.baseline {
        let kind = match baseline.kind {
            BaselineKind::PlainRounding => "the source, plainly rounded to the same formats",
            BaselineKind::PlainMxfp4 => "the source in plain MXFP4",
            _ => "an estimate of plain rounding",
        };
        let gap = report.mean_kl - baseline.mean_kl;
        let beside = match gap {
            0.0 => "the candidate has the same".to_owned(),
            _ => format!(
                "the candidate has {} ± {} {}",
                figure(gap.abs()),
                figure(baseline.gap_standard_error),
                if gap < 0.0 { "less" } else { "more" }
            ),
        };
        add("baseline's KL", figure(baseline.mean_kl), format!("{kind}; {beside}"));
    }
    if let Some(server) = &report.server {
        let note = format!(
            "of the source's probability is in the server's top {}. They give a KL of at least {}, and the rest is estimated",
            server.top_logprobs,
            figure(server.least_kl)
        );
        add("mass covered", percent(server.covered_mass), note);
    }
    let kl = &report.kl_percentiles;
    let tail =
        format!("90% {}, 99% {}, 99.9% {}, worst {}", figure(kl.p90), figure(kl.p99), figure(kl.p999), figure(kl.max));
    add("median KL", figure(kl.p50), tail);
    add("top-1 agreement", percent(report.top1), limit(percent(report.limits.min_top1)));
    add("perplexity", format!("{:.3}", report.perplexity), format!("the source's is {:.3}", report.source_perplexity));
    if let Some(assistant) = &report.assistant {
        let AssistantReport { turns, reproduced, source_reproduced, same_as_source, .. } = assistant;
        let mean_kl = format!("{} ± {}", figure(assistant.mean_kl), figure(assistant.kl_standard_error));
        let notes = [
            assistant.max_kl.map(|max_kl| limit(max_kl.to_string())).filter(|note| !note.is_empty()),
            Some(format!(
                "on {}, with {} on the prompts",
                count(assistant.tokens, "token"),
                figure(assistant.prompt_kl)
            )),
        ];
        add("assistant's KL", mean_kl, Vec::from_iter(notes.into_iter().flatten()).join("; "));
        let note =
            format!("the source reproduces {source_reproduced}, and both choose alike throughout in {same_as_source}");
        add("turns reproduced", format!("{reproduced} of {turns}"), note);
    }
    if let Some((base, base_kl)) = report.base.as_ref().zip(report.base_kl) {
        let share = |share: Option<f64>| share.map_or("unknown".to_owned(), percent);
        add(
            "update kept",
            share(report.update_kept),
            format!("of the change in predictions; {} in the weights", share(base.weights_kept)),
        );
        add(
            "base's KL",
            figure(base_kl),
            format!("{}; its own conversion's is {}", base.name, figure(base.converted_kl)),
        );
    }
    if let Some(share) = report.routing_changed {
        add("routing changed", percent(share), "of tokens, in a mean layer".into());
    }
    if let Some(tensors) = &report.tensors {
        let note = format!(
            "{} identical, {} rescaled on purpose, {} failed",
            tensors.identical, tensors.rescaled, tensors.failed
        );
        add("tensors", format!("{} compared", tensors.compared), note);
    }
    match &report.activations {
        Some(groups) => {
            if let Some(served_as) = report.served_as.as_ref().filter(|_| !groups.is_empty()) {
                add("served as", String::new(), served_as.clone());
            }
            for group in groups {
                add("activations", count(group.tensors, "input"), group.rounding.clone());
            }
        }
        None if report.server.is_some() => {}
        None => add("activations", "not rounded here".into(), "--activations rounds them as the engine will".into()),
    }
    metrics
}

pub fn loss_heading(level: LossLevel) -> &'static str {
    match level {
        LossLevel::Negligible => "The loss is negligible",
        LossLevel::Small => "The loss is small",
        LossLevel::Moderate => "The loss is moderate",
        _ => "The loss is heavy",
    }
}

pub const TEXT_COLUMNS: [&str; 9] =
    ["text", "tokens", "mean KL", "baseline's", "limit", "99% KL", "top-1", "perplexity ratio", "assistant's KL"];

/// A row for each text, if there are several.
pub fn text_rows(texts: &[TextFigures]) -> Vec<[String; TEXT_COLUMNS.len()]> {
    let row = |text: &TextFigures| {
        [
            text.text.name.clone(),
            text.text.tokens.to_string(),
            figure(text.mean_kl),
            text.baseline_kl.map(figure).unwrap_or_default(),
            text.max_kl.to_string(),
            figure(text.p99_kl),
            percent(text.top1),
            format!("{:.3}", text.perplexity / text.source_perplexity),
            text.assistant.as_ref().map(|assistant| figure(assistant.mean_kl)).unwrap_or_default(),
        ]
    };
    if texts.len() > 1 { texts.iter().map(row).collect() } else { Vec::new() }
}

fn by_text(texts: &[TextFigures]) -> Option<String> {
    let rows = text_rows(texts);
    let columns =
        TEXT_COLUMNS.map(|name| if name == TEXT_COLUMNS[0] { Column::left(name) } else { Column::right(name) });
    (!rows.is_empty()).then(|| format!("Each text\n{}", Table::new(columns, rows).to_text()))
}

/// Three significant digits.
pub fn figure(value: f64) -> String {
    match value {
        0.0 => "0".to_owned(),
        _ if !value.is_finite() => "not finite".to_owned(),
        1e-4..1e3 => {
            let decimals = (2.0 - value.log10().floor()).max(0.0) as usize;
            format!("{value:.decimals$}")
        }
        _ => format!("{value:.2e}"),
    }
}

pub fn percent(share: f64) -> String {
    if share.is_finite() && share < LARGEST_PERCENT_SHARE { format!("{:.2}%", 100.0 * share) } else { figure(share) }
}

fn layer_line(layers: &[LayerReport]) -> String {
    let errors: String = layers.iter().map(|layer| format!(" {:>8}", percent(layer.error))).collect();
    format!("from {:<3}{errors}", layers[0].layer)
}

fn worst_tokens(tokens: &[TokenReport]) -> Option<String> {
    if tokens.is_empty() {
        return None;
    }
    let row = |token: &TokenReport| {
        let skipped = token.context.chars().count().saturating_sub(CONTEXT_CHARACTERS);
        [
            figure(token.kl),
            format!("{}:{}", token.sequence, token.position),
            format!("{:?}", token.context.chars().skip(skipped).collect::<String>()),
            format!("{:?} {:.0}%", token.source_top, 100.0 * token.source_probability),
            format!("{:?} {:.0}%", token.candidate_top, 100.0 * token.candidate_probability),
        ]
    };
    let columns = [
        Column::right("KL"),
        Column::left("at"),
        Column::left("after"),
        Column::left("the source says"),
        Column::left("the candidate says"),
    ];
    let table = Table::new(columns, tokens.iter().take(LISTED_TOKENS).map(row));
    Some(format!("Worst tokens\n{}", table.to_text()))
}

fn verdict(report: &VerifyReport) -> String {
    let (of_tensors, others): (Vec<_>, Vec<_>) = report.failures.iter().partition(|failure| failure.tensor.is_some());
    let mut lines: Vec<String> =
        of_tensors.iter().take(LISTED_FAILURES).map(|failure| failure.message.clone()).collect();
    let failed_tensors = report.tensors.as_ref().map_or(0, |tensors| tensors.failed);
    let unlisted = failed_tensors.saturating_sub(LISTED_FAILURES as u64);
    if unlisted > 0 {
        lines.push(format!("and {} more", count(unlisted, "tensor")));
    }
    lines.extend(others.iter().map(|failure| failure.message.clone()));
    let passed = || match report.loss.level {
        LossLevel::Heavy => "PASSED: the conversion is sound, but its loss is heavy".to_owned(),
        _ => "PASSED".to_owned(),
    };
    section("FAILED", lines).unwrap_or_else(passed)
}

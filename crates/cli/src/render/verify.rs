use narrowcast_jobs::{ExportReport, LayerReport, TextReport, TokenReport, VerifyReport};

use super::{count, device, paragraphs, section, size, table};

const LISTED_FAILURES: usize = 8;
const LISTED_TOKENS: usize = 5;
const CONTEXT_CHARACTERS: usize = 44;
const LAYERS_IN_A_LINE: usize = 8;

pub fn verify(report: &VerifyReport) -> String {
    let figures = figures(report)
        .into_iter()
        .map(|[name, value, note]| format!("{name:<18}{value:<22}{note}").trim_end().to_owned());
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
            text(&report.text)
        )),
        section("Figures", figures),
        section("Error after each layer", report.layers.chunks(LAYERS_IN_A_LINE).map(layer_line)),
        worst_tokens(&report.worst_tokens),
        section("Tensors nearest to their limits", worst_tensors),
        section("Never used by this text", unused),
        section("Not available from these inputs", report.unavailable.clone()),
        Some(verdict(report)),
    ])
}

pub fn export(report: &ExportReport) -> String {
    let ExportReport { model, output, bytes, seconds, .. } = report;
    format!("Wrote {output} ({}) from {model} in {seconds:.1} s\n  {}", size(*bytes), text(&report.text))
}

pub fn text(text: &TextReport) -> String {
    let mut line =
        format!("{} in {}, from {}", count(text.tokens, "token"), count(text.sequences, "sequence"), text.name);
    if text.cut_records > 0 {
        line += &format!("; {} cut at --length", count(text.cut_records, "record"));
    }
    if text.plain_chats > 0 {
        line += &format!("; {} without a chat template", count(text.plain_chats, "chat"));
    }
    line
}

/// Each figure's name, value and note.
pub fn figures(report: &VerifyReport) -> Vec<[String; 3]> {
    let limits = &report.limits;
    let tails = &report.kl_percentiles;
    let [median, p90, p99, p999, max] = [tails.p50, tails.p90, tails.p99, tails.p999, tails.max].map(figure);
    let mut rows = vec![
        (
            "mean KL",
            format!("{} ± {}", figure(report.mean_kl), figure(report.kl_standard_error)),
            format!("limit {}", limits.max_kl),
        ),
        ("median KL", median, format!("90% {p90}, 99% {p99}, 99.9% {p999}, worst {max}")),
        ("top-1 agreement", percent(report.top1), format!("limit {}", percent(limits.min_top1))),
        ("perplexity", format!("{:.3}", report.perplexity), format!("the source's is {:.3}", report.source_perplexity)),
    ];
    rows.extend(
        report.routing_changed.map(|share| ("routing changed", percent(share), "of tokens, in a mean layer".into())),
    );
    rows.extend(report.tensors.iter().map(|tensors| {
        let note = format!(
            "{} identical, {} rescaled on purpose, {} failed",
            tensors.identical, tensors.rescaled, tensors.failed
        );
        ("tensors", format!("{} compared", tensors.compared), note)
    }));
    match &report.activations {
        Some(groups) => rows
            .extend(groups.iter().map(|group| ("activations", count(group.tensors, "input"), group.rounding.clone()))),
        None => {
            rows.push(("activations", "not rounded here".into(), "--activations rounds them as the engine will".into()))
        }
    }
    rows.into_iter().map(|(name, value, note)| [name.to_owned(), value, note]).collect()
}

/// Three significant digits.
pub fn figure(value: f64) -> String {
    match value {
        0.0 => "0".to_owned(),
        _ if !value.is_finite() => "not finite".to_owned(),
        1e-4..1e3 => format!("{value:.*}", (2.0 - value.log10().floor()).max(0.0) as usize),
        _ => format!("{value:.2e}"),
    }
}

pub fn percent(share: f64) -> String {
    if share.is_finite() && share < 1e4 { format!("{:.2}%", 100.0 * share) } else { figure(share) }
}

fn layer_line(layers: &[LayerReport]) -> String {
    let errors: String = layers.iter().map(|layer| format!(" {:>8}", percent(layer.error))).collect();
    format!("from {:<3}{errors}", layers[0].layer)
}

fn worst_tokens(tokens: &[TokenReport]) -> Option<String> {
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
    let header = [">KL", "at", "after", "the source says", "the candidate says"];
    (!tokens.is_empty()).then(|| format!("Worst tokens\n{}", table(header, tokens.iter().take(LISTED_TOKENS).map(row))))
}

fn verdict(report: &VerifyReport) -> String {
    let (tensors, others): (Vec<_>, Vec<_>) = report.failures.iter().partition(|failure| failure.tensor.is_some());
    let unlisted = report.tensors.as_ref().map_or(0, |tensors| tensors.failed).saturating_sub(LISTED_FAILURES as u64);
    let listed = tensors.into_iter().take(LISTED_FAILURES).map(|failure| failure.message.clone());
    let rest = (unlisted > 0).then(|| format!("and {} more", count(unlisted, "tensor")));
    section("FAILED", listed.chain(rest).chain(others.into_iter().map(|failure| failure.message.clone())))
        .unwrap_or("PASSED".into())
}

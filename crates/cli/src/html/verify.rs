//! The page of `verify`.

use narrowcast_jobs::{Histogram, LayerReport, TensorReport, TokenReport, VerifyReport};
use serde_json::{Value, json};

use super::page;
use super::plot::{self, Bar, Tone};
use crate::render::printable;
use crate::render::verify::{TEXT_COLUMNS, describe_text, figure, loss_heading, metrics, percent, text_rows};

/// The most layers that get a label on a chart's axis.
const LAYER_LABELS: usize = 12;
/// The histogram shows at least this many bins after its first, so that its axis has several labels.
const MIN_BINS_AFTER_FIRST: usize = 8;
/// A bin's edge counts as a power of ten if its logarithm is this near to a whole number.
const DECADE_TOLERANCE: f64 = 1e-6;

pub fn verify(report: &VerifyReport) -> String {
    let worst_kl = report.worst_tokens.first().map_or(1.0, |token| token.kl);
    let tokens: Vec<Value> = report.worst_tokens.iter().map(|token| token_row(token, worst_kl)).collect();
    let tensors: Vec<Value> = report.tensors.iter().flat_map(|tensors| &tensors.worst).map(tensor_row).collect();
    let context = json!({
        "report": report,
        "text": describe_text(&report.text),
        "metrics": metrics(report),
        "loss": loss_heading(report.loss.level),
        "text_columns": TEXT_COLUMNS,
        "texts": text_rows(&report.texts),
        "distribution": distribution(&report.kl_histogram),
        "errors": by_layer(report, |layer| Some(layer.error)),
        "routing": by_layer(report, |layer| layer.routing_changed),
        "tokens": tokens,
        "tensors": tensors,
    });
    page::render(include_str!("verify.html"), context)
}

fn token_row(token: &TokenReport, worst_kl: f64) -> Value {
    // Line breaks and other controls would be invisible in a token.
    let visible = |text: &str| printable(&text.replace('\n', "↵"));
    json!({
        "kl": figure(token.kl),
        "share": (100.0 * token.kl / worst_kl).min(100.0),
        "place": format!("{}:{}", token.sequence, token.position),
        "context": visible(&token.context),
        "next": visible(token.next.as_deref().unwrap_or_default()),
        "choices": [
            [visible(&token.source_top), percent(token.source_probability)],
            [visible(&token.candidate_top), percent(token.candidate_probability)],
        ],
    })
}

fn tensor_row(tensor: &TensorReport) -> Value {
    json!([tensor.name, tensor.format, percent(tensor.relative_error), percent(tensor.limit)])
}

/// Shows the bins from the last power of ten before any token, to one bin past the last token.
fn distribution(Histogram { edges, counts, .. }: &Histogram) -> String {
    let is_decade = |edge: f64| (edge.log10() - edge.log10().round()).abs() < DECADE_TOLERANCE;
    let first_used = counts.iter().position(|&count| count > 0).unwrap_or(0);
    let last_used = counts.iter().rposition(|&count| count > 0).unwrap_or(0);
    let first = edges[..=first_used].iter().rposition(|&edge| is_decade(edge)).unwrap_or(0);
    let last = last_used.max(first + MIN_BINS_AFTER_FIRST) + 1;
    let bar = |(&edge, &count): (&f64, &u64)| Bar {
        value: count as f64,
        label: is_decade(edge).then(|| format!("1e{:.0}", edge.log10())),
        tone: Tone::Plain,
    };
    plot::columns(&Vec::from_iter(edges.iter().zip(counts).take(last + 1).skip(first).map(bar)), "")
}

/// `None` if no layer has this share.
fn by_layer(report: &VerifyReport, share: fn(&LayerReport) -> Option<f64>) -> Option<String> {
    if report.layers.iter().all(|layer| share(layer).is_none()) {
        return None;
    }
    let label_interval = report.layers.len().div_ceil(LAYER_LABELS) as u64;
    let bar = |layer: &LayerReport| Bar {
        value: 100.0 * share(layer).unwrap_or(0.0),
        label: layer.layer.is_multiple_of(label_interval).then(|| layer.layer.to_string()),
        tone: Tone::failed_if(report.failures.iter().any(|failure| failure.layer == Some(layer.layer))),
    };
    Some(plot::columns(&Vec::from_iter(report.layers.iter().map(bar)), "%"))
}

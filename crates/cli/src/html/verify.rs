use narrowcast_jobs::{Histogram, LayerReport, VerifyReport};
use serde_json::json;

use super::plot::{self, Plot, PlotBar};
use crate::render::verify::{figure, figures, percent, text};

const LAYER_LABELS: usize = 12;

pub fn verify(report: &VerifyReport) -> String {
    // Line breaks and other controls would be invisible in a token.
    let visible = |text: &str| crate::render::printable(&text.replace('\n', "↵"));
    let worst = report.worst_tokens.first().map_or(1.0, |token| token.kl);
    let tokens = report.worst_tokens.iter().map(|token| {
        json!({
            "kl": figure(token.kl),
            "share": (100.0 * token.kl / worst).min(100.0),
            "place": format!("{}:{}", token.sequence, token.position),
            "context": visible(&token.context),
            "next": visible(token.next.as_deref().unwrap_or_default()),
            "choices": [
                [visible(&token.source_top), percent(token.source_probability)],
                [visible(&token.candidate_top), percent(token.candidate_probability)],
            ],
        })
    });
    let tensors = report.tensors.iter().flat_map(|tensors| &tensors.worst);
    let context = json!({
        "report": report,
        "text": text(&report.text),
        "figures": figures(report),
        "distribution": distribution(&report.kl_histogram),
        "errors": by_layer(report, |layer| Some(layer.error)),
        "routing": by_layer(report, |layer| layer.routing_changed),
        "tokens": Vec::from_iter(tokens),
        "tensors": Vec::from_iter(tensors.map(|tensor| json!([tensor.name, tensor.format, percent(tensor.relative_error), percent(tensor.limit)]))),
    });
    super::render(include_str!("verify.html"), context)
}

fn distribution(Histogram { edges, counts, .. }: &Histogram) -> Plot {
    let is_decade = |edge: f64| (edge.log10() - edge.log10().round()).abs() < 1e-6;
    let first = counts.iter().position(|&count| count > 0).unwrap_or(0);
    let first = edges[..=first].iter().rposition(|&edge| is_decade(edge)).unwrap_or(0);
    let end = counts.iter().rposition(|&count| count > 0).unwrap_or(0).max(first + 8) + 2;
    let bar = |(&edge, &count): (&f64, &u64)| PlotBar {
        value: count as f64,
        label: is_decade(edge).then(|| format!("1e{:.0}", edge.log10())),
        title: format!("{count} tokens from {}", figure(edge)),
        marked: false,
    };
    plot::bars(edges.iter().zip(counts).take(end).skip(first).map(bar).collect(), "")
}

fn by_layer(report: &VerifyReport, share: fn(&LayerReport) -> Option<f64>) -> Option<Plot> {
    let every = report.layers.len().div_ceil(LAYER_LABELS) as u64;
    let bar = |layer: &LayerReport| PlotBar {
        value: 100.0 * share(layer).unwrap_or(0.0),
        label: layer.layer.is_multiple_of(every).then(|| layer.layer.to_string()),
        title: format!("layer {}: {}", layer.layer, share(layer).map_or("no experts".into(), percent)),
        marked: report.failures.iter().any(|failure| failure.layer == Some(layer.layer)),
    };
    report.layers.iter().find_map(share).map(|_| plot::bars(report.layers.iter().map(bar).collect(), "%"))
}

//! The page of `capacity`.

use narrowcast_jobs::{CapacityReport, KvDtype, Setup};
use serde_json::json;

use super::page;
use super::plot::{self, Bar, Tone};
use crate::render::capacity::{notes, served, setups, shown_splits, split, summary, tables};

/// The chart of the KV cache has this many bars, each for twice the context of the one before.
const CONTEXT_BARS: u32 = 6;
/// The chart of splits has so many of the best, and the chosen one. The table has them all.
const SPLIT_BARS: usize = 16;
/// What `k` stands for in a context length.
const TOKENS_PER_K: u64 = 1024;
const MEGABYTE: u64 = 1_000_000;
const GIGABYTE: u64 = 1_000_000_000;

pub fn capacity(report: &CapacityReport) -> String {
    let context = json!({
        "report": report,
        "summary": summary(report),
        "setups": setups(report),
        "tables": tables(report),
        "notes": notes(report),
        "schemes": weights_by_scheme(report),
        "cache": (!report.caches.is_empty()).then(|| cache_by_context(report)),
        "requests": requests_by_split(report),
    });
    page::render(include_str!("capacity.html"), context)
}

struct SizeBar {
    label: String,
    bytes: u64,
    tone: Tone,
}

fn size_plot(sizes: Vec<SizeBar>) -> String {
    let has_gigabytes = sizes.iter().any(|bar| bar.bytes >= GIGABYTE);
    let (unit_bytes, unit) = if has_gigabytes { (GIGABYTE, " GB") } else { (MEGABYTE, " MB") };
    let bar = |SizeBar { label, bytes, tone }| Bar {
        value: bytes as f64 / unit_bytes as f64,
        // A chart breaks a label into lines at its spaces.
        label: Some(label.replace('-', "- ")),
        tone,
    };
    plot::columns(&Vec::from_iter(sizes.into_iter().map(bar)), unit)
}

fn weights_by_scheme(report: &CapacityReport) -> String {
    let mut bars = Vec::new();
    for scheme in &report.schemes {
        if let Some(bytes) = scheme.weight_bytes {
            bars.push(SizeBar {
                label: scheme.scheme.to_string(),
                bytes,
                tone: Tone::failed_if(!scheme.status.is_usable()),
            });
        }
    }
    size_plot(bars)
}

fn cache_by_context(report: &CapacityReport) -> String {
    let bar = |context: u64| {
        let label = if context.is_multiple_of(TOKENS_PER_K) {
            format!("{}k", context / TOKENS_PER_K)
        } else {
            context.to_string()
        };
        SizeBar { label, bytes: request_cache_bytes(report, context), tone: Tone::Plain }
    };
    let contexts = (0..CONTEXT_BARS).rev().map(|halvings| report.context >> halvings);
    size_plot(contexts.filter(|&context| context > 0).map(bar).collect())
}

/// The KV cache of one request of `context` tokens.
fn request_cache_bytes(report: &CapacityReport, context: u64) -> u64 {
    // The report gives each size in BF16, then in FP8.
    let dtype_index = usize::from(report.kv_dtype == KvDtype::Fp8);
    let sizes = report.caches.iter().map(|cache| match cache.bytes_per_token[dtype_index] {
        // Linear attention's state does not grow with the context.
        0 => cache.bytes_per_request[dtype_index],
        bytes_per_token => bytes_per_token.saturating_mul(context.min(cache.window.unwrap_or(u64::MAX))),
    });
    sizes.fold(0, u64::saturating_add)
}

/// Without the GPU's bandwidth, the bars are the requests that are held.
fn requests_by_split(report: &CapacityReport) -> Option<String> {
    let is_chosen = |setup: &Setup| report.setup.as_ref().is_some_and(|chosen| split(chosen) == split(setup));
    let bar = |setup: &Setup| {
        let is_chosen = is_chosen(setup);
        let (value, figure) = match setup.requests_per_second {
            Some(rate) => (rate, format!("{} a second", served(setup))),
            None => (setup.requests, format!("{:.1} at once", setup.requests)),
        };
        let label = format!("{}: {figure}{}", split(setup), if is_chosen { " (chosen)" } else { "" });
        Bar { value, label: Some(label), tone: if is_chosen { Tone::Chosen } else { Tone::Plain } }
    };
    let fitting = shown_splits(report).into_iter().filter(|setup| setup.fits).enumerate();
    let charted = fitting.filter(|&(place, setup)| place < SPLIT_BARS || is_chosen(setup));
    let bars: Vec<_> = charted.map(|(_, setup)| bar(setup)).collect();
    (!bars.is_empty()).then(|| plot::rows(&bars))
}

//! The page of `capacity`.

use narrowcast_jobs::{CapacityReport, KvDtype, Setup};
use serde_json::json;

use super::page;
use super::plot::{self, Plot, PlotBar};
use crate::render::capacity::{notes, setups, split, summary, tables, verdict};
use crate::render::size;

/// The chart of the KV cache has this many bars, each for twice the context of the one before.
const CONTEXT_BARS: u32 = 6;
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
        "requests": (!report.splits.is_empty()).then(|| requests_by_split(&report.splits)),
    });
    page::render(include_str!("capacity.html"), context)
}

struct SizeBar {
    label: String,
    bytes: u64,
    marked: bool,
}

fn size_plot(sizes: Vec<SizeBar>) -> Plot {
    let has_gigabytes = sizes.iter().any(|bar| bar.bytes >= GIGABYTE);
    let (unit_bytes, unit) = if has_gigabytes { (GIGABYTE, " GB") } else { (MEGABYTE, " MB") };
    let bar = |SizeBar { label, bytes, marked }| PlotBar {
        value: bytes as f64 / unit_bytes as f64,
        title: format!("{label}: {}", size(bytes)),
        // The page breaks a label into lines at its spaces.
        label: Some(label.replace('-', "- ")),
        marked,
    };
    plot::bars(sizes.into_iter().map(bar).collect(), unit)
}

fn weights_by_scheme(report: &CapacityReport) -> Plot {
    let mut bars = Vec::new();
    for scheme in &report.schemes {
        if let Some(bytes) = scheme.weight_bytes {
            bars.push(SizeBar { label: scheme.scheme.to_string(), bytes, marked: !scheme.status.is_usable() });
        }
    }
    size_plot(bars)
}

fn cache_by_context(report: &CapacityReport) -> Plot {
    let bar = |context: u64| {
        let label = if context.is_multiple_of(TOKENS_PER_K) {
            format!("{}k", context / TOKENS_PER_K)
        } else {
            context.to_string()
        };
        SizeBar { label, bytes: request_cache_bytes(report, context), marked: false }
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

fn requests_by_split(splits: &[Setup]) -> Plot {
    let bar = |(row, setup): (usize, &Setup)| PlotBar {
        value: if setup.status.is_usable() { setup.requests } else { 0.0 },
        label: Some((row + 1).to_string()),
        title: format!("{}: {}", split(setup), verdict(setup)),
        marked: !setup.fits,
    };
    plot::bars(splits.iter().enumerate().map(bar).collect(), "")
}

use narrowcast_jobs::{CapacityReport, KvDtype, Setup};
use serde_json::json;

use super::plot::{self, Plot, PlotBar};
use crate::render::capacity::{facts, notes, setups, split, summary, tables, verdict};
use crate::render::size;

pub fn capacity(report: &CapacityReport) -> String {
    let schemes = report
        .schemes
        .iter()
        .filter_map(|scheme| Some((scheme.scheme.to_string(), scheme.weight_bytes?, !scheme.status.is_usable())));
    let setups = setups(report).into_iter().map(|(title, setup)| json!([title, setup.fits, facts(report, setup)]));
    let context = json!({
        "report": report,
        "summary": summary(report),
        "setups": Vec::from_iter(setups),
        "tables": tables(report),
        "notes": notes(report),
        "schemes": bytes(schemes.collect()),
        "cache": (!report.caches.is_empty()).then(|| cache(report)),
        "requests": (!report.splits.is_empty()).then(|| requests(&report.splits)),
    });
    super::render(include_str!("capacity.html"), context)
}

/// Takes each bar's label, size and whether it is marked.
fn bytes(sizes: Vec<(String, u64, bool)>) -> Plot {
    let (unit, name) =
        if sizes.iter().any(|(_, bytes, _)| *bytes >= 1_000_000_000) { (1e9, " GB") } else { (1e6, " MB") };
    let bar = |(label, bytes, marked): (String, u64, bool)| PlotBar {
        value: bytes as f64 / unit,
        title: format!("{label}: {}", size(bytes)),
        label: Some(label.replace('-', "- ")),
        marked,
    };
    plot::bars(sizes.into_iter().map(bar).collect(), name)
}

fn cache(report: &CapacityReport) -> Plot {
    let side = usize::from(report.kv_dtype == KvDtype::Fp8);
    let at = |context: u64| {
        let sizes = report.caches.iter().map(|cache| match cache.bytes_per_token[side] {
            0 => cache.bytes_per_request[side],
            each => each.saturating_mul(context.min(cache.window.unwrap_or(u64::MAX))),
        });
        (
            if context.is_multiple_of(1024) { format!("{}k", context / 1024) } else { context.to_string() },
            sizes.fold(0, u64::saturating_add),
            false,
        )
    };
    bytes((0..6).rev().map(|halvings| report.context >> halvings).filter(|&context| context > 0).map(at).collect())
}

fn requests(splits: &[Setup]) -> Plot {
    let bar = |(row, setup): (usize, &Setup)| PlotBar {
        value: if setup.status.is_usable() { setup.requests } else { 0.0 },
        label: Some((row + 1).to_string()),
        title: format!("{}: {}", split(setup), verdict(setup)),
        marked: !setup.fits,
    };
    plot::bars(splits.iter().enumerate().map(bar).collect(), "")
}

//! The page of `batch`.

use narrowcast_jobs::{BatchReport, JobReport};
use serde_json::{Value, json};

use super::page;
use super::plot::STANDARD_ERRORS;
use crate::render::size;
use crate::render::verify::{figure, percent};

/// The axis ends a little past the furthest mark.
const AXIS_MARGIN: f64 = 1.1;

pub fn batch(report: &BatchReport) -> String {
    // A limit that is far off would squeeze every bar, so only the figures set the axis.
    let verifications = report.jobs.iter().filter_map(|job| job.verification.as_ref());
    let marks = verifications.flat_map(|found| {
        let reach = STANDARD_ERRORS * found.kl_standard_error.unwrap_or(0.0);
        [found.mean_kl.map(|kl| kl + reach), found.baseline_kl]
    });
    let axis_end = AXIS_MARGIN * marks.flatten().fold(f64::MIN_POSITIVE, f64::max);
    let rows: Vec<_> = report.jobs.iter().map(|job| row(job, axis_end)).collect();
    page::render(include_str!("batch.html"), json!({"report": report, "rows": rows}))
}

fn row(job: &JobReport, axis_end: f64) -> Value {
    let mut row = json!({"job": job, "result": job.status.label(), "size": size(job.weight_bytes)});
    let Some((found, kl)) = job.verification.as_ref().and_then(|found| Some((found, found.mean_kl?))) else {
        return row;
    };
    let error = found.kl_standard_error.unwrap_or(0.0);
    let place = |value: f64| format!("{:.1}%", (100.0 * value / axis_end).max(0.0));
    let ratio = found.perplexity.zip(found.source_perplexity).map(|(own, source)| format!("{:.3}", own / source));
    row["figures"] = json!({
        "kl": format!("{} ± {}", figure(kl), figure(error)),
        "limit": found.max_kl,
        "top1": percent(found.top1),
        "ratio": ratio,
    });
    row["marks"] = json!({
        "mean": place(kl),
        "low": place(kl - STANDARD_ERRORS * error),
        "high": place(kl + STANDARD_ERRORS * error),
        "baseline": found.baseline_kl.map(place),
        "limit": (found.max_kl <= axis_end).then(|| place(found.max_kl)),
    });
    row
}

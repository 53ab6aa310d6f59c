//! The reports of `batch`, `check` and `finish`.

use narrowcast_jobs::{BatchReport, CheckReport, FinishReport, JobReport, JobStatus};

use super::convert::verdict;
use super::{count, files, paragraphs, section, size, table};

pub fn batch(report: &BatchReport) -> String {
    let row = |job: &JobReport| {
        let found = job.verification.as_ref();
        let figure = |value: Option<String>| value.unwrap_or_else(|| "-".into());
        [
            job.name.clone(),
            job.status.label().to_owned(),
            size(job.weight_bytes),
            figure(found.and_then(|found| found.mean_kl).map(|kl| format!("{kl:.5}"))),
            figure(found.map(|found| found.max_kl.to_string())),
            figure(found.map(|found| format!("{:.2}%", 100.0 * found.top1))),
            if job.up_to_date { "up to date".into() } else { format!("{:.1} s", job.seconds) },
        ]
    };
    let ran = report.seconds > 0.0;
    let results =
        table(["job", "result", ">size", ">mean KL", ">limit", ">top-1", ">time"], report.jobs.iter().map(row));
    let replaced =
        report.jobs.iter().flat_map(|job| files::replaced(&job.output, ran, &job.removed_files, &job.renamed_files));
    let failed = report.jobs.iter().filter(|job| job.status == JobStatus::Failed).map(|job| job.output.clone());
    let closing = match ran {
        true => format!("{} has the checkpoints, results.json, results.md and results.xml", report.output),
        false => "Dry run: every job is valid".into(),
    };
    let rest = [section("Not released, and kept for a look", failed), Some(closing)];
    paragraphs([Some(results)].into_iter().chain(replaced).chain(rest))
}

pub fn check(report: &CheckReport) -> String {
    let hashes = report.hashed_files.map_or("no hashes were checked".into(), |files| {
        format!("{} checked against the manifest", count(files, "file"))
    });
    let engine = report.engine.map(|engine| format!("; judged for {engine}")).unwrap_or_default();
    paragraphs([
        Some(format!("{} {}\n  {hashes}{engine}", report.checkpoint, if report.passed { "passed" } else { "FAILED" })),
        section("Problems", report.problems.iter().map(|problem| problem.message.clone())),
        section("Engines", report.engines.iter().flat_map(verdict)),
    ])
}

pub fn finish(report: &FinishReport) -> String {
    let action = report
        .parts
        .map_or("was already finished".into(), |parts| format!("is finished, from {}", count(parts, "part")));
    paragraphs([
        Some(format!(
            "{} {action}\n  {} in {}, each with the right hash",
            report.output,
            size(report.bytes),
            count(report.files, "file")
        )),
        section("Engines", report.engines.iter().flat_map(verdict)),
    ])
}

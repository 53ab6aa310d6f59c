//! The reports of `batch`, `check` and `finish`.

use narrowcast_jobs::{BatchReport, CheckReport, FinishReport, JobReport, JobStatus};

use super::table::{Column, Table};
use super::text::{count, paragraphs, section, size};
use super::{engines, files};

pub fn batch(report: &BatchReport) -> String {
    let columns = [
        Column::left("job"),
        Column::left("result"),
        Column::right("size"),
        Column::right("mean KL"),
        Column::right("limit"),
        Column::right("top-1"),
        Column::right("time"),
    ];
    let mut parts = vec![Some(Table::new(columns, report.jobs.iter().map(job_row)).to_text())];

    // A dry run reports no time.
    let has_run = report.seconds > 0.0;
    for job in &report.jobs {
        parts.push(files::removed(&job.output, has_run, &job.removed_files));
        parts.push(files::renamed(&job.output, has_run, &job.renamed_files));
    }
    let failed = report.jobs.iter().filter(|job| job.status == JobStatus::Failed).map(|job| job.output.clone());
    parts.push(section("Not released, and kept for a look", failed));
    let closing = if has_run {
        format!("{} has the checkpoints, and the results as results.json, .md, .xml and .html", report.output)
    } else {
        "Dry run: every job is valid".into()
    };
    parts.push(Some(closing));
    parts.push(files::upload(report.jobs.iter().filter(|job| job.status == JobStatus::Passed).map(|job| &job.output)));
    paragraphs(parts)
}

fn job_row(job: &JobReport) -> [String; 7] {
    let verification = job.verification.as_ref();
    let mean_kl = verification.and_then(|verified| verified.mean_kl).map(|kl| format!("{kl:.5}"));
    let limit = verification.map(|verified| verified.max_kl.to_string());
    let top1 = verification.map(|verified| format!("{:.2}%", 100.0 * verified.top1));
    let time = if job.up_to_date { "up to date".into() } else { format!("{:.1} s", job.seconds) };
    let or_dash = |cell: Option<String>| cell.unwrap_or_else(|| "-".into());
    [
        job.name.clone(),
        job.status.label().to_owned(),
        size(job.weight_bytes),
        or_dash(mean_kl),
        or_dash(limit),
        or_dash(top1),
        time,
    ]
}

pub fn check(report: &CheckReport) -> String {
    let hashes = report.hashed_files.map_or("no hashes were checked".into(), |files| {
        format!("{} checked against the manifest", count(files, "file"))
    });
    let engine = report.engine.map(|engine| format!("; judged for {engine}")).unwrap_or_default();
    let result = if report.passed { "passed" } else { "FAILED" };
    paragraphs([
        Some(format!("{} {result}\n  {hashes}{engine}", report.checkpoint)),
        section("Problems", report.problems.iter().map(|problem| problem.message.clone())),
        section("Engines", report.engines.iter().flat_map(engines::verdict_lines)),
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
        section("Engines", report.engines.iter().flat_map(engines::verdict_lines)),
        files::upload([&report.output]),
    ])
}

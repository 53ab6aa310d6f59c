//! The report of `compare`. Its page shares the tables.

use narrowcast_jobs::{CandidateReport, CompareReport, Difference};

use super::table::{Column, Table};
use super::text::{device, paragraphs, size};
use super::verify::{describe_text, figure, percent};

pub fn compare(report: &CompareReport) -> String {
    let titled = |title: &str, table: Table| (!table.rows.is_empty()).then(|| format!("{title}\n{}", table.to_text()));
    paragraphs([
        Some(format!(
            "Against {}, in {:.1} s {}\n  {}\n  {}",
            report.source,
            report.seconds,
            device(&report.device),
            describe_text(&report.text),
            serving(report)
        )),
        titled("Candidates", candidates(report)),
        titled("Mean KL on each text", by_text(report)),
        titled("Differences, token by token", differences(report)),
        Some(conclusion(report)),
    ])
}

pub fn serving(report: &CompareReport) -> String {
    let mut ways = Vec::from_iter(report.candidates.iter().filter_map(|candidate| candidate.served_as.as_deref()));
    ways.sort_unstable();
    ways.dedup();
    if ways.is_empty() { "for the weights alone".to_owned() } else { format!("as served by {}", ways.join(", or by ")) }
}

pub fn candidates(report: &CompareReport) -> Table {
    let row = |candidate: &CandidateReport| {
        [
            candidate.name.clone(),
            if candidate.formats.is_empty() { "unquantized".to_owned() } else { candidate.formats.join(", ") },
            size(candidate.weight_bytes),
            with_error(candidate.mean_kl, candidate.kl_standard_error),
            figure(candidate.p99_kl),
            percent(candidate.top1),
            format!("{:.3}", candidate.perplexity / report.source_perplexity),
        ]
    };
    let columns = [
        Column::left("candidate"),
        Column::left("formats"),
        Column::right("size"),
        Column::right("mean KL"),
        Column::right("99th percentile"),
        Column::right("top-1"),
        Column::right("perplexity ratio"),
    ];
    let mut table = Table::new(columns, report.candidates.iter().map(row));
    let of_assistant = report.candidates.iter().filter_map(|candidate| candidate.assistant.as_ref());
    for (row, assistant) in table.rows.iter_mut().zip(of_assistant) {
        row.extend([with_error(assistant.mean_kl, assistant.kl_standard_error), percent(assistant.top1)]);
    }
    if report.candidates[0].assistant.is_some() {
        table.columns.extend([Column::right("assistant's KL"), Column::right("its top-1")]);
    }
    table
}

/// It has no rows if there is only one text.
pub fn by_text(report: &CompareReport) -> Table {
    let texts = report.texts.iter().map(|text| Column::right(&text.name));
    let row = |candidate: &CandidateReport| {
        [candidate.name.clone()].into_iter().chain(candidate.kl_by_text.iter().copied().map(figure)).collect()
    };
    let rows = report.candidates.iter().filter(|_| report.texts.len() > 1).map(row);
    Table { columns: [Column::left("candidate")].into_iter().chain(texts).collect(), rows: rows.collect() }
}

/// Each candidate beside the next worse. The JSON has every pair.
pub fn differences(report: &CompareReport) -> Table {
    let row = |of_one: &[Difference]| {
        let nearest = &of_one[0];
        [
            name(report, nearest.better).to_owned(),
            name(report, nearest.worse).to_owned(),
            with_error(nearest.kl_gap, nearest.standard_error),
            if nearest.is_real { "real" } else { "may be chance" }.to_owned(),
        ]
    };
    let columns = [Column::left("better"), Column::left("worse"), Column::right("KL gap"), Column::left("verdict")];
    Table::new(columns, report.differences.chunk_by(|left, right| left.better == right.better).map(row))
}

pub fn conclusion(report: &CompareReport) -> String {
    let best = name(report, report.best);
    let is_tie = |difference: &&Difference| difference.better == report.best && !difference.is_real;
    let tied =
        Vec::from_iter(report.differences.iter().filter(is_tie).map(|difference| name(report, difference.worse)));
    if report.candidates.len() == 1 {
        format!("There is nothing to compare {best} with. `narrowcast verify` says whether it is sound.")
    } else if tied.is_empty() {
        format!("{best} is the closest to the source, by a real difference.")
    } else {
        format!("{best} is the closest to the source, but this text cannot tell it from {}.", tied.join(" or "))
    }
}

fn name(report: &CompareReport, index: u64) -> &str {
    &report.candidates[index as usize].name
}

fn with_error(mean: f64, error: f64) -> String {
    if error.is_finite() { format!("{} ± {}", figure(mean), figure(error)) } else { figure(mean) }
}

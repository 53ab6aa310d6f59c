//! The page of `compare`.

use narrowcast_jobs::{CandidateReport, CompareReport};
use serde_json::json;

use super::page;
use super::plot::{self, Mark, STANDARD_ERRORS, Tone};
use crate::render::compare::{by_text, candidates, conclusion, differences, serving};
use crate::render::printable;
use crate::render::verify::describe_text;

pub fn compare(report: &CompareReport) -> String {
    let mark = |(index, candidate): (u64, &CandidateReport)| Mark {
        bytes: candidate.weight_bytes,
        kl: candidate.mean_kl,
        error: (STANDARD_ERRORS * candidate.kl_standard_error).max(0.0),
        label: printable(candidate.name.trim_end_matches('/').rsplit('/').next().unwrap_or_default()),
        tone: if index == report.best { Tone::Chosen } else { Tone::Plain },
    };
    let marks = Vec::from_iter((0..).zip(&report.candidates).map(mark).filter(|mark| mark.kl.is_finite()));
    let context = json!({
        "report": report,
        "text": describe_text(&report.text),
        "serving": serving(report),
        "conclusion": conclusion(report),
        "candidates": candidates(report),
        "by_text": by_text(report),
        "differences": differences(report),
        "plot": plot::size_against_kl(&[], &marks),
    });
    page::render(include_str!("compare.html"), context)
}

//! The limits, and the verdict. `docs/benchmarks.md` gives the measurements behind the margins.
//!
//! `judge` holds each text's figures to the user's limits, or else to those that the baseline gives. `previous` holds
//! them to the last release's, `update` asks whether a fine-tune has survived, and `loss` puts the loss into words.

mod judge;
mod loss;
mod previous;
mod update;

pub(crate) use self::judge::Judge;
pub(crate) use self::loss::describe_loss;
pub use self::previous::Previous;
pub(crate) use self::previous::check_previous;
pub(crate) use self::update::judge_update;
use crate::{Check, Failure, LossLevel, VerifyReport};

/// A divergence that rounding to BF16 stays under, even on the text that a model is least steady on.
const NEGLIGIBLE_KL: f64 = 0.002;

/// The limits that the user gives. The first three take the place of what the baseline gives.
#[derive(Clone, Copy, Debug)]
pub struct Thresholds {
    /// The largest mean KL divergence that passes.
    pub max_kl: Option<f64>,
    /// The smallest top-1 agreement that passes.
    pub min_top1: Option<f64>,
    /// The largest relative error of a tensor that passes.
    pub max_tensor_error: Option<f64>,
    /// The largest 99th percentile of the divergence that passes.
    pub max_p99_kl: Option<f64>,
    /// The largest perplexity that passes, as a multiple of the source's.
    pub max_perplexity_ratio: Option<f64>,
    /// The largest mean KL divergence on the assistant's turns that passes.
    pub max_assistant_kl: Option<f64>,
    /// The smallest share of the assistant's turns that greedy decoding must reproduce.
    pub min_reproduced: Option<f64>,
}

/// What the checks have found so far.
#[derive(Default)]
pub(crate) struct Findings {
    pub failures: Vec<Failure>,
    pub warnings: Vec<String>,
}

impl Findings {
    pub fn fail(&mut self, check: Check, message: impl Into<String>) {
        self.failures.push(Failure::new(check, message));
    }
}

/// Puts the failures in order, and sets `passed`.
pub fn decide(report: &mut VerifyReport) {
    report.failures.sort_by_key(|failure| failure.check as u8);
    report.passed = report.failures.is_empty();
    if report.passed && report.loss.level == LossLevel::Heavy {
        report.warnings.push("the conversion is sound, but its loss is heavy, so some answers will change".into());
    }
}

/// Names the text that a message is about, if there are several.
fn on_text(text: &crate::TextFigures, text_count: usize) -> String {
    if text_count > 1 { format!(" on {}", text.text.name) } else { String::new() }
}

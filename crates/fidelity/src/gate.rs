//! The limits, and the verdict. `docs/benchmarks.md` gives the measurements behind the defaults.

use narrowcast_codec::{Codec, Format};
use narrowcast_decoder::RunnableModel;
use narrowcast_text::{Reader, Selection};
use narrowcast_weights::Weight;

use crate::{Check, Failure, LayerReport, Limits, VerifyReport};

/// What a sound conversion to one kind of format stays within.
pub(crate) struct Defaults {
    name: &'static str,
    max_kl: f64,
    /// For a mixture of experts that is unsure of the text.
    widened_kl: f64,
    min_top1: f64,
    pub max_tensor_error: f64,
}

/// A source that gives its likeliest token less than this, on average, is untrained or is reading noise.
/// Its choices of experts are then near ties, which any rounding reverses.
const MIN_CONFIDENCE: f64 = 0.25;

const UNQUANTIZED: Defaults =
    Defaults { name: "unquantized", max_kl: 0.02, widened_kl: 0.1, min_top1: 0.85, max_tensor_error: 0.01 };
const FP8: Defaults = Defaults { name: "fp8", max_kl: 0.1, widened_kl: 0.5, min_top1: 0.6, max_tensor_error: 0.08 };
const MXFP4: Defaults =
    Defaults { name: "mxfp4", max_kl: 0.75, widened_kl: 1.0, min_top1: 0.2, max_tensor_error: 0.35 };

/// Those of the coarsest format.
const WIDEST: &Defaults = &MXFP4;

/// The limits that the user gives. The others follow from the formats.
#[derive(Clone, Copy, Debug)]
pub struct Thresholds {
    /// The largest mean KL divergence that passes.
    pub max_kl: Option<f64>,
    /// The smallest top-1 agreement that passes.
    pub min_top1: Option<f64>,
    /// The largest relative error of a tensor that passes.
    pub max_tensor_error: Option<f64>,
}

pub(crate) fn defaults_of(weight: &Weight) -> &'static Defaults {
    match weight.format.map(Format::codec) {
        None => &UNQUANTIZED,
        Some(Codec::Fp8) => &FP8,
        Some(Codec::Mxfp4) => &MXFP4,
    }
}

/// The defaults are those of the candidate's coarsest format. A logits file does not say what made it, so it gets
/// the widest.
pub(crate) fn limits(
    thresholds: Thresholds,
    candidate: Option<&RunnableModel>,
    source_confidence: f64,
    has_experts: bool,
) -> Limits {
    let defaults = candidate.and_then(coarsest_defaults).unwrap_or(WIDEST);
    let widened = has_experts && source_confidence < MIN_CONFIDENCE;
    Limits {
        max_kl: thresholds.max_kl.unwrap_or(if widened { defaults.widened_kl } else { defaults.max_kl }),
        min_top1: thresholds.min_top1.unwrap_or(if widened { 0.0 } else { defaults.min_top1 }),
        source_confidence,
        widened,
        defaults: defaults.name.to_owned(),
    }
}

fn coarsest_defaults(candidate: &RunnableModel) -> Option<&'static Defaults> {
    let running_weights = candidate.model.weights.iter().filter(|weight| !weight.spec.site.draft);
    running_weights.map(defaults_of).max_by(|left, right| left.max_kl.total_cmp(&right.max_kl))
}

fn failure(check: Check, message: String) -> Failure {
    Failure { check, message, layer: None, tensor: None }
}

/// The failure of a candidate whose config ties a head that is not its embedding.
pub fn untied_head_failure() -> Failure {
    let message =
        "config.json sets tie_word_embeddings, but lm_head differs from the embedding, and a server may ignore it";
    failure(Check::Config, message.into())
}

/// Compares the settings of the forward pass. A changed window or rotary scaling need not show on a short text.
pub fn compare_configs([source, candidate]: [&RunnableModel; 2], report: &mut VerifyReport) {
    let differences = candidate.settings.differences(&source.settings);
    if !differences.is_empty() {
        let message = format!("config.json differs from the source's in {}", differences.join(", "));
        report.failures.push(failure(Check::Config, message));
    }
}

/// Holds the tokens that both give for the built-in text against each other, unless their files are the same.
pub fn compare_tokenizers(models: [&RunnableModel; 2], readers: &[Reader; 2], report: &mut VerifyReport) {
    let [source_reader, candidate_reader] = readers;
    let stores = models.map(|side| side.model.checkpoint.store);
    if source_reader.tokenizer_bytes().is_none() || narrowcast_text::same_files(stores) {
        return;
    }
    let Ok(expected) = source_reader.evaluation(Selection::default()) else { return };
    match candidate_reader.evaluation(Selection::default()) {
        Ok(found) if found.sequences == expected.sequences => {}
        Ok(_) => {
            let message = "the tokenizer or the chat template gives other tokens than the source's";
            report.failures.push(failure(Check::Tokenizer, message.into()));
        }
        Err(_) if candidate_reader.tokenizer_bytes().is_none() => {
            report.warnings.push(format!("{} has no tokenizer, and its source has one", report.candidate));
        }
        Err(error) => report.failures.push(failure(Check::Tokenizer, error.to_string())),
    }
}

/// Holds the figures to their limits, and sets `passed`.
pub fn decide(candidate: Option<&RunnableModel>, report: &mut VerifyReport) {
    if candidate.is_some_and(has_undeclared_quantization) {
        let message = "config.json has no quantization_config, so an engine would take the codes for weights";
        report.failures.push(failure(Check::Config, message.into()));
    }
    if report.limits.widened {
        report.warnings.push(format!(
            "the source gives its likeliest token only {:.0}% on average, so the default limits on the figures are \
             wide. For a trained model, use text that it knows",
            100.0 * report.limits.source_confidence
        ));
    }
    check_figures(report);
    report.failures.sort_by_key(|failure| failure.check as u8);
    report.passed = report.failures.is_empty();
}

fn has_undeclared_quantization(candidate: &RunnableModel) -> bool {
    candidate.model.quantization.is_none() && candidate.model.weights.iter().any(Weight::is_quantized)
}

fn check_figures(report: &mut VerifyReport) {
    let VerifyReport { mean_kl, top1, .. } = *report;
    let Limits { max_kl, min_top1, .. } = report.limits;
    let layer = worst_layer(&report.layers);
    let hint = layer.map_or(String::new(), |layer| format!("; the error grows most in layer {layer}"));
    let mut fail = |check, message: String| report.failures.push(Failure { layer, ..failure(check, message + &hint) });
    if mean_kl.is_infinite() {
        fail(Check::MeanKl, "some logits are NaN or infinite".into());
    } else if mean_kl > max_kl {
        fail(Check::MeanKl, format!("mean KL is {mean_kl:.6}, over the limit of {max_kl}"));
    }
    if top1 < min_top1 {
        fail(Check::Top1, format!("top-1 agreement is {top1:.4}, under the limit of {min_top1}"));
    }
}

/// The first layer that is not finite, or else the one that adds most to the error.
fn worst_layer(layers: &[LayerReport]) -> Option<u64> {
    let mut worst = None;
    let mut largest_growth = 0.0;
    let mut previous_error = 0.0;
    for report in layers {
        if !report.error.is_finite() {
            return Some(report.layer);
        }
        let growth = report.error - previous_error;
        if growth > 0.0 && growth >= largest_growth {
            worst = Some(report.layer);
            largest_growth = growth;
        }
        previous_error = report.error;
    }
    worst
}

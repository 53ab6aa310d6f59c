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
const LEAST_CONFIDENCE: f64 = 0.25;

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

/// A logits file does not say what made it, so it gets the widest.
pub(crate) fn limits(
    thresholds: Thresholds,
    candidate: Option<&RunnableModel>,
    source_confidence: f64,
    has_experts: bool,
) -> Limits {
    let running =
        candidate.into_iter().flat_map(|candidate| &candidate.model.weights).filter(|weight| !weight.spec.site.draft);
    let defaults =
        running.map(defaults_of).max_by(|left, right| left.max_kl.total_cmp(&right.max_kl)).unwrap_or(WIDEST);
    let widened = has_experts && source_confidence < LEAST_CONFIDENCE;
    Limits {
        max_kl: thresholds.max_kl.unwrap_or(if widened { defaults.widened_kl } else { defaults.max_kl }),
        min_top1: thresholds.min_top1.unwrap_or(if widened { 0.0 } else { defaults.min_top1 }),
        source_confidence,
        widened,
        defaults: defaults.name.to_owned(),
    }
}

fn failure(check: Check, message: String) -> Failure {
    Failure { check, message, layer: None, tensor: None }
}

/// The failure of a candidate whose config ties a head that is not its embedding.
pub fn false_tie() -> Failure {
    let message =
        "config.json sets tie_word_embeddings, but lm_head differs from the embedding, and a server may ignore it";
    failure(Check::Config, message.into())
}

/// A changed window or rotary scaling need not show on a short text.
pub fn compare_configs([source, candidate]: [&RunnableModel; 2], report: &mut VerifyReport) {
    let differences = candidate.settings.differences(&source.settings);
    if !differences.is_empty() {
        report.failures.push(failure(
            Check::Config,
            format!("config.json differs from the source's in {}", differences.join(", ")),
        ));
    }
}

/// Holds the tokens that both give for the built-in text against each other, unless their files are the same.
pub fn compare_tokenizers(models: [&RunnableModel; 2], readers: &[Reader; 2], report: &mut VerifyReport) {
    if readers[0].tokenizer_bytes().is_none()
        || narrowcast_text::same_files(models.map(|side| side.model.checkpoint.store))
    {
        return;
    }
    let [source, candidate] = readers.each_ref().map(|reader| reader.evaluation(Selection::default()));
    let message = match (source, candidate) {
        (Ok(_), Err(_)) if readers[1].tokenizer_bytes().is_none() => {
            return report.warnings.push(format!("{} has no tokenizer, and its source has one", report.candidate));
        }
        (Ok(_), Err(error)) => error.to_string(),
        (Ok(source), Ok(candidate)) if source.sequences != candidate.sequences => {
            "the tokenizer or the chat template gives other tokens than the source's".to_owned()
        }
        _ => return,
    };
    report.failures.push(failure(Check::Tokenizer, message));
}

/// Holds the figures to their limits, and sets `passed`.
pub fn decide(candidate: Option<&RunnableModel>, report: &mut VerifyReport) {
    let model = candidate.map(|candidate| candidate.model);
    if model
        .is_some_and(|model| model.quantization.is_none() && model.weights.iter().any(|weight| weight.is_quantized()))
    {
        let message = "config.json has no quantization_config, so an engine would take the codes for weights";
        report.failures.push(failure(Check::Config, message.into()));
    }

    let VerifyReport { mean_kl, top1, limits: Limits { max_kl, min_top1, .. }, .. } = *report;
    if report.limits.widened {
        report.warnings.push(format!(
            "the source gives its likeliest token only {:.0}% on average, so the default limits on the figures are \
             wide. For a trained model, use text that it knows",
            100.0 * report.limits.source_confidence
        ));
    }
    let layer = steepest(&report.layers);
    let place = layer.map_or(String::new(), |layer| format!("; the error grows most in layer {layer}"));
    let mut miss = |check, message: String| report.failures.push(Failure { layer, ..failure(check, message + &place) });
    if mean_kl.is_infinite() {
        miss(Check::MeanKl, "some logits are NaN or infinite".into());
    } else if mean_kl > max_kl {
        miss(Check::MeanKl, format!("mean KL is {mean_kl:.6}, over the limit of {max_kl}"));
    }
    if top1 < min_top1 {
        miss(Check::Top1, format!("top-1 agreement is {top1:.4}, under the limit of {min_top1}"));
    }
    report.failures.sort_by_key(|failure| failure.check as u8);
    report.passed = report.failures.is_empty();
}

/// The first layer that is not finite, or else the one that adds most to the error.
fn steepest(layers: &[LayerReport]) -> Option<u64> {
    let before = [0.0].into_iter().chain(layers.iter().map(|layer| layer.error));
    let growths = layers
        .iter()
        .zip(before)
        .map(|(layer, before)| (layer.layer, layer.error - before))
        .filter(|(_, growth)| *growth > 0.0);
    let broken = layers.iter().find(|layer| !layer.error.is_finite()).map(|layer| layer.layer);
    broken.or_else(|| growths.max_by(|left, right| left.1.total_cmp(&right.1)).map(|(layer, _)| layer))
}

//! How much was lost, in words, against what `docs/benchmarks.md` has measured on trained models.

use narrowcast_codec::Format;
use narrowcast_decoder::RunnableModel;

use super::{NEGLIGIBLE_KL, on_text};
use crate::{LossLevel, LossReport, TextFigures};

/// Each level, the mean KL divergence up to which it reaches, and what is known to cost as much.
const MARKS: [(LossLevel, f64, &str); 4] = [
    (LossLevel::Negligible, NEGLIGIBLE_KL, "no more than rounding to BF16 costs"),
    (LossLevel::Small, 0.05, "within what FP8 costs small models (0.01 to 0.05)"),
    (LossLevel::Moderate, 0.15, "about what calibrated MXFP4 costs small models (0.05 to 0.14)"),
    (LossLevel::Heavy, f64::INFINITY, "more than calibrated MXFP4 costs small models (0.05 to 0.14)"),
];
/// The loss is heavy, whatever the divergence, if no more than this share of the source's reproduced turns is left.
const HEAVY_TURNS_LEFT: f64 = 0.75;
/// Fewer lost turns than this may be chance.
const FEWEST_LOST_TURNS: u64 = 2;

/// `is_plain` says that the candidate is plainly rounded, and `layer` is where its error grows most.
pub(crate) fn describe_loss(
    texts: &[TextFigures],
    candidate: Option<&RunnableModel>,
    is_plain: bool,
    layer: Option<u64>,
) -> LossReport {
    let losses = texts.iter().map(|text| of_text(text, &on_text(text, texts.len())));
    let (level, summary) = losses.rev().max_by_key(|(level, _)| *level).expect("a run has a text");
    let advice = candidate.filter(|_| level >= LossLevel::Moderate).and_then(|model| advice(model, is_plain, layer));
    LossReport { level, summary, advice }
}

/// In chats, only the assistant's turns are ever generated.
fn of_text(text: &TextFigures, place: &str) -> (LossLevel, String) {
    let (kl, top1, part) = match &text.assistant {
        Some(turns) => (turns.mean_kl, turns.top1, " on the assistant's turns"),
        None => (text.mean_kl, text.top1, ""),
    };
    let (mut level, _, mark) =
        MARKS.into_iter().find(|(_, largest, _)| kl <= *largest).expect("the last mark has no end");
    let changed = 100.0 * (1.0 - top1);
    let mut summary =
        format!("Mean KL{part}{place} is {kl:.4}, {mark}. The first choice changes at {changed:.1}% of those tokens.");
    if let Some(turns) = text.assistant.as_ref().filter(|turns| turns.source_reproduced > 0) {
        summary += &format!(
            " Greedy decoding reproduces {} of the {} turns, and the source's {}.",
            turns.reproduced, turns.turns, turns.source_reproduced
        );
        let has_few_left = turns.reproduced as f64 <= HEAVY_TURNS_LEFT * turns.source_reproduced as f64;
        if has_few_left && turns.reproduced + FEWEST_LOST_TURNS <= turns.source_reproduced {
            level = LossLevel::Heavy;
        }
    }
    (level, summary)
}

fn advice(candidate: &RunnableModel, is_plain: bool, layer: Option<u64>) -> Option<String> {
    let weights = &candidate.model.weights;
    let is_coarse = |format: Option<Format>| format.is_some_and(Format::is_packed);
    let is_coarse_outside_experts =
        weights.iter().any(|weight| is_coarse(weight.format) && !weight.spec.role.is_routed());
    let other_scheme = if is_coarse_outside_experts && candidate.architecture.experts().is_some() {
        let has_mxfp4 = weights.iter().any(|weight| weight.format == Some(Format::Mxfp4));
        format!("keep attention in FP8 with --scheme {}", if has_mxfp4 { "mxfp4-fp8" } else { "nvfp4-fp8" })
    } else if weights.iter().any(|weight| is_coarse(weight.format)) {
        "use --scheme fp8-block or fp8-channel".to_owned()
    } else if weights.iter().any(|weight| weight.is_quantized()) {
        format!("leave layer {}, where the error grows most, unquantized with --keep", layer?)
    } else {
        return None;
    };
    let calibration =
        if is_plain { "calibrate on text like this with --calibration" } else { "calibrate on more text like this" };
    Some(format!("To lose less, {calibration}, or {other_scheme}."))
}

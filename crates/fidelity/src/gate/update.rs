//! Whether a fine-tune's update has survived its conversion.
//!
//! With `f`, `b` and `c` for the distributions of the fine-tune, the base and the candidate, the share that is kept is
//! `sum (f - b)(log c - log b)` over `sum (f - b)(log f - log b)`. It is linear in the candidate's logits, so noise that
//! has nothing to do with the update averages out of it. Both sums are made of KL divergences.

use super::Findings;
use crate::figures::{Estimate, Figures, divergence};
use crate::measure::BaseSums;
use crate::{BaseReport, Check};

/// With less than this share of the update, a candidate is nearer to the base than to the fine-tune.
const HALF: f64 = 0.5;
/// Less than this gets a warning.
const MOST: f64 = 0.9;
/// A difference counts if it is so many standard errors.
const STANDARD_ERRORS: f64 = 2.0;
/// Two models that are nearer than this differ by f32's rounding.
const SAME_MODEL_KL: f64 = 1e-9;

pub(crate) struct Update {
    /// `None` if the text shows no update at all.
    pub kept: Option<f64>,
    pub base_kl: f64,
    pub base: BaseReport,
}

/// A candidate passes if its predictions or its weights show the update. The weights do so on any text, and the
/// predictions where a calibration has carried an update that is smaller than a rounding step.
pub(crate) fn judge_update(
    figures: &Figures,
    sums: &BaseSums,
    name: &str,
    weights_kept: Option<f64>,
    findings: &mut Findings,
) -> Update {
    let tokens = Vec::from_iter(0..figures.sums.len());
    let base_kl = figures.mean_kl(&sums.source_base, &tokens).mean;
    let converted_kl = figures.mean_kl(&sums.source_rounded_base, &tokens).mean;
    let candidate_kl = figures.mean_kl(&figures.sums, &tokens).mean;
    let kept = share_kept(figures, sums, &tokens).filter(|kept| base_kl > SAME_MODEL_KL && kept.mean.is_finite());
    let lead = figures
        .estimate(&tokens, |token| divergence(&sums.source_rounded_base[token]) - divergence(&figures.sums[token]));
    let is_nearer = lead.mean > STANDARD_ERRORS * lead.error;
    let is_in_predictions = is_nearer && kept.is_some_and(|kept| kept.mean - STANDARD_ERRORS * kept.error >= HALF);
    let is_in_weights = weights_kept.is_some_and(|share| share >= HALF);

    let percent = |share: f64| format!("{:.0}%", 100.0 * share.max(0.0));
    let shares = [(kept.map(|kept| kept.mean), "predictions"), (weights_kept, "weights")].into_iter();
    let shares: Vec<_> =
        shares.filter_map(|(share, of)| Some(format!("{} of the change in {of}", percent(share?)))).collect();
    let shares = shares.join(" and ");
    let divergences = format!("mean KL {candidate_kl:.6} against {converted_kl:.6}");
    if shares.is_empty() {
        findings.warnings.push(format!("the source does not differ from its base, {name}"));
    } else if !is_in_predictions && !is_in_weights {
        let nearness = if is_nearer { "hardly nearer" } else { "no nearer" };
        let message = format!(
            "the fine-tune is lost: the candidate is {nearness} to it than the base's own conversion ({divergences}), and \
             keeps {shares}. Convert the fine-tune itself and, if its base was quantized, calibrate on the fine-tune's data"
        );
        findings.fail(Check::Update, message);
    } else if !is_nearer {
        findings.warnings.push(format!(
            "the weights have the fine-tune's update, but on this text the candidate is no nearer to the fine-tune than the \
             base's own conversion ({divergences}). Verify on text like the fine-tune's data, or use a finer format"
        ));
    } else if kept.is_some_and(|kept| kept.mean + STANDARD_ERRORS * kept.error < MOST) {
        findings.warnings.push(format!("the candidate keeps only part of the fine-tune: {shares}"));
    }
    let update_standard_error = kept.map(|kept| kept.error).filter(|error| error.is_finite());
    let base = BaseReport { name: name.to_owned(), converted_kl, update_standard_error, weights_kept };
    Update { kept: kept.map(|kept| kept.mean), base_kl, base }
}

fn share_kept(figures: &Figures, sums: &BaseSums, tokens: &[usize]) -> Option<Estimate> {
    let update = |token: usize| divergence(&sums.source_base[token]) + divergence(&sums.base_source[token]);
    let kept = |token: usize| {
        divergence(&sums.source_base[token]) - divergence(&figures.sums[token])
            + divergence(&sums.base_candidate[token])
    };
    let mean_update = figures.estimate(tokens, update).mean;
    let mean = figures.estimate(tokens, kept).mean / mean_update;
    let error = figures.estimate(tokens, |token| kept(token) - mean * update(token)).error / mean_update;
    (mean_update > 0.0).then_some(Estimate { mean, error })
}

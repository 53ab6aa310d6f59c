//! From a calibration's findings to the manifest, the statistics file and the warnings.

use narrowcast_calibrate::Findings;
use narrowcast_decoder::RunnableModel;
use narrowcast_plan::{Action, Fallback, Plan};
use narrowcast_text::count_tokens;
use narrowcast_writer::{Calibrated, CalibrationRecord, HeldOut};
use serde_json::{Value, json};

use super::data::Data;

/// With fewer tokens than this, a typical expert's Hessian says little.
const FEW_EXPERT_TOKENS: u64 = 256;

pub(super) fn of_findings(findings: Findings, data: &Data, runnable: &RunnableModel) -> Calibrated {
    let mut record = data.record.clone();
    record.expert_tokens = min_median_max(findings.loads.concat());
    record.folds = findings.smoothed_sites;
    record.held_out = held_out_record(&findings, data);
    let statistics = routing_statistics(&findings, record.tokens, runnable);
    let fallbacks =
        findings.fallbacks.into_iter().map(|(reason, names)| Fallback::naming(reason, Vec::from_iter(names)));
    Calibrated { record, fallbacks: fallbacks.collect(), statistics }
}

/// [`of_findings`], where every weight was rounded to nearest after all.
pub(super) fn of_rejected(mut findings: Findings, plan: &Plan, data: &Data, runnable: &RunnableModel) -> Calibrated {
    let planned = plan.model.weights.iter().zip(&plan.actions);
    let rounded =
        planned.filter(|(_, action)| matches!(action, Action::Encode(..))).map(|(weight, _)| weight.spec.name.clone());
    let reason = "rounded to nearest: calibration measured worse on held-out text".to_owned();
    findings.fallbacks = [(reason, rounded.collect())].into();
    findings.smoothed_sites = 0;
    of_findings(findings, data, runnable)
}

fn min_median_max(mut counts: Vec<u64>) -> Option<[u64; 3]> {
    counts.sort_unstable();
    let max = *counts.last()?;
    Some([counts[0], counts[counts.len() / 2], max])
}

/// How GPTQ compared with plain rounding, if any text was held out.
fn held_out_record(findings: &Findings, data: &Data) -> Option<HeldOut> {
    let comparison = findings.held_out?;
    let [mean_kl, rtn_mean_kl] = comparison.mean_kl;
    let [top1, rtn_top1] = comparison.top1;
    let mut held_out = HeldOut::default();
    held_out.sequences = data.held_out.len() as u64;
    held_out.tokens = data.counted_held_out.len() as u64;
    held_out.repeated_tokens = count_tokens(&data.held_out) - held_out.tokens;
    held_out.mean_kl = mean_kl;
    held_out.rtn_mean_kl = rtn_mean_kl;
    held_out.top1 = top1;
    held_out.rtn_top1 = rtn_top1;
    held_out.gap_standard_error = Some(comparison.gap_standard_error);
    held_out.rejected = comparison.is_worse();
    Some(held_out)
}

/// The tokens that each layer routed to each expert, with a row of zeros for a dense layer. `None` for a dense model.
fn routing_statistics(findings: &Findings, tokens: u64, runnable: &RunnableModel) -> Option<Value> {
    let experts = runnable.architecture.experts()?;
    let routing = runnable.settings.routing?;
    let row = |loads: &Vec<u64>| if loads.is_empty() { vec![0; experts.count] } else { loads.clone() };
    let counts: Vec<_> = findings.loads.iter().map(row).collect();
    Some(json!({"version": 1, "tokens": tokens, "experts_per_token": routing.chosen, "logical_count": counts}))
}

/// It is an estimate from before the run, so that a dry run gives it too.
pub(super) fn few_tokens_warning(data: &Data, runnable: &RunnableModel) -> Option<String> {
    let experts = runnable.architecture.experts()?.count as u64;
    let experts_per_token = runnable.settings.routing?.chosen as u64;
    let tokens_per_expert = data.record.tokens * experts_per_token / experts;
    if tokens_per_expert >= FEW_EXPERT_TOKENS {
        return None;
    }
    let enough = (FEW_EXPERT_TOKENS * experts).div_ceil(experts_per_token);
    Some(format!(
        "the data gives too few tokens for each expert: {tokens_per_expert} on average. Give --calibration at least \
         {enough} tokens"
    ))
}

/// What the user should know of a calibration that gained nothing.
pub(in crate::convert) fn held_out_warning(record: &CalibrationRecord) -> Option<String> {
    let held_out = record.held_out.as_ref().filter(|found| found.mean_kl > found.rtn_mean_kl)?;
    let figures = format!("mean KL {:.6} against {:.6}", held_out.mean_kl, held_out.rtn_mean_kl);
    let finding = if held_out.rejected {
        format!("was worse than plain rounding ({figures}), so the output is plainly rounded")
    } else {
        format!("is no better than plain rounding ({figures}, which is within the error bar)")
    };
    Some(format!("on held-out text, calibration {finding}. Give it more data, or use --method rtn"))
}

//! From a calibration's findings to the manifest, the statistics file and the warnings.

use narrowcast_calibrate::Findings;
use narrowcast_decoder::RunnableModel;
use narrowcast_plan::{Action, Fallback, Plan};
use narrowcast_writer::{Calibrated, CalibrationRecord, HeldOut};

use super::data::{Data, tokens_of};

/// With fewer tokens than this, the middle expert's Hessian says little.
const FEW_EXPERT_TOKENS: u64 = 256;

pub(super) fn outcome(findings: Findings, data: &Data, runnable: &RunnableModel) -> Calibrated {
    let mut record = data.record.clone();
    let mut loads = findings.loads.concat();
    loads.sort_unstable();
    record.expert_tokens = loads.last().map(|&most| [loads[0], loads[loads.len() / 2], most]);
    record.folds = findings.folds;
    record.held_out = findings.proof.map(|proof| {
        let mut held_out = HeldOut::default();
        held_out.sequences = data.held_out.len() as u64;
        held_out.tokens = tokens_of(&data.held_out);
        [held_out.mean_kl, held_out.rtn_mean_kl] = proof.mean_kl;
        [held_out.top1, held_out.rtn_top1] = proof.top1;
        held_out.gap_standard_error = Some(proof.gap_standard_error);
        held_out.rejected = proof.is_worse();
        held_out
    });
    let statistics = runnable.architecture.experts().zip(runnable.settings.routing).map(|(experts, routing)| {
        let counts = findings.loads.iter().map(|loads| if loads.is_empty() { vec![0; experts.count] } else { loads.clone() });
        serde_json::json!({"version": 1, "tokens": record.tokens, "experts_per_token": routing.chosen, "logical_count": Vec::from_iter(counts)})
    });
    let fallbacks =
        findings.fallbacks.into_iter().map(|(reason, names)| Fallback::naming(reason, Vec::from_iter(names)));
    Calibrated { record, fallbacks: fallbacks.collect(), statistics }
}

/// [`outcome`], where every weight was rounded to nearest after all.
pub(super) fn rejected(mut findings: Findings, plan: &Plan, data: &Data, runnable: &RunnableModel) -> Calibrated {
    let planned = plan.model.weights.iter().zip(&plan.actions);
    let rounded =
        planned.filter(|(_, action)| matches!(action, Action::Encode(..))).map(|(weight, _)| weight.spec.name.clone());
    let reason = "rounded to nearest: calibration measured worse on held-out text".to_owned();
    findings.fallbacks = [(reason, rounded.collect())].into();
    findings.folds = 0;
    outcome(findings, data, runnable)
}

/// Before the run, so that a dry run gives it too.
pub(super) fn thin_data(data: &Data, runnable: &RunnableModel) -> Option<String> {
    let (experts, routing) = runnable.architecture.experts().zip(runnable.settings.routing)?;
    let each = data.record.tokens * routing.chosen as u64 / experts.count as u64;
    let enough = (FEW_EXPERT_TOKENS * experts.count as u64).div_ceil(routing.chosen as u64);
    (each < FEW_EXPERT_TOKENS).then(|| {
        format!("the data gives too few tokens for each expert: {each} on average. Give --calibration at least {enough} tokens")
    })
}

/// What the user should know of a calibration that gained nothing.
pub(crate) fn proof_warning(record: &CalibrationRecord) -> Option<String> {
    let HeldOut { mean_kl, rtn_mean_kl, rejected, .. } = record.held_out.as_ref()?;
    let figures = format!("mean KL {mean_kl:.6} against {rtn_mean_kl:.6}");
    let finding = match rejected {
        true => format!("was worse than plain rounding ({figures}), so the output is plainly rounded"),
        false => format!("is no better than plain rounding ({figures}, which is within the error bar)"),
    };
    (mean_kl > rtn_mean_kl)
        .then(|| format!("on held-out text, calibration {finding}. Give it more data, or use --method rtn"))
}

//! The figures of the layers, and what a run has and has not covered.

use std::collections::BTreeMap;

use narrowcast_arch::Role;
use narrowcast_compute::Backend;
use narrowcast_decoder::{Decoder, RunnableModel};

use crate::{LayerReport, RoundedInputs, UnusedTensors};

/// The first layer that is not finite, or else the one that adds most to the error.
pub(crate) fn worst_layer(layers: &[LayerReport]) -> Option<u64> {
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

/// The mean over the layers that have experts.
pub(crate) fn routing_changed(layers: &[LayerReport]) -> Option<f64> {
    let shares: Vec<_> = layers.iter().filter_map(|layer| layer.routing_changed).collect();
    (!shares.is_empty()).then(|| shares.iter().sum::<f64>() / shares.len() as f64)
}

/// The tensors that the text never used, by the reason.
pub(crate) fn unused<B: Backend>(decoder: &Decoder<B>) -> Vec<UnusedTensors> {
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    for spec in decoder.unused().map(|weight| &weight.spec) {
        let reason = match spec.role {
            _ if spec.site.draft => "multi-token prediction plays no part in the logits",
            role if role.is_routed() => "no token chose the expert",
            Role::Vision => "text does not pass a vision tower",
            Role::Head => "the config ties the head to the embedding",
            Role::KvScale => "the KV cache is not rounded here",
            _ if spec.optional => "the layer takes an earlier one's keys and values",
            _ if spec.name.contains(".attn.compressor.") => "no sequence is as long as the runs that are pooled",
            _ if spec.name.contains(".indexer.") => "no sequence is longer than the indexer's top-k",
            _ => "no part of the forward pass",
        };
        by_reason.entry(reason).or_default().push(spec.name.clone());
    }
    by_reason.into_iter().map(|(reason, names)| UnusedTensors { reason: reason.to_owned(), names }).collect()
}

/// How many quantized matrices have their inputs rounded in each way.
pub(crate) fn rounded_inputs(candidate: &RunnableModel) -> Vec<RoundedInputs> {
    let mut counts = BTreeMap::new();
    for weight in candidate.model.weights.iter().filter(|weight| weight.is_quantized() && !weight.spec.site.draft) {
        let rounding =
            candidate.input_rounding(weight).map_or("not rounded".to_owned(), |known| known.rounding.to_string());
        *counts.entry(rounding).or_default() += 1;
    }
    counts.into_iter().map(|(rounding, tensors)| RoundedInputs { rounding, tensors }).collect()
}

/// What a report lacks because a side is a file.
pub(crate) fn unavailable(has_both_models: bool, [ran_source, has_candidate_model]: [bool; 2]) -> Vec<String> {
    let figures = [
        (has_both_models, "the comparison of each tensor, so damage where the text does not reach goes unseen"),
        (has_both_models, "an exact baseline, so the default limits are wider"),
        (has_both_models, "the comparison of the configs and the tokenizers"),
        (ran_source && has_candidate_model, "the error after each layer, and how often routing changed"),
        (has_candidate_model, "the tensors that the text never used"),
    ];
    figures.into_iter().filter(|(available, _)| !available).map(|(_, figure)| figure.to_owned()).collect()
}

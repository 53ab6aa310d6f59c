//! The static scales of NVFP4 inputs.

use std::collections::BTreeMap;

use narrowcast_arch::Role;
use narrowcast_codec::nvfp4_input_divisor;
use narrowcast_weights::Weight;

use crate::{CalibrationSetup, Error, Findings};

const UNVISITED: &str = "given the input scale of its layer's other experts: no token chose the expert";

/// Gives a scale to each of a layer's matrices whose input is rounded. Fused matrices share one, and so do all experts:
/// some kernels take the layer's widest anyway, and that also covers an expert that no token chose.
pub(crate) fn stash(
    setup: &CalibrationSetup,
    layer: usize,
    peaks: &BTreeMap<Role, f32>,
    loads: &[u64],
    findings: &mut Findings,
) -> Result<(), Error> {
    let model = setup.runnable.model;
    let is_scaled = |weight: &&Weight| {
        weight.spec.site.layer == Some(layer)
            && weight.spec.is_matrix()
            && setup.runnable.input_rounding(weight).is_some()
    };
    let scaled = Vec::from_iter(model.weights.iter().filter(is_scaled));
    for &weight in scaled.iter().filter(|weight| weight.spec.site.expert.unwrap_or(0) == 0) {
        let fused = scaled.iter().filter(|other| model.tensor_scale_key(other) == model.tensor_scale_key(weight));
        let found = Vec::from_iter(fused.filter_map(|part| peaks.get(&part.spec.role).copied()));
        if !found.iter().all(|peak| peak.is_finite()) {
            return Err(setup.overflow());
        }
        let Some(peak) = found.into_iter().reduce(f32::max) else {
            return Err(model
                .fault(weight, "had no input to measure a scale on. Leave it unquantized with --keep")
                .into());
        };
        setup.stash.put_input_divisor(weight, nvfp4_input_divisor(peak))?;
    }
    for weight in scaled.iter().filter(|weight| weight.spec.site.expert.is_some_and(|expert| loads[expert] == 0)) {
        findings.record_fallback(UNVISITED, weight);
    }
    Ok(())
}

//! The scales of an FP8 KV cache. They have no true values, but they must suit what the model caches.

use narrowcast_arch::Role;
use narrowcast_codec::{E4M3, Kernels};
use narrowcast_weights::{Model, Weight};

use crate::{Check, Error, Failure};

/// How many times a scale's range the largest cached value may be. Other text has other peaks, but not by so much.
const MOST_CLIPPING: f32 = 4.0;
/// How many times the largest cached value a measured scale's range may be.
const MOST_HEADROOM: f32 = 64.0;
/// What engines use where nothing was measured.
const DEFAULT_SCALE: f32 = 1.0;

/// `peaks` has each layer's largest key and value.
pub(crate) fn check_kv_scales(model: &Model, peaks: &[[f32; 2]], kernels: Kernels) -> Result<Vec<Failure>, Error> {
    let mut failures = Vec::new();
    let is_scale = |weight: &&Weight| weight.spec.role == Role::KvScale && weight.is_readable() && weight.values() > 0;
    for weight in model.weights.iter().filter(is_scale) {
        let [rows, _] = weight.matrix();
        let scales = model.unchecked_band(weight, 0..rows)?.values(kernels);
        let name = &weight.spec.name;
        let layer = weight.spec.site.layer;
        let peak = layer.and_then(|layer| peaks.get(layer)).map(|peaks| peaks[usize::from(name.ends_with("v_scale"))]);
        if let Some(fault) = fault(&scales, peak.filter(|peak| peak.is_normal())) {
            let failure = Failure::new(Check::Tensor, format!("the KV-cache scale {name} {fault}"));
            failures.push(Failure { layer: layer.map(|layer| layer as u64), tensor: Some(name.clone()), ..failure });
        }
    }
    Ok(failures)
}

fn fault(scales: &[f32], peak: Option<f32>) -> Option<String> {
    if let Some(scale) = scales.iter().find(|scale| !(scale.is_normal() && **scale > 0.0)) {
        return Some(format!("is {scale}, and must be a positive number"));
    }
    let peak = peak?;
    let scale = scales.iter().copied().fold(0.0, f32::max);
    let range = scale * E4M3.largest();
    if peak > MOST_CLIPPING * range {
        Some(format!("is {scale}, which clips at {range}, and the model caches values up to {peak}"))
    } else if range > MOST_HEADROOM * peak && scale != DEFAULT_SCALE {
        Some(format!("is {scale}, which is for values up to {range}, and the model caches none over {peak}"))
    } else {
        None
    }
}

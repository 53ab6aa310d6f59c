//! NVFP4's scale for the whole tensor, which all the matrices that an engine fuses must share.

use std::collections::HashMap;
use std::sync::Mutex;

use narrowcast_codec::{Component, Format, Kernels, largest_nvfp4_scale, nvfp4_divisor};
use narrowcast_plan::{Action, Item, OutputShard, Plan};
use narrowcast_weights::{Error, Overrides, Scratch, Stash, TensorScaleKey, Weight};

/// About how much of a weight is read at once.
const BAND_BYTES: usize = 1 << 20;

/// The divisors of one shard. A plan keeps fused matrices in one shard, so they are all at hand.
pub(crate) struct Divisors<'a> {
    plan: &'a Plan<'a>,
    stash: Option<&'a Stash>,
    kernels: Kernels,
    fused: HashMap<TensorScaleKey, FusedMatrices>,
}

#[derive(Default)]
struct FusedMatrices {
    weights: Vec<usize>,
    /// The first piece that needs it finds it, just before the same pages are encoded.
    divisor: Mutex<Option<f32>>,
}

impl<'a> Divisors<'a> {
    pub fn new(plan: &'a Plan<'a>, shard: &OutputShard, stash: Option<&'a Stash>, kernels: Kernels) -> Self {
        let mut fused: HashMap<_, FusedMatrices> = HashMap::new();
        for &index in shard.items.iter().filter(|item| item.has_divisor()).flat_map(|item| &item.weights) {
            fused.entry(plan.model.tensor_scale_key(&plan.model.weights[index])).or_default().weights.push(index);
        }
        Self { plan, stash, kernels, fused }
    }

    /// That of an NVFP4 weight of the shard.
    pub fn of(&self, weight: &Weight) -> Result<f32, Error> {
        let fused = &self.fused[&self.plan.model.tensor_scale_key(weight)];
        let mut known = fused.divisor.lock().expect("nothing panics under this lock");
        if let Some(divisor) = *known {
            return Ok(divisor);
        }
        let weights = Vec::from_iter(fused.weights.iter().map(|&index| &self.plan.model.weights[index]));
        let divisor = if self.plan.actions[fused.weights[0]] == Action::CopyCodes(Format::Nvfp4) {
            self.stored_divisor(&weights)?
        } else {
            let scales = weights.iter().map(|weight| self.largest_scale(weight)).collect::<Result<Vec<_>, _>>()?;
            nvfp4_divisor(scales.into_iter().fold(0.0, f32::max))
        };
        Ok(*known.insert(divisor))
    }

    /// All that an item stores, in its order.
    pub fn of_item(&self, item: &Item) -> Result<Vec<f32>, Error> {
        let weights = item.weights.iter().map(|&index| &self.plan.model.weights[index]);
        let mut divisors = Vec::new();
        for (component, _) in &item.side_tensors {
            for weight in weights.clone() {
                match component {
                    Component::TensorDivisor => divisors.push(self.of(weight)?),
                    Component::InputDivisor => {
                        divisors.push(self.stash.expect("inputs are measured").input_divisor(weight)?)
                    }
                    _ => break,
                }
            }
        }
        Ok(divisors)
    }

    fn stored_divisor(&self, weights: &[&Weight]) -> Result<f32, Error> {
        let model = self.plan.model;
        let divisor_of = |weight| Ok::<_, Error>(model.band(weight, 0..1)?.divisor().expect("NVFP4 has a divisor"));
        let divisor = divisor_of(weights[0])?;
        for weight in weights {
            let problem = if divisor_of(weight)? != divisor {
                format!("has another global scale than {}, and engines fuse the two under one", weights[0].spec.name)
            } else if !(divisor.is_normal() && divisor > 0.0) {
                "has a global scale that is not a positive number".to_owned()
            } else {
                continue;
            };
            return Err(model.fault(weight, format!("{problem}. Decode it with --scheme bf16, and quantize that")));
        }
        Ok(divisor)
    }

    /// Of the scales that calibration chose, or of those that rounding may choose.
    fn largest_scale(&self, weight: &Weight) -> Result<f32, Error> {
        let model = self.plan.model;
        let mut scratch = Scratch::default();
        let mut largest = 0f32;
        for rows in weight.bands(BAND_BYTES) {
            if let Some(stashed) = self.stash.map(|stash| stash.band(weight, rows.clone())).transpose()?.flatten() {
                largest = stashed.scales().iter().copied().fold(largest, f32::max);
                continue;
            }
            let band = model.band(weight, rows)?;
            for strip in band.strips() {
                let values = band.rows(strip, self.kernels, &mut scratch);
                let peak = self.kernels.peak(values.element, values.bytes).map_err(|_| model.not_finite(weight))?;
                largest = largest.max(largest_nvfp4_scale(peak));
            }
        }
        Ok(largest)
    }
}

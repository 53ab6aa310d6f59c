//! A decoder written from the formats' specifications.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use half::{bf16, f16};
use safetensors::Dtype;

use super::{Model, Tensor};

const E2M1: [f32; 16] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];
static E4M3: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let value = |code: i32| {
        let magnitude = match (code >> 3 & 15, (code & 7) as f32) {
            (15, 7.0) => f32::NAN,
            (0, mantissa) => mantissa / 8.0 * 2f32.powi(-6),
            (exponent, mantissa) => (1.0 + mantissa / 8.0) * 2f32.powi(exponent - 7),
        };
        if code < 128 { magnitude } else { -magnitude }
    };
    (0..256).map(value).collect()
});

impl Tensor {
    /// One-byte types other than E4M3 are read as E8M0.
    pub fn values(&self) -> Vec<f32> {
        match self.dtype {
            Dtype::BF16 => self.data.as_chunks().0.iter().map(|bytes| bf16::from_le_bytes(*bytes).to_f32()).collect(),
            Dtype::F16 => self.data.as_chunks().0.iter().map(|bytes| f16::from_le_bytes(*bytes).to_f32()).collect(),
            Dtype::F32 => self.data.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect(),
            Dtype::F8_E4M3 => self.data.iter().map(|&code| E4M3[code as usize]).collect(),
            _ => self.data.iter().map(|&byte| 2f64.powi(i32::from(byte) - 127) as f32).collect(),
        }
    }

    pub fn ids(&self) -> Vec<i64> {
        self.data.as_chunks().0.iter().map(|bytes| i64::from_le_bytes(*bytes)).collect()
    }

    fn decode(&self, scales: &Self, divisor: f32) -> Vec<f32> {
        let multipliers = scales.values();
        if self.dtype != Dtype::F8_E4M3 {
            let codes = self.data.iter().flat_map(|pair| [pair & 15, pair >> 4]);
            let group = 2 * self.data.len() / multipliers.len();
            let value = |code: u8| if self.dtype == Dtype::I32 { f32::from(code) - 8.0 } else { E2M1[code as usize] };
            return codes
                .enumerate()
                .map(|(index, code)| value(code) * (multipliers[index / group] / divisor))
                .collect();
        }
        let rows = self.shape[0];
        let columns = self.shape[1];
        let [height, width] = if scales.shape == [rows, 1] { [1, columns] } else { [128, 128] };
        assert_eq!(scales.shape, [rows.div_ceil(height), columns.div_ceil(width)]);
        let scale = |index: usize| multipliers[index / columns / height * scales.shape[1] + index % columns / width];
        self.values().into_iter().enumerate().map(|(index, value)| value * scale(index)).collect()
    }
}

impl Model {
    /// Every weight's values under its unquantized name; gpt-oss's and GraniteMoE's experts as unquantized ones are
    /// stored, and Qwen's one by one.
    pub fn decoded(&self) -> BTreeMap<String, Vec<f32>> {
        let mut weights = BTreeMap::<_, Vec<_>>::new();
        for (name, tensor) in &self.unstacked().tensors {
            let is_deepseek_scale = name
                .strip_suffix(".scale")
                .is_some_and(|module| self.tensors.contains_key(&format!("{module}.weight")));
            if is_deepseek_scale
                || ["_scale_inv", "weight_scale", "_scales", "_global_scale", "weight_shape"]
                    .iter()
                    .any(|ending| name.ends_with(ending))
            {
                continue;
            }
            let stem = name.trim_end_matches("_packed").trim_end_matches("_blocks");
            let scales = ["_scale_inv", "_scale", "_scales"]
                .iter()
                .find_map(|ending| self.tensors.get(&format!("{stem}{ending}")))
                .or(stem.strip_suffix(".weight").and_then(|module| self.tensors.get(&format!("{module}.scale"))));
            assert_eq!(scales.is_some(), tensor.dtype.bitsize() == 8 || name.ends_with("_packed"), "{name}");
            let divisor = self.tensors.get(&format!("{stem}_global_scale")).map_or(1.0, |divisor| divisor.values()[0]);
            let mut values = scales.map_or_else(|| tensor.values(), |scales| tensor.decode(scales, divisor));
            if let [_, rows, groups, 16] = tensor.shape[..] {
                let columns = groups * 32;
                let size = rows * groups * 32;
                values = (0..values.len())
                    .map(|at| values[at / size * size + at % rows * columns + at % size / rows])
                    .collect();
            }
            weights.insert(stem.to_owned(), values);
        }
        if self.config["model_type"] == "granitemoe" {
            for (layer, expert) in (0..2).flat_map(|layer| (0..4).map(move |expert| (layer, expert))) {
                let block = format!("model.layers.{layer}.block_sparse_moe");
                for (part, stack) in [("gate", "input"), ("up", "input"), ("down", "output")] {
                    if let Some(values) = weights.remove(&format!("{block}.experts.{expert}.{part}_proj.weight")) {
                        weights.entry(format!("{block}.{stack}_linear.weight")).or_default().extend(values);
                    }
                }
            }
        }
        weights
    }
}

pub fn relative_error(source: &[f32], found: &[f32]) -> f64 {
    assert_eq!(source.len(), found.len());
    let error: f64 = source.iter().zip(found).map(|(source, found)| f64::from(source - found).powi(2)).sum();
    (error / source.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().max(1e-300)).sqrt()
}

/// Requires the same weights, each within `bound`. Rounding costs under 3% in FP8 and under 13% in MXFP4.
pub fn assert_close(source: &Model, found: &Model, bound: f64) {
    let source = source.decoded();
    let found = found.decoded();
    assert!(source.keys().eq(found.keys()), "{:?} became {:?}", source.keys(), found.keys());
    for (name, values) in &source {
        let error = relative_error(values, &found[name]);
        assert!(error <= bound, "{name} is off by {error}");
    }
}

/// NaN counts as the largest.
pub fn largest_difference(left: &Tensor, right: &Tensor) -> f32 {
    assert_eq!(left.shape, right.shape);
    left.values().iter().zip(right.values()).map(|(left, right)| (left - right).abs()).max_by(f32::total_cmp).unwrap()
}

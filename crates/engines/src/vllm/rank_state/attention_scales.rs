//! The scales that vLLM's attention layers have for an FP8 cache. The loader wants them all, measured or not.

use narrowcast_arch::{Layer, Mixer, Role};
use narrowcast_checkpoint::{Axis, Dtype, RankTensor, TensorPart};
use narrowcast_weights::Convention;

use super::{ConstantTensor, Origin, SlicedTensor, StateBuilder, evenly};
use crate::Engine;

/// A name within the attention module, with its type, its shape and its default.
type Scale = (&'static str, Dtype, &'static [usize], f32);

/// Stands for a scale that the checkpoint does not have.
const UNSET: f32 = -1.0;
/// What the kernels read, which is set after loading.
const BUFFERS: [Scale; 4] = [
    ("_q_scale", Dtype::F32, &[], 1.0),
    ("_k_scale", Dtype::F32, &[], 1.0),
    ("_v_scale", Dtype::F32, &[], 1.0),
    ("_prob_scale", Dtype::F32, &[], 1.0),
];
const OF_NATIVE_FP8: &[Scale] = &[
    ("q_scale", Dtype::BF16, &[], UNSET),
    ("k_scale", Dtype::BF16, &[], UNSET),
    ("v_scale", Dtype::BF16, &[], UNSET),
    ("prob_scale", Dtype::BF16, &[], UNSET),
];
const OF_COMPRESSED_TENSORS: &[Scale] = &[
    ("q_scale", Dtype::F32, &[1], UNSET),
    ("k_scale", Dtype::F32, &[1], 1.0),
    ("v_scale", Dtype::F32, &[1], 1.0),
    ("q_zero_point", Dtype::BF16, &[1], 0.0),
    ("k_zero_point", Dtype::BF16, &[1], 0.0),
    ("v_zero_point", Dtype::BF16, &[1], 0.0),
];

impl StateBuilder<'_> {
    /// Those that the checkpoint has, and the defaults of all others.
    pub(super) fn attention_scales(self) -> (Vec<SlicedTensor>, Vec<ConstantTensor>) {
        let model = self.outline.model;
        let mut mixers = model.architecture.iter().flat_map(|known| known.mixers());
        let is_latent = mixers.any(|mixer| matches!(mixer, Mixer::Latent(_)));
        let parameters = match self.outline.convention {
            Convention::NativeFp8 | Convention::NativeFp8WithMxfp4Experts if !is_latent => OF_NATIVE_FP8,
            Convention::CompressedTensors => OF_COMPRESSED_TENSORS,
            Convention::NativeFp8
            | Convention::NativeFp8WithMxfp4Experts
            | Convention::DeepseekV4 { .. }
            | Convention::Unquantized
            | Convention::NativeMxfp4 => &[],
        };
        let are_read = self.outline.has_kv_scales_for(Engine::Vllm);
        let stored: Vec<_> = (0..model.weights.len())
            .filter(|&index| are_read && self.weight(index).spec.role == Role::KvScale)
            .collect();

        let mut measured = Vec::new();
        let mut constants = Vec::new();
        let layers = model.architecture.iter().flat_map(|known| &known.layers).enumerate();
        for (layer, Layer { prefix, .. }) in
            layers.filter(|&(layer, _)| self.outline.attention_heads(Some(layer)).is_some())
        {
            for &(leaf, dtype, shape, value) in parameters.iter().chain(&BUFFERS) {
                let name = format!("{}{}.{leaf}", self.own_name(prefix), self.names.attention);
                let is_such = |&&index: &&usize| {
                    let spec = &self.weight(index).spec;
                    spec.site.layer == Some(layer) && spec.name.ends_with(&format!(".{leaf}"))
                };
                match stored.iter().find(is_such) {
                    Some(&index) => measured.push(self.measured_scale(name, index, shape)),
                    None => constants.push(ConstantTensor { name, dtype, shape, value }),
                }
            }
        }
        (measured, constants)
    }

    fn measured_scale(self, name: String, index: usize, shape: &[usize]) -> SlicedTensor {
        let scale = self.weight(index);
        let slicing = evenly(Axis::Rows, 1, 1);
        let part =
            TensorPart { name: scale.spec.name.clone(), dtype: scale.dtype, shape: shape.into(), rows: 0..1, slicing };
        SlicedTensor {
            described: RankTensor { name, dtype: scale.dtype, stacked: false, parts: vec![part] },
            weight: index,
            origins: vec![vec![Origin::Plain(scale.data)]],
            is_reversible: false,
            is_added_once: false,
        }
    }
}

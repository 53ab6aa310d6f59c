//! The scales of an FP8 KV cache, which calibration adds to a model.

use narrowcast_arch::{Part, Role, TensorSpec};
use narrowcast_checkpoint::Dtype;

use crate::{Model, Weight};

/// The module that holds a layer's key scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvScaleName {
    /// `self_attn.k_scale`.
    Attention,
    /// `self_attn.k_proj.k_scale`.
    Projection,
    /// `self_attn.attn.k_scale`.
    Kernel,
}

impl Model<'_> {
    /// How its scales are named, if it has any.
    pub fn kv_scale_name(&self) -> Option<KvScaleName> {
        let scale = self.weights.iter().find(|weight| weight.spec.role == Role::KvScale && !weight.spec.site.draft)?;
        Some(match scale.spec.name.rsplit('.').nth(1) {
            Some("k_proj" | "v_proj" | "attn_mqa") => KvScaleName::Projection,
            Some("attn") => KvScaleName::Kernel,
            _ => KvScaleName::Attention,
        })
    }

    /// Gives each layer of softmax attention a key scale and a value scale, which no file holds, in place of any
    /// that it has.
    pub fn add_kv_scales(&mut self, name: KvScaleName) {
        self.weights.retain(|weight| weight.spec.role != Role::KvScale || weight.spec.site.draft);
        let is_output = |Weight { spec, .. }: &&Weight| {
            (spec.role, spec.part, spec.site.draft) == (Role::AttentionOutput, Part::Weight, false)
        };
        let leaves = match name {
            KvScaleName::Attention => ["k_scale", "v_scale"],
            KvScaleName::Projection => ["k_proj.k_scale", "v_proj.v_scale"],
            KvScaleName::Kernel => ["attn.k_scale", "attn.v_scale"],
        };
        for output in Vec::from_iter(self.weights.iter().filter(is_output).cloned()) {
            let attention = output.spec.module().rsplit_once('.').map_or("", |(attention, _)| attention);
            for leaf in leaves {
                let name = format!("{attention}.{leaf}");
                let spec = TensorSpec { name, role: Role::KvScale, shape: Vec::new(), ..output.spec.clone() };
                self.weights.push(Weight {
                    spec,
                    dtype: Dtype::F32,
                    data: output.data.slice(0..0),
                    quantized: None,
                    ..output
                });
            }
        }
    }
}

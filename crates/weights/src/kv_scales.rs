//! The scales of an FP8 KV cache, which a source has or calibration adds.

use std::collections::HashMap;

use narrowcast_arch::{Role, TensorSpec};
use narrowcast_checkpoint::Dtype;

use crate::{Model, QuantizationConfig, Weight};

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

impl KvScaleName {
    /// The names of the key scale and the value scale, within the attention module.
    fn leaves(self) -> [&'static str; 2] {
        match self {
            Self::Attention => ["k_scale", "v_scale"],
            Self::Projection => ["k_proj.k_scale", "v_proj.v_scale"],
            Self::Kernel => ["attn.k_scale", "attn.v_scale"],
        }
    }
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
        for output in Vec::from_iter(self.attention_outputs().filter(|output| !output.spec.site.draft).cloned()) {
            let attention = attention_of(&output);
            for leaf in name.leaves() {
                let name = format!("{attention}.{leaf}");
                let spec = TensorSpec { name, role: Role::KvScale, shape: Vec::new(), ..output.spec.clone() };
                self.weights.push(Weight::unquantized(spec, output.source, Dtype::F32, output.data.slice(0..0)));
            }
        }
    }

    /// Why its scales are not what an output can declare: a number for the keys and one for the values of each layer.
    pub fn kv_scale_defect(&self) -> Option<&'static str> {
        let scales: Vec<_> = self.weights.iter().filter(|weight| weight.spec.role == Role::KvScale).collect();
        let is_covered = |output: &Weight| {
            let own = scales.iter().filter(|scale| scale.spec.site == output.spec.site);
            let mut leaves: Vec<_> = own.filter_map(|scale| scale.spec.name.rsplit('.').next()).collect();
            leaves.sort_unstable();
            leaves == KvScaleName::Attention.leaves()
        };
        if scales.iter().any(|scale| scale.values() != 1) {
            Some("KV-cache scales for each head or channel, and the output declares one for a layer")
        } else if self.quantization.as_ref().is_some_and(QuantizationConfig::has_other_kv_cache) {
            Some("scales of a KV cache that is not FP8")
        } else if !self.attention_outputs().filter(|output| !output.spec.site.draft).all(is_covered) {
            Some("KV-cache scales that do not cover the keys and values of every layer")
        } else {
            None
        }
    }

    /// Gives its scales another of their names.
    pub fn rename_kv_scales(&mut self, name: KvScaleName) {
        let modules: HashMap<_, _> =
            self.attention_outputs().map(|output| (output.spec.site, attention_of(output).to_owned())).collect();
        for Weight { spec, .. } in self.weights.iter_mut().filter(|weight| weight.spec.role == Role::KvScale) {
            if let Some(attention) = modules.get(&spec.site) {
                spec.name = format!("{attention}.{}", name.leaves()[usize::from(spec.name.ends_with("v_scale"))]);
            }
        }
    }

    fn attention_outputs(&self) -> impl Iterator<Item = &Weight> {
        let is_output = |spec: &TensorSpec| spec.role == Role::AttentionOutput && spec.name.ends_with(".weight");
        self.weights.iter().filter(move |weight| is_output(&weight.spec))
    }
}

fn attention_of(output: &Weight) -> &str {
    output.spec.module().rsplit_once('.').map_or("", |(attention, _)| attention)
}

//! What trainers leave in a checkpoint that is no part of its model: wrappers' names and a stale quantization config.

use narrowcast_arch::{Architecture, Config, Family};
use narrowcast_checkpoint::{Checkpoint, Tensor, element_of};
use serde_json::Value;

use crate::conventions::{QuantizationConfig, SECTION};

/// Parts of a name that `torch.compile`, activation checkpointing, FSDP and PEFT put around a module.
const WRAPPERS: [&str; 4] = ["_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "base_layer"];
/// What PEFT and DDP put before every name. A model may have such a module of its own, beside others.
const OUTER_WRAPPERS: [&str; 2] = ["base_model.model.", "module."];
/// What a backbone's names lack when it is saved by itself.
const BACKBONE: &str = "model.";
/// A head that lies beside the backbone.
const SCORE_HEAD: &str = "score.";
const BARE_EMBEDDING: &str = "embed_tokens.weight";
/// The key that says of a backbone, once it has its usual names, that its head is not lost.
const HEAD_KEY: &str = "has_lm_head";
/// What bitsandbytes stores beside quantized weights, which may themselves be of a float type.
const BITSANDBYTES_MARKS: [&str; 3] = [".absmax", ".quant_state", ".SCB"];

/// How a checkpoint differs from a published one. A conversion writes it without these differences.
#[derive(Clone, Debug, Default)]
pub struct AsSaved {
    /// What every name starts with, once it has lost the inner wrappers.
    outer_prefix: String,
    /// Whether its backbone's names lack `model.`, where its class has that.
    pub is_bare_backbone: bool,
    /// Whether its class has no such prefix.
    wants_bare_names: bool,
    /// Whether its config declared a quantization that its tensors do not have.
    pub had_stale_quantization: bool,
}

impl AsSaved {
    /// Also takes a stale declaration out of the config.
    pub(crate) fn read(checkpoint: &mut Checkpoint, known: Option<&Architecture>) -> Self {
        let mut saved = Self { had_stale_quantization: has_stale_quantization(checkpoint), ..Self::default() };
        if saved.had_stale_quantization {
            QuantizationConfig::remove_from(&mut checkpoint.config);
        }
        saved.wants_bare_names = known.is_some_and(Architecture::has_bare_names);
        let tensors = &checkpoint.tensors;
        let all_start_with = |saved: &Self, prefix: &str| {
            !tensors.is_empty() && tensors.iter().all(|tensor| saved.unwrapped(&tensor.name).starts_with(prefix))
        };
        while let Some(prefix) = OUTER_WRAPPERS.into_iter().find(|prefix| all_start_with(&saved, prefix)) {
            saved.outer_prefix += prefix;
        }
        let names = || tensors.iter().map(|tensor| saved.unwrapped(&tensor.name));
        let is_bare = known.is_some()
            && !saved.wants_bare_names
            && tensors
                .iter()
                .any(|tensor| tensor.name.ends_with(BARE_EMBEDDING) && saved.unwrapped(&tensor.name) == BARE_EMBEDDING)
            && !names().any(|name| name.starts_with(BACKBONE) || name.starts_with("lm_head."));
        saved.is_bare_backbone = is_bare;
        saved
    }

    /// A stored name without its wrappers.
    pub fn unwrapped(&self, name: &str) -> String {
        let mut name = name.to_owned();
        if WRAPPERS.iter().any(|wrapper| name.contains(wrapper)) {
            name = Vec::from_iter(name.split('.').filter(|part| !WRAPPERS.contains(part))).join(".");
        }
        if name.starts_with(&self.outer_prefix) {
            name.drain(..self.outer_prefix.len());
        }
        name
    }

    /// The stored tensors whose names have a wrapper.
    pub fn wrapped<'a>(&'a self, checkpoint: &'a Checkpoint) -> impl Iterator<Item = &'a Tensor> {
        checkpoint.tensors.iter().filter(|tensor| self.unwrapped(&tensor.name) != tensor.name)
    }

    /// The name under which a stored tensor is published.
    pub(crate) fn published_name(&self, family: Option<&Family>, name: &str) -> String {
        let mut name = self.unwrapped(name);
        if self.is_bare_backbone && !name.starts_with(SCORE_HEAD) {
            name.insert_str(0, BACKBONE);
        }
        let name = family.map_or(name.clone(), |family| (family.published_name)(&name));
        match name.strip_prefix(BACKBONE) {
            Some(bare) if self.wants_bare_names => bare.to_owned(),
            _ => name,
        }
    }
}

/// Notes in the config that the model has no head, so that its conversion is not taken for one that has lost it.
pub(crate) fn declare_headless(checkpoint: &mut Checkpoint) {
    checkpoint.config.insert(HEAD_KEY.into(), false.into());
}

pub(crate) fn is_headless(checkpoint: &Checkpoint) -> bool {
    checkpoint.config.get(HEAD_KEY) == Some(&Value::Bool(false))
}

/// An empty section, or that of bitsandbytes over tensors that a merge has decoded.
pub(crate) fn has_stale_quantization(checkpoint: &Checkpoint) -> bool {
    let config = Config(&checkpoint.config);
    let Some(section) = config.section(SECTION).or(config.text_config().section(SECTION)) else { return false };
    let is_bitsandbytes = match section.text("quant_method") {
        Some(method) => method.to_lowercase().replace('_', "") == "bitsandbytes",
        None => ["load_in_4bit", "load_in_8bit"].iter().any(|key| section.get(key).is_some()),
    };
    let is_plain = |tensor: &Tensor| {
        let is_float = element_of(tensor.dtype).is_some() || !tensor.name.ends_with(".weight");
        is_float && !BITSANDBYTES_MARKS.iter().any(|mark| tensor.name.contains(mark))
    };
    section.0.is_empty() || (is_bitsandbytes && checkpoint.tensors.iter().all(is_plain))
}

//! Holds a checkpoint's tensors against those that its config describes.

use std::collections::BTreeMap;

use narrowcast_arch::{Architecture, Config, Family, Head, Parameter, Role, Site, TensorSpec, guess_role};
use narrowcast_checkpoint::{Checkpoint, Dtype, element_of, nearest_name};

use crate::conventions::QuantizationConfig;
use crate::pairing::{self, Paired};
use crate::stacks::StackLayout;
use crate::{AsSaved, Error, Weight};

/// What other quantizers store beside the scales of keys and values.
const ATTENTION_STATISTICS: [&str; 7] =
    [".q_scale", ".prob_scale", ".kv_scale", "_proj.output_scale", ".q_zero_point", ".k_zero_point", ".v_zero_point"];

/// A stored tensor that is no part of the model.
#[derive(Clone, Debug)]
pub struct Dropped {
    /// Its name on disk.
    pub name: String,
    /// Why nothing needs it.
    pub reason: &'static str,
}

/// Every logical tensor with its role, and the stored tensors that are left out.
pub(crate) fn match_tensors(
    checkpoint: &mut Checkpoint,
    known: Option<(&Family, &Architecture)>,
    as_saved: &AsSaved,
    quantization: Option<&QuantizationConfig>,
) -> Result<(Vec<Weight>, Vec<Dropped>), Error> {
    let architecture = known.map(|(_, architecture)| architecture);
    let mut found = Vec::new();
    let mut dropped = Vec::new();
    for paired in pairing::pair(checkpoint, quantization)? {
        if paired.name.contains(".lora_") {
            let problem = "belongs to a LoRA adapter. Merge it into the base first (PEFT's merge_and_unload)";
            return Err(Error::tensor(checkpoint, &checkpoint.tensors[paired.source], problem));
        } else if let Some(reason) = reason_to_drop(&paired.name, architecture) {
            dropped.push(Dropped { name: paired.name, reason });
        } else {
            let name = as_saved.published_name(known.map(|(family, _)| family), &paired.name);
            found.push(Paired { name, ..paired });
        }
    }
    if let Some(layout) = known.and_then(|(family, architecture)| StackLayout::of(family, architecture, &found)) {
        for paired in std::mem::take(&mut found) {
            let source = paired.source;
            let cut = layout.unstack(checkpoint, paired, &mut found);
            cut.map_err(|problem| Error::tensor(checkpoint, &checkpoint.tensors[source], problem))?;
        }
    }
    let mut unmatched = Unmatched::new(checkpoint, found)?;
    let mut weights = architecture.map_or(Ok(Vec::new()), |known| unmatched.take_expected(known))?;
    weights.extend(unmatched.guess_rest(architecture, quantization.is_some())?);
    Ok((weights, dropped))
}

fn reason_to_drop(name: &str, known: Option<&Architecture>) -> Option<&'static str> {
    let is_known_family = known.is_some();
    if name == "lm_head.weight" && known.is_some_and(|known| known.head != Head::Tokens) {
        Some("a head over the vocabulary, which this model's class does not have")
    } else if is_known_family && name.ends_with(".rotary_emb.inv_freq") {
        Some("rotary frequencies, which every loader computes from the config")
    } else if [".input_scale", ".input_global_scale", ".input_scale_ub", ".activation_scale"]
        .iter()
        .any(|ending| name.ends_with(ending))
    {
        Some("a static activation scale; the output scales activations dynamically")
    } else if is_known_family && ATTENTION_STATISTICS.iter().any(|ending| name.ends_with(ending)) {
        Some("a scale or zero point of quantized attention, which the output does not declare")
    } else {
        None
    }
}

/// ZeRO-3 leaves empty tensors where it has not gathered them, and FSDP leaves flat ones.
fn is_ungathered(name: &str, shape: &[usize], should_be_matrix: bool) -> bool {
    let is_empty = name.ends_with(".weight") && shape.iter().max() == Some(&0);
    is_empty || (should_be_matrix && shape.len() < 2) || name.ends_with("flat_param")
}

fn ungathered(shape: &[usize]) -> String {
    format!(
        "has shape {shape:?}, as when sharded training is saved without gathering its weights. Save the model again with \
         ZeRO-3's stage3_gather_16bit_weights_on_model_save, or with FSDP's full state dict"
    )
}

/// The tensors that have no role yet.
struct Unmatched<'a> {
    checkpoint: &'a Checkpoint<'a>,
    by_name: BTreeMap<String, Paired>,
}

impl<'a> Unmatched<'a> {
    fn new(checkpoint: &'a Checkpoint<'a>, found: Vec<Paired>) -> Result<Self, Error> {
        let mut unmatched = Self { checkpoint, by_name: BTreeMap::new() };
        for mut paired in found {
            let later = &checkpoint.tensors[paired.source].name;
            if let Some(earlier) = unmatched.by_name.insert(std::mem::take(&mut paired.name), paired) {
                return Err(unmatched.fault(&earlier, format!("and {later} are two names for one weight. Remove one")));
            }
        }
        Ok(unmatched)
    }

    fn fault(&self, paired: &Paired, problem: impl Into<String>) -> Error {
        Error::tensor(self.checkpoint, &self.checkpoint.tensors[paired.source], problem)
    }

    fn weight(&self, spec: TensorSpec, paired: Paired) -> Weight {
        let Paired { source, data, transposed, format, side_tensors, .. } = paired;
        let dtype = self.checkpoint.tensors[source].dtype;
        Weight { transposed, format, side_tensors, ..Weight::unquantized(spec, source, dtype, data) }
    }

    fn take_expected(&mut self, architecture: &Architecture) -> Result<Vec<Weight>, Error> {
        let specs = architecture.tensors();
        if architecture.tied {
            self.recover_embedding(&specs);
        }
        // transformers drops the draft layers when it saves, and leaves the config as it was.
        let has_drafts = specs.iter().any(|spec| spec.site.draft && self.by_name.contains_key(&spec.name));
        let mut weights = Vec::with_capacity(specs.len());
        let mut specs = specs.into_iter();
        while let Some(spec) = specs.next() {
            let Some(paired) = self.by_name.remove(&spec.name) else {
                if spec.optional || (spec.site.draft && !has_drafts) {
                    continue;
                }
                let advice = match spec.role {
                    Role::Head => "If the head is the embedding, set tie_word_embeddings to true",
                    _ => "Use the config and shards of one model",
                };
                let nearest = self.nearest_to(&spec.name, specs);
                let problem =
                    format!("describes a model with tensor {}, which no shard holds{nearest}. {advice}", spec.name);
                return Err(Error::config(self.checkpoint, problem));
            };
            let stored = &self.checkpoint.tensors[paired.source];
            if is_ungathered(&spec.name, &paired.shape, spec.is_matrix()) {
                return Err(self.fault(&paired, ungathered(&paired.shape)));
            }
            if paired.shape != spec.shape {
                let each = if stored.shape.len() > spec.shape.len() { " for each expert" } else { "" };
                let problem = format!(
                    "has shape {:?}, so it holds {:?}{each}, but config.json implies {:?}. Use the config and shards of one model",
                    stored.shape, paired.shape, spec.shape
                );
                return Err(self.fault(&paired, problem));
            }
            let (has_right_type, types) = match spec.parameter {
                Parameter::ExpertTable => (matches!(stored.dtype, Dtype::I64 | Dtype::I32), "I64 or I32"),
                _ => (paired.format.is_some() || element_of(stored.dtype).is_some(), "BF16, F16 or F32"),
            };
            if !has_right_type {
                return Err(self.fault(&paired, format!("is {}. Save it as {types}", stored.dtype)));
            }
            weights.push(self.weight(spec, paired));
        }
        Ok(weights)
    }

    /// Names the stored tensor that is most like a missing one. Those that have no other place come first.
    fn nearest_to(&mut self, missing: &str, further_specs: impl Iterator<Item = TensorSpec>) -> String {
        for spec in further_specs {
            self.by_name.remove(&spec.name);
        }
        let stored = &self.checkpoint.tensors;
        if self.by_name.is_empty() {
            return nearest_name(missing, stored.iter().map(|tensor| tensor.name.as_str()));
        }
        nearest_name(missing, self.by_name.values().map(|paired| stored[paired.source].name.as_str()))
    }

    /// safetensors' `save_model` keeps one name of a shared tensor, and that can be the head's.
    fn recover_embedding(&mut self, specs: &[TensorSpec]) {
        let name = |role| specs.iter().find(|spec| spec.role == role).map(|spec| &spec.name);
        let Some((embedding, head)) = name(Role::Embedding).zip(name(Role::Head)) else { return };
        if !self.by_name.contains_key(embedding) {
            let shared = self.by_name.remove(head);
            self.by_name.extend(shared.map(|shared| (embedding.clone(), shared)));
        }
    }

    fn guess_rest(&self, architecture: Option<&Architecture>, is_quantized: bool) -> Result<Vec<Weight>, Error> {
        let declared_layers =
            || Config(&self.checkpoint.config).text_config().count("num_hidden_layers").ok().flatten();
        let layers = architecture.map(|known| known.layers.len()).or_else(declared_layers);
        let mut weights = Vec::new();
        for (name, paired) in &self.by_name {
            let (role, site) = guess_role(name, layers);
            let is_of_matrix =
                name.ends_with(".weight") && (role.split().is_some() || matches!(role, Role::Embedding | Role::Head));
            if is_ungathered(name, &paired.shape, is_of_matrix) {
                return Err(self.fault(paired, ungathered(&paired.shape)));
            }
            if paired.format.is_some() && paired.shape.len() != 2 {
                return Err(self.fault(paired, "is a quantized stack whose layout is not known for this architecture"));
            }
            let is_readable =
                paired.format.is_some() || element_of(self.checkpoint.tensors[paired.source].dtype).is_some();
            let (role, site) = match (architecture, role) {
                // Some architectures train a vector of this name.
                (None, Role::KvScale) if !is_quantized && paired.shape.iter().any(|&side| side > 1) => {
                    (Role::Other, site)
                }
                (_, Role::Vision | Role::KvScale) => (role, site),
                (Some(_), _) if site.layer.is_some() && role != Role::Other => {
                    let problem =
                        "has no place in the model that config.json describes. Use the config and shards of one model";
                    return Err(self.fault(paired, problem));
                }
                (Some(_), _) => (Role::Other, Site::default()),
                (None, _) if !is_readable || paired.shape.contains(&0) => (Role::Other, site),
                (None, _) => (role, site),
            };
            let spec = TensorSpec { site, ..TensorSpec::new(name.clone(), role, &paired.shape) };
            weights.push(self.weight(spec, paired.clone()));
        }
        weights.sort_by_key(|weight| weight.spec.site);
        Ok(weights)
    }
}

//! Holds a checkpoint's tensors against its config.

use std::collections::BTreeMap;

use narrowcast_arch::{Architecture, Config, Family, Part, Role, Site, TensorSpec, guess_role};
use narrowcast_checkpoint::{Checkpoint, Store};

use crate::declared::Declared;
use crate::pairing::{self, Paired};
use crate::{Error, Weight, element_of, names};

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

/// A checkpoint whose tensors all have a role, and the shape that its config gives them.
pub struct Model<'a> {
    /// The files.
    pub checkpoint: Checkpoint<'a>,
    /// `None` for an unknown architecture, whose roles are guesses.
    pub architecture: Option<Architecture>,
    /// Every logical tensor, layer by layer, in an order that does not depend on the sharding.
    pub weights: Vec<Weight>,
    /// The stored tensors that are left out of `weights`.
    pub dropped: Vec<Dropped>,
    /// The source's `quant_method`.
    pub quant_method: Option<String>,
    /// Whether the source declares its FP8 scales to be powers of two.
    pub power_of_two_scales: bool,
    /// Whether routed experts are stored in 3-D stacks.
    pub stacked_experts: bool,
}

impl<'a> Model<'a> {
    /// Reads the config and the headers, and no tensor data.
    pub fn open(store: &'a dyn Store) -> Result<Self, Error> {
        Self::of(Checkpoint::open(store)?)
    }

    /// Refuses a checkpoint that may be sound, but is quantized in a way that cannot be read.
    pub fn check_format(checkpoint: &Checkpoint) -> Result<(), Error> {
        Declared::read(Config(&checkpoint.config)).map_err(|problem| Error::config(checkpoint, problem))?;
        pairing::refuse_foreign(checkpoint)
    }

    /// [`Self::open`], for files that are already open.
    pub fn of(checkpoint: Checkpoint<'a>) -> Result<Self, Error> {
        let config = Config(&checkpoint.config);
        let architecture = Architecture::from_config(config).map_err(|error| Error::config(&checkpoint, error))?;
        let declared = Declared::read(config).map_err(|problem| Error::config(&checkpoint, problem))?;
        let family = architecture.as_ref().map(|known| known.family);

        let (mut found, mut dropped) = (Vec::new(), Vec::new());
        for paired in pairing::pair(&checkpoint, &declared)? {
            let tensor = &checkpoint.tensors[paired.source];
            if paired.name.contains(".lora_") {
                let problem = "belongs to a LoRA adapter. Merge it into the base first (PEFT's merge_and_unload)";
                return Err(Error::tensor(&checkpoint, tensor, problem));
            } else if let Some(reason) = reason_to_drop(&paired.name, family) {
                dropped.push(Dropped { name: paired.name, reason });
            } else if let Some(family) = family {
                let renamed = Paired { name: names::canonical(family, &paired.name), ..paired };
                names::unstack(family, renamed, &mut found)
                    .map_err(|problem| Error::tensor(&checkpoint, tensor, problem))?;
            } else {
                found.push(paired);
            }
        }

        let mut unmatched = Unmatched::new(&checkpoint, found)?;
        let mut weights = architecture.as_ref().map_or(Ok(Vec::new()), |known| unmatched.take_expected(known))?;
        weights.extend(unmatched.guess_rest(architecture.as_ref(), declared.method.is_some())?);
        let is_stacked =
            |weight: &Weight| weight.spec.site.expert.is_some() && checkpoint.tensors[weight.source].shape.len() > 2;
        Ok(Self {
            stacked_experts: weights.iter().any(is_stacked),
            checkpoint,
            architecture,
            weights,
            dropped,
            quant_method: declared.method,
            power_of_two_scales: declared.power_of_two_scales,
        })
    }

    /// The family, if it is a known one.
    pub fn family(&self) -> Option<Family> {
        self.architecture.as_ref().map(|known| known.family)
    }

    /// The matrix that gives the logits. That is the embedding if the two are tied: see [`Self::use_trained_head`].
    pub fn head(&self) -> Option<&Weight> {
        let role = if self.architecture.as_ref()?.tied { Role::Embedding } else { Role::Head };
        self.outside_layers(role)
    }

    /// Leaves some weights out, with the reason.
    pub fn drop_weights(&mut self, reason: &'static str, is_dropped: impl Fn(&Weight) -> bool) {
        let dropped = self.weights.extract_if(.., |weight| is_dropped(weight));
        self.dropped.extend(dropped.map(|weight| Dropped { name: weight.spec.name, reason }));
    }

    /// The config.
    pub fn config(&self) -> Config<'_> {
        Config(&self.checkpoint.config)
    }

    /// The name on disk of the tensor that holds a weight.
    pub fn source_name(&self, weight: &Weight) -> &str {
        &self.checkpoint.tensors[weight.source].name
    }

    /// The fault of a weight whose values are not all finite.
    pub fn not_finite(&self, weight: &Weight) -> Error {
        let part = weight.spec.site.expert.map(|expert| format!(" (expert {expert})")).unwrap_or_default();
        self.fault(
            weight,
            format!("holds a NaN or an infinity{part}. Export the model again from a sound training checkpoint"),
        )
    }

    /// A fault in a weight's stored values.
    pub fn fault(&self, weight: &Weight, problem: impl Into<String>) -> Error {
        Error::tensor(&self.checkpoint, &self.checkpoint.tensors[weight.source], problem)
    }
}

fn reason_to_drop(name: &str, family: Option<Family>) -> Option<&'static str> {
    if family.is_some() && name.ends_with(".rotary_emb.inv_freq") {
        Some("rotary frequencies, which every loader computes from the config")
    } else if [".input_scale", ".input_scale_ub", ".activation_scale"].iter().any(|ending| name.ends_with(ending)) {
        Some("a static activation scale; the output scales activations dynamically")
    } else if family.is_some() && ATTENTION_STATISTICS.iter().any(|ending| name.ends_with(ending)) {
        Some("a scale or zero point of quantized attention, which the output does not declare")
    } else {
        None
    }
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
                return Err(
                    unmatched.fault(&earlier, format!("and {later} are two spellings of one weight. Remove one"))
                );
            }
        }
        Ok(unmatched)
    }

    fn fault(&self, paired: &Paired, problem: impl Into<String>) -> Error {
        Error::tensor(self.checkpoint, &self.checkpoint.tensors[paired.source], problem)
    }

    fn weight(&self, spec: TensorSpec, paired: &Paired) -> Weight {
        let Paired { source, data, transposed, quantized, .. } = *paired;
        Weight { spec, source, dtype: self.checkpoint.tensors[source].dtype, data, transposed, quantized }
    }

    fn take_expected(&mut self, architecture: &Architecture) -> Result<Vec<Weight>, Error> {
        let specs = architecture.tensors();
        if architecture.tied {
            self.recover_embedding(&specs);
        }
        // transformers drops the draft layers when it saves, and leaves the config as it was.
        let has_drafts = specs.iter().any(|spec| spec.site.draft && self.by_name.contains_key(&spec.name));
        let mut weights = Vec::with_capacity(specs.len());
        for spec in specs {
            let Some(paired) = self.by_name.remove(&spec.name) else {
                if spec.optional || (spec.site.draft && !has_drafts) {
                    continue;
                }
                let advice = match spec.role {
                    Role::Head => "If the head is the embedding, set tie_word_embeddings to true",
                    _ => "Use the config and shards of one model",
                };
                let problem = format!("describes a model with tensor {}, which no shard holds. {advice}", spec.name);
                return Err(Error::config(self.checkpoint, problem));
            };
            let stored = &self.checkpoint.tensors[paired.source];
            if paired.shape != spec.shape {
                let each = if stored.shape.len() > spec.shape.len() { " for each expert" } else { "" };
                let problem = format!(
                    "has shape {:?}, so it holds {:?}{each}, but config.json implies {:?}. Use the config and shards of one model",
                    stored.shape, paired.shape, spec.shape
                );
                return Err(self.fault(&paired, problem));
            }
            if paired.quantized.is_none() && element_of(stored.dtype).is_none() {
                return Err(self.fault(&paired, format!("is {}. Save it as BF16, F16 or F32", stored.dtype)));
            }
            weights.push(self.weight(spec, &paired));
        }
        Ok(weights)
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
        let layers = architecture.map(|known| known.layers).or_else(declared_layers);
        let mut weights = Vec::new();
        for (name, paired) in &self.by_name {
            let (role, site) = guess_role(name, layers);
            if paired.quantized.is_some() && paired.shape.len() != 2 {
                return Err(self.fault(paired, "is a quantized stack whose layout is not known for this architecture"));
            }
            let is_readable =
                paired.quantized.is_some() || element_of(self.checkpoint.tensors[paired.source].dtype).is_some();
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
            let spec = TensorSpec {
                name: name.clone(),
                role,
                part: Part::Weight,
                site,
                shape: paired.shape.clone(),
                optional: false,
            };
            weights.push(self.weight(spec, paired));
        }
        weights.sort_by_key(|weight| weight.spec.site);
        Ok(weights)
    }
}

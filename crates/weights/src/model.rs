//! A checkpoint as a list of weights.

use narrowcast_arch::{Architecture, Config, Family, FusionGroup, Head, Role, Site, TensorSpec};
use narrowcast_checkpoint::{Checkpoint, Store, Tensor};
use narrowcast_codec::Component;

use crate::conventions::QuantizationConfig;
use crate::matching::{Dropped, match_tensors};
use crate::{AsSaved, Error, Weight, as_saved, drafts, pairing};

/// A module has at most this many tensors after its codes.
const NEIGHBOURS: usize = 8;

/// A place in the model, and the role that stands for the matrices that are fused there.
pub type TensorScaleKey = (Site, Role);

/// A checkpoint whose tensors all have a role, and the shape that its config gives them.
pub struct Model<'a> {
    /// The files.
    pub checkpoint: Checkpoint<'a>,
    /// `None` for an unknown architecture, whose roles are guesses.
    pub family: Option<&'static Family>,
    /// Set if the family is.
    pub architecture: Option<Architecture>,
    /// Every logical tensor, layer by layer, in an order that does not depend on the sharding.
    pub weights: Vec<Weight>,
    /// The stored tensors that are left out of `weights`.
    pub dropped: Vec<Dropped>,
    /// Its own account of its quantization.
    pub quantization: Option<QuantizationConfig>,
    /// Whether the routed experts of its decoder layers are stored in 3-D stacks.
    pub stacked_experts: bool,
    /// What its trainer left in it.
    pub as_saved: AsSaved,
}

impl<'a> Model<'a> {
    /// Reads the config and the headers, and those of the store's adapters. It reads tensor data only to tell whether
    /// an adapter unties the head.
    pub fn open(store: &'a dyn Store) -> Result<Self, Error> {
        let mut model = Self::of(Checkpoint::open(store)?)?;
        for adapter in store.adapters() {
            model.merge_adapter(adapter)?;
        }
        Ok(model)
    }

    /// Refuses a checkpoint that may be sound, but is quantized in a way that cannot be read.
    pub fn check_format(checkpoint: &Checkpoint) -> Result<(), Error> {
        let is_stale = as_saved::has_stale_quantization(checkpoint);
        let declared = if is_stale { None } else { read_quantization(checkpoint)? };
        pairing::refuse_foreign(checkpoint, declared.as_ref())
    }

    /// The model of files that are already open, without any adapter.
    pub fn of(mut checkpoint: Checkpoint<'a>) -> Result<Self, Error> {
        drafts::refuse(&checkpoint)?;
        let config = Config(&checkpoint.config);
        let fault = |error| Error::config(&checkpoint, error);
        let family = Family::of(config).map_err(fault)?;
        let mut architecture = family.map(|family| family.architecture(config)).transpose().map_err(fault)?;
        let as_saved = AsSaved::read(&mut checkpoint, architecture.as_ref());
        if let Some(known) = architecture.as_mut().filter(|known| known.head == Head::Tokens && !known.tied)
            && (as_saved.is_bare_backbone || as_saved::is_headless(&checkpoint))
        {
            as_saved::declare_headless(&mut checkpoint);
            known.head = Head::Embedding;
        }
        let quantization = read_quantization(&checkpoint)?;
        let known = family.zip(architecture.as_ref());
        let (weights, dropped) = match_tensors(&mut checkpoint, known, &as_saved, quantization.as_ref())?;
        let is_stacked = |Weight { spec, source, .. }: &Weight| {
            spec.site.expert.is_some() && !spec.site.draft && checkpoint.tensors[*source].shape.len() > 2
        };
        let stacked_experts = weights.iter().any(is_stacked);
        Ok(Self { checkpoint, family, architecture, weights, dropped, quantization, stacked_experts, as_saved })
    }

    /// The group of matrices that engines fuse one of this role with.
    pub fn fusion_group(&self, role: Role) -> Option<&'static FusionGroup> {
        let groups = self.family.map_or(FusionGroup::USUAL, |family| family.fusion_groups);
        groups.iter().find(|group| group.roles.contains(&role))
    }

    /// What the matrices that are fused with one another have in common, and no other has.
    pub fn fusion_key(&self, weight: &Weight) -> (Option<usize>, Role) {
        let role = weight.spec.role;
        (weight.spec.site.layer, self.fusion_group(role).map_or(role, |group| group.marker))
    }

    /// What the matrices have in common that an engine holds as one, under one scale for the whole tensor.
    pub fn tensor_scale_key(&self, weight: &Weight) -> TensorScaleKey {
        let TensorSpec { role, site, .. } = weight.spec;
        let fused_as = match role {
            Role::ExpertGate | Role::ExpertUp => Role::ExpertUp,
            Role::ExpertDown => role,
            _ => self.fusion_key(weight).1,
        };
        (site, fused_as)
    }

    /// Whether its tensors are named as DeepSeek-V4's are published.
    pub fn has_deepseek_v4_names(&self) -> bool {
        self.family.is_some_and(|family| family.has_deepseek_v4_names)
    }

    /// How many routed experts a layer has. That is 0 in a dense model.
    pub fn expert_count(&self) -> usize {
        let last = self.weights.iter().filter_map(|weight| weight.spec.site.expert).max();
        last.map_or(0, |last| last.saturating_add(1))
    }

    /// The `quant_method` that its config names.
    pub fn quant_method(&self) -> Option<&str> {
        self.quantization.as_ref().map(QuantizationConfig::method)
    }

    /// The matrix that gives logits over the vocabulary, if it gives any. That is the embedding if the two are tied: see [`Self::use_trained_head`].
    pub fn head(&self) -> Option<&Weight> {
        let role = if self.architecture.as_ref()?.tied { Role::Embedding } else { Role::Head };
        self.outside_layers(role)
    }

    /// Whether it gives scores or embeddings, and no logits over the vocabulary.
    pub fn has_other_head(&self) -> bool {
        self.architecture.as_ref().is_some_and(|known| known.head != Head::Tokens)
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

    /// The stored tensor that holds a weight's values or codes, or one of its side tensors. For an expert, that may be a
    /// stack.
    pub fn stored_tensor(&self, weight: &Weight, component: Component) -> &Tensor {
        let codes = &self.checkpoint.tensors[weight.source];
        let Some(side) = weight.side_tensors.iter().find(|side| side.component == component) else { return codes };
        let holds_it = |tensor: &&Tensor| {
            let offsets = tensor.span.offset..tensor.span.offset + tensor.span.len as u64;
            tensor.span.shard == side.span.shard && offsets.contains(&side.span.offset)
        };
        // Tensors are sorted by name, so a side tensor lies just before or after its codes.
        let (before, after) = self.checkpoint.tensors.split_at(weight.source);
        let mut nearest_first = after.iter().take(NEIGHBOURS).chain(before.iter().rev()).chain(after);
        nearest_first.find(holds_it).expect("a side tensor is stored")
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

fn read_quantization(checkpoint: &Checkpoint) -> Result<Option<QuantizationConfig>, Error> {
    QuantizationConfig::read(Config(&checkpoint.config)).map_err(|problem| Error::config(checkpoint, problem))
}

//! What an engine's module must state: a [`Loader`], a [`ModelClass`] for each class, and perhaps a [`Server`].

use narrowcast_arch::{Config, Role};
use narrowcast_codec::Format;
use narrowcast_weights::conventions::InputScaling;
use narrowcast_weights::conventions::native_fp8::{IgnoreKey, Mxfp4ExpertsFlag};
use narrowcast_weights::{Convention, KvScaleName, Model};
use serde_json::Value;

use crate::launch::Launch;
use crate::memory::cache::Cache;
use crate::memory::deployment::{CacheCapacity, Deployment, MemoryOverrides, MemorySplit, Pool};
use crate::memory::gpu::GpuModel;
use crate::outline::{Outline, Stacks};
use crate::verdict::Finding;
use crate::{Parallel, Status};

/// One way to rename a module: each text is replaced once, in turn.
pub(crate) type Renaming = &'static [(&'static str, &'static str)];

/// One of an engine's classes, facing a checkpoint on some ranks.
#[derive(Clone, Copy)]
pub(crate) struct Case<'a> {
    pub outline: &'a Outline<'a>,
    pub class: &'static ModelClass,
    pub parallel: Parallel,
}

/// How an engine loads a checkpoint.
pub(crate) trait Loader: Sync {
    /// A row for each class that has been checked.
    fn classes(&self) -> &'static [ModelClass];

    /// Whether it has been checked on a format.
    fn knows_format(&self, format: Format) -> bool;

    /// Its rule on the convention of a quantized checkpoint, whatever the class.
    fn convention_finding(&self, case: Case) -> Option<Finding>;

    /// Rules that no other engine has.
    fn own_findings(&self, _case: Case) -> Vec<Finding> {
        Vec::new()
    }

    /// What follows if the class does not find the KV-cache scales under their name.
    fn unread_kv_scales(&self, case: Case) -> Option<Finding>;

    /// How it reads a `quantization_config`.
    fn config_reading(&self) -> &'static ConfigReading;

    /// The keys that make it stop, the best first. Each is one that this loader reads, and no other does.
    fn stop_keys(&self) -> &'static [StopKey];

    fn server(&self) -> Option<&'static dyn Server>;
}

/// How an engine divides a model among ranks, and fills what is left with a cache.
pub(crate) trait Server: Sync {
    /// How many ranks divide a tensor that is not a routed expert's.
    fn ranks_dividing(&self, _role: Role, parallel: Parallel, _has_experts: bool) -> usize {
        parallel.attention_ranks()
    }

    /// How most of its classes deal whole experts to ranks.
    fn default_expert_division(&self) -> ExpertDivision;

    /// Refuses a number of expert groups, beyond the rule of the class.
    fn check_expert_groups(&self, _parallel: Parallel) -> Result<(), String> {
        Ok(())
    }

    /// Whether it loads the shared expert as one more routed expert.
    fn routes_shared_expert(&self, _case: Case) -> bool {
        false
    }

    /// What happens where a part of a fused layer does not end on a whole block.
    fn misaligned_fusion(&self, _convention: Convention) -> Status {
        Status::Refused
    }

    /// Whether it wants the scales of stacked experts to end in `_scale`, whatever the convention.
    fn wants_bare_stack_scales(&self) -> bool;

    /// The start of its command, and its flags for the ranks, the context and the memory.
    fn command(&self, launch: &Launch, has_experts: bool) -> (&'static str, Vec<String>);

    /// The longest context that it accepts. `length` reads a key, and `scaling` is a rotary scaling that the
    /// config's lengths do not include yet.
    fn context_limit(
        &self,
        config: Config,
        length: &dyn Fn(&str) -> Option<f64>,
        scaling: Option<RotaryScaling>,
    ) -> Option<f64>;

    /// Layers that do not divide among `pp` stages go to the stages just before this one.
    fn end_of_longer_stages(&self, pp: usize) -> usize;

    /// What it pads the width and the hidden size of native MXFP4 experts to on an NVIDIA GPU.
    fn native_mxfp4_tiles(&self, gpu: &GpuModel) -> [usize; 2];

    /// Bytes of a value of linear attention's state.
    fn state_value_bytes(&self) -> usize;

    fn memory_split(&self, deployment: Deployment, cache: &Cache, overrides: MemoryOverrides) -> MemorySplit;

    fn cache_capacity(&self, pool: &Pool, class: &ModelClass, context: usize) -> CacheCapacity;
}

/// A rotary scaling that lengthens the context.
#[derive(Clone, Copy)]
pub(crate) struct RotaryScaling {
    pub factor: f64,
    pub states_trained_length: bool,
}

/// What one of an engine's model classes does.
pub(crate) struct ModelClass {
    /// As `architectures` names it.
    pub name: &'static str,
    pub head: HeadRule,
    /// The names under which it finds KV-cache scales. The first is the one to write.
    pub reads_kv_scales: &'static [KvScaleName],
    /// Those at which it stops. It skips any other.
    pub refuses_kv_scales: &'static [KvScaleName],
    /// Its rule on the convention of a quantized checkpoint.
    pub convention_finding: fn(&Outline) -> Option<Finding>,
    /// What goes wrong with stacked experts, and why.
    pub stack_problem: fn(&Outline, Stacks) -> Option<(Status, &'static str)>,
    /// Whether it wants stacks named `w13` and `w2`.
    pub wants_w13: bool,
    /// Whether it can copy a KV head to several ranks.
    pub copies_kv_heads: bool,
    /// Set where it differs from the server's default.
    pub expert_division: Option<ExpertDivision>,
    /// Given the number of routed experts, whether it would load a shared expert of their width as one more of them.
    pub fuses_shared_expert: fn(usize) -> bool,
    /// Whether both its loader and its router follow a map of experts.
    pub obeys_placement: bool,
    /// The renamings that an output's lists must cover. Each applies to the names that the earlier ones gave too.
    pub names_written: &'static [Renaming],
    /// The names under which it finds a module in a config's lists.
    pub names_read: &'static [Renaming],
    pub draft_name: DraftName,
    /// A key that it needs and transformers does not save.
    pub needed_key: fn(&Model) -> Option<NeededKey>,
    /// The roles, beside the usual linear layers, that it builds as the config says.
    pub also_quantizes: &'static [Role],
    /// Whether it takes `_scale_inv` for the name of any scale.
    pub takes_any_scale_inv: bool,
    /// Whether sliding layers have a pool of their own on a Hopper GPU.
    pub has_sliding_pool_on_hopper: bool,
}

impl ModelClass {
    /// A class that has no rule of its own.
    pub const PLAIN: Self = Self {
        name: "",
        head: HeadRule::FollowsTie,
        reads_kv_scales: &[KvScaleName::Attention, KvScaleName::Projection, KvScaleName::Kernel],
        refuses_kv_scales: &[],
        convention_finding: |_| None,
        stack_problem: |_, _| None,
        wants_w13: false,
        copies_kv_heads: true,
        expert_division: None,
        fuses_shared_expert: |_| false,
        obeys_placement: false,
        names_written: &[],
        names_read: &[&[]],
        draft_name: DraftName::AsPublished,
        needed_key: |_| None,
        also_quantizes: &[],
        takes_any_scale_inv: false,
        has_sliding_pool_on_hopper: true,
    };
}

/// What a class does with `tie_word_embeddings`. Those that do not follow it go by how their family is published.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum HeadRule {
    FollowsTie,
    /// It builds a head of its own, and so needs one on disk.
    AlwaysUntied,
    /// It stops at a head on disk, even at a copy of the embedding, for this reason.
    RefusesHead(&'static str),
    /// It uses the embedding whatever is on disk, for this reason.
    SkipsHead(&'static str),
}

/// How a class deals whole experts to ranks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ExpertDivision {
    /// Some ranks may get one more than others.
    Uneven,
    Even,
    /// Evenly, and only if they are quantized. Otherwise it stops, for this reason.
    EvenIfQuantized(&'static str),
}

/// The name under which a class builds a draft layer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum DraftName {
    AsPublished,
    /// `model.decoder`.
    Decoder,
    /// That of layer 0, and so with that layer's formats.
    FirstLayer,
}

/// A key that a class needs in `config.json`.
pub(crate) struct NeededKey {
    pub key: &'static str,
    pub value: Value,
    /// Whether the class assumes this very value where the key is missing.
    pub is_default: bool,
}

/// A config key that an engine cannot parse when it holds a sentence.
pub(crate) struct StopKey {
    /// The section that holds it, where the config has that.
    pub section: Option<&'static str>,
    pub key: &'static str,
    /// Set if it works in only one convention.
    pub convention: Option<Convention>,
    /// Makes the key's value from the sentence.
    pub value: fn(String) -> Value,
}

/// What a plain entry of a list must be, of a layer's name.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Matching {
    Whole,
    /// Its last dotted components.
    Suffix,
    /// Any run of its dotted components, with or without `model.`.
    Run,
}

/// Where engines differ in reading a `quantization_config`, and in building layers from it.
pub(crate) struct ConfigReading {
    /// Native FP8's ignore lists. It reads the first that is present.
    pub ignore_keys: [IgnoreKey; 2],
    pub skips_empty_ignore_list: bool,
    pub native_matching: Matching,
    pub native_entries_are_patterns: bool,
    /// What it assumes without an `activation_scheme`, unless it stops.
    pub default_input_scaling: Option<InputScaling>,
    /// The suffix of a native scale for the whole tensor.
    pub tensor_scale_suffix: &'static str,
    pub mxfp4_experts_flag: Mxfp4ExpertsFlag,
    pub mxfp4_experts_scale_suffix: &'static str,
    /// Whether it has `quant_method: mxfp4` for families that are not published so.
    pub has_general_native_mxfp4: bool,
    /// For compressed-tensors' ignore list.
    pub compressed_matching: Matching,
    /// Whether it takes the size of FP8 blocks from the group that targets `Linear`, and from no other.
    pub reads_block_size_from_linear_group: bool,
    /// Whether it keeps the bits when it copies between one-byte types. Otherwise it converts by value.
    pub keeps_bits: bool,
    /// Whether it decodes the indexer's key projection at load, which it can only from FP8 blocks.
    pub decodes_indexer_key: bool,
    /// Whether it finds the scales of stacked experts by the rules of its classes, and not by the convention.
    pub has_own_stack_names: bool,
    /// Whether a layer with this role and format has no kernel unless its inputs are quantized too.
    pub needs_quantized_inputs: fn(Role, Format) -> bool,
    /// Whether a layer with this role and format loads, and then cannot be decoded as the engine must.
    pub fails_after_loading: fn(Role, Format) -> bool,
}

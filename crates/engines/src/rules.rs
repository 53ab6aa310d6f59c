//! What an engine's module must state: a [`Loader`], a [`ModelClass`] for each class, and perhaps a [`Server`].

use narrowcast_arch::{Config, Role};
use narrowcast_codec::{FP8_BLOCK, Format};
use narrowcast_weights::conventions::InputScaling;
use narrowcast_weights::conventions::native_fp8::{IgnoreKey, Mxfp4ExpertsFlag};
use narrowcast_weights::{Convention, KvScaleName, Model};
use serde_json::Value;

use crate::kernels::entry::{KernelEntry, LayerKind, MARLIN_TILES, NoKernel};
use crate::launch::Launch;
use crate::memory::cache::Cache;
use crate::memory::deployment::{CacheCapacity, Deployment, MemoryOverrides, MemorySplit, Pool};
use crate::outline::{Outline, Stacks};
use crate::verdict::Finding;
use crate::{Generation, Parallel, Status};

/// One way to rename a module: each text is replaced once, in turn.
pub(crate) type Renaming = &'static [(&'static str, &'static str)];

/// One of an engine's classes, facing a checkpoint on a cluster.
#[derive(Clone, Copy)]
pub(crate) struct Case<'a> {
    pub outline: &'a Outline<'a>,
    pub class: &'static ModelClass,
    pub generation: Generation,
    pub parallel: Parallel,
    /// The copies of experts that it holds in each layer.
    pub copies: usize,
    /// Whether the engine's own balancer places those.
    pub balances_itself: bool,
}

impl Case<'_> {
    /// Whether a rank's slice of an expert ends within an FP8 block.
    pub fn cuts_expert_blocks(self) -> bool {
        self.has_slice_off_grid(Format::Fp8Block, FP8_BLOCK)
    }

    /// Whether it is in rank files that hold padding between an expert's gate and its up projection.
    pub fn pads_rank_files(self) -> bool {
        self.outline.rank_files.is_some()
            && self.outline.fp8_inputs.of_mxfp4_experts
            && self.has_slice_off_grid(Format::Mxfp4, MARLIN_TILES.width)
    }

    fn has_slice_off_grid(self, format: Format, grid: usize) -> bool {
        let mut downs = self.outline.routed().filter(|linear| linear.role == Role::ExpertDown);
        downs.any(|down| {
            down.format == Some(format) && !down.columns.is_multiple_of(grid * self.parallel.expert_slices())
        })
    }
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

    /// Why no class of it takes the embedding or the head in this format, if none does.
    fn vocabulary_problem(&self, role: Role, format: Format) -> Option<Finding>;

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

    /// What it calls the tensor-parallel size.
    fn tensor_parallel_size(&self, parallel: Parallel) -> usize {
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

    /// Its cell in the table of kernels.
    fn kernel(&self, case: Case, kind: LayerKind) -> KernelEntry;

    /// Whether it has a kernel for attention under an indexer.
    fn sparse_attention(&self, generation: Generation) -> Result<(), NoKernel>;

    /// Whether it runs a model whose config says `float32` in FP16, rather than in BF16.
    fn narrows_f32_to_f16(&self) -> bool;

    /// The start of its command.
    fn program(&self) -> &'static str;

    /// Its flags for the ranks.
    fn split_flags(&self, case: Case, pp: usize) -> Vec<String>;

    /// Its flags for the context, the memory, the cache and the experts.
    fn run_flags(&self, case: Case, launch: &Launch) -> Vec<String>;

    /// Its flags for one of several nodes.
    fn node_flags(&self, node: usize, nodes: usize) -> String;

    /// Refuses a way to spread attention groups over several nodes.
    fn check_nodes(&self, _case: Case) -> Result<(), String> {
        Ok(())
    }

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

    /// Bytes of a value of linear attention's state, unless the config sets them.
    fn state_value_bytes(&self) -> usize;

    fn memory_split(
        &self,
        deployment: Deployment,
        cache: &Cache,
        context: usize,
        overrides: MemoryOverrides,
    ) -> MemorySplit;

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
    /// The endings of the classes with its body and another head that have been checked. They follow its rules.
    pub other_heads: &'static [&'static str],
    pub head: HeadRule,
    /// The names under which it finds KV-cache scales. The first is the one to write.
    pub reads_kv_scales: &'static [KvScaleName],
    /// Those at which it stops. It skips any other.
    pub refuses_kv_scales: &'static [KvScaleName],
    /// Its rule on the convention of a quantized checkpoint.
    pub convention_finding: fn(&Outline) -> Option<Finding>,
    /// What goes wrong with stacked experts, and why.
    pub stack_problem: fn(&Outline, Stacks) -> Option<(Status, &'static str)>,
    /// Whether it finds experts that have tensors of their own. Otherwise it leaves them as they were initialised.
    pub takes_experts_one_by_one: bool,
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
    /// What its draft model would get wrong.
    pub draft_finding: fn(&Outline) -> Option<Finding>,
    /// Set if rank files can be written for it.
    pub rank_names: Option<RankNames>,
    /// The config's keys that it follows, beside those that every class does. transformers defines what each means.
    pub reads_settings: &'static [&'static [&'static str]],
    pub applies_rotary_scaling: bool,
    /// Any other rule on the config.
    pub config_finding: fn(&Model) -> Option<Finding>,
    /// The keys that it needs and the config lacks.
    pub needed_keys: fn(&Model) -> Vec<NeededKey>,
    /// Whether it overflows in FP16.
    pub needs_bf16: bool,
    /// Whether it refuses more ranks than it has experts.
    pub needs_an_expert_per_rank: bool,
    /// Whether it can hold copies of experts, which the engine's own balancer places.
    pub holds_expert_copies: bool,
    /// Whether it has a kernel of its own for compressed-tensors MXFP4 experts.
    pub keeps_experts_packed: bool,
    /// Whether it turns to TensorRT-LLM for native FP8 experts on Blackwell.
    pub prefers_tensorrt_experts: bool,
    /// The roles, beside the usual linear layers, that it builds as the config says.
    pub also_quantizes: &'static [Role],
    /// Which of the embedding and the head it loads quantized.
    pub quantizes_vocabulary: &'static [Role],
    /// Whether it builds the linear layers of a vision tower as the config says.
    pub quantizes_tower: bool,
    /// Whether it renames the modules of a tower so freely that only the tower's own name can be relied on.
    pub renames_tower: bool,
    /// Whether it reorders the rows of queries and keys as it loads them, which not every format survives.
    pub reorders_rotary_rows: bool,
    /// Whether it takes `_scale_inv` for the name of any scale.
    pub takes_any_scale_inv: bool,
    /// Whether sliding layers have a pool of their own on a Hopper GPU.
    pub has_sliding_pool_on_hopper: bool,
}

impl ModelClass {
    /// A class that has no rule of its own.
    pub const PLAIN: Self = Self {
        name: "",
        other_heads: &[],
        head: HeadRule::FollowsTie,
        reads_kv_scales: &[KvScaleName::Attention, KvScaleName::Projection, KvScaleName::Kernel],
        refuses_kv_scales: &[],
        convention_finding: |_| None,
        stack_problem: |_, _| None,
        takes_experts_one_by_one: true,
        wants_w13: false,
        copies_kv_heads: true,
        expert_division: None,
        fuses_shared_expert: |_| false,
        obeys_placement: false,
        names_written: &[],
        names_read: &[&[]],
        draft_name: DraftName::AsPublished,
        draft_finding: |_| None,
        rank_names: None,
        reads_settings: &[],
        applies_rotary_scaling: true,
        config_finding: |_| None,
        needed_keys: |_| Vec::new(),
        needs_bf16: false,
        needs_an_expert_per_rank: false,
        holds_expert_copies: false,
        keeps_experts_packed: false,
        prefers_tensorrt_experts: false,
        also_quantizes: &[],
        quantizes_vocabulary: &[],
        quantizes_tower: true,
        renames_tower: false,
        reorders_rotary_rows: false,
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
    /// That of a layer after the model's last, in the place of `mtp.0`.
    AfterLastLayer,
}

/// How one of vLLM's classes names its tensors. Where a tensor has several names, the loader takes the first by the alphabet.
#[derive(Clone, Copy)]
pub(crate) struct RankNames {
    /// From the published names, once parts are fused.
    pub renaming: Renaming,
    /// The module of attention's scales, within a layer.
    pub attention: &'static str,
}

/// A key that a class needs in `config.json`. Where that has a `text_config`, all belong there but a plain `architectures`.
pub(crate) struct NeededKey {
    pub key: &'static str,
    pub value: Value,
    /// The outcome without it. That is `Loads` where the class assumes this very value.
    pub without_it: Status,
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
    /// Whether it takes DeepSeek-V4's experts to be MXFP4, given what the config says and what they are.
    pub takes_v4_experts_as_mxfp4: fn(Option<bool>, bool) -> bool,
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
    /// What the entries of an ignore list start with that it renames so that they match nothing.
    pub lost_prefix: fn(&Model) -> Option<&'static str>,
    /// Whether a layer with this role and format has no kernel unless its inputs are quantized too.
    pub needs_quantized_inputs: fn(Role, Format) -> bool,
    /// Whether a layer with this role and format loads, and then cannot be decoded as the engine must.
    pub fails_after_loading: fn(Role, Format) -> bool,
}

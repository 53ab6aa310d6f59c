//! What a model takes, and what holds it.

use narrowcast_engines::memory::KvDtype;
use narrowcast_engines::{Engine, KernelReport, Status};
use narrowcast_plan::Scheme;
use schemars::JsonSchema;
use serde::Serialize;

/// A model's sizes, and how it fits on GPUs.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct CapacityReport {
    /// The version of this format: 1.
    pub version: u32,
    /// The model, as it was given.
    pub model: String,
    /// The family, or null for an unknown architecture, whose cache and splits are not known.
    pub family: Option<String>,
    /// The scheme that the figures are for, or null for the model as it is stored.
    pub scheme: Option<Scheme>,
    /// Whether the figures are for a recipe, whose rules may depart from that scheme.
    pub has_recipe: bool,
    /// The text model's parameters. A tied head counts once; MTP layers, towers, scales and buffers do not.
    pub total_params: u64,
    /// Those less the routed experts that a token does not visit.
    pub active_params: u64,
    /// The size of all tensors on disk.
    pub weight_bytes: u64,
    /// Each scheme side by side.
    pub schemes: Vec<SchemeSize>,
    /// The same, by what the tensors are for.
    pub groups: Vec<GroupSize>,
    /// The tokens of a request.
    pub context: u64,
    /// The longest that the engine accepts for this model, if its config gives one.
    pub context_limit: Option<u64>,
    /// Why the engine refuses `context`, if it does. Then nothing fits.
    pub context_refusal: Option<String>,
    /// One request's keys and values in the whole model, in BF16, without linear attention's fixed state.
    pub kv_bytes_per_request: Option<u64>,
    /// The cache of each kind of layer.
    pub caches: Vec<CacheSize>,
    /// The engine whose rules the setups follow.
    pub engine: Engine,
    /// The type of their cache.
    pub kv_dtype: KvDtype,
    /// Whether `setup` fits. Null if no hardware or split was named.
    pub fits: Option<bool>,
    /// The split that was asked for, or else the best on the GPUs that were, or else the best on the fewest.
    pub setup: Option<Setup>,
    /// If that does not fit, the nearest that does.
    pub nearest: Option<Setup>,
    /// Every split of as many GPUs as `setup` has.
    pub splits: Vec<Setup>,
    /// If no hardware was named: for each known GPU, the best split on the fewest.
    pub fewest: Vec<Setup>,
    /// Why the engine serves it on none of some generations of GPU, which `fewest` then lacks.
    pub gpu_refusals: Vec<String>,
    /// What would serve more requests than `setup` does.
    pub advice: Vec<String>,
    /// What the figures take for granted.
    pub assumptions: Vec<String>,
    /// What the user should know.
    pub warnings: Vec<String>,
}

/// The model under one scheme.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct SchemeSize {
    /// The scheme.
    pub scheme: Scheme,
    /// What `convert` writes. Null if the shapes do not allow it.
    pub weight_bytes: Option<u64>,
    /// What the engine makes of it on one rank of the GPU that was named, or of an H100.
    pub status: Status,
    /// Why, unless it simply loads.
    pub reason: Option<String>,
}

/// The tensors of a group of roles.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct GroupSize {
    /// The group, as recipes name it.
    pub group: String,
    /// Whether it counts toward `total_params`.
    pub counted: bool,
    /// Its parameters.
    pub params: u64,
    /// Those that one token uses.
    pub active_params: u64,
    /// Its size under each of `schemes`.
    pub bytes: Vec<Option<u64>>,
}

/// What all layers of one kind keep. Each pair is for BF16, then FP8.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct CacheSize {
    /// `full`, `sliding`, `latent`, `indexer` or `linear`.
    pub kind: String,
    /// How many layers have it.
    pub layers: u64,
    /// The most tokens that a sliding layer keeps.
    pub window: Option<u64>,
    /// For each token that is kept.
    pub bytes_per_token: [u64; 2],
    /// For a request. Linear attention's state is of one size whatever the context and the type.
    pub bytes_per_request: [u64; 2],
}

/// One split over some GPUs. Sizes are those of the fullest rank.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Setup {
    /// The kind of GPU.
    pub gpu: String,
    /// How many: `tp * pp * replicas`.
    pub gpus: u64,
    /// The ranks of a pipeline stage.
    pub tp: u64,
    /// How many ways they divide the experts.
    pub ep: u64,
    /// How many groups they form for attention, each of `tp / dp` ranks.
    pub dp: u64,
    /// Pipeline stages.
    pub pp: u64,
    /// Separate servers, each of `tp * pp` GPUs and each with the same commands.
    pub replicas: u64,
    /// The nodes of one server.
    pub nodes: u64,
    /// The split of one server, in the engine's own flags.
    pub split_flags: String,
    /// Whether a rank's slice of an expert cuts FP8 blocks, which rules out the fastest kernels.
    pub cuts_blocks: bool,
    /// How the engine runs each kind of quantized layer on this GPU.
    pub kernels: Vec<KernelReport>,
    /// Whether the engine loads it.
    pub status: Status,
    /// Whether it loads, and holds the requests that were asked for.
    pub fits: bool,
    /// The reason for both.
    pub reason: String,
    /// One GPU's memory.
    pub gpu_bytes: u64,
    /// The parameters that the engine's loader allocates.
    pub rank_weight_bytes: u64,
    /// What it adds after loading: decoded weights and widened scales.
    pub rank_widened_bytes: u64,
    /// The share of the GPU that the engine uses.
    pub memory_fraction: f64,
    /// What is assumed to go to neither weights nor cache.
    pub overhead_bytes: u64,
    /// What is left for the cache.
    pub kv_budget_bytes: u64,
    /// What one request takes of that, without the engine's rounding.
    pub rank_kv_bytes_per_request: u64,
    /// The tokens that the engine would report, over all groups and replicas.
    pub kv_tokens: u64,
    /// How many requests of the full context the cache holds at once.
    pub requests: f64,
    /// The longest context at which the requests that were asked for fit.
    pub longest_context: u64,
    /// Upper bounds on one server's decoding, if it fits and the GPU's bandwidth is known.
    pub bounds: Option<DecodeBounds>,
    /// An estimate of the requests that all servers complete, from memory traffic and the links alone. It ranks splits.
    pub requests_per_second: Option<f64>,
    /// The command that starts the engine, if that loads it. On several nodes, the head's.
    pub command: Option<String>,
    /// The command of each node of one server, the head's first. `HEAD_NODE` in it stands for the head's address.
    pub commands: Vec<String>,
}

/// Tokens a second that decoding at the full context cannot exceed. Real rates are lower.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct DecodeBounds {
    /// By memory bandwidth, for one request alone.
    pub one_request: f64,
    /// By memory bandwidth, over all the requests that the cache holds.
    pub all_requests: f64,
    /// By the links, if tokens are sent to experts on other ranks and back.
    pub all_to_all: Option<f64>,
}

//! How SGLang is started, and its token pools: one for full layers, one for sliding layers, and slots for linear
//! attention's state.

use narrowcast_arch::{Config, Mixer, Role};

use super::{kernels, shared_expert, wide_ep};
use crate::kernels::entry::{KernelEntry, LayerKind, NoKernel};
use crate::launch::{HEAD_NODE, Launch, size_flag};
use crate::memory::cache::{Cache, Retention, TokenBytes};
use crate::memory::deployment::{CacheCapacity, Deployment, GIB, MIB, MemoryOverrides, MemorySplit, Pool};
use crate::rules::{Case, ExpertDivision, ModelClass, RotaryScaling, Server};
use crate::{Generation, Parallel};

/// It takes the first of these that is set for the context (`get_context_length`).
const LENGTH_KEYS: [&str; 5] =
    ["max_sequence_length", "seq_length", "max_seq_len", "model_max_length", "max_position_embeddings"];
/// An estimate of the CUDA context and the communication buffers, which exist before it measures the free memory.
const OVERHEAD: u64 = 1536 * MIB;
/// The sliding pool has this many tokens for each of the full pool's, whatever the window.
const SLIDING_RATIO: f64 = 0.8;
/// The same beside compressed attention.
const COMPRESSED_SLIDING_RATIO: f64 = 0.1;
/// The states get 0.9 times as much as the tokens.
const STATE_SHARE: f64 = 0.9 / 1.9;
/// For each request, with the radix cache and overlap scheduling, which are the defaults.
const STATE_SLOTS: f64 = 5.0;
/// With AITER's attention and a context over this, it lowers its memory fraction, even one that it is given.
const AITER_LONG_CONTEXT: usize = 8192;
const AITER_SHARE: f64 = 0.85;
/// AITER runs latent attention only with so many heads on a rank.
const AITER_LATENT_HEADS: [usize; 2] = [16, 128];
/// Any free port does. Its manual uses this one.
const INIT_PORT: u16 = 20_000;

pub(super) struct SglangServer;

impl Server for SglangServer {
    /// Its groups in a mixture of experts have only their attention and their embedding to themselves.
    fn ranks_dividing(&self, role: Role, parallel: Parallel, has_experts: bool) -> usize {
        let is_common = matches!(role, Role::Head | Role::MlpGate | Role::MlpUp | Role::MlpGateUp | Role::MlpDown)
            || role.is_shared();
        if has_experts && is_common && !wide_ep::applies(parallel) { parallel.tp } else { parallel.attention_ranks() }
    }

    fn tensor_parallel_size(&self, parallel: Parallel) -> usize {
        parallel.tp
    }

    fn default_expert_division(&self) -> ExpertDivision {
        ExpertDivision::Even
    }

    fn routes_shared_expert(&self, case: Case) -> bool {
        shared_expert::is_routed(case)
    }

    fn wants_bare_stack_scales(&self) -> bool {
        true
    }

    fn kernel(&self, case: Case, kind: LayerKind) -> KernelEntry {
        kernels::kernel(case, kind)
    }

    fn sparse_attention(&self, generation: Generation) -> Result<(), NoKernel> {
        kernels::sparse_attention(generation)
    }

    fn narrows_f32_to_f16(&self) -> bool {
        true
    }

    fn program(&self) -> &'static str {
        "python -m sglang.launch_server --model-path"
    }

    fn split_flags(&self, Case { outline, parallel, .. }: Case, pp: usize) -> Vec<String> {
        // Groups that share no experts are plain replicas.
        let has_experts = outline.experts > 0;
        let flags = [
            size_flag("--tp-size", if has_experts { parallel.tp } else { parallel.attention_ranks() }),
            size_flag(if has_experts { "--attn-dp-size" } else { "--dp-size" }, parallel.dp),
            size_flag("--pp-size", pp),
            size_flag("--ep-size", parallel.ep),
        ];
        flags.into_iter().flatten().collect()
    }

    fn run_flags(&self, case: Case, launch: &Launch) -> Vec<String> {
        // From SM100 on, it gives sparse attention an FP8 cache unless it is told otherwise.
        let prefers_fp8_cache = case.outline.has_sparse_attention()
            && matches!(case.generation, Generation::Blackwell | Generation::BlackwellRtx);
        let memory_fraction = launch.memory_fraction.or(wide_ep::memory_fraction(case.parallel));
        let flags = [
            case.balances_itself.then(|| format!("--enable-eplb --ep-num-redundant-experts {}", case.copies)),
            launch.context.map(|tokens| format!("--context-length {tokens}")),
            memory_fraction.map(|fraction| format!("--mem-fraction-static {fraction}")),
            (prefers_fp8_cache && launch.fp8_cache == Some(false)).then(|| "--kv-cache-dtype bfloat16".to_owned()),
        ];
        flags.into_iter().flatten().collect()
    }

    fn node_flags(&self, node: usize, nodes: usize) -> String {
        format!("--nnodes {nodes} --node-rank {node} --dist-init-addr {HEAD_NODE}:{INIT_PORT}")
    }

    fn check_nodes(&self, case: Case) -> Result<(), String> {
        if case.outline.experts == 0 && case.parallel.dp > 1 {
            return Err("its --dp-size works within one node only. Leave --dp out, for a server on each".to_owned());
        }
        Ok(())
    }

    fn context_limit(
        &self,
        _: Config,
        length: &dyn Fn(&str) -> Option<f64>,
        scaling: Option<RotaryScaling>,
    ) -> Option<f64> {
        let factor = scaling.filter(|scaling| !scaling.states_trained_length).map_or(1.0, |scaling| scaling.factor);
        Some(factor * LENGTH_KEYS.into_iter().find_map(length)?)
    }

    fn end_of_longer_stages(&self, pp: usize) -> usize {
        pp
    }

    fn state_value_bytes(&self) -> usize {
        size_of::<f32>()
    }

    fn memory_split(
        &self,
        deployment: Deployment,
        cache: &Cache,
        context: usize,
        overrides: MemoryOverrides,
    ) -> MemorySplit {
        let given = overrides.fraction.or(wide_ep::memory_fraction(deployment.parallel));
        let fraction = given.unwrap_or_else(|| static_fraction(deployment, cache));
        let overhead = overrides.overhead.unwrap_or(OVERHEAD);
        let free = deployment.gpu.memory().saturating_sub(overhead);
        let share = if context > AITER_LONG_CONTEXT && uses_aiter(deployment, cache) { AITER_SHARE } else { 1.0 };
        MemorySplit { fraction: fraction * share, overhead, usable: (free as f64 * fraction * share) as u64 }
    }

    fn cache_capacity(&self, pool: &Pool, class: &ModelClass, context: usize) -> CacheCapacity {
        let has_sliding_pool = pool.cache.layers.contains(&Retention::Everything)
            && (class.has_sliding_pool_on_hopper || pool.deployment.gpu.generation() != Generation::Hopper);
        let is_compressed = pool.cache.layers.iter().any(|retention| matches!(retention, Retention::Pooled { .. }));
        let share_of_tokens = |retention: &Retention| match retention {
            Retention::State | Retention::Nothing => 0.0,
            Retention::Window(_) if is_compressed => COMPRESSED_SLIDING_RATIO,
            Retention::Window(_) if has_sliding_pool => SLIDING_RATIO,
            Retention::Window(_) | Retention::Everything => 1.0,
            Retention::Pooled { ratio, .. } => COMPRESSED_SLIDING_RATIO + (*ratio as f64).recip(),
        };
        let mut tokens = f64::MAX;
        let mut requests = f64::MAX;
        for (layers, budget) in &pool.stages {
            let sizes = &pool.token_bytes[layers.clone()];
            let layers = &pool.cache.layers[layers.clone()];
            let mut budget = *budget as f64;
            let states = layers.iter().filter(|&&retention| retention == Retention::State).count();
            if states > 0 {
                let slot_bytes = (states * pool.state_bytes) as f64;
                let slots = (budget * STATE_SHARE / slot_bytes).floor();
                budget -= slots * slot_bytes;
                requests = requests.min((slots / STATE_SLOTS).floor());
            }
            let of_layer = |(retention, size): (_, &TokenBytes)| share_of_tokens(retention) * size.total() as f64;
            let token_bytes = layers.iter().zip(sizes).map(of_layer).sum::<f64>();
            tokens = tokens.min((budget / token_bytes).floor());
        }
        for retention in &pool.cache.layers {
            if has_sliding_pool && matches!(retention, Retention::Window(_)) {
                requests = requests.min(SLIDING_RATIO * tokens / retention.tokens(context) as f64);
            }
        }
        requests = requests.min(tokens / context as f64);
        CacheCapacity { tokens: tokens as u64, requests, whole_requests: requests as u64 }
    }
}

fn uses_aiter(deployment: Deployment, cache: &Cache) -> bool {
    let is_supported = |mixer: &Mixer| match mixer {
        Mixer::Latent(latent) => AITER_LATENT_HEADS.contains(&(latent.heads / deployment.parallel.tp)),
        Mixer::Compressed(_) => false,
        Mixer::Attention(_) | Mixer::DeltaNet(_) | Mixer::Mamba(_) => true,
    };
    deployment.gpu.amd && cache.architecture.mixers().all(is_supported)
}

/// The default `--mem-fraction-static`, by the rule of thumb in its `ServerArgs`. Sizes are in MiB.
fn static_fraction(Deployment { gpu, parallel, pp, .. }: Deployment, cache: &Cache) -> f64 {
    const BASE: usize = 512;
    const PER_RANK: usize = 128;
    const LATENT_PREFILL_GRAPHS: usize = 1536;
    const PER_PREFILL_GRAPH: usize = 8;
    /// Any GPU of over 60 GiB keeps at least this much.
    const LARGE_GPU_RESERVE: usize = 10 * 1024;

    // A dense model's groups are replicas, each with a `--tp-size` of its own.
    let has_experts = cache.architecture.experts().is_some();
    let ranks = if has_experts { parallel.tp } else { parallel.attention_ranks() };
    let has_few_ranks = ranks < 4;
    // Its default `--chunked-prefill-size` and `--cuda-graph-max-bs`.
    let (chunk_tokens, graph_batch) = match gpu.memory() / GIB {
        ..20 => (2048, 8),
        20..60 => (4096, if has_few_ranks { 128 } else { 160 }),
        60..160 => (8192, if has_few_ranks { 256 } else { 512 }),
        _ => (16_384, 512),
    };
    let activations = chunk_tokens * 3 / 2;
    let decode_graphs = 2 * graph_batch;
    let attention_groups = if has_experts && parallel.dp > 1 { parallel.dp } else { 0 };
    let group_padding = graph_batch * attention_groups * if graph_batch > 300 { 9 } else { 6 } / 2;
    // It captures 38 sizes of prefill up to 1,024 tokens, then one every 256 up to 4,096, then one every 512.
    let prefill_sizes =
        if chunk_tokens > 4096 { 50 + (chunk_tokens - 4096) / 512 } else { 38 + (chunk_tokens - 1024) / 256 };
    let prefill_graphs = match pp {
        2.. => 0,
        _ if cache.is_latent() => LATENT_PREFILL_GRAPHS,
        _ => PER_PREFILL_GRAPH * prefill_sizes,
    };

    let mut reserve = BASE + activations + PER_RANK * ranks * pp + decode_graphs + group_padding + prefill_graphs;
    let memory = gpu.memory() / MIB;
    if memory > 60 * 1024 {
        reserve = reserve.max(LARGE_GPU_RESERVE);
    }
    // It rounds to three places.
    ((1.0 - reserve as f64 / memory as f64) * 1000.0).round().max(0.0) / 1000.0
}

//! How vLLM is started, and its paged cache: one pool of blocks, shared by equal groups of layers of each kind.

use narrowcast_arch::Config;
use narrowcast_weights::Convention;
use serde_json::Value;

use super::kernels;
use crate::kernels::entry::{KernelEntry, LayerKind, NoKernel};
use crate::launch::{HEAD_NODE, Launch, size_flag};
use crate::memory::cache::{Cache, Retention};
use crate::memory::deployment::{CacheCapacity, Deployment, GIB, MemoryOverrides, MemorySplit, Pool};
use crate::memory::gpu::GpuModel;
use crate::rules::{Case, ExpertDivision, ModelClass, RotaryScaling, Server};
use crate::{Generation, Parallel, Status};

/// It takes the least of these for the context (`derive_max_model_len_and_key`).
const LENGTH_KEYS: [&str; 8] = [
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_target_positions",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
];
const LENGTH_OVERRIDE: &str = "model_max_length";
/// An estimate of the CUDA context, the graphs and the activations: a fixed part, and a share of the GPU.
const FIXED_OVERHEAD: u64 = 2 * GIB;
const OVERHEAD_PERCENT: u64 = 4;
/// It keeps at least 3 GiB free on ROCm, against 1 GiB on CUDA.
const AMD_OVERHEAD: u64 = 2 * GIB;
const BLOCK_TOKENS: usize = 64;
/// With prefix caching, which is the default: the running state, its cached copy, and a checkpoint of the prefill.
const STATE_BLOCKS: usize = 3;

pub(super) struct VllmServer;

impl Server for VllmServer {
    fn default_expert_division(&self) -> ExpertDivision {
        ExpertDivision::Uneven
    }

    fn check_expert_groups(&self, Parallel { tp, ep, .. }: Parallel) -> Result<(), String> {
        if ep == tp {
            Ok(())
        } else {
            Err(format!("it spreads experts over all {tp} ranks or over none, never {ep} ways"))
        }
    }

    /// Its native path turns its own check off for such a layer, and the scales overlap.
    fn misaligned_fusion(&self, convention: Convention) -> Status {
        if convention == Convention::CompressedTensors { Status::Refused } else { Status::Misreads }
    }

    fn wants_bare_stack_scales(&self) -> bool {
        false
    }

    fn kernel(&self, case: Case, kind: LayerKind) -> KernelEntry {
        kernels::kernel(case, kind)
    }

    fn sparse_attention(&self, generation: Generation) -> Result<(), NoKernel> {
        kernels::sparse_attention(generation)
    }

    fn narrows_f32_to_f16(&self) -> bool {
        false
    }

    fn program(&self) -> &'static str {
        "vllm serve"
    }

    fn split_flags(&self, Case { parallel, .. }: Case, pp: usize) -> Vec<String> {
        let flags = [
            size_flag("--tensor-parallel-size", parallel.attention_ranks()),
            size_flag("--data-parallel-size", parallel.dp),
            size_flag("--pipeline-parallel-size", pp),
            (parallel.ep > 1).then(|| "--enable-expert-parallel".to_owned()),
        ];
        flags.into_iter().flatten().collect()
    }

    fn run_flags(&self, case: Case, launch: &Launch) -> Vec<String> {
        // With the filter, a rank does not read the other ranks' experts. It goes by their names.
        let can_filter = case.parallel.ep > 1 && case.outline.has_experts_one_by_one();
        let flags = [
            can_filter.then(|| "--enable-ep-weight-filter".to_owned()),
            case.balances_itself.then(|| format!("--enable-eplb --eplb-config.num_redundant_experts {}", case.copies)),
            launch.context.map(|tokens| format!("--max-model-len {tokens}")),
            launch.memory_fraction.map(|fraction| format!("--gpu-memory-utilization {fraction}")),
        ];
        flags.into_iter().flatten().collect()
    }

    /// Only the head answers requests.
    fn node_flags(&self, node: usize, nodes: usize) -> String {
        let headless = if node > 0 { " --headless" } else { "" };
        format!("--nnodes {nodes} --node-rank {node} --master-addr {HEAD_NODE}{headless}")
    }

    fn context_limit(
        &self,
        config: Config,
        length: &dyn Fn(&str) -> Option<f64>,
        scaling: Option<RotaryScaling>,
    ) -> Option<f64> {
        let derived = length(LENGTH_OVERRIDE).or(LENGTH_KEYS.into_iter().filter_map(length).reduce(f64::min))?;
        let scaled = derived * scaling.map_or(1.0, |scaling| scaling.factor);
        Some(scaled.max(config.get(LENGTH_OVERRIDE).and_then(Value::as_f64).unwrap_or(0.0)))
    }

    /// The last stage has the head, and so gets none of them.
    fn end_of_longer_stages(&self, pp: usize) -> usize {
        pp - 1
    }

    fn state_value_bytes(&self) -> usize {
        2
    }

    fn memory_split(&self, deployment: Deployment, _: &Cache, _: usize, overrides: MemoryOverrides) -> MemorySplit {
        let memory = deployment.gpu.memory();
        let fraction = overrides.fraction.unwrap_or(1.0);
        let fixed = FIXED_OVERHEAD + if deployment.gpu.amd { AMD_OVERHEAD } else { 0 };
        let overhead = overrides.overhead.unwrap_or(fixed + memory * OVERHEAD_PERCENT / 100);
        MemorySplit { fraction, overhead, usable: ((memory as f64 * fraction) as u64).saturating_sub(overhead) }
    }

    fn cache_capacity(&self, pool: &Pool, _: &ModelClass, context: usize) -> CacheCapacity {
        let kinds = pool.cache.kinds();
        let group_size = layers_in_a_group(&kinds);
        // All pages have one size, which must also hold a whole state. A model may cache no token at all.
        let least_page = BLOCK_TOKENS * pool.token_bytes.iter().map(|bytes| bytes.total()).fold(1, usize::max);
        let page_bytes = pool.state_bytes.next_multiple_of(least_page).max(least_page);
        let tokens_in_flight = (pool.deployment.pp + 1) * batch_tokens(pool.deployment.gpu);

        let mut request_blocks = 0;
        // For each stage, the most layers that it has of any one group.
        let mut stage_layers = vec![1; pool.stages.len()];
        for (retention, layers) in &kinds {
            let groups = layers.len().div_ceil(group_size);
            let bytes = pool.token_bytes[layers[0]];
            let pages = |tokens: usize, token_bytes: usize| (tokens * token_bytes).div_ceil(page_bytes);
            let of_window =
                |window: usize, token_bytes| pages((window + tokens_in_flight - 1).min(context), token_bytes) + 1;
            let blocks = match *retention {
                Retention::Everything => pages(context, bytes.total()),
                Retention::Window(window) => of_window(window, bytes.total()),
                Retention::Pooled { window, ratio } => {
                    let unpooled = of_window(ratio, pool.cache.unpooled_bytes(*retention));
                    of_window(window, bytes.attention) + unpooled + pages(context / ratio, bytes.total())
                }
                Retention::State => STATE_BLOCKS,
                Retention::Nothing => 0,
            };
            request_blocks += groups * blocks;
            for ((own, _), most) in pool.stages.iter().zip(&mut stage_layers) {
                let on_stage =
                    |group| layers.iter().skip(group).step_by(groups).filter(|layer| own.contains(layer)).count();
                *most = (0..groups).map(on_stage).fold(*most, usize::max);
            }
        }
        let stages = pool.stages.iter().zip(stage_layers);
        let fitting = stages.map(|((_, budget), layers)| budget / (layers * page_bytes) as u64);
        let blocks = fitting.min().unwrap_or(0);
        let request_blocks = request_blocks.max(1) as u64;
        let requests = blocks as f64 / request_blocks as f64;
        CacheCapacity {
            tokens: (requests * context as f64) as u64,
            requests,
            // One block is never handed out.
            whole_requests: blocks.saturating_sub(1) / request_blocks,
        }
    }
}

/// The fewest layers of any kind, unless the most are under one and a half times that and padding costs less.
fn layers_in_a_group(kinds: &[(Retention, Vec<usize>)]) -> usize {
    let counts = || kinds.iter().map(|(_, layers)| layers.len());
    let fewest = counts().min().unwrap_or(1);
    let most = counts().max().unwrap_or(1);
    if 2 * most < 3 * fewest { most } else { fewest }
}

/// The server's default `max_num_batched_tokens`.
fn batch_tokens(gpu: &GpuModel) -> usize {
    match gpu.memory() / GIB {
        160.. => 16_384,
        70.. if !gpu.name.to_lowercase().contains("a100") => 8192,
        _ => 2048,
    }
}

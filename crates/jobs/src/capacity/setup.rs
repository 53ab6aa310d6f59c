//! One split on one kind of GPU: its verdict and its memory.

use narrowcast_engines::memory::{Deployment, GpuModel, KvDtype, MemoryOverrides, PipelineStage, Pool};
use narrowcast_engines::{Judgement, Launch, Parallel, Status};

use super::Setup;
use super::options::{GpuSplit, MAX_CONTEXT};
use super::subject::Subject;
use super::throughput::decode_bounds;

impl Subject<'_> {
    /// The split must have no more stages than the model has layers.
    pub fn setup(&self, gpu: &GpuModel, split: GpuSplit) -> Setup {
        let GpuSplit { parallel, pp } = split;
        let options = self.options;
        let deployment = Deployment { engine: options.engine_or_default(), gpu, parallel, pp };
        let stages = self.ranks.stages(deployment);
        let fullest = stages.iter().max_by_key(|stage| weight_bytes(stage)).expect("there is a stage");

        let overrides = MemoryOverrides { fraction: options.memory_fraction, overhead: options.overhead };
        let memory = deployment.memory_split(&self.cache, overrides);
        let kv_budget = |stage: &PipelineStage| memory.usable.saturating_sub(weight_bytes(stage));
        let kv_budgets = stages.iter().map(|stage| (stage.layers.clone(), kv_budget(stage))).collect();
        let pool = deployment.pool(&self.cache, options.kv_dtype, kv_budgets);

        // Each data-parallel group has a pool of its own.
        let dp = parallel.dp as u64;
        let context = self.context.tokens;
        let group_capacity = pool.capacity(self.outline.model.family, context);
        let held_requests = dp * group_capacity.whole_requests;
        let wanted_requests = options.requests.unwrap_or(1) as u64;
        let holds_requests = held_requests >= wanted_requests;
        let longest_context = self.longest_context(&pool, wanted_requests);

        let judgement = self.judge(parallel);
        let loads = judgement.status.is_usable();
        let fits = loads && holds_requests;
        let reason = match judgement.reasons.first() {
            Some(reason) if !loads || holds_requests => reason.clone(),
            _ if holds_requests => "it loads, and every block is aligned".to_owned(),
            _ if kv_budget(fullest) == 0 => {
                "the weights alone take more than the GPU has beside its overhead".to_owned()
            }
            _ => format!(
                "the cache holds {held_requests} of the {wanted_requests} requests of {context} tokens; they fit at \
                 {longest_context}"
            ),
        };
        let request_bytes = stages.iter().map(|stage| self.request_bytes(&pool, stage, 0) as u64);
        Setup {
            gpu: gpu.name.clone(),
            gpus: (parallel.tp * pp) as u64,
            tp: parallel.tp as u64,
            ep: parallel.ep as u64,
            dp,
            pp: pp as u64,
            status: judgement.status,
            fits,
            reason,
            gpu_bytes: gpu.memory(),
            rank_weight_bytes: fullest.loaded,
            rank_widened_bytes: fullest.widened,
            memory_fraction: memory.fraction,
            overhead_bytes: memory.overhead,
            kv_budget_bytes: kv_budget(fullest),
            rank_kv_bytes_per_request: request_bytes.max().unwrap_or(0),
            kv_tokens: dp * group_capacity.tokens,
            requests: dp as f64 * group_capacity.requests,
            longest_context: longest_context as u64,
            bounds: if fits { decode_bounds(self, &pool, &stages, group_capacity.whole_requests) } else { None },
            command: if loads { self.outline.command(&self.launch(split), &judgement.flags) } else { None },
        }
    }

    /// The engine's verdict on the weights, unless it refuses the context first.
    fn judge(&self, parallel: Parallel) -> Judgement {
        let mut judgement = self.outline.judge(self.options.engine_or_default(), parallel);
        if let Some(refusal) = &self.context.refusal {
            judgement.status = Status::Refused;
            judgement.reasons.insert(0, refusal.clone());
        }
        judgement
    }

    /// The longest context at which so many requests fit, by binary search from the highest bit down.
    fn longest_context(&self, pool: &Pool, requests: u64) -> usize {
        let groups = pool.deployment.parallel.dp as u64;
        let mut longest = 0;
        for bit in (0..=MAX_CONTEXT.ilog2()).rev() {
            let longer = longest | (1 << bit);
            if groups * pool.capacity(self.outline.model.family, longer).whole_requests >= requests {
                longest = longer;
            }
        }
        longest.min(self.context.limit.unwrap_or(usize::MAX))
    }

    fn launch(&self, split: GpuSplit) -> Launch<'_> {
        Launch {
            engine: self.options.engine_or_default(),
            folder: self.folder,
            parallel: split.parallel,
            pp: split.pp,
            fp8_cache: self.options.kv_dtype == KvDtype::Fp8,
            context: Some(self.context.tokens),
            memory_fraction: self.options.memory_fraction,
        }
    }
}

/// What a rank's weights take once the engine has started.
fn weight_bytes(stage: &PipelineStage) -> u64 {
    stage.loaded + stage.widened
}

//! One split on one kind of GPU: its verdict and its memory.

use narrowcast_engines::memory::{Deployment, GpuModel, KvDtype, MemoryOverrides, PipelineStage, Pool};
use narrowcast_engines::{Judgement, Launch, Status};

use super::Setup;
use super::options::{GpuSplit, MAX_CONTEXT};
use super::service::requests_per_second;
use super::subject::Subject;
use super::throughput::MemoryReads;

impl Subject<'_> {
    /// The split must have no more stages than the model has layers.
    pub fn setup(&self, gpu: &GpuModel, split: GpuSplit) -> Setup {
        self.setup_at(gpu, split, self.options.memory_fraction)
    }

    /// The same at another memory fraction.
    pub fn setup_at(&self, gpu: &GpuModel, split: GpuSplit, memory_fraction: Option<f64>) -> Setup {
        let GpuSplit { parallel, pp, replicas } = split;
        let options = self.options;
        let deployment =
            Deployment { engine: options.engine_or_default(), gpu, parallel, pp, copies: options.copies() };
        let stages = self.ranks.stages(deployment);
        let fullest = stages.iter().max_by_key(|stage| weight_bytes(stage)).expect("there is a stage");

        let overrides = MemoryOverrides { fraction: memory_fraction, overhead: options.overhead };
        let memory = deployment.memory_split(&self.cache, self.context.tokens, overrides);
        let kv_budget = |stage: &PipelineStage| memory.usable.saturating_sub(weight_bytes(stage));
        let kv_budgets = stages.iter().map(|stage| (stage.layers.clone(), kv_budget(stage))).collect();
        let pool = deployment.pool(&self.cache, options.kv_dtype, kv_budgets);

        // Each data-parallel group has a pool of its own.
        let groups = (parallel.dp * replicas) as u64;
        let context = self.context.tokens;
        let group_capacity = pool.capacity(self.outline.model.family, context);
        let held_requests = groups * group_capacity.whole_requests;
        let wanted_requests = options.requests.unwrap_or(1) as u64;
        let holds_requests = held_requests >= wanted_requests;
        let longest_context = self.longest_context(&pool, wanted_requests.div_ceil(groups));

        let launch = self.launch(deployment, memory_fraction);
        let judgement = self.judge(&launch);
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
        let request_bytes = stages.iter().map(|stage| self.request_bytes(&pool, stage, None) as u64);
        let reads = MemoryReads::new(self, &pool, &stages).filter(|_| fits);
        let served = |reads: &MemoryReads| {
            requests_per_second(self, deployment, group_capacity.whole_requests, |batch| reads.slowest_seconds(batch))
        };
        let command = self.outline.command(&launch, &judgement.flags).filter(|_| loads);
        let commands = command.map(|command| command.for_nodes(self.folder, &[])).unwrap_or_default();
        Setup {
            gpu: gpu.name.clone(),
            gpus: (parallel.tp * pp * replicas) as u64,
            tp: parallel.tp as u64,
            ep: parallel.ep as u64,
            dp: parallel.dp as u64,
            pp: pp as u64,
            replicas: replicas as u64,
            nodes: launch.nodes as u64,
            split_flags: self.outline.split_flags(launch.engine, launch.cluster, pp),
            cuts_blocks: self.outline.cuts_blocks(launch.engine, launch.cluster),
            kernels: judgement.kernels,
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
            kv_tokens: groups * group_capacity.tokens,
            requests: groups as f64 * group_capacity.requests,
            longest_context: longest_context as u64,
            bounds: reads.as_ref().map(|reads| reads.bounds(group_capacity.whole_requests)),
            requests_per_second: reads.as_ref().map(|reads| replicas as f64 * served(reads)),
            command: commands.first().cloned(),
            commands,
        }
    }

    /// The engine's verdict on the weights, unless it refuses the context or the nodes first.
    fn judge(&self, launch: &Launch) -> Judgement {
        let mut judgement = self.outline.judge(launch.engine, launch.cluster);
        let of_nodes = || self.outline.check_launch(launch).err().filter(|_| judgement.status.is_usable());
        if let Some(refusal) = self.context.refusal.clone().or_else(of_nodes) {
            judgement.status = Status::Refused;
            judgement.reasons.insert(0, refusal);
        }
        judgement
    }

    /// The longest context at which so many requests fit in a group, by binary search from the highest bit down.
    fn longest_context(&self, pool: &Pool, requests: u64) -> usize {
        let mut longest = 0;
        for bit in (0..=MAX_CONTEXT.ilog2()).rev() {
            let longer = longest | (1 << bit);
            if pool.capacity(self.outline.model.family, longer).whole_requests >= requests {
                longest = longer;
            }
        }
        longest.min(self.context.limit.unwrap_or(usize::MAX))
    }

    fn launch(&self, deployment: Deployment, memory_fraction: Option<f64>) -> Launch {
        Launch {
            engine: deployment.engine,
            cluster: deployment.cluster(),
            pp: deployment.pp,
            nodes: Launch::nodes_for(deployment.parallel.tp * deployment.pp, deployment.gpu.per_node()),
            fp8_cache: Some(self.options.kv_dtype == KvDtype::Fp8),
            context: Some(self.context.tokens),
            memory_fraction,
        }
    }
}

/// What a rank's weights take once the engine has started.
fn weight_bytes(stage: &PipelineStage) -> u64 {
    stage.loaded + stage.widened
}

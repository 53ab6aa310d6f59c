//! One split on one kind of GPU: its verdict, its memory, and the bounds on its speed.

use narrowcast_engines::memory::{
    Cache, Deployment, GpuModel, KvDtype, MemoryOverrides, PipelineStage, Pool, RankWeights, Retention,
};
use narrowcast_engines::{Engine, Launch, Outline, Parallel, Status};

use crate::capacity::{CapacityOptions, DecodeBounds, Setup};

/// Each GPU's link to other nodes: 400 Gbit/s.
const NETWORK_BYTES: f64 = 50e9;
pub(crate) const LONGEST_CONTEXT: usize = 1 << 28;

/// A model of a known family, under one scheme.
pub(crate) struct Subject<'a> {
    pub outline: &'a Outline<'a>,
    pub options: &'a CapacityOptions,
    pub ranks: RankWeights<'a>,
    pub cache: Cache<'a>,
    pub context: usize,
    /// The longest that the engine accepts.
    pub context_limit: Option<usize>,
    /// What it says to `context`, if that is longer.
    pub context_refusal: Option<String>,
    /// How many experts a token visits.
    pub visited: usize,
    /// How many keys sparse attention reads.
    pub indexed_keys: Option<usize>,
    /// What the engine is told to serve.
    pub folder: &'a str,
}

impl Subject<'_> {
    pub fn engine(&self) -> Engine {
        self.options.engine.unwrap_or(Engine::DEFAULT)
    }

    /// There are no more stages than layers.
    pub fn setup(&self, gpu: &GpuModel, parallel: Parallel, pp: usize) -> Setup {
        let engine = self.engine();
        let options = self.options;
        let context = self.context;
        let dp = parallel.dp as u64;
        let deployment = Deployment { engine, gpu, parallel, pp };
        let stages = self.ranks.stages(deployment);
        let overrides = MemoryOverrides { fraction: options.memory_fraction, overhead: options.overhead };
        let split = deployment.memory_split(&self.cache, overrides);
        let budget = |stage: &PipelineStage| split.usable.saturating_sub(stage.loaded + stage.widened);
        let budgets = stages.iter().map(|stage| (stage.layers.clone(), budget(stage))).collect();
        let pool = deployment.pool(&self.cache, options.kv_dtype, budgets);
        let capacity = pool.capacity(self.outline.model.family, context);
        let wanted = options.requests.unwrap_or(1) as u64;
        let holds = |context| dp * pool.capacity(self.outline.model.family, context).whole_requests >= wanted;
        let longest_context = (0..=LONGEST_CONTEXT.ilog2())
            .rev()
            .fold(0, |fitting, bit| fitting | usize::from(holds(fitting | 1 << bit)) << bit)
            .min(self.context_limit.unwrap_or(usize::MAX));

        let mut judgement = self.outline.judge(engine, parallel);
        if let Some(refusal) = &self.context_refusal {
            judgement.status = Status::Refused;
            judgement.reasons.insert(0, refusal.clone());
        }
        let fullest = stages.iter().max_by_key(|stage| stage.loaded + stage.widened).expect("there is a stage");
        let is_usable = judgement.status.is_usable();
        let has_room = holds(context);
        let reason = match judgement.reasons.first() {
            Some(reason) if !is_usable || has_room => reason.clone(),
            _ if has_room => "it loads, and every block is aligned".to_owned(),
            _ if budget(fullest) == 0 => "the weights alone take more than the GPU has beside its overhead".to_owned(),
            _ => format!(
                "the cache holds {} of the {wanted} requests of {context} tokens; they fit at {longest_context}",
                dp * capacity.whole_requests
            ),
        };
        let fits = is_usable && has_room;
        let launch = Launch {
            engine,
            folder: self.folder,
            parallel,
            pp,
            fp8_cache: options.kv_dtype == KvDtype::Fp8,
            context: Some(context),
            memory_fraction: options.memory_fraction,
        };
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
            memory_fraction: split.fraction,
            overhead_bytes: split.overhead,
            kv_budget_bytes: budget(fullest),
            rank_kv_bytes_per_request: stages
                .iter()
                .map(|stage| self.request_bytes(&pool, stage, 0) as u64)
                .max()
                .unwrap_or(0),
            kv_tokens: dp * capacity.tokens,
            requests: dp as f64 * capacity.requests,
            longest_context: longest_context as u64,
            bounds: self.bounds(&pool, &stages, capacity.whole_requests as f64).filter(|_| fits),
            command: self.outline.command(&launch, &judgement.flags).filter(|_| is_usable),
        }
    }

    /// One request's cache on a rank, less `unread` bytes in each layer of attention.
    fn request_bytes(&self, pool: &Pool, stage: &PipelineStage, unread: usize) -> f64 {
        let of_layer = |retention: &Retention| match retention {
            Retention::State => pool.state_bytes as f64,
            _ => retention.tokens(self.context) as f64 * pool.token_bytes as f64 - unread as f64,
        };
        self.cache.layers[stage.layers.clone()].iter().map(of_layer).sum()
    }

    /// A step reads the weights that its tokens need, once, and each request's cache.
    fn bounds(&self, pool: &Pool, stages: &[PipelineStage], each_group: f64) -> Option<DecodeBounds> {
        let Deployment { gpu, parallel: Parallel { tp, ep, dp }, pp, .. } = pool.deployment;
        let bandwidth = gpu.bandwidth? as f64;
        let architecture = self.cache.architecture;
        let experts = architecture.experts();
        let unread = self.context.saturating_sub(self.indexed_keys.unwrap_or(usize::MAX))
            * self.cache.token_bytes(self.options.kv_dtype, 1)[0];
        let seconds = |stage: &PipelineStage, own: f64, all: f64| {
            let touched =
                experts.map_or(0.0, |experts| 1.0 - (1.0 - self.visited as f64 / experts.count as f64).powf(all));
            let weights = (stage.loaded - stage.routed - stage.idle) as f64 + touched * stage.routed as f64;
            (weights + own * self.request_bytes(pool, stage, unread)) / bandwidth
        };
        // A pipeline retention a batch in each stage, if it has that many requests.
        let batch = (each_group / pp as f64).max(1.0);
        let slowest = stages.iter().map(|stage| seconds(stage, batch, batch * dp as f64)).fold(0.0, f64::max);
        let link = if tp > gpu.per_node() {
            Some(NETWORK_BYTES * tp as f64 / (tp - gpu.per_node()) as f64)
        } else {
            gpu.link.map(|link| link as f64 * ep as f64 / (ep - 1) as f64)
        };
        let all_to_all = experts.filter(|_| ep > 1).zip(link).map(|(_, link)| {
            // A token goes once to each rank that has an expert for it, in FP8 at best, and comes back in BF16.
            let ranks = ep as f64 * (1.0 - (1.0 - (ep as f64).recip()).powi(self.visited as i32));
            let layers = architecture.layers.iter().filter(|layer| layer.experts().is_some()).count();
            (tp * pp) as f64 * link / (3.0 * ranks * (layers * architecture.hidden) as f64)
        });
        Some(DecodeBounds {
            one_request: stages.iter().map(|stage| seconds(stage, 1.0, 1.0)).sum::<f64>().recip(),
            all_requests: batch * dp as f64 / slowest,
            all_to_all,
        })
    }
}

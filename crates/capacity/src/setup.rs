//! One split on one kind of GPU: its verdict, its memory, and the bounds on its speed.

use narrowcast_plan::{Engine, Launch, Outline, Parallel, Status};

use crate::cache::{Cache, Keeps};
use crate::engines::{Pool, allowance};
use crate::gpu::Gpu;
use crate::ranks::{Placement, Ranks, Stage};
use crate::{CapacityOptions, DecodeBounds, KvDtype, Setup};

/// Each GPU's link to other nodes: 400 Gbit/s.
const NETWORK_BYTES: f64 = 50e9;
pub(crate) const LONGEST_CONTEXT: usize = 1 << 28;

/// A model of a known family, under one scheme.
pub(crate) struct Subject<'a> {
    pub outline: &'a Outline<'a>,
    pub options: &'a CapacityOptions,
    pub ranks: Ranks<'a>,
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
        self.options.engine.unwrap_or(Engine::Vllm)
    }

    /// There are no more stages than layers.
    pub fn setup(&self, gpu: &Gpu, parallel: Parallel, pp: usize) -> Setup {
        let (engine, options, context, dp) = (self.engine(), self.options, self.context, parallel.dp as u64);
        let placement = Placement { engine, gpu, parallel, pp };
        let (stages, allowance) = (self.ranks.stages(placement), allowance(placement, &self.cache, options));
        let budget = |stage: &Stage| allowance.usable.saturating_sub(stage.loaded + stage.widened);
        let budgets = stages.iter().map(|stage| (stage.layers.clone(), budget(stage))).collect();
        let pool = Pool { cache: &self.cache, placement, dtype: options.kv_dtype, stages: budgets };
        let (holding, wanted) = (pool.holding(context), options.requests.unwrap_or(1) as u64);
        let holds = |context| dp * pool.holding(context).whole_requests >= wanted;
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
        let (is_usable, has_room) = (judgement.status.is_usable(), holds(context));
        let reason = match judgement.reasons.first() {
            Some(reason) if !is_usable || has_room => reason.clone(),
            _ if has_room => "it loads, and every block is aligned".to_owned(),
            _ if budget(fullest) == 0 => "the weights alone take more than the GPU has beside its overhead".to_owned(),
            _ => format!(
                "the cache holds {} of the {wanted} requests of {context} tokens; they fit at {longest_context}",
                dp * holding.whole_requests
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
            memory_fraction: allowance.fraction,
            overhead_bytes: allowance.overhead,
            kv_budget_bytes: budget(fullest),
            rank_kv_bytes_per_request: stages
                .iter()
                .map(|stage| self.request_bytes(&pool, stage, 0) as u64)
                .max()
                .unwrap_or(0),
            kv_tokens: dp * holding.tokens,
            requests: dp as f64 * holding.requests,
            longest_context: longest_context as u64,
            bounds: self.bounds(&pool, &stages, holding.whole_requests as f64).filter(|_| fits),
            command: self.outline.command(&launch, &judgement.flags).filter(|_| is_usable),
        }
    }

    /// One request's cache on a rank, less `unread` bytes in each layer of attention.
    fn request_bytes(&self, pool: &Pool, stage: &Stage, unread: usize) -> f64 {
        let of_layer = |keeps: &Keeps| match keeps {
            Keeps::State => pool.state_bytes() as f64,
            _ => keeps.tokens(self.context) as f64 * pool.token_bytes() as f64 - unread as f64,
        };
        self.cache.layers[stage.layers.clone()].iter().map(of_layer).sum()
    }

    /// A step reads the weights that its tokens need, once, and each request's cache.
    fn bounds(&self, pool: &Pool, stages: &[Stage], each_group: f64) -> Option<DecodeBounds> {
        let Placement { gpu, parallel: Parallel { tp, ep, dp }, pp, .. } = pool.placement;
        let (bandwidth, architecture) = (gpu.bandwidth? as f64, self.cache.architecture);
        let experts = architecture.experts.as_ref();
        let unread = self.context.saturating_sub(self.indexed_keys.unwrap_or(usize::MAX))
            * self.cache.token_bytes(pool.dtype, 1)[0];
        let seconds = |stage: &Stage, own: f64, all: f64| {
            let touched =
                experts.map_or(0.0, |experts| 1.0 - (1.0 - self.visited as f64 / experts.count as f64).powf(all));
            let weights = (stage.loaded - stage.routed - stage.idle) as f64 + touched * stage.routed as f64;
            (weights + own * self.request_bytes(pool, stage, unread)) / bandwidth
        };
        // A pipeline keeps a batch in each stage, if it has that many requests.
        let batch = (each_group / pp as f64).max(1.0);
        let slowest = stages.iter().map(|stage| seconds(stage, batch, batch * dp as f64)).fold(0.0, f64::max);
        let link = if tp > gpu.per_node() {
            Some(NETWORK_BYTES * tp as f64 / (tp - gpu.per_node()) as f64)
        } else {
            gpu.link.map(|link| link as f64 * ep as f64 / (ep - 1) as f64)
        };
        let all_to_all = experts.filter(|_| ep > 1).zip(link).map(|(experts, link)| {
            // A token goes once to each rank that has an expert for it, in FP8 at best, and comes back in BF16.
            let ranks = ep as f64 * (1.0 - (1.0 - (ep as f64).recip()).powi(self.visited as i32));
            let layers = experts.layers.iter().filter(|&&has| has).count();
            (tp * pp) as f64 * link / (3.0 * ranks * (layers * architecture.hidden) as f64)
        });
        Some(DecodeBounds {
            one_request: stages.iter().map(|stage| seconds(stage, 1.0, 1.0)).sum::<f64>().recip(),
            all_requests: batch * dp as f64 / slowest,
            all_to_all,
        })
    }
}

//! Upper bounds on decoding speed, from memory bandwidth and from the links between GPUs.

use narrowcast_engines::Parallel;
use narrowcast_engines::memory::{Deployment, PipelineStage, Pool};

use super::DecodeBounds;
use super::subject::Subject;

/// An activation goes to an expert in FP8 at best, and comes back in BF16.
pub(super) const ROUND_TRIP_BYTES_PER_VALUE: f64 = 1.0 + 2.0;

/// What a step of decoding reads on one deployment.
pub(super) struct MemoryReads<'a> {
    subject: &'a Subject<'a>,
    pool: &'a Pool<'a>,
    stages: &'a [PipelineStage],
    bandwidth: f64,
}

impl<'a> MemoryReads<'a> {
    /// `None` if the GPU's bandwidth is not known.
    pub fn new(subject: &'a Subject, pool: &'a Pool, stages: &'a [PipelineStage]) -> Option<Self> {
        Some(Self { subject, pool, stages, bandwidth: pool.deployment.gpu.bandwidth? as f64 })
    }

    /// For one server, in which each data-parallel group holds `group_requests`.
    pub fn bounds(&self, group_requests: u64) -> DecodeBounds {
        let deployment = self.pool.deployment;
        let lone_token_seconds: f64 = self.stages.iter().map(|stage| self.seconds(stage, 1.0, 1.0)).sum();
        // A pipeline keeps a batch in each stage, if it has that many requests.
        let group_batch = (group_requests as f64 / deployment.pp as f64).max(1.0);
        DecodeBounds {
            one_request: lone_token_seconds.recip(),
            all_requests: group_batch * deployment.parallel.dp as f64 / self.slowest_seconds(group_batch),
            all_to_all: all_to_all_limit(self.subject, deployment),
        }
    }

    /// The time of the slowest stage, with a batch of this size in each group.
    pub fn slowest_seconds(&self, group_batch: f64) -> f64 {
        let total_batch = group_batch * self.pool.deployment.parallel.dp as f64;
        self.stages.iter().map(|stage| self.seconds(stage, group_batch, total_batch)).fold(0.0, f64::max)
    }

    /// A step reads the weights that all groups' tokens need, once, and the cache of each request in its own group.
    fn seconds(&self, stage: &PipelineStage, group_batch: f64, total_batch: f64) -> f64 {
        let cache_bytes = group_batch * self.subject.request_bytes(self.pool, stage, self.subject.indexed_keys);
        (weight_bytes_read(self.subject, stage, total_batch) + cache_bytes) / self.bandwidth
    }
}

/// The weights that a rank reads in a step of so many tokens, if they choose their experts uniformly.
fn weight_bytes_read(subject: &Subject, stage: &PipelineStage, tokens: f64) -> f64 {
    let share_of_experts_read = subject.cache.architecture.experts().map_or(0.0, |experts| {
        let chance_of_choice = subject.experts_per_token as f64 / experts.count as f64;
        1.0 - (1.0 - chance_of_choice).powf(tokens)
    });
    let always_read = stage.loaded - stage.routed - stage.idle;
    always_read as f64 + share_of_experts_read * (stage.routed + stage.routed_widened) as f64
}

/// The tokens a second that the links can carry to experts and back. `None` without expert parallelism, or if the
/// speed of the links is not known.
fn all_to_all_limit(subject: &Subject, deployment: Deployment) -> Option<f64> {
    let Deployment { gpu, parallel: Parallel { tp, ep, .. }, pp, .. } = deployment;
    let architecture = subject.cache.architecture;
    if ep <= 1 || architecture.experts().is_none() {
        return None;
    }
    // Only the traffic that leaves the node, or within one node the GPU, crosses the link.
    let gpu_bytes_per_second = if tp > gpu.per_node() {
        gpu.network() as f64 * tp as f64 / (tp - gpu.per_node()) as f64
    } else {
        gpu.link? as f64 * ep as f64 / (ep - 1) as f64
    };

    let ranks_reached = subject.ranks_reached(ep);
    let expert_layers = architecture.layers.iter().filter(|layer| layer.experts().is_some()).count();
    let token_bytes = ROUND_TRIP_BYTES_PER_VALUE * ranks_reached * (expert_layers * architecture.hidden) as f64;
    Some((tp * pp) as f64 * gpu_bytes_per_second / token_bytes)
}

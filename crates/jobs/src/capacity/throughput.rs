//! Upper bounds on decoding speed, from memory bandwidth and from the links between GPUs.

use narrowcast_engines::Parallel;
use narrowcast_engines::memory::{Deployment, PipelineStage, Pool};

use super::DecodeBounds;
use super::subject::Subject;

/// Each GPU's link to other nodes: 400 Gbit/s.
const NETWORK_BYTES_PER_SECOND: f64 = 50e9;
/// An activation goes to an expert in FP8 at best, and comes back in BF16.
const ROUND_TRIP_BYTES_PER_VALUE: f64 = 1.0 + 2.0;

/// `group_requests` is how many requests each data-parallel group holds. `None` if the GPU's bandwidth is not known.
pub(super) fn decode_bounds(
    subject: &Subject,
    pool: &Pool,
    stages: &[PipelineStage],
    group_requests: u64,
) -> Option<DecodeBounds> {
    let deployment = pool.deployment;
    let bandwidth = deployment.gpu.bandwidth? as f64;

    // Sparse attention reads only the keys that its indexer picks.
    let unread_tokens = subject.indexed_keys.map_or(0, |keys| subject.context.tokens.saturating_sub(keys));
    let [attention_token_bytes, _] = subject.cache.token_bytes(subject.options.kv_dtype, 1);
    let unread_bytes = unread_tokens * attention_token_bytes;

    // A step reads the weights that all groups' tokens need, once, and the cache of each request in its own group.
    let step_seconds = |stage: &PipelineStage, group_batch: f64, total_batch: f64| {
        let cache_bytes = group_batch * subject.request_bytes(pool, stage, unread_bytes);
        (weight_bytes_read(subject, stage, total_batch) + cache_bytes) / bandwidth
    };
    let lone_token_seconds: f64 = stages.iter().map(|stage| step_seconds(stage, 1.0, 1.0)).sum();

    // A pipeline keeps a batch in each stage, if it has that many requests.
    let group_batch = (group_requests as f64 / deployment.pp as f64).max(1.0);
    let total_batch = group_batch * deployment.parallel.dp as f64;
    let slowest_seconds = stages.iter().map(|stage| step_seconds(stage, group_batch, total_batch)).fold(0.0, f64::max);

    Some(DecodeBounds {
        one_request: lone_token_seconds.recip(),
        all_requests: total_batch / slowest_seconds,
        all_to_all: all_to_all_limit(subject, deployment),
    })
}

/// The weights that a rank reads in a step of so many tokens, if they choose their experts uniformly.
fn weight_bytes_read(subject: &Subject, stage: &PipelineStage, tokens: f64) -> f64 {
    let share_of_experts_read = subject.cache.architecture.experts().map_or(0.0, |experts| {
        let chance_of_choice = subject.experts_per_token as f64 / experts.count as f64;
        1.0 - (1.0 - chance_of_choice).powf(tokens)
    });
    let always_read = stage.loaded - stage.routed - stage.idle;
    always_read as f64 + share_of_experts_read * stage.routed as f64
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
        NETWORK_BYTES_PER_SECOND * tp as f64 / (tp - gpu.per_node()) as f64
    } else {
        gpu.link? as f64 * ep as f64 / (ep - 1) as f64
    };

    // A token goes once to each rank that has an expert for it.
    let chance_of_missing_a_rank = (1.0 - (ep as f64).recip()).powi(subject.experts_per_token as i32);
    let ranks_reached = ep as f64 * (1.0 - chance_of_missing_a_rank);
    let expert_layers = architecture.layers.iter().filter(|layer| layer.experts().is_some()).count();
    let token_bytes = ROUND_TRIP_BYTES_PER_VALUE * ranks_reached * (expert_layers * architecture.hidden) as f64;
    Some((tp * pp) as f64 * gpu_bytes_per_second / token_bytes)
}

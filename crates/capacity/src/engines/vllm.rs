//! vLLM's paged cache: one pool of blocks, shared by equal groups of layers of each kind.

use super::{Holding, MIB, Pool};
use crate::cache::Keeps;

const BLOCK_TOKENS: usize = 64;
/// With prefix caching, which is the default: the running state, its cached copy, and a checkpoint of the prefill.
const STATE_BLOCKS: usize = 3;

pub(super) fn holding(pool: &Pool, context: usize) -> Holding {
    let kinds = pool.cache.kinds();
    let counts = || kinds.iter().map(|(_, layers)| layers.len());
    let (fewest, most) = (counts().min().unwrap_or(1), counts().max().unwrap_or(1));
    let group_size = if 2 * most < 3 * fewest { most } else { fewest };
    // A page must also hold one whole state.
    let block = BLOCK_TOKENS * pool.state_bytes().div_ceil(BLOCK_TOKENS * pool.token_bytes()).max(1);
    let in_flight = (pool.placement.pp + 1) * batch_tokens(pool);

    let (mut each_request, mut widest) = (0, vec![0; pool.stages.len()]);
    for (keeps, layers) in &kinds {
        let groups = layers.len().div_ceil(group_size);
        each_request += groups
            * match keeps {
                Keeps::Everything => context.div_ceil(block),
                Keeps::Window(window) => (window - 1 + in_flight).min(context).div_ceil(block) + 1,
                Keeps::State => STATE_BLOCKS,
            };
        for ((own, _), widest) in pool.stages.iter().zip(&mut widest) {
            let on_stage =
                |group| layers.iter().skip(group).step_by(groups).filter(|layer| own.contains(layer)).count();
            *widest = (0..groups).map(on_stage).fold(*widest, usize::max);
        }
    }
    let fitting = pool
        .stages
        .iter()
        .zip(widest)
        .map(|((_, budget), layers)| budget / (layers * block * pool.token_bytes()) as u64);
    let blocks = fitting.min().unwrap_or(0);
    let requests = blocks as f64 / each_request as f64;
    // One block is never handed out.
    Holding {
        tokens: (requests * context as f64) as u64,
        requests,
        whole_requests: blocks.saturating_sub(1) / each_request as u64,
    }
}

/// The server's default `max_num_batched_tokens`.
fn batch_tokens(pool: &Pool) -> usize {
    match pool.placement.gpu.memory() / (1024 * MIB) {
        160.. => 16_384,
        70.. if !pool.placement.gpu.name.to_lowercase().contains("a100") => 8192,
        _ => 2048,
    }
}

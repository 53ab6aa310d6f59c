//! SGLang's token pools: one for full layers, one for sliding layers, and slots for linear attention's state.

use narrowcast_arch::Family;

use super::{Holding, MIB, Pool};
use crate::cache::{Cache, Keeps};
use crate::ranks::Placement;

/// The sliding pool has this many tokens for each of the full pool's, whatever the window.
const SLIDING_RATIO: f64 = 0.8;
const STATE_SHARE: f64 = 0.9 / 1.9;
/// With the radix cache, which is the default.
const STATE_SLOTS: f64 = 3.0;

/// The default `--mem-fraction-static`.
pub(super) fn static_fraction(Placement { gpu, parallel, pp, .. }: Placement, cache: &Cache) -> f64 {
    let (memory, is_narrow) = (gpu.memory() / MIB, parallel.tp < 4);
    let (chunk, batch) = match memory / 1024 {
        ..20 => (2048, 8),
        20..60 => (4096, if is_narrow { 128 } else { 160 }),
        60..160 => (8192, if is_narrow { 256 } else { 512 }),
        _ => (16_384, 512),
    };
    let dp = if cache.architecture.experts.is_some() && parallel.dp > 1 { parallel.dp } else { 0 };
    let for_groups = batch * dp * if batch > 300 { 9 } else { 6 } / 2;
    // 8 MiB for each size of prefill that it captures.
    let sizes = if chunk > 4096 { 50 + (chunk - 4096) / 512 } else { 38 + (chunk - 1024) / 256 };
    let prefill = if cache.architecture.attention.latent.is_some() { 1536 } else { 8 * sizes };
    let reserve = 512 + chunk * 3 / 2 + 128 * parallel.tp * pp + 2 * batch + for_groups + prefill;
    let reserve = if memory > 60 * 1024 { reserve.max(10 * 1024) } else { reserve };
    ((1.0 - reserve as f64 / memory as f64) * 1000.0).round().max(0.0) / 1000.0
}

pub(super) fn holding(pool: &Pool, context: usize) -> Holding {
    // Its Hopper backend gives Gemma 3 no pool for sliding layers.
    let is_gemma3 = matches!(pool.cache.architecture.family, Family::Gemma3 | Family::Gemma3Multimodal);
    let has_pool = pool.cache.layers.contains(&Keeps::Everything) && !(is_gemma3 && pool.placement.gpu.is_hopper());
    let (mut tokens, mut requests) = (f64::MAX, f64::MAX);
    for (layers, budget) in &pool.stages {
        let layers = &pool.cache.layers[layers.clone()];
        let (mut budget, states) = (*budget as f64, layers.iter().filter(|&&keeps| keeps == Keeps::State).count());
        if states > 0 {
            let slot = (states * pool.state_bytes()) as f64;
            let slots = (budget * STATE_SHARE / slot).floor();
            (budget, requests) = (budget - slots * slot, requests.min((slots / STATE_SLOTS).floor()));
        }
        let share = |keeps: &Keeps| match keeps {
            Keeps::State => 0.0,
            Keeps::Window(_) if has_pool => SLIDING_RATIO,
            _ => 1.0,
        };
        tokens = tokens.min((budget / (layers.iter().map(share).sum::<f64>() * pool.token_bytes() as f64)).floor());
    }
    for keeps in pool.cache.layers.iter().filter(|keeps| has_pool && matches!(keeps, Keeps::Window(_))) {
        requests = requests.min(SLIDING_RATIO * tokens / keeps.tokens(context) as f64);
    }
    requests = requests.min(tokens / context as f64);
    Holding { tokens: tokens as u64, requests, whole_requests: requests as u64 }
}

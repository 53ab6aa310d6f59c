//! How each engine turns what the weights leave into a cache.

mod context;
mod sglang;
mod vllm;

use std::ops::Range;

use narrowcast_plan::Engine;

pub(crate) use self::context::context_limit;
use crate::cache::Cache;
use crate::ranks::Placement;
use crate::{CapacityOptions, KvDtype};

const MIB: u64 = 1 << 20;

/// What an engine sets aside on each GPU.
#[derive(Clone, Copy)]
pub(crate) struct Allowance {
    pub fraction: f64,
    pub overhead: u64,
    /// For weights and cache together.
    pub usable: u64,
}

/// One attention group's cache.
pub(crate) struct Pool<'a> {
    pub cache: &'a Cache<'a>,
    pub placement: Placement<'a>,
    pub dtype: KvDtype,
    /// Each stage's layers, and its bytes for the cache.
    pub stages: Vec<(Range<usize>, u64)>,
}

/// What a pool holds.
pub(crate) struct Holding {
    /// As the engine reports it.
    pub tokens: u64,
    /// The same in requests.
    pub requests: f64,
    /// Those that can really run at once.
    pub whole_requests: u64,
}

pub(crate) fn allowance(placement: Placement, cache: &Cache, options: &CapacityOptions) -> Allowance {
    let memory = placement.gpu.memory();
    if placement.engine == Engine::Sglang {
        let fraction = options.memory_fraction.unwrap_or_else(|| sglang::static_fraction(placement, cache));
        let overhead = options.overhead.unwrap_or(1536 * MIB);
        return Allowance { fraction, overhead, usable: (memory.saturating_sub(overhead) as f64 * fraction) as u64 };
    }
    let (fraction, overhead) =
        (options.memory_fraction.unwrap_or(1.0), options.overhead.unwrap_or(2048 * MIB + memory / 25));
    Allowance { fraction, overhead, usable: ((memory as f64 * fraction) as u64).saturating_sub(overhead) }
}

impl Pool<'_> {
    pub fn holding(&self, context: usize) -> Holding {
        if self.placement.engine == Engine::Sglang {
            sglang::holding(self, context)
        } else {
            vllm::holding(self, context)
        }
    }

    /// The ranks that divide a request's heads.
    fn ranks(&self) -> usize {
        self.placement.parallel.tp / self.placement.parallel.dp
    }

    pub fn token_bytes(&self) -> usize {
        self.cache.token_bytes(self.dtype, self.ranks()).iter().sum()
    }

    /// SGLang keeps the state in F32.
    pub fn state_bytes(&self) -> usize {
        self.cache.state_bytes(self.ranks(), if self.placement.engine == Engine::Sglang { 4 } else { 2 })
    }
}

//! One split on one kind of GPU, and how its memory is divided.

use std::ops::Range;

use super::cache::{Cache, TokenBytes};
use super::gpu::GpuModel;
use crate::{Cluster, Engine, ExpertCopies, Parallel};

pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GIB: u64 = 1 << 30;

/// One split, on one kind of GPU.
#[derive(Clone, Copy)]
pub struct Deployment<'a> {
    /// A server.
    pub engine: Engine,
    /// The kind of GPU.
    pub gpu: &'a GpuModel,
    /// The ranks of a pipeline stage.
    pub parallel: Parallel,
    /// Pipeline stages. There are no more of them than layers.
    pub pp: usize,
    /// The slots that each layer has beyond its experts.
    pub copies: ExpertCopies,
}

impl Deployment<'_> {
    /// One of its stages, as a verdict sees it.
    pub fn cluster(self) -> Cluster {
        Cluster { generation: self.gpu.generation(), parallel: self.parallel, copies: self.copies }
    }
}

/// What the user sets in place of the engine's defaults.
#[derive(Clone, Copy)]
pub struct MemoryOverrides {
    /// The share of each GPU that the engine may use.
    pub fraction: Option<f64>,
    /// What goes to neither weights nor cache, in bytes.
    pub overhead: Option<u64>,
}

/// What an engine sets aside on each GPU.
#[derive(Clone, Copy)]
pub struct MemorySplit {
    /// The share of the GPU that it uses.
    pub fraction: f64,
    /// The bytes that go to neither weights nor cache.
    pub overhead: u64,
    /// The bytes for those two together.
    pub usable: u64,
}

/// One attention group's memory for its cache.
pub struct Pool<'a> {
    /// What each layer keeps.
    pub cache: &'a Cache<'a>,
    /// Where it runs.
    pub deployment: Deployment<'a>,
    /// For each layer, the bytes of a token on one rank.
    pub token_bytes: Vec<TokenBytes>,
    /// The bytes of a request's state in one recurrent layer on one rank.
    pub state_bytes: usize,
    /// Each stage's layers, and its bytes for the cache.
    pub stages: Vec<(Range<usize>, u64)>,
}

/// What a pool holds.
pub struct CacheCapacity {
    /// As the engine reports it.
    pub tokens: u64,
    /// The same in requests.
    pub requests: f64,
    /// Those that can really run at once.
    pub whole_requests: u64,
}

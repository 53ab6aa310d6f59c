//! What a server holds on each GPU. `docs/capacity.md` gives the conventions and the evidence.
//!
//! For one [`Deployment`], [`RankWeights`] gives the weights of each pipeline stage. A [`Pool`] is what they leave for
//! the [`Cache`], which each server's module fills in its own way.

pub(crate) mod cache;
pub(crate) mod deployment;
pub(crate) mod gpu;
mod ranks;
mod serving;

pub use cache::{Cache, KvDtype, Retention, TokenBytes};
pub use deployment::{CacheCapacity, Deployment, MemoryOverrides, MemorySplit, Pool};
pub use gpu::GpuModel;
pub use ranks::{PipelineStage, RankWeights};
pub use serving::context_limit;

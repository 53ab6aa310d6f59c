//! What vLLM, SGLang and transformers make of a checkpoint. `docs/engines.md` gives the versions and the evidence.
//!
//! Each engine is one module, with a row for each model class that it has been checked on. A class without a row is
//! [`Status::Unverified`]. `rules.rs` says what such a module must state, and everything else here is the same for all:
//!
//! - An [`Outline`] is what rules need to know of a checkpoint, planned or stored. `judge/` gives a [`Verdict`] on it.
//! - `audit/` holds a stored checkpoint's tensors against what an engine builds from its config.
//! - `settings.rs` holds the rest of the config against the keys that a class reads.
//! - `kernels/` has what follows the loading, on each [`Generation`] of GPU, and `launch.rs` the commands.
//! - `stop.rs` puts a key in the config for an engine that would load it and answer wrongly.
//! - [`memory`] gives what each rank holds, and how much cache is left.
//!
//! ```no_run
//! # fn serves(model: &narrowcast_weights::Model) -> bool {
//! use narrowcast_engines::{Cluster, Engine, Outline, Parallel};
//!
//! let cluster = Cluster { parallel: Parallel { tp: 4, ..Parallel::ONE }, ..Cluster::ONE };
//! Outline::audited(model).judge(Engine::Sglang, cluster).status.is_usable()
//! # }
//! ```

mod audit;
mod choice;
mod cluster;
mod engine;
mod generation;
mod judge;
mod kernels;
mod launch;
pub mod memory;
mod names;
mod outline;
mod queries;
mod rules;
mod settings;
mod sglang;
pub mod stop;
mod table;
mod transformers;
mod verdict;
mod vllm;

pub use choice::{UnknownWord, parse_choice};
pub use cluster::{Cluster, ExpertCopies, Parallel, VOCAB_PADDING};
pub use engine::Engine;
pub use generation::Generation;
pub use launch::{HEAD_NODE, Launch, ServeCommand, quoted_path};
pub use names::experts_module;
pub use outline::{Linear, Outline, Stacks};
pub use queries::{
    has_nameless_head, keys_to_add, kv_scale_name, needs_head_on_disk, obeys_placement, reason_to_leave_unquantized,
    refuses_head_on_disk, renames_tower,
};
pub use verdict::{Evidence, GpuVerdict, Judgement, KernelReport, Status, Verdict};
pub use vllm::rank_state::{ConstantTensor, Origin, RankState, SlicedTensor, VLLM_VERSION};

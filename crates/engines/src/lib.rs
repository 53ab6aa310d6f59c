//! What vLLM, SGLang and transformers make of a checkpoint. `docs/engines.md` gives the versions and the evidence.
//!
//! Each engine is one module, with a row for each model class that it has been checked on. A class without a row is
//! [`Status::Unverified`]. `rules.rs` says what such a module must state, and everything else here is the same for all:
//!
//! - An [`Outline`] is what rules need to know of a checkpoint, planned or stored. `judge/` gives a [`Verdict`] on it.
//! - `audit/` holds a stored checkpoint's tensors against what an engine builds from its config.
//! - `stop.rs` puts a key in the config for an engine that would load it and answer wrongly.
//! - [`memory`] gives what each rank holds, and how much cache is left.
//!
//! ```no_run
//! # fn serves(model: &narrowcast_weights::Model) -> bool {
//! use narrowcast_engines::{Engine, Outline, Parallel};
//!
//! let parallel = Parallel { tp: 4, ..Parallel::ONE };
//! Outline::audited(model).judge(Engine::Sglang, parallel).status.is_usable()
//! # }
//! ```

mod audit;
mod choice;
mod engine;
mod judge;
mod launch;
pub mod memory;
mod names;
mod outline;
mod parallel;
mod queries;
mod rules;
mod sglang;
pub mod stop;
mod table;
mod transformers;
mod verdict;
mod vllm;

pub use choice::{UnknownWord, parse_choice};
pub use engine::Engine;
pub use launch::Launch;
pub use names::experts_module;
pub use outline::{Linear, Outline, Stacks};
pub use parallel::{Parallel, VOCAB_PADDING};
pub use queries::{
    keys_to_add, kv_scale_name, needs_head_on_disk, obeys_placement, reason_to_leave_unquantized, refuses_head_on_disk,
};
pub use verdict::{Judgement, Status, Verdict};

//! Model families: from `config.json` to the tensors that a model must have, and what each is for.
//!
//! [`Architecture::from_config`] gives a known family's [`Architecture::tensors`], each with a
//! [`Role`], under its published name and with routed experts one by one. For any other model,
//! [`guess_role`] goes by names. [`Function`] holds the settings of the forward pass. No I/O happens here.

mod architecture;
mod config;
mod contradictions;
mod families;
mod folds;
mod function;
mod guess;
mod inventory;
mod part;
mod role;
mod tower;

pub use architecture::{Architecture, Attention, DeltaNet, Experts, Family, Latent};
pub use config::{Config, Error, STOP_MARK};
pub use folds::{FoldSite, Writer};
pub use function::{Function, Gating, Reach, Rotary, Routing};
pub use guess::{guess_role, tower};
pub use inventory::{Site, TensorSpec};
pub use part::{Norm, Part};
pub use role::{Role, RoleSet, Split};

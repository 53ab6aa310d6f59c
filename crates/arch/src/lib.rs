//! Model families: from `config.json` to the tensors that a model must have, and what each is for.
//!
//! [`Architecture::from_config`] gives a known family's [`Architecture::tensors`], each with a
//! [`Role`], under its published name and with routed experts one by one. For any other model,
//! [`guess_role`] goes by names. No I/O happens here.

mod architecture;
mod config;
mod families;
mod guess;
mod inventory;
mod role;

pub use architecture::{Architecture, Attention, DeltaNet, Experts, Family, Latent};
pub use config::{Config, Error};
pub use guess::{guess_role, tower};
pub use inventory::{Site, TensorSpec};
pub use role::{Role, RoleSet, Split};

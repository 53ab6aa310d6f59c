//! The forward pass of one layer. `walk` takes tokens through its branches, `runner` has the steps that all blocks
//! share, and each other file is one kind of block. Which of them run follows from the layer, never from a family.

mod attention;
mod compressed;
mod delta;
mod feed_forward;
mod latent;
mod mamba;
pub(crate) mod peaks;
mod per_layer;
pub(crate) mod project;
mod residual;
mod router;
pub(crate) mod runner;
pub(crate) mod walk;

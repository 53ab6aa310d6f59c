//! The forward pass of one layer. `walk` takes tokens through its branches, `runner` has the steps that all blocks
//! share, and each other file is one kind of block. Which of them run follows from the layer, never from a family.

mod attention;
mod delta;
mod feed_forward;
mod latent;
pub(crate) mod peaks;
pub(crate) mod project;
pub(crate) mod runner;
mod walk;

//! Rounds a stack of matrices, each against the Hessian of its input, and falls back step by step to plain rounding.

mod collect;
mod hessian;
mod limits;
mod solver;
mod task;

pub(crate) use hessian::{BASE_DAMPING, FactoredHessians, Hessians};
pub(crate) use solver::Solver;
pub(crate) use task::{ErrorPropagation, GptqTask, SmoothedWeight};

//! The [`Backend`](narrowcast_compute::Backend) for NVIDIA GPUs.
//!
//! `driver` is all that touches cudarc, whose libraries load at run time. `operations` turns each operation into
//! launches of the kernels in `kernels/`, which are embedded as PTX, and into calls that `blas` lays out. An operation
//! takes a stream of its own and has finished when it returns. So threads overlap their work, as calibration's experts
//! do, and no buffer is ever in flight between two operations. [`compare`] holds every operation against the CPU's.

mod blas;
mod driver;
mod exercises;
mod gpu;
mod operations;

pub use driver::{Installation, InstalledGpu};
pub use exercises::{Depth, OperationCheck, compare};
pub use gpu::Gpu;

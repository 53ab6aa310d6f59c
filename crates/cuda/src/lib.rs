//! The [`Backend`](narrowcast_compute::Backend) for NVIDIA GPUs.
//!
//! [`Installation::survey`] finds the driver, the libraries and the GPUs. [`Gpu::open`] makes a backend of one of
//! those, and [`compare`] checks each of its operations against the CPU's.
//!
//! `driver` is all that touches cudarc, whose libraries load at run time. `operations` turns each operation into
//! launches of the kernels in `kernels/`, which are embedded as PTX, and into calls that `blas` lays out. An operation
//! takes a lane, which is a CUDA stream with its own buffers, and has finished when it returns. So threads overlap
//! their work, as calibration's experts do, and no buffer is ever in flight between two operations.
//!
//! ```no_run
//! use narrowcast_compute::Backend;
//! use narrowcast_cuda::{Gpu, Installation};
//!
//! let gpu = Gpu::open(&Installation::survey(), 0, None)?;
//! let matrix = gpu.upload(vec![1.0, -3.0, 2.0, 0.5], 2)?;
//! assert_eq!(gpu.peak(matrix.view())?, 3.0);
//! # Ok::<(), narrowcast_compute::Error>(())
//! ```

mod blas;
mod driver;
mod exercises;
mod gpu;
mod operations;

pub use driver::{Installation, InstalledGpu};
pub use exercises::{Depth, OperationCheck, compare};
pub use gpu::Gpu;

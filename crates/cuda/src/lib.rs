//! The [`Backend`](narrowcast_compute::Backend) for NVIDIA GPUs.
//!
//! [`Installation::survey`] finds the driver, the libraries and the GPUs. [`Gpu::open`] makes a backend of one of
//! those, and [`compare`] checks each of its operations against the CPU's.
//!
//! `driver` is all that touches NVIDIA's libraries, which load at run time. `operations` turns each operation into
//! launches of the kernels in `kernels/`, which are embedded as PTX, and into calls that `blas` lays out. Those go into
//! one queue, and the host waits only to download. A [`GpuBudget`] divides the memory.
//!
//! ```no_run
//! use narrowcast_compute::Backend;
//! use narrowcast_cuda::{Gpu, Installation};
//!
//! let gpu = Gpu::open(&Installation::survey(), 0, None)?;
//! let matrix = gpu.upload(vec![1.0, -3.0, 2.0, 0.5], 2)?;
//! assert_eq!(gpu.download(gpu.row_squares(matrix.view())?.view())?, [10.0, 4.25]);
//! # Ok::<(), narrowcast_compute::Error>(())
//! ```

mod blas;
mod budget;
mod driver;
mod exercises;
mod gpu;
mod operations;

pub use budget::GpuBudget;
pub use driver::{Activity, Installation, InstalledGpu, OLDEST_CAPABILITY};
pub use exercises::{Depth, OperationCheck, compare};
pub use gpu::Gpu;

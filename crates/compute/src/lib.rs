//! The arithmetic of a decoder and of calibration, as coarse operations on matrices that stay on their device.
//!
//! [`Backend`] lists the operations, and [`Cpu`] is the reference implementation. An operation reads [`View`]s, which
//! are windows onto a [`Matrix`], and gives a new matrix or changes one. Operations with many arguments take a struct,
//! such as [`AttentionOperands`] or [`GptqProblem`]. Between their uses, activations wait in blocks,
//! which may be narrower and need not be on the device. A [`MemoryBudget`] tells callers how much they may take.
//!
//! Matrices are f32 and row-major, with a row for each token. A batch is several sequences, one after another, and
//! `sequences` gives their lengths. Weights arrive as they are stored, and the backend decodes them. No result depends
//! on the number of threads.
//!
//! ```
//! use narrowcast_codec::Kernels;
//! use narrowcast_compute::{Backend, Cpu};
//!
//! // The Hessian `X^T X` of three tokens with two channels.
//! let cpu = Cpu::new(Kernels::best());
//! let inputs = cpu.upload(vec![1.0, 0.0, 1.0, 2.0, 0.0, 1.0], 2)?;
//! let mut hessian = cpu.zeros(2, 2)?;
//! cpu.gram(&mut hessian, inputs.view(), 1)?;
//! cpu.mirror(&mut hessian)?;
//! assert_eq!(cpu.download(hessian.view())?, [2.0, 2.0, 2.0, 5.0]);
//! # Ok::<(), narrowcast_compute::Error>(())
//! ```

mod backend;
mod blocks;
mod budget;
mod cpu;
mod error;
mod logit_sums;
mod matrix;
mod operands;
mod profile;
mod report;
mod routes;
mod statistics;
mod types;

pub use backend::Backend;
pub use blocks::{BlockPlace, RowFormat, RowPlace};
pub use budget::{MemoryBudget, MemoryShortage, MinimumMemory, SpareMemory};
pub use cpu::Cpu;
pub use error::Error;
pub use logit_sums::LogitSums;
pub use matrix::{Matrix, View, positions, tiles};
pub use operands::{
    AttentionOperands, Axis, DeltaRuleOperands, Gate, GptqProblem, HyperOperands, IndexerOperands, Normalization,
    PooledKeys, PoolingOperands, Product, Rotation, RouterOperands, Score, StateSpaceOperands, WeightOperand,
};
pub use profile::{DeviceMemory, DeviceProfile, Precision};
pub use report::DeviceReport;
pub use routes::Routes;
pub use statistics::mean_and_standard_error;
pub use types::BackendTypes;

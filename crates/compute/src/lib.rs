//! The arithmetic of a decoder and of calibration, as coarse operations on matrices that stay on their device.
//!
//! [`Backend`] is the contract and [`Cpu`] its reference. Everything is f32 and row-major, with a row
//! for each token. A batch is several sequences, one after another, and `sequences` gives their
//! lengths. Weights arrive as they are stored, and the backend decodes them. No result depends on the
//! number of threads.

mod backend;
mod budget;
mod cpu;
mod matrix;
mod operands;
mod report;
mod statistics;

pub use backend::{Backend, Error};
pub use budget::{DeviceMemory, MemoryBudget, MemoryShortage, MinimumMemory};
pub use cpu::Cpu;
pub use matrix::{Matrix, View, positions, tiles};
pub use operands::{
    AttentionOperands, Axis, DeltaRuleOperands, Gate, GptqProblem, IndexerOperands, LogitSums, Normalization, Product,
    Rotation, RouterOperands, Routes, WeightOperand,
};
pub use report::DeviceReport;
pub use statistics::mean_and_standard_error;

//! The arithmetic of a decoder and of calibration, as coarse operations on matrices that stay on their device.
//!
//! [`Backend`] is the contract and [`Cpu`] its reference. Everything is f32 and row-major, with a row
//! for each token. A batch is several sequences, one after another, and `sequences` gives their
//! lengths. Weights arrive as they are stored, and the backend decodes them. No result depends on the
//! number of threads.

mod backend;
mod bound;
mod cpu;
mod matrix;
mod operands;
mod statistics;

pub use backend::{Backend, Error};
pub use bound::{Bound, Least, Room, Shortage};
pub use cpu::Cpu;
pub use matrix::{Matrix, View, positions, tiles};
pub use operands::{
    Attention, Axis, DeltaRule, Descent, Factor, Gate, Indexer, LogitSums, Normalization, Product, Rotation, Rounding,
    Router, Routes,
};
pub use statistics::mean_and_standard_error;

//! Makes up inputs for one backend, and records its results.

use narrowcast_compute::{Backend, Matrix};

use crate::driver::Result;

/// How closely two backends must agree.
#[derive(Clone, Copy)]
pub(super) enum Match {
    Exact,
    /// Up to the rounding of f32 sums that are taken in another order.
    Near,
    /// Up to the rounding of a product's operands to TF32.
    Rounded,
    /// Near in almost all values. In GPTQ, a near tie changes the rest of its output's codes.
    Mostly,
}

/// What one call of an operation gave.
pub(super) struct ExerciseResult {
    pub name: &'static str,
    pub agreement: Match,
    pub values: Vec<f32>,
}

/// One backend at one size.
pub(super) struct Bench<'a, B: Backend> {
    pub backend: &'a B,
    /// The same at the precision that is on trial. The CPU's is f32 all the same.
    pub mixed: &'a B,
    pub sequences: &'a [usize],
    pub tokens: usize,
    /// The widths of the matrices grow with it.
    pub size: usize,
    pub results: Vec<ExerciseResult>,
}

/// Values between -2 and 2, most often near zero: each is the difference of two uniform numbers of 23 bits.
pub(super) fn noise(seed: usize, count: usize) -> Vec<f32> {
    // Knuth's linear congruential generator from MMIX.
    const MULTIPLIER: u64 = 6_364_136_223_846_793_005;
    const INCREMENT: u64 = 1_442_695_040_888_963_407;
    let mut state = seed as u64 * 7919 + count as u64;
    let mut values = Vec::with_capacity(count);
    for _ in 0..count {
        state = state.wrapping_mul(MULTIPLIER).wrapping_add(INCREMENT);
        let first = (state >> 41) as f32;
        let second = (state >> 18 & 0x7F_FFFF) as f32;
        values.push((first - second) / (1 << 22) as f32);
    }
    values
}

impl<B: Backend> Bench<'_, B> {
    pub fn noise(&self, seed: usize, rows: usize, columns: usize) -> Result<Matrix<B>> {
        self.backend.upload(noise(seed, rows * columns), columns)
    }

    pub fn record_values(&mut self, name: &'static str, agreement: Match, values: Vec<f32>) {
        self.results.push(ExerciseResult { name, agreement, values });
    }

    pub fn record(&mut self, name: &'static str, agreement: Match, matrix: &Matrix<B>) -> Result<()> {
        let values = self.backend.download(matrix.view())?;
        self.record_values(name, agreement, values);
        Ok(())
    }

    pub fn record_near(&mut self, name: &'static str, matrix: Matrix<B>) -> Result<()> {
        self.record(name, Match::Near, &matrix)
    }
}

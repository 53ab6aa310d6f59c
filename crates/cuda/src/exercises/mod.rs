//! Runs every operation on a GPU and on the CPU with the same made-up inputs, and compares the results.

mod calibration;
mod decoder;

use narrowcast_compute::{Backend, Cpu, Matrix};

use crate::Gpu;
use crate::driver::Result;

/// Tight enough that TF32, with its 10 bits, fails.
const ROUNDING: f64 = 3e-5;

/// How much to compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Each operation once, on small shapes.
    Quick,
    /// Also on single rows, and across the edges of tiles.
    Full,
}

/// One operation's worst result.
#[derive(Clone, Debug)]
pub struct OperationCheck {
    /// The operation.
    pub name: &'static str,
    /// The largest difference, relative to the largest value. Where the limit is 0, or the operation is GPTQ, the share
    /// of values that differ.
    pub error: f64,
    /// The largest that passes.
    pub limit: f64,
}

#[derive(Clone, Copy)]
enum Match {
    Exact,
    Within(f64),
    /// A near tie changes the rest of its output's codes.
    Mostly,
}

struct ExerciseResult(&'static str, Match, Vec<f32>);

/// One backend at one size.
struct Bench<'a, B: Backend> {
    backend: &'a B,
    sequences: &'a [usize],
    tokens: usize,
    /// LayerCosts grow with it.
    size: usize,
    outcomes: Vec<ExerciseResult>,
}

/// Bell-shaped between -2 and 2.
fn noise(seed: usize, count: usize) -> Vec<f32> {
    let mut state = seed as u64 * 7919 + count as u64;
    let next = |_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        ((state >> 41) as f32 - (state >> 18 & 0x7F_FFFF) as f32) / (1 << 22) as f32
    };
    (0..count).map(next).collect()
}

impl<B: Backend> Bench<'_, B> {
    fn noise(&self, seed: usize, rows: usize, columns: usize) -> Result<Matrix<B>> {
        self.backend.upload(noise(seed, rows * columns), columns)
    }

    fn record(&mut self, name: &'static str, kind: Match, matrix: &Matrix<B>) -> Result<()> {
        self.outcomes.push(ExerciseResult(name, kind, self.backend.download(matrix.view())?));
        Ok(())
    }

    fn near(&mut self, name: &'static str, matrix: Matrix<B>) -> Result<()> {
        self.record(name, Match::Within(ROUNDING), &matrix)
    }
}

fn exercise<B: Backend>(backend: &B, sequences: &[usize], size: usize) -> Result<Vec<ExerciseResult>> {
    let mut bench = Bench { backend, sequences, tokens: sequences.iter().sum(), size, outcomes: Vec::new() };
    bench.weights()?;
    bench.tokens()?;
    bench.attention()?;
    bench.delta_net()?;
    bench.choices()?;
    bench.matrices()?;
    bench.gptq()?;
    Ok(bench.outcomes)
}

/// Gives each operation once, in order.
pub fn compare(gpu: &mut Gpu, cpu: &Cpu, depth: Depth) -> Result<Vec<OperationCheck>> {
    let usual = gpu.tile_values;
    let mut comparisons = Vec::<OperationCheck>::new();
    let cases: [(&[usize], _, _); 3] = [(&[9, 1, 4], 1, usual), (&[1], 2, usual), (&[3, 150, 2], 5, 9000)];
    for (sequences, size, tile_values) in cases.into_iter().take(if depth == Depth::Quick { 1 } else { cases.len() }) {
        gpu.tile_values = tile_values;
        let found = exercise(gpu, sequences, size);
        gpu.tile_values = usual;
        for (ExerciseResult(name, kind, expected), ExerciseResult(.., found)) in
            exercise(cpu, sequences, size)?.into_iter().zip(found?)
        {
            let (error, limit) = judge(kind, &expected, &found);
            match comparisons.iter_mut().find(|known| known.name == name) {
                Some(known) => known.error = known.error.max(error),
                None => comparisons.push(OperationCheck { name, error, limit }),
            }
        }
    }
    Ok(comparisons)
}

fn judge(kind: Match, expected: &[f32], found: &[f32]) -> (f64, f64) {
    let peak =
        expected.iter().filter(|value| value.is_finite()).fold(f32::MIN_POSITIVE, |peak, value| peak.max(value.abs()));
    let gaps = expected.iter().zip(found).map(|(&expected, &found)| {
        match expected == found || (expected.is_nan() && found.is_nan()) {
            true => 0.0,
            false => (f64::from(expected - found).abs() / f64::from(peak)).min(f64::MAX),
        }
    });
    let share_over = |least: f64| gaps.clone().filter(|&gap| gap > least).count() as f64 / expected.len() as f64;
    let missing = expected.len().abs_diff(found.len()) as f64;
    match kind {
        Match::Exact => (share_over(0.0) + missing, 0.0),
        Match::Mostly => (share_over(ROUNDING) + missing, 0.03),
        Match::Within(limit) => (gaps.fold(missing, f64::max), limit),
    }
}

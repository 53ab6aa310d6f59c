//! Runs every operation on a GPU and on the CPU with the same made-up inputs, and compares the results.

mod bench;
mod blocks;
mod calibration;
mod decoder;
mod mixers;

use narrowcast_compute::{Backend, Cpu, Precision};

use self::bench::{Bench, ExerciseResult, Match};
use crate::Gpu;
use crate::driver::Result;

/// Tight enough that TF32, with its 10 bits, fails.
const NEAR_LIMIT: f64 = 3e-5;
/// Each of two operands that is cut to 10 bits is off by up to a thousandth.
const ROUNDED_LIMIT: f64 = 4e-3;
/// The share of GPTQ's values that may differ.
const MOSTLY_LIMIT: f64 = 0.03;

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

/// The shapes of one round of all operations.
struct ExerciseShapes {
    sequences: &'static [usize],
    size: usize,
    /// Replaces the GPU's tile size, so that small inputs cross the edges of tiles.
    tile_values: Option<usize>,
}

/// [`Depth::Quick`] runs the first alone.
const CASES: [ExerciseShapes; 4] = [
    ExerciseShapes { sequences: &[9, 1, 4, 7, 4], size: 1, tile_values: None },
    ExerciseShapes { sequences: &[1], size: 2, tile_values: None },
    ExerciseShapes { sequences: &[3, 150, 2], size: 5, tile_values: Some(9000) },
    ExerciseShapes { sequences: &[300, 20, 280, 20], size: 2, tile_values: None },
];

fn exercise<B: Backend>([backend, mixed]: [&B; 2], case: &ExerciseShapes) -> Result<Vec<ExerciseResult>> {
    let ExerciseShapes { sequences, size, .. } = *case;
    let mut bench = Bench { backend, mixed, sequences, tokens: sequences.iter().sum(), size, results: Vec::new() };
    bench.products()?;
    bench.every_code()?;
    bench.rounding()?;
    bench.pointwise()?;
    bench.attention()?;
    bench.recurrences()?;
    bench.hyper_connections()?;
    bench.routing_and_logits()?;
    bench.matrices()?;
    bench.gptq()?;
    bench.tensor_cores()?;
    bench.blocks()?;
    Ok(bench.results)
}

/// Gives each operation's worst result, in the order in which the operations first ran.
pub fn compare(gpu: &Gpu, cpu: &Cpu, depth: Depth) -> Result<Vec<OperationCheck>> {
    let cases = match depth {
        Depth::Quick => &CASES[..1],
        Depth::Full => &CASES[..],
    };
    let mut checks = Vec::<OperationCheck>::new();
    for case in cases {
        let mut gpu = gpu.clone();
        gpu.tile_values = case.tile_values.unwrap_or(gpu.tile_values);
        let on_gpu = exercise([&gpu, &gpu.with_precision(Precision::Mixed)], case)?;
        let on_cpu = exercise([cpu; 2], case)?;
        for (expected, found) in on_cpu.iter().zip(on_gpu) {
            let check = judge(expected, &found.values);
            match checks.iter_mut().find(|known| known.name == check.name) {
                Some(known) => known.error = known.error.max(check.error),
                None => checks.push(check),
            }
        }
    }
    Ok(checks)
}

fn judge(expected: &ExerciseResult, found: &[f32]) -> OperationCheck {
    let ExerciseResult { name, agreement, ref values } = *expected;
    let finite = values.iter().filter(|value| value.is_finite());
    let peak = finite.fold(f32::MIN_POSITIVE, |largest, value| largest.max(value.abs()));
    let gaps = values.iter().zip(found).map(|(&left, &right)| relative_gap(left, right, peak));
    let share_over = |threshold: f64| gaps.clone().filter(|&gap| gap > threshold).count() as f64 / values.len() as f64;
    let missing = values.len().abs_diff(found.len()) as f64;
    match agreement {
        Match::Exact => OperationCheck { name, error: share_over(0.0) + missing, limit: 0.0 },
        Match::Mostly => OperationCheck { name, error: share_over(NEAR_LIMIT) + missing, limit: MOSTLY_LIMIT },
        Match::Near => OperationCheck { name, error: gaps.fold(missing, f64::max), limit: NEAR_LIMIT },
        Match::Rounded => OperationCheck { name, error: gaps.fold(missing, f64::max), limit: ROUNDED_LIMIT },
    }
}

fn relative_gap(expected: f32, found: f32, peak: f32) -> f64 {
    if expected == found || (expected.is_nan() && found.is_nan()) {
        return 0.0;
    }
    // `min` turns the NaN of one side alone into the largest gap.
    (f64::from(expected - found).abs() / f64::from(peak)).min(f64::MAX)
}

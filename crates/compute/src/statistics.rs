//! Error bars for figures that are measured token by token.

/// Neighbouring tokens are alike, so they are counted in runs of this many.
const RUN_TOKENS: usize = 32;
/// With fewer runs than this, single tokens say more.
const FEWEST_RUNS: usize = 4;

/// The mean of a figure over consecutive tokens, and its standard error.
pub fn mean_and_standard_error(values: &[f64]) -> [f64; 2] {
    let count = values.len() as f64;
    let mean = values.iter().sum::<f64>() / count;
    let run_length = if values.len() < FEWEST_RUNS * RUN_TOKENS { 1 } else { RUN_TOKENS };
    let runs = values.chunks(run_length);
    let run_count = runs.len() as f64;
    let deviation = |run: &[f64]| run.iter().map(|value| value - mean).sum::<f64>();
    let squares: f64 = runs.map(|run| deviation(run).powi(2)).sum();
    let standard_error = (squares * run_count / (run_count - 1.0)).sqrt() / count;
    [mean, standard_error]
}

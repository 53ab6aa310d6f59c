//! Error bars for figures that are measured token by token.

use std::collections::BTreeMap;

/// Neighbouring tokens are alike, so they are counted in runs of this many.
const RUN_TOKENS: usize = 32;
/// With fewer runs than this, single tokens say more.
const FEWEST_RUNS: usize = 4;

/// The mean of a figure over some tokens, and its standard error, which is NaN for a single token.
///
/// Each value comes with its token's number. A token that repeats an earlier one comes with the number of that, so
/// that the two count as one piece of evidence.
pub fn mean_and_standard_error(values: &[(usize, f64)]) -> [f64; 2] {
    let count = values.len() as f64;
    let mean = values.iter().map(|(_, value)| value).sum::<f64>() / count;
    let deviations_in_runs_of = |length: usize| {
        let mut runs = BTreeMap::new();
        for (token, value) in values {
            *runs.entry(token / length).or_insert(0.0) += value - mean;
        }
        runs
    };
    let mut runs = deviations_in_runs_of(RUN_TOKENS);
    if runs.len() < FEWEST_RUNS {
        runs = deviations_in_runs_of(1);
    }
    let run_count = runs.len() as f64;
    let squares: f64 = runs.values().map(|deviation| deviation * deviation).sum();
    let standard_error = (squares * run_count / (run_count - 1.0)).sqrt() / count;
    [mean, standard_error]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeating_a_text_does_not_narrow_its_error_bar() {
        let once = [(0, 1.0), (1, 2.0), (2, 6.0)];
        // The sample variance is 7.
        let expected = [3.0, (7.0f64 / 3.0).sqrt()];
        for copies in [1, 5] {
            let [mean, error] = mean_and_standard_error(&once.repeat(copies));
            assert!((mean - expected[0]).abs() < 1e-12 && (error - expected[1]).abs() < 1e-12);
        }
    }
}

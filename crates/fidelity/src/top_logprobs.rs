//! A running server's predictions, of which it gives only the likeliest tokens.
//!
//! The divergence between two distributions is that between the listed tokens with all others taken as one, plus the
//! divergence among those others, weighted by their probability. The first part is exact. The second is about half the
//! variance of the error in their logits, and that error is as large in unlikely tokens as in likely ones. So it is
//! estimated from the listed tokens. `docs/benchmarks.md` says how near that comes.

use std::ops::Range;

use narrowcast_compute::LogitSums;

use crate::compare::{CANDIDATE, SOURCE};

/// A remainder below this is lost in the rounding of the f32 probabilities that it is the rest of.
const LEAST_REMAINDER: f64 = 1e-6;
/// Engines give a masked token a value below this, which says nothing of their error.
const MASKED_BELOW: f32 = -1e3;

/// What a server predicts after one token.
pub struct TopLogprobs {
    /// The likeliest tokens and their log-probabilities, from the likeliest on.
    pub top: Vec<(u32, f32)>,
    /// The log-probability of the token that follows in the text.
    pub next: f32,
}

/// How much of a comparison with a server is exact. Each is a sum over the tokens.
#[derive(Clone, Copy, Default)]
pub(crate) struct Coverage {
    /// The source's probability of the listed tokens.
    pub mass: f64,
    /// The divergence without the estimated part.
    pub least_kl: f64,
}

impl TopLogprobs {
    /// Copies the logits of the listed tokens from a model's row of one tile of the vocabulary.
    pub(crate) fn pick(&self, row: &[f32], vocabulary: &Range<usize>, picked: &mut Vec<f32>) {
        picked.resize(self.top.len(), 0.0);
        for (&(id, _), logit) in self.top.iter().zip(picked) {
            if vocabulary.contains(&(id as usize)) {
                *logit = row[id as usize - vocabulary.start];
            }
        }
    }

    /// Makes the server the second side of a model's sums. `picked` are that model's logits of the listed tokens.
    pub(crate) fn complete(&self, sums: &mut LogitSums, picked: &[f32], coverage: &mut Coverage) {
        let normalizer = f64::from(sums.peak[SOURCE]) + sums.mass[SOURCE].ln();
        let mut listed_mass = [0.0; 2];
        let mut least_kl = 0.0;
        let mut errors = Vec::new();
        for (&(_, served), &logit) in self.top.iter().zip(picked) {
            let expected = f64::from(logit) - normalizer;
            let error = expected - f64::from(served);
            listed_mass[SOURCE] += expected.exp();
            listed_mass[CANDIDATE] += f64::from(served).exp();
            least_kl += expected.exp() * error;
            if served > MASKED_BELOW {
                errors.push(error);
            }
        }
        let remainder = listed_mass.map(|mass| (1.0 - mass).max(LEAST_REMAINDER));
        least_kl += remainder[SOURCE] * (remainder[SOURCE] / remainder[CANDIDATE]).ln();
        let kl = least_kl + remainder[SOURCE] * variance(&errors) / 2.0;
        coverage.mass += listed_mass[SOURCE];
        coverage.least_kl += least_kl;

        let (best, peak) = self.top[0];
        sums.peak[CANDIDATE] = peak;
        sums.best[CANDIDATE] = best as usize;
        sums.mass[CANDIDATE] = f64::from(-peak).exp();
        sums.target[CANDIDATE] = self.next;
        sums.gap = sums.mass[SOURCE] * (kl - (sums.mass[CANDIDATE] / sums.mass[SOURCE]).ln());
    }
}

/// That of a sample, or 0 for fewer than two values.
fn variance(values: &[f64]) -> f64 {
    if values.len() < 2 {
        return 0.0;
    }
    let count = values.len() as f64;
    let mean = values.iter().sum::<f64>() / count;
    values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1.0)
}

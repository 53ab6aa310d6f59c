//! The running sums from which KL divergence and perplexity follow, without holding all of a token's logits.

use serde::{Deserialize, Serialize};

const SOURCE: usize = 0;
const CANDIDATE: usize = 1;
const SIDES: [usize; 2] = [SOURCE, CANDIDATE];

/// One token's sums over part of the vocabulary. Index 0 is the source, `p`, and 1 the candidate, `q`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogitSums {
    /// The largest logit.
    pub peak: [f32; 2],
    /// The first column that has it.
    pub best: [usize; 2],
    /// The sum of `exp(logit - peak)`.
    pub mass: [f64; 2],
    /// The sum of `exp(p - peak[0]) * ((p - peak[0]) - (q - peak[1]))`.
    pub gap: f64,
    /// The target's logit, or 0 if it is not in this part.
    pub target: [f32; 2],
}

impl LogitSums {
    /// Takes each token's sums over the tile that starts at column `first` into its sums so far.
    pub fn extend(sums: &mut Vec<Self>, tile: Vec<Self>, first: usize) {
        if sums.is_empty() {
            *sums = tile;
            return;
        }
        for (so_far, in_tile) in sums.iter_mut().zip(&tile) {
            so_far.merge(in_tile, first);
        }
    }

    /// Each part's sums are relative to its own peak, so they are shifted to the common one before they are added.
    fn merge(&mut self, tile: &Self, first: usize) {
        let peak = SIDES.map(|side| self.peak[side].max(tile.peak[side]));
        let mut mass = [0.0; 2];
        let mut gap = 0.0;
        for part in [&*self, tile] {
            let shift = SIDES.map(|side| f64::from(part.peak[side]) - f64::from(peak[side]));
            for side in SIDES {
                mass[side] += part.mass[side] * shift[side].exp();
            }
            gap += (part.gap + part.mass[SOURCE] * (shift[SOURCE] - shift[CANDIDATE])) * shift[SOURCE].exp();
        }
        for side in SIDES {
            if tile.peak[side] > self.peak[side] {
                self.best[side] = first + tile.best[side];
            }
            self.target[side] += tile.target[side];
        }
        self.peak = peak;
        self.mass = mass;
        self.gap = gap;
    }

    /// KL(p || q) in nats, once the whole vocabulary is in.
    pub fn divergence(&self) -> f64 {
        let divergence = self.gap / self.mass[SOURCE] + (self.mass[CANDIDATE] / self.mass[SOURCE]).ln();
        // Rounding can leave it just below zero. `max` would hide a NaN.
        if divergence < 0.0 { 0.0 } else { divergence }
    }

    /// The negative log-likelihood of the target on each side.
    pub fn negative_log_likelihood(&self) -> [f64; 2] {
        SIDES.map(|side| self.mass[side].ln() + f64::from(self.peak[side]) - f64::from(self.target[side]))
    }
}

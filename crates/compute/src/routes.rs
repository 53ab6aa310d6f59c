//! The experts that tokens visit, as the host needs them.

use crate::{Backend, Error, View};

/// For each token in turn, its experts in ascending order, and their weights.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Routes {
    /// Experts for each token.
    pub chosen: usize,
    /// The experts.
    pub experts: Vec<u32>,
    /// Their weights.
    pub weights: Vec<f32>,
}

impl Routes {
    /// Takes a row for each token, with the numbers of its experts and then their weights.
    pub fn download<B: Backend>(backend: &B, rows: View<B>) -> Result<Self, Error> {
        let chosen = rows.columns / 2;
        let mut routes = Self { chosen, ..Self::default() };
        for row in backend.download(rows)?.chunks(rows.columns) {
            let (experts, weights) = row.split_at(chosen);
            routes.experts.extend(experts.iter().map(|&expert| expert as u32));
            routes.weights.extend(weights);
        }
        Ok(routes)
    }
}

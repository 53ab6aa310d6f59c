//! Damped Hessians in activation order, with their Cholesky factors.

use narrowcast_compute::{Backend, Matrix, View};

use crate::Error;

/// The multiple of the damping on the first attempt.
pub(crate) const BASE_DAMPING: f32 = 1.0;
/// The multiple on each further one.
pub(super) const RETRY_DAMPINGS: [f32; 2] = [10.0, 100.0];

/// Damping adds to each diagonal entry this share of itself.
const OWN_SHARE: f32 = 0.02;
/// That share grows by this much for each input per token. Few tokens show correlations that other text does not have.
const FEW_TOKENS_SHARE: f32 = 0.5;
/// Damping also adds this share of the median entry.
const MEDIAN_SHARE: f32 = 0.01;

/// A stack of `X^T X`, where `X` is the input of some matrices, with a row for each token.
pub(crate) struct Hessians<'a, B: Backend> {
    /// Undamped, and in the inputs' own order.
    pub matrices: View<'a, B>,
    /// How many tokens each rests on.
    pub tokens: &'a [usize],
}

impl<B: Backend> Hessians<'_, B> {
    pub fn member(&self, index: usize) -> Self {
        Self { matrices: self.matrices.member(index, self.tokens.len()), tokens: &self.tokens[index..=index] }
    }
}

/// Inputs are numbered by their rows in the stack.
pub(crate) struct FactoredHessians<B: Backend> {
    /// For each Hessian, whether it has a factor. All else about one that has none is meaningless.
    pub is_definite: Vec<bool>,
    /// The activation order: each Hessian's inputs by ascending second moment. The last is rounded first.
    pub order: Vec<usize>,
    /// Each input's position in that order.
    pub inverse_order: Vec<usize>,
    /// The multiple of the damping that they have.
    pub damping_multiple: f32,
    /// Damped, and in activation order.
    pub hessians: Matrix<B>,
    /// The upper triangular Cholesky factors of those.
    pub factors: Matrix<B>,
    /// For each input, what its rounding error costs once the later ones have made up for it.
    pub importance: Vec<f32>,
}

impl<B: Backend> FactoredHessians<B> {
    /// It waits for the device twice, however many there are.
    pub fn new(backend: &B, undamped: &Hessians<B>, damping_multiple: f32) -> Result<Self, Error> {
        let size = undamped.matrices.columns;
        let diagonals = backend.download(backend.diagonals(undamped.matrices)?.view())?;
        let mut order = Vec::from_iter(0..diagonals.len());
        let mut medians = Vec::new();
        let mut damping = Vec::new();
        for (inputs, &tokens) in order.chunks_mut(size).zip(undamped.tokens) {
            inputs.sort_by(|&left, &right| diagonals[left].total_cmp(&diagonals[right]));
            // The median is of the live inputs: a few huge channels dominate the mean, and dead ones may be the majority.
            let live_inputs = &inputs[inputs.partition_point(|&input| diagonals[input] <= 0.0)..];
            let median = live_inputs.get(live_inputs.len() / 2).map_or(0.0, |&input| diagonals[input]);
            let own_share = OWN_SHARE + FEW_TOKENS_SHARE * size as f32 / tokens as f32;
            damping.extend(
                inputs.iter().map(|&input| damping_multiple * (own_share * diagonals[input] + MEDIAN_SHARE * median)),
            );
            medians.push(median);
        }
        let mut inverse_order = vec![0; order.len()];
        for (position, &input) in order.iter().enumerate() {
            inverse_order[input] = position;
        }

        let hessians =
            backend.reorder(undamped.matrices, &Vec::from_iter(order.iter().map(|input| input % size)), &damping)?;
        let mut factors = backend.splice(&[hessians.view()])?;
        backend.factor(&mut factors)?;
        let pivots = backend.download(backend.diagonals(factors.view())?.view())?;
        let is_definite = pivots.chunks(size).map(|pivots| pivots.iter().all(|pivot| pivot.is_normal())).collect();
        let importance =
            inverse_order.iter().map(|&position| pivots[position].powi(2) / medians[position / size]).collect();
        Ok(Self { is_definite, order, inverse_order, damping_multiple, hessians, factors, importance })
    }

    /// The inverse of each damped Hessian times a matrix of a stack, both in the inputs' own order.
    pub fn solve(&self, backend: &B, columns: Matrix<B>) -> Result<Matrix<B>, Error> {
        let mut ordered = backend.gather(columns.view(), &self.order)?;
        drop(columns);
        backend.solve(self.factors.view(), &mut ordered)?;
        Ok(backend.gather(ordered.view(), &self.inverse_order)?)
    }

    /// The inverse of a single damped Hessian, in the inputs' own order. The factorization is freed.
    pub fn into_inverse(self, backend: &B) -> Result<Matrix<B>, Error> {
        let size = self.order.len();
        let identity = backend.reorder(backend.zeros(size, size)?.view(), &self.order, &vec![1.0; size])?;
        self.solve(backend, identity)
    }
}

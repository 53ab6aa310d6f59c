//! A damped Hessian in activation order, with its Cholesky factor.

use narrowcast_compute::{Backend, Matrix};

use crate::Error;

/// The multiple of the damping on the first attempt.
pub(crate) const BASE_DAMPING: f32 = 1.0;
/// The multiple on each attempt.
pub(super) const DAMPING_MULTIPLES: [f32; 3] = [BASE_DAMPING, 10.0, 100.0];

/// Damping adds to each diagonal entry this share of itself.
const OWN_SHARE: f32 = 0.02;
/// That share grows by this much for each input per token. Few tokens show correlations that other text does not have.
const FEW_TOKENS_SHARE: f32 = 0.5;
/// Damping also adds this share of the median entry.
const MEDIAN_SHARE: f32 = 0.01;

/// `X^T X`, where `X` is the input of some matrices, with a row for each token.
pub(crate) struct Hessian<B: Backend> {
    /// Undamped, and in the inputs' own order.
    pub matrix: Matrix<B>,
    /// How many tokens it rests on.
    pub tokens: usize,
}

pub(crate) struct FactoredHessian<B: Backend> {
    /// The activation order: the inputs by ascending second moment. The last is rounded first.
    pub order: Vec<usize>,
    /// Each input's position in that order.
    pub inverse_order: Vec<usize>,
    /// Which of the [`DAMPING_MULTIPLES`] it has.
    pub damping_multiple: f32,
    /// Damped, and in activation order.
    pub hessian: Matrix<B>,
    /// The upper triangular Cholesky factor of that.
    pub factor: Matrix<B>,
    /// For each input, what its rounding error costs once the later ones have made up for it.
    pub importance: Vec<f32>,
}

impl<B: Backend> FactoredHessian<B> {
    /// `None` if the Hessian is singular even with that damping.
    pub fn new(backend: &B, undamped: &Hessian<B>, damping_multiple: f32) -> Result<Option<Self>, Error> {
        let diagonal = backend.download(undamped.matrix.view().diagonal())?;
        let mut order = Vec::from_iter(0..diagonal.len());
        order.sort_by(|&left, &right| diagonal[left].total_cmp(&diagonal[right]));
        let mut inverse_order = vec![0; order.len()];
        for (position, &input) in order.iter().enumerate() {
            inverse_order[input] = position;
        }

        // The median is of the live inputs: a few huge channels dominate the mean, and dead ones may be the majority.
        let dead_inputs = order.partition_point(|&input| diagonal[input] <= 0.0);
        let live_inputs = &order[dead_inputs..];
        let Some(&median_input) = live_inputs.get(live_inputs.len() / 2) else { return Ok(None) };
        let median = diagonal[median_input];
        let own_share = OWN_SHARE + FEW_TOKENS_SHARE * order.len() as f32 / undamped.tokens as f32;
        let damping: Vec<f32> = order
            .iter()
            .map(|&input| damping_multiple * (own_share * diagonal[input] + MEDIAN_SHARE * median))
            .collect();

        let columns_ordered = backend.transpose(backend.gather(undamped.matrix.view(), &order)?.view())?;
        let mut hessian = backend.gather(columns_ordered.view(), &order)?;
        drop(columns_ordered);
        backend.add_diagonal(&mut hessian, &damping)?;

        let mut factor = backend.splice(&[hessian.view()])?;
        let is_positive_definite = backend.factor(&mut factor)?;
        if !is_positive_definite {
            return Ok(None);
        }
        let pivots = backend.download(factor.view().diagonal())?;
        let importance = inverse_order.iter().map(|&position| pivots[position].powi(2) / median).collect();
        Ok(Some(Self { order, inverse_order, damping_multiple, hessian, factor, importance }))
    }

    /// The inverse of the damped Hessian times a matrix, both in the inputs' own order.
    pub fn solve(&self, backend: &B, columns: Matrix<B>) -> Result<Matrix<B>, Error> {
        let mut ordered = backend.gather(columns.view(), &self.order)?;
        drop(columns);
        backend.solve(self.factor.view(), &mut ordered)?;
        Ok(backend.gather(ordered.view(), &self.inverse_order)?)
    }

    /// The inverse of the damped Hessian, in the inputs' own order. The factorization is freed.
    pub fn into_inverse(self, backend: &B) -> Result<Matrix<B>, Error> {
        let size = self.order.len();
        let mut identity = backend.zeros(size, size)?;
        backend.add_diagonal(&mut identity, &vec![1.0; size])?;
        self.solve(backend, identity)
    }
}

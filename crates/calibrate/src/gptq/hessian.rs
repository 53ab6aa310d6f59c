//! A damped Hessian in activation order, with its factor.

use narrowcast_compute::{Backend, Matrix};

use crate::Error;

/// The damping of each attempt, in multiples of the first.
pub(super) const DAMPINGS: [f32; 3] = [1.0, 10.0, 100.0];

/// What damping adds to a diagonal entry: shares of itself, and of the median one.
const OWN_SHARE: f32 = 0.02;
const MEDIAN_SHARE: f32 = 0.01;

/// The second moments of what some matrices read.
pub(crate) struct Hessian<B: Backend> {
    /// Whole and undamped.
    pub matrix: Matrix<B>,
    /// How many tokens it rests on.
    pub tokens: usize,
}

pub(crate) struct FactoredHessian<B: Backend> {
    /// The inputs by ascending second moment, so that the last is rounded first.
    pub order: Vec<usize>,
    /// Each input's place in that order.
    pub places: Vec<usize>,
    pub hessian: Matrix<B>,
    pub factor: Matrix<B>,
    /// For each input, what its rounding error costs once the later ones have made up for it.
    pub importance: Vec<f32>,
}

impl<B: Backend> FactoredHessian<B> {
    /// `None` if the Hessian is singular even so.
    pub fn new(backend: &B, undamped: &Hessian<B>, strength: f32) -> Result<Option<Self>, Error> {
        let diagonal = backend.download(undamped.matrix.view().diagonal())?;
        let mut order = Vec::from_iter(0..diagonal.len());
        order.sort_by(|&left, &right| diagonal[left].total_cmp(&diagonal[right]));
        let mut places = vec![0; order.len()];
        order.iter().enumerate().for_each(|(place, &input)| places[input] = place);

        // A few huge channels dominate the mean, and dead ones may be the majority.
        let live = &order[order.partition_point(|&input| diagonal[input] <= 0.0)..];
        let Some(median) = live.get(live.len() / 2).map(|&input| diagonal[input]) else { return Ok(None) };
        // Few tokens show correlations that other text does not have.
        let share = OWN_SHARE + 0.5 * order.len() as f32 / undamped.tokens as f32;
        let damping =
            Vec::from_iter(order.iter().map(|&input| strength * (share * diagonal[input] + MEDIAN_SHARE * median)));

        let turned = backend.transpose(backend.gather(undamped.matrix.view(), &order)?.view())?;
        let mut hessian = backend.gather(turned.view(), &order)?;
        drop(turned);
        backend.add_diagonal(&mut hessian, &damping)?;
        let mut factor = backend.splice(&[hessian.view()])?;
        if !backend.factor(&mut factor)? {
            return Ok(None);
        }
        let pivots = backend.download(factor.view().diagonal())?;
        let importance = places.iter().map(|&place| pivots[place].powi(2) / median).collect();
        Ok(Some(Self { order, places, hessian, factor, importance }))
    }

    /// The inverse of the damped Hessian times a matrix, both in the inputs' own order.
    pub fn solve(&self, backend: &B, columns: Matrix<B>) -> Result<Matrix<B>, Error> {
        let mut ordered = backend.gather(columns.view(), &self.order)?;
        drop(columns);
        backend.solve(self.factor.view(), &mut ordered)?;
        Ok(backend.gather(ordered.view(), &self.places)?)
    }
}

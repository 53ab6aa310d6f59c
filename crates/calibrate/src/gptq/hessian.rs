//! Damped Hessians in activation order, with their Cholesky factors.

use narrowcast_compute::{Backend, Matrix, View};

use crate::Error;

/// The multiple of the damping on the first attempt.
pub(crate) const BASE_DAMPING: f32 = 1.0;
/// The multiple on each further one.
pub(super) const RETRY_DAMPINGS: [f32; 2] = [10.0, 100.0];

/// Damping adds to each diagonal entry this share of itself.
const OWN_SHARE: f32 = 0.02;
/// It also adds this multiple of the median entry, times the root of the inputs per token, which is how a sample's noise
/// grows. With less, GPTQ moves error onto inputs that are quiet in the data and active in other text. Trained models do
/// best near this value, on unseen text of the data's own kind too.
const MEDIAN_MULTIPLE: f32 = 1.75;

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
            let floor = MEDIAN_MULTIPLE * (size as f32 / tokens as f32).sqrt() * median;
            damping.extend(inputs.iter().map(|&input| damping_multiple * (OWN_SHARE * diagonals[input] + floor)));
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

#[cfg(test)]
mod tests {
    use narrowcast_codec::Kernels;
    use narrowcast_compute::Cpu;
    use twox_hash::XxHash3_64;

    use super::*;

    const INPUTS: usize = 128;
    const TOKENS: usize = 1024;

    /// Even from -1 to 1.
    fn noise(seed: u64, index: usize) -> f32 {
        XxHash3_64::oneshot_with_seed(seed, &index.to_le_bytes()) as i32 as f32 / i32::MAX as f32
    }

    /// The squared error of a matrix's output after GPTQ, over that after plain rounding. Both functions give an input
    /// from its token and its number.
    fn error_ratio(data: impl Fn(usize, usize) -> f32, other_text: impl Fn(usize, usize) -> f32) -> f32 {
        let cpu = Cpu::new(Kernels::best());
        let values = (0..TOKENS * INPUTS).map(|index| data(index / INPUTS, index % INPUTS)).collect();
        let mut hessian = cpu.zeros(INPUTS, INPUTS).unwrap();
        cpu.gram(&mut hessian, cpu.upload(values, INPUTS).unwrap().view(), 1).unwrap();
        cpu.mirror(&mut hessian).unwrap();
        let hessians = Hessians { matrices: hessian.view(), tokens: &[TOKENS] };
        let factored = FactoredHessians::new(&cpu, &hessians, BASE_DAMPING).unwrap();
        let factor = cpu.download(factored.factors.view()).unwrap();

        // A weight's rounding error meets only the part of its input that the inputs rounded later do not predict.
        let mut plain = 0.0;
        let mut calibrated = 0.0;
        for token in 0..TOKENS {
            let mut unpredicted = Vec::from_iter(factored.order.iter().map(|&input| other_text(token, input)));
            plain += unpredicted.iter().map(|value| value * value).sum::<f32>();
            for (position, row) in factor.chunks(INPUTS).enumerate() {
                for later in position + 1..INPUTS {
                    unpredicted[later] -= unpredicted[position] * row[later] / row[position];
                }
                calibrated += unpredicted[position].powi(2);
            }
        }
        calibrated / plain
    }

    /// As in a down projection: the inputs are unrelated, and each text leaves some of them quiet.
    #[test]
    fn chance_correlations_do_little_harm_on_other_text() {
        let loudness = |input: usize| if input.is_multiple_of(4) { 0.2 } else { 1.0 };
        let data = |token, input| loudness(input) * noise(1, token).powi(4) * noise(2, token * INPUTS + input).powi(3);
        let ratio = error_ratio(data, |token, input| noise(3, token * INPUTS + input));
        assert!(ratio < 1.1, "{ratio}");
    }

    #[test]
    fn real_correlations_are_still_used() {
        let text = |seed| move |token, input| noise(seed, token) + 0.3 * noise(seed + 1, token * INPUTS + input);
        let ratio = error_ratio(text(1), text(3));
        assert!(ratio < 0.2, "{ratio}");
    }
}

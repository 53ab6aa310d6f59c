//! The operations on whole matrices and on stacks of them, and those of GPTQ.

use narrowcast_codec::{Element, Encoding, Format, Rounding, ScaleRule, Stored};
use narrowcast_compute::{AttentionOperands, Axis, Backend, GptqProblem, Matrix, Product, WeightOperand};

use super::bench::{Bench, Match, noise};
use crate::driver::Result;

/// A single matrix and a stack go through different calls of the libraries.
const STACK_SIZES: [usize; 2] = [1, 3];
/// Added to the diagonal of a Hessian of few tokens, to make it definite or to make it indefinite.
const DAMPING: f32 = 20.0;

impl<B: Backend> Bench<'_, B> {
    pub(super) fn matrices(&mut self) -> Result<()> {
        STACK_SIZES.into_iter().try_for_each(|count| self.stack_of_matrices(count))
    }

    fn stack_of_matrices(&mut self, count: usize) -> Result<()> {
        let backend = self.backend;
        let rows = count * self.tokens;
        let columns = 13 * self.size;
        let wide = self.noise(17, rows, columns + 2)?;
        let part = wide.view().columns(2, columns);
        let listed = Vec::from_iter((0..rows).map(|row| row * row % rows));
        self.record("splice", Match::Exact, &backend.splice(&[part, wide.view().columns(0, 1)])?)?;
        self.record("transpose", Match::Exact, &backend.transpose(part, count)?)?;
        let mut matrix = backend.gather(part, &listed)?;
        self.record("gather", Match::Exact, &matrix)?;
        backend.place(&mut matrix, rows / 2, part.rows(0..rows - rows / 2))?;
        self.record("place", Match::Exact, &matrix)?;
        backend.scatter_add(&mut matrix, part, &listed, &noise(18, rows))?;
        self.record("scatter_add", Match::Exact, &matrix)?;
        backend.add_scaled(&mut matrix, part.member(0, count), -0.3)?;
        self.record("add_scaled", Match::Exact, &matrix)?;
        for (axis, factors) in [(Axis::Rows, rows), (Axis::Columns, count * columns)] {
            backend.rescale(&mut matrix, axis, &noise(19, factors))?;
            self.record("rescale", Match::Exact, &matrix)?;
        }
        self.record_near("row_squares", backend.row_squares(part)?)?;
        // Here and below, the last member of the result must stay as it is.
        let mut squares = self.noise(28, count + 1, columns)?;
        backend.add_column_squares(&mut squares, part, count)?;
        self.record_near("add_column_squares", squares)?;
        let mut peak = backend.zeros(1, 1)?;
        for from in [part, part.columns(0, 1)] {
            backend.raise_peak(&mut peak, from)?;
        }
        self.record("raise_peak", Match::Exact, &peak)?;
        for left in [wide.view(), wide.view().member(0, count)] {
            let mut sums = self.noise(20, (count + 1) * left.columns, columns)?;
            backend.cross(&mut sums, [left, part], count, -0.5)?;
            self.record_near("cross", sums)?;
        }
        Ok(())
    }

    pub(super) fn gptq(&mut self) -> Result<()> {
        for count in STACK_SIZES {
            let [hessians, factors] = self.factored_hessians(count)?;
            self.round_weights(&hessians, &factors, count)?;
        }
        Ok(())
    }

    fn factored_hessians(&mut self, count: usize) -> Result<[Matrix<B>; 2]> {
        let backend = self.backend;
        let inputs = 32 * self.size;
        let mut undamped = backend.zeros(count * inputs, inputs)?;
        for (members, tokens) in [(count, 20), (1, 9)] {
            let rows = self.noise(21, members * tokens, inputs + 1)?;
            backend.gram(&mut undamped, rows.view().columns(1, inputs), members)?;
        }
        backend.mirror(&mut undamped)?;
        let order = Vec::from_iter((0..count * inputs).map(|row| (7 * row + row / inputs) % inputs));
        let mut damping = vec![DAMPING; order.len()];
        let hessians = backend.reorder(undamped.view(), &order, &damping)?;
        self.record("gram, mirror, reorder", Match::Near, &hessians)?;

        let mut factors = backend.splice(&[hessians.view()])?;
        backend.factor(&mut factors)?;
        self.record("factor", Match::Near, &factors)?;
        let mut solved = self.noise(22, count * inputs, 37 * self.size)?;
        backend.solve(factors.view(), &mut solved)?;
        self.record_near("solve", solved)?;

        damping[..inputs].fill(-DAMPING);
        let mut first_is_indefinite = backend.reorder(undamped.view(), &order, &damping)?;
        backend.factor(&mut first_is_indefinite)?;
        self.record_near("factor: failure", backend.diagonals(first_is_indefinite.view())?)?;
        Ok([hessians, factors])
    }

    fn round_weights(&mut self, hessians: &Matrix<B>, factors: &Matrix<B>, count: usize) -> Result<()> {
        let backend = self.backend;
        let inputs = hessians.columns;
        let target = self.noise(23, count * inputs, 37 * self.size)?;
        let importance = Vec::from_iter(noise(24, count * inputs).iter().map(|value| value.exp()));
        for (format, rule) in [
            (Format::Mxfp4, ScaleRule::PowerOfTwo),
            (Format::Nvfp4, ScaleRule::LeastError),
            (Format::Int4Group32, ScaleRule::LeastError),
            (Format::Fp8Block, ScaleRule::PowerOfTwo),
            (Format::Fp8Channel, ScaleRule::Float),
        ] {
            let scales = backend.choose_scales(target.view(), count, &importance, Rounding { format, rule })?;
            self.record("choose_scales", Match::Exact, &scales)?;
            let [values, row_scales] = [&target, &scales].map(|matrix| backend.transpose(matrix.view(), count));
            let codes = backend.encode(values?.view(), row_scales?.view(), format)?;
            self.record_values("encode", Match::Exact, codes.into_iter().map(f32::from).collect());
            let [_, group_inputs] = format.group_shape(inputs);
            let group_of = |row: usize| row / inputs * (scales.rows / count) + row % inputs / group_inputs;
            let problem = GptqProblem {
                target: target.view(),
                hessian: hessians.view(),
                factor: factors.view(),
                format,
                scales: scales.view(),
                groups: &Vec::from_iter((0..target.rows).map(group_of)),
                sweeps: 2,
            };
            self.record("gptq", Match::Mostly, &backend.gptq(&problem)?)?;
        }
        Ok(())
    }

    /// Each kind of product at mixed precision, on operands that are aligned for tensor cores and on ones that are not.
    pub(super) fn tensor_cores(&mut self) -> Result<()> {
        const NAME: &str = "products on tensor cores";
        const WIDTH: usize = 32;
        let backend = self.mixed;
        let tokens = self.tokens;
        let wide = self.noise(29, 2 * tokens, WIDTH + 4)?;
        let weight = noise(30, WIDTH * WIDTH);
        let weight = Stored {
            encoding: Encoding::Plain(Element::F32),
            rows: 0..WIDTH,
            columns: WIDTH,
            bytes: bytemuck::cast_slice(&weight),
        };
        for first_column in [0, 1] {
            let input = wide.view().columns(first_column, WIDTH);
            let mut output = backend.zeros(input.rows, WIDTH)?;
            let product =
                |tokens| Product { tokens, weight: WeightOperand::Stored(weight.clone()), column: 0, bias: None };
            backend.linear(input, &[0..tokens, tokens..2 * tokens].map(product), &mut output)?;
            self.record(NAME, Match::Rounded, &output)?;

            let mut hessians = backend.zeros(2 * WIDTH, WIDTH)?;
            backend.gram(&mut hessians, input, 2)?;
            backend.mirror(&mut hessians)?;
            self.record(NAME, Match::Rounded, &hessians)?;

            let attention = AttentionOperands {
                queries: input.member(0, 2),
                keys: input.member(1, 2),
                values: input.member(0, 2),
                heads: 2,
                kv_heads: 2,
                scale: 0.25,
                cap: None,
                window: None,
                sinks: None,
                pooled: None,
                indexer: None,
            };
            self.record(NAME, Match::Rounded, &backend.attend(self.sequences, &attention)?)?;
        }
        Ok(())
    }
}

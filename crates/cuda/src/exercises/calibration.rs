//! The operations on whole matrices, and those of GPTQ.

use narrowcast_codec::{Format, ScaleRule};
use narrowcast_compute::{Axis, Backend, GptqProblem};

use super::bench::{Bench, Match, noise};
use crate::driver::Result;

impl<B: Backend> Bench<'_, B> {
    pub(super) fn matrices(&mut self) -> Result<()> {
        let backend = self.backend;
        let rows = self.tokens;
        let columns = 13 * self.size;
        let wide = self.noise(17, rows, columns + 2)?;
        let part = wide.view().columns(2, columns);
        let listed = Vec::from_iter((0..rows).map(|row| row * row % rows));
        self.record("splice", Match::Exact, &backend.splice(&[part, wide.view().columns(0, 1)])?)?;
        self.record("transpose", Match::Exact, &backend.transpose(part)?)?;
        let mut matrix = backend.gather(part, &listed)?;
        self.record("gather", Match::Exact, &matrix)?;
        backend.place(&mut matrix, rows / 2, part.rows(0..rows - rows / 2))?;
        self.record("place", Match::Exact, &matrix)?;
        backend.scatter_add(&mut matrix, part, &listed, &noise(18, rows))?;
        self.record("scatter_add", Match::Exact, &matrix)?;
        for (axis, count) in [(Axis::Rows, rows), (Axis::Columns, columns)] {
            backend.rescale(&mut matrix, axis, &noise(19, count))?;
            self.record("rescale", Match::Exact, &matrix)?;
            self.record_values("squares", Match::Near, backend.squares(part, axis)?);
        }
        self.record_values("peak", Match::Exact, vec![backend.peak(part)?]);
        let mut sums = self.noise(20, columns + 2, columns)?;
        backend.cross(&mut sums, wide.view(), part, -0.5)?;
        self.record_near("cross", sums)
    }

    pub(super) fn gptq(&mut self) -> Result<()> {
        let backend = self.backend;
        let inputs = 32 * self.size;
        let outputs = 37 * self.size;
        let tokens = self.noise(21, 70, inputs + 1)?;
        let mut hessian = backend.zeros(inputs, inputs)?;
        for rows in [0..40, 40..70] {
            backend.gram(&mut hessian, tokens.view().rows(rows).columns(1, inputs))?;
        }
        backend.mirror(&mut hessian)?;
        backend.add_diagonal(&mut hessian, &vec![20.0; inputs])?;
        self.record("gram, mirror, add_diagonal", Match::Near, &hessian)?;
        let mut factor = backend.splice(&[hessian.view()])?;
        let mut indefinite = backend.splice(&[hessian.view()])?;
        backend.add_diagonal(&mut indefinite, &vec![-60.0; inputs])?;
        let verdicts = [backend.factor(&mut factor)?, backend.factor(&mut indefinite)?];
        self.record_values("factor: verdict", Match::Exact, verdicts.map(f32::from).into());
        self.record("factor", Match::Near, &factor)?;
        let mut solved = self.noise(22, inputs, outputs)?;
        backend.solve(factor.view(), &mut solved)?;
        self.record_near("solve", solved)?;

        let target = self.noise(23, inputs, outputs)?;
        let importance = Vec::from_iter(noise(24, inputs).iter().map(|value| value.exp()));
        for (format, rule) in [
            (Format::Mxfp4, ScaleRule::PowerOfTwo),
            (Format::Fp8Block, ScaleRule::PowerOfTwo),
            (Format::Fp8Channel, ScaleRule::Float),
        ] {
            let scales = backend.choose_scales(target.view(), &importance, format, rule)?;
            self.record("choose_scales", Match::Exact, &scales)?;
            let codes = backend.encode(
                backend.transpose(target.view())?.view(),
                backend.transpose(scales.view())?.view(),
                format,
            )?;
            self.record_values("encode", Match::Exact, codes.into_iter().map(f32::from).collect());
            let [_, group_inputs] = format.group_shape(inputs);
            let groups = Vec::from_iter((0..inputs).map(|input| input / group_inputs));
            let problem = GptqProblem {
                target: target.view(),
                hessian: hessian.view(),
                factor: factor.view(),
                format,
                scales: scales.view(),
                groups: &groups,
                sweeps: 2,
            };
            self.record("gptq", Match::Mostly, &backend.gptq(&problem)?)?;
        }
        Ok(())
    }
}

//! Mamba-2, up to its output projection.

use narrowcast_arch::{Mamba, Norm, Parameter, Role};
use narrowcast_compute::{Axis, Backend, Gate, Matrix, StateSpaceOperands, View};

use super::runner::LayerRunner;
use crate::Error;

impl<B: Backend> LayerRunner<'_, B> {
    pub(super) fn mamba(&self, mamba: &Mamba, input: View<B>, sequences: &[usize]) -> Result<Matrix<B>, Error> {
        let backend = self.backend;
        let width = mamba.channels();
        let convolved = mamba.convolved_channels();
        let projected = self.project(Role::MambaInput, input)?;
        let vector = |parameter| self.vector(Role::MambaState, parameter);
        let bias = self.optional_vector(Role::MambaState, Parameter::Bias)?;
        let channels = backend.convolve(
            projected.view().columns(width, convolved),
            sequences,
            vector(Parameter::Weight)?.view(),
            bias.as_ref().map(Matrix::view),
        )?;

        let decay = vector(Parameter::Decay)?;
        let step_bias = vector(Parameter::StepBias)?;
        let skip = vector(Parameter::Skip)?;
        let space = StateSpaceOperands {
            channels: channels.view(),
            steps: projected.view().columns(width + convolved, mamba.heads),
            decay: decay.view(),
            step_bias: step_bias.view(),
            skip: skip.view(),
            groups: mamba.groups,
            state_size: mamba.state_size,
            least_step: self.settings.least_time_step,
        };
        let gated = backend.gate(
            Gate::Silu,
            projected.view().columns(0, width),
            backend.state_space(sequences, &space)?.view(),
        )?;

        // Each group is normalized by itself, and each channel has a weight of its own.
        let mut normed = self.weightless_norm(gated.view(), width / mamba.groups)?;
        backend.rescale(&mut normed, Axis::Columns, &self.values(Role::Norm, Parameter::Norm(Norm::Mamba))?)?;
        Ok(normed)
    }
}

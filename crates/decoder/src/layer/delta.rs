//! Gated DeltaNet, up to its output projection.

use narrowcast_arch::{DeltaNet, Norm, Parameter, Role};
use narrowcast_compute::{Backend, DeltaRuleOperands, Gate, Matrix, View};

use super::runner::LayerRunner;
use crate::Error;

impl<B: Backend> LayerRunner<'_, B> {
    pub(super) fn delta_net(&self, delta: &DeltaNet, input: View<B>, sequences: &[usize]) -> Result<Matrix<B>, Error> {
        let DeltaNet { key_heads, key_size, value_heads, value_size, .. } = *delta;
        let served = value_heads / key_heads;
        let sizes = [key_size, key_size, served * value_size, served * value_size];
        let projected = self.ungroup(self.project(Role::DeltaInput, input)?, &sizes)?;
        let gates = self.ungroup(self.project(Role::DeltaGates, input)?, &[served, served])?;

        let convolved = delta.convolved_channels();
        let taps = self.vector(Role::DeltaState, Parameter::Weight)?;
        let channels = self.backend.convolve(projected.view().columns(0, convolved), sequences, taps.view())?;
        let decay = self.vector(Role::DeltaState, Parameter::Decay)?;
        let step_bias = self.vector(Role::DeltaState, Parameter::Bias)?;
        let rule = DeltaRuleOperands {
            channels: channels.view(),
            gates: gates.view(),
            decay: decay.view(),
            step_bias: step_bias.view(),
            key_heads,
            key_size,
        };
        let normed = self.norm(Norm::Delta, self.backend.delta_rule(sequences, &rule)?.view())?;
        Ok(self.backend.gate(Gate::Silu, projected.view().columns(convolved, normed.columns), normed.view())?)
    }

    /// Both projections give, for each key head in turn, parts of these sizes. This puts like parts together.
    fn ungroup(&self, grouped: Matrix<B>, sizes: &[usize]) -> Result<Matrix<B>, Error> {
        let mut parts = Vec::new();
        let group = sizes.iter().sum();
        for (index, &size) in sizes.iter().enumerate() {
            let firsts = (sizes[..index].iter().sum()..grouped.columns).step_by(group);
            parts.extend(firsts.map(|first| grouped.view().columns(first, size)));
        }
        Ok(self.backend.splice(&parts)?)
    }
}

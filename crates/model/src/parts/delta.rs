//! Gated DeltaNet, up to its output projection.

use narrowcast_arch::{DeltaNet, Norm, Part, Role};
use narrowcast_compute::{Backend, DeltaRule, Gate, Matrix, View};

use super::Layer;
use crate::Error;

impl<B: Backend> Layer<'_, B> {
    pub(super) fn delta_net(&self, delta: &DeltaNet, input: View<B>, sequences: &[usize]) -> Result<Matrix<B>, Error> {
        let DeltaNet { key_heads, key_size, value_heads, value_size, .. } = *delta;
        let served = value_heads / key_heads;
        let sizes = [key_size, key_size, served * value_size, served * value_size];
        let projected = self.ungroup(self.project(Role::DeltaInput, input)?, &sizes)?;
        let gates = self.ungroup(self.project(Role::DeltaGates, input)?, &[served, served])?;

        let convolved = 2 * key_heads * key_size + value_heads * value_size;
        let taps = self.vector(Role::DeltaState, Part::Weight)?;
        let channels = self.backend.convolve(projected.view().columns(0, convolved), sequences, taps.view())?;
        let (decay, step_bias) =
            (self.vector(Role::DeltaState, Part::Decay)?, self.vector(Role::DeltaState, Part::Bias)?);
        let rule = DeltaRule {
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
        let (mut parts, group) = (Vec::new(), sizes.iter().sum());
        for (index, &size) in sizes.iter().enumerate() {
            let firsts = (sizes[..index].iter().sum()..grouped.columns).step_by(group);
            parts.extend(firsts.map(|first| grouped.view().columns(first, size)));
        }
        Ok(self.backend.splice(&parts)?)
    }
}

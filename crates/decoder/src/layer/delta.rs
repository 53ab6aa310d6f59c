//! Gated DeltaNet, up to its output projection.

use narrowcast_arch::{DeltaNet, DeltaProjections, Norm, Parameter, Role};
use narrowcast_compute::{Backend, DeltaRuleOperands, Gate, Matrix, View};

use super::runner::LayerRunner;
use crate::Error;

impl<B: Backend> LayerRunner<'_, B> {
    pub(super) fn delta_net(&self, delta: &DeltaNet, input: View<B>, sequences: &[usize]) -> Result<Matrix<B>, Error> {
        let DeltaNet { key_heads, key_size, .. } = *delta;
        let [projected, gates] = self.delta_inputs(delta, input)?;

        let convolved = delta.convolved_channels();
        let taps = self.vector(Role::DeltaState, Parameter::Weight)?;
        let channels = self.backend.convolve(projected.view().columns(0, convolved), sequences, taps.view(), None)?;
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

    /// All queries, keys, values and output gates side by side, and likewise the gates of the update and of the decay.
    fn delta_inputs(&self, delta: &DeltaNet, input: View<B>) -> Result<[Matrix<B>; 2], Error> {
        let DeltaNet { key_heads, key_size, value_heads, value_size, .. } = *delta;
        let served = value_heads / key_heads;
        let joined = |first: Role, second: Role| -> Result<Matrix<B>, Error> {
            Ok(self.backend.splice(&[self.project(first, input)?.view(), self.project(second, input)?.view()])?)
        };
        Ok(match delta.projections {
            DeltaProjections::ByKeyHead => {
                let sizes = [key_size, key_size, served * value_size, served * value_size];
                [
                    self.ungroup(self.project(Role::DeltaInput, input)?, &sizes)?,
                    self.ungroup(self.project(Role::DeltaGates, input)?, &[served, served])?,
                ]
            }
            DeltaProjections::Separate => {
                [joined(Role::DeltaInput, Role::DeltaOutputGate)?, joined(Role::DeltaGates, Role::DeltaDecayGate)?]
            }
        })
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

//! Feed-forward networks, alone or for a batch of experts.

use narrowcast_arch::{Activation, Branch, Experts, Mlp, MlpLayout, Projection, Role};
use narrowcast_compute::{Backend, Gate, Matrix, View};

use super::project::TokenGroup;
use super::runner::LayerRunner;
use crate::Error;

const FITTING_ACTIVATION: &str = "a family's activation is one that fits its layout";

impl<B: Backend> LayerRunner<'_, B> {
    pub(super) fn feed_forward(&self, mlp: &Mlp, input: View<B>, groups: &[TokenGroup]) -> Result<Matrix<B>, Error> {
        self.project_groups(mlp.down().role, self.activate(mlp, input, groups)?.view(), groups)
    }

    /// A feed-forward for each group, from its normalized input up to its down projection.
    pub fn activate(&self, mlp: &Mlp, input: View<B>, groups: &[TokenGroup]) -> Result<Matrix<B>, Error> {
        let project = |projection: Projection| self.project_groups(projection.role, input, groups);
        Ok(match mlp.layout {
            MlpLayout::Gated { gate, up, .. } => {
                self.backend.gate(self.gate_kind(), project(gate)?.view(), project(up)?.view())?
            }
            MlpLayout::Fused { gate_up, .. } => {
                let both = project(gate_up)?;
                self.backend.gate(
                    self.gate_kind(),
                    both.view().columns(0, mlp.width),
                    both.view().columns(mlp.width, mlp.width),
                )?
            }
            // A ReLU times its own input is its square.
            MlpLayout::Ungated { up, .. } => {
                let values = project(up)?;
                self.backend.gate(self.gate_kind(), values.view(), values.view())?
            }
            MlpLayout::Interleaved { gate_up, .. } => {
                let Activation::ClampedSwiglu { alpha, limit } = self.settings.activation else {
                    unreachable!("{FITTING_ACTIVATION}")
                };
                self.backend.clamped_gate(project(gate_up)?.view(), alpha, limit)?
            }
        })
    }

    /// The activation, as a function of a gate.
    pub(super) fn gate_kind(&self) -> Gate {
        match self.settings.activation {
            Activation::Silu => Gate::Silu,
            Activation::GeluTanh => Gate::GeluTanh,
            Activation::SquaredRelu => Gate::Relu,
            Activation::ClampedSilu { limit } => Gate::ClampedSilu(limit),
            Activation::ClampedSwiglu { .. } => unreachable!("{FITTING_ACTIVATION}"),
        }
    }

    /// What routed experts read, unless that is their branch's normalized input.
    pub fn expert_input(&self, experts: &Experts, input: View<B>) -> Result<Option<Matrix<B>>, Error> {
        experts.latent.map(|_| self.project(Role::LatentInput, input)).transpose()
    }

    /// A branch's output, from the weighted sum of its routed experts.
    pub fn expert_output(&self, branch: &Branch, experts: &Experts, mut sum: Matrix<B>) -> Result<Matrix<B>, Error> {
        if experts.latent.is_some() {
            sum = self.project(Role::LatentOutput, sum.view())?;
        }
        self.branch_output(branch, sum)
    }

    /// For each token, the logit of the weight on a feed-forward's output, if it has such a gate.
    pub fn output_gate_logits(&self, mlp: &Mlp, input: View<B>) -> Result<Option<Matrix<B>>, Error> {
        mlp.output_gate.map(|_| self.project(Role::SharedWeight, input)).transpose()
    }
}

//! Feed-forward networks, alone or for a batch of experts, and the router.

use narrowcast_arch::{Activation, Mlp, MlpLayout, Parameter, Projection, Role, Routing};
use narrowcast_compute::{Backend, Gate, Matrix, RouterOperands, Routes, View};

use super::project::TokenGroup;
use super::runner::LayerRunner;
use crate::Error;

const FITTING_ACTIVATION: &str = "a family's activation is one that fits its layout";

/// Some experts, with the tokens that visit each.
#[derive(Default)]
pub(super) struct Visits {
    pub groups: Vec<TokenGroup>,
    pub tokens: Vec<usize>,
    pub weights: Vec<f32>,
}

impl<B: Backend> LayerRunner<'_, B> {
    pub(super) fn feed_forward(&self, mlp: &Mlp, input: View<B>, groups: &[TokenGroup]) -> Result<Matrix<B>, Error> {
        self.project_groups(mlp.down().role, self.activate(mlp, input, groups)?.view(), groups)
    }

    /// A feed-forward for each group, from its normalized input up to its down projection.
    pub fn activate(&self, mlp: &Mlp, input: View<B>, groups: &[TokenGroup]) -> Result<Matrix<B>, Error> {
        let project = |projection: Projection| self.project_groups(projection.role, input, groups);
        let kind = match self.settings.activation {
            Activation::Silu => Gate::Silu,
            Activation::GeluTanh => Gate::GeluTanh,
            Activation::ClampedSwiglu { alpha, limit } => {
                let MlpLayout::Interleaved { gate_up, .. } = mlp.layout else { unreachable!("{FITTING_ACTIVATION}") };
                return Ok(self.backend.clamped_gate(project(gate_up)?.view(), alpha, limit)?);
            }
        };
        Ok(match mlp.layout {
            MlpLayout::Gated { gate, up, .. } => self.backend.gate(kind, project(gate)?.view(), project(up)?.view())?,
            MlpLayout::Fused { gate_up, .. } => {
                let both = project(gate_up)?;
                self.backend.gate(kind, both.view().columns(0, mlp.width), both.view().columns(mlp.width, mlp.width))?
            }
            MlpLayout::Interleaved { .. } => unreachable!("{FITTING_ACTIVATION}"),
        })
    }

    /// For each token, the logit of the weight on a feed-forward's output, if it has such a gate.
    pub fn output_gate_logits(&self, mlp: &Mlp, input: View<B>) -> Result<Option<Matrix<B>>, Error> {
        mlp.output_gate.map(|_| self.project(Role::SharedWeight, input)).transpose()
    }

    /// Each token's experts, in a layer that has them, as [`Routes::download`] takes them.
    pub fn route(&self, input: View<B>) -> Result<Matrix<B>, Error> {
        let Routing { chosen, sigmoid, groups, renormalize, scale } =
            self.settings.routing.expect("a model with experts has a router");
        let bias = self.optional_vector(Role::Router, Parameter::ChoiceBias)?;
        let router =
            RouterOperands { chosen, sigmoid, bias: bias.as_ref().map(Matrix::view), groups, renormalize, scale };
        Ok(self.backend.route(self.project(Role::Router, input)?.view(), &router)?)
    }

    /// The visited experts in order, in batches that fit the schedule. Only an expert that fills a batch is split.
    /// Each is padded to the device's multiple with visits of no weight.
    pub(super) fn visits(&self, routes: &Routes, experts: usize) -> Vec<Visits> {
        let mut by_expert = vec![Vec::new(); experts];
        routes.experts.iter().enumerate().for_each(|(slot, &expert)| by_expert[expert as usize].push(slot));
        let multiple = self.backend.profile().group_multiple;
        let most_tokens = (self.decoder.limits.expert_tokens / multiple).max(1) * multiple;
        let most_experts = self.decoder.limits.experts;
        let mut batches: Vec<Visits> = Vec::new();
        for (expert, slots) in by_expert.iter().enumerate() {
            for slots in slots.chunks(most_tokens) {
                let is_full = |batch: &Visits| {
                    batch.tokens.len() + slots.len() > most_tokens || batch.groups.len() == most_experts
                };
                if batches.last().is_none_or(is_full) {
                    batches.push(Visits::default());
                }
                let Visits { groups, tokens, weights } = batches.last_mut().expect("there is a batch with room");
                let end = tokens.len() + slots.len().next_multiple_of(multiple);
                groups.push(TokenGroup { tokens: tokens.len()..end, expert: Some(expert) });
                tokens.extend(slots.iter().map(|slot| slot / routes.chosen));
                weights.extend(slots.iter().map(|&slot| routes.weights[slot] * self.settings.branch_scale));
                tokens.resize(end, slots[0] / routes.chosen);
                weights.resize(end, 0.0);
            }
        }
        batches
    }
}

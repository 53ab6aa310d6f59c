//! The feed-forward branch: dense, or routed once and then taken expert by expert.

use narrowcast_arch::{Gating, Norm, Part, Role, Routing};
use narrowcast_compute::{Backend, Gate, Matrix, Router, Routes, View, tiles};

use super::Layer;
use super::project::Group;
use crate::Error;

/// The gate, up and down of a dense feed-forward.
pub const DENSE: [Role; 3] = [Role::MlpGate, Role::MlpUp, Role::MlpDown];
/// Those of a shared expert.
pub const SHARED: [Role; 3] = [Role::SharedGate, Role::SharedUp, Role::SharedDown];
/// Those of a routed expert.
pub const ROUTED: [Role; 3] = [Role::ExpertGate, Role::ExpertUp, Role::ExpertDown];

/// Some experts, with the tokens that visit each.
#[derive(Default)]
struct Visits {
    groups: Vec<Group>,
    tokens: Vec<usize>,
    weights: Vec<f32>,
}

impl<B: Backend> Layer<'_, B> {
    /// Adds the branch to the stream.
    pub(super) fn feed_forward(&self, stream: &mut Matrix<B>) -> Result<Option<Routes>, Error> {
        let input = self.norm(Norm::BeforeFeedForward, stream.view())?;
        let Some(experts) = self.architecture.experts_at(self.index()) else {
            self.add_unrouted(DENSE, input.view(), stream)?;
            return Ok(None);
        };
        let routes = self.route(input.view())?;
        for Visits { groups, tokens, weights } in self.visits(&routes, experts.count) {
            let output = self.network(ROUTED, self.backend.gather(input.view(), &tokens)?.view(), &groups)?;
            self.backend.scatter_add(stream, output.view(), &tokens, &weights)?;
        }
        if experts.shared_width.is_some() {
            self.add_unrouted(SHARED, input.view(), stream)?;
        }
        Ok(Some(routes))
    }

    fn add_unrouted(&self, roles: [Role; 3], input: View<B>, stream: &mut Matrix<B>) -> Result<(), Error> {
        let height = input.rows.div_ceil(input.rows.div_ceil(self.decoder.pieces.dense_tokens));
        for tokens in tiles(0..input.rows, height) {
            let input = input.rows(tokens.clone());
            let mut output = self.network(roles, input, &Group::whole(input.rows))?;
            if let Some(logits) = self.shared_logits(input)? {
                output = self.backend.gate(Gate::Sigmoid, logits.view(), output.view())?;
            }
            self.join(stream, tokens, output, Norm::AfterFeedForward)?;
        }
        Ok(())
    }

    /// For each token, the logit of the weight on the shared expert's output, if the family has one.
    pub fn shared_logits(&self, input: View<B>) -> Result<Option<Matrix<B>>, Error> {
        self.find(Role::SharedWeight, Part::Weight).map(|_| self.project(Role::SharedWeight, input)).transpose()
    }

    fn network(&self, roles: [Role; 3], input: View<B>, groups: &[Group]) -> Result<Matrix<B>, Error> {
        self.project_groups(roles[2], self.activate_groups(roles, input, groups)?.view(), groups)
    }

    /// One feed-forward, from its normalized input up to its down projection.
    pub fn activate(&self, expert: Option<usize>, roles: [Role; 3], input: View<B>) -> Result<Matrix<B>, Error> {
        self.activate_groups(roles, input, &[Group { tokens: 0..input.rows, expert }])
    }

    fn activate_groups(&self, [gate, up, _]: [Role; 3], input: View<B>, groups: &[Group]) -> Result<Matrix<B>, Error> {
        let project = |role| self.project_groups(role, input, groups);
        let gated = |kind| Ok(self.backend.gate(kind, project(gate)?.view(), project(up)?.view())?);
        match self.function.gating {
            Gating::Silu => gated(Gate::Silu),
            Gating::GeluTanh => gated(Gate::GeluTanh),
            Gating::Clamped { alpha, limit } => {
                Ok(self.backend.clamped_gate(project(Role::ExpertGateUp)?.view(), alpha, limit)?)
            }
        }
    }

    /// Each token's experts, in a layer that has them.
    pub fn route(&self, input: View<B>) -> Result<Routes, Error> {
        let Routing { chosen, sigmoid, groups, renormalize, scale } =
            self.function.routing.expect("a model with experts has a router");
        let bias = self.optional_vector(Role::Router, Part::ChoiceBias)?;
        let router = Router { chosen, sigmoid, bias: bias.as_ref().map(Matrix::view), groups, renormalize, scale };
        Ok(self.backend.route(self.project(Role::Router, input)?.view(), &router)?)
    }

    /// The visited experts in order, in batches that fit the schedule. Only an expert that fills a batch is split.
    fn visits(&self, routes: &Routes, experts: usize) -> Vec<Visits> {
        let mut by_expert = vec![Vec::new(); experts];
        routes.experts.iter().enumerate().for_each(|(slot, &expert)| by_expert[expert as usize].push(slot));
        let (most_tokens, most_experts) = (self.decoder.pieces.expert_tokens, self.decoder.pieces.experts);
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
                groups.push(Group { tokens: tokens.len()..tokens.len() + slots.len(), expert: Some(expert) });
                tokens.extend(slots.iter().map(|slot| slot / routes.chosen));
                weights.extend(slots.iter().map(|&slot| routes.weights[slot] * self.function.branch_scale));
            }
        }
        batches
    }
}

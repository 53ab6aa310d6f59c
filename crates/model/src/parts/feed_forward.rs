//! The feed-forward branch: dense, or routed once and then taken expert by expert.

use narrowcast_arch::{Gating, Norm, Part, Role, Routing};
use narrowcast_compute::{Backend, Gate, Matrix, Router, Routes, View};

use super::Layer;
use super::project::Group;
use crate::Error;

const DENSE: [Role; 3] = [Role::MlpGate, Role::MlpUp, Role::MlpDown];
const SHARED: [Role; 3] = [Role::SharedGate, Role::SharedUp, Role::SharedDown];
const ROUTED: [Role; 3] = [Role::ExpertGate, Role::ExpertUp, Role::ExpertDown];

/// Some experts, with the tokens that visit each.
#[derive(Default)]
struct Visits {
    groups: Vec<Group>,
    tokens: Vec<usize>,
    weights: Vec<f32>,
}

impl<B: Backend> Layer<'_, B> {
    /// Adds the branch to the stream.
    pub fn feed_forward(&self, stream: &mut Matrix<B>) -> Result<Option<Routes>, Error> {
        let input = self.norm(Norm::BeforeFeedForward, stream.view())?;
        let Some((experts, routing)) = self.architecture.experts_at(self.index()).zip(self.function.routing) else {
            self.add_unrouted(DENSE, input.view(), stream)?;
            return Ok(None);
        };
        let routes = self.route(routing, input.view())?;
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
        let height = input.rows.div_ceil(input.rows.div_ceil(self.decoder.schedule.dense_tokens));
        for tokens in (0..input.rows).step_by(height).map(|first| first..input.rows.min(first + height)) {
            let input = input.rows(tokens.clone());
            let mut output = self.network(roles, input, &Group::whole(input.rows))?;
            if self.find(Role::SharedWeight, Part::Weight).is_some() {
                output =
                    self.backend.gate(Gate::Sigmoid, self.project(Role::SharedWeight, input)?.view(), output.view())?;
            }
            self.join(stream, tokens, output, Norm::AfterFeedForward)?;
        }
        Ok(())
    }

    fn network(&self, [gate, up, down]: [Role; 3], input: View<B>, groups: &[Group]) -> Result<Matrix<B>, Error> {
        let project = |role| self.project_groups(role, input, groups);
        let gated = |kind| Ok::<_, Error>(self.backend.gate(kind, project(gate)?.view(), project(up)?.view())?);
        let hidden = match self.function.gating {
            Gating::Silu => gated(Gate::Silu)?,
            Gating::GeluTanh => gated(Gate::GeluTanh)?,
            Gating::Clamped { alpha, limit } => {
                self.backend.clamped_gate(project(Role::ExpertGateUp)?.view(), alpha, limit)?
            }
        };
        self.project_groups(down, hidden.view(), groups)
    }

    fn route(&self, routing: Routing, input: View<B>) -> Result<Routes, Error> {
        let Routing { chosen, sigmoid, groups, renormalize, scale } = routing;
        let bias = self.optional_vector(Role::Router, Part::ChoiceBias)?;
        let router = Router { chosen, sigmoid, bias: bias.as_ref().map(Matrix::view), groups, renormalize, scale };
        Ok(self.backend.route(self.project(Role::Router, input)?.view(), &router)?)
    }

    /// The visited experts in order, in batches that fit the schedule. Only an expert that fills a batch is split.
    fn visits(&self, routes: &Routes, experts: usize) -> Vec<Visits> {
        let mut by_expert = vec![Vec::new(); experts];
        routes.experts.iter().enumerate().for_each(|(slot, &expert)| by_expert[expert as usize].push(slot));
        let (most_tokens, most_experts) = (self.decoder.schedule.expert_tokens, self.decoder.schedule.experts);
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

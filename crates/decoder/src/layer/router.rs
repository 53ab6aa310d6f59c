//! Which experts each token visits.

use narrowcast_arch::{Experts, Norm, Parameter, Role, Routing, Scoring};
use narrowcast_compute::{Backend, Matrix, RouterOperands, Routes, Score, View};

use super::project::TokenGroup;
use super::runner::LayerRunner;
use crate::Error;

/// Some experts, with the tokens that visit each.
#[derive(Default)]
pub(super) struct Visits {
    pub groups: Vec<TokenGroup>,
    pub tokens: Vec<usize>,
    pub weights: Vec<f32>,
}

impl<B: Backend> LayerRunner<'_, B> {
    /// The experts of the tokens that have these ids, as [`Self::download_routes`] takes them. `input` is what their
    /// branch's norm makes of `stream`.
    pub fn route(&self, experts: &Experts, [stream, input]: [View<B>; 2], ids: &[u32]) -> Result<Matrix<B>, Error> {
        let Routing { chosen, scoring, groups, renormalize, scale, .. } = self.routing();
        let logits = if experts.router_norm.is_some() {
            let mut logits = self.project(Role::Router, self.norm(Norm::Router, stream)?.view())?;
            self.backend.scale(&mut logits, (stream.columns as f32).sqrt().recip(), None)?;
            logits
        } else {
            self.project(Role::Router, input)?
        };
        let bias = self.optional_vector(Role::Router, Parameter::ChoiceBias)?;
        let listed = experts.table.map(|_| self.listed_experts(ids, experts.count)).transpose()?;
        let router = RouterOperands {
            chosen,
            score: match scoring {
                Scoring::Softmax => Score::Softmax,
                Scoring::Sigmoid => Score::Sigmoid,
                Scoring::SqrtSoftplus => Score::SqrtSoftplus,
            },
            listed: listed.as_ref().map(Matrix::view),
            bias: bias.as_ref().map(Matrix::view),
            groups,
            renormalize,
            scale,
        };
        Ok(self.backend.route(logits.view(), &router)?)
    }

    /// Brings routes to the host, with any factor that each expert has on its weights.
    pub fn download_routes(&self, experts: &Experts, rows: View<B>) -> Result<Routes, Error> {
        let mut routes = Routes::download(self.backend, rows)?;
        if experts.expert_scale.is_some() {
            let factors = self.values(Role::Router, Parameter::ExpertScale)?;
            for (weight, &expert) in routes.weights.iter_mut().zip(&routes.experts) {
                *weight *= factors[expert as usize];
            }
        }
        Ok(routes)
    }

    /// Its router's rule.
    pub fn routing(&self) -> Routing {
        self.settings.routing.expect("a model with experts has a router")
    }

    /// Each token's row of the table of experts.
    fn listed_experts(&self, ids: &[u32], count: usize) -> Result<Matrix<B>, Error> {
        let table = self.decoder.tensors.get(self.site, Role::Router, Parameter::ExpertTable);
        let [_, chosen] = table.matrix();
        let all = self.decoder.runnable.model.indices(table, count)?;
        let mut listed = Vec::from_iter(
            ids.iter().flat_map(|&id| &all[id as usize * chosen..][..chosen]).map(|&expert| expert as f32),
        );
        listed.chunks_mut(chosen).for_each(|experts| experts.sort_by(f32::total_cmp));
        Ok(self.backend.upload(listed, chosen)?)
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

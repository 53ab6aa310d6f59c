//! Routed experts. The source routes once for both models, so that an expert sees the same tokens in each.

use std::cmp::Reverse;
use std::sync::Mutex;

use narrowcast_arch::{Experts, Parameter};
use narrowcast_compute::Backend;
use narrowcast_decoder::{ActivationStore, Batch};
use rayon::prelude::*;

use super::context::{BothModels, LayerCalibration, SOURCE};
use super::norm_output::BranchInputs;
use super::output_projections::PendingOutputs;
use super::stack::{Chunk, ChunkTokens, Member, Stack, SublayerKind};
use crate::{Error, Phase};

/// With fewer tokens, an expert's Hessian is mostly the layer's, and damping.
const RARE_TOKENS: usize = 64;

/// The tokens that the source sends to one expert.
#[derive(Clone, Default)]
pub(super) struct Visits {
    tokens: Vec<usize>,
    weights: Vec<f32>,
}

impl<B: Backend> LayerCalibration<'_, '_, B> {
    /// Calibrates the experts, which read `streams`. Gives each one's load too.
    pub(super) fn calibrate_experts(
        &self,
        block: &Experts,
        visits: Vec<Visits>,
        inputs: &BranchInputs<B>,
        streams: &BothModels<B>,
    ) -> Result<(Vec<PendingOutputs<B>>, Vec<u64>), Error> {
        self.record_rare_experts(&visits);

        // Each worker takes the next stack when it is free. They come by descending load, so the workers end together.
        let waiting = Mutex::new(self.divide_into_stacks(&visits).into_iter().enumerate());
        let next = || waiting.lock().expect("nothing panics under this lock").next();
        let work = |_| {
            let mut done = Vec::new();
            while let Some((index, experts)) = next() {
                done.push((
                    index,
                    self.calibrate_beside_others(self.stack_of(block, &experts, &visits), inputs, streams)?,
                ));
            }
            Ok(done)
        };
        let workers = (0..self.setup.memory.concurrent_stacks).into_par_iter().with_max_len(1);
        let mut done = Vec::from_iter(workers.map(work).collect::<Result<Vec<_>, Error>>()?.into_iter().flatten());
        done.sort_by_key(|(index, _)| *index);
        let load_of = |expert: &Visits| expert.tokens.partition_point(|&token| token < self.setup.load_tokens) as u64;
        let loads = visits.iter().map(load_of).collect();
        Ok((done.into_iter().map(|(_, pending)| pending).collect(), loads))
    }

    pub(super) fn route(
        &self,
        block: &Experts,
        inputs: &BranchInputs<B>,
        stream: &ActivationStore<B>,
    ) -> Result<Vec<Visits>, Error> {
        self.begin(Phase::InputStatistics);
        let source = &self.layers[SOURCE];
        let chosen = source.routing().chosen;
        let norm = inputs.norm.expect("a router's branch has a norm");
        let mut all_routes = self.backend.allocate(stream.rows, 2 * chosen)?;
        for Batch { tokens, .. } in self.chunks {
            let values = stream.read(tokens.clone())?;
            let routes = source.route(
                block,
                [values.view(), source.norm(norm, values.view())?.view()],
                &self.ids[tokens.clone()],
            )?;
            self.backend.place(&mut all_routes, tokens.start, routes.view())?;
        }
        let routes = source.download_routes(block, all_routes.view())?;
        let mut visits = vec![Visits::default(); block.count];
        for (visit, (expert, weight)) in routes.experts.into_iter().zip(routes.weights).enumerate() {
            visits[expert as usize].tokens.push(visit / chosen);
            visits[expert as usize].weights.push(weight);
        }
        Ok(visits)
    }

    fn record_rare_experts(&self, visits: &[Visits]) {
        for matrix in self.weights {
            let spec = &matrix.weight.spec;
            if !matrix.uses_gptq() || spec.parameter != Parameter::Weight {
                continue;
            }
            let Some(expert) = spec.site.expert else { continue };
            let reason = match visits[expert].tokens.len() {
                0 => "rounded to nearest: no token chose the expert",
                1..RARE_TOKENS => "calibrated lightly: under 64 tokens chose the expert",
                _ => continue,
            };
            self.findings().record_fallback(reason, matrix.weight);
        }
    }

    /// The experts of each stack. They are stored and treated alike, and have similar loads, which leaves little to pad.
    fn divide_into_stacks(&self, visits: &[Visits]) -> Vec<Vec<usize>> {
        let mut tensors_of = vec![Vec::new(); visits.len()];
        for matrix in self.weights {
            let weight = matrix.weight;
            if let Some(expert) = weight.spec.site.expert {
                let storage = (weight.dtype, weight.format, weight.transposed, weight.is_merged());
                tensors_of[expert].push((weight.spec.role, matrix.treatment, matrix.is_on_grid, storage));
            }
        }
        let kind_of = |expert: usize| (visits[expert].tokens.is_empty(), &tensors_of[expert]);
        let mut by_load = Vec::from_iter(0..visits.len());
        by_load.sort_by_key(|&expert| Reverse(visits[expert].tokens.len()));

        let mut stacks: Vec<Vec<usize>> = Vec::new();
        for expert in by_load {
            let has_room = |stack: &&mut Vec<usize>| {
                stack.len() < self.setup.memory.sizes.stacked_experts && kind_of(stack[0]) == kind_of(expert)
            };
            match stacks.iter_mut().find(has_room) {
                Some(stack) => stack.push(expert),
                None => stacks.push(vec![expert]),
            }
        }
        stacks
    }

    fn stack_of(&self, block: &Experts, experts: &[usize], visits: &[Visits]) -> Stack {
        let weighs_inputs = self.layers[SOURCE].routing().weighs_inputs;
        let member_of = |&expert: &usize| {
            let weights = &visits[expert].weights;
            let mean_square = weights.iter().map(|weight| weight * weight).sum::<f32>() / weights.len() as f32;
            Member {
                expert: Some(expert),
                visits: weights.len(),
                typical_weight: if weighs_inputs { 1.0 } else { mean_square.sqrt().max(f32::MIN_POSITIVE) },
            }
        };
        let members = Vec::from_iter(experts.iter().map(member_of));
        let loads = Vec::from_iter(members.iter().map(|member| member.visits));

        let mut chunks: Vec<Chunk> = Vec::new();
        let mut done = 0;
        for [active, height] in self.setup.memory.sizes.expert_chunks(&loads) {
            let mut tokens = Vec::new();
            let mut output_weights = Vec::new();
            for &expert in &experts[..active] {
                let own = &visits[expert];
                // Padding repeats visits with a weight of 0.
                let repeated = (done..done + height).map(|visit| own.tokens[visit % own.tokens.len()]);
                tokens.extend(repeated);
                output_weights.extend(own.weights[done..].iter().take(height));
                output_weights.resize(tokens.len(), 0.0);
            }
            let mut input_weights = Vec::new();
            if weighs_inputs {
                // Padding has no weight, and such an expert gives zeros for zeros.
                input_weights = std::mem::replace(&mut output_weights, vec![1.0; tokens.len()]);
            }
            let first_row = chunks.last().map_or(0, |chunk| chunk.rows.end);
            let rows = first_row..first_row + tokens.len();
            chunks.push(Chunk {
                tokens: ChunkTokens::Listed(tokens),
                rows,
                members: active,
                output_weights,
                input_weights,
            });
            done += height;
        }
        Stack { kind: SublayerKind::Mlp(block.mlp), members, output_norm: None, chunks }
    }
}

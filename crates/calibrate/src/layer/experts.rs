//! Routed experts. The source routes once for both models, so that an expert sees the same tokens in each.

use narrowcast_arch::{Experts, Parameter};
use narrowcast_compute::{Axis, Backend};
use narrowcast_decoder::Batch;

use super::sublayer::{Sublayer, SublayerKind};
use super::{BothModels, BranchInputs, LayerCalibration};
use crate::Error;
use crate::gptq::{Hessian, add};

/// An expert's Hessian gets this many tokens' worth of the whole layer's.
const PRIOR_TOKENS: usize = 512;
/// With fewer tokens, an expert's calibration is mostly that prior, and damping.
const RARE_TOKENS: usize = 64;

impl<B: Backend> LayerCalibration<'_, '_, B> {
    /// Gives each expert's load.
    pub(super) fn add_experts(
        &self,
        block: &Experts,
        inputs: &BranchInputs<B>,
        streams: &mut BothModels<B>,
    ) -> Result<Vec<u64>, Error> {
        let experts = self.route(block, inputs)?;
        for member in
            self.members.iter().filter(|member| member.is_target() && member.weight.spec.parameter == Parameter::Weight)
        {
            let reason = match member.weight.spec.site.expert.map(|expert| experts[expert].tokens.len()) {
                Some(0) => "rounded to nearest: no token chose the expert",
                Some(..RARE_TOKENS) => "calibrated lightly: under 64 tokens chose the expert",
                _ => continue,
            };
            self.findings().fall_back(reason, member.weight);
        }
        // A batch has no more visits than there are tokens, so it takes no more room than a dense sublayer.
        let mut rest = experts.as_slice();
        while !rest.is_empty() {
            let totals = rest.iter().take(self.setup.memory.experts).scan(0, |total, expert| {
                *total += expert.tokens.len();
                Some(*total)
            });
            let batch;
            (batch, rest) = rest.split_at(totals.take_while(|&total| total <= inputs.token_weights.len()).count());
            self.add_sublayers(batch, inputs, streams)?;
        }
        Ok(experts.iter().map(|expert| expert.tokens.len() as u64).collect())
    }

    fn route(&self, block: &Experts, inputs: &BranchInputs<B>) -> Result<Vec<Sublayer>, Error> {
        let unvisited = |expert| Sublayer {
            kind: SublayerKind::Mlp(block.mlp),
            output_norm: None,
            is_alone: false,
            expert: Some(expert),
            tokens: Vec::new(),
            weights: Vec::new(),
            chunks: Vec::new(),
        };
        let mut experts = Vec::from_iter((0..block.count).map(unvisited));
        for Batch { tokens, .. } in self.chunks {
            let routes = self.source.route(inputs.values[0].read(tokens.clone())?.view())?;
            for (slot, (&expert, weight)) in routes.experts.iter().zip(routes.weights).enumerate() {
                experts[expert as usize].tokens.push(tokens.start + slot / routes.chosen);
                experts[expert as usize].weights.push(weight);
            }
        }
        for Sublayer { tokens, chunks, .. } in &mut experts {
            let count = tokens.len();
            let pieces = tokens.len().div_ceil(B::BATCH_TOKENS);
            chunks.extend((0..pieces).map(|piece| Batch {
                tokens: count * piece / pieces..count * (piece + 1) / pieces,
                lengths: Vec::new(),
            }));
        }
        Ok(experts)
    }

    /// The Hessian of an expert's input, in which each token counts by its routing weight.
    pub(super) fn expert_hessian(
        &self,
        expert: &Sublayer,
        inputs: &BranchInputs<B>,
    ) -> Result<Option<Hessian<B>>, Error> {
        let Some(layer) = inputs.site.hessian.as_ref().filter(|_| !expert.tokens.is_empty()) else { return Ok(None) };
        let backend = self.backend;
        let visits = expert.tokens.len();
        let typical = (expert.weights.iter().map(|weight| weight * weight).sum::<f32>() / visits as f32)
            .sqrt()
            .max(f32::MIN_POSITIVE);
        let mut hessian = backend.zeros(layer.matrix.rows, layer.matrix.rows)?;
        for Batch { tokens, .. } in &expert.chunks {
            let mut input = self.smoothed_input(inputs, &expert.tokens[tokens.clone()])?;
            backend.rescale(
                &mut input,
                Axis::Rows,
                &Vec::from_iter(expert.weights[tokens.clone()].iter().map(|weight| weight / typical)),
            )?;
            backend.gram(&mut hessian, input.view())?;
        }
        backend.mirror(&mut hessian)?;
        add(backend, &mut hessian, &layer.matrix, PRIOR_TOKENS as f32 / layer.tokens as f32)?;
        // The prior rests on all of the layer's tokens, so it calls for less damping than its weight alone would.
        Ok(Some(Hessian { matrix: hessian, tokens: layer.tokens.min(visits + 8 * PRIOR_TOKENS) }))
    }
}

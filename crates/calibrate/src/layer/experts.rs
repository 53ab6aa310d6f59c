//! Routed experts. The source routes once for both models, so that an expert sees the same tokens in each.

use narrowcast_arch::{Experts, Parameter};
use narrowcast_compute::Backend;
use narrowcast_decoder::Batch;

use super::context::{BothModels, LayerCalibration, SOURCE};
use super::norm_output::BranchInputs;
use super::sublayer::{Sublayer, SublayerKind};
use crate::Error;

/// With fewer tokens, an expert's Hessian is mostly the layer's, and damping.
const RARE_TOKENS: usize = 64;

impl<B: Backend> LayerCalibration<'_, '_, B> {
    /// Calibrates the experts and adds their outputs to the streams. Gives each expert's load.
    pub(super) fn calibrate_experts(
        &self,
        block: &Experts,
        inputs: &BranchInputs<B>,
        streams: &mut BothModels<B>,
    ) -> Result<Vec<u64>, Error> {
        let experts = self.route(block, inputs)?;
        self.record_rare_experts(&experts);
        let mut remaining = experts.as_slice();
        while !remaining.is_empty() {
            let (batch, rest) = remaining.split_at(self.next_batch_size(remaining, inputs.token_count()));
            self.calibrate_sublayers(batch, inputs, streams)?;
            remaining = rest;
        }
        Ok(experts.iter().map(|expert| expert.tokens.len() as u64).collect())
    }

    /// How many of these experts to calibrate side by side. A batch has no more visits than there are tokens, so its
    /// activations take no more memory than a dense sublayer's.
    fn next_batch_size(&self, experts: &[Sublayer], token_count: usize) -> usize {
        let mut size = 0;
        let mut visits = 0;
        for expert in experts.iter().take(self.setup.memory.experts) {
            visits += expert.tokens.len();
            if visits > token_count {
                break;
            }
            size += 1;
        }
        size
    }

    fn record_rare_experts(&self, experts: &[Sublayer]) {
        for matrix in self.weights {
            let spec = &matrix.weight.spec;
            if !matrix.uses_gptq() || spec.parameter != Parameter::Weight {
                continue;
            }
            let Some(expert) = spec.site.expert else { continue };
            let reason = match experts[expert].tokens.len() {
                0 => "rounded to nearest: no token chose the expert",
                1..RARE_TOKENS => "calibrated lightly: under 64 tokens chose the expert",
                _ => continue,
            };
            self.findings().record_fallback(reason, matrix.weight);
        }
    }

    /// A sublayer for each expert, with the tokens that the source sends to it.
    fn route(&self, block: &Experts, inputs: &BranchInputs<B>) -> Result<Vec<Sublayer>, Error> {
        let unvisited = |expert| Sublayer {
            kind: SublayerKind::Mlp(block.mlp),
            expert: Some(expert),
            output_norm: None,
            is_alone: false,
            tokens: Vec::new(),
            output_weights: Vec::new(),
            chunks: Vec::new(),
        };
        let mut experts: Vec<_> = (0..block.count).map(unvisited).collect();
        for Batch { tokens, .. } in self.chunks {
            let routes = self.source.route(inputs.values[SOURCE].read(tokens.clone())?.view())?;
            for (visit, (&number, weight)) in routes.experts.iter().zip(routes.weights).enumerate() {
                let expert = &mut experts[number as usize];
                expert.tokens.push(tokens.start + visit / routes.chosen);
                expert.output_weights.push(weight);
            }
        }
        for expert in &mut experts {
            expert.chunks = even_chunks(expert.tokens.len(), B::BATCH_TOKENS);
        }
        Ok(experts)
    }
}

/// The fewest chunks of nearly equal size that cover an expert's tokens. A feed-forward needs no sequence lengths.
fn even_chunks(tokens: usize, largest: usize) -> Vec<Batch> {
    let count = tokens.div_ceil(largest);
    let start = |chunk: usize| tokens * chunk / count;
    (0..count).map(|chunk| Batch { tokens: start(chunk)..start(chunk + 1), lengths: Vec::new() }).collect()
}

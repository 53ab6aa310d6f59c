//! Takes tokens through a whole layer.

use std::ops::Range;

use narrowcast_arch::{Branch, Experts, Mixer, Mlp, Visitor};
use narrowcast_compute::{Backend, Gate, Matrix, Routes, View, tiles};

use super::latent::SharedIndexer;
use super::project::TokenGroup;
use super::runner::LayerRunner;
use crate::Error;
use crate::schedule::pack;

impl<B: Backend> LayerRunner<'_, B> {
    /// Takes sequences of these lengths through the layer. Gives the routes, if it has experts.
    pub fn advance(&self, stream: &mut Matrix<B>, sequences: &[usize]) -> Result<Option<Routes>, Error> {
        self.advance_sharing(stream, None, sequences)
    }

    /// [`Self::advance`], with a matrix that passes from layer to layer beside the stream, if layers share an indexer. It is
    /// [`Architecture::shared_indexer_width`](narrowcast_arch::Architecture::shared_indexer_width) wide.
    pub fn advance_sharing(
        &self,
        stream: &mut Matrix<B>,
        indexer_inputs: Option<&mut Matrix<B>>,
        sequences: &[usize],
    ) -> Result<Option<Routes>, Error> {
        let mut pass = ForwardPass { runner: self, stream, indexer_inputs, sequences, routes: None };
        self.decoder.runnable.architecture.layers[self.index()].walk(&mut pass)?;
        Ok(pass.routes)
    }

    /// A mixer, from its normalized input up to its output projection.
    pub fn mix(&self, mixer: &Mixer, input: View<B>, sequences: &[usize]) -> Result<Matrix<B>, Error> {
        match mixer {
            Mixer::Attention(attention) => self.attention(attention, input, sequences),
            Mixer::Latent(latent) => self.latent_attention(latent, input, sequences, None),
            Mixer::DeltaNet(delta) => self.delta_net(delta, input, sequences),
        }
    }
}

struct ForwardPass<'a, B: Backend> {
    runner: &'a LayerRunner<'a, B>,
    stream: &'a mut Matrix<B>,
    indexer_inputs: Option<&'a mut Matrix<B>>,
    sequences: &'a [usize],
    routes: Option<Routes>,
}

impl<B: Backend> Visitor for ForwardPass<'_, B> {
    type Input = Matrix<B>;
    type Error = Error;

    fn normalize(&mut self, branch: &Branch) -> Result<Matrix<B>, Error> {
        self.runner.norm(branch.input_norm(), self.stream.view())
    }

    fn mixer(&mut self, branch: &Branch, mixer: &Mixer, input: &Matrix<B>) -> Result<(), Error> {
        let runner = self.runner;
        for batch in pack(self.sequences, runner.decoder.limits.mixer_tokens) {
            let input = input.view().rows(batch.tokens.clone());
            let mixed = match (mixer, self.indexer_inputs.as_deref_mut()) {
                (Mixer::Latent(latent), Some(inputs)) => {
                    let shared = SharedIndexer { inputs, first: batch.tokens.start };
                    runner.latent_attention(latent, input, &batch.lengths, Some(shared))?
                }
                _ => runner.mix(mixer, input, &batch.lengths)?,
            };
            let output = runner.project(mixer.output_role(), mixed.view())?;
            drop(mixed);
            self.add_to_stream(branch, batch.tokens, output)?;
        }
        Ok(())
    }

    fn mlp(&mut self, branch: &Branch, mlp: &Mlp, input: &Matrix<B>) -> Result<(), Error> {
        let runner = self.runner;
        let batches = input.rows.div_ceil(runner.decoder.limits.dense_tokens);
        for tokens in tiles(0..input.rows, input.rows.div_ceil(batches)) {
            let input = input.view().rows(tokens.clone());
            let mut output = runner.feed_forward(mlp, input, &TokenGroup::whole(input.rows))?;
            if let Some(logits) = runner.output_gate_logits(mlp, input)? {
                output = runner.backend.gate(Gate::Sigmoid, logits.view(), output.view())?;
            }
            self.add_to_stream(branch, tokens, output)?;
        }
        Ok(())
    }

    fn experts(&mut self, experts: &Experts, input: &Matrix<B>) -> Result<(), Error> {
        let runner = self.runner;
        let routes = Routes::download(runner.backend, runner.route(input.view())?.view())?;
        for visits in runner.visits(&routes, experts.count) {
            let gathered = runner.backend.gather(input.view(), &visits.tokens)?;
            let output = runner.feed_forward(&experts.mlp, gathered.view(), &visits.groups)?;
            runner.backend.scatter_add(self.stream, output.view(), &visits.tokens, &visits.weights)?;
        }
        self.routes = Some(routes);
        Ok(())
    }
}

impl<B: Backend> ForwardPass<'_, B> {
    fn add_to_stream(&mut self, branch: &Branch, tokens: Range<usize>, mut output: Matrix<B>) -> Result<(), Error> {
        if let Some(norm) = branch.output_norm() {
            output = self.runner.norm(norm, output.view())?;
        }
        let factors = vec![self.runner.settings.branch_scale; tokens.len()];
        Ok(self.runner.backend.scatter_add(self.stream, output.view(), &Vec::from_iter(tokens), &factors)?)
    }
}

//! Takes tokens through a whole layer.

use std::ops::Range;

use narrowcast_arch::{Branch, Connection, Experts, Mixer, Mlp, ResidualRule, Sharing, Visitor};
use narrowcast_compute::{Axis, Backend, Gate, Matrix, Routes, View, tiles};

use super::project::TokenGroup;
use super::runner::LayerRunner;
use crate::Error;
use crate::schedule::pack;

/// What a mixer gives.
pub struct Mixed<B: Backend> {
    /// What its output projection reads.
    pub values: Matrix<B>,
    /// What it leaves to later layers.
    pub left: Option<Matrix<B>>,
}

impl<B: Backend> LayerRunner<'_, B> {
    /// Takes sequences of these lengths, whose tokens have these ids, through the layer. `state` is as
    /// [`Decoder::start`](crate::Decoder::start) gives it. Gives the routes, if the layer has experts.
    pub fn advance(&self, state: &mut [Matrix<B>], ids: &[u32], sequences: &[usize]) -> Result<Option<Routes>, Error> {
        let (stream, shared) = state.split_first_mut().expect("a state starts with its stream");
        let mut pass =
            ForwardPass { runner: self, stream, shared, ids, sequences, collapsed: None, sum: None, routes: None };
        self.shape().walk(&mut pass)?;
        self.end(pass.stream, ids)?;
        Ok(pass.routes)
    }

    /// A mixer, from its normalized input up to its output projection. `taken` is what an earlier layer has left to it.
    pub fn mix(
        &self,
        mixer: &Mixer,
        input: View<B>,
        sequences: &[usize],
        taken: Option<View<B>>,
    ) -> Result<Mixed<B>, Error> {
        let values = match mixer {
            Mixer::Attention(attention) => return self.attention(attention, input, sequences, taken),
            Mixer::Latent(latent) => return self.latent_attention(latent, input, sequences, taken),
            Mixer::Compressed(compressed) => self.compressed_attention(compressed, input, sequences)?,
            Mixer::DeltaNet(delta) => self.delta_net(delta, input, sequences)?,
            Mixer::Mamba(mamba) => self.mamba(mamba, input, sequences)?,
        };
        Ok(Mixed { values, left: None })
    }

    pub(super) fn branch_output(&self, branch: &Branch, output: Matrix<B>) -> Result<Matrix<B>, Error> {
        match branch.output_norm() {
            Some(norm) => self.norm(norm, output.view()),
            None => Ok(output),
        }
    }

    pub(super) fn add_rows(
        &self,
        to: &mut Matrix<B>,
        rows: Range<usize>,
        from: View<B>,
        factor: f32,
    ) -> Result<(), Error> {
        Ok(self.backend.scatter_add(to, from, &Vec::from_iter(rows), &vec![factor; from.rows])?)
    }
}

struct ForwardPass<'a, B: Backend> {
    runner: &'a LayerRunner<'a, B>,
    stream: &'a mut Matrix<B>,
    /// The slots that layers share. There are none where no sequence needs them.
    shared: &'a mut [Matrix<B>],
    ids: &'a [u32],
    sequences: &'a [usize],
    /// What the connection in progress reads, unless that is the stream.
    collapsed: Option<Matrix<B>>,
    /// The sum of its outputs, unless they go straight to the stream.
    sum: Option<Matrix<B>>,
    routes: Option<Routes>,
}

impl<B: Backend> Visitor for ForwardPass<'_, B> {
    type Input = Matrix<B>;
    type Error = Error;

    fn open(&mut self, connection: &Connection) -> Result<(), Error> {
        let runner = self.runner;
        self.collapsed = runner.read(connection, self.stream.view())?;
        if connection.rule != ResidualRule::Add {
            self.sum = Some(runner.backend.zeros(self.stream.rows, runner.decoder.runnable.architecture.hidden)?);
        }
        Ok(())
    }

    fn normalize(&mut self, branch: &Branch) -> Result<Matrix<B>, Error> {
        self.runner.norm(branch.input_norm(), self.source())
    }

    fn mixer(&mut self, branch: &Branch, mixer: &Mixer, input: &Matrix<B>) -> Result<(), Error> {
        let runner = self.runner;
        for batch in pack(self.sequences, runner.decoder.limits.mixer_tokens) {
            let taken = match mixer.sharing() {
                Some(Sharing::Takes(slot)) => self.shared.get(slot).map(|all| all.view().rows(batch.tokens.clone())),
                Some(Sharing::Leaves(_)) | None => None,
            };
            let Mixed { values, left } =
                runner.mix(mixer, input.view().rows(batch.tokens.clone()), &batch.lengths, taken)?;
            if let (Some(left), Some(Sharing::Leaves(slot))) = (left, mixer.sharing()) {
                runner.backend.place(&mut self.shared[slot], batch.tokens.start, left.view())?;
            }
            let output = runner.project(mixer.output_role(), values.view())?;
            drop(values);
            self.add_output(batch.tokens, runner.branch_output(branch, output)?)?;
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
            self.add_output(tokens, runner.branch_output(branch, output)?)?;
        }
        Ok(())
    }

    fn experts(&mut self, branch: &Branch, experts: &Experts, input: &Matrix<B>) -> Result<(), Error> {
        let runner = self.runner;
        let backend = runner.backend;
        let routes =
            runner.download_routes(experts, runner.route(experts, [self.source(), input.view()], self.ids)?.view())?;
        let latent = runner.expert_input(experts, input.view())?;
        let input = latent.as_ref().unwrap_or(input);
        let mut own_sum = branch.sums_apart(experts).then(|| backend.zeros(input.rows, input.columns)).transpose()?;
        for mut visits in runner.visits(&routes, experts.count) {
            let mut gathered = backend.gather(input.view(), &visits.tokens)?;
            if runner.routing().weighs_inputs {
                // Padding has no weight, and such an expert gives zeros for zeros.
                backend.rescale(&mut gathered, Axis::Rows, &visits.weights)?;
                visits.weights.fill(1.0);
            }
            let output = runner.feed_forward(&experts.mlp, gathered.view(), &visits.groups)?;
            backend.scatter_add(
                own_sum.as_mut().unwrap_or(self.target()),
                output.view(),
                &visits.tokens,
                &visits.weights,
            )?;
        }
        if let Some(sum) = own_sum {
            self.add_output(0..input.rows, runner.expert_output(branch, experts, sum)?)?;
        }
        self.routes = Some(routes);
        Ok(())
    }

    fn close(&mut self, connection: &Connection) -> Result<(), Error> {
        self.collapsed = None;
        self.sum.take().map_or(Ok(()), |sum| self.runner.join(connection, self.stream, sum.view()))
    }
}

impl<B: Backend> ForwardPass<'_, B> {
    /// What the branch in progress normalizes.
    fn source(&self) -> View<'_, B> {
        self.collapsed.as_ref().unwrap_or(self.stream).view()
    }

    /// What it adds to.
    fn target(&mut self) -> &mut Matrix<B> {
        self.sum.as_mut().unwrap_or(self.stream)
    }

    fn add_output(&mut self, tokens: Range<usize>, output: Matrix<B>) -> Result<(), Error> {
        let runner = self.runner;
        runner.add_rows(self.target(), tokens, output.view(), runner.settings.branch_scale)
    }
}

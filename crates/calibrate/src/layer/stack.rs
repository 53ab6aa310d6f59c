//! The unit of calibration within a layer, and the tokens that visit it.

use std::ops::Range;

use narrowcast_arch::{Mixer, Mlp, Norm, Parameter, Role, Sharing};
use narrowcast_compute::{Axis, Backend, Matrix, tiles};
use narrowcast_decoder::{ActivationStore, Batch, Mixed, TokenGroup};
use narrowcast_weights::Weight;

use super::context::{LayerCalibration, SOURCE};
use super::norm_output::BranchInputs;
use crate::Error;
use crate::setup::projection_inputs;
use crate::survey::LayerWeight;

pub(super) enum SublayerKind {
    Mixer(Mixer),
    Mlp(Mlp),
}

/// Sublayers that are calibrated as one: a mixer, a feed-forward that every token visits, or some routed experts.
pub(super) struct Stack {
    pub kind: SublayerKind,
    /// By descending visits.
    pub members: Vec<Member>,
    pub output_norm: Option<Norm>,
    /// Empty for experts that no token visits.
    pub chunks: Vec<Chunk>,
}

#[derive(Clone, Copy)]
pub(super) struct Member {
    pub expert: Option<usize>,
    pub visits: usize,
    /// The root mean square of its output weights.
    pub typical_weight: f32,
}

/// Tokens that pass a stack together.
pub(super) struct Chunk {
    pub tokens: ChunkTokens,
    /// Its rows in the stack's stores.
    pub rows: Range<usize>,
    /// How many members take part. They are the first ones, and have equal shares of the rows.
    pub members: usize,
    /// What multiplies the output at each row: a routing weight, an output gate, or 0 for padding. Empty means ones.
    pub output_weights: Vec<f32>,
    /// The same for the input, where a routing weight multiplies that instead.
    pub input_weights: Vec<f32>,
}

/// A chunk's rows of the streams.
pub(super) enum ChunkTokens {
    Sequences(Batch),
    Listed(Vec<usize>),
}

impl Stack {
    /// The role of its output projections.
    pub fn output_role(&self) -> Role {
        match &self.kind {
            SublayerKind::Mixer(mixer) => mixer.output_role(),
            SublayerKind::Mlp(mlp) => mlp.down().role,
        }
    }

    /// The rows of a chunk that go to each member.
    pub fn groups(&self, chunk: &Chunk) -> Vec<TokenGroup> {
        let shares = tiles(0..chunk.rows.len(), chunk.rows.len() / chunk.members);
        shares.zip(&self.members).map(|(tokens, member)| TokenGroup { tokens, expert: member.expert }).collect()
    }
}

impl Chunk {
    pub fn read<B: Backend>(&self, stream: &ActivationStore<B>) -> Result<Matrix<B>, Error> {
        match &self.tokens {
            ChunkTokens::Sequences(batch) => stream.read(batch.tokens.clone()),
            ChunkTokens::Listed(tokens) => stream.gather(tokens),
        }
    }

    /// How much an error in each row's output counts.
    pub fn row_weights<B: Backend>(&self, inputs: &BranchInputs<B>) -> Vec<f32> {
        let mut weights = match &self.tokens {
            ChunkTokens::Sequences(batch) => inputs.token_weights[batch.tokens.clone()].to_vec(),
            ChunkTokens::Listed(tokens) => tokens.iter().map(|&token| inputs.token_weights[token]).collect(),
        };
        for (weight, output_weight) in weights.iter_mut().zip(&self.output_weights) {
            *weight *= output_weight;
        }
        weights
    }
}

impl<'a, 'b, B: Backend> LayerCalibration<'a, 'b, B> {
    /// Each member's matrix of a role that the stack has.
    pub(super) fn matrices(&self, stack: &Stack, role: Role) -> Vec<&'b LayerWeight<'a>> {
        let find = |member: &Member| self.find_weight(member.expert, role, Parameter::Weight);
        stack.members.iter().map(|member| find(member).expect("all members have the same matrices")).collect()
    }

    /// The roles of the quantizable matrices that come before a stack's output projections.
    pub(super) fn input_roles(&self, stack: &Stack) -> Vec<Role> {
        let has_role = |mlp: &Mlp, role| mlp.projections().iter().any(|projection| projection.role == role);
        let is_own = |role| match &stack.kind {
            SublayerKind::Mixer(_) => !self.setup.layer(self.index).mlp().is_some_and(|mlp| has_role(mlp, role)),
            SublayerKind::Mlp(mlp) => has_role(mlp, role),
        };
        let specs = self.weights.iter().map(|matrix| &matrix.weight.spec);
        let matrices = specs.filter(|spec| {
            spec.is_quantizable() && spec.site.layer.is_some() && spec.site.expert == stack.members[0].expert
        });
        matrices.map(|spec| spec.role).filter(|&role| is_own(role) && role != stack.output_role()).collect()
    }

    /// Runs `pass` over a stack's chunks, with one model's matrices of some roles staged meanwhile.
    pub(super) fn with_staged(
        &self,
        model: usize,
        stack: &Stack,
        roles: &[Role],
        pass: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        if stack.chunks.is_empty() {
            return Ok(());
        }
        let matrices = roles.iter().flat_map(|&role| self.matrices(stack, role));
        let weights: Vec<&Weight> = matrices.map(|matrix| matrix.weight).collect();
        self.decoders[model].with_staged(&weights, pass)
    }

    /// A store for what a stack's output projections read.
    pub(super) fn new_store(&self, stack: &Stack) -> Result<ActivationStore<B>, Error> {
        let [_, width] = self.matrices(stack, stack.output_role())[0].weight.matrix();
        let rows = stack.chunks.last().map_or(0, |chunk| chunk.rows.end);
        ActivationStore::new(self.pool, rows, projection_inputs(width, self.setup.precision))
    }

    /// A chunk's input in one model. The quantized model's norm has the smoothing scales merged into it.
    /// Without a norm, the store holds the input itself.
    pub(super) fn input(
        &self,
        model: usize,
        chunk: &Chunk,
        norm: Option<Norm>,
        stream: &ActivationStore<B>,
    ) -> Result<Matrix<B>, Error> {
        let mut input = chunk.read(stream)?;
        if let Some(norm) = norm {
            input = self.layers[model].norm(norm, input.view())?;
        }
        if !chunk.input_weights.is_empty() {
            self.backend.rescale(&mut input, Axis::Rows, &chunk.input_weights)?;
        }
        Ok(input)
    }

    /// Runs everything before the output projections, and frees the input.
    pub(super) fn activate(
        &self,
        model: usize,
        stack: &Stack,
        chunk: &Chunk,
        input: Matrix<B>,
    ) -> Result<Matrix<B>, Error> {
        let layer = &self.layers[model];
        match (&stack.kind, &chunk.tokens) {
            (SublayerKind::Mixer(mixer), ChunkTokens::Sequences(batch)) => self.mix(model, mixer, batch, &input),
            (SublayerKind::Mixer(_), ChunkTokens::Listed(_)) => unreachable!("a mixer takes whole sequences"),
            (SublayerKind::Mlp(mlp), _) => layer.activate(mlp, input.view(), &stack.groups(chunk)),
        }
    }

    /// Runs a mixer on what earlier layers have left to it, and keeps what it leaves to later ones.
    fn mix(&self, model: usize, mixer: &Mixer, batch: &Batch, input: &Matrix<B>) -> Result<Matrix<B>, Error> {
        let shared = || self.shared.lock().expect("nothing panics under this lock");
        let taken = match mixer.sharing() {
            Some(Sharing::Takes(slot)) => {
                shared().get(slot).map(|stores| stores[model].read(batch.tokens.clone())).transpose()?
            }
            Some(Sharing::Leaves(_)) | None => None,
        };
        let Mixed { values, left } =
            self.layers[model].mix(mixer, input.view(), &batch.lengths, taken.as_ref().map(Matrix::view))?;
        if let (Some(left), Some(Sharing::Leaves(slot))) = (left, mixer.sharing()) {
            shared()[slot][model].write(batch.tokens.start, left.view())?;
        }
        Ok(values)
    }

    /// The output projections.
    pub(super) fn project(
        &self,
        model: usize,
        stack: &Stack,
        chunk: &Chunk,
        activated: &Matrix<B>,
    ) -> Result<Matrix<B>, Error> {
        self.layers[model].project_groups(stack.output_role(), activated.view(), &stack.groups(chunk))
    }

    pub(super) fn add_to_stream(
        &self,
        stack: &Stack,
        chunk: &Chunk,
        mut output: Matrix<B>,
        stream: &mut ActivationStore<B>,
    ) -> Result<(), Error> {
        let branch_scale = self.setup.runnable.settings.branch_scale;
        if let Some(norm) = stack.output_norm {
            output = self.layers[SOURCE].norm(norm, output.view())?;
        }
        match &chunk.tokens {
            ChunkTokens::Sequences(Batch { tokens, .. }) => {
                if !chunk.output_weights.is_empty() {
                    self.backend.rescale(&mut output, Axis::Rows, &chunk.output_weights)?;
                }
                let mut sums = stream.read(tokens.clone())?;
                self.backend.add_scaled(&mut sums, output.view(), branch_scale)?;
                stream.write(tokens.start, sums.view())
            }
            ChunkTokens::Listed(tokens) => {
                let factors: Vec<f32> = chunk.output_weights.iter().map(|weight| weight * branch_scale).collect();
                stream.scatter_add(output.view(), tokens, &factors)
            }
        }
    }
}

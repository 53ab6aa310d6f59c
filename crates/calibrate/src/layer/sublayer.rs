//! The unit of calibration within a layer, and the tokens that visit it.

use narrowcast_arch::{Mixer, Mlp, Norm, Parameter, Role};
use narrowcast_compute::{Backend, Matrix};
use narrowcast_decoder::{Batch, LayerRunner};
use narrowcast_weights::Weight;

use crate::Error;

pub(super) enum SublayerKind {
    Mixer(Mixer),
    Mlp(Mlp),
}

/// What is calibrated as one: a mixer, a feed-forward that every token visits, or one routed expert.
pub(super) struct Sublayer {
    pub kind: SublayerKind,
    pub expert: Option<usize>,
    pub output_norm: Option<Norm>,
    /// Whether nothing else adds to the stream beside it.
    pub is_alone: bool,
    /// The rows of the streams that visit it.
    pub tokens: Vec<usize>,
    /// What multiplies its output at each of those: a routing weight, an output gate or 1.
    pub output_weights: Vec<f32>,
    /// Ranges of those two lists.
    pub chunks: Vec<Batch>,
}

impl Sublayer {
    /// The rows of the streams that are in one of its chunks.
    pub fn tokens_in(&self, chunk: &Batch) -> &[usize] {
        &self.tokens[chunk.tokens.clone()]
    }

    /// Runs everything before the output projection, and frees the input.
    pub fn activate<B: Backend>(
        &self,
        layer: &LayerRunner<B>,
        input: Matrix<B>,
        chunk: &Batch,
    ) -> Result<Matrix<B>, Error> {
        match &self.kind {
            SublayerKind::Mixer(mixer) => layer.mix(mixer, input.view(), &chunk.lengths),
            SublayerKind::Mlp(mlp) => layer.activate(mlp, self.expert, input.view()),
        }
    }

    /// Whether a matrix that reads its branch's input is its own.
    pub fn owns(&self, weight: &Weight) -> bool {
        let spec = &weight.spec;
        let has_role = match &self.kind {
            SublayerKind::Mixer(_) => true,
            SublayerKind::Mlp(mlp) => mlp.projections().iter().any(|projection| projection.role == spec.role),
        };
        spec.site.expert == self.expert && spec.parameter == Parameter::Weight && has_role
    }

    /// The role of its output projection.
    pub fn output_role(&self) -> Role {
        match &self.kind {
            SublayerKind::Mixer(mixer) => mixer.output_role(),
            SublayerKind::Mlp(mlp) => mlp.down().role,
        }
    }
}

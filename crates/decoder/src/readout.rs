//! Turns scores and embeddings into distributions, so that one divergence measures every kind of model.

use std::ops::Range;

use narrowcast_arch::{Architecture, Head};
use narrowcast_codec::{Element, Encoding, Stored};
use narrowcast_compute::Backend;

use crate::{Error, HeadTile};

/// A score's distribution covers the whole numbers up to this far from zero. Reward models stay far within that.
const SCORE_REACH: usize = 256;
/// With so many directions, a token's divergence is within about a tenth of its cosine distance.
const DIRECTIONS: usize = 2048;

/// How the outputs of a model that predicts no tokens become logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readout {
    /// So many scores are the logits themselves.
    Labels(usize),
    /// One score is the mean of a normal distribution of variance 1. Two such diverge by half their squared distance.
    Score,
    /// The logits are the products of a unit embedding of this size with fixed vectors of random signs. Two such
    /// distributions diverge by about the cosine distance of their embeddings.
    Embedding(usize),
}

impl Readout {
    /// `None` for a model that predicts tokens.
    pub fn of(model: &Architecture) -> Option<Self> {
        match model.head {
            Head::Tokens => None,
            Head::Scores(scores) if scores.labels == 1 => Some(Self::Score),
            Head::Scores(scores) => Some(Self::Labels(scores.labels)),
            Head::Embedding => Some(Self::Embedding(model.hidden)),
        }
    }

    /// How many logits it gives for each token.
    pub fn classes(self) -> usize {
        match self {
            Self::Labels(labels) => labels,
            Self::Score => 2 * SCORE_REACH + 1,
            Self::Embedding(_) => DIRECTIONS,
        }
    }

    /// What the figures of a report then mean.
    pub fn explanation(self) -> &'static str {
        match self {
            Self::Labels(_) => "this model gives labels, so KL and top-1 are those of its labels after each token",
            Self::Score => {
                "this model gives a score, so KL is half the squared error of that after each token, and top-1 compares it \
                 rounded to a whole number"
            }
            Self::Embedding(_) => {
                "this model gives embeddings, so KL is about their cosine distance after each token, and top-1 compares the \
                 nearest of some fixed directions"
            }
        }
    }

    /// What gives some of those logits.
    pub fn tile<B: Backend>(self, backend: &B, classes: Range<usize>) -> Result<HeadTile<'_, B>, Error> {
        let columns = match self {
            Self::Labels(size) | Self::Embedding(size) => size,
            Self::Score => 1,
        };
        let whole_number = |class: usize| class as f32 - SCORE_REACH as f32;
        let entry = |class: usize, column: usize| match self {
            Self::Labels(_) => f32::from(class == column),
            Self::Score => whole_number(class),
            Self::Embedding(size) => random_sign(class * size + column) / (size as f32).sqrt(),
        };
        let values: Vec<_> =
            classes.clone().flat_map(|class| (0..columns).map(move |column| entry(class, column))).collect();
        let bytes = bytemuck::cast_slice(&values);
        let matrix = Stored { encoding: Encoding::Plain(Element::F32), rows: 0..classes.len(), columns, bytes };
        let mut tile = HeadTile::new(backend, &matrix)?;
        match self {
            Self::Labels(_) => {}
            Self::Score => {
                let halved_squares = classes.clone().map(|class| -0.5 * whole_number(class).powi(2));
                tile.bias = Some(backend.upload(halved_squares.collect(), classes.len())?);
            }
            Self::Embedding(size) => tile.unit_norm = Some(backend.upload(vec![1.0; size], size)?),
        }
        Ok(tile)
    }
}

/// The top bit of SplitMix64's output.
fn random_sign(index: usize) -> f32 {
    let mut state = (index as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    state = (state ^ state >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    state = (state ^ state >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    if state >> 63 == 0 { 1.0 } else { -1.0 }
}

//! Reads a logits file, ours or an engine's.

use std::ops::Range;

use narrowcast_checkpoint::{Tensor, TensorFile};
use narrowcast_codec::Kernels;
use rayon::prelude::*;

use super::format::{float_matrix, numbered, read_floats, read_ids};
use crate::Error;
use crate::session::Place;

/// Stands in for minus infinity, which engines give the tokens that they mask.
const LOWEST_LOGIT: f32 = -1e4;

pub struct LogitsFile {
    pub file: TensorFile,
    logits: Vec<Tensor>,
    /// The rows of each sequence.
    pub lengths: Vec<usize>,
    pub vocab: usize,
    /// Empty if the file has none.
    pub ids: Vec<Vec<u32>>,
}

impl LogitsFile {
    pub const KIND: &str = "logits";

    pub(super) fn new(file: TensorFile) -> Result<Self, Error> {
        let logits = numbered(&file, "logits")?;
        let shapes = logits.iter().map(|tensor| float_matrix(&file, tensor)).collect::<Result<Vec<_>, _>>()?;
        let Some(&[_, vocab]) = shapes.first() else {
            return Err(file.fault("has no tensor logits.0. For a checkpoint, name its folder").into());
        };
        if let Some(odd) = shapes.iter().position(|&[_, width]| width != vocab) {
            let problem = format!("tensors logits.0 and logits.{odd} differ in width. Save them again");
            return Err(file.fault(problem).into());
        }
        let lengths: Vec<_> = shapes.iter().map(|&[rows, _]| rows).collect();
        let ids = read_ids(&file)?;
        if !ids.is_empty() && !ids.iter().map(Vec::len).eq(lengths.iter().copied()) {
            let problem = "does not have one row of logits for each of its input_ids. Row t must predict token t + 1, \
                           and the last token needs its row too";
            return Err(file.fault(problem).into());
        }
        Ok(Self { file, logits, lengths, vocab, ids })
    }

    /// Row-major logits of these tokens.
    pub(crate) fn tile(&self, tokens: &[Place], vocabulary: Range<usize>, kernels: Kernels) -> Result<Vec<f32>, Error> {
        let mut values = vec![0.0; tokens.len() * vocabulary.len()];
        values.par_chunks_mut(vocabulary.len()).zip(tokens).try_for_each(|(row, place)| {
            let first = place.position * self.vocab + vocabulary.start;
            read_floats(&self.file, &self.logits[place.sequence], first, kernels, row)?;
            // Unlike `max`, `clamp` keeps a NaN.
            for logit in row {
                *logit = logit.clamp(LOWEST_LOGIT, f32::INFINITY);
            }
            Ok::<_, Error>(())
        })?;
        Ok(values)
    }
}

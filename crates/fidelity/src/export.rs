//! Writes one model's side of a comparison to a file.

use std::ops::Range;
use std::path::Path;

use narrowcast_checkpoint::Dtype;
use narrowcast_compute::{Backend, tiles};
use narrowcast_decoder::{Decoder, HEAD_TILE, RunnableModel};
use narrowcast_weights::Scratch;

use crate::files::{LogitsFile, Output, Reference, TensorHeader};
use crate::run::Run;
use crate::session::Place;
use crate::{Error, Session, tensors};

/// About how much of the head is copied at once.
const HEAD_BAND_BYTES: usize = 4 << 20;

/// What a file holds.
#[derive(Clone, Copy)]
pub enum Content {
    /// The logits.
    Logits {
        /// Whether the model rounds its inputs.
        activations: bool,
    },
    /// The final hidden states.
    Reference {
        /// Whether the head comes with them.
        with_head: bool,
    },
}

/// A file to write.
pub struct Export<'a> {
    /// Its path.
    pub output: &'a Path,
    /// What it holds.
    pub content: Content,
}

impl Export<'_> {
    /// Refuses to replace anything but an empty file or an earlier one of its kind.
    pub fn check(&self, overwrite: bool) -> Result<(), Error> {
        Output::check(self.output, self.kind(), overwrite)
    }

    fn kind(&self) -> &'static str {
        match self.content {
            Content::Logits { .. } => LogitsFile::KIND,
            Content::Reference { .. } => Reference::KIND,
        }
    }

    /// Runs the model, which the file calls `name`. Gives the size of the file.
    pub fn write<B: Backend>(
        &self,
        backend: &B,
        session: &Session,
        runnable: &RunnableModel,
        name: &str,
    ) -> Result<u64, Error> {
        // Scores and embeddings are no larger than hidden states, and need no head.
        if matches!(self.content, Content::Reference { .. }) && session.readout.is_some() {
            return Self { content: Content::Logits { activations: false }, ..*self }
                .write(backend, session, runnable, name);
        }
        let output = self.create(session, runnable, name)?;
        let rounds_inputs = matches!(self.content, Content::Logits { activations: true });
        let decoder = Decoder::new(runnable, backend, session.schedule.limits, rounds_inputs);
        let mut run = Run::new(backend, session, runnable.architecture.layers.len());
        run.start(&decoder)?;
        for layer in 0..run.layers {
            run.layer(layer, None)?;
        }

        let width = self.width(runnable);
        let [tile_tokens, tile_columns] = HEAD_TILE;
        run.finish(|tokens, states| {
            for columns in tiles(0..width, tile_columns) {
                let head = match self.content {
                    Content::Logits { .. } if session.readout.is_none() => Some(decoder.head_tile(columns.clone())?),
                    Content::Logits { .. } | Content::Reference { .. } => None,
                };
                for rows in tiles(0..tokens.len(), tile_tokens) {
                    let hidden_states = states[0].view().rows(rows.clone());
                    let values = match &head {
                        Some(head) => backend.download(head.logits(hidden_states)?.view())?,
                        None => backend.download(hidden_states.columns(columns.start, columns.len()))?,
                    };
                    if !values.iter().all(|value| value.is_finite()) {
                        return Err(tensors::not_finite(runnable, session.kernels));
                    }
                    write_tile(&output, &session.places[tokens.clone()][rows], columns.clone(), width, &values)?;
                }
            }
            Ok(())
        })?;
        runnable.model.checkpoint.store.check_unchanged()?;
        output.finish()
    }

    /// How many values the file holds for each token.
    fn width(&self, runnable: &RunnableModel) -> usize {
        match self.content {
            Content::Logits { .. } => runnable.architecture.outputs(),
            Content::Reference { .. } => runnable.architecture.hidden,
        }
    }

    /// Writes all but the tokens' values. The file has a tensor for each sequence, and then any head.
    fn create(&self, session: &Session, runnable: &RunnableModel, name: &str) -> Result<Output, Error> {
        let (stem, metadata) = match self.content {
            Content::Logits { .. } => ("logits", vec![("source", name.to_owned())]),
            Content::Reference { .. } => ("hidden", Reference::metadata(runnable, name, session.kernels)?),
        };
        let sequences = &session.sequences;
        let mut headers = Vec::new();
        for (number, ids) in sequences.iter().enumerate() {
            let shape = vec![ids.len(), self.width(runnable)];
            headers.push(TensorHeader { name: format!("{stem}.{number}"), dtype: Dtype::F32, shape });
        }
        let with_head = matches!(self.content, Content::Reference { with_head: true });
        if with_head {
            // A quantized or merged head is written as it is computed.
            let head = runnable.head();
            let dtype = if head.is_quantized() || head.is_merged() { Dtype::F32 } else { head.dtype };
            headers.push(TensorHeader { name: "head".into(), dtype, shape: head.spec.shape.clone() });
        }
        let output = Output::create(self.output, self.kind(), &metadata, sequences, &headers)?;
        if with_head {
            write_head(&output, sequences.len(), runnable, session)?;
        }
        Ok(output)
    }
}

/// Writes some columns of some tokens' rows, which are `width` values long in the file.
fn write_tile(
    output: &Output,
    tokens: &[Place],
    columns: Range<usize>,
    width: usize,
    values: &[f32],
) -> Result<(), Error> {
    for (row, place) in values.chunks(columns.len()).zip(tokens) {
        let first_value = place.position * width + columns.start;
        output.write(place.sequence, first_value * size_of::<f32>(), bytemuck::cast_slice(row))?;
    }
    Ok(())
}

fn write_head(output: &Output, tensor: usize, runnable: &RunnableModel, session: &Session) -> Result<(), Error> {
    let head = runnable.head();
    let mut scratch = Scratch::default();
    let mut written = 0;
    for rows in head.bands(HEAD_BAND_BYTES) {
        let band = runnable.model.band(head, rows.clone())?;
        let bytes = band.rows(rows, session.kernels, &mut scratch).bytes;
        output.write(tensor, written, bytes)?;
        written += bytes.len();
    }
    Ok(())
}

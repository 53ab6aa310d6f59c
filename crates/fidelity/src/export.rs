//! Writes one model's side of a comparison to a file.

use std::path::Path;

use narrowcast_checkpoint::Dtype;
use narrowcast_compute::{Backend, tiles};
use narrowcast_decoder::{Decoder, HEAD_TILE, RunnableModel};
use narrowcast_weights::Scratch;

use crate::files::{LogitsFile, Output, Reference, Shaped};
use crate::run::Run;
use crate::{Error, Session};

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
        if matches!(self.content, Content::Logits { .. }) { LogitsFile::KIND } else { Reference::KIND }
    }

    /// Runs the model, which the file calls `name`. Gives the size of the file.
    pub fn write<B: Backend>(
        &self,
        backend: &B,
        session: &Session,
        runnable: &RunnableModel,
        name: &str,
    ) -> Result<u64, Error> {
        let architecture = runnable.architecture;
        let sequences = &session.sample.sequences;
        let (stem, width, metadata) = match self.content {
            Content::Logits { .. } => ("logits", architecture.vocab, vec![("source", name.to_owned())]),
            Content::Reference { .. } => {
                ("hidden", architecture.hidden, Reference::metadata(runnable, name, session.kernels)?)
            }
        };
        let shaped =
            |(number, ids): (usize, &Vec<u32>)| (format!("{stem}.{number}"), Dtype::F32, vec![ids.len(), width]);
        let mut tensors: Vec<Shaped> = sequences.iter().enumerate().map(shaped).collect();
        let head = runnable.head();
        let with_head = matches!(self.content, Content::Reference { with_head: true });
        tensors.extend(
            with_head.then(|| ("head".into(), head.format.map_or(head.dtype, |_| Dtype::F32), head.spec.shape.clone())),
        );
        let output = Output::create(self.output, self.kind(), &metadata, sequences, &tensors)?;
        if with_head {
            write_head(&output, sequences.len(), runnable, session)?;
        }

        let rounds = matches!(self.content, Content::Logits { activations: true });
        let decoder = Decoder::new(runnable, backend, session.schedule.limits, rounds);
        let mut run = Run::start(backend, session, &[&decoder])?;
        for layer in 0..run.layers() {
            run.layer(layer)?;
        }
        run.finish(|tokens, states| {
            for columns in tiles(0..width, HEAD_TILE[1]) {
                let values = match self.content {
                    Content::Logits { .. } => {
                        backend.download(decoder.logits(states[0].view(), columns.clone())?.view())?
                    }
                    Content::Reference { .. } => {
                        backend.download(states[0].view().columns(columns.start, columns.len()))?
                    }
                };
                if !values.iter().all(|value| value.is_finite()) {
                    return Err(crate::tensors::not_finite(runnable, session.kernels));
                }
                for (row, place) in values.chunks(columns.len()).zip(&session.places[tokens.clone()]) {
                    output.write(
                        place.sequence,
                        size_of::<f32>() * (place.position * width + columns.start),
                        bytemuck::cast_slice(row),
                    )?;
                }
            }
            Ok(())
        })?;
        runnable.model.checkpoint.store.check_unchanged()?;
        output.finish()
    }
}

fn write_head(output: &Output, tensor: usize, runnable: &RunnableModel, session: &Session) -> Result<(), Error> {
    let head = runnable.head();
    let mut scratch = Scratch::default();
    let mut written = 0;
    for rows in head.bands(4 << 20) {
        let band = runnable.model.band(head, rows.clone())?;
        let bytes = band.rows(rows, session.kernels, &mut scratch).bytes;
        output.write(tensor, written, bytes)?;
        written += bytes.len();
    }
    Ok(())
}

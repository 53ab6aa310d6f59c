//! The `logits` and `reference` jobs: one model's side, written to a file.

use std::path::Path;
use std::time::Instant;

use narrowcast_checkpoint::Dtype;
use narrowcast_compute::{Backend, tiles};
use narrowcast_job::{Resources, Source, on_backend, refuse_url};
use narrowcast_model::{Activations, Decoder, Description, HEAD_TILE};
use narrowcast_text::Reader;
use narrowcast_weights::{Model, Scratch};

use crate::files::{LogitsFile, Output, Reference, Shaped};
use crate::run::Run;
use crate::session::{Session, Setup, describe, shards_in_order};
use crate::{Error, ExportReport, LogitsOptions, ReferenceOptions, Stage, TextOptions};

#[derive(Clone, Copy)]
enum Content {
    Logits { activations: bool },
    Reference { with_head: bool },
}

struct Export<'a> {
    model: &'a Path,
    output: &'a Path,
    text: &'a TextOptions,
    overwrite: bool,
    resources: &'a Resources,
    content: Content,
}

/// Writes a model's logits on a text.
pub fn logits(options: &LogitsOptions, progress: &(dyn Fn(Stage) + Sync)) -> Result<ExportReport, Error> {
    let LogitsOptions { ref model, ref output, ref text, activations, overwrite, ref resources } = *options;
    Export { model, output, text, overwrite, resources, content: Content::Logits { activations } }.run(progress)
}

/// Saves the source's side of a verification.
pub fn reference(options: &ReferenceOptions, progress: &(dyn Fn(Stage) + Sync)) -> Result<ExportReport, Error> {
    let ReferenceOptions { ref source, ref output, ref text, with_head, overwrite, ref resources } = *options;
    Export { model: source, output, text, overwrite, resources, content: Content::Reference { with_head } }
        .run(progress)
}

impl Export<'_> {
    fn run(&self, progress: &(dyn Fn(Stage) + Sync)) -> Result<ExportReport, Error> {
        let started = Instant::now();
        let (workers, kernels) = self.resources.resolve()?;
        refuse_url(self.output)?;
        Output::check(self.output, self.kind(), self.overwrite)?;
        workers.install(|| {
            let source = Source::open(self.model)?;
            let mut model = Model::open(&source)?;
            let untied = model.use_trained_head()?;
            self.check_apart(&source, &model)?;
            let (description, reader) = (describe(&model)?, Reader::new(Some(&source)));
            let (text, resources, vocab) = (self.text, self.resources, description.architecture.vocab);
            let setup =
                Setup { models: vec![&description], vocab, reader: &reader, text, resources, kernels, progress };
            let session = Session::new(text.read(&reader)?, setup)?;
            let write = || {
                on_backend!(session.compute, |backend| self.write(
                    backend,
                    &session,
                    &description,
                    &source.recorded_name
                ))
            };
            Ok(ExportReport {
                version: 1,
                model: self.model.display().to_string(),
                output: self.output.display().to_string(),
                bytes: source.vouch_for(source.fetching(shards_in_order(&description), None, write))?,
                text: session.text_report(),
                warnings: session.sample.warnings.iter().cloned().chain(untied).chain(source.warning()).collect(),
                device: session.compute.report.clone(),
                memory_bytes: session.schedule.peak_bytes as u64,
                spilled: session.schedule.spills,
                seconds: started.elapsed().as_secs_f64(),
            })
        })
    }

    fn kind(&self) -> &'static str {
        if matches!(self.content, Content::Logits { .. }) { LogitsFile::KIND } else { Reference::KIND }
    }

    /// Not even `--overwrite` replaces an input.
    fn check_apart(&self, source: &Source, model: &Model) -> Result<(), Error> {
        let Ok(output) = self.output.canonicalize() else { return Ok(()) };
        let shards = model.checkpoint.shards.iter().map(|shard| source.root.join(&shard.file));
        if shards.chain(self.text.file.clone()).any(|input| input.canonicalize().is_ok_and(|input| input == output)) {
            return Err(Error::Output {
                file: self.output.display().to_string(),
                problem: "is one of the inputs. Name another file".into(),
            });
        }
        Ok(())
    }

    fn write<B: Backend>(
        &self,
        backend: &B,
        session: &Session,
        description: &Description,
        name: &str,
    ) -> Result<u64, Error> {
        let (architecture, sequences) = (description.architecture, &session.sample.sequences);
        let (stem, width, metadata) = match self.content {
            Content::Logits { .. } => ("logits", architecture.vocab, vec![("source", name.to_owned())]),
            Content::Reference { .. } => {
                ("hidden", architecture.hidden, Reference::metadata(description, name, session.kernels)?)
            }
        };
        let shaped =
            |(number, ids): (usize, &Vec<u32>)| (format!("{stem}.{number}"), Dtype::F32, vec![ids.len(), width]);
        let mut tensors: Vec<Shaped> = sequences.iter().enumerate().map(shaped).collect();
        let (head, with_head) = (description.head(), matches!(self.content, Content::Reference { with_head: true }));
        tensors.extend(
            with_head
                .then(|| ("head".into(), head.quantized.map_or(head.dtype, |_| Dtype::F32), head.spec.shape.clone())),
        );
        let output = Output::create(self.output, self.kind(), &metadata, sequences, &tensors)?;
        if with_head {
            write_head(&output, sequences.len(), description, session)?;
        }

        let rounds = matches!(self.content, Content::Logits { activations: true });
        let decoder = Decoder::new(
            description,
            backend,
            session.schedule.pieces,
            rounds.then(|| Activations::of(description.model)),
        );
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
                    return Err(crate::tensors::not_finite(description, session.kernels));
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
        description.model.checkpoint.store.check_unchanged()?;
        output.finish()
    }
}

fn write_head(output: &Output, tensor: usize, description: &Description, session: &Session) -> Result<(), Error> {
    let (head, mut scratch, mut written) = (description.head(), Scratch::default(), 0);
    for rows in head.bands(4 << 20) {
        let band = description.model.band(head, rows.clone())?;
        let bytes = band.rows(rows, session.kernels, &mut scratch).bytes;
        output.write(tensor, written, bytes)?;
        written += bytes.len();
    }
    Ok(())
}

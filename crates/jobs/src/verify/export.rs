//! The `logits` and `reference` jobs: one model's side, written to a file.

use std::path::{Path, PathBuf};
use std::time::Instant;

use narrowcast_compute::DeviceReport;
use narrowcast_fidelity::export::{Content, Export};
use narrowcast_fidelity::{Stage, TextReport};
use narrowcast_text::{Data, Reader};
use narrowcast_weights::Model;
use schemars::JsonSchema;
use serde::Serialize;

use super::input::{runnable, shards_in_order};
use super::rounding::Serving;
use super::session::RunOptions;
use super::{LogitsOptions, ReferenceOptions, TextOptions};
use crate::device::on_backend;
use crate::{Error, Resources, Source, refuse_url};

/// A logits file or a reference that was written.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct ExportReport {
    /// The version of this format: 1.
    pub version: u32,
    /// The model, as it was given.
    pub model: String,
    /// The file.
    pub output: String,
    /// Its size.
    pub bytes: u64,
    /// The tokens.
    pub text: TextReport,
    /// What the user should know.
    pub warnings: Vec<String>,
    /// Where the models ran.
    pub device: DeviceReport,
    /// The most memory that the run was planned to take.
    pub memory_bytes: u64,
    /// Whether activations waited in the scratch folder.
    pub spilled: bool,
    /// How long it took.
    pub seconds: f64,
}

struct ExportJob<'a> {
    model: &'a Path,
    adapters: &'a [PathBuf],
    export: Export<'a>,
    text: &'a TextOptions,
    overwrite: bool,
    resources: &'a Resources,
}

/// Writes a model's logits on a text.
pub fn logits(options: &LogitsOptions, progress: &(dyn Fn(Stage) + Sync)) -> Result<ExportReport, Error> {
    let LogitsOptions { ref model, ref adapters, ref output, ref text, activations, overwrite, ref resources } =
        *options;
    let export = Export { output, content: Content::Logits { activations } };
    ExportJob { model, adapters, export, text, overwrite, resources }.run(progress)
}

/// Saves the source's side of a verification.
pub fn reference(options: &ReferenceOptions, progress: &(dyn Fn(Stage) + Sync)) -> Result<ExportReport, Error> {
    let ReferenceOptions { ref source, ref adapters, ref output, ref text, with_head, overwrite, ref resources } =
        *options;
    let export = Export { output, content: Content::Reference { with_head } };
    ExportJob { model: source, adapters, export, text, overwrite, resources }.run(progress)
}

impl ExportJob<'_> {
    fn run(&self, progress: &(dyn Fn(Stage) + Sync)) -> Result<ExportReport, Error> {
        let started = Instant::now();
        let (workers, kernels) = self.resources.resolve()?;
        refuse_url(self.export.output)?;
        self.export.check(self.overwrite)?;
        workers.install(|| {
            let source = Source::with_adapters(self.model, self.adapters, self.resources)?;
            let mut model = source.model()?;
            let untied = model.use_trained_head()?;
            self.check_apart(&source, &model)?;
            let mut runnable = runnable(&model)?;
            if matches!(self.export.content, Content::Logits { activations: true }) {
                Serving::default().apply(&mut runnable)?;
            }
            let run = RunOptions { text: self.text, resources: self.resources, kernels, progress };
            let reader = Reader::new(Some(&source));
            let samples = run.choose_tokens(&[], &reader)?;
            let (session, compute) =
                run.start(samples, vec![&runnable], 1, runnable.architecture.vocab, reader.resident_bytes())?;
            let write = || {
                Ok::<_, Error>(on_backend!(compute, |backend| self.export.write(
                    backend,
                    &session,
                    &runnable,
                    &source.recorded_name
                ))?)
            };
            Ok(ExportReport {
                version: 1,
                model: self.model.display().to_string(),
                output: self.export.output.display().to_string(),
                bytes: source.vouch_for(source.fetching(shards_in_order(&runnable), None, write))?,
                text: session.text_report(),
                warnings: session.warnings.iter().cloned().chain(untied).chain(source.warnings()).collect(),
                device: session.device.clone(),
                memory_bytes: session.schedule.peak_bytes as u64,
                spilled: session.schedule.spills(),
                seconds: started.elapsed().as_secs_f64(),
            })
        })
    }

    /// Not even `--overwrite` replaces an input.
    fn check_apart(&self, source: &Source, model: &Model) -> Result<(), Error> {
        let Ok(output) = self.export.output.canonicalize() else { return Ok(()) };
        let shards = source.protected_paths(model.checkpoint.shards.iter().map(|shard| &shard.file));
        let texts = self.text.open(self.resources)?;
        if shards
            .iter()
            .chain(texts.iter().flat_map(Data::local_files))
            .any(|input| input.canonicalize().is_ok_and(|input| input == output))
        {
            return Err(Error::output(format!(
                "{}: is one of the inputs. Name another file",
                self.export.output.display()
            )));
        }
        Ok(())
    }
}

//! The `compare` job: several candidates beside one source.

use std::path::PathBuf;
use std::time::Instant;

use narrowcast_decoder::RunnableModel;
use narrowcast_engines::Engine;
use narrowcast_fidelity::{CompareReport, Stage, compare_candidates};
use narrowcast_text::Reader;

use super::TextOptions;
use super::input::{runnable, shards_in_order};
use super::rounding::Serving;
use super::session::RunOptions;
use crate::device::on_backend;
use crate::url::is_url;
use crate::{Error, Resources, Source};

/// Each takes its share of the memory, and its own pass through the layers.
const MAX_CANDIDATES: usize = 32;

/// What to compare.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CompareOptions {
    /// A folder or a Hub id.
    pub source: PathBuf,
    /// PEFT adapters to merge into the source, in order.
    pub adapters: Vec<PathBuf>,
    /// Folders or Hub ids.
    pub candidates: Vec<PathBuf>,
    /// The tokens.
    pub text: TextOptions,
    /// Round the input of each quantized matrix, as `engine` does on `gpu`. Defaults to true.
    pub activations: bool,
    /// Defaults to vLLM, or to SGLang for a checkpoint that only it reads.
    pub engine: Option<Engine>,
    /// A name from `capacity`'s list, or a TOML file. Defaults to an H100.
    pub gpu: Option<String>,
    /// Limits on what the job uses.
    pub resources: Resources,
}

impl CompareOptions {
    /// Options with every other field at its default.
    pub fn new(source: impl Into<PathBuf>, candidates: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        Self {
            source: source.into(),
            adapters: Vec::new(),
            candidates: candidates.into_iter().map(Into::into).collect(),
            text: TextOptions::default(),
            activations: true,
            engine: None,
            gpu: None,
            resources: Resources::default(),
        }
    }

    fn serving(&self) -> Serving<'_> {
        Serving { engine: self.engine, gpu: self.gpu.as_deref() }
    }

    fn check(&self) -> Result<(), Error> {
        let count = self.candidates.len();
        if !(1..=MAX_CANDIDATES).contains(&count) {
            return Err(Error::options(format!("there are {count} candidates. Give from 1 to {MAX_CANDIDATES}")));
        }
        if let Some(path) = self.candidates.iter().chain([&self.source]).find(|path| path.is_file() || is_url(path)) {
            let problem = "is no folder or Hub id. `narrowcast verify` takes files and servers";
            return Err(Error::input(path.display().to_string(), problem));
        }
        self.serving().cluster().map(drop)
    }
}

pub(crate) fn compare(options: &CompareOptions, progress: &(dyn Fn(Stage) + Sync)) -> Result<CompareReport, Error> {
    let started = Instant::now();
    options.check()?;
    let resources = &options.resources;
    let (workers, kernels) = resources.resolve()?;
    let run = RunOptions { text: &options.text, resources, kernels, progress };
    workers.install(|| {
        let mut sources = vec![Source::with_adapters(&options.source, &options.adapters, resources)?];
        for candidate in &options.candidates {
            sources.push(Source::open(candidate, resources)?);
        }
        let outcome = compare_opened(options, &run, &sources);
        let mut report = sources.iter().fold(outcome, |outcome, source| source.vouch_for(outcome))?;
        report.warnings.extend(sources.iter().flat_map(Source::warnings));
        report.seconds = started.elapsed().as_secs_f64();
        Ok(report)
    })
}

/// The source is the first of `sources`.
fn compare_opened(options: &CompareOptions, run: &RunOptions, sources: &[Source]) -> Result<CompareReport, Error> {
    let mut opened = sources.iter().map(Source::model).collect::<Result<Vec<_>, _>>()?;
    let mut warnings = Vec::new();
    for model in &mut opened {
        warnings.extend(model.use_trained_head()?);
    }
    let mut models = opened.iter().map(runnable).collect::<Result<Vec<_>, _>>()?;
    let (source, candidates) = models.split_first_mut().expect("there is a source");
    let mut served_as = Vec::new();
    for (candidate, path) in candidates.iter_mut().zip(&options.candidates) {
        let name = path.display().to_string();
        if !candidate.has_body_of(source) || candidate.architecture.outputs() != source.architecture.outputs() {
            let source_name = options.source.display();
            let problem =
                format!("has another family or other shapes than {source_name}. Compare a model with its own source");
            return Err(Error::input(name, problem));
        }
        let served = options.activations.then(|| options.serving().apply(candidate)).transpose();
        served_as.push(served.map_err(|error| error.reworded(format!("{name}: {error}")))?);
    }

    let reader = Reader::new(Some(&sources[0])).with_turns();
    let samples = run.choose_tokens(&[], &reader)?;
    let vocab = models[0].architecture.vocab;
    let (session, compute) =
        run.start(samples, models.iter().collect(), models.len(), vocab, reader.resident_bytes())?;
    let measure = || {
        on_backend!(compute, |backend| compare_candidates(
            &models[0],
            &models[1..],
            options.activations,
            backend,
            &session
        ))
    };
    let mut report = fetching_all(sources, &models, &measure)?;
    for (candidate, served) in report.candidates.iter_mut().zip(served_as) {
        candidate.served_as = served;
    }
    report.warnings.extend(warnings);
    Ok(report)
}

/// Does some work while every model's shards are downloaded.
fn fetching_all<T>(sources: &[Source], models: &[RunnableModel], work: &dyn Fn() -> T) -> T {
    let Some((source, others)) = sources.split_first() else { return work() };
    source.fetching(shards_in_order(&models[0]), None, || fetching_all(others, &models[1..], work))
}

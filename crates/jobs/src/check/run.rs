//! The check from end to end.

use std::path::PathBuf;

use narrowcast_checkpoint::{CONFIG, Checkpoint, Error as FileError, FAILED, GROUPED, MANIFEST, Store, UNVERIFIED};
use narrowcast_engines::{Cluster, Engine, Generation, Outline, Status, Verdict};
use narrowcast_plan::Recipe;
use narrowcast_weights::Model;
use narrowcast_writer::Manifest;

use super::{CheckReport, Problem, ProblemKind, integrity};
use crate::{Error, Resources, Source};

pub(crate) const FALSELY_TIED: &str = "config.json sets tie_word_embeddings, but lm_head differs from the embedding, and \
                                       a server may ignore it. Set it to false";

/// What to check, and for which engine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CheckOptions {
    /// A folder or a Hub id.
    pub checkpoint: PathBuf,
    /// The engine that must load it. Defaults to the one that its manifest names, or vLLM.
    pub engine: Option<Engine>,
    /// The GPU that must serve it. Defaults to the one that its manifest names, or an H100.
    pub gpu: Option<String>,
    /// The number of ranks. Defaults to `ep`, or to those of its rank files.
    pub tp: Option<usize>,
    /// How many ways they divide the experts.
    pub ep: Option<usize>,
    /// Leave the manifest's hashes unchecked.
    pub headers_only: bool,
    /// Files that were changed or added on purpose, such as `README.md`. Those are warnings.
    pub edited: Vec<String>,
    /// Limits on what the job uses.
    pub resources: Resources,
}

impl CheckOptions {
    /// Options with every other field at its default.
    pub fn new(checkpoint: impl Into<PathBuf>) -> Self {
        Self {
            checkpoint: checkpoint.into(),
            engine: None,
            gpu: None,
            tp: None,
            ep: None,
            headers_only: false,
            edited: Vec::new(),
            resources: Resources::default(),
        }
    }

    /// The sizes have the defaults and the limits that they have in a recipe.
    fn cluster(&self) -> Result<Cluster, Error> {
        let mut recipe = Recipe::default();
        recipe.gpu = self.gpu.clone();
        recipe.tp = self.tp;
        recipe.ep = self.ep;
        Ok(recipe.cluster()?)
    }
}

/// A problem is a report that has not `passed`, not an error.
pub(crate) fn check(options: &CheckOptions) -> Result<CheckReport, Error> {
    options.cluster()?;
    let (workers, _) = options.resources.resolve()?;
    let source = Source::open(&options.checkpoint, &options.resources)?;
    workers.install(|| check_opened(&source, options))
}

/// [`check`], for files that are already open.
pub(crate) fn check_opened(source: &Source, options: &CheckOptions) -> Result<CheckReport, Error> {
    let mut report = CheckReport::new(source.name(), options.engine);
    run_checks(source, options, options.cluster()?, &mut report)?;
    report.passed = report.problems.is_empty();
    Ok(report)
}

/// What the options' engine has against a model.
pub(crate) fn engine_problems(model: &Model, options: &CheckOptions) -> Result<Vec<Problem>, Error> {
    let mut report = CheckReport::new(model.checkpoint.store.name(), options.engine);
    check_engines(model, options.cluster()?, options, &mut report);
    Ok(report.problems)
}

fn run_checks(
    source: &Source,
    options: &CheckOptions,
    cluster: Cluster,
    report: &mut CheckReport,
) -> Result<(), Error> {
    let manifest = check_files(source, options, report)?;
    if let Some(message) = gate_failure(source, manifest.as_ref()) {
        report.problems.push(Problem::new(ProblemKind::Gate, message));
    }
    // A grouped layout has no config, and no engine has to load it.
    if report.engine.is_none() && source.files().contains_key(CONFIG) {
        report.engine = Some(manifest.as_ref().and_then(intended_engine).unwrap_or(Engine::DEFAULT));
    }
    match open_model(source)? {
        Ok(model) => {
            check_values(&model, options, report)?;
            let intended = manifest.as_ref().and_then(intended_generation).filter(|_| options.gpu.is_none());
            check_engines(
                &model,
                Cluster { generation: intended.unwrap_or(cluster.generation), ..cluster },
                options,
                report,
            );
        }
        // A missing or short file has been named already.
        Err(_) if report.problems.iter().any(|problem| problem.kind == ProblemKind::File) => {}
        Err(problem) => report.problems.push(problem),
    }
    Ok(source.check_unchanged()?)
}

/// The engine that the recipe names, or else the first that loads the checkpoint.
fn intended_engine(manifest: &Manifest) -> Option<Engine> {
    let first_usable = manifest.engines.iter().find(|verdict| verdict.status.is_usable());
    manifest.recipe.engine.or(first_usable.map(|verdict| verdict.engine))
}

fn intended_generation(manifest: &Manifest) -> Option<Generation> {
    manifest.engines.iter().find_map(|verdict| verdict.generation)
}

/// Gives the manifest, if there is one that can be read.
fn check_files(source: &Source, options: &CheckOptions, report: &mut CheckReport) -> Result<Option<Manifest>, Error> {
    if !source.files().contains_key(MANIFEST) {
        return Ok(None);
    }
    let manifest = match integrity::read_manifest(source)? {
        Ok(manifest) => manifest,
        Err(damaged) => {
            report.problems.push(damaged);
            return Ok(None);
        }
    };
    if !options.headers_only {
        for problem in integrity::compare(source, &manifest)?.into_iter().chain(integrity::check_statement(source)?) {
            match &problem.file {
                Some(file) if options.edited.contains(file) => {
                    report.warnings.push(format!("{file} is not as it was written"));
                }
                _ => report.problems.push(problem),
            }
        }
        report.hashed_files = Some(manifest.files.len() as u64);
    }
    Ok(Some(manifest))
}

/// Why the checkpoint has not passed the gate of the batch that made it, if it has not.
fn gate_failure(source: &Source, manifest: Option<&Manifest>) -> Option<String> {
    if source.files().contains_key(UNVERIFIED) {
        return Some(format!("{}: its batch has not verified it. Run that again", source.describe(UNVERIFIED)));
    }
    if manifest.is_some_and(Manifest::has_foreign_verdict) {
        return Some(format!(
            "{}: its verdict was given for other files than those it lists. Run its batch again",
            source.describe(MANIFEST)
        ));
    }
    if let Some(failure) = manifest.and_then(|found| found.verification.as_ref()?.failures.first()) {
        return Some(format!("it FAILED verification: {failure}"));
    }
    if source.files().contains_key(FAILED) {
        return Some(format!("{}: it, or its source, FAILED verification", source.describe(FAILED)));
    }
    None
}

/// The checks that read values, and only where they are on this machine.
fn check_values(model: &Model, options: &CheckOptions, report: &mut CheckReport) -> Result<(), Error> {
    if options.headers_only {
        return Ok(());
    }
    if !model.head_is_remote() && model.has_trained_head()? {
        report.problems.push(Problem::new(ProblemKind::Tensor, FALSELY_TIED));
    }
    if let Some(engine) = report.engine.filter(|engine| engine.is_server())
        && let Some([first, second]) = model.unequal_global_scales()?
    {
        let message = format!(
            "{engine} would load this wrongly, or not at all: it fuses {} with {}, which has another global scale. Quantize \
             the source again",
            first.spec.name, second.spec.name
        );
        report.problems.push(Problem::new(ProblemKind::Engine, message));
    }
    Ok(())
}

/// A checkpoint that contradicts itself is a problem. What is no checkpoint, or cannot be read, is an error.
fn open_model(source: &Source) -> Result<Result<Model<'_>, Problem>, Error> {
    let has = |file: &str| source.files().contains_key(file);
    let has_shards =
        source.files().keys().any(|file| file.ends_with(".safetensors") || file.ends_with(".safetensors.index.json"));
    let is_checkpoint = has(MANIFEST) || has(GROUPED) || (has(CONFIG) && has_shards);
    let checkpoint = match Checkpoint::open(source) {
        Err(error @ FileError::Invalid { .. }) if is_checkpoint => {
            return Ok(Err(Problem::new(ProblemKind::Tensor, error)));
        }
        checkpoint => checkpoint?,
    };
    Model::check_format(&checkpoint)?;
    Ok(Model::of(checkpoint).map_err(|error| Problem::new(ProblemKind::Tensor, error)))
}

fn check_engines(model: &Model, mut cluster: Cluster, options: &CheckOptions, report: &mut CheckReport) {
    let outline = Outline::audited(model);
    if let Some(parallel) = outline.rank_files().filter(|_| options.tp.is_none() && options.ep.is_none()) {
        cluster.parallel = parallel;
    }
    let verdict = |engine| {
        if model.checkpoint.layout.is_some() && outline.rank_files().is_none() {
            Verdict::on_grouped_layout(engine)
        } else {
            outline.verdict(engine, cluster)
        }
    };
    report.engines = Engine::ALL.map(verdict).into();
    for Verdict { engine, status, reasons, .. } in &report.engines {
        let is_required = report.engine == Some(*engine);
        let messages =
            |outcome: &'static str| reasons.iter().map(move |reason| format!("{engine} {outcome}: {reason}"));
        let problems = |outcome| messages(outcome).map(|message| Problem::new(ProblemKind::Engine, message));
        let misreads = "would load this wrongly, or not at all";
        match status {
            Status::Refused if is_required => report.problems.extend(problems("would not load this")),
            Status::Misreads if is_required => report.problems.extend(problems(misreads)),
            // Any engine that would answer wrongly without an error deserves a warning.
            Status::Misreads => report.warnings.extend(messages(misreads).next()),
            Status::Caveat | Status::Unverified if is_required => report.warnings.extend(messages("has a caveat")),
            _ => {}
        }
    }
}

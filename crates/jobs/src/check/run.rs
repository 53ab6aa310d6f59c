//! The check from end to end.

use std::path::PathBuf;

use crate::{Resources, Source};
use narrowcast_checkpoint::{CONFIG, Checkpoint, Error as FileError, FAILED, GROUPED, MANIFEST, Store, UNVERIFIED};
use narrowcast_engines::{Engine, Outline, Parallel, Status, Verdict};
use narrowcast_plan::Recipe;
use narrowcast_weights::Model;
use narrowcast_writer::Manifest;

use crate::Error;
use crate::check::{CheckReport, Problem, ProblemKind, integrity};

/// What to check, and for which engine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CheckOptions {
    /// A folder or a Hub id.
    pub checkpoint: PathBuf,
    /// The engine that must load it. Defaults to the one that its manifest names, or vLLM.
    pub engine: Option<Engine>,
    /// The number of ranks. Defaults to `ep`.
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
        let (engine, tp, ep, headers_only, edited, resources) = Default::default();
        Self { checkpoint: checkpoint.into(), engine, tp, ep, headers_only, edited, resources }
    }
}

/// A problem is a report that has not `passed`, not an error.
pub fn check(options: &CheckOptions) -> Result<CheckReport, Error> {
    let mut sizes = Recipe::default();
    sizes.tp = options.tp;
    sizes.ep = options.ep;
    let parallel = sizes.parallel()?;
    let (workers, _) = options.resources.resolve()?;
    let source = Source::open(&options.checkpoint)?;
    let mut report = CheckReport {
        version: 1,
        checkpoint: source.name().to_owned(),
        passed: false,
        problems: Vec::new(),
        hashed_files: None,
        engine: options.engine,
        engines: Vec::new(),
        warnings: Vec::new(),
    };
    workers.install(|| {
        let manifest = check_files(&source, options, &mut report)?;
        check_gate(&source, manifest.as_ref(), &mut report);
        let first_taker = |manifest: &Manifest| {
            manifest.engines.iter().find(|verdict| verdict.status.is_usable()).map(|verdict| verdict.engine)
        };
        let intended =
            manifest.and_then(|manifest| manifest.recipe.engine.or(first_taker(&manifest))).unwrap_or(Engine::DEFAULT);
        report.engine = report.engine.or(source.files().contains_key(CONFIG).then_some(intended));
        match open(&source)? {
            Ok(model) => {
                check_tie(&model, options, &mut report)?;
                judge(&model, parallel, &mut report);
            }
            // A missing or short file has been named already.
            Err(_) if report.problems.iter().any(|problem| problem.kind == ProblemKind::File) => {}
            Err(problem) => report.problems.push(problem),
        }
        Ok::<_, Error>(source.check_unchanged()?)
    })?;
    report.passed = report.problems.is_empty();
    Ok(report)
}

fn check_files(source: &Source, options: &CheckOptions, report: &mut CheckReport) -> Result<Option<Manifest>, Error> {
    let manifest = match source.files().contains_key(MANIFEST).then(|| integrity::read_manifest(source)).transpose()? {
        Some(Ok(manifest)) => manifest,
        damaged => {
            report.problems.extend(damaged.and_then(Result::err));
            return Ok(None);
        }
    };
    if !options.headers_only {
        let is_excused = |problem: &Problem| problem.file.as_ref().is_some_and(|file| options.edited.contains(file));
        let (excused, problems): (Vec<_>, Vec<_>) =
            integrity::compare(source, &manifest)?.into_iter().partition(is_excused);
        report.problems.extend(problems);
        report.warnings.extend(
            excused.into_iter().filter_map(|problem| Some(format!("{} is not as it was written", problem.file?))),
        );
        report.hashed_files = Some(manifest.files.len() as u64);
    }
    Ok(Some(manifest))
}

fn check_gate(source: &Source, manifest: Option<&Manifest>, report: &mut CheckReport) {
    let failure = manifest.and_then(|manifest| manifest.verification.as_ref()?.failures.first());
    let message = match failure {
        _ if source.files().contains_key(UNVERIFIED) => {
            format!("{}: its batch has not verified it. Run that again", source.describe(UNVERIFIED))
        }
        _ if manifest.is_some_and(Manifest::has_foreign_verdict) => {
            format!(
                "{}: its verdict was given for other files than those it lists. Run its batch again",
                source.describe(MANIFEST)
            )
        }
        Some(failure) => format!("it FAILED verification: {failure}"),
        None if source.files().contains_key(FAILED) => {
            format!("{}: it, or its source, FAILED verification", source.describe(FAILED))
        }
        None => return,
    };
    report.problems.push(Problem::new(ProblemKind::Gate, message));
}

/// The one check that reads values, and only where they are on this machine.
fn check_tie(model: &Model, options: &CheckOptions, report: &mut CheckReport) -> Result<(), Error> {
    if !options.headers_only && !model.head_is_remote() && model.has_trained_head()? {
        let message = "config.json sets tie_word_embeddings, but lm_head differs from the embedding, and a server may ignore it. Set it to false";
        report.problems.push(Problem::new(ProblemKind::Tensor, message));
    }
    Ok(())
}

/// A checkpoint that contradicts itself is a problem. What is no checkpoint, or cannot be read, is an error.
fn open(source: &Source) -> Result<Result<Model<'_>, Problem>, Error> {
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

fn judge(model: &Model, parallel: Parallel, report: &mut CheckReport) {
    let outline = Outline::audited(model);
    let verdict = |engine| {
        if model.checkpoint.layout.is_some() {
            Verdict::on_grouped_layout(engine)
        } else {
            outline.verdict(engine, parallel)
        }
    };
    report.engines = Engine::ALL.map(verdict).into();
    for Verdict { engine, status, reasons, .. } in &report.engines {
        let said = |outcome: &str| Vec::from_iter(reasons.iter().map(|reason| format!("{engine} {outcome}: {reason}")));
        let problems = |outcome| said(outcome).into_iter().map(|message| Problem::new(ProblemKind::Engine, message));
        match (status, report.engine == Some(*engine)) {
            (Status::Refused, true) => report.problems.extend(problems("would not load this")),
            (Status::Misreads, true) => report.problems.extend(problems("would load this wrongly, or not at all")),
            (Status::Misreads, false) => {
                report.warnings.extend(said("would load this wrongly, or not at all").into_iter().take(1))
            }
            (Status::Caveat | Status::Unverified, true) => report.warnings.extend(said("has a caveat")),
            _ => {}
        }
    }
}

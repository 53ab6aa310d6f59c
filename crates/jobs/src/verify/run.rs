//! The verification from end to end.

use std::path::Path;
use std::time::Instant;

use narrowcast_checkpoint::Store;
use narrowcast_decoder::RunnableModel;
use narrowcast_fidelity::gate::{self, Previous};
use narrowcast_fidelity::{Check, Comparison, Failure, MeasurementCache, Saved, Stage, VerifyReport, compare};
use narrowcast_text::Reader;
use narrowcast_weights::Model;

use super::input::{Input, runnable, shards_in_order};
use super::session::RunOptions;
use super::{VerifyOptions, audit, base, record};
use crate::check::FALSELY_TIED;
use crate::device::on_backend;
use crate::{Error, Source, program};

/// The source's index in each pair, and the candidate's.
const SOURCE: usize = 0;
const CANDIDATE: usize = 1;

/// What a batch keeps from one verification to the next.
#[derive(Clone, Copy)]
pub struct Reuse<'a> {
    /// The source's side, saved with the same text.
    pub reference: &'a Path,
    pub measurements: &'a MeasurementCache,
}

/// Compares a candidate with its source. A missed limit is a report that has not `passed`, not an error.
pub fn verify_reusing(
    options: &VerifyOptions,
    reuse: Option<Reuse>,
    progress: &(dyn Fn(Stage) + Sync),
) -> Result<VerifyReport, Error> {
    let started = Instant::now();
    options.thresholds()?;
    options.serving().cluster()?;
    let (workers, kernels) = options.resources.resolve()?;
    let run = RunOptions { text: &options.text, resources: &options.resources, kernels, progress };
    workers.install(|| {
        let recording = options.record.then(|| record::begin(options)).transpose()?;
        let inputs = [Input::open_source(options)?, Input::open_candidate(options)?];
        if let Some((recording, candidate)) = recording.as_ref().zip(inputs[CANDIDATE].source()) {
            candidate.known_hashes.add_folder(&candidate.root, recording.submission.files());
        }
        let named_base = open_named_base(options)?;
        let checkpoints = || inputs.iter().filter_map(Input::source).chain(&named_base);
        let outcome = compare_inputs(options, &run, &inputs, named_base.as_ref(), reuse);
        let mut report = checkpoints().fold(outcome, |outcome, source| source.vouch_for(outcome))?;
        report.warnings.extend(checkpoints().flat_map(Source::warnings));
        if let Some(recording) = recording {
            record::conclude(recording, options, &mut report)?;
        }
        report.seconds = started.elapsed().as_secs_f64();
        Ok(report)
    })
}

fn open_named_base(options: &VerifyOptions) -> Result<Option<Source>, Error> {
    options.base.as_deref().map(|base| Source::with_adapters(base, &[], &options.resources)).transpose()
}

/// Refuses what a verification would refuse of its source, text and limits, and reads no tensor.
pub fn check_verifiable(options: &VerifyOptions) -> Result<(), Error> {
    options.thresholds()?;
    options.serving().cluster()?;
    let (workers, kernels) = options.resources.resolve()?;
    let run = RunOptions { text: &options.text, resources: &options.resources, kernels, progress: &|_| {} };
    workers.install(|| {
        let source = Source::with_adapters(&options.source, &options.adapters, &options.resources)?;
        let model = source.model()?;
        let runnable_source = runnable(&model)?;
        let named_base = open_named_base(options)?;
        let base = base::open(Some(&source), named_base.as_ref())?;
        let runnable_base = base.as_ref().map(runnable).transpose()?;
        base::check(Some(&runnable_source), runnable_base.as_ref())?;
        let reader = Reader::new(Some(&source)).with_turns();
        let samples = run.choose_tokens(&[], &reader)?;
        options.check_has_turns(&samples)?;
        let running = Comparison::most_running(base.is_some());
        let (session, _) = run.start(
            samples,
            vec![&runnable_source],
            running,
            runnable_source.architecture.vocab,
            reader.resident_bytes(),
        )?;
        let previous = options.previous.as_deref().map(Previous::read).transpose()?;
        Ok(previous.map_or(Ok(()), |previous| previous.check_covers(&session))?)
    })
}

fn compare_inputs(
    options: &VerifyOptions,
    run: &RunOptions,
    inputs: &[Input; 2],
    named_base: Option<&Source>,
    reuse: Option<Reuse>,
) -> Result<VerifyReport, Error> {
    let mut opened = both(inputs.each_ref().map(|input| input.source().map(Source::model).transpose()))?;
    let [source_untied, candidate_untied] =
        both(opened.each_mut().map(|model| model.as_mut().map_or(Ok(None), Model::use_trained_head)))?;
    // The baseline then rounds the embedding and the head apart, as the candidate has them.
    if let [Some(source), Some(candidate)] = &mut opened
        && source.is_tied()
        && !candidate.is_tied()
        && candidate.has_quantized_vocabulary()
    {
        source.untie();
    }
    let mut models = both(opened.each_ref().map(|model| model.as_ref().map(runnable).transpose()))?;
    let rounded = models[CANDIDATE].as_mut().filter(|_| options.activations);
    let served_as = rounded.map(|candidate| options.serving().apply(candidate)).transpose()?;
    let models = models.each_ref().map(Option::as_ref);
    let vocab = check_comparable(options, inputs, models)?;
    let base_model = base::open(inputs[SOURCE].source(), named_base)?;
    let base = base_model.as_ref().map(runnable).transpose()?;
    base::check(models[SOURCE], base.as_ref())?;
    let previous = options.previous.as_deref().map(Previous::read).transpose()?;
    // A server rounds as it does, and is held to what its checkpoint was found to give.
    let server = inputs[CANDIDATE].server();
    if let Some(previous) = previous.as_ref().filter(|_| server.is_none()) {
        previous.check_served_as(served_as.as_deref())?;
    }

    let reader = reader_of(inputs);
    let files: Vec<_> = inputs.iter().filter_map(Input::saved).collect();
    let samples = run.choose_tokens(&files, &reader)?;
    options.check_has_turns(&samples)?;
    // The source runs after all if the reference cannot borrow the candidate's head, or a template has written another
    // day's date into it.
    let saved = reuse.map(|kept| Saved::open(kept.reference)).transpose()?;
    let saved = saved.filter(|saved| saved.content().1.iter().eq(samples.iter().flat_map(|sample| &sample.sequences)));
    let saved = saved.filter(|saved| saved.check_head(models[CANDIDATE], run.kernels).is_ok());

    let mut resident_bytes = reader.resident_bytes();
    let mut predictions = None;
    if let Some(server) = server {
        samples.iter().try_for_each(|sample| sample.check_ids(vocab))?;
        let sequences: Vec<_> = samples.iter().flat_map(|sample| &sample.sequences).collect();
        let answers = server.predict(&sequences, vocab, &options.resources.stop, run.progress)?;
        resident_bytes += server.resident_bytes(answers.len(), vocab);
        predictions = Some(answers);
    }

    let comparison = Comparison {
        names: [&options.source, &options.candidate].map(|path| path.display().to_string()),
        models,
        stand_ins: [saved.as_ref().or(inputs[SOURCE].saved()), inputs[CANDIDATE].saved()],
        server: predictions.as_deref(),
        cache: reuse.map(|kept| kept.measurements),
        base: base.as_ref(),
        vocab,
        thresholds: options.thresholds()?,
        previous: previous.as_ref(),
        rounds_inputs: options.activations,
        reader: &reader,
    };
    let open_models = models.into_iter().flatten().chain(&base).collect();
    let (session, compute) = run.start(samples, open_models, comparison.running(), vocab, resident_bytes)?;
    let measure = || {
        inputs[SOURCE].saved().map_or(Ok(()), |saved| saved.check_head(models[CANDIDATE], run.kernels))?;
        Ok::<_, Error>(on_backend!(compute, |backend| compare(&comparison, backend, &session))?)
    };
    let mut report = fetching(inputs[SOURCE].source(), models[SOURCE], || {
        fetching(inputs[CANDIDATE].source(), models[CANDIDATE], || fetching(named_base, base.as_ref(), measure))
    })?;

    let identify = |side: usize| inputs[side].identify(opened[side].as_ref(), &options.resources.stop);
    report.judged_source = identify(SOURCE)?;
    report.judged_candidate = identify(CANDIDATE)?;
    report.program = program::description();
    report.served_as = served_as;
    report.warnings.extend(source_untied);
    if candidate_untied.is_some() {
        report.failures.push(Failure::new(Check::Config, FALSELY_TIED));
    }
    if let Some(candidate) = inputs[CANDIDATE].source() {
        audit::add_findings(options, opened[SOURCE].as_ref(), candidate, &mut report)?;
    }
    gate::decide(&mut report);
    Ok(report)
}

/// Reads with the source's tokenizer, unless only the candidate has one.
fn reader_of(inputs: &[Input; 2]) -> Reader<'_> {
    let [source, candidate] =
        inputs.each_ref().map(|input| Reader::new(input.source().map(|source| source as &dyn Store)));
    let only_candidate_has_one = source.tokenizer_bytes().is_none() && candidate.tokenizer_bytes().is_some();
    if inputs[SOURCE].source().is_none() || only_candidate_has_one { candidate } else { source }.with_turns()
}

/// Does some work while a model's shards are downloaded or hashed.
fn fetching<T>(source: Option<&Source>, model: Option<&RunnableModel>, work: impl FnOnce() -> T) -> T {
    match source.zip(model) {
        Some((source, model)) => {
            let shards = shards_in_order(model);
            source.hashing(&shards, || source.fetching(shards.clone(), None, work))
        }
        None => work(),
    }
}

fn both<T, E>([first, second]: [Result<T, E>; 2]) -> Result<[T; 2], E> {
    Ok([first?, second?])
}

/// Gives the size of the vocabulary.
fn check_comparable(
    options: &VerifyOptions,
    inputs: &[Input; 2],
    models: [Option<&RunnableModel>; 2],
) -> Result<usize, Error> {
    let refuse = |problem: String| Err(Error::input(options.candidate.display().to_string(), problem));
    if let Some(Saved::Reference(_)) = inputs[CANDIDATE].saved() {
        return refuse("is a saved reference, which stands for the source. Name it first".into());
    }
    let vocab_of =
        |side: usize| models[side].map(|model| model.architecture.outputs()).or(inputs[side].saved().map(Saved::vocab));
    let [source_vocab, vocab] = [SOURCE, CANDIDATE].map(|side| vocab_of(side).unwrap_or(0));
    if inputs[CANDIDATE].server().is_some() {
        if models[SOURCE].is_some_and(|source| source.model.has_other_head()) {
            return refuse("is a server, which can be compared only with a model that predicts tokens".into());
        }
        return Ok(source_vocab);
    }
    let source = options.source.display();
    if source_vocab != vocab {
        return refuse(format!(
            "has a vocabulary of {vocab}, and {source} one of {source_vocab}. Compare a model with its own source"
        ));
    }
    match models {
        [Some(first), Some(second)] if !first.has_body_of(second) => {
            refuse(format!("has another family or other shapes than {source}. Compare a model with its own source"))
        }
        [Some(model), _] | [_, Some(model)] => Ok(model.architecture.vocab),
        [None, None] => Ok(vocab),
    }
}

//! The verification from end to end.

use std::path::Path;
use std::time::Instant;

use narrowcast_checkpoint::Store;
use narrowcast_decoder::RunnableModel;
use narrowcast_fidelity::{Comparison, Saved, Side, Stage, VerifyReport, choose_tokens, compare, gate};
use narrowcast_text::Reader;
use narrowcast_weights::Model;

use super::VerifyOptions;
use super::input::{Input, runnable, shards_in_order};
use super::session::RunOptions;
use crate::device::on_backend;
use crate::{Error, Source};

/// The source's index in each pair, and the candidate's.
const SOURCE: usize = 0;
const CANDIDATE: usize = 1;

/// Compares a candidate with its source. With a `reference` that was saved with the same text, the source's logits come
/// from that. A missed limit is a report that has not `passed`, not an error.
pub fn verify_reusing(
    options: &VerifyOptions,
    reference: Option<&Path>,
    progress: &(dyn Fn(Stage) + Sync),
) -> Result<VerifyReport, Error> {
    let started = Instant::now();
    options.thresholds()?;
    options.serving().cluster()?;
    let (workers, kernels) = options.resources.resolve()?;
    let run = RunOptions { text: &options.text, resources: &options.resources, kernels, progress };
    workers.install(|| {
        let inputs = [Input::open(&options.source)?, Input::open(&options.candidate)?];
        let checkpoints = || inputs.iter().filter_map(Input::source);
        let outcome = compare_inputs(options, &run, &inputs, reference);
        let mut report = checkpoints().fold(outcome, |outcome, source| source.vouch_for(outcome))?;
        report.warnings.extend(checkpoints().filter_map(Source::warning));
        report.seconds = started.elapsed().as_secs_f64();
        Ok(report)
    })
}

/// Refuses what a verification would refuse of its source, text and limits, and reads no tensor.
pub fn check_verifiable(options: &VerifyOptions) -> Result<(), Error> {
    options.thresholds()?;
    options.serving().cluster()?;
    let (workers, kernels) = options.resources.resolve()?;
    let run = RunOptions { text: &options.text, resources: &options.resources, kernels, progress: &|_| {} };
    workers.install(|| {
        let source = Source::open(&options.source)?;
        let model = Model::open(&source)?;
        run.start_alone(&runnable(&model)?, &Reader::new(Some(&source))).map(drop)
    })
}

fn compare_inputs(
    options: &VerifyOptions,
    run: &RunOptions,
    inputs: &[Input; 2],
    reference: Option<&Path>,
) -> Result<VerifyReport, Error> {
    let mut opened = both(inputs.each_ref().map(|input| input.source().map(|source| Model::open(source)).transpose()))?;
    let [source_untied, candidate_untied] =
        both(opened.each_mut().map(|model| model.as_mut().map_or(Ok(None), Model::use_trained_head)))?;
    let mut models = both(opened.each_ref().map(|model| model.as_ref().map(runnable).transpose()))?;
    let rounded = models[CANDIDATE].as_mut().filter(|_| options.activations);
    let served_as = rounded.map(|candidate| options.serving().apply(candidate)).transpose()?;
    let models = models.each_ref().map(Option::as_ref);
    let vocab = check_comparable(options, inputs, models)?;

    let readers = inputs.each_ref().map(|input| Reader::new(input.source().map(|source| source as &dyn Store)));
    let has_tokenizer = |side: usize| readers[side].tokenizer_bytes().is_some();
    let borrows_tokenizer = models[SOURCE].is_none() || (!has_tokenizer(SOURCE) && has_tokenizer(CANDIDATE));
    let reader = &readers[if borrows_tokenizer { CANDIDATE } else { SOURCE }];
    let files: Vec<_> = inputs.iter().filter_map(Input::saved).collect();
    let mut sample = choose_tokens(&files, options.text.file.as_deref(), options.text.selection()?, reader)?;

    // A reference that cannot borrow the candidate's head is of no use, and the source runs after all.
    let reference = reference.map(Saved::open).transpose()?;
    let reference = reference.filter(|saved| saved.check_head(models[CANDIDATE], run.kernels).is_ok());
    if let Some(saved) = &reference {
        // A chat template may have written today's date into the text.
        sample.sequences = saved.content().1.to_vec();
    }
    let stand_ins = [reference.as_ref().or(inputs[SOURCE].saved()), inputs[CANDIDATE].saved()];
    let running = [SOURCE, CANDIDATE].map(|side| models[side].filter(|_| stand_ins[side].is_none()));
    let (session, compute) = run.start(sample, running.into_iter().flatten().collect(), vocab, reader)?;

    let comparison = Comparison {
        names: [&options.source, &options.candidate].map(|path| path.display().to_string()),
        models,
        vocab,
        thresholds: options.thresholds()?,
        rounds_inputs: options.activations,
        reader,
    };
    let measure = || {
        inputs[SOURCE].saved().map_or(Ok(()), |saved| saved.check_head(models[CANDIDATE], run.kernels))?;
        on_backend!(compute, |backend| {
            let sides = [SOURCE, CANDIDATE].map(|side| match running[side] {
                Some(model) => Side::of_model(backend, &session, model, side == CANDIDATE && options.activations),
                None => Side::File(stand_ins[side].expect("what does not run has a file that stands in")),
            });
            Ok(compare(&comparison, backend, &session, &sides)?)
        })
    };
    let fetching =
        |side: usize, work: &dyn Fn() -> Result<VerifyReport, Error>| match inputs[side].source().zip(models[side]) {
            Some((source, model)) => source.fetching(shards_in_order(model), None, work),
            None => work(),
        };
    let mut report = fetching(SOURCE, &|| fetching(CANDIDATE, &measure))?;

    if let [Some(source), Some(candidate)] = models {
        gate::compare_configs([source, candidate], &mut report);
        gate::compare_tokenizers([source, candidate], &readers, &mut report);
    }
    report.served_as = served_as;
    report.warnings.extend(source_untied);
    report.failures.extend(candidate_untied.map(|_| gate::untied_head_failure()));
    gate::decide(models[CANDIDATE], &mut report);
    Ok(report)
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
        |side: usize| models[side].map(|model| model.architecture.vocab).or(inputs[side].saved().map(Saved::vocab));
    let [source_vocab, vocab] = [SOURCE, CANDIDATE].map(|side| vocab_of(side).unwrap_or(0));
    let source = options.source.display();
    if source_vocab != vocab {
        return refuse(format!(
            "has a vocabulary of {vocab}, and {source} one of {source_vocab}. Compare a model with its own source"
        ));
    }
    match models {
        [Some(first), Some(second)] if !first.is_comparable_to(second) => {
            refuse(format!("has another family or other shapes than {source}. Compare a model with its own source"))
        }
        _ => Ok(vocab),
    }
}

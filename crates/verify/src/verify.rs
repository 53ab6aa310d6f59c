//! The verification from end to end.

use std::path::Path;
use std::time::Instant;

use narrowcast_checkpoint::Store;
use narrowcast_codec::Kernels;
use narrowcast_compute::{Backend, LogitSums, Matrix, tiles};
use narrowcast_job::{Source, on_backend};
use narrowcast_model::{Description, HEAD_TILE};
use narrowcast_text::Reader;
use narrowcast_weights::Model;

use crate::figures::{self, Tokens};
use crate::files::Saved;
use crate::run::Run;
use crate::session::{Session, Setup, describe, shards_in_order};
use crate::side::{Input, Side, choose_tokens};
use crate::tensors::{self, Comparison};
use crate::{Error, Stage, VerifyOptions, VerifyReport, gate};

/// Compares a candidate with its source. A missed limit is a report that has not `passed`, not an error.
pub fn verify(options: &VerifyOptions, progress: &(dyn Fn(Stage) + Sync)) -> Result<VerifyReport, Error> {
    verify_reusing(options, None, progress)
}

/// [`verify`] of two checkpoints, with the source's logits from a reference that was saved with the same text.
pub fn verify_reusing(
    options: &VerifyOptions,
    reference: Option<&Path>,
    progress: &(dyn Fn(Stage) + Sync),
) -> Result<VerifyReport, Error> {
    let started = Instant::now();
    gate::check_limits(options)?;
    let (workers, kernels) = options.resources.resolve()?;
    let mut report = workers.install(|| open_and_compare(options, reference, kernels, progress))?;
    report.seconds = started.elapsed().as_secs_f64();
    Ok(report)
}

fn open_and_compare(
    options: &VerifyOptions,
    reference: Option<&Path>,
    kernels: Kernels,
    progress: &(dyn Fn(Stage) + Sync),
) -> Result<VerifyReport, Error> {
    let inputs = [Input::open(&options.source)?, Input::open(&options.candidate)?];
    let outcome = compare_inputs(options, &inputs, reference, kernels, progress);
    let mut report =
        inputs.iter().filter_map(Input::source).fold(outcome, |outcome, source| source.vouch_for(outcome))?;
    report.warnings.extend(inputs.iter().filter_map(Input::source).filter_map(Source::warning));
    Ok(report)
}

fn compare_inputs(
    options: &VerifyOptions,
    inputs: &[Input; 2],
    reference: Option<&Path>,
    kernels: Kernels,
    progress: &(dyn Fn(Stage) + Sync),
) -> Result<VerifyReport, Error> {
    let mut models = both(inputs.each_ref().map(|input| input.source().map(|source| Model::open(source)).transpose()))?;
    let [source_untied, candidate_untied] =
        both(models.each_mut().map(|model| model.as_mut().map_or(Ok(None), Model::use_trained_head)))?;
    let descriptions = both(models.each_ref().map(|model| model.as_ref().map(describe).transpose()))?;
    let descriptions = descriptions.each_ref().map(Option::as_ref);
    let vocab = check_comparable(options, inputs, descriptions)?;

    let readers = inputs.each_ref().map(|input| Reader::new(input.source().map(|source| source as &dyn Store)));
    let borrows_tokenizer =
        models[0].is_none() || (readers[0].tokenizer_bytes().is_none() && readers[1].tokenizer_bytes().is_some());
    let reader = &readers[usize::from(borrows_tokenizer)];
    let mut sample = choose_tokens(&Vec::from_iter(inputs.iter().filter_map(Input::saved)), &options.text, reader)?;
    // One that cannot borrow the candidate's head is of no use, and the source runs after all.
    let reference = reference.map(Input::open).transpose()?;
    let reference =
        reference.filter(|input| input.saved().is_some_and(|saved| saved.check_head(descriptions[1], kernels).is_ok()));
    if let Some(saved) = reference.as_ref().and_then(Input::saved) {
        // A chat template may have written today's date into the text.
        sample.sequences = saved.content().1.to_vec();
    }
    let (given, running) = match &reference {
        Some(reference) => ([reference, &inputs[1]], [None, descriptions[1]]),
        None => (inputs.each_ref(), descriptions),
    };
    let (models, text, resources) = (running.into_iter().flatten().collect(), &options.text, &options.resources);
    let session = Session::new(sample, Setup { models, vocab, reader, text, resources, kernels, progress })?;

    let fetching = |side: usize, work: &dyn Fn() -> Result<VerifyReport, Error>| match inputs[side]
        .source()
        .zip(descriptions[side])
    {
        Some((source, description)) => source.fetching(shards_in_order(description), None, work),
        None => work(),
    };
    let mut report = fetching(0, &|| {
        fetching(1, &|| {
            inputs[0].saved().map_or(Ok(()), |saved| saved.check_head(descriptions[1], kernels))?;
            on_backend!(session.compute, |backend| {
                let sides = [0, 1].map(|side| {
                    Side::new(backend, &session, given[side], running[side], side == 1 && options.activations)
                });
                compare(options, backend, &session, &sides, descriptions, vocab, reader)
            })
        })
    })?;
    if let [Some(source), Some(candidate)] = descriptions {
        gate::compare_configs([source, candidate], &mut report);
        gate::compare_tokenizers([source, candidate], &readers, &mut report);
    }
    report.warnings.extend(source_untied);
    report.failures.extend(candidate_untied.map(|_| gate::false_tie()));
    gate::decide(descriptions[1], &mut report);
    Ok(report)
}

fn both<T, E>([first, second]: [Result<T, E>; 2]) -> Result<[T; 2], E> {
    Ok([first?, second?])
}

/// Gives the size of the vocabulary.
fn check_comparable(
    options: &VerifyOptions,
    inputs: &[Input; 2],
    descriptions: [Option<&Description>; 2],
) -> Result<usize, Error> {
    let refuse = |problem: String| Err(Error::input(options.candidate.display().to_string(), problem));
    if let Some(Saved::Reference(_)) = inputs[1].saved() {
        return refuse("is a saved reference, which stands for the source. Name it first".into());
    }
    let vocab = |side: usize| {
        descriptions[side].map(|model| model.architecture.vocab).or(inputs[side].saved().map(Saved::vocab))
    };
    let ([source_vocab, vocab], source) = ([0, 1].map(|side| vocab(side).unwrap_or(0)), options.source.display());
    if source_vocab != vocab {
        return refuse(format!(
            "has a vocabulary of {vocab}, and {source} one of {source_vocab}. Compare a model with its own source"
        ));
    }
    match descriptions {
        [Some(first), Some(second)] if !first.architecture.has_shapes_of(second.architecture) => {
            refuse(format!("has another family or other shapes than {source}. Compare a model with its own source"))
        }
        _ => Ok(vocab),
    }
}

fn compare<B: Backend>(
    options: &VerifyOptions,
    backend: &B,
    session: &Session,
    sides: &[Side<B>; 2],
    descriptions: [Option<&Description>; 2],
    vocab: usize,
    reader: &Reader,
) -> Result<VerifyReport, Error> {
    let decoders: Vec<_> = sides.iter().filter_map(Side::decoder).collect();
    let mut comparison = match descriptions {
        [Some(source), Some(candidate)] => {
            Some(Comparison::new([source, candidate], options.max_tensor_error, session.kernels))
        }
        _ => None,
    };
    let (mut run, mut layers) = (Run::start(backend, session, &decoders)?, Vec::new());
    for layer in 0..run.layers() {
        // While the layer is in the page cache for the decoder anyway.
        comparison.as_mut().map_or(Ok(()), |comparison| comparison.through(layer))?;
        layers.extend(run.layer(layer)?);
    }
    let mut sums = Vec::with_capacity(session.ids.len());
    run.finish(|tokens, states| {
        sums.extend(compare_tokens(backend, session, sides, [tokens, 0..vocab], states)?);
        Ok(())
    })?;
    comparison.as_mut().map_or(Ok(()), |comparison| comparison.through(usize::MAX))?;
    if sums.iter().any(|token| !token.mass[0].is_finite()) {
        return Err(match sides[0].decoder() {
            Some(source) => tensors::not_finite(source.description, session.kernels),
            None => Error::input(options.source.display().to_string(), "gives NaN or infinite logits. Save it again"),
        });
    }

    let (tokens, candidate) = (Tokens::new(session, sums), sides[1].decoder());
    let description = candidate.map(|decoder| decoder.description);
    let (tensors, failures, warnings) = comparison.map(Comparison::finish).unwrap_or_default();
    let ([mean_kl, kl_standard_error], [source_perplexity, perplexity]) = (tokens.mean(), tokens.perplexities());
    let has_experts = decoders.iter().any(|decoder| decoder.description.architecture.experts.is_some());
    Ok(VerifyReport {
        version: 1,
        source: options.source.display().to_string(),
        candidate: options.candidate.display().to_string(),
        passed: false,
        failures,
        limits: gate::limits(options, description, tokens.source_confidence(), has_experts),
        text: session.text_report(),
        mean_kl,
        kl_standard_error,
        kl_percentiles: tokens.percentiles(),
        kl_histogram: tokens.histogram(),
        top1: tokens.top1(),
        perplexity,
        source_perplexity,
        routing_changed: figures::routing_changed(&layers),
        layers,
        worst_tokens: tokens.worst(reader),
        unavailable: figures::unavailable(tensors.is_some(), decoders.len() == 2, candidate.is_some()),
        tensors,
        unused_tensors: candidate.map(figures::unused).unwrap_or_default(),
        activations: description.filter(|_| options.activations).map(figures::rounded_inputs),
        warnings: [session.sample.warnings.clone(), warnings].concat(),
        device: session.compute.report.clone(),
        memory_bytes: session.schedule.peak_bytes as u64,
        spilled: session.schedule.spills,
        seconds: 0.0,
    })
}

/// Sums up some tokens over the whole vocabulary, a tile at a time.
fn compare_tokens<B: Backend>(
    backend: &B,
    session: &Session,
    sides: &[Side<B>; 2],
    [tokens, vocabulary]: [std::ops::Range<usize>; 2],
    computed: Vec<Matrix<B>>,
) -> Result<Vec<LogitSums>, Error> {
    let mut computed = computed.into_iter();
    let states = both(sides.each_ref().map(|side| side.states(backend, session, tokens.clone(), &mut computed)))?;
    let mut sums: Vec<LogitSums> = Vec::new();
    for tile in tiles(vocabulary, HEAD_TILE[1]) {
        let logits = |side: usize| {
            sides[side].logits(
                backend,
                session,
                [tokens.clone(), tile.clone()],
                states[side].as_ref(),
                &sides[1 - side],
            )
        };
        let targets = tokens.clone().map(|token| (session.next_id(token)? as usize).checked_sub(tile.start));
        let found = backend.compare_logits([logits(0)?.view(), logits(1)?.view()], &Vec::from_iter(targets))?;
        LogitSums::extend(&mut sums, found, tile.start);
    }
    Ok(sums)
}

/// Refuses what [`verify`] would refuse of its source, text and limits, and reads no tensor.
pub fn check_verifiable(options: &VerifyOptions) -> Result<(), Error> {
    gate::check_limits(options)?;
    let (workers, kernels) = options.resources.resolve()?;
    workers.install(|| {
        let source = Source::open(&options.source)?;
        let model = Model::open(&source)?;
        let (description, reader) = (describe(&model)?, Reader::new(Some(&source)));
        let (text, resources, vocab) = (&options.text, &options.resources, description.architecture.vocab);
        let setup =
            Setup { models: vec![&description], vocab, reader: &reader, text, resources, kernels, progress: &|_| {} };
        Session::new(text.read(&reader)?, setup).map(drop)
    })
}

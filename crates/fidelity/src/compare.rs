//! Runs both sides on the same tokens, and gathers the figures.

use std::ops::Range;

use narrowcast_compute::{Backend, LogitSums, Matrix, tiles};
use narrowcast_decoder::{HEAD_TILE, RunnableModel};
use narrowcast_text::Reader;

use crate::figures::{self, Tokens};
use crate::gate::{self, Thresholds};
use crate::run::Run;
use crate::tensors::{self, TensorComparison};
use crate::{Error, Session, Side, VerifyReport};

/// What is compared. Each pair is of the source, then of the candidate.
pub struct Comparison<'a> {
    /// As the user named them.
    pub names: [String; 2],
    /// The checkpoints, even where a saved reference gives the source's logits.
    pub models: [Option<&'a RunnableModel<'a>>; 2],
    /// The size of their vocabulary.
    pub vocab: usize,
    /// The user's limits.
    pub thresholds: Thresholds,
    /// Whether the candidate's side rounds its inputs.
    pub rounds_inputs: bool,
    /// Turns ids into text.
    pub reader: &'a Reader<'a>,
}

/// A report that the [`gate`] has yet to decide.
pub fn compare<B: Backend>(
    comparison: &Comparison,
    backend: &B,
    session: &Session,
    sides: &[Side<B>; 2],
) -> Result<VerifyReport, Error> {
    let Comparison { ref names, models, vocab, thresholds, rounds_inputs, reader } = *comparison;
    let decoders: Vec<_> = sides.iter().filter_map(Side::decoder).collect();
    let mut weights = match models {
        [Some(source), Some(candidate)] => {
            Some(TensorComparison::new([source, candidate], thresholds.max_tensor_error, session.kernels))
        }
        _ => None,
    };
    let mut run = Run::start(backend, session, &decoders)?;
    let mut layers = Vec::new();
    for layer in 0..run.layers() {
        // While the layer is in the page cache for the decoder anyway.
        weights.as_mut().map_or(Ok(()), |weights| weights.through(layer))?;
        layers.extend(run.layer(layer)?);
    }
    let mut sums = Vec::with_capacity(session.ids.len());
    run.finish(|tokens, states| {
        sums.extend(compare_tokens(backend, session, sides, [tokens, 0..vocab], states)?);
        Ok(())
    })?;
    weights.as_mut().map_or(Ok(()), |weights| weights.through(usize::MAX))?;
    if sums.iter().any(|token| !token.mass[0].is_finite()) {
        return Err(match sides[0].decoder() {
            Some(source) => tensors::not_finite(source.runnable, session.kernels),
            None => Error::input(names[0].clone(), "gives NaN or infinite logits. Save it again"),
        });
    }

    let tokens = Tokens::new(session, sums);
    let candidate = sides[1].decoder();
    let runnable = candidate.map(|decoder| decoder.runnable);
    let (tensors, failures, warnings) = weights.map(TensorComparison::finish).unwrap_or_default();
    let [mean_kl, kl_standard_error] = tokens.mean();
    let [source_perplexity, perplexity] = tokens.perplexities();
    let has_experts = decoders.iter().any(|decoder| decoder.runnable.architecture.experts().is_some());
    Ok(VerifyReport {
        version: 1,
        source: names[0].clone(),
        candidate: names[1].clone(),
        passed: false,
        failures,
        limits: gate::limits(thresholds, runnable, tokens.source_confidence(), has_experts),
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
        activations: runnable.filter(|_| rounds_inputs).map(figures::rounded_inputs),
        warnings: [session.sample.warnings.clone(), warnings].concat(),
        device: session.device.clone(),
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
    [tokens, vocabulary]: [Range<usize>; 2],
    computed: Vec<Matrix<B>>,
) -> Result<Vec<LogitSums>, Error> {
    let mut computed = computed.into_iter();
    let mut states_of = |side: &Side<B>| side.states(backend, session, tokens.clone(), &mut computed);
    let states = [states_of(&sides[0])?, states_of(&sides[1])?];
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

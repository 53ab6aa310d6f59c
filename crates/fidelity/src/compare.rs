//! Runs both sides on the same tokens, and gathers the figures.

use std::ops::Range;

use narrowcast_compute::{Backend, LogitSums, Matrix, tiles};
use narrowcast_decoder::{HEAD_TILE, RunnableModel};
use narrowcast_text::Reader;

use crate::figures::{self, SOURCE, TokenFigures};
use crate::gate::{self, Thresholds};
use crate::run::Run;
use crate::tensors::{self, TensorComparison, Turn};
use crate::{Error, LayerReport, Session, Side, VerifyReport};

/// The version of the report's JSON format.
const REPORT_VERSION: u32 = 1;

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
    let [source_name, candidate_name] = names;
    let [source_side, candidate_side] = sides;
    let decoders: Vec<_> = sides.iter().filter_map(Side::decoder).collect();
    let mut weights = match models {
        [Some(source), Some(candidate)] => {
            Some(TensorComparison::new(source, candidate, thresholds.max_tensor_error, session.kernels))
        }
        _ => None,
    };

    let mut run = Run::start(backend, session, &decoders)?;
    let layers = run_layers(&mut run, weights.as_mut())?;
    let mut sums = Vec::with_capacity(session.ids.len());
    run.finish(|tokens, states| {
        sums.extend(compare_tokens(backend, session, sides, tokens, vocab, states)?);
        Ok(())
    })?;
    if let Some(weights) = &mut weights {
        weights.compare_through(Turn::Last)?;
    }
    if sums.iter().any(|token| !token.mass[SOURCE].is_finite()) {
        return Err(match source_side.decoder() {
            Some(source) => tensors::not_finite(source.runnable, session.kernels),
            None => Error::input(source_name, "gives NaN or infinite logits. Save it again"),
        });
    }

    let mut warnings = session.sample.warnings.clone();
    let mut failures = Vec::new();
    let mut tensors = None;
    if let Some(weights) = weights {
        warnings.extend(weights.extra_tensors_warning());
        warnings.extend(weights.left_out_warning());
        failures = weights.failures;
        tensors = Some(weights.report);
    }
    let tokens = TokenFigures::new(session, sums);
    let candidate = candidate_side.decoder();
    let runnable = candidate.map(|decoder| decoder.runnable);
    let [mean_kl, kl_standard_error] = tokens.mean();
    let [source_perplexity, perplexity] = tokens.perplexities();
    let has_experts = decoders.iter().any(|decoder| decoder.runnable.architecture.experts().is_some());
    Ok(VerifyReport {
        version: REPORT_VERSION,
        source: source_name.clone(),
        candidate: candidate_name.clone(),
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
        served_as: None,
        warnings,
        device: session.device.clone(),
        memory_bytes: session.schedule.peak_bytes as u64,
        spilled: session.schedule.spills,
        seconds: 0.0,
    })
}

/// Takes the models through their layers. Each layer's weights are compared just before it runs, while they are in
/// the page cache for the decoder anyway.
fn run_layers<B: Backend>(
    run: &mut Run<B>,
    mut weights: Option<&mut TensorComparison>,
) -> Result<Vec<LayerReport>, Error> {
    let mut reports = Vec::new();
    for layer in 0..run.layers() {
        if let Some(weights) = &mut weights {
            weights.compare_through(Turn::Layer(layer))?;
        }
        reports.extend(run.layer(layer)?);
    }
    Ok(reports)
}

/// Sums up some tokens over the whole vocabulary, a tile at a time.
/// `computed` has the final hidden states of each side that is a model.
fn compare_tokens<B: Backend>(
    backend: &B,
    session: &Session,
    [source, candidate]: &[Side<B>; 2],
    tokens: Range<usize>,
    vocab: usize,
    computed: Vec<Matrix<B>>,
) -> Result<Vec<LogitSums>, Error> {
    let mut computed = computed.into_iter();
    let source_states = source.states(backend, session, tokens.clone(), &mut computed)?;
    let candidate_states = candidate.states(backend, session, tokens.clone(), &mut computed)?;
    let [_, tile_columns] = HEAD_TILE;
    let mut sums = Vec::new();
    for tile in tiles(0..vocab, tile_columns) {
        let source_logits =
            source.logits(backend, session, tokens.clone(), tile.clone(), source_states.as_ref(), candidate)?;
        let candidate_logits =
            candidate.logits(backend, session, tokens.clone(), tile.clone(), candidate_states.as_ref(), source)?;
        let column_of_next_id = |token| (session.next_id(token)? as usize).checked_sub(tile.start);
        let targets: Vec<_> = tokens.clone().map(column_of_next_id).collect();
        let tile_sums = backend.compare_logits([source_logits.view(), candidate_logits.view()], &targets)?;
        LogitSums::extend(&mut sums, tile_sums, tile.start);
    }
    Ok(sums)
}

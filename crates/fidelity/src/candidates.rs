//! Scores several candidates in one pass over their source, and says which differences between them are real.

use std::collections::BTreeSet;

use narrowcast_compute::{Backend, LogitSums};
use narrowcast_decoder::{Decoder, RunnableModel};

use crate::compare::SOURCE;
use crate::figures::{Figures, divergence};
use crate::run::Run;
use crate::side::{Side, Sides};
use crate::top_logprobs::Coverage;
use crate::{AssistantScore, CandidateReport, CompareReport, Difference, Error, Session, tensors};

/// The version of the report's JSON format.
const REPORT_VERSION: u32 = 1;
/// The chance of calling any difference real among candidates that are all equally good.
const FALSE_ALARMS: f64 = 0.05;

/// Runs the candidates beside the source. With `rounds_inputs`, each does so as it has been set to.
pub fn compare_candidates<B: Backend>(
    source: &RunnableModel,
    candidates: &[RunnableModel],
    rounds_inputs: bool,
    backend: &B,
    session: &Session,
) -> Result<CompareReport, Error> {
    let all_sums = measure(source, candidates, rounds_inputs, backend, session)?;
    if all_sums[0].iter().any(|token| !token.mass[SOURCE].is_finite()) {
        return Err(tensors::not_finite(source, session.kernels));
    }
    let figures = Vec::from_iter(all_sums.into_iter().map(|sums| Figures::new(session, sums, None)));
    let tokens = Vec::from_iter(0..session.ids.len());
    let reports =
        Vec::from_iter(candidates.iter().zip(&figures).map(|(model, figures)| score(model, figures, &tokens)));
    let mut ranking = Vec::from_iter(0..reports.len());
    ranking.sort_by(|&left, &right| reports[left].mean_kl.total_cmp(&reports[right].mean_kl));

    // A normal error exceeds `z` standard errors with a chance below `exp(-z^2 / 2)`, and each pair has that chance.
    let pairs = (reports.len() * (reports.len() - 1) / 2).max(1);
    let standard_errors_for_real = (2.0 * (pairs as f64 / FALSE_ALARMS).ln()).sqrt();
    let mut differences = Vec::new();
    for (place, &better) in ranking.iter().enumerate() {
        for &worse in &ranking[place + 1..] {
            let gap_at =
                |token: usize| divergence(&figures[worse].sums[token]) - divergence(&figures[better].sums[token]);
            let gap = figures[better].estimate(&tokens, gap_at);
            differences.push(Difference {
                better: better as u64,
                worse: worse as u64,
                kl_gap: gap.mean,
                standard_error: gap.error,
                is_real: gap.mean.is_infinite() || gap.mean > standard_errors_for_real * gap.error,
            });
        }
    }
    Ok(CompareReport {
        version: REPORT_VERSION,
        source: source.model.checkpoint.store.name().to_owned(),
        text: session.text_report(),
        texts: session.texts.iter().map(|text| text.report.clone()).collect(),
        source_perplexity: figures[0].perplexities(0..tokens.len())[SOURCE],
        candidates: reports,
        best: ranking[0] as u64,
        differences,
        standard_errors_for_real,
        warnings: session.warnings.clone(),
        device: session.device.clone(),
        memory_bytes: session.schedule.peak_bytes as u64,
        seconds: 0.0,
    })
}

/// For each candidate, each token's sums against the source.
fn measure<B: Backend>(
    source: &RunnableModel,
    candidates: &[RunnableModel],
    rounds_inputs: bool,
    backend: &B,
    session: &Session,
) -> Result<Vec<Vec<LogitSums>>, Error> {
    let limits = session.schedule.limits;
    let mut decoders = vec![Decoder::new(source, backend, limits, false)];
    decoders.extend(candidates.iter().map(|model| Decoder::new(model, backend, limits, rounds_inputs)));
    let mut run = Run::new(backend, session, source.architecture.layers.len());
    let mut sides = Sides { backend, session, vocab: source.classes(), sides: Vec::new() };
    for decoder in &decoders {
        sides.add(Side::Model(decoder, run.start(decoder)?));
    }
    for layer in 0..run.layers {
        run.layer(layer, None)?;
    }
    let pairs = Vec::from_iter((1..decoders.len()).map(|candidate| [SOURCE, candidate]));
    let mut all_sums = vec![Vec::new(); pairs.len()];
    let mut coverages = vec![Coverage::default(); pairs.len()];
    run.finish(|tokens, states| {
        for (sums, more) in all_sums.iter_mut().zip(sides.compare(&pairs, tokens, &states, &mut coverages)?) {
            sums.extend(more);
        }
        Ok(())
    })?;
    Ok(all_sums)
}

fn score(candidate: &RunnableModel, figures: &Figures, tokens: &[usize]) -> CandidateReport {
    let Figures { session, sums, .. } = figures;
    let model = candidate.model;
    let kl = figures.mean_kl(sums, tokens);
    let turns = session.texts.iter().flat_map(|text| &text.turns);
    let of_assistant = Vec::from_iter(BTreeSet::from_iter(turns.flat_map(|turn| turn.tokens.clone())));
    let assistant = (!of_assistant.is_empty()).then(|| {
        let kl = figures.mean_kl(sums, &of_assistant);
        AssistantScore {
            tokens: of_assistant.len() as u64,
            mean_kl: kl.mean,
            kl_standard_error: kl.error,
            top1: figures.top1(sums, &of_assistant),
        }
    });
    let formats = BTreeSet::from_iter(model.weights.iter().filter_map(|weight| weight.format));
    let [_, perplexity] = figures.perplexities(0..tokens.len());
    CandidateReport {
        name: model.checkpoint.store.name().to_owned(),
        weight_bytes: model.checkpoint.tensor_bytes(),
        formats: formats.iter().map(ToString::to_string).collect(),
        mean_kl: kl.mean,
        kl_standard_error: kl.error,
        kl_by_text: session.texts.iter().map(|text| figures.mean_kl(sums, &tokens[text.tokens.clone()]).mean).collect(),
        p99_kl: figures.percentiles(0..tokens.len()).p99,
        top1: figures.top1(sums, tokens),
        perplexity,
        assistant,
        served_as: None,
    }
}

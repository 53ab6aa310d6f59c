//! From each token's sums to the figures of a report.

use std::collections::BTreeMap;

use narrowcast_arch::Role;
use narrowcast_compute::{Backend, LogitSums, mean_and_standard_error};
use narrowcast_decoder::{Decoder, RunnableModel};
use narrowcast_text::Reader;

use crate::session::{Place, Session};
use crate::{Histogram, LayerReport, Percentiles, RoundedInputs, TokenReport, UnusedTensors};

/// The source's index in each pair of [`LogitSums`].
pub(crate) const SOURCE: usize = 0;
const CANDIDATE: usize = 1;

/// How many tokens a report lists, and with how many tokens of text each.
const WORST_TOKENS: usize = 10;
const CONTEXT_TOKENS: usize = 16;

/// The histogram runs between these powers of ten.
const LOWEST_DECADE: i32 = -8;
const HIGHEST_DECADE: i32 = 2;
const BINS_PER_DECADE: i32 = 4;

/// The comparison of the two distributions at every token.
pub(crate) struct TokenFigures<'a> {
    session: &'a Session<'a>,
    sums: Vec<LogitSums>,
    /// Infinite where the candidate's logits are not finite.
    divergences: Vec<f64>,
    /// The tokens, by ascending divergence.
    order: Vec<usize>,
}

impl<'a> TokenFigures<'a> {
    pub fn new(session: &'a Session, sums: Vec<LogitSums>) -> Self {
        // `min` turns NaN into infinity.
        let divergences: Vec<_> = sums.iter().map(|token| token.divergence().min(f64::INFINITY)).collect();
        // Of equal tokens, the earliest comes last, and so is listed first among the worst.
        let mut order = Vec::from_iter((0..sums.len()).rev());
        order.sort_by(|&left, &right| divergences[left].total_cmp(&divergences[right]));
        Self { session, sums, divergences, order }
    }

    /// The mean divergence and its standard error.
    pub fn mean(&self) -> [f64; 2] {
        mean_and_standard_error(&self.divergences)
    }

    pub fn percentiles(&self) -> Percentiles {
        let at = |permille: usize| {
            let rank = (permille * self.order.len()).div_ceil(1000);
            self.divergences[self.order[rank - 1]]
        };
        Percentiles { p50: at(500), p90: at(900), p99: at(990), p999: at(999), max: at(1000) }
    }

    pub fn histogram(&self) -> Histogram {
        let bins = LOWEST_DECADE * BINS_PER_DECADE..HIGHEST_DECADE * BINS_PER_DECADE;
        let edges: Vec<_> = bins.map(|bin| 10f64.powf(f64::from(bin) / f64::from(BINS_PER_DECADE))).collect();
        let mut counts = vec![0; edges.len()];
        for divergence in &self.divergences {
            let bin = edges.partition_point(|edge| edge <= divergence).saturating_sub(1);
            counts[bin] += 1;
        }
        Histogram { edges, counts }
    }

    pub fn top1(&self) -> f64 {
        let agrees =
            |token: &&LogitSums| token.best[SOURCE] == token.best[CANDIDATE] && token.mass[CANDIDATE].is_finite();
        self.sums.iter().filter(agrees).count() as f64 / self.sums.len() as f64
    }

    /// The mean probability of the source's likeliest token.
    pub fn source_confidence(&self) -> f64 {
        self.sums.iter().map(|token| token.mass[SOURCE].recip()).sum::<f64>() / self.sums.len() as f64
    }

    /// The source's and the candidate's, over the tokens that another follows.
    pub fn perplexities(&self) -> [f64; 2] {
        let followed = || self.sums.iter().enumerate().filter(|(token, _)| self.session.next_id(*token).is_some());
        [SOURCE, CANDIDATE].map(|side| {
            let total_loss: f64 = followed().map(|(_, sums)| sums.negative_log_likelihood()[side]).sum();
            (total_loss / followed().count() as f64).exp()
        })
    }

    /// The tokens with the largest divergence, if that is above zero.
    pub fn worst(&self, reader: &Reader) -> Vec<TokenReport> {
        let worst = self.order.iter().copied().rev().take(WORST_TOKENS);
        worst.filter(|&token| self.divergences[token] > 0.0).map(|token| self.describe(token, reader)).collect()
    }

    fn describe(&self, token: usize, reader: &Reader) -> TokenReport {
        let Place { sequence, position } = self.session.places[token];
        let context_start = token - position.min(CONTEXT_TOKENS - 1);
        let sums = &self.sums[token];
        TokenReport {
            sequence: sequence as u64,
            position: position as u64,
            kl: self.divergences[token],
            context: text_of(&self.session.ids[context_start..=token], reader),
            next: self.session.next_id(token).map(|id| text_of(&[id], reader)),
            source_top: text_of(&[sums.best[SOURCE] as u32], reader),
            source_probability: sums.mass[SOURCE].recip(),
            candidate_top: text_of(&[sums.best[CANDIDATE] as u32], reader),
            candidate_probability: sums.mass[CANDIDATE].recip(),
        }
    }
}

/// Ids as text, or as numbers if they give none.
fn text_of(ids: &[u32], reader: &Reader) -> String {
    match reader.decode(ids) {
        Some(text) if !text.is_empty() => text,
        _ => ids.iter().map(|id| format!("<{id}>")).collect(),
    }
}

/// The mean over the layers that have experts.
pub(crate) fn routing_changed(layers: &[LayerReport]) -> Option<f64> {
    let shares: Vec<_> = layers.iter().filter_map(|layer| layer.routing_changed).collect();
    (!shares.is_empty()).then(|| shares.iter().sum::<f64>() / shares.len() as f64)
}

/// The tensors that the text never used, by the reason.
pub(crate) fn unused<B: Backend>(decoder: &Decoder<B>) -> Vec<UnusedTensors> {
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    for spec in decoder.unused().map(|weight| &weight.spec) {
        let reason = match spec.role {
            _ if spec.site.draft => "multi-token prediction plays no part in the logits",
            role if role.is_routed() => "no token chose the expert",
            Role::Vision => "text does not pass a vision tower",
            Role::Head => "the config ties the head to the embedding",
            Role::KvScale => "the KV cache is not rounded here",
            _ if spec.name.contains(".indexer.") => "no sequence is longer than the indexer's top-k",
            _ => "no part of the forward pass",
        };
        by_reason.entry(reason).or_default().push(spec.name.clone());
    }
    by_reason.into_iter().map(|(reason, names)| UnusedTensors { reason: reason.to_owned(), names }).collect()
}

/// How many quantized matrices have their inputs rounded in each way.
pub(crate) fn rounded_inputs(candidate: &RunnableModel) -> Vec<RoundedInputs> {
    let mut counts = BTreeMap::new();
    for weight in candidate.model.weights.iter().filter(|weight| weight.is_quantized() && !weight.spec.site.draft) {
        let rounding =
            candidate.input_rounding(weight).map_or("not rounded".to_owned(), |rounding| rounding.to_string());
        *counts.entry(rounding).or_default() += 1;
    }
    counts.into_iter().map(|(rounding, tensors)| RoundedInputs { rounding, tensors }).collect()
}

/// What a report lacks because a side is a file.
pub(crate) fn unavailable(has_both_models: bool, ran_both: bool, has_candidate_model: bool) -> Vec<String> {
    let figures = [
        (has_both_models, "the comparison of each tensor, so damage where the text does not reach goes unseen"),
        (has_both_models, "the comparison of the configs and the tokenizers"),
        (ran_both, "the error after each layer, and how often routing changed"),
        (has_candidate_model, "the tensors that the text never used"),
    ];
    figures.into_iter().filter(|(available, _)| !available).map(|(_, figure)| figure.to_owned()).collect()
}

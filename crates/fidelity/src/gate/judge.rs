//! Each text's figures and their limits.

use narrowcast_compute::LogitSums;

use super::{Findings, NEGLIGIBLE_KL, Thresholds, on_text};
use crate::compare::{CANDIDATE, SOURCE};
use crate::figures::{Estimate, Figures, disagreement, divergence};
use crate::session::{AssistantTurn, Text};
use crate::{AssistantReport, BaselineKind, BaselineReport, Check, Failure, TextFigures};

/// How many times the baseline's divergence a sound candidate may have, if its rounding errors are the baseline's own,
/// and if they are independent of those. Two draws of the same noise can cost a model quite different amounts.
const SHARED_MARGIN: f64 = 1.1;
const INDEPENDENT_MARGIN: f64 = 1.6;
/// The same for a baseline that only estimates plain rounding.
const ESTIMATED_MARGIN: f64 = 2.0;
/// A candidate fails if it is past the margin by so many standard errors.
const STANDARD_ERRORS: f64 = 3.0;
/// The share of first choices that may change in any case, since they are near ties.
const NEAR_TIES: f64 = 0.03;
/// The limits without a baseline, which plain MXFP4 meets on trained models.
const WIDE_MAX_KL: f64 = 1.0;
const WIDE_MIN_TOP1: f64 = 0.2;
/// With fewer distinct tokens, the error bar lets a candidate through that is twice as far as the baseline.
const FEW_TOKENS: usize = 512;
/// Limits are rounded up to so many significant digits.
const LIMIT_DIGITS: f64 = 3.0;

pub(crate) struct Judge<'a> {
    figures: &'a Figures<'a>,
    thresholds: Thresholds,
    margin: f64,
}

impl<'a> Judge<'a> {
    /// `independence` is that of the candidate's rounding errors from the baseline's, from 0 to 1.
    pub fn new(figures: &'a Figures, thresholds: Thresholds, independence: Option<f64>) -> Self {
        // The margin grows slowly at first, since a fine-tune's base shares most of its errors with the fine-tune.
        let between = |share: f64| SHARED_MARGIN + (INDEPENDENT_MARGIN - SHARED_MARGIN) * share * share;
        Self { figures, thresholds, margin: independence.map_or(ESTIMATED_MARGIN, between) }
    }

    /// The largest mean of a figure that a sound candidate has on some tokens. `None` without a baseline.
    fn sound_limit(&self, tokens: &[usize], figure: fn(&LogitSums) -> f64, floor: f64) -> Option<f64> {
        let baseline = self.figures.baseline()?;
        let allowed = |token: usize| self.margin * figure(&baseline[token]);
        let excess = self.figures.estimate(tokens, |token| figure(&self.figures.sums[token]) - allowed(token));
        let allowance = match excess {
            Estimate { error, .. } if error.is_finite() => STANDARD_ERRORS * error,
            // A single token is no evidence.
            Estimate { mean, .. } if mean.is_finite() => mean.abs(),
            _ => 0.0,
        };
        let limit = self.figures.estimate(tokens, allowed).mean + floor + allowance;
        let steps_in_one = 10f64.powf(LIMIT_DIGITS - 1.0 - limit.log10().floor());
        Some((limit * steps_in_one).ceil() / steps_in_one)
    }

    fn baseline_kl(&self, tokens: &[usize]) -> Option<f64> {
        self.figures.baseline().map(|baseline| self.figures.mean_kl(baseline, tokens).mean)
    }

    pub fn baseline_report(&self) -> Option<BaselineReport> {
        let figures = self.figures;
        let baseline = figures.baseline()?;
        let tokens = Vec::from_iter(0..baseline.len());
        let gap = figures.estimate(&tokens, |token| divergence(&figures.sums[token]) - divergence(&baseline[token]));
        Some(BaselineReport {
            kind: figures.baseline_kind()?,
            mean_kl: figures.mean_kl(baseline, &tokens).mean,
            top1: figures.top1(baseline, &tokens),
            gap_standard_error: gap.error,
            margin: self.margin,
        })
    }

    pub fn text_figures(&self, text: &Text) -> TextFigures {
        let figures = self.figures;
        let tokens = Vec::from_iter(text.tokens.clone());
        let kl = figures.mean_kl(&figures.sums, &tokens);
        let [source_perplexity, perplexity] = figures.perplexities(text.tokens.clone());
        let sound_kl = self.sound_limit(&tokens, divergence, NEGLIGIBLE_KL);
        let sound_top1 = self.sound_limit(&tokens, disagreement, NEAR_TIES).map(|changed| (1.0 - changed).max(0.0));
        TextFigures {
            text: text.report.clone(),
            mean_kl: kl.mean,
            kl_standard_error: kl.error,
            baseline_kl: self.baseline_kl(&tokens),
            max_kl: self.thresholds.max_kl.or(sound_kl).unwrap_or(WIDE_MAX_KL),
            p99_kl: figures.percentiles(text.tokens.clone()).p99,
            top1: figures.top1(&figures.sums, &tokens),
            min_top1: self.thresholds.min_top1.or(sound_top1).unwrap_or(WIDE_MIN_TOP1),
            perplexity,
            source_perplexity,
            assistant: (!text.turns.is_empty()).then(|| self.assistant(&text.turns)),
        }
    }

    fn assistant(&self, turns: &[AssistantTurn]) -> AssistantReport {
        let figures = self.figures;
        let mut tokens: Vec<_> = turns.iter().flat_map(|turn| turn.tokens.clone()).collect();
        tokens.sort_unstable();
        tokens.dedup();
        let chats = turns.chunk_by(|left, right| left.chat == right.chat).flat_map(|of_chat| of_chat[0].chat.clone());
        let prompts: Vec<_> = chats.filter(|token| tokens.binary_search(token).is_err()).collect();
        let kl = figures.mean_kl(&figures.sums, &tokens);
        // A user who limits the mean has said what is good enough.
        let sound_kl =
            self.sound_limit(&tokens, divergence, NEGLIGIBLE_KL).filter(|_| self.thresholds.max_kl.is_none());
        let count = |holds: &dyn Fn(&AssistantTurn) -> bool| {
            turns.iter().filter(|turn| turn.is_whole && holds(turn)).count() as u64
        };
        AssistantReport {
            tokens: tokens.len() as u64,
            mean_kl: kl.mean,
            kl_standard_error: kl.error,
            baseline_kl: self.baseline_kl(&tokens),
            max_kl: self.thresholds.max_assistant_kl.or(sound_kl),
            top1: figures.top1(&figures.sums, &tokens),
            prompt_kl: figures.mean_kl(&figures.sums, &prompts).mean,
            turns: count(&|_| true),
            reproduced: count(&|turn| figures.reproduces(CANDIDATE, turn)),
            source_reproduced: count(&|turn| figures.reproduces(SOURCE, turn)),
            same_as_source: count(&|turn| {
                figures.sums[turn.tokens.clone()].iter().all(|token| disagreement(token) == 0.0)
            }),
        }
    }

    /// Holds each text to its limits. `layer` is where the error grows most.
    pub fn check(&self, texts: &[TextFigures], layer: Option<u64>, findings: &mut Findings) {
        let hint = layer.map_or(String::new(), |layer| format!("; the error grows most in layer {layer}"));
        for (figures, text) in texts.iter().zip(&self.figures.session.texts) {
            for (check, message) in self.misses(figures, &on_text(figures, texts.len())) {
                findings.failures.push(Failure { layer, ..Failure::new(check, message + &hint) });
            }
            let distinct = self.figures.distinct(text.tokens.clone());
            if distinct < FEW_TOKENS {
                findings.warnings.push(format!(
                    "{} has too few tokens to tell a sound conversion from a poor one: {distinct} that are no repeats. Give \
                     a few thousand",
                    text.report.name
                ));
            }
        }
    }

    /// The limits that a text's figures miss. `place` names the text, or is empty.
    fn misses(&self, text: &TextFigures, place: &str) -> Vec<(Check, String)> {
        let TextFigures { mean_kl, max_kl, top1, min_top1, p99_kl, perplexity, source_perplexity, .. } = *text;
        if mean_kl.is_infinite() {
            return vec![(Check::MeanKl, format!("some logits are NaN or infinite{place}"))];
        }
        let mut misses = Vec::new();
        if mean_kl > max_kl {
            let beside = self.beside_baseline(text.baseline_kl);
            misses.push((Check::MeanKl, format!("mean KL{place} is {mean_kl:.6}, over the limit of {max_kl}{beside}")));
        }
        if top1 < min_top1 {
            misses
                .push((Check::Top1, format!("top-1 agreement{place} is {top1:.4}, under the limit of {min_top1:.4}")));
        }
        if let Some(limit) = self.thresholds.max_p99_kl.filter(|&limit| p99_kl > limit) {
            misses.push((
                Check::Tail,
                format!("the 99th percentile of KL{place} is {p99_kl:.6}, over the limit of {limit}"),
            ));
        }
        let ratio = perplexity / source_perplexity;
        if let Some(limit) = self.thresholds.max_perplexity_ratio.filter(|&limit| ratio > limit) {
            let message = format!("perplexity{place} is {ratio:.4} times the source's, over the limit of {limit}");
            misses.push((Check::Perplexity, message));
        }
        let Some(AssistantReport { mean_kl, max_kl, baseline_kl, turns, reproduced, source_reproduced, .. }) =
            text.assistant
        else {
            return misses;
        };
        if let Some(limit) = max_kl.filter(|&limit| mean_kl > limit) {
            let beside = self.beside_baseline(baseline_kl);
            let message =
                format!("mean KL on the assistant's turns{place} is {mean_kl:.6}, over the limit of {limit}{beside}");
            misses.push((Check::Assistant, message));
        }
        let share = reproduced as f64 / turns.max(1) as f64;
        if let Some(limit) = self.thresholds.min_reproduced.filter(|&limit| share < limit) {
            let message = format!(
                "greedy decoding reproduces {reproduced} of {turns} turns{place}, under the share of {limit}. The source's \
                 reproduces {source_reproduced}"
            );
            misses.push((Check::Assistant, message));
        }
        misses
    }

    fn beside_baseline(&self, baseline_kl: Option<f64>) -> String {
        let baseline = match self.figures.baseline_kind() {
            Some(BaselineKind::PlainRounding) => "plain rounding of the source gives",
            Some(BaselineKind::PlainMxfp4) => "the source in plain MXFP4 gives",
            Some(BaselineKind::SimulatedRounding) | None => "plain rounding would give about",
        };
        baseline_kl.map_or(String::new(), |kl| format!(", where {baseline} {kl:.6}"))
    }
}

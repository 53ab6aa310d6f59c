//! From each token's sums to the figures of a report.

mod coverage;
mod distribution;

use std::collections::HashSet;
use std::ops::Range;

use narrowcast_compute::{LogitSums, mean_and_standard_error};

pub(crate) use self::coverage::{rounded_inputs, routing_changed, unavailable, unused, worst_layer};
use crate::BaselineKind;
use crate::compare::{CANDIDATE, SOURCE};
use crate::session::{AssistantTurn, Session};

/// A mean over some tokens.
#[derive(Clone, Copy)]
pub(crate) struct Estimate {
    pub mean: f64,
    /// Its standard error. NaN for a single token, or a mean that is not finite.
    pub error: f64,
}

/// The comparison of the distributions at every token.
pub(crate) struct Figures<'a> {
    pub session: &'a Session<'a>,
    /// Of the source and the candidate.
    pub sums: Vec<LogitSums>,
    baseline: Option<(BaselineKind, Vec<LogitSums>)>,
}

/// The KL divergence at a token. Infinite where the second side's logits are not finite.
pub(crate) fn divergence(token: &LogitSums) -> f64 {
    // `min` turns NaN into infinity.
    token.divergence().min(f64::INFINITY)
}

/// 1 if the two sides rank another token first, and otherwise 0.
pub(crate) fn disagreement(token: &LogitSums) -> f64 {
    f64::from(token.best[SOURCE] != token.best[CANDIDATE] || !token.mass[CANDIDATE].is_finite())
}

impl<'a> Figures<'a> {
    /// A baseline that overflows says nothing, and is left out.
    pub fn new(session: &'a Session, sums: Vec<LogitSums>, baseline: Option<(BaselineKind, Vec<LogitSums>)>) -> Self {
        let baseline = baseline.filter(|(_, sums)| sums.iter().all(|token| divergence(token).is_finite()));
        Self { session, sums, baseline }
    }

    pub fn baseline_kind(&self) -> Option<BaselineKind> {
        self.baseline.as_ref().map(|(kind, _)| *kind)
    }

    pub fn baseline(&self) -> Option<&[LogitSums]> {
        self.baseline.as_ref().map(|(_, sums)| sums.as_slice())
    }

    pub fn estimate(&self, tokens: &[usize], value: impl Fn(usize) -> f64) -> Estimate {
        let values: Vec<_> =
            tokens.iter().map(|&token| (self.session.first_occurrences[token], value(token))).collect();
        let [mean, error] = mean_and_standard_error(&values);
        Estimate { mean, error }
    }

    pub fn mean_kl(&self, sums: &[LogitSums], tokens: &[usize]) -> Estimate {
        self.estimate(tokens, |token| divergence(&sums[token]))
    }

    pub fn top1(&self, sums: &[LogitSums], tokens: &[usize]) -> f64 {
        self.estimate(tokens, |token| 1.0 - disagreement(&sums[token])).mean
    }

    /// How many of some tokens are no repeats of one another.
    pub fn distinct(&self, tokens: Range<usize>) -> usize {
        self.session.first_occurrences[tokens].iter().collect::<HashSet<_>>().len()
    }

    /// The mean probability of the source's likeliest token.
    pub fn source_confidence(&self) -> f64 {
        self.sums.iter().map(|token| token.mass[SOURCE].recip()).sum::<f64>() / self.sums.len() as f64
    }

    /// The source's and the candidate's, over the tokens that another follows.
    pub fn perplexities(&self, tokens: Range<usize>) -> [f64; 2] {
        let followed = || tokens.clone().filter(|&token| self.session.next_id(token).is_some());
        [SOURCE, CANDIDATE].map(|side| {
            let total_loss: f64 = followed().map(|token| self.sums[token].negative_log_likelihood()[side]).sum();
            (total_loss / followed().count() as f64).exp()
        })
    }

    /// Whether a side's greedy decoding gives a turn, from the chat before it. It does if each of the turn's tokens is
    /// the side's first choice after those before it.
    pub fn reproduces(&self, side: usize, turn: &AssistantTurn) -> bool {
        turn.tokens.clone().all(|token| {
            let sums = &self.sums[token];
            sums.mass[side].is_finite() && Some(sums.best[side] as u32) == self.session.next_id(token)
        })
    }
}

//! How the divergence is spread over the tokens.

use std::collections::HashSet;
use std::ops::Range;

use narrowcast_text::Reader;

use super::{Figures, divergence};
use crate::compare::{CANDIDATE, SOURCE};
use crate::session::Place;
use crate::{Histogram, Percentiles, TokenReport};

/// How many tokens a report lists, and with how many tokens of text each.
const WORST_TOKENS: usize = 10;
const CONTEXT_TOKENS: usize = 16;

/// The histogram runs between these powers of ten.
const LOWEST_DECADE: i32 = -8;
const HIGHEST_DECADE: i32 = 2;
const BINS_PER_DECADE: i32 = 4;

impl Figures<'_> {
    pub fn percentiles(&self, tokens: Range<usize>) -> Percentiles {
        let mut divergences: Vec<_> = self.sums[tokens].iter().map(divergence).collect();
        divergences.sort_by(f64::total_cmp);
        let at = |permille: usize| divergences[(permille * divergences.len()).div_ceil(1000) - 1];
        Percentiles { p50: at(500), p90: at(900), p99: at(990), p999: at(999), max: at(1000) }
    }

    pub fn histogram(&self) -> Histogram {
        let bins = LOWEST_DECADE * BINS_PER_DECADE..HIGHEST_DECADE * BINS_PER_DECADE;
        let edges: Vec<_> = bins.map(|bin| 10f64.powf(f64::from(bin) / f64::from(BINS_PER_DECADE))).collect();
        let mut counts = vec![0; edges.len()];
        for kl in self.sums.iter().map(divergence) {
            let bin = edges.partition_point(|&edge| edge <= kl).saturating_sub(1);
            counts[bin] += 1;
        }
        Histogram { edges, counts }
    }

    /// The tokens with the largest divergence, if that is above zero. A token that occurs often is listed at its worst.
    pub fn worst_tokens(&self, reader: &Reader) -> Vec<TokenReport> {
        let divergences: Vec<_> = self.sums.iter().map(divergence).collect();
        let mut order: Vec<_> = (0..divergences.len()).filter(|&token| divergences[token] > 0.0).collect();
        order.sort_by(|&left, &right| divergences[right].total_cmp(&divergences[left]));
        let mut listed = HashSet::new();
        let distinct = order.into_iter().filter(|&token| listed.insert(self.session.ids[token]));
        distinct.take(WORST_TOKENS).map(|token| self.describe(token, reader)).collect()
    }

    fn describe(&self, token: usize, reader: &Reader) -> TokenReport {
        let Place { sequence, position } = self.session.places[token];
        let context_start = token - position.min(CONTEXT_TOKENS - 1);
        let sums = &self.sums[token];
        let first_choice = |side: usize| match self.session.readout {
            None => text_of(&[sums.best[side] as u32], reader),
            Some(_) => format!("<{}>", sums.best[side]),
        };
        TokenReport {
            sequence: sequence as u64,
            position: position as u64,
            kl: divergence(sums),
            context: text_of(&self.session.ids[context_start..=token], reader),
            next: self.session.next_id(token).map(|id| text_of(&[id], reader)),
            source_top: first_choice(SOURCE),
            source_probability: sums.mass[SOURCE].recip(),
            candidate_top: first_choice(CANDIDATE),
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

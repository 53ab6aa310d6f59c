//! One token's two distributions over a tile of the vocabulary.

use super::math;
use crate::LogitSums;

/// Sums are taken in f32 over runs of this many logits, and in f64 across the runs.
const RUN: usize = 512;

#[inline(always)]
pub(super) fn compare(source: &[f32], candidate: &[f32], target: Option<usize>) -> LogitSums {
    let source_peak = math::peak(source);
    let candidate_peak = math::peak(candidate);
    let mut source_mass = 0.0;
    let mut candidate_mass = 0.0;
    let mut gap = 0.0;
    let mut source_weights = [0.0; RUN];
    let mut candidate_weights = [0.0; RUN];
    let mut gaps = [0.0; RUN];
    for (source_run, candidate_run) in source.chunks(RUN).zip(candidate.chunks(RUN)) {
        let count = source_run.len().min(candidate_run.len()).min(RUN);
        for index in 0..count {
            let p = source_run[index] - source_peak;
            let q = candidate_run[index] - candidate_peak;
            source_weights[index] = math::exp(p);
            candidate_weights[index] = math::exp(q);
            gaps[index] = p - q;
        }
        source_mass += f64::from(math::total(&source_weights[..count]));
        candidate_mass += f64::from(math::total(&candidate_weights[..count]));
        gap += f64::from(math::dot(&source_weights[..count], &gaps[..count]));
    }
    let target_logit = |logits: &[f32]| target.and_then(|column| logits.get(column)).copied().unwrap_or(0.0);
    LogitSums {
        peak: [source_peak, candidate_peak],
        best: [first_column_of(source_peak, source), first_column_of(candidate_peak, candidate)],
        mass: [source_mass, candidate_mass],
        gap,
        target: [target_logit(source), target_logit(candidate)],
    }
}

/// Finds the first chunk that holds `peak`, and then its column there.
#[inline(always)]
fn first_column_of(peak: f32, logits: &[f32]) -> usize {
    const CHUNK: usize = 64;
    let start = logits.chunks(CHUNK).position(|chunk| chunk.contains(&peak)).unwrap_or(0) * CHUNK;
    start + logits[start..].iter().position(|&logit| logit == peak).unwrap_or(0)
}

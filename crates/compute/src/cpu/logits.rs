//! One token's two distributions over a tile of the vocabulary.

use super::math;
use crate::LogitSums;

const RUN: usize = 512;

#[inline(always)]
pub(super) fn compare([source, candidate]: [&[f32]; 2], target: Option<usize>) -> LogitSums {
    let peak = [math::peak(source), math::peak(candidate)];
    let mut mass = [0.0; 2];
    let mut gap = 0.0;
    let mut weights = [[0.0; RUN]; 2];
    let mut gaps = [0.0; RUN];
    for (source, candidate) in source.chunks(RUN).zip(candidate.chunks(RUN)) {
        let count = source.len().min(candidate.len()).min(RUN);
        for index in 0..count {
            let p = source[index] - peak[0];
            let q = candidate[index] - peak[1];
            weights[0][index] = math::exp(p);
            weights[1][index] = math::exp(q);
            gaps[index] = p - q;
        }
        mass[0] += f64::from(math::total(&weights[0][..count]));
        mass[1] += f64::from(math::total(&weights[1][..count]));
        gap += f64::from(math::dot(&weights[0][..count], &gaps[..count]));
    }
    LogitSums {
        peak,
        best: [place(source, peak[0]), place(candidate, peak[1])],
        mass,
        gap,
        target: [source, candidate].map(|logits| target.and_then(|column| logits.get(column)).copied().unwrap_or(0.0)),
    }
}

#[inline(always)]
fn place(logits: &[f32], peak: f32) -> usize {
    let run = logits.chunks(64).position(|run| run.contains(&peak)).unwrap_or(0) * 64;
    run + logits[run..].iter().position(|&logit| logit == peak).unwrap_or(0)
}

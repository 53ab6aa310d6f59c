//! Pools runs of tokens into entries.

use super::{Cpu, math};
use crate::{Matrix, PoolingOperands, positions};

pub(super) fn pool(cpu: &Cpu, sequences: &[usize], pooling: &PoolingOperands<Cpu>) -> Matrix<Cpu> {
    let PoolingOperands { values, logits, position_bias, overlaps } = *pooling;
    let ratio = position_bias.rows;
    let size = pooling.entry_size();
    let positions = positions(sequences);
    let lengths = Vec::from_iter(sequences.iter().flat_map(|&length| std::iter::repeat_n(length, length)));
    cpu.build(
        values.rows,
        size,
        #[inline(always)]
        |row, entry| {
            entry.fill(0.0);
            let run = positions[row];
            if run >= lengths[row] / ratio {
                return;
            }
            let own = row - run + run * ratio;
            let first = if overlaps && run > 0 { own - ratio } else { own };
            // The tokens that are pooled, each with its place in its run and its first column.
            let members = (first..own + ratio)
                .map(|token| (token, (token - first) % ratio, if overlaps && token >= own { size } else { 0 }));
            let biased = |token: usize, place: usize, column: usize| {
                logits.row(token)[column..]
                    .iter()
                    .zip(&position_bias.row(place)[column..])
                    .map(|(logit, bias)| logit + bias)
            };

            let mut peaks = vec![f32::NEG_INFINITY; size];
            for (token, place, column) in members.clone() {
                peaks.iter_mut().zip(biased(token, place, column)).for_each(|(peak, logit)| *peak = peak.max(logit));
            }
            let mut masses = vec![0.0; size];
            for (token, place, column) in members {
                let weights = biased(token, place, column).zip(&peaks).map(|(logit, peak)| math::exp(logit - peak));
                for (((sum, mass), weight), value) in
                    entry.iter_mut().zip(&mut masses).zip(weights).zip(&values.row(token)[column..])
                {
                    *sum += weight * value;
                    *mass += weight;
                }
            }
            entry.iter_mut().zip(masses).for_each(|(sum, mass)| *sum /= mass);
        },
    )
}

//! Hyper-connections, which weigh and mix several residual streams.

use super::{Cpu, math};
use crate::{HyperOperands, Matrix, View};

/// One token's weights.
pub(super) fn weigh(logits: &[f32], hyper: &HyperOperands<Cpu>, weights: &mut [f32]) {
    let HyperOperands { streams, epsilon, iterations, .. } = *hyper;
    let logit = |at: usize| logits[at] * hyper.scales.row(0)[(at / streams).min(2)] + hyper.base.row(0)[at];
    let (reading, rest) = weights.split_at_mut(streams);
    for (stream, weight) in reading.iter_mut().enumerate() {
        *weight = math::sigmoid(logit(stream)) + epsilon;
    }
    let Some((matrix, writing)) = rest.split_at_mut_checked(streams * streams) else { return };
    for (stream, weight) in writing.iter_mut().enumerate() {
        *weight = 2.0 * math::sigmoid(logit(streams + stream));
    }

    for (at, weight) in matrix.iter_mut().enumerate() {
        *weight = logit(2 * streams + at);
    }
    for row in matrix.chunks_mut(streams) {
        let peak = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        row.iter_mut().for_each(|weight| *weight = math::exp(*weight - peak));
        let mass: f32 = row.iter().sum();
        row.iter_mut().for_each(|weight| *weight = *weight / mass + epsilon);
    }
    // The softmax has taken the place of the first step's division of the rows.
    for iteration in 0..iterations {
        for row in matrix.chunks_mut(streams).filter(|_| iteration > 0) {
            let sum = row.iter().sum::<f32>() + epsilon;
            row.iter_mut().for_each(|weight| *weight /= sum);
        }
        for column in 0..streams {
            let sum = matrix[column..].iter().step_by(streams).sum::<f32>() + epsilon;
            matrix[column..].iter_mut().step_by(streams).for_each(|weight| *weight /= sum);
        }
    }
}

pub(super) fn mix_streams(cpu: &Cpu, streams: View<Cpu>, count: usize, weights: View<Cpu>) -> Matrix<Cpu> {
    let width = streams.columns / count;
    let sum_count = weights.columns / count;
    cpu.build(
        streams.rows,
        sum_count * width,
        #[inline(always)]
        |token, sums| {
            sums.fill(0.0);
            for (stream, own_weights) in streams.row(token).chunks(width).zip(weights.row(token).chunks(sum_count)) {
                for (sum, &weight) in sums.chunks_mut(width).zip(own_weights) {
                    math::add_scaled(sum, stream, weight);
                }
            }
        },
    )
}

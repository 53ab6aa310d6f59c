//! Gated DeltaNet's convolution and recurrence (Yang et al., 2024).

use rayon::prelude::*;

use super::{Cpu, math, positions};
use crate::{DeltaRuleOperands, Matrix, View};

const LENGTH_EPSILON: f32 = 1e-6;

pub(super) fn convolve(cpu: &Cpu, input: View<Cpu>, sequences: &[usize], taps: View<Cpu>) -> Matrix<Cpu> {
    let count = taps.columns / input.columns;
    let positions = positions(sequences);
    // The last tap is the current token.
    let by_delay: Vec<Vec<f32>> =
        (0..count).rev().map(|tap| taps.row(0)[tap..].iter().step_by(count).copied().collect()).collect();
    cpu.build(
        input.rows,
        input.columns,
        #[inline(always)]
        |token, sums| {
            for (delay, taps) in by_delay.iter().enumerate().take(positions[token] + 1) {
                for ((sum, value), tap) in sums.iter_mut().zip(input.row(token - delay)).zip(taps) {
                    *sum += value * tap;
                }
            }
            for sum in sums {
                *sum = math::silu(*sum);
            }
        },
    )
}

pub(super) fn delta_rule(cpu: &Cpu, sequences: &[usize], rule: &DeltaRuleOperands<Cpu>) -> Matrix<Cpu> {
    let heads = rule.decay.columns;
    let size = (rule.channels.columns - 2 * rule.key_heads * rule.key_size) / heads;
    let mut output = super::zeros(rule.channels.rows, heads * size);
    let mut tasks = Vec::new();
    let mut rows = output.buffer.chunks_mut(heads * size);
    let mut origin = 0;
    for &length in sequences {
        let mut by_head: Vec<_> = (0..heads).map(|head| (origin, head, Vec::with_capacity(length))).collect();
        for row in rows.by_ref().take(length) {
            by_head.iter_mut().zip(row.chunks_mut(size)).for_each(|((_, _, outputs), output)| outputs.push(output));
        }
        tasks.extend(by_head);
        origin += length;
    }
    tasks.into_par_iter().for_each(|(origin, head, outputs)| {
        cpu.simd.dispatch(
            #[inline(always)]
            || recur(rule, origin, head, size, outputs),
        );
    });
    output
}

/// One value head over one sequence.
#[inline(always)]
fn recur(rule: &DeltaRuleOperands<Cpu>, origin: usize, head: usize, size: usize, outputs: Vec<&mut [f32]>) {
    let DeltaRuleOperands { channels, gates, decay, step_bias, key_heads, key_size } = *rule;
    let heads = decay.columns;
    let keys_start = key_heads * key_size;
    let key_head = head * key_heads / heads * key_size;
    let mut state = vec![0.0; key_size * size];
    let mut update = vec![0.0; size];
    for (token, output) in (origin..).zip(outputs) {
        let row = channels.row(token);
        let query = &row[key_head..][..key_size];
        let key = &row[keys_start + key_head..][..key_size];
        let key_factor = (math::dot(key, key) + LENGTH_EPSILON).sqrt().recip();
        let query_factor = ((math::dot(query, query) + LENGTH_EPSILON) * key_size as f32).sqrt().recip();
        let step = gates.row(token)[heads + head] + step_bias.row(0)[head];
        let softplus = step.max(0.0) + (-step.abs()).exp().ln_1p();
        let kept = math::exp(-decay.row(0)[head].exp() * softplus);

        update.copy_from_slice(&row[2 * keys_start + head * size..][..size]);
        for (memory, key) in state.chunks(size).zip(key) {
            math::add_scaled(&mut update, memory, -kept * key * key_factor);
        }
        let strength = math::sigmoid(gates.row(token)[head]) * key_factor;
        for ((memory, key), query) in state.chunks_mut(size).zip(key).zip(query) {
            for ((memory, update), output) in memory.iter_mut().zip(&update).zip(output.iter_mut()) {
                *memory = kept * *memory + strength * key * update;
                *output += query * query_factor * *memory;
            }
        }
    }
}

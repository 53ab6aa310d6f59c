//! The recurrences of Gated DeltaNet (Yang et al., 2024) and of Mamba-2 (Dao and Gu, 2024), and the convolution before each.

use rayon::prelude::*;

use super::{Cpu, math};
use crate::{DeltaRuleOperands, Matrix, StateSpaceOperands, View, positions};

/// Added under the root when a query or a key is brought to unit length.
const LENGTH_EPSILON: f32 = 1e-6;

pub(super) fn convolve(
    cpu: &Cpu,
    input: View<Cpu>,
    sequences: &[usize],
    taps: View<Cpu>,
    bias: Option<View<Cpu>>,
) -> Matrix<Cpu> {
    let tap_count = taps.columns / input.columns;
    let positions = positions(sequences);
    // The last tap is for the current token, which has a delay of zero.
    let across_channels = |tap: usize| Vec::from_iter(taps.row(0)[tap..].iter().step_by(tap_count).copied());
    let taps_by_delay = Vec::from_iter((0..tap_count).rev().map(across_channels));
    cpu.build(
        input.rows,
        input.columns,
        #[inline(always)]
        |token, sums| {
            match bias {
                Some(bias) => sums.copy_from_slice(bias.row(0)),
                None => sums.fill(0.0),
            }
            for (delay, delay_taps) in taps_by_delay.iter().enumerate().take(positions[token] + 1) {
                for ((sum, value), tap) in sums.iter_mut().zip(input.row(token - delay)).zip(delay_taps) {
                    *sum += value * tap;
                }
            }
            for sum in sums {
                *sum = math::silu(*sum);
            }
        },
    )
}

/// One head over one sequence.
struct HeadTask<'a> {
    first_token: usize,
    head: usize,
    /// The head's columns of each token's row of the output.
    outputs: Vec<&'a mut [f32]>,
}

pub(super) fn delta_rule(cpu: &Cpu, sequences: &[usize], rule: &DeltaRuleOperands<Cpu>) -> Matrix<Cpu> {
    let heads = rule.decay.columns;
    let query_and_key_columns = 2 * rule.key_heads * rule.key_size;
    let value_size = (rule.channels.columns - query_and_key_columns) / heads;
    each_head(
        cpu,
        sequences,
        [heads, value_size],
        #[inline(always)]
        |task| run_delta_rule(rule, value_size, task),
    )
}

pub(super) fn state_space(cpu: &Cpu, sequences: &[usize], space: &StateSpaceOperands<Cpu>) -> Matrix<Cpu> {
    let heads = space.decay.columns;
    let head_size = space.width() / heads;
    each_head(
        cpu,
        sequences,
        [heads, head_size],
        #[inline(always)]
        |task| run_state_space(space, head_size, task),
    )
}

/// Has `run` add each head's outputs, for each sequence, to a matrix of zeros.
fn each_head(
    cpu: &Cpu,
    sequences: &[usize],
    [heads, value_size]: [usize; 2],
    run: impl Fn(HeadTask) + Sync,
) -> Matrix<Cpu> {
    let mut output = cpu.build(sequences.iter().sum(), heads * value_size, |_, row| row.fill(0.0));
    let mut tasks = Vec::new();
    let mut rows = output.buffer.chunks_mut(heads * value_size);
    let mut first_token = 0;
    for &length in sequences {
        let mut by_head =
            Vec::from_iter((0..heads).map(|head| HeadTask { first_token, head, outputs: Vec::with_capacity(length) }));
        for row in rows.by_ref().take(length) {
            for (task, columns) in by_head.iter_mut().zip(row.chunks_mut(value_size)) {
                task.outputs.push(columns);
            }
        }
        tasks.extend(by_head);
        first_token += length;
    }
    tasks.into_par_iter().for_each(|task| {
        cpu.vectorized(
            #[inline(always)]
            || run(task),
        );
    });
    output
}

#[inline(always)]
fn run_delta_rule(rule: &DeltaRuleOperands<Cpu>, value_size: usize, task: HeadTask) {
    let DeltaRuleOperands { channels, gates, decay, step_bias, key_heads, key_size } = *rule;
    let HeadTask { first_token, head, outputs } = task;
    let heads = decay.columns;
    let key_head = head * key_heads / heads;
    let all_keys_width = key_heads * key_size;
    let query_start = key_head * key_size;
    let key_start = all_keys_width + query_start;
    let value_start = 2 * all_keys_width + head * value_size;

    // The state is `[key_size, value_size]`.
    let mut state = vec![0.0; key_size * value_size];
    let mut deltas = vec![0.0; value_size];
    for (token, output) in (first_token..).zip(outputs) {
        let row = channels.row(token);
        let query = &row[query_start..][..key_size];
        let key = &row[key_start..][..key_size];
        let key_factor = (math::dot(key, key) + LENGTH_EPSILON).sqrt().recip();
        let query_factor = ((math::dot(query, query) + LENGTH_EPSILON) * key_size as f32).sqrt().recip();
        let step = gates.row(token)[heads + head] + step_bias.row(0)[head];
        let retention = math::exp(-decay.row(0)[head].exp() * math::softplus(step));

        // The delta is the value, less what the decayed state already gives for this key.
        deltas.copy_from_slice(&row[value_start..][..value_size]);
        for (state_row, k) in state.chunks(value_size).zip(key) {
            math::add_scaled(&mut deltas, state_row, -retention * k * key_factor);
        }
        let strength = math::sigmoid(gates.row(token)[head]) * key_factor;
        for ((state_row, k), q) in state.chunks_mut(value_size).zip(key).zip(query) {
            for ((entry, delta), sum) in state_row.iter_mut().zip(&deltas).zip(output.iter_mut()) {
                *entry = retention * *entry + strength * k * delta;
                *sum += q * query_factor * *entry;
            }
        }
    }
}

#[inline(always)]
fn run_state_space(space: &StateSpaceOperands<Cpu>, head_size: usize, task: HeadTask) {
    let StateSpaceOperands { channels, steps, decay, step_bias, skip, groups, state_size, least_step } = *space;
    let HeadTask { first_token, head, outputs } = task;
    let write_start = space.width() + head * groups / decay.columns * state_size;
    let read_start = write_start + groups * state_size;
    let rate = decay.row(0)[head].exp();

    // The state is `[state_size, head_size]`.
    let mut state = vec![0.0; state_size * head_size];
    for (token, output) in (first_token..).zip(outputs) {
        let row = channels.row(token);
        let inputs = &row[head * head_size..][..head_size];
        let step = math::softplus(steps.row(token)[head] + step_bias.row(0)[head]).clamp(least_step, f32::INFINITY);
        let retention = math::exp(-rate * step);
        math::add_scaled(output, inputs, skip.row(0)[head]);
        for ((state_row, write), read) in state.chunks_mut(head_size).zip(&row[write_start..]).zip(&row[read_start..]) {
            let strength = step * write;
            for ((entry, input), sum) in state_row.iter_mut().zip(inputs).zip(output.iter_mut()) {
                *entry = retention * *entry + strength * input;
                *sum += read * *entry;
            }
        }
    }
}

//! Operations on each row by itself.

use narrowcast_codec::{Element, NonFinite, Rounding, Rows, ScaleRule, round_nvfp4_inputs};

use super::{Cpu, math};
use crate::{Axis, Gate, Matrix, Normalization, Rotation, View, positions, tiles};

/// Columns are summed in runs of this many rows. It is fixed, so the thread count does not change the order of a sum.
const COLUMN_SUM_ROWS: usize = 128;

pub(super) fn normalize(cpu: &Cpu, input: View<Cpu>, norm: &Normalization<Cpu>) -> Matrix<Cpu> {
    let weights = norm.weight.row(0);
    let size = norm.weight.columns;
    assert!(input.columns.is_multiple_of(size));
    cpu.build(
        input.rows,
        input.columns,
        #[inline(always)]
        |row, output| {
            for (values, normed) in input.row(row).chunks(size).zip(output.chunks_mut(size)) {
                let mean = if norm.bias.is_some() { math::total(values) / size as f32 } else { 0.0 };
                let squares = math::sum(values, values, |value, _| (value - mean) * (value - mean));
                let factor = (squares / size as f32 + norm.epsilon).sqrt().recip();
                for ((slot, value), weight) in normed.iter_mut().zip(values).zip(weights) {
                    *slot = (value - mean) * factor * (norm.offset + weight);
                }
                if let Some(bias) = norm.bias {
                    math::add_scaled(normed, bias.row(0), 1.0);
                }
            }
        },
    )
}

pub(super) fn rotate(cpu: &Cpu, heads: &mut Matrix<Cpu>, sequences: &[usize], rotation: &Rotation) {
    let Rotation { head_size, start, frequencies, magnitude, interleaved } = *rotation;
    let pairs = frequencies.len();
    let positions = positions(sequences);
    let longest = sequences.iter().copied().max().unwrap_or(0);
    // Each position has a row of cosines, and then of sines.
    let table = cpu.build(longest, 2 * pairs, |position, row| {
        for (pair, frequency) in frequencies.iter().enumerate() {
            let (sine, cosine) = (position as f32 * frequency).sin_cos();
            row[pair] = cosine * magnitude;
            row[pairs + pair] = sine * magnitude;
        }
    });
    cpu.each_row(
        heads,
        #[inline(always)]
        |token, row| {
            let (cosines, sines) = table.view().row(positions[token]).split_at(pairs);
            for head in row.chunks_mut(head_size) {
                let rotated = &mut head[start..][..2 * pairs];
                let angles = cosines.iter().zip(sines);
                if interleaved {
                    for ([a, b], (cos, sin)) in rotated.as_chunks_mut().0.iter_mut().zip(angles) {
                        rotate_pair(a, b, *cos, *sin);
                    }
                } else {
                    let (first, second) = rotated.split_at_mut(pairs);
                    for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(angles) {
                        rotate_pair(a, b, *cos, *sin);
                    }
                }
            }
        },
    );
}

#[inline(always)]
fn rotate_pair(first: &mut f32, second: &mut f32, cos: f32, sin: f32) {
    let x = *first;
    let y = *second;
    *first = x * cos - y * sin;
    *second = y * cos + x * sin;
}

pub(super) fn gate(cpu: &Cpu, kind: Gate, gates: View<Cpu>, values: View<Cpu>) -> Matrix<Cpu> {
    assert!(gates.columns == values.columns || gates.columns == 1);
    cpu.build(
        values.rows,
        values.columns,
        #[inline(always)]
        |row, gated| {
            let gates = gates.row(row);
            let values = values.row(row);
            // With the choice inside it, the loop would not be vectorized.
            match kind {
                Gate::Silu => gate_row(gates, values, gated, math::silu),
                Gate::GeluTanh => gate_row(gates, values, gated, math::gelu_tanh),
                Gate::Sigmoid => gate_row(gates, values, gated, math::sigmoid),
                Gate::Relu => gate_row(gates, values, gated, |gate| gate.clamp(0.0, f32::INFINITY)),
                Gate::ClampedSilu(limit) => {
                    for ((slot, value), gate) in gated.iter_mut().zip(values).zip(gates) {
                        *slot = value.clamp(-limit, limit) * math::silu(gate.clamp(f32::NEG_INFINITY, limit));
                    }
                }
            }
        },
    )
}

#[inline(always)]
fn gate_row(gates: &[f32], values: &[f32], gated: &mut [f32], activation: impl Fn(f32) -> f32) {
    if let [shared] = gates {
        let factor = activation(*shared);
        return gated.iter_mut().zip(values).for_each(|(slot, value)| *slot = value * factor);
    }
    for ((slot, value), gate) in gated.iter_mut().zip(values).zip(gates) {
        *slot = value * activation(*gate);
    }
}

pub(super) fn clamped_gate(cpu: &Cpu, pairs: View<Cpu>, alpha: f32, limit: f32) -> Matrix<Cpu> {
    cpu.build(
        pairs.rows,
        pairs.columns / 2,
        #[inline(always)]
        |row, gated| {
            for (slot, &[gate, value]) in gated.iter_mut().zip(pairs.row(row).as_chunks().0) {
                let gate = gate.clamp(f32::NEG_INFINITY, limit);
                *slot = gate * math::sigmoid(alpha * gate) * (value.clamp(-limit, limit) + 1.0);
            }
        },
    )
}

pub(super) fn scatter_add(cpu: &Cpu, to: &mut Matrix<Cpu>, from: View<Cpu>, rows: &[usize], factors: &[f32]) {
    assert_eq!(from.rows, rows.len());
    assert_eq!(factors.len(), rows.len());
    assert_eq!(from.columns, to.columns);
    // For each row of `to`, a linked list of the rows that it takes.
    let mut first = vec![None; to.rows];
    let mut next = vec![None; rows.len()];
    for (index, &row) in rows.iter().enumerate().rev() {
        next[index] = first[row].replace(index);
    }
    cpu.each_row(
        to,
        #[inline(always)]
        |row, sums| {
            for index in std::iter::successors(first[row], |&index| next[index]) {
                math::add_scaled(sums, from.row(index), factors[index]);
            }
        },
    );
}

pub(super) fn round(cpu: &Cpu, input: View<Cpu>, rounding: Rounding) -> Matrix<Cpu> {
    let Rounding { format, rule } = rounding;
    let group = rounding.group_length(input.columns);
    if rule == ScaleRule::Static {
        return cpu.build(
            input.rows,
            input.columns,
            #[inline(always)]
            |row, output| {
                for (values, rounded) in input.row(row).chunks(group).zip(output.chunks_mut(group)) {
                    round_nvfp4_inputs(values, rounded);
                }
            },
        );
    }
    let scale_type = format.encoded_scale_type();
    cpu.build(input.rows, input.columns, |row, output| {
        let mut code_buffer = vec![0; format.code_bytes(1, group)];
        let mut scale = vec![0; scale_type.size()];
        for (values, rounded) in input.row(row).chunks(group).zip(output.chunks_mut(group)) {
            let rows = Rows { element: Element::F32, columns: values.len(), bytes: bytemuck::cast_slice(values) };
            let codes = &mut code_buffer[..format.code_bytes(1, values.len())];
            match cpu.kernels.encode(format, rule, rows, codes, &mut scale) {
                Ok(_) => cpu.kernels.decode_row(format, codes, &[scale_type.read(&scale)], rounded),
                Err(NonFinite) => rounded.fill(f32::NAN),
            }
        }
    })
}

pub(super) fn rescale(cpu: &Cpu, matrix: &mut Matrix<Cpu>, axis: Axis, factors: &[f32]) {
    let columns = matrix.columns;
    let member_rows = match axis {
        Axis::Rows => 1,
        Axis::Columns => matrix.rows / (factors.len() / columns),
    };
    cpu.each_row(
        matrix,
        #[inline(always)]
        |row, values| match axis {
            Axis::Rows => values.iter_mut().for_each(|value| *value *= factors[row]),
            Axis::Columns => {
                for (value, factor) in values.iter_mut().zip(&factors[row / member_rows * columns..][..columns]) {
                    *value *= factor;
                }
            }
        },
    );
}

pub(super) fn add_column_squares(cpu: &Cpu, total: &mut [f32], from: View<Cpu>) {
    let runs = Vec::from_iter(tiles(0..from.rows, COLUMN_SUM_ROWS));
    let run_sums = cpu.build(
        runs.len(),
        from.columns,
        #[inline(always)]
        |run, sums| {
            sums.fill(0.0);
            for row in runs[run].clone() {
                for (sum, value) in sums.iter_mut().zip(from.row(row)) {
                    *sum += value * value;
                }
            }
        },
    );
    for sums in run_sums.buffer.chunks(from.columns) {
        math::add_scaled(total, sums, 1.0);
    }
}

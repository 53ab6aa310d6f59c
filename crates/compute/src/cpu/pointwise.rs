//! Operations on each row by itself.

use narrowcast_codec::{Element, NonFinite, Rounding, Rows};

use super::{Cpu, math, positions, tiles};
use crate::{Axis, Gate, Matrix, Normalization, Rotation, View};

pub(super) fn normalize(cpu: &Cpu, input: View<Cpu>, norm: &Normalization<Cpu>) -> Matrix<Cpu> {
    let weights = norm.weight.row(0);
    let size = norm.weight.columns;
    assert!(input.columns.is_multiple_of(size));
    cpu.build(
        input.rows,
        input.columns,
        #[inline(always)]
        |row, normed| {
            for (values, normed) in input.row(row).chunks(size).zip(normed.chunks_mut(size)) {
                let mean = if norm.bias.is_some() { math::total(values) / size as f32 } else { 0.0 };
                let squares = math::sum(values, values, |value, _| (value - mean) * (value - mean));
                let factor = (squares / size as f32 + norm.epsilon).sqrt().recip();
                for ((normed, value), weight) in normed.iter_mut().zip(values).zip(weights) {
                    *normed = (value - mean) * factor * (norm.offset + weight);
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
    let table = cpu.build(sequences.iter().copied().max().unwrap_or(0), 2 * pairs, |position, row| {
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
                let turning = &mut head[start..][..2 * pairs];
                let angles = cosines.iter().zip(sines);
                if interleaved {
                    for ([a, b], (cos, sin)) in turning.as_chunks_mut().0.iter_mut().zip(angles) {
                        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                    }
                } else {
                    let (first, second) = turning.split_at_mut(pairs);
                    for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(angles) {
                        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                    }
                }
            }
        },
    );
}

pub(super) fn gate(cpu: &Cpu, kind: Gate, gates: View<Cpu>, values: View<Cpu>) -> Matrix<Cpu> {
    assert!(gates.columns == values.columns || gates.columns == 1);
    cpu.build(
        values.rows,
        values.columns,
        #[inline(always)]
        |row, gated| {
            match gates.row(row) {
                [shared] => gated.fill(*shared),
                gates => gated.copy_from_slice(gates),
            }
            for (gated, value) in gated.iter_mut().zip(values.row(row)) {
                *gated = value
                    * match kind {
                        Gate::Silu => math::silu(*gated),
                        Gate::GeluTanh => math::gelu_tanh(*gated),
                        Gate::Sigmoid => math::sigmoid(*gated),
                    };
            }
        },
    )
}

pub(super) fn clamped_gate(cpu: &Cpu, pairs: View<Cpu>, alpha: f32, limit: f32) -> Matrix<Cpu> {
    cpu.build(
        pairs.rows,
        pairs.columns / 2,
        #[inline(always)]
        |row, gated| {
            for (gated, &[gate, value]) in gated.iter_mut().zip(pairs.row(row).as_chunks().0) {
                let gate = gate.clamp(f32::NEG_INFINITY, limit);
                *gated = gate * math::sigmoid(alpha * gate) * (value.clamp(-limit, limit) + 1.0);
            }
        },
    )
}

pub(super) fn scatter_add(cpu: &Cpu, to: &mut Matrix<Cpu>, from: View<Cpu>, rows: &[usize], factors: &[f32]) {
    assert_eq!([from.rows, factors.len(), from.columns], [rows.len(), rows.len(), to.columns]);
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
    let scale_type = format.spec().group_scale.expect("activations have a scale for each group");
    cpu.build(input.rows, input.columns, |row, rounded| {
        let mut codes = vec![0; format.code_bytes(1, group)];
        let mut scale = vec![0; scale_type.size()];
        for (values, rounded) in input.row(row).chunks(group).zip(rounded.chunks_mut(group)) {
            let rows = Rows { element: Element::F32, columns: values.len(), bytes: bytemuck::cast_slice(values) };
            let codes = &mut codes[..format.code_bytes(1, values.len())];
            match cpu.kernels.encode(format, rule, rows, codes, &mut scale) {
                Ok(_) => cpu.kernels.decode_row(format, codes, &[scale_type.read(&scale)], rounded),
                Err(NonFinite) => rounded.fill(f32::NAN),
            }
        }
    })
}

pub(super) fn rescale(cpu: &Cpu, matrix: &mut Matrix<Cpu>, axis: Axis, factors: &[f32]) {
    assert_eq!(factors.len(), if axis == Axis::Rows { matrix.rows } else { matrix.columns });
    cpu.each_row(
        matrix,
        #[inline(always)]
        |row, values| match axis {
            Axis::Rows => values.iter_mut().for_each(|value| *value *= factors[row]),
            Axis::Columns => values.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor),
        },
    );
}

pub(super) fn squares(cpu: &Cpu, from: View<Cpu>, axis: Axis) -> Vec<f32> {
    if axis == Axis::Rows {
        return cpu.map_rows(
            from.rows,
            #[inline(always)]
            |row| math::dot(from.row(row), from.row(row)),
        );
    }
    let runs = Vec::from_iter(tiles(0..from.rows, 128));
    let mut total = vec![0.0; from.columns];
    let partial = cpu.build(
        runs.len(),
        from.columns,
        #[inline(always)]
        |run, sums| {
            for row in runs[run].clone() {
                sums.iter_mut().zip(from.row(row)).for_each(|(sum, value)| *sum += value * value);
            }
        },
    );
    partial.buffer.chunks(from.columns).for_each(|sums| math::add_scaled(&mut total, sums, 1.0));
    total
}

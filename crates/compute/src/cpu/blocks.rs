//! Rows of activations in blocks of the host's memory.

use std::ops::Range;

use rayon::prelude::*;

use super::{Cpu, TASK_VALUES, math};
use crate::{Matrix, RowFormat, RowPlace, View};

pub(super) fn read_rows(cpu: &Cpu, runs: &[(&Vec<f32>, Range<usize>)], format: RowFormat) -> Matrix<Cpu> {
    let mut rows: Vec<&[u8]> = Vec::new();
    for (block, run) in runs {
        let bytes: &[u8] = bytemuck::cast_slice(block);
        rows.extend(bytes[format.byte_range(run)].chunks(format.bytes()));
    }
    cpu.build(
        rows.len(),
        format.columns,
        #[inline(always)]
        |row, values| {
            if !format.is_bf16 {
                return values.copy_from_slice(bytemuck::cast_slice(rows[row]));
            }
            for (value, &bits) in values.iter_mut().zip(bytemuck::cast_slice::<u8, u16>(rows[row])) {
                *value = f32::from_bits(u32::from(bits) << u16::BITS);
            }
        },
    )
}

pub(super) fn write_rows(cpu: &Cpu, runs: &mut [(&mut Vec<f32>, Range<usize>)], format: RowFormat, from: View<Cpu>) {
    let mut rows: Vec<&mut [u8]> = Vec::new();
    for (block, run) in runs {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(block);
        rows.extend(bytes[format.byte_range(run)].chunks_mut(format.bytes()));
    }
    assert_eq!([rows.len(), format.columns], [from.rows, from.columns]);
    rows.into_par_iter().enumerate().with_min_len(TASK_VALUES.div_ceil(from.columns)).for_each(|(row, bytes)| {
        if !format.is_bf16 {
            return bytes.copy_from_slice(bytemuck::cast_slice(from.row(row)));
        }
        cpu.vectorized(
            #[inline(always)]
            || {
                for (bits, &value) in bytemuck::cast_slice_mut::<u8, u16>(bytes).iter_mut().zip(from.row(row)) {
                    *bits = math::nearest_bf16(value);
                }
            },
        );
    });
}

pub(super) fn gather_rows(cpu: &Cpu, blocks: &[&Vec<f32>], rows: &[RowPlace], columns: usize) -> Matrix<Cpu> {
    cpu.build(rows.len(), columns, |index, values| {
        let RowPlace { block, row } = rows[index];
        values.copy_from_slice(&blocks[block][row * columns..][..columns]);
    })
}

pub(super) fn add_to_rows(
    cpu: &Cpu,
    blocks: &mut [&mut Vec<f32>],
    from: View<Cpu>,
    rows: &[RowPlace],
    factors: &[f32],
) {
    let mut sources_by_block = vec![Vec::new(); blocks.len()];
    for (source, place) in rows.iter().enumerate() {
        sources_by_block[place.block].push(source);
    }
    blocks.par_iter_mut().zip(sources_by_block).for_each(|(block, sources)| {
        cpu.vectorized(
            #[inline(always)]
            || {
                for source in sources {
                    let sums = &mut block[rows[source].row * from.columns..][..from.columns];
                    math::add_scaled(sums, from.row(source), factors[source]);
                }
            },
        );
    });
}

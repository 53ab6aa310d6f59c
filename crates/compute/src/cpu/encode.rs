//! Packs the codes of a weight under scales that are already chosen.

use narrowcast_codec::{Format, Grid, Packing};
use rayon::prelude::*;

use super::Cpu;
use crate::View;

pub(super) fn encode(cpu: &Cpu, values: View<Cpu>, scales: View<Cpu>, format: Format) -> Vec<u8> {
    let [_, group_width] = format.group_shape(values.columns);
    let mut codes = vec![0; format.code_bytes(values.rows, values.columns)];
    let spec = format.spec();
    codes.par_chunks_mut(format.code_bytes(1, values.columns)).enumerate().for_each(|(row, row_codes)| {
        cpu.vectorized(
            #[inline(always)]
            || {
                let groups =
                    row_codes.chunks_mut(format.code_bytes(1, group_width)).zip(values.row(row).chunks(group_width));
                for ((group_codes, group_values), scale) in groups.zip(scales.row(row)) {
                    pack(spec.packing, spec.grid, group_values, scale.recip(), group_codes);
                }
            },
        );
    });
    codes
}

/// The codes of values that share a scale.
#[inline(always)]
fn pack(packing: Packing, grid: Grid, values: &[f32], inverse_scale: f32, codes: &mut [u8]) {
    match packing {
        Packing::Bytes => write_codes(grid, values, inverse_scale, codes),
        Packing::Nibbles => {
            // Codes are found a vector's worth at a time, and only then paired.
            const CHUNK: usize = 32;
            for (chunk, pairs) in values.chunks(CHUNK).zip(codes.chunks_mut(CHUNK / 2)) {
                let mut nibbles = [0; CHUNK];
                write_codes(grid, chunk, inverse_scale, &mut nibbles);
                for (pair, [low, high]) in pairs.iter_mut().zip(nibbles.as_chunks().0) {
                    *pair = low | high << 4;
                }
            }
        }
    }
}

#[inline(always)]
fn write_codes(grid: Grid, values: &[f32], inverse_scale: f32, codes: &mut [u8]) {
    for (code, value) in codes.iter_mut().zip(values) {
        *code = grid.exact_code(grid.nearest(value * inverse_scale));
    }
}

//! The packing and the kernel for AVX-512 BF16.
#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::mem::transmute;

use faer::Accum;

use super::{KERNEL_ROWS, KernelCall, PANEL_LINES, Step};
use crate::{Cpu, View, tiles};

/// The f32 values in a vector.
const LANES: usize = 16;
/// Packing reads many short runs, which the CPU does not foresee. It asks for values so far along a row beforehand,
const PREFETCHED_VALUES: usize = 8 * LANES;
/// or so many rows further down.
const PREFETCHED_ROWS: usize = 16;

/// Shows that this CPU has AVX-512 with BF16.
#[derive(Clone, Copy)]
pub(super) struct Instructions(());

impl Instructions {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("avx512bw")).then_some(Self(()))
    }

    /// Fills panels whose lines are the rows of `from`.
    pub fn pack_rows(self, from: View<Cpu>, panels: &mut [Step]) {
        // SAFETY: `self` shows that the CPU has the features.
        unsafe { pack_rows(from, panels) }
    }

    /// Fills panels whose lines are the columns of `from`.
    pub fn pack_columns(self, from: View<Cpu>, panels: &mut [Step]) {
        // SAFETY: as above.
        unsafe { pack_columns(from, panels) }
    }

    pub fn multiply(self, call: KernelCall) {
        // SAFETY: as above.
        unsafe {
            match call.into.ncols().div_ceil(PANEL_LINES) {
                1 => multiply::<1>(call),
                2 => multiply::<2>(call),
                _ => multiply::<3>(call),
            }
        }
    }
}

/// Selects the lanes that `count` values fill.
fn first_lanes(count: usize) -> __mmask16 {
    ((1u32 << count.min(LANES)) - 1) as __mmask16
}

/// The values from `first` on, and zeros past their end.
#[target_feature(enable = "avx512f")]
fn load(values: &[f32], first: usize) -> __m512 {
    let rest = values.get(first..).unwrap_or_default();
    // SAFETY: the mask leaves out every lane that lies outside `rest`.
    unsafe { _mm512_maskz_loadu_ps(first_lanes(rest.len()), rest.as_ptr()) }
}

/// Asks for the cache line at an index, which may lie past the end.
#[target_feature(enable = "sse")]
fn prefetch(values: &[f32], index: usize) {
    _mm_prefetch::<_MM_HINT_T0>(values.as_ptr().wrapping_add(index).cast());
}

/// Rounds 32 values to BF16, with ties to even.
#[target_feature(enable = "avx512f,avx512bf16")]
fn narrow(low: __m512, high: __m512) -> __m512i {
    // SAFETY: both types are any 64 bytes.
    unsafe { transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(high, low)) }
}

#[target_feature(enable = "avx512f,avx512bf16")]
fn pack_rows(from: View<Cpu>, panels: &mut [Step]) {
    let steps = from.columns.div_ceil(2);
    for (rows, panel) in tiles(0..from.rows, PANEL_LINES).zip(panels.chunks_mut(steps)) {
        let mut lines: [&[f32]; PANEL_LINES] = [&[]; PANEL_LINES];
        for (line, row) in lines.iter_mut().zip(rows) {
            *line = from.row(row);
        }
        for (square, square_steps) in panel.chunks_mut(LANES).enumerate() {
            let first = square * 2 * LANES;
            let mut words = [_mm512_setzero_si512(); PANEL_LINES];
            for (line_words, line) in words.iter_mut().zip(lines) {
                prefetch(line, first + PREFETCHED_VALUES);
                prefetch(line, first + PREFETCHED_VALUES + LANES);
                *line_words = narrow(load(line, first), load(line, first + LANES));
            }
            for (step, step_words) in square_steps.iter_mut().zip(transpose(words)) {
                *step = bytemuck::cast(step_words);
            }
        }
    }
}

/// Interleaving the two halves of a list of 16 vectors four times transposes it.
#[target_feature(enable = "avx512f")]
fn transpose(mut vectors: [__m512i; LANES]) -> [__m512i; LANES] {
    const HALF: usize = LANES / 2;
    let low_halves = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    let high_halves = _mm512_add_epi32(low_halves, _mm512_set1_epi32(HALF as i32));
    for _ in 0..LANES.ilog2() {
        let before = vectors;
        for index in 0..HALF {
            vectors[2 * index] = _mm512_permutex2var_epi32(before[index], low_halves, before[HALF + index]);
            vectors[2 * index + 1] = _mm512_permutex2var_epi32(before[index], high_halves, before[HALF + index]);
        }
    }
    vectors
}

#[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
fn pack_columns(from: View<Cpu>, panels: &mut [Step]) {
    let steps = from.rows.div_ceil(2);
    let pairs: [[u16; 2]; LANES] = std::array::from_fn(|lane| [lane as u16, (LANES + lane) as u16]);
    let interleaving: __m512i = bytemuck::cast(pairs);
    for step in 0..steps {
        let earlier = from.row(2 * step);
        let later = if 2 * step + 1 < from.rows { from.row(2 * step + 1) } else { &[] };
        for panel in 0..from.columns.div_ceil(PANEL_LINES) {
            let first = panel * PANEL_LINES;
            prefetch(earlier, first + PREFETCHED_ROWS * from.stride);
            prefetch(later, first + PREFETCHED_ROWS * from.stride);
            let words = _mm512_permutexvar_epi16(interleaving, narrow(load(earlier, first), load(later, first)));
            panels[panel * steps + step] = bytemuck::cast(words);
        }
    }
}

#[target_feature(enable = "avx512f,avx512bf16")]
fn multiply<const PANELS: usize>(call: KernelCall) {
    let KernelCall { left, first_line, right, mut into, mode, factor } = call;
    assert!(first_line + KERNEL_ROWS <= PANEL_LINES && right.iter().all(|panel| panel.len() == left.len()));
    let mut sums = [[_mm512_setzero_ps(); PANELS]; KERNEL_ROWS];
    for (step, left_words) in left.iter().enumerate() {
        // SAFETY: the assertion above keeps each index in its slice, and all these vector types are any 64 bytes.
        unsafe {
            let columns: [__m512bh; PANELS] =
                std::array::from_fn(|panel| transmute::<Step, __m512bh>(*right[panel].get_unchecked(step)));
            for (row, row_sums) in sums.iter_mut().enumerate() {
                let pair = _mm512_set1_epi32(*left_words.get_unchecked(first_line + row) as i32);
                for (sum, column) in row_sums.iter_mut().zip(columns) {
                    *sum = _mm512_dpbf16_ps(*sum, transmute::<__m512i, __m512bh>(pair), column);
                }
            }
        }
    }

    let factor = _mm512_set1_ps(factor);
    for (row, row_sums) in sums.into_iter().enumerate().take(into.nrows()) {
        let values = into.as_mut().row_mut(row).try_as_row_major_mut().expect("rows are contiguous").as_slice_mut();
        for (part, sum) in values.chunks_mut(LANES).zip(row_sums) {
            let before = if mode == Accum::Add { load(part, 0) } else { _mm512_setzero_ps() };
            // SAFETY: the mask leaves out every lane that lies outside `part`.
            unsafe {
                _mm512_mask_storeu_ps(part.as_mut_ptr(), first_lanes(part.len()), _mm512_fmadd_ps(sum, factor, before))
            };
        }
    }
}

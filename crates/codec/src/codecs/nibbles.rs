//! The encoders of NVFP4 and INT4, which search for their scales, and the decoder of every four-bit format.

use super::search::ScaleSearch;
use super::{DecodeInput, EncodeInput};
use crate::element::{NonFinite, finite_peak};
use crate::floats::Widen;
use crate::format::Format;
use crate::grid::Grid;
use crate::loss::{LANES, Loss, ScalarSums};
use crate::minifloat::{E2M1, F32_MANTISSA_BITS};
use crate::simd::lanes::Lanes;
use crate::simd::vector::{self, VectorSums};
use crate::task::Task;

/// A value for each of the groups that are searched side by side.
type Across = [f32; LANES];

pub(crate) struct NibbleEncode<'a>(pub EncodeInput<'a>);

impl Task for NibbleEncode<'_> {
    type Output = Result<Loss, NonFinite>;

    fn scalar(self) -> Self::Output {
        let EncodeInput { format, rule, rows, codes, scales } = self.0;
        let grid = format.spec().grid;
        let search = ScaleSearch::of(format).expect("this codec searches");
        let length = format.column_multiple();
        let mut outputs = codes.chunks_mut(length / 2).zip(scales.as_chunks_mut().0);
        let mut loss = Loss::default();
        for row in rows.bytes.chunks(rows.row_bytes()) {
            let mut sums = ScalarSums::default();
            for (bytes, (pairs, slot)) in row.chunks(length * rows.element.size()).zip(&mut outputs) {
                let peak = f32::from_bits(finite_peak(rows.element.peak_bits(bytes))?);
                let values = Vec::from_iter(rows.element.read_each(bytes));
                let candidates = search.plain(rule).iter().map(|&peak_value| search.candidate(peak, peak_value));
                let cost = |&scale: &f32| {
                    let errors = values.iter().map(|&value| squared_error(grid, value * scale.recip()));
                    errors.fold(0.0, |sum, error| sum + error) * relative_square(scale, peak)
                };
                let scale = candidates.min_by(|left, right| cost(left).total_cmp(&cost(right))).expect("there is one");
                *slot = bf16_bytes(scale);
                pairs.fill(0);
                let mut group = ScalarSums::default();
                for (index, value) in values.iter().enumerate() {
                    let scaled = value / scale;
                    pairs[index / 2] |= grid.exact_code(grid.nearest(scaled)) << (4 * (index % 2));
                    group.add(index, scaled, grid.nearest(scaled));
                }
                sums.add_group(&group, scale);
            }
            loss += sums.loss();
        }
        Ok(loss)
    }

    #[inline(always)]
    fn vector<L: Lanes>(self) -> Self::Output {
        // A constant format in each arm gives each its own inner loops.
        match self.0.format {
            Format::Nvfp4 => encode::<L, 16>(self.0, Format::Nvfp4),
            Format::Int4Group32 => encode::<L, 32>(self.0, Format::Int4Group32),
            Format::Int4Group64 => encode::<L, 64>(self.0, Format::Int4Group64),
            Format::Int4Group128 => encode::<L, 128>(self.0, Format::Int4Group128),
            _ => self.scalar(),
        }
    }
}

#[inline(always)]
fn squared_error(grid: Grid, scaled: f32) -> f32 {
    let error = scaled - grid.nearest(scaled);
    error * error
}

/// Turns a cost in units of `scale` into one that compares among a group's candidates, and cannot overflow.
#[inline(always)]
fn relative_square(scale: f32, peak: f32) -> f32 {
    let relative = scale / if peak > scale { peak } else { scale };
    relative * relative
}

#[inline(always)]
fn bf16_bytes(exact: f32) -> [u8; 2] {
    ((exact.to_bits() >> 16) as u16).to_le_bytes()
}

/// Searches sixteen groups side by side, so that no sum runs across a vector.
#[inline(always)]
fn encode<L: Lanes, const LENGTH: usize>(input: EncodeInput, format: Format) -> Result<Loss, NonFinite> {
    let EncodeInput { rule, rows, codes, scales, .. } = input;
    let grid = format.spec().grid;
    let search = ScaleSearch::of(format).expect("this codec searches");
    // Sixteen rows are whole tiles of groups, whatever their length. What follows the last row only pads a tile.
    let mut values = vec![0.0; LANES * rows.columns];
    let mut chosen = vec![[0.0; LANES]; rows.columns / LENGTH];
    let mut outputs =
        codes.chunks_mut(rows.columns / 2).zip(scales.as_chunks_mut().0.chunks_mut(rows.columns / LENGTH));
    let mut loss = Loss::default();
    for bytes in rows.bytes.chunks(LANES * rows.row_bytes()) {
        let count = bytes.len() / rows.element.size();
        Widen { element: rows.element, bytes, values: &mut values[..count] }.scalar();
        let tiles = values.as_chunks::<LENGTH>().0.as_chunks::<LANES>().0;
        for (tile, tile_scales) in tiles.iter().zip(&mut chosen).take(count.div_ceil(LANES * LENGTH)) {
            *tile_scales = choose_scales::<L, LENGTH>(grid, &search, search.plain(rule), tile)?;
        }
        let each_row = values[..count].chunks(rows.columns).zip(chosen.as_flattened().chunks(rows.columns / LENGTH));
        for ((row, row_scales), (pairs, slots)) in each_row.zip(&mut outputs) {
            loss += round_row::<L, LENGTH>(grid, row, row_scales, pairs);
            for (slot, &scale) in slots.iter_mut().zip(row_scales) {
                *slot = bf16_bytes(scale);
            }
        }
    }
    Ok(loss)
}

#[inline(always)]
fn choose_scales<L: Lanes, const LENGTH: usize>(
    grid: Grid,
    search: &ScaleSearch,
    peak_values: &[f32],
    tile: &[[f32; LENGTH]; LANES],
) -> Result<Across, NonFinite> {
    let mut turned = [[0.0; LANES]; LENGTH];
    for (lane, group) in tile.iter().enumerate() {
        for (across, &value) in turned.iter_mut().zip(group) {
            across[lane] = value;
        }
    }
    let mut peaks = L::splat(0);
    for across in &turned {
        peaks = peaks.max(vector::magnitude(load(across)));
    }
    finite_peak(peaks.largest())?;
    let peaks = peaks.to_array();

    let mut best_scales = [0.0; LANES];
    let mut best_costs = [f32::INFINITY; LANES];
    for &peak_value in peak_values {
        let mut scales = [0.0; LANES];
        let mut inverses = [0.0; LANES];
        for lane in 0..LANES {
            scales[lane] = search.candidate(f32::from_bits(peaks[lane]), peak_value);
            inverses[lane] = scales[lane].recip();
        }
        let mut costs = L::splat(0);
        for across in &turned {
            let values = load::<L>(across);
            let scaled = vector::magnitude(values).fmul(load(&inverses));
            let error = scaled.fsub(nearest(grid, scaled, values).0);
            costs = costs.fadd(error.fmul(error));
        }
        let costs: Across = bytemuck::cast(costs.to_array());
        for lane in 0..LANES {
            let cost = costs[lane] * relative_square(scales[lane], f32::from_bits(peaks[lane]));
            let is_better = cost < best_costs[lane];
            best_scales[lane] = if is_better { scales[lane] } else { best_scales[lane] };
            best_costs[lane] = if is_better { cost } else { best_costs[lane] };
        }
    }
    Ok(best_scales)
}

#[inline(always)]
fn round_row<L: Lanes, const LENGTH: usize>(grid: Grid, row: &[f32], scales: &[f32], pairs: &mut [u8]) -> Loss {
    let mut sums = VectorSums::<L>::new();
    let groups = row.as_chunks::<LENGTH>().0.iter().zip(pairs.chunks_exact_mut(LENGTH / 2));
    for ((group, group_pairs), &scale) in groups.zip(scales) {
        let mut group_sums = VectorSums::new();
        for (values, pairs) in group.as_chunks().0.iter().zip(group_pairs.as_chunks_mut::<{ LANES / 2 }>().0) {
            let values = load::<L>(values);
            let scaled = vector::magnitude(values).fdiv(L::splat(scale.to_bits()));
            let (rounded, codes) = nearest(grid, scaled, values);
            group_sums.add(scaled, rounded);
            pairs.copy_from_slice(&codes.to_nibbles(codes)[..LANES / 2]);
        }
        sums.add_group(group_sums, scale);
    }
    sums.loss()
}

#[inline(always)]
fn load<L: Lanes>(values: &[f32; LANES]) -> L {
    L::load_f32(bytemuck::cast_ref(values))
}

/// The nearest magnitudes of the grid to `scaled`, and their codes with the signs of `values`.
#[inline(always)]
fn nearest<L: Lanes>(grid: Grid, scaled: L, values: L) -> (L, L) {
    let zero = L::splat(0);
    if let Grid::Float(float) = grid {
        let (rounded, codes) = vector::nearest(float, scaled, L::splat(float.largest().to_bits()));
        return (rounded, codes.or(vector::sign(float, values).where_greater(codes, zero)));
    }
    // The integers reach 7 on one side and 8 on the other.
    let is_negative = values.shift_right(31);
    let step_to_eight = L::splat(8f32.to_bits() - 7f32.to_bits()).where_greater(is_negative, zero);
    let carrier = L::splat(((1 << F32_MANTISSA_BITS) as f32).to_bits());
    let sum = scaled.min(L::splat(7f32.to_bits()).add(step_to_eight)).fadd(carrier);
    let steps = sum.sub(carrier);
    (sum.fsub(carrier), L::splat(8).add(steps).sub(steps.add(steps).where_greater(is_negative, zero)))
}

pub(crate) struct NibbleDecode<'a>(pub DecodeInput<'a>);

impl Task for NibbleDecode<'_> {
    type Output = ();

    #[inline(always)]
    fn scalar(self) {
        let format = self.0.format;
        match (format.spec().grid, format.column_multiple()) {
            (Grid::Float(_), 16) => decode::<16>(self.0, Grid::Float(E2M1)),
            (Grid::Float(_), _) => decode::<32>(self.0, Grid::Float(E2M1)),
            (Grid::Integer { .. }, _) => decode::<32>(self.0, Grid::Integer { bits: 4 }),
        }
    }
}

/// Goes in runs of `RUN` values, of which every group has a whole number.
#[inline(always)]
fn decode<const RUN: usize>(DecodeInput { format, codes, scales, values }: DecodeInput, grid: Grid) {
    let length = format.column_multiple();
    for ((pairs, group), scale) in codes.chunks(length / 2).zip(values.chunks_mut(length)).zip(scales) {
        for (pairs, run) in pairs.chunks_exact(RUN / 2).zip(group.as_chunks_mut::<RUN>().0) {
            let mut nibbles = [0; RUN];
            for (nibbles, pair) in nibbles.as_chunks_mut().0.iter_mut().zip(pairs) {
                *nibbles = [pair & 15, pair >> 4];
            }
            for (value, code) in run.iter_mut().zip(nibbles) {
                *value = grid.value(code) * scale;
            }
        }
    }
}

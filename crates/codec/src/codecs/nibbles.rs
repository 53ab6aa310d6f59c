//! Four-bit codes under searched scales: the encoders and the decoder of NVFP4 and INT4.

use super::search::ScaleSearch;
use super::{DecodeInput, EncodeInput};
use crate::element::{NonFinite, finite_peak};
use crate::floats::Widen;
use crate::format::Format;
use crate::grid::Grid;
use crate::loss::{LANES, Loss, ScalarSums, squared_scale};
use crate::minifloat::{E2M1, MAGNITUDE};
use crate::simd::lanes::Lanes;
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
            Format::Nvfp4 => encode::<16>(self.0, Format::Nvfp4),
            Format::Int4Group32 => encode::<32>(self.0, Format::Int4Group32),
            Format::Int4Group64 => encode::<64>(self.0, Format::Int4Group64),
            Format::Int4Group128 => encode::<128>(self.0, Format::Int4Group128),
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

/// Searches sixteen groups side by side, so that no sum runs across a vector. The compiler vectorizes the loops.
#[inline(always)]
fn encode<const LENGTH: usize>(input: EncodeInput, format: Format) -> Result<Loss, NonFinite> {
    let EncodeInput { rule, rows, codes, scales, .. } = input;
    let grid = format.spec().grid;
    let search = ScaleSearch::of(format).expect("this codec searches");
    // Sixteen rows are whole tiles of groups, whatever their length. What follows the last row only pads a tile.
    let mut values = vec![0.0; LANES * rows.columns];
    let mut chosen = vec![[0.0; LANES]; rows.columns / LENGTH];
    let mut outputs =
        codes.chunks_mut(rows.columns / 2).zip(scales.as_chunks_mut().0.chunks_mut(rows.columns / LENGTH));
    let mut nibbles = vec![0; rows.columns];
    let mut loss = Loss::default();
    for bytes in rows.bytes.chunks(LANES * rows.row_bytes()) {
        let count = bytes.len() / rows.element.size();
        Widen { element: rows.element, bytes, values: &mut values[..count] }.scalar();
        let tiles = values.as_chunks::<LENGTH>().0.as_chunks::<LANES>().0;
        for (tile, tile_scales) in tiles.iter().zip(&mut chosen).take(count.div_ceil(LANES * LENGTH)) {
            *tile_scales = choose_scales(grid, &search, search.plain(rule), tile)?;
        }
        let each_row = values[..count].chunks(rows.columns).zip(chosen.as_flattened().chunks(rows.columns / LENGTH));
        for ((row, row_scales), (pairs, slots)) in each_row.zip(&mut outputs) {
            loss += round_row::<LENGTH>(grid, row, row_scales, &mut nibbles);
            for (pair, nibbles) in pairs.iter_mut().zip(nibbles.as_chunks::<2>().0) {
                *pair = (nibbles[0] | nibbles[1] << 4) as u8;
            }
            for (slot, &scale) in slots.iter_mut().zip(row_scales) {
                *slot = bf16_bytes(scale);
            }
        }
    }
    Ok(loss)
}

#[inline(always)]
fn choose_scales<const LENGTH: usize>(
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
    let mut peaks = [0; LANES];
    for across in &turned {
        for lane in 0..LANES {
            peaks[lane] = peaks[lane].max(across[lane].to_bits() & MAGNITUDE);
        }
    }
    finite_peak(peaks.into_iter().fold(0, u32::max))?;

    let mut best_scales = [0.0; LANES];
    let mut best_costs = [f32::INFINITY; LANES];
    for &peak_value in peak_values {
        let mut scales = [0.0; LANES];
        let mut inverses = [0.0; LANES];
        let mut costs = [0.0; LANES];
        for lane in 0..LANES {
            scales[lane] = search.candidate(f32::from_bits(peaks[lane]), peak_value);
            inverses[lane] = scales[lane].recip();
        }
        for across in &turned {
            for lane in 0..LANES {
                costs[lane] += squared_error(grid, across[lane] * inverses[lane]);
            }
        }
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
fn round_row<const LENGTH: usize>(grid: Grid, row: &[f32], scales: &[f32], codes: &mut [u32]) -> Loss {
    let mut errors = [0.0; LANES];
    let mut energies = [0.0; LANES];
    let mut changed = [0; LANES];
    let groups = row.as_chunks::<LENGTH>().0.iter().zip(codes.as_chunks_mut::<LENGTH>().0);
    for ((group, group_codes), &scale) in groups.zip(scales) {
        let mut group_errors = [0.0; LANES];
        let mut group_energies = [0.0; LANES];
        for (values, codes) in group.as_chunks::<LANES>().0.iter().zip(group_codes.as_chunks_mut::<LANES>().0) {
            for lane in 0..LANES {
                let scaled = values[lane] / scale;
                let rounded = grid.nearest(scaled);
                codes[lane] = grid.exact_code(rounded).into();
                group_errors[lane] += (scaled - rounded) * (scaled - rounded);
                group_energies[lane] += scaled * scaled;
                changed[lane] += u32::from(scaled != rounded);
            }
        }
        let weight = squared_scale(scale);
        for lane in 0..LANES {
            errors[lane] += group_errors[lane] * weight;
            energies[lane] += group_energies[lane] * weight;
        }
    }
    Loss::from_lanes(errors, energies, changed.iter().sum())
}

pub(crate) struct NibbleDecode<'a>(pub DecodeInput<'a>);

impl Task for NibbleDecode<'_> {
    type Output = ();

    #[inline(always)]
    fn scalar(self) {
        match self.0.format.spec().grid {
            Grid::Float(_) => decode::<16>(self.0, Grid::Float(E2M1)),
            Grid::Integer { .. } => decode::<32>(self.0, Grid::Integer { bits: 4 }),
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

//! Collects a weight's codes and scales, and measures them against the source.

use std::ops::Range;

use narrowcast_codec::{Element, Format, Loss, Rows, ScaleRule};
use narrowcast_compute::Backend;
use narrowcast_weights::{Band, Error, Scratch, StashedWeight, Weight};
use rayon::prelude::*;

use super::{GptqTask, limits};
use crate::CalibrationSetup;
use crate::smoothing::Rescaling;

/// Errors are summed in this many lanes, which the compiler can vectorize.
const SUMMED_LANES: usize = 128;

pub(super) struct Collector<'a> {
    setup: &'a CalibrationSetup<'a>,
    weight: &'a Weight,
    format: Format,
    rule: ScaleRule,
    rescaling: Rescaling<'a>,
    codes: Vec<u8>,
    scales: Vec<u8>,
    /// That of each row so far, with the rescaling undone.
    losses: Vec<Loss>,
}

impl<'a> Collector<'a> {
    pub fn new<B: Backend>(setup: &'a CalibrationSetup<'a>, task: &GptqTask<'a, B>) -> Self {
        let GptqTask { weight, format, rule, rescaling, .. } = *task;
        let [rows, columns] = weight.matrix();
        let codes = Vec::with_capacity(format.code_bytes(rows, columns));
        Self { setup, weight, format, rule, rescaling, codes, scales: Vec::new(), losses: Vec::new() }
    }

    /// Takes the next rows, with each one's scales.
    pub fn add_rounded(&mut self, source: &Band, rows: Range<usize>, codes: Vec<u8>, scales: &[f32]) {
        let grid = scales.chunks(scales.len() / rows.len()).step_by(self.format.group_shape(1)[0]).flatten();
        let scale_type = self.format.spec().group_scale.expect("GPTQ chooses a scale for each group");
        let mut scale_bytes = Vec::new();
        grid.for_each(|&scale| _ = scale_type.write(scale, &mut scale_bytes));
        self.add(source, rows, [codes, scale_bytes]);
    }

    /// Rounds the whole rescaled weight to nearest.
    pub fn nearest(mut self) -> Result<StashedWeight, Error> {
        let model = self.setup.runnable.model;
        let columns = self.weight.matrix()[1];
        let mut scratch = Scratch::default();
        for rows in self.weight.bands(1 << 20) {
            let band = model.band(self.weight, rows.clone())?;
            let mut values = band.decode(rows.clone(), self.setup.kernels, &mut scratch).to_vec();
            rows.clone().zip(values.chunks_mut(columns)).for_each(|(row, values)| self.rescaling.apply(row, values));
            let [mut codes, mut scales] =
                [Format::code_bytes, Format::scale_bytes].map(|bytes| vec![0; bytes(self.format, rows.len(), columns)]);
            let values = Rows { element: Element::F32, columns, bytes: bytemuck::cast_slice(&values) };
            self.setup
                .kernels
                .encode(self.format, self.rule, values, &mut codes, &mut scales)
                .map_err(|_| model.not_finite(self.weight))?;
            self.add(&band, rows, [codes, scales]);
        }
        Ok(self.finish())
    }

    fn add(&mut self, source: &Band, rows: Range<usize>, encoded: [Vec<u8>; 2]) {
        let band = Band::encoded(self.weight, self.format, rows, encoded);
        let kernels = self.setup.kernels;
        let [rows, columns] = self.rescaling.inverse();
        let width = self.weight.matrix()[1];
        let undo = Rescaling { rows: &rows, columns: &columns };
        let of_strip = |[first, second]: &mut [Scratch; 2], strip: Range<usize>| {
            let source = source.decode(strip.clone(), kernels, first);
            let rounded = band.decode(strip.clone(), kernels, second);
            let mut undone = vec![0.0; width];
            Vec::from_iter(strip.zip(source.chunks(width).zip(rounded.chunks(width))).map(
                |(row, (source, rounded))| {
                    undone.copy_from_slice(rounded);
                    undo.apply(row, &mut undone);
                    difference(source, &undone)
                },
            ))
        };
        let losses: Vec<_> =
            Vec::from_iter(band.strips()).into_par_iter().map_init(Default::default, of_strip).collect();
        self.losses.extend(losses.concat());
        self.codes.extend(band.data());
        self.scales.extend(band.scale_bytes());
    }

    /// Whether the whole and each row stay clear of the default limits of verification.
    pub fn is_near_source(&self) -> bool {
        let total = self.total();
        let limit = limits::of(self.format).furthest_result;
        let average = total.energy / self.losses.len() as f64;
        let is_near = |row: &Loss| row.error <= (limits::ROW_ALLOWANCE * limit).powi(2) * row.energy.max(average);
        total.error <= limit.powi(2) * total.energy && self.losses.iter().all(is_near)
    }

    pub fn finish(self) -> StashedWeight {
        StashedWeight { format: Some(self.format), loss: self.total(), data: self.codes, scales: self.scales }
    }

    fn total(&self) -> Loss {
        let mut total = Loss::default();
        self.losses.iter().for_each(|row| total += *row);
        total
    }
}

fn difference(source: &[f32], rounded: &[f32]) -> Loss {
    let [mut errors, mut energies] = [[0f32; SUMMED_LANES]; 2];
    let mut changed = 0u32;
    for (source, rounded) in source.chunks(SUMMED_LANES).zip(rounded.chunks(SUMMED_LANES)) {
        for (((error, energy), source), rounded) in errors.iter_mut().zip(&mut energies).zip(source).zip(rounded) {
            *error += (source - rounded) * (source - rounded);
            *energy += source * source;
            changed += u32::from(source != rounded);
        }
    }
    let [error, energy] = [errors, energies].map(|lanes| lanes.iter().sum::<f32>().into());
    Loss { error, energy, changed: changed.into() }
}

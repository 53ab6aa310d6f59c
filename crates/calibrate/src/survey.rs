//! One reading of a layer's weights, before any token passes them.

use narrowcast_arch::Role;
use narrowcast_codec::{Element, STRIP_ROWS};
use narrowcast_weights::{Error, Scratch, Weight};
use rayon::prelude::*;
use twox_hash::XxHash3_64;

use crate::gptq::limits;
use crate::{CalibrationSetup, Treatment};

const BAND_BYTES: usize = 1 << 20;

/// A weight of the layer.
pub(crate) struct LayerWeight<'a> {
    pub weight: &'a Weight,
    pub treatment: Treatment,
    /// Whether it is on the format's grid, or nearly so, as a decoded checkpoint and its fine-tunes are.
    /// Calibration would take it off, and lose more than plain rounding does.
    pub is_on_grid: bool,
    /// The sum of squares of each column.
    pub squares: Vec<f32>,
    digest: u64,
}

impl LayerWeight<'_> {
    /// Whether GPTQ rounds it.
    pub fn is_target(&self) -> bool {
        matches!(self.treatment, Treatment::Quantize(..)) && !self.is_on_grid
    }
}

/// The weights that a layer brings in; the first also brings the embedding. Fails if one is not finite.
pub(crate) fn survey<'a>(setup: &CalibrationSetup<'a>, layer: usize) -> Result<Vec<LayerWeight<'a>>, Error> {
    let belongs = |(Weight { spec, .. }, _): &(&Weight, _)| match spec.role {
        Role::Vision | Role::KvScale | Role::Other => false,
        Role::Embedding => layer == 0 && !spec.site.draft,
        _ => spec.site.layer == Some(layer),
    };
    let weights = Vec::from_iter(setup.weights().filter(belongs));
    let members: Vec<_> = weights.into_par_iter().map(|(weight, treatment)| read(setup, weight, treatment)).collect();
    members.into_iter().collect()
}

pub(crate) fn digest(members: &[LayerWeight]) -> u64 {
    XxHash3_64::oneshot(bytemuck::cast_slice(&Vec::from_iter(members.iter().map(|member| member.digest))))
}

fn read<'a>(setup: &CalibrationSetup, weight: &'a Weight, treatment: Treatment) -> Result<LayerWeight<'a>, Error> {
    let model = setup.runnable.model;
    let [height, columns] = weight.matrix();
    let mut scratch = Scratch::default();
    let mut member = LayerWeight { weight, treatment, is_on_grid: false, squares: vec![0.0; columns], digest: 0 };
    for rows in weight.bands(BAND_BYTES) {
        let band = model.band(weight, rows)?;
        member.digest =
            [band.data(), band.scale_bytes()].into_iter().fold(member.digest, XxHash3_64::oneshot_with_seed);
        for strip in band.strips() {
            let values = band.decode(strip, setup.kernels, &mut scratch);
            setup
                .kernels
                .check_finite(Element::F32, bytemuck::cast_slice(values))
                .map_err(|_| model.not_finite(weight))?;
            for row in values.chunks(columns) {
                member.squares.iter_mut().zip(row).for_each(|(sum, value)| *sum += value * value);
            }
        }
    }
    if let Treatment::Quantize(format, rule) = treatment {
        let sample = model.band(weight, 0..height.min(STRIP_ROWS))?;
        let loss = sample.encode((format, rule), setup.kernels, &mut scratch, [&mut Vec::new(), &mut Vec::new()]);
        member.is_on_grid = loss.is_ok_and(|loss| loss.relative_error() < limits::of(format).on_grid);
    }
    Ok(member)
}

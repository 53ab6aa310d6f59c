//! One reading of a layer's weights, before any token passes them.

use narrowcast_arch::Role;
use narrowcast_codec::{Codec, Element, Format, STRIP_ROWS};
use narrowcast_weights::{Error, Scratch, Weight};
use rayon::prelude::*;
use twox_hash::XxHash3_64;

use crate::{CalibrationSetup, Treatment};

/// About how much of a weight is read at once.
const BAND_BYTES: usize = 1 << 20;

/// A weight of the layer.
pub(crate) struct LayerWeight<'a> {
    pub weight: &'a Weight,
    pub treatment: Treatment,
    /// Whether it is on the format's grid, as a decoded checkpoint is. Calibration would take it off, and lose more than
    /// plain rounding does. A fine-tune of such a checkpoint is only near the grid, and rounding would lose its update.
    pub is_on_grid: bool,
    /// Whether it is on the grid or [near](near_grid_error) it.
    pub is_near_grid: bool,
    /// The sum of squares of each column.
    pub column_squares: Vec<f32>,
    digest: u64,
}

impl LayerWeight<'_> {
    /// Whether GPTQ rounds it.
    pub fn uses_gptq(&self) -> bool {
        matches!(self.treatment, Treatment::Quantize(..)) && !self.is_on_grid
    }
}

/// A weight that rounding changes by less is near the grid, as a fine-tune of a quantized model is. It is three quarters of
/// the relative error that trained weights have. From there on, most of an update survives plain rounding.
pub fn near_grid_error(format: Format) -> f64 {
    match format.codec() {
        Codec::Fp8 => 0.02,
        Codec::Mxfp4 => 0.086,
        Codec::Nvfp4 => 0.063,
        // That of its finest groups.
        Codec::Int4 => 0.069,
    }
}

/// Reads the weights of a layer. The first layer also has the embedding. Fails if a weight is not finite.
pub(crate) fn survey<'a>(setup: &CalibrationSetup<'a>, layer: usize) -> Result<Vec<LayerWeight<'a>>, Error> {
    let weights: Vec<_> = setup.weights().filter(|(weight, _)| belongs_to_layer(weight, layer)).collect();
    // The results are collected in order, so that the error is the same at any thread count.
    let results: Vec<_> = weights.into_par_iter().map(|(weight, treatment)| read(setup, weight, treatment)).collect();
    results.into_iter().collect()
}

/// A digest of the stored bytes of a layer, by which a resumed run knows its source.
pub(crate) fn digest(weights: &[LayerWeight]) -> u64 {
    let digests: Vec<u64> = weights.iter().map(|weight| weight.digest).collect();
    XxHash3_64::oneshot(bytemuck::cast_slice(&digests))
}

fn belongs_to_layer(weight: &Weight, layer: usize) -> bool {
    let spec = &weight.spec;
    match spec.role {
        Role::Vision | Role::KvScale | Role::Other => false,
        Role::Embedding | Role::PerLayerEmbedding | Role::PerLayerProjection => layer == 0 && !spec.site.draft,
        // A table of experts holds no floats, and is checked as it is read.
        _ if !weight.is_readable() => false,
        _ => spec.site.layer == Some(layer),
    }
}

fn read<'a>(setup: &CalibrationSetup, weight: &'a Weight, treatment: Treatment) -> Result<LayerWeight<'a>, Error> {
    let model = setup.runnable.model;
    let kernels = setup.kernels;
    let [height, columns] = weight.matrix();
    let mut scratch = Scratch::default();
    let mut column_squares = vec![0.0; columns];
    let mut digest = 0;
    for rows in weight.bands(BAND_BYTES) {
        let band = model.band(weight, rows)?;
        digest = XxHash3_64::oneshot_with_seed(digest, band.data());
        digest = XxHash3_64::oneshot_with_seed(digest, band.scale_bytes());
        for strip in band.strips() {
            let values = band.decode(strip, kernels, &mut scratch);
            kernels.check_finite(Element::F32, bytemuck::cast_slice(values)).map_err(|_| model.not_finite(weight))?;
            for row in values.chunks(columns) {
                for (sum, value) in column_squares.iter_mut().zip(row) {
                    *sum += value * value;
                }
            }
        }
    }
    let (is_on_grid, is_near_grid) = match treatment {
        Treatment::Quantize(format, rule) => {
            let first_strip = model.band(weight, 0..height.min(STRIP_ROWS))?;
            let loss = first_strip.encode((format, rule), kernels, &mut scratch, [&mut Vec::new(), &mut Vec::new()]);
            let error = loss.map_or(f64::INFINITY, |loss| loss.relative_error());
            (error < weight.on_grid_error(rule), error < near_grid_error(format))
        }
        Treatment::Rescalable | Treatment::Fixed => (false, false),
    };
    Ok(LayerWeight { weight, treatment, is_on_grid, is_near_grid, column_squares, digest })
}

//! The source, with each weight rounded to the nearest value of the candidate's format for it.

use std::collections::HashMap;
use std::ops::Range;

use narrowcast_checkpoint::{Dtype, element_of};
use narrowcast_codec::{Codec, Format, Kernels, STRIP_ROWS, ScaleRule, ScaleSearch};
use narrowcast_weights::{Band, Error, Model, Overrides, Weight};

/// The format of a candidate that does not say what it has.
const COARSEST: Format = Format::Mxfp4;

pub(crate) struct PlainRounding<'a> {
    source: &'a Model<'a>,
    /// `None` for a logits file.
    candidate: Option<&'a Model<'a>>,
    /// The candidate's weights, by name.
    counterparts: HashMap<&'a str, &'a Weight>,
    kernels: Kernels,
}

impl<'a> PlainRounding<'a> {
    pub fn new(source: &'a Model<'a>, candidate: Option<&'a Model<'a>>, kernels: Kernels) -> Self {
        let weights = candidate.iter().flat_map(|model| &model.weights);
        let counterparts = weights.map(|weight| (weight.spec.name.as_str(), weight)).collect();
        Self { source, candidate, counterparts, kernels }
    }

    /// Rounds the band that `read` gives for some rows of one of the source's weights.
    pub(super) fn read_rounded(
        &self,
        weight: &Weight,
        rows: Range<usize>,
        read: impl FnOnce(Range<usize>) -> Result<Band, Error>,
    ) -> Result<Band, Error> {
        let counterpart = self.counterparts.get(weight.spec.name.as_str());
        let counterpart = counterpart.filter(|counterpart| counterpart.spec.shape == weight.spec.shape);
        let [height, columns] = weight.matrix();
        // Rows share their scales within a strip.
        let strips = rows.start / STRIP_ROWS * STRIP_ROWS..rows.end.next_multiple_of(STRIP_ROWS).min(height);
        let Some((model, &counterpart)) = self.candidate.zip(counterpart) else {
            let band = read(rows)?;
            let is_rounded = self.candidate.is_none()
                && weight.spec.is_quantizable()
                && columns.is_multiple_of(COARSEST.column_multiple());
            let rounded =
                is_rounded.then(|| band.rounded(weight, (COARSEST, ScaleRule::PowerOfTwo), self.kernels).ok());
            return Ok(rounded.flatten().unwrap_or(band));
        };
        let rows = if counterpart.is_quantized() { strips } else { rows };
        let band = read(rows.clone())?;
        let stored = model.unchecked_band(counterpart, rows)?;
        Ok(Self::like([weight, counterpart], [&band, &stored], self.kernels).unwrap_or(band))
    }

    /// The source's band, rounded as the candidate's band of the same rows is stored. `None` if that changes nothing,
    /// or the source is not finite.
    pub fn like([weight, counterpart]: [&Weight; 2], [band, stored]: [&Band; 2], kernels: Kernels) -> Option<Band> {
        let Some(format) = counterpart.format else {
            let is_exact = band.holds_floats_of(counterpart.dtype) || counterpart.dtype == Dtype::F32;
            let is_float = element_of(counterpart.dtype).is_some();
            return (is_float && !is_exact).then(|| band.narrowed(weight, counterpart.dtype, kernels));
        };
        let has_empty_mantissa = |scale: &f32| scale.to_bits().trailing_zeros() >= f32::MANTISSA_DIGITS - 1;
        let has_powers_of_two = stored.scales().iter().all(has_empty_mantissa);
        let rule = if has_powers_of_two && ScaleSearch::of(format).is_none() {
            ScaleRule::PowerOfTwo
        } else {
            ScaleRule::LeastError
        };
        band.rounded(weight, (written_like(format, weight.matrix()[1])?, rule), kernels).ok()
    }
}

/// A format that has an encoder and loses as much. A float's error hardly depends on what shares its scale.
fn written_like(format: Format, columns: usize) -> Option<Format> {
    let [_, length] = format.group_shape(columns);
    let is_alike =
        |written: &Format| written.codec() == format.codec() && columns.is_multiple_of(written.column_multiple());
    match format.codec() {
        _ if format.is_written() => Some(format),
        Codec::Fp8 => Some(Format::Fp8Channel),
        Codec::Mxfp4 | Codec::Nvfp4 | Codec::Int4 => {
            Format::written().filter(is_alike).min_by_key(|written| written.column_multiple().abs_diff(length))
        }
    }
}

impl Overrides for PlainRounding<'_> {
    fn band(&self, weight: &Weight, rows: Range<usize>) -> Result<Option<Band>, Error> {
        self.read_rounded(weight, rows, |rows| self.source.unchecked_band(weight, rows)).map(Some)
    }
}

//! A model with some of its weights rounded to nearest, made as it is read.

use std::collections::HashMap;
use std::ops::Range;

use narrowcast_codec::{Format, Kernels, ScaleRule};

use crate::{Band, Error, Model, Overrides, Weight};

/// The weights that plain rounding gives. None is stored.
pub struct RoundedWeights<'a> {
    model: &'a Model<'a>,
    roundings: HashMap<&'a str, (Format, ScaleRule)>,
    kernels: Kernels,
}

impl<'a> RoundedWeights<'a> {
    /// The model's other weights stay as they are.
    pub fn new(
        model: &'a Model<'a>,
        roundings: impl IntoIterator<Item = (&'a Weight, (Format, ScaleRule))>,
        kernels: Kernels,
    ) -> Self {
        let by_name = roundings.into_iter().map(|(weight, rounding)| (weight.spec.name.as_str(), rounding));
        Self { model, roundings: by_name.collect(), kernels }
    }
}

impl Overrides for RoundedWeights<'_> {
    fn band(&self, weight: &Weight, rows: Range<usize>) -> Result<Option<Band>, Error> {
        let Some(&rounding) = self.roundings.get(weight.spec.name.as_str()) else { return Ok(None) };
        let rounded = self.model.band(weight, rows)?.rounded(weight, rounding, self.kernels);
        Ok(Some(rounded.map_err(|_| self.model.not_finite(weight))?))
    }
}

//! The model that plain rounding gives, made as it is read.

use std::collections::HashMap;
use std::ops::Range;

use narrowcast_codec::{Format, ScaleRule};
use narrowcast_weights::{Band, Error, Overrides, Weight};

use crate::{CalibrationSetup, Treatment};

/// Rounds the weights of one layer to nearest.
pub(crate) struct PlainRounding<'a> {
    setup: &'a CalibrationSetup<'a>,
    formats: HashMap<&'a str, (Format, ScaleRule)>,
}

impl<'a> PlainRounding<'a> {
    pub fn new(setup: &'a CalibrationSetup<'a>, layer: usize) -> Self {
        let mut formats = HashMap::new();
        for (weight, treatment) in setup.weights().filter(|(weight, _)| weight.spec.site.layer == Some(layer)) {
            if let Treatment::Quantize(format, rule) = treatment {
                formats.insert(weight.spec.name.as_str(), (format, rule));
            }
        }
        Self { setup, formats }
    }
}

impl Overrides for PlainRounding<'_> {
    fn band(&self, weight: &Weight, rows: Range<usize>) -> Result<Option<Band>, Error> {
        let Some(&(format, rule)) = self.formats.get(weight.spec.name.as_str()) else { return Ok(None) };
        let model = self.setup.runnable.model;
        let rounded = model.band(weight, rows)?.rounded(weight, (format, rule), self.setup.kernels);
        Ok(Some(rounded.map_err(|_| model.not_finite(weight))?))
    }
}

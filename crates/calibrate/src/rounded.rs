//! The model that plain rounding gives, made as it is read.

use std::collections::HashMap;
use std::ops::Range;

use narrowcast_codec::{Format, ScaleRule};
use narrowcast_weights::{Band, Error, Overrides, Scratch, Weight};

use crate::{CalibrationSetup, Treatment};

pub(crate) struct PlainRounding<'a> {
    setup: &'a CalibrationSetup<'a>,
    formats: HashMap<&'a str, (Format, ScaleRule)>,
}

impl<'a> PlainRounding<'a> {
    pub fn new(setup: &'a CalibrationSetup<'a>, layer: usize) -> Self {
        let formats = setup.weights().filter_map(|(weight, treatment)| match treatment {
            Treatment::Quantize(format, rule) if weight.spec.site.layer == Some(layer) => {
                Some((weight.spec.name.as_str(), (format, rule)))
            }
            _ => None,
        });
        Self { setup, formats: formats.collect() }
    }
}

impl Overrides for PlainRounding<'_> {
    fn band(&self, weight: &Weight, rows: Range<usize>) -> Result<Option<Band>, Error> {
        let Some(&target) = self.formats.get(weight.spec.name.as_str()) else { return Ok(None) };
        let model = self.setup.runnable.model;
        let mut encoded = [Vec::new(), Vec::new()];
        let band = model.band(weight, rows.clone())?;
        band.encode(target, self.setup.kernels, &mut Scratch::default(), encoded.each_mut())
            .map_err(|_| model.not_finite(weight))?;
        Ok(Some(Band::encoded(weight, target.0, rows, encoded)))
    }
}

//! The model that plain rounding gives, made as it is read.

use std::collections::HashMap;
use std::ops::Range;

use narrowcast_codec::{Format, ScaleRule};
use narrowcast_weights::{Band, Error, Revision, Scratch, Weight};

use crate::{Setup, Treatment};

pub(crate) struct Rounded<'a> {
    setup: &'a Setup<'a>,
    formats: HashMap<&'a str, (Format, ScaleRule)>,
}

impl<'a> Rounded<'a> {
    pub fn new(setup: &'a Setup<'a>, layer: usize) -> Self {
        let formats = setup.weights().filter_map(|(weight, treatment)| match treatment {
            Treatment::Quantize(format, rule) if weight.spec.site.layer == Some(layer) => {
                Some((weight.spec.name.as_str(), (format, rule)))
            }
            _ => None,
        });
        Self { setup, formats: formats.collect() }
    }
}

impl Revision for Rounded<'_> {
    fn band(&self, weight: &Weight, rows: Range<usize>) -> Result<Option<Band>, Error> {
        let Some(&target) = self.formats.get(weight.spec.name.as_str()) else { return Ok(None) };
        let (model, mut encoded) = (self.setup.description.model, [Vec::new(), Vec::new()]);
        let band = model.band(weight, rows.clone())?;
        band.encode(target, self.setup.kernels, &mut Scratch::default(), encoded.each_mut())
            .map_err(|_| model.not_finite(weight))?;
        Ok(Some(Band::encoded(weight, target.0, rows, encoded)))
    }
}

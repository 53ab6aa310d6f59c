//! The weights that a fine-tune started from, in the fine-tune's own shapes, so that both run on the same tokens.

use std::collections::HashMap;
use std::ops::Range;

use narrowcast_arch::Role;
use narrowcast_codec::Kernels;
use narrowcast_weights::{Band, Error, Model, Overrides, Weight};

use super::PlainRounding;

pub(crate) struct BaseWeights<'a> {
    source: &'a Model<'a>,
    base: &'a Model<'a>,
    by_name: HashMap<&'a str, &'a Weight>,
    kernels: Kernels,
}

impl<'a> BaseWeights<'a> {
    pub fn new(source: &'a Model<'a>, base: &'a Model<'a>, kernels: Kernels) -> Self {
        let by_name = base.weights.iter().map(|weight| (weight.spec.name.as_str(), weight)).collect();
        Self { source, base, by_name, kernels }
    }

    /// The base's weight for one of the source's, if it has one with rows of the same length.
    pub fn counterpart(&self, weight: &Weight) -> Option<&'a Weight> {
        let is_head = weight.spec.role == Role::Head && !weight.spec.site.draft;
        let found = if is_head { self.base.head() } else { self.by_name.get(weight.spec.name.as_str()).copied() };
        found.filter(|found| found.is_readable() && found.matrix()[1] == weight.matrix()[1])
    }

    /// The base's values for some rows. Those that it lacks, as it does for added tokens, are the source's.
    pub fn read(&self, weight: &Weight, rows: Range<usize>) -> Result<Band, Error> {
        let Some(counterpart) = self.counterpart(weight) else { return self.source.unchecked_band(weight, rows) };
        let [height, _] = counterpart.matrix();
        if rows.end <= height && !counterpart.transposed {
            return self.base.unchecked_band(counterpart, rows);
        }
        let border = height.clamp(rows.start, rows.end);
        let mut values = Vec::new();
        for (model, owner, part) in
            [(self.base, counterpart, rows.start..border), (self.source, weight, border..rows.end)]
        {
            if !part.is_empty() {
                values.extend(model.unchecked_band(owner, part)?.values(self.kernels));
            }
        }
        Ok(Band::of_values(weight, rows, values))
    }
}

impl Overrides for BaseWeights<'_> {
    fn band(&self, weight: &Weight, rows: Range<usize>) -> Result<Option<Band>, Error> {
        self.read(weight, rows).map(Some)
    }
}

/// The base's own conversion: its weights, plainly rounded to the candidate's formats.
pub(crate) struct RoundedBase<'a> {
    pub base: &'a BaseWeights<'a>,
    pub rounding: &'a PlainRounding<'a>,
}

impl Overrides for RoundedBase<'_> {
    fn band(&self, weight: &Weight, rows: Range<usize>) -> Result<Option<Band>, Error> {
        self.rounding.read_rounded(weight, rows, |rows| self.base.read(weight, rows)).map(Some)
    }
}

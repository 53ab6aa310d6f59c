//! How activations are rounded before a quantized product.

use std::fmt;

use crate::format::Format;
use crate::scale::ScaleRule;

/// A format for activations, in which each row is a token, and the rule for its scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rounding {
    /// The format. No group of it spans two rows.
    pub format: Format,
    /// How scales are chosen.
    pub rule: ScaleRule,
}

impl Rounding {
    /// FP8 with a scale for each token.
    pub const FP8_BY_TOKEN: Self = Self { format: Format::Fp8Channel, rule: ScaleRule::Float };

    /// NVFP4 with each group's peak at 6. A static scale for the whole tensor changes that only where it clips.
    pub const NVFP4: Self = Self { format: Format::Nvfp4, rule: ScaleRule::Float };

    /// FP8 with a scale for each `length` values of a token.
    pub const fn fp8_in_groups(length: usize, rule: ScaleRule) -> Self {
        Self { format: Format::Fp8OtherBlock { block: [1, length] }, rule }
    }

    /// How many values share a scale, in a token with so many.
    pub fn group_length(self, columns: usize) -> usize {
        self.format.group_shape(columns)[1].min(columns)
    }
}

/// As reports describe it.
impl fmt::Display for Rounding {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let scale = match self.rule {
            ScaleRule::Float | ScaleRule::LeastError | ScaleRule::Static => "a scale",
            ScaleRule::PowerOfTwo => "a power-of-two scale",
        };
        match self.format {
            Format::Fp8Channel => write!(formatter, "FP8, {scale} for each token"),
            Format::Fp8OtherBlock { block: [_, length] } => write!(formatter, "FP8, {scale} for each {length} values"),
            format => formatter.write_str(&format.to_string().to_uppercase()),
        }
    }
}

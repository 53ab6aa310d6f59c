//! The values that a code can have before it is scaled.

use crate::minifloat::Minifloat;

/// The last place of a sum with this is 1, whichever sign a small number has.
const INTEGER_CARRIER: f32 = (3 << 22) as f32;

/// The values that a code can have. Every method is free of branches once the grid is known.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Grid {
    /// Those of a small float.
    Float(Minifloat),
    /// The integers from `-2^(bits-1)` to `2^(bits-1) - 1`. The code of the lowest is 0, as compressed-tensors has it.
    Integer {
        /// Bits in a code.
        bits: u32,
    },
}

impl Grid {
    /// The value of a code.
    #[inline(always)]
    pub fn value(self, code: u8) -> f32 {
        match self {
            Self::Float(float) => float.value(code),
            Self::Integer { bits } => f32::from(code) - zero_code(bits),
        }
    }

    /// The nearest value of the grid. Ties go to even, and values past its range saturate.
    #[inline(always)]
    pub fn nearest(self, value: f32) -> f32 {
        match self {
            Self::Float(float) => float.nearest(value),
            Self::Integer { bits } => {
                let raised = if value > -zero_code(bits) { value } else { -zero_code(bits) };
                let held = if raised < zero_code(bits) - 1.0 { raised } else { zero_code(bits) - 1.0 };
                held + INTEGER_CARRIER - INTEGER_CARRIER
            }
        }
    }

    /// The code of a value that is on the grid.
    #[inline(always)]
    pub fn exact_code(self, value: f32) -> u8 {
        match self {
            Self::Float(float) => float.exact_code(value),
            Self::Integer { bits } => (value + zero_code(bits) + INTEGER_CARRIER).to_bits() as u8,
        }
    }
}

#[inline(always)]
fn zero_code(bits: u32) -> f32 {
    (1u32 << (bits - 1)) as f32
}

//! The two element formats, one value at a time (OCP 8-bit floating point and OCP MX v1.0).

pub(crate) const SIGN: u32 = 0x8000_0000;
pub(crate) const MAGNITUDE: u32 = !SIGN;
pub(crate) const EXPONENT: u32 = 0x7F80_0000;
pub(crate) const F32_MANTISSA_BITS: u32 = 23;

/// A small sign-magnitude float with subnormals and no infinity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Minifloat {
    pub(crate) mantissa_bits: u32,
    pub(crate) smallest_normal: f32,
    pub(crate) largest_code: u8,
    pub(crate) sign: u8,
}

/// FP8 E4M3, the "fn" variant: the largest value is 448, and `0x7F` and `0xFF` are NaN.
pub const E4M3: Minifloat = Minifloat { mantissa_bits: 3, smallest_normal: 1.0 / 64.0, largest_code: 0x7E, sign: 0x80 };
/// FP4 E2M1: codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
pub const E2M1: Minifloat = Minifloat { mantissa_bits: 1, smallest_normal: 1.0, largest_code: 7, sign: 8 };

impl Minifloat {
    /// The value of a code. Free of branches, so that loops over it vectorize.
    #[inline(always)]
    pub const fn value(self, code: u8) -> f32 {
        let magnitude = (code & (self.sign - 1)) as u32;
        let steps = 1 << self.mantissa_bits;
        let subnormal = (magnitude as i32 as f32 * (self.smallest_normal / steps as f32)).to_bits();
        let normal = (magnitude << (F32_MANTISSA_BITS - self.mantissa_bits)) + (self.smallest_normal / 2.0).to_bits();
        let bits = if magnitude < steps { subnormal } else { normal };
        let bits = if magnitude > self.largest_code as u32 { f32::NAN.to_bits() } else { bits };
        f32::from_bits(bits | ((code & self.sign) as u32) << (31 - self.sign.trailing_zeros()))
    }

    /// The largest finite value.
    #[inline(always)]
    pub const fn largest(self) -> f32 {
        self.value(self.largest_code)
    }

    /// The value of [`Self::code`], without branches, so that loops over it vectorize.
    #[inline(always)]
    pub fn nearest(self, value: f32) -> f32 {
        let magnitude = if value.abs() < self.largest() { value.abs() } else { self.largest() };
        let binade = (magnitude.to_bits() & EXPONENT).max(self.smallest_normal.to_bits());
        // The last place of this sum is the format's step.
        let carrier = f32::from_bits(binade + ((F32_MANTISSA_BITS - self.mantissa_bits) << F32_MANTISSA_BITS));
        (magnitude + carrier - carrier).copysign(value)
    }

    /// The code of a value that the format holds exactly, without branches.
    #[inline(always)]
    pub fn exact_code(self, value: f32) -> u8 {
        let magnitude = value.abs();
        // Below the normal range, adding the smallest normal puts the code in the mantissa.
        let (lifted, below) = if magnitude < self.smallest_normal {
            (magnitude + self.smallest_normal, self.smallest_normal)
        } else {
            (magnitude, self.smallest_normal / 2.0)
        };
        let code = ((lifted.to_bits() - below.to_bits()) >> (F32_MANTISSA_BITS - self.mantissa_bits)) as u8;
        if value < 0.0 { code | self.sign } else { code }
    }

    /// The nearest code to a finite value: ties go to even, and values past the range saturate.
    pub fn code(self, value: f32) -> u8 {
        let magnitude = value.abs().min(self.largest());
        let binade = magnitude.max(self.smallest_normal).to_bits() & EXPONENT;
        let step = f32::from_bits(binade) / (1 << self.mantissa_bits) as f32;
        let binades_below = (binade - self.smallest_normal.to_bits()) >> F32_MANTISSA_BITS;
        let code = (binades_below << self.mantissa_bits) as u8 + (magnitude / step).round_ties_even() as u8;
        if value.is_sign_negative() { code | self.sign } else { code }
    }
}

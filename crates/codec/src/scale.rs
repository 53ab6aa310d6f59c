//! How scales are chosen and stored.

use crate::element::Element;
use crate::minifloat::{E4M3, F32_MANTISSA_BITS};

/// How a scale follows from the peak of its group, in the formats whose scales are floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScaleRule {
    /// The peak over the grid's largest value, raised to a power of two. Engines that want such scales need not round
    /// again.
    PowerOfTwo,
    /// The peak over the grid's largest value.
    Float,
    /// The one with the least squared error, among the candidates of a [`ScaleSearch`](crate::ScaleSearch). A format
    /// that has none takes this for [`Self::Float`].
    LeastError,
    /// The peak over the grid's largest value, rounded to E4M3 and so within its range. It is for NVFP4 inputs, which
    /// their static scale has already multiplied.
    Static,
}

/// The type in which a scale is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScaleType {
    /// A float.
    Float(Element),
    /// One byte that holds an exponent.
    E8m0,
    /// One byte that holds a small float.
    E4m3,
}

impl ScaleType {
    /// IEEE single precision.
    pub const F32: Self = Self::Float(Element::F32);

    /// bfloat16.
    pub const BF16: Self = Self::Float(Element::Bf16);

    /// Bytes in one scale.
    pub const fn size(self) -> usize {
        match self {
            Self::Float(element) => element.size(),
            Self::E8m0 | Self::E4m3 => 1,
        }
    }

    /// The scale that `bytes` starts with.
    #[inline(always)]
    pub fn read(self, bytes: &[u8]) -> f32 {
        match self {
            Self::Float(element) => element.read(bytes),
            Self::E8m0 => e8m0_value(bytes[0]),
            Self::E4m3 => E4M3.value(bytes[0]),
        }
    }

    /// The values of consecutive scales.
    pub fn read_all(self, bytes: &[u8]) -> Vec<f32> {
        match self {
            Self::Float(element) => bytes.chunks(element.size()).map(|scale| element.read(scale)).collect(),
            Self::E8m0 => bytes.iter().copied().map(e8m0_value).collect(),
            Self::E4m3 => bytes.iter().map(|&code| E4M3.value(code)).collect(),
        }
    }

    /// The E8M0 byte of the scale that `bytes` starts with, if that is a power of two.
    #[inline(always)]
    pub fn exponent(self, bytes: &[u8]) -> Option<u8> {
        match self {
            Self::Float(_) | Self::E4m3 => {
                let scale = self.read(bytes);
                Some((scale.to_bits() >> F32_MANTISSA_BITS) as u8).filter(|&exponent| e8m0_value(exponent) == scale)
            }
            Self::E8m0 => Some(bytes[0]),
        }
    }

    /// Appends a scale, and says whether this type holds it exactly.
    pub fn write(self, scale: f32, bytes: &mut Vec<u8>) -> bool {
        match self {
            Self::Float(element) => element.write(scale, bytes) == scale,
            Self::E8m0 => {
                let exponent = (scale.to_bits() >> F32_MANTISSA_BITS) as u8;
                bytes.push(exponent);
                e8m0_value(exponent) == scale
            }
            Self::E4m3 => {
                bytes.push(E4M3.code(scale));
                E4M3.nearest(scale) == scale
            }
        }
    }
}

/// The value of an E8M0 byte: `2^(byte - 127)`, or NaN for `0xFF`.
#[inline(always)]
pub fn e8m0_value(byte: u8) -> f32 {
    match byte {
        0 => f32::MIN_POSITIVE / 2.0,
        0xFF => f32::NAN,
        _ => f32::from_bits(u32::from(byte) << F32_MANTISSA_BITS),
    }
}

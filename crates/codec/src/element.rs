//! Unquantized values.

use half::{bf16, f16};

use crate::minifloat::{EXPONENT, MAGNITUDE};

/// The input held a NaN or an infinity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a value is NaN or infinite")]
pub struct NonFinite;

/// An unquantized element type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
}

impl Element {
    /// Bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    /// The element that `bytes` starts with.
    #[inline(always)]
    pub fn read(self, bytes: &[u8]) -> f32 {
        match self {
            Self::Bf16 => bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            Self::F16 => f16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            Self::F32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
        }
    }

    /// Appends the nearest element to a value, and gives that.
    pub fn write(self, value: f32, bytes: &mut Vec<u8>) -> f32 {
        match self {
            Self::Bf16 => bytes.extend(bf16::from_f32(value).to_le_bytes()),
            Self::F16 => bytes.extend(f16::from_f32(value).to_le_bytes()),
            Self::F32 => bytes.extend(value.to_le_bytes()),
        }
        self.read(&bytes[bytes.len() - self.size()..])
    }

    /// The values of consecutive elements.
    pub(crate) fn read_each(self, bytes: &[u8]) -> impl Iterator<Item = f32> {
        bytes.chunks_exact(self.size()).map(move |bytes| self.read(bytes))
    }

    /// The bits of the largest magnitude, as an f32. NaN and infinity rank above every finite value.
    pub(crate) fn peak_bits(self, bytes: &[u8]) -> u32 {
        self.read_each(bytes).map(|value| value.to_bits() & MAGNITUDE).max().unwrap_or(0)
    }

    /// The bits of the largest f32 that this type rounds to zero.
    pub(crate) const fn underflow(self) -> u32 {
        match self {
            Self::Bf16 => 0x0000_8000,
            Self::F16 => 0x3300_0000,
            Self::F32 => 0,
        }
    }
}

/// Whole rows of an unquantized matrix.
#[derive(Clone, Copy, Debug)]
pub struct Rows<'a> {
    /// The type of each value.
    pub element: Element,
    /// Values in a row.
    pub columns: usize,
    /// The values.
    pub bytes: &'a [u8],
}

impl Rows<'_> {
    pub(crate) fn count(&self) -> usize {
        self.bytes.len() / self.row_bytes()
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.columns * self.element.size()
    }
}

/// Passes on the bits of a largest magnitude, unless they are those of a NaN or an infinity.
#[inline(always)]
pub(crate) fn finite_peak(peak_bits: u32) -> Result<u32, NonFinite> {
    if peak_bits < EXPONENT { Ok(peak_bits) } else { Err(NonFinite) }
}

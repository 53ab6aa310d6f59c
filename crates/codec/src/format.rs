//! The shapes of things: plain element types and quantized block formats.

use half::{bf16, f16};

use crate::{E2M1, E4M3, Minifloat};

/// The side of an FP8 block.
pub const FP8_BLOCK: usize = 128;
/// How many consecutive elements of a row share an MXFP4 scale.
pub const MX_GROUP: usize = 32;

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
    pub(crate) fn row_bytes(&self) -> usize {
        self.columns * self.element.size()
    }
}

/// A quantized format that can be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Format {
    /// E4M3 codes and an F32 scale for each 128x128 block. Edge blocks are partial, never padded.
    Fp8Block,
    /// E4M3 codes and an F32 scale for each row.
    Fp8Channel,
    /// E2M1 codes, element `2j` in the low nibble of byte `j`, and an E8M0 byte for each 32 of a row.
    Mxfp4,
}

impl Format {
    /// The name in reports and manifests.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Fp8Block => "fp8-block",
            Self::Fp8Channel => "fp8-channel",
            Self::Mxfp4 => "mxfp4",
        }
    }

    /// What a scale multiplies.
    #[inline(always)]
    pub const fn codes(self) -> Minifloat {
        if matches!(self, Self::Mxfp4) { E2M1 } else { E4M3 }
    }

    /// The rows and columns that share a scale.
    pub const fn block(self, columns: usize) -> [usize; 2] {
        match self {
            Self::Fp8Block => [FP8_BLOCK, FP8_BLOCK],
            Self::Fp8Channel => [1, columns],
            Self::Mxfp4 => [1, MX_GROUP],
        }
    }

    /// The shape of a matrix's scales.
    pub const fn scale_shape(self, rows: usize, columns: usize) -> [usize; 2] {
        let [height, width] = self.block(columns);
        [rows.div_ceil(height), columns.div_ceil(width)]
    }

    /// Bytes of codes in a matrix.
    pub const fn code_bytes(self, rows: usize, columns: usize) -> usize {
        match self {
            Self::Fp8Block | Self::Fp8Channel => rows * columns,
            Self::Mxfp4 => rows * columns / 2,
        }
    }

    /// Bytes of scales in a matrix.
    pub const fn scale_bytes(self, rows: usize, columns: usize) -> usize {
        let [height, width] = self.scale_shape(rows, columns);
        match self {
            Self::Fp8Block | Self::Fp8Channel => height * width * size_of::<f32>(),
            Self::Mxfp4 => height * width,
        }
    }
}

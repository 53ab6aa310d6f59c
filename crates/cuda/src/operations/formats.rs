//! A format as the kernels in `codec.cuh` take it.

use narrowcast_codec::{Codec, Element, Format};

/// The enum by which kernels know how values are stored, and so which grid their codes are on.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum StoredKind {
    Bf16,
    F16,
    F32,
    Fp8,
    Fp4,
    Int4,
}

impl StoredKind {
    pub fn of_floats(element: Element) -> Self {
        match element {
            Element::Bf16 => Self::Bf16,
            Element::F16 => Self::F16,
            Element::F32 => Self::F32,
        }
    }

    pub fn of_codes(format: Format) -> Self {
        match format.codec() {
            Codec::Fp8 => Self::Fp8,
            Codec::Mxfp4 | Codec::Nvfp4 => Self::Fp4,
            Codec::Int4 => Self::Int4,
        }
    }
}

/// A format's grid, as a kernel's argument.
pub(super) fn grid_of(format: Format) -> usize {
    StoredKind::of_codes(format) as usize
}

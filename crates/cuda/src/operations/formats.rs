//! A format as the kernels in `codec.cuh` take it.

use narrowcast_codec::{Codec, Element, Format};

/// The enum that the kernel `decode` switches on.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum StoredKind {
    Bf16,
    F16,
    F32,
    Fp8,
    Fp4,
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
            Codec::Mxfp4 => Self::Fp4,
        }
    }
}

/// The kernels have two grids: E2M1 in nibbles, and E4M3 in bytes.
pub(super) fn is_fp4(format: Format) -> bool {
    match format.codec() {
        Codec::Fp8 => false,
        Codec::Mxfp4 => true,
    }
}

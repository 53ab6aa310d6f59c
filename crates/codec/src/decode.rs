//! Decoders and element conversions. They are plain loops without branches, which the compiler
//! vectorizes anew for each instruction set.

use crate::encode::RowCoder;
use crate::kernels::Task;
use crate::loss::LANES;
use crate::{E2M1, E4M3, Element, Loss, MX_GROUP};

pub(crate) struct Widen<'a> {
    pub element: Element,
    pub bytes: &'a [u8],
    pub values: &'a mut [f32],
}

impl Task for Widen<'_> {
    type Output = ();

    #[inline(always)]
    fn run<C: RowCoder>(self) {
        const F16_EXPONENT: u32 = 0x7C00;
        // 2^112 moves an exponent from F16's bias to f32's, and makes subnormals normal.
        const REBIAS: f32 = f32::from_bits((127 + 112) << 23);
        let halves = self.bytes.as_chunks().0.iter().map(|bytes| u32::from(u16::from_le_bytes(*bytes)));
        match self.element {
            Element::Bf16 => {
                for (value, bits) in self.values.iter_mut().zip(halves) {
                    *value = f32::from_bits(bits << 16);
                }
            }
            Element::F16 => {
                for (value, bits) in self.values.iter_mut().zip(halves) {
                    let magnitude = (f32::from_bits((bits & 0x7FFF) << 13) * REBIAS).to_bits();
                    let special = if bits & F16_EXPONENT == F16_EXPONENT { f32::INFINITY.to_bits() } else { 0 };
                    *value = f32::from_bits(magnitude | special | (bits & 0x8000) << 16);
                }
            }
            Element::F32 => {
                for (value, bytes) in self.values.iter_mut().zip(self.bytes.as_chunks().0) {
                    *value = f32::from_le_bytes(*bytes);
                }
            }
        }
    }
}

pub(crate) struct DecodeFp8<'a> {
    pub codes: &'a [u8],
    pub width: usize,
    pub scales: &'a [f32],
    pub values: &'a mut [f32],
}

impl Task for DecodeFp8<'_> {
    type Output = ();

    #[inline(always)]
    fn run<C: RowCoder>(self) {
        let blocks = self.codes.chunks(self.width).zip(self.values.chunks_mut(self.width));
        for ((codes, values), scale) in blocks.zip(self.scales) {
            for (value, &code) in values.iter_mut().zip(codes) {
                *value = E4M3.value(code) * scale;
            }
        }
    }
}

pub(crate) struct DecodeMxfp4<'a> {
    pub codes: &'a [u8],
    pub scales: &'a [f32],
    pub values: &'a mut [f32],
}

impl Task for DecodeMxfp4<'_> {
    type Output = ();

    #[inline(always)]
    fn run<C: RowCoder>(self) {
        let groups = self.codes.as_chunks::<{ MX_GROUP / 2 }>().0.iter().zip(self.values.as_chunks_mut::<MX_GROUP>().0);
        for ((pairs, values), scale) in groups.zip(self.scales) {
            let mut codes = [[0; 2]; MX_GROUP / 2];
            for (codes, pair) in codes.iter_mut().zip(pairs) {
                *codes = [pair & 15, pair >> 4];
            }
            for (value, &code) in values.iter_mut().zip(codes.as_flattened()) {
                *value = E2M1.value(code) * scale;
            }
        }
    }
}

pub(crate) struct CheckE4m3<'a>(pub &'a [u8]);

impl Task for CheckE4m3<'_> {
    type Output = bool;

    #[inline(always)]
    fn run<C: RowCoder>(self) -> bool {
        let mut largest = 0;
        for code in self.0 {
            largest = largest.max(code & !E4M3.sign);
        }
        largest <= E4M3.largest_code
    }
}

pub(crate) struct NarrowToBf16<'a> {
    pub values: &'a [f32],
    pub bytes: &'a mut [u8],
}

impl Task for NarrowToBf16<'_> {
    type Output = Loss;

    #[inline(always)]
    fn run<C: RowCoder>(self) -> Loss {
        const LARGEST: f32 = f32::from_bits(0x7F7F_0000);
        let (mut error, mut energy, mut changed) = ([0f64; LANES], [0f64; LANES], 0);
        for (values, slots) in self.values.chunks(64 * LANES).zip(self.bytes.as_chunks_mut().0.chunks_mut(64 * LANES)) {
            let (mut originals, mut differences) = ([0f32; 64 * LANES], [0f32; 64 * LANES]);
            originals[..values.len()].copy_from_slice(values);
            let mut inexact = 0u32;
            for ((&value, slot), difference) in values.iter().zip(slots).zip(&mut differences) {
                let bits = value.clamp(-LARGEST, LARGEST).to_bits();
                let rounded = bits.wrapping_add(0x7FFF + (bits >> 16 & 1)) & 0xFFFF_0000;
                *slot = ((rounded >> 16) as u16).to_le_bytes();
                *difference = value - f32::from_bits(rounded);
                inexact += u32::from(*difference != 0.0);
            }
            changed += u64::from(inexact);
            add_squares(&mut error, &differences);
            add_squares(&mut energy, &originals);
        }
        Loss { error: error.iter().sum(), energy: energy.iter().sum(), changed }
    }
}

#[inline(always)]
fn add_squares(sums: &mut [f64; LANES], values: &[f32]) {
    for values in values.as_chunks::<LANES>().0 {
        for (sum, &value) in sums.iter_mut().zip(values) {
            *sum += f64::from(value) * f64::from(value);
        }
    }
}

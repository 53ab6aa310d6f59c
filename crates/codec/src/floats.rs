//! Conversions between unquantized types. The loops have no branches, so the compiler vectorizes them anew for each
//! instruction set.

use crate::element::{Element, NonFinite, finite_peak};
use crate::loss::{LANES, Loss};
use crate::simd::lanes::Lanes;
use crate::simd::vector;
use crate::task::Task;

pub(crate) struct Widen<'a> {
    pub element: Element,
    pub bytes: &'a [u8],
    pub values: &'a mut [f32],
}

impl Task for Widen<'_> {
    type Output = ();

    #[inline(always)]
    fn scalar(self) {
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

pub(crate) struct FinitePeak<'a> {
    pub element: Element,
    pub bytes: &'a [u8],
}

impl Task for FinitePeak<'_> {
    type Output = Result<f32, NonFinite>;

    #[inline(always)]
    fn scalar(self) -> Self::Output {
        finite_peak(self.element.peak_bits(self.bytes)).map(f32::from_bits)
    }

    #[inline(always)]
    fn vector<L: Lanes>(self) -> Self::Output {
        let peak = match self.element {
            Element::Bf16 => vector::peak_bits::<L>(Element::Bf16, self.bytes),
            Element::F16 => vector::peak_bits::<L>(Element::F16, self.bytes),
            Element::F32 => vector::peak_bits::<L>(Element::F32, self.bytes),
        };
        finite_peak(peak).map(f32::from_bits)
    }
}

pub(crate) struct NarrowToBf16<'a> {
    pub values: &'a [f32],
    pub bytes: &'a mut [u8],
}

impl Task for NarrowToBf16<'_> {
    type Output = Loss;

    #[inline(always)]
    fn scalar(self) -> Loss {
        // Few enough values for their buffers to stay in the first-level cache.
        const CHUNK: usize = 64 * LANES;
        const LARGEST: f32 = f32::from_bits(0x7F7F_0000);
        let mut error = [0f64; LANES];
        let mut energy = [0f64; LANES];
        let mut changed = 0;
        for (values, slots) in self.values.chunks(CHUNK).zip(self.bytes.as_chunks_mut().0.chunks_mut(CHUNK)) {
            let mut originals = [0f32; CHUNK];
            let mut differences = [0f32; CHUNK];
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

/// For the types that few checkpoints have.
pub(crate) fn narrow_one_by_one(element: Element, values: &[f32], bytes: &mut [u8]) -> Loss {
    let mut narrowed = Vec::with_capacity(bytes.len());
    let mut loss = Loss::default();
    for &value in values {
        let error = f64::from(element.write(value, &mut narrowed) - value);
        loss += Loss { error: error * error, energy: f64::from(value).powi(2), changed: u64::from(error != 0.0) };
    }
    bytes.copy_from_slice(&narrowed);
    loss
}

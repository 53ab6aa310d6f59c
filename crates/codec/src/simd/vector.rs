//! The steps that vector encoders share: loading, finding peaks, rounding and summing the loss.

use super::lanes::Lanes;
use crate::element::Element;
use crate::loss::{LANES, Loss, squared_scale};
use crate::minifloat::{EXPONENT, F32_MANTISSA_BITS, MAGNITUDE, Minifloat};

#[derive(Clone, Copy)]
pub(crate) struct VectorSums<L> {
    error: L,
    energy: L,
    changed: L,
}

impl<L: Lanes> VectorSums<L> {
    #[inline(always)]
    pub fn new() -> Self {
        Self { error: L::splat(0), energy: L::splat(0), changed: L::splat(0) }
    }

    #[inline(always)]
    pub fn add_group(&mut self, group: Self, scale: f32) {
        let weight = L::splat(squared_scale(scale).to_bits());
        self.error = self.error.fadd(group.error.fmul(weight));
        self.energy = self.energy.fadd(group.energy.fmul(weight));
        self.changed = self.changed.add(group.changed);
    }

    #[inline(always)]
    pub fn loss(self) -> Loss {
        let floats = [self.error.to_array().map(f32::from_bits), self.energy.to_array().map(f32::from_bits)];
        Loss::from_lanes(floats[0], floats[1], self.changed.to_array().iter().sum())
    }

    #[inline(always)]
    pub fn add(&mut self, scaled: L, rounded: L) {
        let difference = scaled.fsub(rounded);
        self.error = self.error.fadd(difference.fmul(difference));
        self.energy = self.energy.fadd(scaled.fmul(scaled));
        self.changed = self.changed.add(difference.min(L::splat(1)));
    }

    /// The codes of the magnitudes `scaled`, without signs.
    #[inline(always)]
    pub fn round(&mut self, format: Minifloat, scaled: L, ceiling: L) -> L {
        let (rounded, codes) = nearest(format, scaled, ceiling);
        self.add(scaled, rounded);
        codes
    }
}

/// The nearest values to the magnitudes `scaled`, and their codes.
///
/// Adding a power of two whose last mantissa bit is worth one step of the format makes the FPU
/// round to that step, ties to even, and leaves the number of steps in the low bits.
#[inline(always)]
pub(crate) fn nearest<L: Lanes>(format: Minifloat, scaled: L, ceiling: L) -> (L, L) {
    let dropped_bits = F32_MANTISSA_BITS - format.mantissa_bits;
    let lowest_binade = L::splat(format.smallest_normal.to_bits());
    let clamped = scaled.min(ceiling);
    let binade = clamped.and(L::splat(EXPONENT)).max(lowest_binade);
    let offset = binade.add(L::splat(dropped_bits << F32_MANTISSA_BITS));
    let sum = clamped.fadd(offset);
    (sum.fsub(offset), sum.sub(offset).add(binade.sub(lowest_binade).shift_right(dropped_bits)))
}

#[inline(always)]
pub(crate) fn magnitude<L: Lanes>(values: L) -> L {
    values.and(L::splat(MAGNITUDE))
}

#[inline(always)]
pub(crate) fn sign<L: Lanes>(format: Minifloat, values: L) -> L {
    values.shift_right(31 - format.sign.trailing_zeros()).and(L::splat(format.sign.into()))
}

#[inline(always)]
pub(crate) fn load<L: Lanes>(element: Element, bytes: &[u8]) -> L {
    const WHOLE: &str = "callers pass a whole vector";
    match element {
        Element::Bf16 => L::load_bf16(bytes.first_chunk().expect(WHOLE)),
        Element::F16 => L::load_f16(bytes.first_chunk().expect(WHOLE)),
        Element::F32 => L::load_f32(bytes.first_chunk().expect(WHOLE)),
    }
}

/// Fills the missing lanes with zeros, which change no peak and no sum.
#[inline(always)]
pub(crate) fn load_partial<L: Lanes>(element: Element, bytes: &[u8]) -> L {
    let mut padded = [0; 4 * LANES];
    padded[..bytes.len()].copy_from_slice(bytes);
    load(element, &padded)
}

/// [`Element::peak_bits`], on vectors.
#[inline(always)]
pub(crate) fn peak_bits<L: Lanes>(element: Element, values: &[u8]) -> u32 {
    // Magnitudes order as their bits do, so nothing needs widening but the winner.
    let (vectors, rest) = values.as_chunks::<{ 4 * LANES }>();
    let last = if rest.is_empty() { L::splat(0) } else { load_partial(Element::F32, rest) };
    if element == Element::F32 {
        let mut peak = magnitude(last);
        for bytes in vectors {
            peak = peak.max(magnitude(L::load_f32(bytes)));
        }
        return peak.largest();
    }
    let magnitudes = L::splat(0x7FFF_7FFF);
    let mut peaks = last.and(magnitudes);
    for bytes in vectors {
        peaks = peaks.max_halves(L::load_f32(bytes).and(magnitudes));
    }
    let peak = peaks.and(L::splat(0xFFFF)).max(peaks.shift_right(16)).largest();
    if element == Element::Bf16 { peak << 16 } else { element.read(&peak.to_le_bytes()).to_bits() }
}

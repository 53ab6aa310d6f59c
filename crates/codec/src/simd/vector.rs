//! The encoders on [`Lanes`]. Everything is inlined into a function that enables the instruction
//! set, so there are no closures here: they would not inherit it.

use std::marker::PhantomData;

use super::Lanes;
use crate::encode::{RowCoder, finite};
use crate::loss::{LANES, weight};
use crate::minifloat::{EXPONENT, F32_MANTISSA_BITS, MAGNITUDE};
use crate::scale::{e8m0_reciprocal, fp8_ceiling, mx_exponent};
use crate::{E2M1, E4M3, Element, Loss, MX_GROUP, Minifloat, NonFinite, e8m0_value};

pub(crate) struct Vector<L>(PhantomData<L>);

#[derive(Clone, Copy)]
struct Sums<L> {
    error: L,
    energy: L,
    changed: L,
}

impl<L: Lanes> Sums<L> {
    #[inline(always)]
    fn new() -> Self {
        Self { error: L::splat(0), energy: L::splat(0), changed: L::splat(0) }
    }

    #[inline(always)]
    fn add_block(&mut self, block: Self, scale: f32) {
        let weight = L::splat(weight(scale).to_bits());
        self.error = self.error.fadd(block.error.fmul(weight));
        self.energy = self.energy.fadd(block.energy.fmul(weight));
        self.changed = self.changed.add(block.changed);
    }

    #[inline(always)]
    fn loss(self) -> Loss {
        let floats = [self.error.to_array().map(f32::from_bits), self.energy.to_array().map(f32::from_bits)];
        Loss::from_lanes(floats[0], floats[1], self.changed.to_array().iter().sum())
    }

    /// The codes of the magnitudes `scaled`, without signs.
    ///
    /// Adding a power of two whose last mantissa bit is worth one step of the format makes the FPU
    /// round to that step, ties to even, and leaves the number of steps in the low bits.
    #[inline(always)]
    fn round(&mut self, format: Minifloat, scaled: L, ceiling: L) -> L {
        let dropped_bits = F32_MANTISSA_BITS - format.mantissa_bits;
        let lowest_binade = L::splat(format.smallest_normal.to_bits());
        let clamped = scaled.min(ceiling);
        let binade = clamped.and(L::splat(EXPONENT)).max(lowest_binade);
        let offset = binade.add(L::splat(dropped_bits << F32_MANTISSA_BITS));
        let sum = clamped.fadd(offset);

        let difference = scaled.fsub(sum.fsub(offset));
        self.error = self.error.fadd(difference.fmul(difference));
        self.energy = self.energy.fadd(scaled.fmul(scaled));
        self.changed = self.changed.add(difference.min(L::splat(1)));
        sum.sub(offset).add(binade.sub(lowest_binade).shift_right(dropped_bits))
    }

    #[inline(always)]
    fn e4m3(&mut self, values: L, scale: L, ceiling: L) -> [u8; LANES] {
        let codes = self.round(E4M3, magnitude(values).fdiv(scale), ceiling);
        codes.or(sign(E4M3, values)).to_bytes()
    }

    #[inline(always)]
    fn e2m1(&mut self, element: Element, values: L, reciprocal: L) -> L {
        let scaled = magnitude(values).fmul(reciprocal);
        let codes = self.round(E2M1, scaled, L::splat(E2M1.largest().to_bits()));
        codes.or(sign(E2M1, values).where_greater(scaled, L::splat(element.underflow())))
    }
}

#[inline(always)]
fn magnitude<L: Lanes>(values: L) -> L {
    values.and(L::splat(MAGNITUDE))
}

#[inline(always)]
fn sign<L: Lanes>(format: Minifloat, values: L) -> L {
    values.shift_right(31 - format.sign.trailing_zeros()).and(L::splat(format.sign.into()))
}

#[inline(always)]
fn load<L: Lanes>(element: Element, bytes: &[u8]) -> L {
    const WHOLE: &str = "callers pass a whole vector";
    match element {
        Element::Bf16 => L::load_bf16(bytes.first_chunk().expect(WHOLE)),
        Element::F16 => L::load_f16(bytes.first_chunk().expect(WHOLE)),
        Element::F32 => L::load_f32(bytes.first_chunk().expect(WHOLE)),
    }
}

/// Fills the missing lanes with zeros, which change no peak and no sum.
#[inline(always)]
fn load_partial<L: Lanes>(element: Element, bytes: &[u8]) -> L {
    let mut padded = [0; 4 * LANES];
    padded[..bytes.len()].copy_from_slice(bytes);
    load(element, &padded)
}

impl<L: Lanes> RowCoder for Vector<L> {
    #[inline(always)]
    fn peak(element: Element, values: &[u8]) -> u32 {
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

    #[inline(always)]
    fn fp8_row(element: Element, values: &[u8], width: usize, scales: &[[u8; 4]], codes: &mut [u8]) -> Loss {
        let mut row = Sums::<L>::new();
        for ((values, codes), scale) in values.chunks(width * element.size()).zip(codes.chunks_mut(width)).zip(scales) {
            let scale = f32::from_le_bytes(*scale);
            let (divisor, ceiling) = (L::splat(scale.to_bits()), L::splat(fp8_ceiling(scale).to_bits()));
            let vectors = values.chunks_exact(LANES * element.size());
            let rest = vectors.remainder();
            let (codes, last_codes) = codes.as_chunks_mut();
            let mut block = Sums::new();
            for (bytes, codes) in vectors.zip(codes) {
                *codes = block.e4m3(load(element, bytes), divisor, ceiling);
            }
            if !rest.is_empty() {
                let padded = block.e4m3(load_partial(element, rest), divisor, ceiling);
                last_codes.copy_from_slice(&padded[..last_codes.len()]);
            }
            row.add_block(block, scale);
        }
        row.loss()
    }

    #[inline(always)]
    fn mxfp4_row(element: Element, values: &[u8], scales: &mut [u8], codes: &mut [u8]) -> Result<Loss, NonFinite> {
        // Two passes, so that no group waits for its own horizontal maximum.
        let mut row_peak = 0;
        for (values, scale) in values.chunks_exact(MX_GROUP * element.size()).zip(scales.iter_mut()) {
            let peak = Self::peak(element, values);
            row_peak = row_peak.max(peak);
            *scale = mx_exponent(peak);
        }
        finite(row_peak)?;

        let mut row = Sums::<L>::new();
        let groups = values.chunks_exact(MX_GROUP * element.size()).zip(codes.as_chunks_mut().0);
        for ((values, codes), &scale) in groups.zip(scales.iter()) {
            let reciprocal = L::splat(e8m0_reciprocal(scale).to_bits());
            let mut group = Sums::new();
            let first = group.e2m1(element, load(element, values), reciprocal);
            let second = group.e2m1(element, load(element, &values[LANES * element.size()..]), reciprocal);
            *codes = first.to_nibbles(second);
            row.add_block(group, e8m0_value(scale));
        }
        Ok(row.loss())
    }
}

//! The specification of the encoders: one value at a time, with nothing clever.

use crate::encode::{RowCoder, finite};
use crate::loss::{LANES, weight};
use crate::minifloat::MAGNITUDE;
use crate::scale::{e8m0_reciprocal, fp8_ceiling, mx_exponent};
use crate::{E2M1, E4M3, Element, Loss, MX_GROUP, NonFinite, e8m0_value};

pub(crate) struct Scalar;

#[derive(Default)]
struct Sums {
    error: [f32; LANES],
    energy: [f32; LANES],
    changed: u32,
}

impl Sums {
    fn add(&mut self, index: usize, scaled: f32, rounded: f32) {
        let difference = scaled - rounded;
        self.error[index % LANES] += difference * difference;
        self.energy[index % LANES] += scaled * scaled;
        self.changed += u32::from(difference != 0.0);
    }

    fn add_block(&mut self, block: &Self, scale: f32) {
        for lane in 0..LANES {
            self.error[lane] += block.error[lane] * weight(scale);
            self.energy[lane] += block.energy[lane] * weight(scale);
        }
        self.changed += block.changed;
    }

    fn loss(self) -> Loss {
        Loss::from_lanes(self.error, self.energy, self.changed)
    }
}

fn each(element: Element, values: &[u8]) -> impl Iterator<Item = f32> {
    values.chunks_exact(element.size()).map(move |bytes| element.read(bytes))
}

impl RowCoder for Scalar {
    fn peak(element: Element, values: &[u8]) -> u32 {
        each(element, values).map(|value| value.to_bits() & MAGNITUDE).max().unwrap_or(0)
    }

    fn fp8_row(element: Element, values: &[u8], width: usize, scales: &[[u8; 4]], codes: &mut [u8]) -> Loss {
        let mut row = Sums::default();
        for ((values, codes), scale) in values.chunks(width * element.size()).zip(codes.chunks_mut(width)).zip(scales) {
            let scale = f32::from_le_bytes(*scale);
            let ceiling = fp8_ceiling(scale);
            let mut block = Sums::default();
            for (index, (value, code)) in each(element, values).zip(codes).enumerate() {
                let scaled = value / scale;
                *code = E4M3.code(scaled.clamp(-ceiling, ceiling));
                block.add(index, scaled, E4M3.value(*code));
            }
            row.add_block(&block, scale);
        }
        row.loss()
    }

    fn mxfp4_row(element: Element, values: &[u8], scales: &mut [u8], codes: &mut [u8]) -> Result<Loss, NonFinite> {
        let mut row = Sums::default();
        codes.fill(0);
        let groups = values.chunks(MX_GROUP * element.size()).zip(codes.chunks_mut(MX_GROUP / 2));
        for ((values, codes), scale) in groups.zip(scales) {
            *scale = mx_exponent(finite(Self::peak(element, values))?);
            let mut group = Sums::default();
            for (index, value) in each(element, values).enumerate() {
                let scaled = value * e8m0_reciprocal(*scale);
                // compressed-tensors divides in the source's type, and a zero quotient loses its sign.
                let vanishes = scaled.abs().to_bits() <= element.underflow();
                let code = if vanishes { 0 } else { E2M1.code(scaled) };
                codes[index / 2] |= code << (4 * (index % 2));
                group.add(index, scaled, E2M1.value(code));
            }
            row.add_block(&group, e8m0_value(*scale));
        }
        Ok(row.loss())
    }
}

//! E2M1 codes under an E8M0 scale for each 32 values of a row, chosen as compressed-tensors chooses them.

use super::EncodeInput;
use crate::element::{Element, NonFinite, finite_peak};
use crate::format::MX_GROUP;
use crate::loss::{LANES, Loss, ScalarSums};
use crate::minifloat::{E2M1, F32_MANTISSA_BITS};
use crate::scale::e8m0_value;
use crate::simd::lanes::Lanes;
use crate::simd::vector::{self, VectorSums};
use crate::task::Task;

const GROUP_BYTES: usize = MX_GROUP / 2;
/// E2M1's largest value, 6, lies between `2^2` and `2^3`.
const LARGEST_BINADE: u32 = 2;
/// The last E8M0 byte under which 6 stays finite.
const LARGEST_EXPONENT: u32 = 252;
/// The E8M0 byte of 1.
const EXPONENT_BIAS: u8 = 127;

/// A group's E8M0 byte. With `peak = m * 2^k`, the scale is `2^(k-2)`, or `2^(k-1)` from `m = 1.75` on.
#[inline(always)]
fn exponent_of(peak_bits: u32) -> u8 {
    let rounded = (peak_bits + (1 << (F32_MANTISSA_BITS - 2))) >> F32_MANTISSA_BITS;
    rounded.saturating_sub(LARGEST_BINADE).min(LARGEST_EXPONENT) as u8
}

/// `1 / e8m0_value(exponent)`, for a byte that [`exponent_of`] gave.
#[inline(always)]
fn reciprocal_of(exponent: u8) -> f32 {
    f32::from_bits(u32::from(2 * EXPONENT_BIAS - exponent) << F32_MANTISSA_BITS)
}

pub(crate) struct Mxfp4Encode<'a>(pub EncodeInput<'a>);

impl Task for Mxfp4Encode<'_> {
    type Output = Result<Loss, NonFinite>;

    #[inline(always)]
    fn scalar(self) -> Self::Output {
        let element = self.0.rows.element;
        let mut loss = Loss::default();
        for ((values, codes), scales) in each_row(self.0) {
            loss += scalar_row(element, values, codes, scales)?;
        }
        Ok(loss)
    }

    #[inline(always)]
    fn vector<L: Lanes>(self) -> Self::Output {
        let element = self.0.rows.element;
        let mut loss = Loss::default();
        for ((values, codes), scales) in each_row(self.0) {
            // A constant element in each arm gives each its own inner loops.
            loss += match element {
                Element::Bf16 => vector_row::<L>(Element::Bf16, values, codes, scales),
                Element::F16 => vector_row::<L>(Element::F16, values, codes, scales),
                Element::F32 => vector_row::<L>(Element::F32, values, codes, scales),
            }?;
        }
        Ok(loss)
    }
}

/// Each row's values, codes and scales.
#[inline(always)]
fn each_row(input: EncodeInput<'_>) -> impl Iterator<Item = ((&[u8], &mut [u8]), &mut [u8])> {
    let EncodeInput { rows, codes, scales, .. } = input;
    let groups = rows.columns / MX_GROUP;
    rows.bytes.chunks(rows.row_bytes()).zip(codes.chunks_mut(groups * GROUP_BYTES)).zip(scales.chunks_mut(groups))
}

fn scalar_row(element: Element, values: &[u8], codes: &mut [u8], scales: &mut [u8]) -> Result<Loss, NonFinite> {
    let mut row = ScalarSums::default();
    codes.fill(0);
    let groups = values.chunks(MX_GROUP * element.size()).zip(codes.chunks_mut(GROUP_BYTES));
    for ((values, codes), scale) in groups.zip(scales) {
        *scale = exponent_of(finite_peak(element.peak_bits(values))?);
        let mut group = ScalarSums::default();
        for (index, value) in element.read_each(values).enumerate() {
            let scaled = value * reciprocal_of(*scale);
            // compressed-tensors divides in the source's type, and a zero quotient loses its sign.
            let vanishes = scaled.abs().to_bits() <= element.underflow();
            let code = if vanishes { 0 } else { E2M1.code(scaled) };
            codes[index / 2] |= code << (4 * (index % 2));
            group.add(index, scaled, E2M1.value(code));
        }
        row.add_group(&group, e8m0_value(*scale));
    }
    Ok(row.loss())
}

#[inline(always)]
fn vector_row<L: Lanes>(
    element: Element,
    values: &[u8],
    codes: &mut [u8],
    scales: &mut [u8],
) -> Result<Loss, NonFinite> {
    // Two passes, so that no group waits for its own horizontal maximum.
    let mut row_peak = 0;
    for (values, scale) in values.chunks_exact(MX_GROUP * element.size()).zip(scales.iter_mut()) {
        let peak = vector::peak_bits::<L>(element, values);
        row_peak = row_peak.max(peak);
        *scale = exponent_of(peak);
    }
    finite_peak(row_peak)?;

    let mut row = VectorSums::<L>::new();
    let groups = values.chunks_exact(MX_GROUP * element.size()).zip(codes.as_chunks_mut().0);
    for ((values, codes), &scale) in groups.zip(scales.iter()) {
        let reciprocal = L::splat(reciprocal_of(scale).to_bits());
        let mut group = VectorSums::new();
        let first = encode_lanes(&mut group, element, values, reciprocal);
        let second = encode_lanes(&mut group, element, &values[LANES * element.size()..], reciprocal);
        *codes = first.to_nibbles(second);
        row.add_group(group, e8m0_value(scale));
    }
    Ok(row.loss())
}

#[inline(always)]
fn encode_lanes<L: Lanes>(sums: &mut VectorSums<L>, element: Element, bytes: &[u8], reciprocal: L) -> L {
    let values: L = vector::load(element, bytes);
    let scaled = vector::magnitude(values).fmul(reciprocal);
    let codes = sums.round(E2M1, scaled, L::splat(E2M1.largest().to_bits()));
    codes.or(vector::sign(E2M1, values).where_greater(scaled, L::splat(element.underflow())))
}

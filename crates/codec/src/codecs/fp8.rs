//! E4M3 codes under float scales, in groups of any shape.

use super::{DecodeInput, EncodeInput};
use crate::element::{Element, NonFinite, Rows, finite_peak};
use crate::loss::{LANES, Loss, ScalarSums};
use crate::minifloat::{E4M3, EXPONENT, F32_MANTISSA_BITS};
use crate::scale::ScaleRule;
use crate::simd::lanes::Lanes;
use crate::simd::vector::{self, VectorSums};
use crate::task::Task;

/// An F32 scale as it is stored.
type ScaleBytes = [u8; 4];

/// The scale of a group with this largest magnitude. It is normal and positive: a group of zeros and subnormals gets 1,
/// and so comes back as zeros.
pub fn scale_of(peak: f32, rule: ScaleRule) -> f32 {
    if peak < f32::MIN_POSITIVE {
        return 1.0;
    }
    let exact = (peak / E4M3.largest()).max(f32::MIN_POSITIVE);
    match rule {
        ScaleRule::Float | ScaleRule::LeastError | ScaleRule::Static => exact,
        ScaleRule::PowerOfTwo => f32::from_bits((exact.to_bits() + (1 << F32_MANTISSA_BITS) - 1) & EXPONENT),
    }
}

/// The largest E4M3 value that is still finite once multiplied by `scale`.
#[inline(always)]
fn ceiling_under(scale: f32) -> f32 {
    let mut code = E4M3.largest_code;
    while (E4M3.value(code) * scale).is_infinite() {
        code -= 1;
    }
    E4M3.value(code)
}

pub(crate) struct Fp8Encode<'a>(pub EncodeInput<'a>);

impl Task for Fp8Encode<'_> {
    type Output = Result<Loss, NonFinite>;

    #[inline(always)]
    fn scalar(self) -> Self::Output {
        let element = self.0.rows.element;
        encode::<Scalar>(self.0, element)
    }

    #[inline(always)]
    fn vector<L: Lanes>(self) -> Self::Output {
        // A constant element in each arm gives each its own inner loops.
        match self.0.rows.element {
            Element::Bf16 => encode::<L>(self.0, Element::Bf16),
            Element::F16 => encode::<L>(self.0, Element::F16),
            Element::F32 => encode::<L>(self.0, Element::F32),
        }
    }
}

/// Walks the matrix in strips that are one group high.
#[inline(always)]
fn encode<Loops: InnerLoops>(input: EncodeInput, element: Element) -> Result<Loss, NonFinite> {
    let EncodeInput { format, rule, rows, codes, scales } = input;
    let [height, width] = format.group_shape(rows.columns);
    let height = height.min(rows.count()).max(1);
    let strips = rows.bytes.chunks(height * rows.row_bytes());
    let strip_codes = codes.chunks_mut(format.code_bytes(height, rows.columns));
    let strip_scales = scales.chunks_mut(format.scale_bytes(height, rows.columns));
    let mut loss = Loss::default();
    for ((strip, codes), scales) in strips.zip(strip_codes).zip(strip_scales) {
        let scales = scales.as_chunks_mut().0;
        choose_scales::<Loops>(Rows { element, bytes: strip, ..rows }, width, rule, scales)?;
        for (row, codes) in strip.chunks(rows.row_bytes()).zip(codes.chunks_mut(rows.columns)) {
            loss += Loops::encode_row(element, row, width, scales, codes);
        }
    }
    Ok(loss)
}

/// Goes row by row rather than block by block, so that memory is read in order.
#[inline(always)]
fn choose_scales<Loops: InnerLoops>(
    strip: Rows,
    width: usize,
    rule: ScaleRule,
    scales: &mut [ScaleBytes],
) -> Result<(), NonFinite> {
    scales.fill([0; 4]);
    for row in strip.bytes.chunks(strip.row_bytes()) {
        for (values, peak) in row.chunks(width * strip.element.size()).zip(scales.iter_mut()) {
            *peak = Loops::peak(strip.element, values).max(u32::from_le_bytes(*peak)).to_le_bytes();
        }
    }
    for slot in scales {
        let peak = finite_peak(u32::from_le_bytes(*slot))?;
        *slot = scale_of(f32::from_bits(peak), rule).to_le_bytes();
    }
    Ok(())
}

/// What the scalar and the vector encoder do differently.
trait InnerLoops {
    fn peak(element: Element, values: &[u8]) -> u32;
    /// Encodes a row whose every `width` values share one of the scales.
    fn encode_row(element: Element, values: &[u8], width: usize, scales: &[ScaleBytes], codes: &mut [u8]) -> Loss;
}

struct Scalar;

impl InnerLoops for Scalar {
    fn peak(element: Element, values: &[u8]) -> u32 {
        element.peak_bits(values)
    }

    fn encode_row(element: Element, values: &[u8], width: usize, scales: &[ScaleBytes], codes: &mut [u8]) -> Loss {
        let mut row = ScalarSums::default();
        for ((values, codes), scale) in values.chunks(width * element.size()).zip(codes.chunks_mut(width)).zip(scales) {
            let scale = f32::from_le_bytes(*scale);
            let ceiling = ceiling_under(scale);
            let mut group = ScalarSums::default();
            for (index, (value, code)) in element.read_each(values).zip(codes).enumerate() {
                let scaled = value / scale;
                *code = E4M3.code(scaled.clamp(-ceiling, ceiling));
                group.add(index, scaled, E4M3.value(*code));
            }
            row.add_group(&group, scale);
        }
        row.loss()
    }
}

impl<L: Lanes> InnerLoops for L {
    #[inline(always)]
    fn peak(element: Element, values: &[u8]) -> u32 {
        vector::peak_bits::<L>(element, values)
    }

    #[inline(always)]
    fn encode_row(element: Element, values: &[u8], width: usize, scales: &[ScaleBytes], codes: &mut [u8]) -> Loss {
        let mut row = VectorSums::<L>::new();
        for ((values, codes), scale) in values.chunks(width * element.size()).zip(codes.chunks_mut(width)).zip(scales) {
            let scale = f32::from_le_bytes(*scale);
            let divisor = L::splat(scale.to_bits());
            let ceiling = L::splat(ceiling_under(scale).to_bits());
            let vectors = values.chunks_exact(LANES * element.size());
            let rest = vectors.remainder();
            let (codes, last_codes) = codes.as_chunks_mut();
            let mut group = VectorSums::new();
            for (bytes, codes) in vectors.zip(codes) {
                *codes = encode_lanes(&mut group, vector::load(element, bytes), divisor, ceiling);
            }
            if !rest.is_empty() {
                let padded = encode_lanes(&mut group, vector::load_partial(element, rest), divisor, ceiling);
                last_codes.copy_from_slice(&padded[..last_codes.len()]);
            }
            row.add_group(group, scale);
        }
        row.loss()
    }
}

#[inline(always)]
fn encode_lanes<L: Lanes>(sums: &mut VectorSums<L>, values: L, scale: L, ceiling: L) -> [u8; LANES] {
    let codes = sums.round(E4M3, vector::magnitude(values).fdiv(scale), ceiling);
    codes.or(vector::sign(E4M3, values)).to_bytes()
}

pub(crate) struct Fp8Decode<'a>(pub DecodeInput<'a>);

impl Task for Fp8Decode<'_> {
    type Output = ();

    #[inline(always)]
    fn scalar(self) {
        let DecodeInput { format, codes, scales, values } = self.0;
        let [_, width] = format.group_shape(values.len());
        for ((codes, values), scale) in codes.chunks(width).zip(values.chunks_mut(width)).zip(scales) {
            for (value, &code) in values.iter_mut().zip(codes) {
                *value = E4M3.value(code) * scale;
            }
        }
    }
}

/// Looks for the two codes that are NaN.
pub(crate) struct Fp8Check<'a>(pub &'a [u8]);

impl Task for Fp8Check<'_> {
    type Output = Result<(), NonFinite>;

    #[inline(always)]
    fn scalar(self) -> Self::Output {
        let mut largest = 0;
        for code in self.0 {
            largest = largest.max(code & !E4M3.sign);
        }
        if largest <= E4M3.largest_code { Ok(()) } else { Err(NonFinite) }
    }
}

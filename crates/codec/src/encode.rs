//! Walks a matrix block by block. The arithmetic on each row belongs to a [`RowCoder`].

use crate::kernels::Task;
use crate::minifloat::EXPONENT;
use crate::{Element, Format, Loss, NonFinite, Rows, ScaleRule};

/// The inner loops, which each instruction set provides.
pub(crate) trait RowCoder {
    /// The bits of the largest magnitude. NaN and infinity rank above every finite value.
    fn peak(element: Element, values: &[u8]) -> u32;

    /// Encodes a row whose every `width` values share one of the little-endian F32 `scales`.
    fn fp8_row(element: Element, values: &[u8], width: usize, scales: &[[u8; 4]], codes: &mut [u8]) -> Loss;

    /// Chooses a row's E8M0 scales and encodes it.
    fn mxfp4_row(element: Element, values: &[u8], scales: &mut [u8], codes: &mut [u8]) -> Result<Loss, NonFinite>;
}

pub(crate) struct Encode<'a> {
    pub format: Format,
    pub rule: ScaleRule,
    pub rows: Rows<'a>,
    pub codes: &'a mut [u8],
    pub scales: &'a mut [u8],
}

impl Task for Encode<'_> {
    type Output = Result<Loss, NonFinite>;

    #[inline(always)]
    fn run<C: RowCoder>(self) -> Self::Output {
        // A constant element in each arm gives each its own inner loops.
        match self.rows.element {
            Element::Bf16 => self.encode::<C>(Element::Bf16),
            Element::F16 => self.encode::<C>(Element::F16),
            Element::F32 => self.encode::<C>(Element::F32),
        }
    }
}

impl Encode<'_> {
    #[inline(always)]
    fn encode<C: RowCoder>(self, element: Element) -> Result<Loss, NonFinite> {
        let Self { format, rule, rows, codes, scales } = self;
        let [height, width] = format.block(rows.columns);
        let strips = rows.bytes.chunks(height * rows.row_bytes());
        let strip_codes = codes.chunks_mut(format.code_bytes(height, rows.columns));
        let strip_scales = scales.chunks_mut(format.scale_bytes(height, rows.columns));
        let mut loss = Loss::default();
        for ((strip, codes), scales) in strips.zip(strip_codes).zip(strip_scales) {
            if format == Format::Mxfp4 {
                loss += C::mxfp4_row(element, strip, scales, codes)?;
                continue;
            }
            let scales = scales.as_chunks_mut().0;
            fp8_scales::<C>(Rows { element, bytes: strip, ..rows }, width, rule, scales)?;
            for (row, codes) in strip.chunks(rows.row_bytes()).zip(codes.chunks_mut(rows.columns)) {
                loss += C::fp8_row(element, row, width, scales, codes);
            }
        }
        Ok(loss)
    }
}

/// Goes row by row rather than block by block, so that memory is read in order.
#[inline(always)]
fn fp8_scales<C: RowCoder>(
    strip: Rows,
    width: usize,
    rule: ScaleRule,
    scales: &mut [[u8; 4]],
) -> Result<(), NonFinite> {
    scales.fill([0; 4]);
    for row in strip.bytes.chunks(strip.row_bytes()) {
        for (values, peak) in row.chunks(width * strip.element.size()).zip(scales.iter_mut()) {
            *peak = C::peak(strip.element, values).max(u32::from_le_bytes(*peak)).to_le_bytes();
        }
    }
    for slot in scales {
        let peak = finite(u32::from_le_bytes(*slot))?;
        *slot = rule.fp8_scale(f32::from_bits(peak)).to_le_bytes();
    }
    Ok(())
}

#[inline(always)]
pub(crate) fn finite(peak_bits: u32) -> Result<u32, NonFinite> {
    if peak_bits < EXPONENT { Ok(peak_bits) } else { Err(NonFinite) }
}

pub(crate) struct CheckFinite<'a>(pub Element, pub &'a [u8]);

impl Task for CheckFinite<'_> {
    type Output = Result<(), NonFinite>;

    #[inline(always)]
    fn run<C: RowCoder>(self) -> Self::Output {
        let peak = match self.0 {
            Element::Bf16 => C::peak(Element::Bf16, self.1),
            Element::F16 => C::peak(Element::F16, self.1),
            Element::F32 => C::peak(Element::F32, self.1),
        };
        finite(peak).map(drop)
    }
}

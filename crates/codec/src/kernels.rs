//! The safe entry points: each checks its lengths, then runs on the chosen instruction set.

use crate::decode::{CheckE4m3, DecodeFp8, DecodeMxfp4, NarrowToBf16, Widen};
use crate::encode::{CheckFinite, Encode, RowCoder};
use crate::scalar::Scalar;
use crate::simd::{self, Portable, Vector};
use crate::{Element, Format, Loss, MX_GROUP, Rows, ScaleRule};

/// The input held a NaN or an infinity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a value is NaN or infinite")]
pub struct NonFinite;

/// Work that is compiled once for each instruction set. `run` must be `#[inline(always)]`.
pub(crate) trait Task {
    type Output;
    fn run<C: RowCoder>(self) -> Self::Output;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Level {
    Scalar,
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(simd::avx2::Detected),
    #[cfg(target_arch = "x86_64")]
    Avx512(simd::avx512::Detected),
}

/// The encoders and decoders on one instruction set that this CPU has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernels(Level);

impl Kernels {
    /// Every instruction set that this CPU has, from the scalar specification to the fastest.
    pub fn available() -> Vec<Self> {
        let levels = [
            Some(Level::Scalar),
            Some(Level::Portable),
            #[cfg(target_arch = "x86_64")]
            simd::avx2::Detected::new().map(Level::Avx2),
            #[cfg(target_arch = "x86_64")]
            simd::avx512::Detected::new().map(Level::Avx512),
        ];
        levels.into_iter().flatten().map(Self).collect()
    }

    /// The fastest instruction set that this CPU has.
    pub fn best() -> Self {
        Self::available().pop().expect("the scalar kernels are always available")
    }

    /// `scalar`, `portable`, `avx2` or `avx512`.
    pub fn name(self) -> &'static str {
        match self.0 {
            Level::Scalar => "scalar",
            Level::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => "avx512",
        }
    }

    fn run<T: Task>(self, task: T) -> T::Output {
        match self.0 {
            Level::Scalar => task.run::<Scalar>(),
            Level::Portable => task.run::<Vector<Portable>>(),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(cpu) => cpu.run(task),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(cpu) => cpu.run(task),
        }
    }

    /// Rounds `rows`, which start on a block boundary, to nearest with ties to even. `rule` applies to FP8.
    ///
    /// # Panics
    /// If the buffers do not have the sizes that `format` gives, or MXFP4 rows are not whole groups.
    pub fn encode(
        self,
        format: Format,
        rule: ScaleRule,
        rows: Rows,
        codes: &mut [u8],
        scales: &mut [u8],
    ) -> Result<Loss, NonFinite> {
        let count = rows.bytes.len() / rows.row_bytes();
        assert_eq!(rows.bytes.len(), count * rows.row_bytes());
        assert!(format != Format::Mxfp4 || rows.columns.is_multiple_of(MX_GROUP));
        assert_eq!(codes.len(), format.code_bytes(count, rows.columns));
        assert_eq!(scales.len(), format.scale_bytes(count, rows.columns));
        self.run(Encode { format, rule, rows, codes, scales })
    }

    /// Decodes E4M3 codes of which every `width` share a scale. A NaN code gives NaN.
    pub fn decode_fp8(self, codes: &[u8], width: usize, scales: &[f32], values: &mut [f32]) {
        assert_eq!((values.len(), scales.len()), (codes.len(), codes.len().div_ceil(width)));
        self.run(DecodeFp8 { codes, width, scales, values });
    }

    /// Decodes whole MXFP4 groups, given the value of each one's scale.
    pub fn decode_mxfp4(self, codes: &[u8], scales: &[f32], values: &mut [f32]) {
        assert_eq!((values.len(), values.len()), (2 * codes.len(), MX_GROUP * scales.len()));
        self.run(DecodeMxfp4 { codes, scales, values });
    }

    /// Reads floats as f32.
    pub fn widen(self, element: Element, bytes: &[u8], values: &mut [f32]) {
        assert_eq!(bytes.len(), element.size() * values.len());
        self.run(Widen { element, bytes, values });
    }

    /// Rounds finite values to BF16, ties to even, saturating.
    pub fn narrow_to_bf16(self, values: &[f32], bytes: &mut [u8]) -> Loss {
        assert_eq!(bytes.len(), 2 * values.len());
        self.run(NarrowToBf16 { values, bytes })
    }

    /// Fails on a NaN or an infinity.
    pub fn check_finite(self, element: Element, bytes: &[u8]) -> Result<(), NonFinite> {
        assert!(bytes.len().is_multiple_of(element.size()));
        self.run(CheckFinite(element, bytes))
    }

    /// Fails on an E4M3 NaN code.
    pub fn check_e4m3(self, codes: &[u8]) -> Result<(), NonFinite> {
        if self.run(CheckE4m3(codes)) { Ok(()) } else { Err(NonFinite) }
    }
}

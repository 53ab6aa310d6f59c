//! The safe entry points: each checks its lengths, then runs on the chosen instruction set.

use crate::codecs::fp8::{Fp8Check, Fp8Decode, Fp8Encode};
use crate::codecs::mxfp4::Mxfp4Encode;
use crate::codecs::nibbles::{NibbleDecode, NibbleEncode};
use crate::codecs::nvfp4::FitScales;
use crate::codecs::{DecodeInput, EncodeInput};
use crate::element::{Element, NonFinite, Rows};
use crate::floats::{FinitePeak, NarrowToBf16, Widen, narrow_one_by_one};
use crate::format::{Codec, Format};
use crate::loss::Loss;
use crate::scale::ScaleRule;
use crate::simd::portable::Portable;
#[cfg(target_arch = "x86_64")]
use crate::simd::{avx2::Avx2Support, avx512::Avx512Support};
use crate::task::Task;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum InstructionSet {
    Scalar,
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2Support),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512Support),
}

/// The encoders and decoders on one instruction set that this CPU has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernels(InstructionSet);

impl Kernels {
    /// Every instruction set that this CPU has, from the scalar specification to the fastest.
    pub fn available() -> Vec<Self> {
        let sets = [
            Some(InstructionSet::Scalar),
            Some(InstructionSet::Portable),
            #[cfg(target_arch = "x86_64")]
            Avx2Support::new().map(InstructionSet::Avx2),
            #[cfg(target_arch = "x86_64")]
            Avx512Support::new().map(InstructionSet::Avx512),
        ];
        sets.into_iter().flatten().map(Self).collect()
    }

    /// The fastest instruction set that this CPU has.
    pub fn best() -> Self {
        Self::available().pop().expect("the scalar kernels are always available")
    }

    /// `scalar`, `portable`, `avx2` or `avx512`.
    pub fn name(self) -> &'static str {
        match self.0 {
            InstructionSet::Scalar => "scalar",
            InstructionSet::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512(_) => "avx512",
        }
    }

    fn run<T: Task>(self, task: T) -> T::Output {
        match self.0 {
            InstructionSet::Scalar => task.scalar(),
            InstructionSet::Portable => task.vector::<Portable>(),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2(cpu) => cpu.run(task),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512(cpu) => cpu.run(task),
        }
    }

    /// Rounds `rows`, which start on a block boundary, to nearest with ties to even. `rule` applies to float scales.
    ///
    /// # Panics
    /// If the buffers do not have the sizes that `format` gives, or it does not allow rows of this length.
    pub fn encode(
        self,
        format: Format,
        rule: ScaleRule,
        rows: Rows,
        codes: &mut [u8],
        scales: &mut [u8],
    ) -> Result<Loss, NonFinite> {
        let count = rows.count();
        assert_eq!(rows.bytes.len(), count * rows.row_bytes());
        assert!(rows.columns.is_multiple_of(format.column_multiple()));
        assert_eq!(codes.len(), format.code_bytes(count, rows.columns));
        assert_eq!(scales.len(), format.encoded_scale_bytes(count, rows.columns));
        let input = EncodeInput { format, rule, rows, codes, scales };
        match format.codec() {
            Codec::Fp8 => self.run(Fp8Encode(input)),
            Codec::Mxfp4 => self.run(Mxfp4Encode(input)),
            Codec::Nvfp4 | Codec::Int4 => self.run(NibbleEncode(input)),
        }
    }

    /// Decodes one row, given the value of each of its groups' scales. A NaN code gives NaN.
    pub fn decode_row(self, format: Format, codes: &[u8], scales: &[f32], values: &mut [f32]) {
        assert!(values.len().is_multiple_of(format.column_multiple()));
        assert_eq!(codes.len(), format.code_bytes(1, values.len()));
        assert_eq!(scales.len(), format.scale_shape(1, values.len())[1]);
        let input = DecodeInput { format, codes, scales, values };
        match format.codec() {
            Codec::Fp8 => self.run(Fp8Decode(input)),
            Codec::Mxfp4 | Codec::Nvfp4 | Codec::Int4 => self.run(NibbleDecode(input)),
        }
    }

    /// The E4M3 scales that NVFP4 stores, for those that its encoder gave and a divisor that suits them all.
    ///
    /// Marlin takes a subnormal scale for zero. A group that would have one gets the smallest normal scale, and its codes
    /// are rounded again. Its values are then under 1/14,000 of the tensor's peak.
    pub fn fit_nvfp4(self, divisor: f32, encoded_scales: &[u8], codes: &mut [u8]) -> Vec<u8> {
        self.run(FitScales { divisor, encoded_scales, codes })
    }

    /// Reads floats as f32.
    pub fn widen(self, element: Element, bytes: &[u8], values: &mut [f32]) {
        assert_eq!(bytes.len(), element.size() * values.len());
        self.run(Widen { element, bytes, values });
    }

    /// Rounds finite values to a float type, ties to even. BF16 saturates, and F16 overflows to infinity.
    pub fn narrow(self, element: Element, values: &[f32], bytes: &mut [u8]) -> Loss {
        assert_eq!(bytes.len(), element.size() * values.len());
        match element {
            Element::Bf16 => self.run(NarrowToBf16 { values, bytes }),
            Element::F16 | Element::F32 => narrow_one_by_one(element, values, bytes),
        }
    }

    /// Fails on a NaN or an infinity.
    pub fn check_finite(self, element: Element, bytes: &[u8]) -> Result<(), NonFinite> {
        self.peak(element, bytes).map(drop)
    }

    /// The largest magnitude.
    pub fn peak(self, element: Element, bytes: &[u8]) -> Result<f32, NonFinite> {
        assert!(bytes.len().is_multiple_of(element.size()));
        self.run(FinitePeak { element, bytes })
    }

    /// Fails on a code that is NaN.
    pub fn check_codes(self, format: Format, codes: &[u8]) -> Result<(), NonFinite> {
        match format.codec() {
            Codec::Fp8 => self.run(Fp8Check(codes)),
            // Every four-bit code is a number.
            Codec::Mxfp4 | Codec::Nvfp4 | Codec::Int4 => Ok(()),
        }
    }
}

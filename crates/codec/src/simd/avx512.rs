//! Lanes as one AVX-512 register.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use bytemuck::cast;

use super::lanes::Lanes;
use crate::loss::LANES;
use crate::task::Task;

/// Proof that this CPU has AVX-512 F, BW and VL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx512Support(());

impl Avx512Support {
    pub fn new() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl");
        present.then_some(Self(()))
    }

    pub fn run<T: Task>(self, task: T) -> T::Output {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
        fn enabled<T: Task>(task: T) -> T::Output {
            task.vector::<Avx512>()
        }
        // SAFETY: `self` exists only where all three features were detected.
        unsafe { enabled(task) }
    }
}

#[derive(Clone, Copy)]
struct Avx512(__m512i);

macro_rules! avx512 {
    ($intrinsics:expr) => {
        // SAFETY: `Avx512` is private and is named only inside `Avx512Support::run`. No intrinsic here takes a pointer.
        unsafe { $intrinsics }
    };
}

macro_rules! lanewise {
    ($($name:ident => $intrinsic:ident,)*) => {$(
        #[inline(always)]
        fn $name(self, other: Self) -> Self {
            Self(cast(avx512!($intrinsic(cast(self.0), cast(other.0)))))
        }
    )*};
}

impl Lanes for Avx512 {
    #[inline(always)]
    fn splat(bits: u32) -> Self {
        Self(avx512!(_mm512_set1_epi32(bits as i32)))
    }

    #[inline(always)]
    fn load_bf16(bytes: &[u8; 2 * LANES]) -> Self {
        Self(avx512!(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(cast(*bytes)))))
    }

    #[inline(always)]
    fn load_f16(bytes: &[u8; 2 * LANES]) -> Self {
        Self(cast(avx512!(_mm512_cvtph_ps(cast(*bytes)))))
    }

    #[inline(always)]
    fn load_f32(bytes: &[u8; 4 * LANES]) -> Self {
        Self(cast(*bytes))
    }

    lanewise! {
        and => _mm512_and_si512,
        or => _mm512_or_si512,
        min => _mm512_min_epu32,
        max => _mm512_max_epu32,
        max_halves => _mm512_max_epu16,
        add => _mm512_add_epi32,
        sub => _mm512_sub_epi32,
        fadd => _mm512_add_ps,
        fsub => _mm512_sub_ps,
        fmul => _mm512_mul_ps,
        fdiv => _mm512_div_ps,
    }

    #[inline(always)]
    fn shift_right(self, bits: u32) -> Self {
        Self(avx512!(_mm512_srlv_epi32(self.0, Self::splat(bits).0)))
    }

    #[inline(always)]
    fn where_greater(self, left: Self, right: Self) -> Self {
        Self(avx512!(_mm512_maskz_mov_epi32(_mm512_cmpgt_epi32_mask(left.0, right.0), self.0)))
    }

    #[inline(always)]
    fn largest(self) -> u32 {
        avx512!(_mm512_reduce_max_epu32(self.0))
    }

    #[inline(always)]
    fn to_array(self) -> [u32; LANES] {
        cast(self.0)
    }

    #[inline(always)]
    fn to_bytes(self) -> [u8; LANES] {
        cast(avx512!(_mm512_cvtepi32_epi8(self.0)))
    }

    #[inline(always)]
    fn to_nibbles(self, next: Self) -> [u8; LANES] {
        let codes = cast([self.to_bytes(), next.to_bytes()]);
        cast(avx512!(_mm256_cvtepi16_epi8(_mm256_maddubs_epi16(codes, _mm256_set1_epi16(0x1001)))))
    }
}

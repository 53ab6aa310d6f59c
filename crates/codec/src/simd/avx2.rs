//! Lanes as two AVX2 registers.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use bytemuck::cast;

use super::lanes::Lanes;
use crate::loss::LANES;
use crate::task::Task;

/// Proof that this CPU has AVX2 and F16C.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx2Support(());

impl Avx2Support {
    pub fn new() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")).then_some(Self(()))
    }

    pub fn run<T: Task>(self, task: T) -> T::Output {
        #[target_feature(enable = "avx2,f16c")]
        fn enabled<T: Task>(task: T) -> T::Output {
            task.vector::<Avx2>()
        }
        // SAFETY: `self` exists only where both features were detected.
        unsafe { enabled(task) }
    }
}

#[derive(Clone, Copy)]
struct Avx2([__m256i; 2]);

macro_rules! avx2 {
    ($intrinsics:expr) => {
        // SAFETY: `Avx2` is private and is named only inside `Avx2Support::run`. No intrinsic here takes a pointer.
        unsafe { $intrinsics }
    };
}

macro_rules! lanewise {
    ($($name:ident => $intrinsic:ident,)*) => {$(
        #[inline(always)]
        fn $name(self, other: Self) -> Self {
let a = self.0;
let b = other.0;
            Self(cast(avx2!([$intrinsic(cast(a[0]), cast(b[0])), $intrinsic(cast(a[1]), cast(b[1]))])))
        }
    )*};
}

impl Lanes for Avx2 {
    #[inline(always)]
    fn splat(bits: u32) -> Self {
        Self([avx2!(_mm256_set1_epi32(bits as i32)); 2])
    }

    #[inline(always)]
    fn load_bf16(bytes: &[u8; 2 * LANES]) -> Self {
        let [low, high]: [__m128i; 2] = cast(*bytes);
        Self(avx2!([
            _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(low)),
            _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(high))
        ]))
    }

    #[inline(always)]
    fn load_f16(bytes: &[u8; 2 * LANES]) -> Self {
        let [low, high]: [__m128i; 2] = cast(*bytes);
        Self(cast(avx2!([_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)])))
    }

    #[inline(always)]
    fn load_f32(bytes: &[u8; 4 * LANES]) -> Self {
        Self(cast(*bytes))
    }

    lanewise! {
        and => _mm256_and_si256,
        or => _mm256_or_si256,
        min => _mm256_min_epu32,
        max => _mm256_max_epu32,
        max_halves => _mm256_max_epu16,
        add => _mm256_add_epi32,
        sub => _mm256_sub_epi32,
        fadd => _mm256_add_ps,
        fsub => _mm256_sub_ps,
        fmul => _mm256_mul_ps,
        fdiv => _mm256_div_ps,
    }

    #[inline(always)]
    fn shift_right(self, bits: u32) -> Self {
        let count = Self::splat(bits).0[0];
        Self(avx2!([_mm256_srlv_epi32(self.0[0], count), _mm256_srlv_epi32(self.0[1], count)]))
    }

    #[inline(always)]
    fn where_greater(self, left: Self, right: Self) -> Self {
        let a = left.0;
        let b = right.0;
        self.and(Self(avx2!([_mm256_cmpgt_epi32(a[0], b[0]), _mm256_cmpgt_epi32(a[1], b[1])])))
    }

    #[inline(always)]
    fn largest(self) -> u32 {
        avx2!({
            let [low, high]: [__m128i; 2] = cast(_mm256_max_epu32(self.0[0], self.0[1]));
            let four = _mm_max_epu32(low, high);
            let two = _mm_max_epu32(four, _mm_shuffle_epi32::<0b01_00_11_10>(four));
            _mm_cvtsi128_si32(_mm_max_epu32(two, _mm_shuffle_epi32::<0b10_11_00_01>(two))) as u32
        })
    }

    #[inline(always)]
    fn to_array(self) -> [u32; LANES] {
        cast(self.0)
    }

    #[inline(always)]
    fn to_bytes(self) -> [u8; LANES] {
        // Packing works within each 128-bit half, which leaves the four quarters in the order 0, 2, 1, 3.
        avx2!({
            let [low, high]: [__m128i; 2] = cast(_mm256_packus_epi32(self.0[0], self.0[1]));
            cast(_mm_shuffle_epi32::<0b11_01_10_00>(_mm_packus_epi16(low, high)))
        })
    }

    #[inline(always)]
    fn to_nibbles(self, next: Self) -> [u8; LANES] {
        // As above; the halves end with byte pairs 0, 2, 4, 6 and 1, 3, 5, 7, which interleave.
        avx2!({
            let words = [_mm256_packus_epi32(self.0[0], self.0[1]), _mm256_packus_epi32(next.0[0], next.0[1])];
            let pairs = _mm256_maddubs_epi16(_mm256_packus_epi16(words[0], words[1]), _mm256_set1_epi16(0x1001));
            let [even, odd]: [__m128i; 2] = cast(_mm256_packus_epi16(pairs, pairs));
            cast(_mm_unpacklo_epi16(even, odd))
        })
    }
}

//! Lanes as an array, which the compiler maps onto the target's baseline: NEON on aarch64, SSE2 on x86-64.

use std::array::from_fn;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::lanes::Lanes;
use crate::loss::LANES;

#[derive(Clone, Copy)]
pub(crate) struct Portable([u32; LANES]);

macro_rules! lanewise {
    ($($name:ident($left:ident, $right:ident) => $result:expr;)*) => {$(
        #[inline(always)]
        fn $name(mut self, other: Self) -> Self {
            for lane in 0..LANES {
let $left = self.0[lane];
let $right = other.0[lane];
                self.0[lane] = $result;
            }
            self
        }
    )*};
}

impl Lanes for Portable {
    #[inline(always)]
    fn splat(bits: u32) -> Self {
        Self([bits; LANES])
    }

    #[inline(always)]
    fn load_bf16(bytes: &[u8; 2 * LANES]) -> Self {
        Self(from_fn(|lane| u32::from(u16::from_le_bytes(bytes.as_chunks().0[lane])) << 16))
    }

    #[inline(always)]
    fn load_f16(bytes: &[u8; 2 * LANES]) -> Self {
        let halves: [f16; LANES] = from_fn(|lane| f16::from_le_bytes(bytes.as_chunks().0[lane]));
        let mut values = [0.0; LANES];
        halves.convert_to_f32_slice(&mut values);
        Self(values.map(f32::to_bits))
    }

    #[inline(always)]
    fn load_f32(bytes: &[u8; 4 * LANES]) -> Self {
        Self(from_fn(|lane| u32::from_le_bytes(bytes.as_chunks().0[lane])))
    }

    lanewise! {
        and(a, b) => a & b;
        or(a, b) => a | b;
        min(a, b) => a.min(b);
        max(a, b) => a.max(b);
        add(a, b) => a.wrapping_add(b);
        sub(a, b) => a.wrapping_sub(b);
        fadd(a, b) => (f32::from_bits(a) + f32::from_bits(b)).to_bits();
        fsub(a, b) => (f32::from_bits(a) - f32::from_bits(b)).to_bits();
        fmul(a, b) => (f32::from_bits(a) * f32::from_bits(b)).to_bits();
        fdiv(a, b) => (f32::from_bits(a) / f32::from_bits(b)).to_bits();
    }

    #[inline(always)]
    fn max_halves(self, other: Self) -> Self {
        let [left, right]: [[u16; 2 * LANES]; 2] = bytemuck::cast([self.0, other.0]);
        Self(bytemuck::cast(from_fn::<_, { 2 * LANES }, _>(|half| left[half].max(right[half]))))
    }

    #[inline(always)]
    fn shift_right(self, bits: u32) -> Self {
        Self(from_fn(|lane| self.0[lane] >> bits))
    }

    #[inline(always)]
    fn where_greater(self, left: Self, right: Self) -> Self {
        Self(from_fn(|lane| if left.0[lane] as i32 > right.0[lane] as i32 { self.0[lane] } else { 0 }))
    }

    #[inline(always)]
    fn largest(self) -> u32 {
        self.0.into_iter().fold(0, u32::max)
    }

    #[inline(always)]
    fn to_array(self) -> [u32; LANES] {
        self.0
    }

    #[inline(always)]
    fn to_bytes(self) -> [u8; LANES] {
        from_fn(|lane| self.0[lane] as u8)
    }

    #[inline(always)]
    fn to_nibbles(self, next: Self) -> [u8; LANES] {
        let codes = [self.to_bytes(), next.to_bytes()];
        from_fn(|byte| codes.as_flattened()[2 * byte] | codes.as_flattened()[2 * byte + 1] << 4)
    }
}

//! What an instruction set must provide.

use crate::loss::LANES;

/// Sixteen 32-bit values. Methods that start with `f` treat them as f32, the others as u32.
pub(crate) trait Lanes: Copy {
    fn splat(bits: u32) -> Self;
    fn load_bf16(bytes: &[u8; 2 * LANES]) -> Self;
    fn load_f16(bytes: &[u8; 2 * LANES]) -> Self;
    fn load_f32(bytes: &[u8; 4 * LANES]) -> Self;

    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn min(self, other: Self) -> Self;
    fn max(self, other: Self) -> Self;
    /// The larger of each pair of 16-bit halves.
    fn max_halves(self, other: Self) -> Self;
    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn fadd(self, other: Self) -> Self;
    fn fsub(self, other: Self) -> Self;
    fn fmul(self, other: Self) -> Self;
    fn fdiv(self, other: Self) -> Self;
    fn shift_right(self, bits: u32) -> Self;
    /// `self` where `left > right`, else zero. Neither side has its top bit set.
    fn where_greater(self, left: Self, right: Self) -> Self;

    fn largest(self) -> u32;
    fn to_array(self) -> [u32; LANES];
    /// Every lane is below 256.
    fn to_bytes(self) -> [u8; LANES];
    /// Packs `self`, then `next`, two to a byte with the earlier in the low nibble. Every lane is below 16.
    fn to_nibbles(self, next: Self) -> [u8; LANES];
}

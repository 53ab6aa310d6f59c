//! Work that is compiled once for each instruction set.

use crate::simd::lanes::Lanes;

/// Both methods must be `#[inline(always)]`, and so must all that they call: only inlined code is compiled for the
/// instruction set. For the same reason, vector code has no closures.
pub(crate) trait Task: Sized {
    type Output;

    /// The specification: one value at a time, with nothing clever.
    fn scalar(self) -> Self::Output;

    /// The same result from vectors. By default, the compiler vectorizes the scalar version.
    #[inline(always)]
    fn vector<L: Lanes>(self) -> Self::Output {
        self.scalar()
    }
}

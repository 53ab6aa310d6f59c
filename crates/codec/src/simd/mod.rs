//! Vector arithmetic. The codecs are written once on sixteen `lanes`, with the shared steps in `vector`. Each other
//! module maps the lanes onto one instruction set.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
pub(crate) mod lanes;
pub(crate) mod portable;
pub(crate) mod vector;

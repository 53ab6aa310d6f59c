//! The fields of a kernel's struct, all of which are 8-byte words.

use crate::blas::DeviceView;

/// Kernels take lists of indices as `u32`.
pub(crate) const INDEX_BYTES: usize = size_of::<u32>();

pub(crate) trait Argument {
    fn push(&self, words: &mut Vec<u64>);
}

/// A device address.
impl Argument for u64 {
    fn push(&self, words: &mut Vec<u64>) {
        words.push(*self);
    }
}

impl Argument for usize {
    fn push(&self, words: &mut Vec<u64>) {
        words.push(*self as u64);
    }
}

impl Argument for bool {
    fn push(&self, words: &mut Vec<u64>) {
        words.push(u64::from(*self));
    }
}

/// The kernel takes it as a `double`.
impl Argument for f32 {
    fn push(&self, words: &mut Vec<u64>) {
        words.push(f64::from(*self).to_bits());
    }
}

impl Argument for DeviceView {
    fn push(&self, words: &mut Vec<u64>) {
        words.extend([self.address, self.stride as u64, self.rows as u64, self.columns as u64]);
    }
}

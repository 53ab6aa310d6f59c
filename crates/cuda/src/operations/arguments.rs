//! Matrices and thread counts as the kernels take them.

use narrowcast_compute::View;

use crate::Gpu;
use crate::blas::{DeviceView, F32_BYTES};

/// The threads of a warp. A kernel that reduces a row takes a whole warp for each.
pub(super) const WARP: usize = 32;

pub(super) fn device_view(view: View<Gpu>) -> DeviceView {
    DeviceView {
        address: view.buffer.address + (F32_BYTES * view.offset) as u64,
        stride: view.stride,
        rows: view.rows,
        columns: view.columns,
    }
}

/// The address of an optional operand.
pub(super) fn address_or_null(view: Option<View<Gpu>>) -> u64 {
    view.map_or(0, |present| device_view(present).address)
}

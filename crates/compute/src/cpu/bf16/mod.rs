//! Matrix products on BF16 dot-product instructions, with sums in f32.
//!
//! Both operands are first rounded into [`Panels`]. The kernel then multiplies half a panel of the left one by up to three
//! of the right one, which fills the vector registers with sums.

#[cfg_attr(target_arch = "x86_64", path = "avx512.rs")]
#[cfg_attr(not(target_arch = "x86_64"), path = "absent.rs")]
mod instructions;
mod panels;

use std::ops::Range;

use faer::{Accum, MatMut};

use self::instructions::Instructions;
pub(super) use self::panels::{Depth, Panels};
use self::panels::{PANEL_LINES, Step};
use super::Cpu;
use crate::{View, tiles};

/// The rows of the result in one call of the kernel.
const KERNEL_ROWS: usize = PANEL_LINES / 2;
/// The most panels of the right operand in one call.
const KERNEL_PANELS: usize = 3;
/// The columns of the result in a full call.
pub(super) const KERNEL_COLUMNS: usize = KERNEL_PANELS * PANEL_LINES;
/// The steps of one call. So many of a tile's right operand stay in the L2 cache.
const KERNEL_STEPS: usize = 512;

/// What one call of the kernel does.
struct KernelCall<'a, 'b> {
    left: &'a [Step],
    /// The first line of the left panel that counts.
    first_line: usize,
    right: [&'a [Step]; KERNEL_PANELS],
    /// At most [`KERNEL_ROWS`] by [`KERNEL_COLUMNS`], with contiguous rows.
    into: MatMut<'b, f32>,
    mode: Accum,
    factor: f32,
}

/// Shows that this CPU has the instructions.
#[derive(Clone, Copy)]
pub(super) struct Bf16Products(Instructions);

/// Some lines of an operand, from the start of a panel on.
#[derive(Clone)]
pub(super) struct Lines<'a> {
    pub panels: &'a Panels,
    pub lines: Range<usize>,
}

impl Bf16Products {
    pub fn detect() -> Option<Self> {
        Instructions::detect().map(Self)
    }

    /// Rounds a matrix whose sums run along `depth`.
    pub fn pack(self, cpu: &Cpu, from: View<Cpu>, depth: Depth) -> Panels {
        Panels::pack(cpu, self.0, from, depth)
    }

    /// Sets each entry of `into` to `factor` times the dot product of a left line and a right line, or adds that to it,
    /// on this thread alone.
    pub fn multiply(self, mut into: MatMut<f32>, mode: Accum, left: Lines, right: Lines, factor: f32) {
        assert_eq!([into.nrows(), into.ncols()], [left.lines.len(), right.lines.len()]);
        assert_eq!(left.panels.steps, right.panels.steps);
        assert!(left.lines.start.is_multiple_of(PANEL_LINES) && right.lines.start.is_multiple_of(PANEL_LINES));
        for steps in tiles(0..left.panels.steps, KERNEL_STEPS) {
            let mode = if steps.start == 0 { mode } else { Accum::Add };
            for rows in tiles(0..into.nrows(), KERNEL_ROWS) {
                let left_panel = &left.panels.holding(left.lines.start + rows.start)[steps.clone()];
                for columns in tiles(0..into.ncols(), KERNEL_COLUMNS) {
                    let right_panel = |panel: usize| {
                        let column = (columns.start + panel * PANEL_LINES).min(columns.end - 1);
                        &right.panels.holding(right.lines.start + column)[steps.clone()]
                    };
                    self.0.multiply(KernelCall {
                        left: left_panel,
                        first_line: rows.start % PANEL_LINES,
                        right: std::array::from_fn(right_panel),
                        into: into.as_mut().submatrix_mut(rows.start, columns.start, rows.len(), columns.len()),
                        mode,
                        factor,
                    });
                }
            }
        }
    }
}

//! cuBLAS's arguments for row-major matrices. It is column-major, so it sees each of ours as its transpose.

use std::ops::Range;

/// Rows and columns of f32 on the device, as a kernel's `View`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DeviceView {
    pub address: u64,
    pub stride: usize,
    pub rows: usize,
    pub columns: usize,
}

impl DeviceView {
    pub fn dense(address: u64, rows: usize, columns: usize) -> Self {
        Self { address, stride: columns, rows, columns }
    }

    pub fn rows(self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.rows);
        Self { address: self.address + 4 * (rows.start * self.stride) as u64, rows: rows.len(), ..self }
    }

    pub fn columns(self, first: usize, count: usize) -> Self {
        assert!(first + count <= self.columns);
        Self { address: self.address + 4 * first as u64, columns: count, ..self }
    }

    pub fn values(self) -> usize {
        self.rows * self.columns
    }

    pub fn plain(self) -> Operand {
        Operand { span: self, transposed: false, step: 0 }
    }

    pub fn transposed(self) -> Operand {
        Operand { transposed: true, ..self.plain() }
    }
}

/// The first of a batch of matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Operand {
    pub span: DeviceView,
    pub transposed: bool,
    /// The values from one to the next.
    pub step: usize,
}

impl Operand {
    pub fn every(self, step: usize) -> Self {
        Self { step, ..self }
    }

    fn shape(self) -> [usize; 2] {
        if self.transposed { [self.span.columns, self.span.rows] } else { [self.span.rows, self.span.columns] }
    }
}

/// `C = alpha op(A) op(B) + beta C` in cuBLAS's terms. An operand's stride is its leading dimension.
#[derive(Debug, PartialEq)]
pub(crate) struct Gemm {
    pub mnk: [usize; 3],
    pub abc: [Operand; 3],
    pub alpha: f32,
    pub beta: f32,
    pub batches: usize,
}

impl Gemm {
    /// `to = left * right`, which cuBLAS computes as `to^T = right^T * left^T`.
    pub fn new(to: Operand, left: Operand, right: Operand) -> Self {
        let [rows, depth] = left.shape();
        let columns = right.shape()[1];
        assert!(!to.transposed && to.shape() == [rows, columns] && right.shape()[0] == depth);
        Self { mnk: [columns, rows, depth], abc: [right, left, to], alpha: 1.0, beta: 0.0, batches: 1 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The reference BLAS's definition, on addresses into one array.
    fn run(Gemm { mnk: [m, n, k], abc: [a, b, c], .. }: Gemm, memory: &mut [f32]) {
        let at = |of: Operand, row: usize, column: usize| {
            of.span.address as usize / 4
                + if of.transposed { column + row * of.span.stride } else { row + column * of.span.stride }
        };
        for (i, j) in (0..m).flat_map(|i| (0..n).map(move |j| (i, j))) {
            memory[at(c, i, j)] = (0..k).map(|l| memory[at(a, i, l)] * memory[at(b, l, j)]).sum();
        }
    }

    #[test]
    fn row_major_products_come_out_row_major() {
        // [[1, 2, 3], [4, 5, 6]], then room for a result with a stride of 4.
        let matrix = DeviceView::dense(0, 2, 3);
        let result = DeviceView::dense(24, 3, 4);
        let product = |shape: [usize; 2], left, right| {
            let mut memory = [[1.0, 2.0, 3.0, 4.0, 5.0, 6.0].as_slice(), &[0.0; 12]].concat();
            run(Gemm::new(result.rows(0..shape[0]).columns(0, shape[1]).plain(), left, right), &mut memory);
            memory[6..14].to_vec()
        };
        assert_eq!(
            product([2, 3], matrix.columns(1, 2).plain(), matrix.plain()),
            [14., 19., 24., 0., 29., 40., 51., 0.]
        );
        assert_eq!(product([2, 1], matrix.plain(), matrix.rows(1..2).transposed()), [32., 0., 0., 0., 77., 0., 0., 0.]);
        assert_eq!(
            product([1, 3], matrix.columns(2, 1).transposed(), matrix.plain()),
            [27., 36., 45., 0., 0., 0., 0., 0.]
        );
    }
}

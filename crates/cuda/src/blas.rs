//! cuBLAS's arguments for row-major matrices. It is column-major, so it sees each of ours as its transpose.

use std::ops::Range;

pub(crate) const F32_BYTES: usize = size_of::<f32>();

/// Rows and columns of f32 on the device, as a kernel's `View`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DeviceView {
    pub address: u64,
    pub stride: usize,
    pub rows: usize,
    pub columns: usize,
}

impl DeviceView {
    /// A matrix without gaps between its rows.
    pub fn dense(address: u64, rows: usize, columns: usize) -> Self {
        Self { address, stride: columns, rows, columns }
    }

    pub fn rows(self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.rows);
        Self { address: self.address + (F32_BYTES * rows.start * self.stride) as u64, rows: rows.len(), ..self }
    }

    pub fn columns(self, first: usize, count: usize) -> Self {
        assert!(first + count <= self.columns);
        Self { address: self.address + (F32_BYTES * first) as u64, columns: count, ..self }
    }

    /// One of the `count` matrices of a stack.
    pub fn member(self, index: usize, count: usize) -> Self {
        let height = self.rows / count;
        self.rows(index * height..(index + 1) * height)
    }

    pub fn member_addresses(self, count: usize) -> impl Iterator<Item = u64> {
        (0..count).map(move |index| self.member(index, count).address)
    }

    pub fn row_address(self, row: usize) -> u64 {
        self.rows(row..row + 1).address
    }

    pub fn values(self) -> usize {
        self.rows * self.columns
    }

    pub fn plain(self) -> Operand {
        Operand { view: self, transposed: false, batch_stride: 0 }
    }

    pub fn transposed(self) -> Operand {
        Operand { transposed: true, ..self.plain() }
    }
}

/// The first of a batch of matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Operand {
    pub view: DeviceView,
    pub transposed: bool,
    /// The number of values from one matrix to the next.
    pub batch_stride: usize,
}

impl Operand {
    /// The same operand as the first of a batch, with so many values from one matrix to the next.
    pub fn every(self, batch_stride: usize) -> Self {
        Self { batch_stride, ..self }
    }

    /// The same, where the next matrix is so many rows further down.
    pub fn every_rows(self, rows: usize) -> Self {
        self.every(rows * self.view.stride)
    }

    fn shape(self) -> [usize; 2] {
        if self.transposed { [self.view.columns, self.view.rows] } else { [self.view.rows, self.view.columns] }
    }
}

/// `C = alpha op(A) op(B) + beta C` in cuBLAS's terms. An operand's stride is its leading dimension.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Gemm {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: Operand,
    pub b: Operand,
    pub c: Operand,
    pub alpha: f32,
    pub beta: f32,
    pub batches: usize,
}

impl Gemm {
    /// `to = left * right`, which cuBLAS computes as `to^T = right^T * left^T`.
    pub fn new(to: Operand, left: Operand, right: Operand) -> Self {
        let [rows, depth] = left.shape();
        let [right_depth, columns] = right.shape();
        assert!(!to.transposed);
        assert_eq!(to.shape(), [rows, columns]);
        assert_eq!(right_depth, depth);
        Self { m: columns, n: rows, k: depth, a: right, b: left, c: to, alpha: 1.0, beta: 0.0, batches: 1 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The reference BLAS's definition, on addresses into one array.
    fn run(Gemm { m, n, k, a, b, c, .. }: Gemm, memory: &mut [f32]) {
        let at = |of: Operand, row: usize, column: usize| {
            of.view.address as usize / F32_BYTES
                + if of.transposed { column + row * of.view.stride } else { row + column * of.view.stride }
        };
        for (i, j) in (0..m).flat_map(|i| (0..n).map(move |j| (i, j))) {
            memory[at(c, i, j)] = (0..k).map(|l| memory[at(a, i, l)] * memory[at(b, l, j)]).sum();
        }
    }

    #[test]
    fn row_major_products_come_out_row_major() {
        // [[1, 2, 3], [4, 5, 6]], then space for a result with a stride of 4.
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

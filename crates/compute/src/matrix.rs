//! Matrices on a backend's device, and windows onto them.

use std::ops::Range;

use crate::BackendTypes;

/// A row-major matrix of f32.
pub struct Matrix<B: BackendTypes> {
    /// Its `rows * columns` values.
    pub buffer: B::Buffer,
    /// Its height.
    pub rows: usize,
    /// Its width.
    pub columns: usize,
}

/// Some rows and columns of a matrix.
pub struct View<'a, B: BackendTypes> {
    /// The matrix's values.
    pub buffer: &'a B::Buffer,
    /// Where the first value is.
    pub offset: usize,
    /// The number of values from one row to the next.
    pub stride: usize,
    /// Its height.
    pub rows: usize,
    /// Its width.
    pub columns: usize,
}

impl<B: BackendTypes> Matrix<B> {
    /// All of it.
    pub fn view(&self) -> View<'_, B> {
        View { buffer: &self.buffer, offset: 0, stride: self.columns, rows: self.rows, columns: self.columns }
    }
}

impl<B: BackendTypes> Clone for View<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: BackendTypes> Copy for View<'_, B> {}

impl<B: BackendTypes> View<'_, B> {
    /// Some of its rows.
    pub fn rows(self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.rows);
        Self { offset: self.offset + rows.start * self.stride, rows: rows.len(), ..self }
    }

    /// One of the `count` matrices of a stack.
    pub fn member(self, index: usize, count: usize) -> Self {
        let height = self.rows / count;
        self.rows(index * height..(index + 1) * height)
    }

    /// `count` of its columns, from `first` on.
    pub fn columns(self, first: usize, count: usize) -> Self {
        assert!(first + count <= self.columns);
        Self { offset: self.offset + first, columns: count, ..self }
    }
}

/// Each token's position in its sequence.
pub fn positions(sequences: &[usize]) -> Vec<usize> {
    sequences.iter().flat_map(|&length| 0..length).collect()
}

/// Cuts `range` into consecutive ranges of at most `size`.
pub fn tiles(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

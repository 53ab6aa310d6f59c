//! How a grouped layout orders one expert's scales: row by row, or as Blackwell's kernels read them.

use crate::{Element, FP8_BLOCK, Format, e8m0_value};

/// The scales of some matrices of one shape, one below the other.
#[derive(Clone, Copy, Debug)]
pub struct ScaleGrid {
    /// The matrices' format.
    pub format: Format,
    /// How many there are.
    pub parts: usize,
    /// The rows and columns of values in each.
    pub matrix: [usize; 2],
    /// DeepGEMM's packed exponents for FP8 blocks, and the 128x4 swizzle for MXFP4.
    pub blackwell: bool,
}

impl ScaleGrid {
    fn plain_shape(self) -> [usize; 2] {
        self.format.scale_shape(self.matrix[0], self.matrix[1])
    }

    /// Whether it is as the encoders write it.
    pub fn is_plain(self) -> bool {
        !self.blackwell || self.format == Format::Fp8Channel
    }

    /// In elements of four bytes for FP8, and of one for MXFP4.
    pub fn shape(self) -> [usize; 2] {
        let ([down, across], rows) = (self.plain_shape(), self.parts * self.matrix[0]);
        match self.format {
            _ if self.is_plain() => [self.parts * down, across],
            Format::Mxfp4 => [rows.next_multiple_of(128), across.next_multiple_of(4)],
            _ => [across.div_ceil(4), rows.next_multiple_of(4)],
        }
    }

    /// Its size.
    pub fn bytes(self) -> usize {
        self.shape().iter().product::<usize>() * if self.format == Format::Mxfp4 { 1 } else { 4 }
    }

    /// Where Blackwell has the exponent for a row of values and a column of scales.
    fn place(self, row: usize, column: usize) -> usize {
        let width = self.shape()[1];
        match self.format {
            Format::Mxfp4 => {
                512 * (row / 128 * (width / 4) + column / 4) + 16 * (row % 32) + 4 * (row % 128 / 32) + column % 4
            }
            _ => 4 * (column / 4 * width + row) + column % 4,
        }
    }

    /// Rearranges the encoders' scales for any number of experts. `None` if one is not a power of two, and must be.
    pub fn arrange(self, plain: Vec<u8>) -> Option<Vec<u8>> {
        if self.is_plain() {
            return Some(plain);
        }
        let (source, across) = (Self { blackwell: false, ..self }, self.plain_shape()[1]);
        let mut arranged = vec![0; plain.len() / source.bytes() * self.bytes()];
        for (plain, arranged) in plain.chunks(source.bytes()).zip(arranged.chunks_mut(self.bytes())) {
            for row in 0..self.parts * self.matrix[0] {
                for column in 0..across {
                    arranged[self.place(row, column)] = if self.format == Format::Mxfp4 {
                        plain[row * across + column]
                    } else {
                        let scale =
                            source.value(plain, row / self.matrix[0], [row % self.matrix[0] / FP8_BLOCK, column]);
                        Some((scale.to_bits() >> 23) as u8).filter(|&exponent| e8m0_value(exponent) == scale)?
                    };
                }
            }
        }
        Some(arranged)
    }

    /// One scale of one expert's part. NaN if the rows that should share it do not.
    pub fn value(self, stored: &[u8], part: usize, [row, column]: [usize; 2]) -> f32 {
        let ([down, across], height) = (self.plain_shape(), self.format.block(1)[0]);
        let at = (part * down + row) * across + column;
        match self.format {
            Format::Mxfp4 if self.is_plain() => e8m0_value(stored[at]),
            _ if self.is_plain() => Element::F32.read(&stored[4 * at..]),
            _ => {
                let exponent = |row: usize| stored[self.place(part * self.matrix[0] + row, column)];
                let (first, mut others) =
                    (exponent(row * height), row * height + 1..self.matrix[0].min((row + 1) * height));
                if others.all(|row| exponent(row) == first) { e8m0_value(first) } else { f32::NAN }
            }
        }
    }
}

/// Appends a scale as a float, or else as an E8M0 byte. False if that does not hold it exactly.
pub fn write_scale(element: Option<Element>, scale: f32, bytes: &mut Vec<u8>) -> bool {
    let written = match element {
        Some(element) => element.write(scale, bytes),
        None => {
            bytes.push((scale.to_bits() >> 23) as u8);
            e8m0_value(bytes[bytes.len() - 1])
        }
    };
    written == scale
}

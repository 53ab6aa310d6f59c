//! One logical tensor and where its bytes are.

use std::ops::Range;

use narrowcast_arch::TensorSpec;
use narrowcast_checkpoint::{Dtype, Span};
use narrowcast_codec::{FP8_BLOCK, Format};

/// The element format of a quantized tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codes {
    /// One byte a value.
    E4m3,
    /// Two values a byte, the earlier in the low nibble.
    E2m1,
}

/// The scales of a quantized matrix: a row-major grid of multipliers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quantized {
    /// What the scales multiply.
    pub codes: Codes,
    /// The rows and columns that share a scale.
    pub block: [usize; 2],
    /// Where the grid is.
    pub scales: Span,
    /// A float type, or a one-byte type that holds E8M0.
    pub scale_dtype: Dtype,
}

/// A logical tensor of a checkpoint.
#[derive(Clone, Debug)]
pub struct Weight {
    /// Its published name, role and shape.
    pub spec: TensorSpec,
    /// The index, in the checkpoint's tensors, of the one that holds its values.
    pub source: usize,
    /// That tensor's type.
    pub dtype: Dtype,
    /// Its values or codes.
    pub data: Span,
    /// Whether the data is `[in, out]`, as gpt-oss's unquantized experts are.
    pub transposed: bool,
    /// Its scales, if the data is codes.
    pub quantized: Option<Quantized>,
}

impl Weight {
    /// Its rows and columns. A tensor that is no matrix counts as one column of single values.
    pub fn matrix(&self) -> [usize; 2] {
        match self.spec.shape[..] {
            [rows, columns] => [rows, columns],
            _ => [self.values(), 1],
        }
    }

    /// Bands of about `bytes` that cover it. They start on multiples of 128 rows.
    pub fn bands(&self, bytes: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let rows = self.matrix()[0];
        let fitting = (bytes / (self.data.len / rows).max(1) / FP8_BLOCK).max(1) * FP8_BLOCK;
        let height = if self.transposed { rows } else { fitting };
        (0..rows).step_by(height).map(move |first| first..rows.min(first + height))
    }

    /// Whether calibration is to measure it, since no file holds it.
    pub fn is_measured(&self) -> bool {
        self.data.len == 0 && self.values() > 0
    }

    /// How many values it has.
    pub fn values(&self) -> usize {
        self.spec.shape.iter().product()
    }

    /// Its bytes on disk, scales included.
    pub fn bytes(&self) -> u64 {
        self.spans().map(|span| span.len as u64).sum()
    }

    /// Everything on disk that its values depend on.
    pub fn spans(&self) -> impl Iterator<Item = Span> + use<> {
        [Some(self.data), self.quantized.map(|quantized| quantized.scales)].into_iter().flatten()
    }

    /// The writable format that it is already in.
    pub fn format(&self) -> Option<Format> {
        let Quantized { codes, block, .. } = self.quantized?;
        match codes {
            Codes::E2m1 => Some(Format::Mxfp4),
            Codes::E4m3 if block == [FP8_BLOCK; 2] => Some(Format::Fp8Block),
            Codes::E4m3 if block == [1, self.matrix()[1]] => Some(Format::Fp8Channel),
            Codes::E4m3 => None,
        }
    }

    /// How it is stored, for reports: `bf16`, `fp8-block` and so on.
    pub fn storage(&self) -> String {
        match (self.format(), self.quantized) {
            (Some(format), _) => format.name().to_owned(),
            (None, Some(Quantized { block, .. })) if block == self.matrix() => "fp8-tensor".to_owned(),
            (None, Some(Quantized { block: [rows, columns], .. })) => format!("fp8-{rows}x{columns}"),
            (None, None) if self.is_measured() => "none".to_owned(),
            (None, None) => self.dtype.to_string().to_lowercase(),
        }
    }
}

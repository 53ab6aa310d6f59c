//! One logical tensor and where its bytes are.

use std::ops::Range;
use std::sync::Arc;

use narrowcast_arch::TensorSpec;
use narrowcast_checkpoint::{Dtype, Span, element_of};
use narrowcast_codec::{Component, Format, STRIP_ROWS, ScaleRule};

use crate::Merge;

/// A logical tensor of a checkpoint. A quantized one is a list of tensors: its codes, then its side tensors.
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
    /// Whether the data is `[in, out]`, as some families' unquantized experts are.
    pub transposed: bool,
    /// Its format, if the data is codes.
    pub format: Option<Format>,
    /// The format's other components, in its order.
    pub side_tensors: Vec<SideTensor>,
    /// What adapters make of it. It then counts as unquantized, and only its bands have its values.
    pub merge: Option<Arc<Merge>>,
}

/// A tensor that is stored beside a weight's codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SideTensor {
    /// What it holds.
    pub component: Component,
    /// Its type, which need not be the one that is written.
    pub dtype: Dtype,
    /// Its data.
    pub span: Span,
}

impl Weight {
    /// One that is stored as it is read.
    pub fn unquantized(spec: TensorSpec, source: usize, dtype: Dtype, data: Span) -> Self {
        Self { spec, source, dtype, data, transposed: false, format: None, side_tensors: Vec::new(), merge: None }
    }

    /// Its rows and columns. A tensor that is no matrix counts as one column of single values.
    pub fn matrix(&self) -> [usize; 2] {
        match self.spec.shape[..] {
            [rows, columns] => [rows, columns],
            _ => [self.values(), 1],
        }
    }

    /// Bands of about `bytes` that cover it. They are whole strips.
    pub fn bands(&self, bytes: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let [rows, _] = self.matrix();
        let resident_bytes = if self.is_computed() { self.values() * size_of::<f32>() } else { self.data.len };
        let row_bytes = (resident_bytes / rows).max(1);
        let strips = (bytes / row_bytes / STRIP_ROWS).max(1);
        let height = if self.transposed { rows } else { strips * STRIP_ROWS };
        (0..rows).step_by(height).map(move |first| first..rows.min(first + height))
    }

    /// Whether it is stored as codes and scales.
    pub fn is_quantized(&self) -> bool {
        self.format.is_some()
    }

    /// Whether an adapter changes it.
    pub fn is_merged(&self) -> bool {
        self.merge.is_some()
    }

    /// Whether its bands are computed as they are read, and do not hold its stored bytes. They may then be f32.
    pub fn is_computed(&self) -> bool {
        self.is_merged() || matches!(self.format, Some(Format::Int4Other { .. }))
    }

    /// The weight as the checkpoint stores it, before any adapter.
    fn stored(&self) -> &Self {
        self.merge.as_ref().map_or(self, |merge| &merge.stored)
    }

    /// Whether its values can be read as numbers.
    pub fn is_readable(&self) -> bool {
        self.is_quantized() || element_of(self.dtype).is_some()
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

    /// What it would take in a format. Without one, it stays as it is or, if it is quantized, becomes BF16.
    pub fn bytes_as(&self, format: Option<Format>) -> u64 {
        let [rows, columns] = self.matrix();
        let bytes = match format {
            Some(format) => format.stored_bytes(rows, columns),
            None => self.values() * self.unquantized_dtype().bitsize() / 8,
        };
        bytes as u64
    }

    /// The relative error within which it counts as being on a format's grid. Where a checkpoint has been decoded to
    /// BF16, only scales that are powers of two have left its values exact.
    pub fn on_grid_error(&self, rule: ScaleRule) -> f64 {
        const F32_ROUNDING: f64 = 1e-5;
        const BF16_ROUNDING: f64 = 0.004;
        if rule == ScaleRule::Float && !self.stored().is_quantized() { BF16_ROUNDING } else { F32_ROUNDING }
    }

    /// Its type in an output that does not quantize it.
    pub fn unquantized_dtype(&self) -> Dtype {
        if self.is_quantized() { Dtype::BF16 } else { self.dtype }
    }

    /// Everything in the checkpoint's own shards that its values depend on.
    pub fn spans(&self) -> impl Iterator<Item = Span> {
        [self.data].into_iter().chain(self.stored().side_tensors.iter().map(|tensor| tensor.span))
    }

    /// The type of its scales, if it has any.
    pub fn scale_dtype(&self) -> Option<Dtype> {
        self.side_tensors.first().map(|scales| scales.dtype)
    }

    /// How it is stored, for reports: `bf16`, `fp8-block` and so on.
    pub fn storage(&self) -> String {
        match self.stored().format {
            Some(format) => format.to_string(),
            None if self.is_measured() => "none".to_owned(),
            None => self.dtype.to_string().to_lowercase(),
        }
    }
}

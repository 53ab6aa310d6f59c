//! The head, a part of the vocabulary at a time.

use std::ops::Range;

use narrowcast_arch::ForwardSettings;
use narrowcast_codec::Stored;
use narrowcast_compute::{Backend, Matrix, Normalization, Product, View, WeightOperand};

use crate::{Decoder, Error, Readout};

/// Some rows of a head. They are sent to the device once, and then serve any number of tokens.
pub struct HeadTile<'a, B: Backend> {
    backend: &'a B,
    staged: B::Staged,
    width: usize,
    pub(crate) bias: Option<Matrix<B>>,
    /// Set if it first divides each state by its root mean square: a row of ones.
    pub(crate) unit_norm: Option<Matrix<B>>,
    /// What multiplies the logits.
    pub scale: f32,
    /// Their soft cap.
    pub cap: Option<f32>,
}

impl<'a, B: Backend> HeadTile<'a, B> {
    /// One without a multiplier or a cap.
    pub fn new(backend: &'a B, rows: &Stored) -> Result<Self, Error> {
        Ok(Self {
            backend,
            staged: backend.stage(rows)?,
            width: rows.rows.len(),
            bias: None,
            unit_norm: None,
            scale: 1.0,
            cap: None,
        })
    }

    /// Its logits for some final hidden states.
    pub fn logits(&self, hidden: View<B>) -> Result<Matrix<B>, Error> {
        let normalize = |ones: &Matrix<B>| {
            let norm = Normalization { weight: ones.view(), offset: 0.0, epsilon: f32::MIN_POSITIVE, bias: None };
            self.backend.normalize(hidden, &norm)
        };
        let normalized = self.unit_norm.as_ref().map(normalize).transpose()?;
        let hidden = normalized.as_ref().map_or(hidden, Matrix::view);
        let bias = self.bias.as_ref().map(Matrix::view);
        let mut logits = self.backend.allocate(hidden.rows, self.width)?;
        let product = Product { tokens: 0..hidden.rows, weight: WeightOperand::Staged(&self.staged), column: 0, bias };
        self.backend.linear(hidden, &[product], &mut logits)?;
        self.backend.scale(&mut logits, self.scale, self.cap)?;
        Ok(logits)
    }
}

impl<B: Backend> Decoder<'_, B> {
    /// What gives part of its logits, of which there are [`RunnableModel::classes`](crate::RunnableModel::classes).
    pub fn head_tile(&self, vocabulary: Range<usize>) -> Result<HeadTile<'_, B>, Error> {
        if let Some(readout) = Readout::of(self.runnable.architecture) {
            return readout.tile(&self.backend, vocabulary);
        }
        let head = self.tensors.outside(self.runnable.head().spec.role);
        let ForwardSettings { logit_scale, logit_cap, .. } = self.runnable.settings;
        let plain = HeadTile::new(&self.backend, &self.band(head, vocabulary)?.stored())?;
        Ok(HeadTile { scale: logit_scale, cap: logit_cap, ..plain })
    }
}

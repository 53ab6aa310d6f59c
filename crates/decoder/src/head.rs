//! The head, a part of the vocabulary at a time.

use std::ops::Range;

use narrowcast_arch::ForwardSettings;
use narrowcast_codec::Stored;
use narrowcast_compute::{Backend, Matrix, Product, View, WeightOperand};

use crate::{Decoder, Error};

/// Some rows of a head. They are sent to the device once, and then serve any number of tokens.
pub struct HeadTile<'a, B: Backend> {
    backend: &'a B,
    staged: B::Staged,
    width: usize,
    /// What multiplies the logits.
    pub scale: f32,
    /// Their soft cap.
    pub cap: Option<f32>,
}

impl<'a, B: Backend> HeadTile<'a, B> {
    /// One without a multiplier or a cap.
    pub fn new(backend: &'a B, rows: &Stored) -> Result<Self, Error> {
        Ok(Self { backend, staged: backend.stage(rows)?, width: rows.rows.len(), scale: 1.0, cap: None })
    }

    /// Its logits for some final hidden states.
    pub fn logits(&self, hidden: View<B>) -> Result<Matrix<B>, Error> {
        let mut logits = self.backend.allocate(hidden.rows, self.width)?;
        let product =
            Product { tokens: 0..hidden.rows, weight: WeightOperand::Staged(&self.staged), column: 0, bias: None };
        self.backend.linear(hidden, &[product], &mut logits)?;
        self.backend.scale(&mut logits, self.scale, self.cap)?;
        Ok(logits)
    }
}

impl<B: Backend> Decoder<'_, B> {
    /// Its head for part of the vocabulary.
    pub fn head_tile(&self, vocabulary: Range<usize>) -> Result<HeadTile<'_, B>, Error> {
        let head = self.tensors.outside(self.runnable.head().spec.role);
        let ForwardSettings { logit_scale, logit_cap, .. } = self.runnable.settings;
        let plain = HeadTile::new(&self.backend, &self.band(head, vocabulary)?.stored())?;
        Ok(HeadTile { scale: logit_scale, cap: logit_cap, ..plain })
    }
}

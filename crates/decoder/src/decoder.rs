//! A model on a backend, and the ends of its forward pass: the embedding and the head.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, RwLock};

use narrowcast_arch::{ForwardSettings, Role};
use narrowcast_codec::Kernels;
use narrowcast_compute::{Backend, Matrix, Product, View, WeightOperand};
use narrowcast_weights::{Band, Overrides, Scratch, Weight};
use rayon::prelude::*;

use crate::tensors::Tensors;
use crate::{Error, RunnableModel, StageLimits};

/// A layer's matrices on the device, by name.
pub(crate) type StagedLayer<B> = HashMap<String, Arc<<B as narrowcast_compute::BackendTypes>::Staged>>;

/// Runs one checkpoint on one backend.
pub struct Decoder<'a, B: Backend> {
    /// What it runs.
    pub runnable: &'a RunnableModel<'a>,
    pub(crate) backend: &'a B,
    pub(crate) limits: StageLimits,
    overrides: Option<&'a dyn Overrides>,
    pub(crate) tensors: Tensors<'a>,
    pub(crate) staged_layers: RwLock<HashMap<usize, StagedLayer<B>>>,
    pub(crate) rounds_inputs: bool,
}

impl<'a, B: Backend> Decoder<'a, B> {
    /// With `rounds_inputs`, the input of each quantized matrix is rounded as [`RunnableModel::round_inputs_by`] has set.
    pub fn new(runnable: &'a RunnableModel<'a>, backend: &'a B, limits: StageLimits, rounds_inputs: bool) -> Self {
        Self {
            runnable,
            backend,
            limits,
            overrides: None,
            staged_layers: RwLock::default(),
            tensors: Tensors::new(runnable.model),
            rounds_inputs,
        }
    }

    /// Runs the model with other values for some of its weights.
    pub fn with_overrides(self, overrides: &'a dyn Overrides) -> Self {
        Self { overrides: Some(overrides), ..self }
    }

    pub(crate) fn band(&self, weight: &Weight, rows: Range<usize>) -> Result<Band, Error> {
        let overridden = self.overrides.map_or(Ok(None), |overrides| overrides.band(weight, rows.clone()))?;
        Ok(overridden.map_or_else(|| self.runnable.model.unchecked_band(weight, rows), Ok)?)
    }

    /// The residual stream before the first layer. Every id is below the vocabulary's size.
    pub fn embed(&self, ids: &[u32]) -> Result<Matrix<B>, Error> {
        let RunnableModel { architecture, settings, .. } = self.runnable;
        let table = self.tensors.outside(Role::Embedding);
        let kernels = Kernels::best();
        let mut values = vec![0.0; ids.len() * architecture.hidden];
        values.par_chunks_mut(architecture.hidden).zip(ids).try_for_each_init(
            Scratch::default,
            |scratch, (row, &id)| {
                let rows = id as usize..id as usize + 1;
                row.copy_from_slice(self.band(table, rows.clone())?.decode(rows, kernels, scratch));
                Ok::<_, Error>(())
            },
        )?;
        let mut stream = self.backend.upload(values, architecture.hidden)?;
        self.backend.scale(&mut stream, settings.embedding_scale, None)?;
        Ok(stream)
    }

    /// The logits of part of the vocabulary.
    pub fn logits(&self, hidden: View<B>, vocabulary: Range<usize>) -> Result<Matrix<B>, Error> {
        let mut logits = self.unscaled_logits(hidden, vocabulary)?;
        let ForwardSettings { logit_scale, logit_cap, .. } = self.runnable.settings;
        self.backend.scale(&mut logits, logit_scale, logit_cap)?;
        Ok(logits)
    }

    /// [`Self::logits`], before any multiplier or cap.
    pub fn unscaled_logits(&self, hidden: View<B>, vocabulary: Range<usize>) -> Result<Matrix<B>, Error> {
        let head = self.tensors.outside(self.runnable.head().spec.role);
        let mut logits = self.backend.zeros(hidden.rows, vocabulary.len())?;
        let band = self.band(head, vocabulary)?;
        let product =
            Product { tokens: 0..hidden.rows, weight: WeightOperand::Stored(band.stored()), column: 0, bias: None };
        self.backend.linear(hidden, &[product], &mut logits)?;
        Ok(logits)
    }

    /// The tensors that no token has needed so far.
    pub fn unused(&self) -> impl Iterator<Item = &'a Weight> {
        self.tensors.unused()
    }
}

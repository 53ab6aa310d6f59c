//! A model on a backend, and the start of its forward pass.

use std::ops::Range;

use narrowcast_arch::Role;
use narrowcast_codec::Kernels;
use narrowcast_compute::{Backend, Matrix};
use narrowcast_weights::{Band, Overrides, Weight};
use rayon::prelude::*;

use crate::costs::MAPPED_BYTES;
use crate::staging::StagedWeights;
use crate::tensors::Tensors;
use crate::{Error, RunnableModel, StageLimits};

/// Runs one checkpoint on one backend.
pub struct Decoder<'a, B: Backend> {
    /// What it runs.
    pub runnable: &'a RunnableModel<'a>,
    pub(crate) backend: B,
    pub(crate) limits: StageLimits,
    pub(crate) overrides: Option<&'a dyn Overrides>,
    pub(crate) tensors: Tensors<'a>,
    pub(crate) staged: StagedWeights<B>,
    pub(crate) rounds_inputs: bool,
}

impl<'a, B: Backend> Decoder<'a, B> {
    /// With `rounds_inputs`, the input of each quantized matrix is rounded as [`RunnableModel::round_inputs_by`] has set.
    pub fn new(runnable: &'a RunnableModel<'a>, backend: &B, limits: StageLimits, rounds_inputs: bool) -> Self {
        Self {
            runnable,
            backend: backend.clone(),
            limits,
            overrides: None,
            staged: StagedWeights::new(),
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

    /// The state before the first layer, with [`RunnableModel::state_widths`]. Every id is below the vocabulary's size.
    pub fn start(&self, ids: &[u32], widths: &[usize]) -> Result<Vec<Matrix<B>>, Error> {
        let mut stream = self.embed(ids)?;
        let streams = self.runnable.architecture.streams;
        if streams > 1 {
            stream = self.backend.splice(&vec![stream.view(); streams])?;
        }
        let shared = widths[1..].iter().map(|&width| Ok(self.backend.zeros(ids.len(), width)?));
        [Ok(stream)].into_iter().chain(shared).collect()
    }

    pub(crate) fn embed(&self, ids: &[u32]) -> Result<Matrix<B>, Error> {
        let RunnableModel { architecture, settings, .. } = self.runnable;
        self.look_up(Role::Embedding, ids, 0..architecture.hidden, settings.embedding_scale)
    }

    /// Some columns of each token's row of a table, times a factor.
    pub(crate) fn look_up(
        &self,
        role: Role,
        ids: &[u32],
        columns: Range<usize>,
        factor: f32,
    ) -> Result<Matrix<B>, Error> {
        let table = self.tensors.outside(role);
        let kernels = Kernels::best();
        let width = columns.len();
        let mut distinct = ids.to_vec();
        distinct.sort_unstable();
        distinct.dedup();

        // Each band of the table is mapped once, and each row that the text has crosses to the device once.
        let mut values = vec![0.0; distinct.len() * width];
        let index_of = |id: usize| distinct.partition_point(|&other| (other as usize) < id);
        for rows in table.bands(MAPPED_BYTES) {
            let wanted = index_of(rows.start)..index_of(rows.end);
            if wanted.is_empty() {
                continue;
            }
            let band = self.band(table, rows)?;
            let stored = band.stored();
            let wanted_rows = values[wanted.start * width..].par_chunks_mut(width).zip(&distinct[wanted]);
            wanted_rows.for_each_init(
                || vec![0.0; stored.columns],
                |whole, (row, &id)| {
                    stored.decode(kernels, id as usize..id as usize + 1, whole);
                    row.copy_from_slice(&whole[columns.clone()]);
                },
            );
        }
        let mut embeddings = self.backend.upload(values, width)?;
        self.backend.scale(&mut embeddings, factor, None)?;
        let indices = Vec::from_iter(ids.iter().map(|&id| index_of(id as usize)));
        Ok(self.backend.gather(embeddings.view(), &indices)?)
    }

    /// The tensors that no token has needed so far.
    pub fn unused(&self) -> impl Iterator<Item = &'a Weight> {
        self.tensors.unused()
    }
}

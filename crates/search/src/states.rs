//! What every track passes from layer to layer.

use std::ops::Range;
use std::sync::Arc;

use narrowcast_compute::{Backend, Matrix, RowFormat};
use narrowcast_decoder::{ActivationPool, ActivationStore, Error};

/// The residual stream, and then what the layers share.
pub(crate) struct States<B: Backend>(Vec<ActivationStore<B>>);

impl<B: Backend> States<B> {
    pub fn new(pool: &Arc<ActivationPool<B>>, rows: usize, widths: &[usize]) -> Result<Self, Error> {
        let stores = widths.iter().map(|&width| ActivationStore::new(pool, rows, RowFormat::f32(width)));
        stores.collect::<Result<_, _>>().map(Self)
    }

    pub fn stream(&self) -> &ActivationStore<B> {
        &self.0[0]
    }

    pub fn read(&self, rows: Range<usize>) -> Result<Vec<Matrix<B>>, Error> {
        self.0.iter().map(|store| store.read(rows.clone())).collect()
    }

    pub fn write(&mut self, first: usize, state: &[Matrix<B>]) -> Result<(), Error> {
        self.0.iter_mut().zip(state).try_for_each(|(store, values)| store.write(first, values.view()))
    }
}

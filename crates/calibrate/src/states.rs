//! What several models have made of the same sequences, between two layers.

use std::sync::Arc;

use narrowcast_compute::{Backend, RowFormat};
use narrowcast_decoder::{ActivationPool, ActivationStore, Batch, Decoder, LayerRunner};

use crate::{CalibrationSetup, Error};

pub(crate) struct States<'a, B: Backend> {
    setup: &'a CalibrationSetup<'a>,
    sequences: &'a [Vec<u32>],
    /// Those, one after another.
    pub ids: Vec<u32>,
    /// For the residual stream and then for each slot that layers share, a store for each model. Empty without tokens.
    pub parts: Vec<Vec<ActivationStore<B>>>,
}

impl<'a, B: Backend> States<'a, B> {
    pub fn new(
        pool: &Arc<ActivationPool<B>>,
        setup: &'a CalibrationSetup<'a>,
        sequences: &'a [Vec<u32>],
        models: usize,
    ) -> Result<Self, Error> {
        let ids = sequences.concat();
        let stores =
            |width| (0..models).map(|_| ActivationStore::new(pool, ids.len(), RowFormat::f32(width))).collect();
        let parts =
            setup.state_widths().into_iter().filter(|_| !ids.is_empty()).map(stores).collect::<Result<_, _>>()?;
        Ok(Self { setup, sequences, ids, parts })
    }

    /// Starts every model from the source's embedding.
    pub fn start(&mut self, source: &Decoder<B>) -> Result<(), Error> {
        let widths = self.setup.state_widths();
        for Batch { tokens, .. } in self.setup.chunks(self.sequences) {
            for (stores, values) in self.parts.iter_mut().zip(source.start(&self.ids[tokens.clone()], &widths)?) {
                stores.iter_mut().try_for_each(|store| store.write(tokens.start, values.view()))?;
            }
        }
        Ok(())
    }

    /// Takes one model through a layer as it stands. Gives each expert's load.
    pub fn advance(&mut self, model: usize, index: usize, layer: &LayerRunner<B>) -> Result<Vec<u64>, Error> {
        let mut loads = vec![0; self.setup.layer(index).experts().map_or(0, |experts| experts.count)];
        for Batch { tokens, lengths } in self.setup.passes(self.sequences) {
            let read = self.parts.iter().map(|stores| stores[model].read(tokens.clone()));
            let mut state = read.collect::<Result<Vec<_>, _>>()?;
            if let Some(routes) = layer.advance(&mut state, &self.ids[tokens.clone()], &lengths)? {
                for expert in routes.experts {
                    loads[expert as usize] += 1;
                }
            }
            for (stores, values) in self.parts.iter_mut().zip(state) {
                stores[model].write(tokens.start, values.view())?;
            }
        }
        Ok(loads)
    }
}

//! Keeps weights ready on the device while many batches use them.

use std::collections::HashMap;
use std::panic::resume_unwind;
use std::sync::{Arc, RwLock};
use std::thread;

use narrowcast_arch::Role;
use narrowcast_compute::Backend;
use narrowcast_weights::Weight;

use crate::{Decoder, Error};

const UNPOISONED: &str = "nothing panics under this lock";

/// The bands of a weight, each with the number of its first row.
pub(crate) type StagedBands<B> = Vec<(usize, <B as narrowcast_compute::BackendTypes>::Staged)>;

/// A decoder's staged weights, by name.
pub(crate) struct StagedWeights<B: Backend>(RwLock<HashMap<String, Arc<StagedBands<B>>>>);

impl<B: Backend> StagedWeights<B> {
    pub fn new() -> Self {
        Self(RwLock::default())
    }

    pub fn get(&self, weight: &Weight) -> Option<Arc<StagedBands<B>>> {
        self.0.read().expect(UNPOISONED).get(&weight.spec.name).cloned()
    }

    fn remove(&self, weights: &[&Weight]) {
        let mut staged = self.0.write().expect(UNPOISONED);
        for weight in weights {
            staged.remove(&weight.spec.name);
        }
    }
}

impl<'a, B: Backend> Decoder<'a, B> {
    /// Runs `work` with some matrices staged, as they are now.
    pub fn with_staged<T>(&self, weights: &[&Weight], work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        let result = self.stage(weights).and_then(|()| work());
        self.staged.remove(weights);
        result
    }

    /// Runs `work` on a layer while the next one's weights go to the device. What does not fit is sent as it is used.
    pub fn ahead<T, E: From<Error>>(&self, layer: usize, work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        if self.limits.staged_bytes == 0 {
            return work();
        }
        let weights = self.matrices_that_fit(layer);
        self.stage(&weights)?;
        let (result, staged) = thread::scope(|scope| {
            let next = scope.spawn(|| self.stage(&self.matrices_that_fit(layer + 1)));
            (work(), next.join().unwrap_or_else(|panic| resume_unwind(panic)))
        });
        self.staged.remove(&weights);
        result.and_then(|result| Ok(staged.map(|()| result)?))
    }

    fn matrices_that_fit(&self, layer: usize) -> Vec<&'a Weight> {
        if layer >= self.runnable.architecture.layers.len() {
            return Vec::new();
        }
        let mut bytes = 0;
        let weights = self.runnable.model.weights.iter();
        let matrices = weights.filter(|weight| weight.spec.site.layer == Some(layer) && weight.spec.is_quantizable());
        let fitting = matrices.take_while(|weight| {
            // Other values in a weight's place may be f32.
            let is_replaced = self.overrides.is_some() || weight.is_computed();
            bytes += if is_replaced { weight.values() * size_of::<f32>() } else { weight.bytes() as usize };
            bytes <= self.limits.staged_bytes
        });
        fitting.collect()
    }

    fn stage(&self, weights: &[&Weight]) -> Result<(), Error> {
        // A grouped projection is read a group at a time, and staged bands are cut at other rows.
        let is_wanted =
            |weight: &&&Weight| self.staged.get(weight).is_none() && weight.spec.role != Role::GroupedOutput;
        for weight in weights.iter().filter(is_wanted) {
            let mut bands = Vec::new();
            for rows in weight.bands(self.limits.mapped_bytes) {
                bands.push((rows.start, self.backend.stage(&self.band(weight, rows)?.stored())?));
            }
            self.staged.0.write().expect(UNPOISONED).insert(weight.spec.name.clone(), Arc::new(bands));
        }
        Ok(())
    }
}

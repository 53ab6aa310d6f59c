//! Keeps a layer's matrices on a device that has memory of its own, and sends the next layer's meanwhile.

use std::collections::HashMap;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::thread;

use narrowcast_compute::Backend;
use narrowcast_weights::Weight;

use crate::{Decoder, Error, STAGED_BYTES};

const UNPOISONED: &str = "nothing panics under this lock";

impl<B: Backend> Decoder<'_, B> {
    /// Runs `work` on a layer while the next one's weights go to the device. What does not fit is sent as it is used.
    pub fn ahead<T, E: From<Error>>(&self, layer: usize, work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        if self.backend.device_memory().is_none() {
            return work();
        }
        self.stage(layer)?;
        let (result, staged) = thread::scope(|scope| {
            let next = scope.spawn(|| self.stage(layer + 1));
            (work(), next.join().unwrap_or_else(|panic| resume_unwind(panic)))
        });
        self.staged_layers.write().expect(UNPOISONED).remove(&layer);
        result.and_then(|result| Ok(staged.map(|()| result)?))
    }

    fn stage(&self, layer: usize) -> Result<(), Error> {
        if layer >= self.runnable.architecture.layers.len()
            || self.staged_layers.read().expect(UNPOISONED).contains_key(&layer)
        {
            return Ok(());
        }
        let model = self.runnable.model;
        let mut staged = HashMap::new();
        // A matrix is mapped whole here, so a huge one goes in bands when it is used.
        let fits = |weight: &&Weight| {
            weight.spec.site.layer == Some(layer)
                && weight.spec.is_quantizable()
                && weight.bytes() <= STAGED_BYTES as u64
                && weight.bands(STAGED_BYTES).count() == 1
        };
        for weight in model.weights.iter().filter(fits) {
            let band = self.band(weight, 0..weight.matrix()[0])?;
            let Some(matrix) = self.backend.stage(&band.stored())? else { break };
            staged.insert(weight.spec.name.clone(), Arc::new(matrix));
        }
        self.staged_layers.write().expect(UNPOISONED).insert(layer, staged);
        Ok(())
    }

    pub(crate) fn staged(&self, weight: &Weight) -> Option<Arc<B::Staged>> {
        self.staged_layers
            .read()
            .expect(UNPOISONED)
            .get(&weight.spec.site.layer?)?
            .get(weight.spec.name.as_str())
            .cloned()
    }
}

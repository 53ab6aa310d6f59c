//! The largest magnitudes that have entered a layer's KV cache.

use std::sync::{Mutex, MutexGuard};

use narrowcast_compute::{Backend, Matrix, View};

use crate::Error;

/// They stay on the device until they are asked for.
pub struct CachePeaks<B: Backend> {
    backend: B,
    peaks: Mutex<[Matrix<B>; 2]>,
}

impl<B: Backend> CachePeaks<B> {
    /// Both start at zero.
    pub fn new(backend: &B) -> Result<Self, Error> {
        Ok(Self { backend: backend.clone(), peaks: Mutex::new([backend.zeros(1, 1)?, backend.zeros(1, 1)?]) })
    }

    /// That of the keys and that of the values.
    pub fn get(&self) -> Result<[f32; 2], Error> {
        let both = self.backend.splice(&self.peaks().each_ref().map(Matrix::view))?;
        let values = self.backend.download(both.view())?;
        Ok([values[0], values[1]])
    }

    pub(super) fn note(&self, keys_and_values: [View<B>; 2]) -> Result<(), Error> {
        for (peak, cached) in self.peaks().iter_mut().zip(keys_and_values) {
            self.backend.raise_peak(peak, cached)?;
        }
        Ok(())
    }

    fn peaks(&self) -> MutexGuard<'_, [Matrix<B>; 2]> {
        self.peaks.lock().expect("nothing panics under this lock")
    }
}

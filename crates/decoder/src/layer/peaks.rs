//! The largest magnitudes that a layer caches, and that its matrices read.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Mutex, MutexGuard};

use narrowcast_arch::Role;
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

/// Of the inputs of one layer's matrices, by role. All experts count as one.
pub struct InputPeaks<B: Backend> {
    backend: B,
    peaks: Mutex<BTreeMap<Role, Matrix<B>>>,
}

impl<B: Backend> InputPeaks<B> {
    /// It has none yet.
    pub fn new(backend: &B) -> Self {
        Self { backend: backend.clone(), peaks: Mutex::default() }
    }

    /// Those of the roles that have had an input.
    pub fn get(&self) -> Result<BTreeMap<Role, f32>, Error> {
        let peaks = self.peaks.lock().expect("nothing panics under this lock");
        peaks.iter().map(|(&role, peak)| Ok((role, self.backend.download(peak.view())?[0]))).collect()
    }

    pub(super) fn note(&self, role: Role, input: View<B>) -> Result<(), Error> {
        // The backend may take up other work meanwhile, so the lock is not held while it reads the input.
        let mut own = self.backend.zeros(1, 1)?;
        self.backend.raise_peak(&mut own, input)?;
        let mut peaks = self.peaks.lock().expect("nothing panics under this lock");
        match peaks.entry(role) {
            Entry::Vacant(entry) => drop(entry.insert(own)),
            Entry::Occupied(entry) => self.backend.raise_peak(entry.into_mut(), own.view())?,
        }
        Ok(())
    }
}

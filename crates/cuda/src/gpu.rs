//! An open GPU.

use std::sync::{Arc, Mutex, MutexGuard};

use narrowcast_compute::{DeviceProfile, Precision};

use crate::blas::F32_BYTES;
use crate::budget::TILE_BYTES;
use crate::driver::{Context, Queue, Result};
use crate::{Activity, GpuBudget, Installation};

/// An NVIDIA GPU. Its clones share one queue.
#[derive(Clone)]
pub struct Gpu {
    /// Its product name.
    pub name: String,
    pub(crate) profile: DeviceProfile,
    pub(crate) precision: Precision,
    /// The most values in a tile of scores or of decoded weights.
    pub(crate) tile_values: usize,
    queue: Arc<Mutex<Queue>>,
}

impl Gpu {
    /// Takes no more than `limit` bytes of the GPU's memory, and no more than is free.
    pub fn open(installation: &Installation, index: usize, limit: Option<usize>) -> Result<Self> {
        let card = installation.card(index)?;
        let context = Context::open(index)?;
        let budget = GpuBudget::new(&card.name, card.memory_bytes as usize, context.free_bytes()?, limit)?;
        context.set_limit(budget.allocated_bytes)?;
        Ok(Self {
            name: card.name.clone(),
            profile: budget.profile,
            precision: Precision::F32,
            tile_values: TILE_BYTES / F32_BYTES,
            queue: Arc::new(Mutex::new(Queue::new(installation, context, budget.slot_bytes)?)),
        })
    }

    /// Waits for all work so far, and gives how much that was. This wait is not counted.
    pub fn finish(&self) -> Result<Activity> {
        self.run(|queue| queue.finish().map(|()| queue.activity))
    }

    /// Queues one operation.
    pub(crate) fn run<T>(&self, work: impl FnOnce(&mut Queue) -> Result<T>) -> Result<T> {
        self.queue().scope(work)
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().expect("only a bug panics under this lock")
    }
}

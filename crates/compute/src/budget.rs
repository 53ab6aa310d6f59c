//! The memory that a run may take, on the host and on its device.

use crate::Backend;

/// What a device with memory of its own offers and costs.
#[derive(Clone, Copy, Debug)]
pub struct DeviceMemory {
    /// For matrices, beside its own temporaries and staged weights.
    pub device_bytes: usize,
    /// What its driver takes of the host's memory.
    pub host_bytes: usize,
}

/// A bound is too low.
#[derive(Debug, thiserror::Error)]
pub enum MemoryShortage {
    /// The host's.
    #[error(
        "--memory is {} MiB, and sequences of {longest} tokens need {} MiB. Raise it, or lower --length or --threads",
        given >> 20,
        needed.div_ceil(1 << 20)
    )]
    Host {
        /// The bound, in bytes.
        given: usize,
        /// The least that works.
        needed: usize,
        /// The longest sequence.
        longest: usize,
    },
    /// The device's.
    #[error(
        "the GPU has {} MiB for activations, and sequences of {longest} tokens need {} MiB. Raise --device-memory, \
         lower --length, or use --device cpu",
        given >> 20,
        needed.div_ceil(1 << 20)
    )]
    Device {
        /// Its room, in bytes.
        given: usize,
        /// The least that works.
        needed: usize,
        /// The longest sequence.
        longest: usize,
    },
}

/// What a run's sizes are fitted to.
#[derive(Clone, Copy, Debug)]
pub struct MemoryBudget {
    /// The backend's [`Backend::BATCH_TOKENS`].
    pub batch_tokens: usize,
    host: Option<usize>,
    room: Option<DeviceMemory>,
}

/// The least that a run takes.
pub struct MinimumMemory {
    /// On the host, whatever the device.
    pub fixed: usize,
    /// For matrices.
    pub matrices: usize,
    /// On the host, for matrices on their way to or from another device.
    pub transfers: usize,
    /// The longest sequence.
    pub longest: usize,
}

impl MemoryBudget {
    /// `host` bounds resident memory.
    pub fn new<B: Backend>(backend: &B, host: Option<u64>) -> Self {
        Self { batch_tokens: B::BATCH_TOKENS, host: host.map(|bytes| bytes as usize), room: backend.device_memory() }
    }

    /// How much more matrices may take. `default` turns the least into a bound, for a host that has none.
    pub fn spare(&self, least: &MinimumMemory, default: impl Fn(usize) -> usize) -> Result<usize, MemoryShortage> {
        let needed = self.resident(least, 0);
        let longest = least.longest;
        let given = self.host.unwrap_or(default(needed));
        let spare = given.checked_sub(needed).ok_or(MemoryShortage::Host { given, needed, longest })?;
        let Some(DeviceMemory { device_bytes: given, .. }) = self.room else { return Ok(spare) };
        given.checked_sub(least.matrices).ok_or(MemoryShortage::Device { given, needed: least.matrices, longest })
    }

    /// The host's peak, when matrices take `more` than the least.
    pub fn resident(&self, least: &MinimumMemory, more: usize) -> usize {
        least.fixed + self.room.map_or(least.matrices + more, |room| room.host_bytes + least.transfers)
    }
}

//! The memory that a run may take, on the host and on its device.

use crate::{Backend, DeviceMemory};

const MIB: usize = 1 << 20;

/// A memory limit is too low for the run.
#[derive(Debug, thiserror::Error)]
pub enum MemoryShortage {
    /// The host's limit is too low.
    #[error(
        "--memory is {} MiB, and sequences of {longest} tokens need {} MiB. Raise it, or lower --length or --threads",
        given / MIB,
        needed.div_ceil(MIB)
    )]
    Host {
        /// The limit, in bytes.
        given: usize,
        /// The smallest limit that works, in bytes.
        needed: usize,
        /// The longest sequence, in tokens.
        longest: usize,
    },
    /// The device's limit is too low.
    #[error(
        "the GPU has {} MiB for activations, and sequences of {longest} tokens need {} MiB. Raise --device-memory, \
         lower --length, or use --device cpu",
        given / MIB,
        needed.div_ceil(MIB)
    )]
    Device {
        /// What the device has for matrices, in bytes.
        given: usize,
        /// The smallest limit that works, in bytes.
        needed: usize,
        /// The longest sequence, in tokens.
        longest: usize,
    },
}

/// The memory limits that a run's batches and buffers are sized to.
#[derive(Clone, Copy, Debug)]
pub struct MemoryBudget {
    /// The backend's [`Backend::BATCH_TOKENS`].
    pub batch_tokens: usize,
    host_limit: Option<usize>,
    device: Option<DeviceMemory>,
}

/// The memory that a run cannot do without, in bytes.
pub struct MinimumMemory {
    /// On the host, whatever the device.
    pub fixed: usize,
    /// For matrices.
    pub matrices: usize,
    /// On the host, for matrices on their way to or from another device.
    pub transfers: usize,
    /// The longest sequence, in tokens.
    pub longest: usize,
}

impl MemoryBudget {
    /// `host_limit` is the most resident memory that the run may take, in bytes.
    pub fn new<B: Backend>(backend: &B, host_limit: Option<u64>) -> Self {
        Self {
            batch_tokens: B::BATCH_TOKENS,
            host_limit: host_limit.map(|bytes| bytes as usize),
            device: backend.device_memory(),
        }
    }

    /// How many bytes matrices may take beyond the minimum. Where the host has no limit, `default_limit` makes one
    /// from the bytes that the host needs.
    pub fn spare(
        &self,
        minimum: &MinimumMemory,
        default_limit: impl Fn(usize) -> usize,
    ) -> Result<usize, MemoryShortage> {
        let longest = minimum.longest;
        let host_needed = self.resident(minimum, 0);
        let host_limit = self.host_limit.unwrap_or(default_limit(host_needed));
        if host_limit < host_needed {
            return Err(MemoryShortage::Host { given: host_limit, needed: host_needed, longest });
        }
        let Some(device) = self.device else {
            return Ok(host_limit - host_needed);
        };
        if device.device_bytes < minimum.matrices {
            return Err(MemoryShortage::Device { given: device.device_bytes, needed: minimum.matrices, longest });
        }
        Ok(device.device_bytes - minimum.matrices)
    }

    /// The host's peak resident memory, when matrices take `extra` bytes beyond the minimum.
    pub fn resident(&self, minimum: &MinimumMemory, extra: usize) -> usize {
        let backend_bytes = match self.device {
            Some(device) => device.host_bytes + minimum.transfers,
            None => minimum.matrices + extra,
        };
        minimum.fixed + backend_bytes
    }
}

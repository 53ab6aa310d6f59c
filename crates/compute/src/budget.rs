//! The memory that a run may take, on the host and on its device.

use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use crate::DeviceProfile;

const MIB: usize = 1 << 20;
/// Without a limit, a run leaves this share of the host's available memory to the page cache and to other programs.
const SHARE_LEFT_FREE: f64 = 0.5;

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
    /// The device that it is for.
    pub profile: DeviceProfile,
    host_limit: Option<usize>,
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

/// What a budget leaves beyond a minimum, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct SpareMemory {
    /// Where the matrices are.
    pub device: usize,
    /// On the host, if the matrices are elsewhere.
    pub host: usize,
}

impl MemoryBudget {
    /// `host_limit` is the most resident memory that the run may take, in bytes.
    pub fn new(profile: DeviceProfile, host_limit: Option<u64>) -> Self {
        Self { profile, host_limit: host_limit.map(|bytes| bytes as usize) }
    }

    /// The host's limit for a run that has none and can use more memory. In a container, it follows that one's limit.
    pub fn share_of_machine() -> usize {
        let system =
            System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()));
        // A cgroup's own figure for free memory counts the page cache as used.
        let in_cgroup = system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
        let available = system.available_memory().min(in_cgroup.unwrap_or(u64::MAX));
        (available as f64 * (1.0 - SHARE_LEFT_FREE)) as usize
    }

    /// Where the host has no limit, `default_limit` makes one from the bytes that the host needs.
    pub fn spare(
        &self,
        minimum: &MinimumMemory,
        default_limit: impl Fn(usize) -> usize,
    ) -> Result<SpareMemory, MemoryShortage> {
        let longest = minimum.longest;
        let host_needed = self.resident(minimum, SpareMemory::default());
        let host_limit = self.host_limit.unwrap_or_else(|| default_limit(host_needed));
        if host_limit < host_needed {
            return Err(MemoryShortage::Host { given: host_limit, needed: host_needed, longest });
        }
        let on_host = host_limit - host_needed;
        let Some(device) = self.profile.memory else {
            return Ok(SpareMemory { device: on_host, host: 0 });
        };
        if device.device_bytes < minimum.matrices {
            return Err(MemoryShortage::Device { given: device.device_bytes, needed: minimum.matrices, longest });
        }
        Ok(SpareMemory { device: device.device_bytes - minimum.matrices, host: on_host })
    }

    /// The host's peak resident memory, when so much of the spare memory is `used`.
    pub fn resident(&self, minimum: &MinimumMemory, used: SpareMemory) -> usize {
        let backend_bytes = match self.profile.memory {
            Some(device) => device.host_bytes + minimum.transfers + used.host,
            None => minimum.matrices + used.device,
        };
        minimum.fixed + backend_bytes
    }

    /// The same for the device's own memory, which is 0 if it has none.
    pub fn on_device(&self, minimum: &MinimumMemory, used: SpareMemory) -> usize {
        self.profile.memory.map_or(0, |device| device.reserved_bytes + minimum.matrices + used.device)
    }
}

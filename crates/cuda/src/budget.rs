//! The division of a GPU's memory. It needs only the GPU's size, so it serves a dry run too.

use narrowcast_compute::{DeviceMemory, DeviceProfile, Error};

use crate::driver::{Result, TRANSFER_SLOTS, UPLOAD_SLOTS};

const MIB: usize = 1 << 20;
/// The most that a tile of scores or of decoded weights takes. It is fixed, so that memory limits change no sum.
pub(crate) const TILE_BYTES: usize = 512 * MIB;
/// An operation's temporaries: a tile, and beside it stored weights or padded sequences, and lists.
const TEMPORARY_BYTES: usize = TILE_BYTES + TILE_BYTES / 2 + 64 * MIB;
/// For the context, the libraries' workspaces and the kernels that they load as they go.
const DRIVER_BYTES: usize = 832 * MIB;
/// What they take of the host's memory.
const DRIVER_HOST_BYTES: usize = 1536 * MIB;
/// Enough for the self-test.
const MIN_SPARE_BYTES: usize = 32 * MIB;
/// A slot for uploads or transfers takes this fraction of the budget beyond those.
const SLOT_DIVISOR: usize = 1024;
/// A transfer holds whole rows, and this is one of 65,536 values.
const MIN_SLOT_BYTES: usize = MIB / 4;
/// This fraction of what is left is for the memory pool's fragmentation.
const FRAGMENTATION_DIVISOR: usize = 16;
/// A step of a calibration takes about this fraction of the whole GPU, between the two sizes below.
const STEP_DIVISOR: usize = 16;
const MIN_STEP_BYTES: usize = 128 * MIB;
const MAX_STEP_BYTES: usize = 4096 * MIB;

const BATCH_TOKENS: usize = 16_384;
const STACKED_EXPERTS: usize = 32;
/// The height of the smallest tile at which cuBLAS's kernels are efficient.
const GROUP_MULTIPLE: usize = 64;

/// How a run uses a GPU's memory.
#[derive(Clone, Copy, Debug)]
pub struct GpuBudget {
    /// What a run is planned from.
    pub profile: DeviceProfile,
    /// The most that all buffers take.
    pub(crate) allocated_bytes: usize,
    pub(crate) slot_bytes: usize,
}

impl GpuBudget {
    /// Takes no more than `limit` of a GPU's bytes, and no more than are `free`.
    pub fn new(name: &str, total: usize, free: usize, limit: Option<usize>) -> Result<Self> {
        let binding_limit = limit.filter(|&bytes| bytes <= free);
        let available = binding_limit.unwrap_or(free);
        let slot_bytes = (available.saturating_sub(DRIVER_BYTES + TEMPORARY_BYTES) / SLOT_DIVISOR).max(MIN_SLOT_BYTES);
        let own_bytes = TEMPORARY_BYTES + 2 * TRANSFER_SLOTS * slot_bytes;
        let minimum = DRIVER_BYTES + own_bytes + MIN_SPARE_BYTES;
        if available < minimum {
            let available_mib = available / MIB;
            let shortfall = format!("and the minimum is about {} MiB", minimum.div_ceil(MIB));
            return Err(match binding_limit {
                Some(_) => Error::new(format!("--device-memory is {available_mib} MiB, {shortfall}"), "Raise it"),
                None => {
                    Error::new(format!("{name} has {available_mib} MiB free, {shortfall}"), "Stop other programs on it")
                }
            });
        }
        let spare = available - DRIVER_BYTES - own_bytes;
        let device_bytes = spare - spare / FRAGMENTATION_DIVISOR;
        let memory = DeviceMemory {
            device_bytes,
            reserved_bytes: DRIVER_BYTES + own_bytes,
            host_bytes: DRIVER_HOST_BYTES + UPLOAD_SLOTS * slot_bytes,
        };
        // A power of two, so that the few bytes by which one GPU's size differs from another's change nothing.
        let step_bytes = 1 << (total / STEP_DIVISOR).clamp(MIN_STEP_BYTES, MAX_STEP_BYTES).ilog2();
        let profile = DeviceProfile {
            batch_tokens: BATCH_TOKENS,
            step_bytes,
            stacked_experts: STACKED_EXPERTS,
            group_multiple: GROUP_MULTIPLE,
            memory: Some(memory),
        };
        Ok(Self { profile, allocated_bytes: device_bytes + own_bytes, slot_bytes })
    }
}

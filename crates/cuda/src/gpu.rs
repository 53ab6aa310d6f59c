//! An open GPU: its lanes, and the division of its memory.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Condvar, Mutex};

use narrowcast_compute::{DeviceMemory, Error};

use crate::Installation;
use crate::blas::F32_BYTES;
use crate::driver::{Context, Lane, PINNED_BUFFERS, PINNED_BYTES, Result};

const MIB: usize = 1 << 20;
/// The most that a tile of scores or of decoded weights takes. It is fixed, so that memory limits change no sum.
const TILE_BYTES: usize = 128 * MIB;
/// For the context and the kernels that the libraries load as they go.
const DRIVER_BYTES: usize = 768 * MIB;
/// What they take of the host's memory.
const DRIVER_HOST_BYTES: usize = 1536 * MIB;
/// The libraries' workspaces for one stream.
const HANDLE_BYTES: usize = 64 * MIB;
/// An operation's temporaries: a tile, and the stored weights or the indexer's ranks beside it.
const LANE_BYTES: usize = 2 * TILE_BYTES;
/// There is a lane for each so many bytes of the memory limit, between the two counts below.
const LIMIT_PER_LANE: usize = 4096 * MIB;
const MIN_LANES: usize = 2;
const MAX_LANES: usize = 8;
/// What must be left for matrices and staged weights, after the driver and the lanes.
const MIN_SPARE_BYTES: usize = 512 * MIB;
const UNPOISONED: &str = "nothing panics under this lock";

/// An NVIDIA GPU.
pub struct Gpu {
    /// Its product name.
    pub name: String,
    pub(crate) memory: DeviceMemory,
    /// How many more bytes of weights may be staged.
    pub(crate) staging_budget: Arc<AtomicUsize>,
    /// The most values in a tile of scores or of decoded weights.
    pub(crate) tile_values: usize,
    context: Arc<Context>,
    idle_lanes: Mutex<Vec<Lane>>,
    lane_returned: Condvar,
}

impl Gpu {
    /// Takes no more than `limit` bytes of the GPU's memory, and no more than is free.
    pub fn open(installation: &Installation, index: usize, limit: Option<usize>) -> Result<Self> {
        let name = installation.card(index)?.name.clone();
        let context = Arc::new(Context::open(index)?);
        let free = context.free_bytes()?;
        let binding_limit = limit.filter(|&bytes| bytes <= free);
        let available = binding_limit.unwrap_or(free);

        let lane_count = (available / LIMIT_PER_LANE).clamp(MIN_LANES, MAX_LANES);
        let reserved = DRIVER_BYTES + lane_count * (HANDLE_BYTES + LANE_BYTES);
        let minimum = reserved + MIN_SPARE_BYTES;
        if available < minimum {
            let available_mib = available / MIB;
            let shortfall = format!("and the minimum is {} MiB", minimum / MIB);
            return Err(match binding_limit {
                Some(_) => Error::new(format!("--device-memory is {available_mib} MiB, {shortfall}"), "Raise it"),
                None => {
                    Error::new(format!("{name} has {available_mib} MiB free, {shortfall}"), "Stop other programs on it")
                }
            });
        }

        // Matrices get 11/16 of the rest, and staged weights 4/16. The last sixteenth is for the pool's fragmentation.
        let spare = available - reserved;
        let matrix_bytes = spare / 16 * 11;
        let staging_bytes = spare / 4;
        context.set_limit(matrix_bytes + staging_bytes + lane_count * LANE_BYTES)?;

        let lanes = (0..lane_count).map(|_| Lane::new(&context)).collect::<Result<_>>()?;
        let host_bytes = DRIVER_HOST_BYTES + lane_count * PINNED_BUFFERS * PINNED_BYTES;
        Ok(Self {
            name,
            memory: DeviceMemory { device_bytes: matrix_bytes, host_bytes },
            staging_budget: Arc::new(AtomicUsize::new(staging_bytes)),
            tile_values: TILE_BYTES / F32_BYTES,
            idle_lanes: Mutex::new(lanes),
            lane_returned: Condvar::new(),
            context,
        })
    }

    /// Runs an operation on a lane of its own, and waits for its end even if it fails.
    pub(crate) fn run<T>(&self, work: impl FnOnce(&mut Lane) -> Result<T>) -> Result<T> {
        self.context.enter()?;
        let mut lane = self.take_lane();
        let result = work(&mut lane);
        let finished = lane.finish();
        self.idle_lanes.lock().expect(UNPOISONED).push(lane);
        self.lane_returned.notify_one();
        let value = result?;
        finished?;
        Ok(value)
    }

    /// Waits until a lane is idle.
    fn take_lane(&self) -> Lane {
        let guard = self.idle_lanes.lock().expect(UNPOISONED);
        let mut idle = self.lane_returned.wait_while(guard, |lanes| lanes.is_empty()).expect(UNPOISONED);
        idle.pop().expect("one was waited for")
    }
}

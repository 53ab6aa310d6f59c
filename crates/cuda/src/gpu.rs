//! An open GPU: its lanes, and the division of its memory.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Condvar, Mutex};

use narrowcast_compute::{DeviceMemory, Error};

use crate::Installation;
use crate::driver::{Context, Lane, PINNED_BYTES, Result};

const MIB: usize = 1 << 20;
/// The most that a tile of scores or of decoded weights takes. It is fixed, so that no bound changes a sum.
const TILE_BYTES: usize = 128 * MIB;
/// For the context and the kernels that the libraries load as they go.
const DRIVER_BYTES: usize = 768 * MIB;
/// What they take of the host's memory.
const DRIVER_HOST_BYTES: usize = 1536 * MIB;
/// The libraries' workspaces for one stream.
const HANDLE_BYTES: usize = 64 * MIB;
/// An operation's temporaries: a tile, and the stored weights or the indexer's ranks beside it.
const LANE_BYTES: usize = 2 * TILE_BYTES;
const UNPOISONED: &str = "nothing panics under this lock";

/// An NVIDIA GPU.
pub struct Gpu {
    /// Its product name.
    pub name: String,
    pub(crate) room: DeviceMemory,
    /// How much more of the weights may be staged.
    pub(crate) staging: Arc<AtomicUsize>,
    pub(crate) tile_values: usize,
    context: Arc<Context>,
    idle: Mutex<Vec<Lane>>,
    returned: Condvar,
}

impl Gpu {
    /// Takes no more than `bound` bytes of its memory, or else what is free.
    pub fn open(installation: &Installation, index: usize, bound: Option<usize>) -> Result<Self> {
        let name = installation.card(index)?.name.clone();
        let context = Arc::new(Context::open(index)?);
        let free = context.free_bytes()?;
        let given = bound.unwrap_or(free).min(free);
        let lanes = (given / (4096 * MIB)).clamp(2, 8);
        let reserved = DRIVER_BYTES + lanes * (HANDLE_BYTES + LANE_BYTES);
        let Some(spare) = given.checked_sub(reserved).filter(|&spare| spare >= 512 * MIB) else {
            let needed = reserved / MIB + 512;
            let given = given / MIB;
            let (has, advice) = match bound.filter(|&bound| bound <= free) {
                Some(_) => (format!("--device-memory is {given} MiB"), "Raise it"),
                None => (format!("{name} has {given} MiB free"), "Stop other programs on it"),
            };
            return Err(Error::new(format!("{has}, and the least is {needed} MiB"), advice));
        };
        // The rest is for the pool's own fragments.
        let matrices = spare / 16 * 11;
        let staging = spare / 4;
        context.set_bound(matrices + staging + lanes * LANE_BYTES)?;
        Ok(Self {
            name,
            room: DeviceMemory { device_bytes: matrices, host_bytes: DRIVER_HOST_BYTES + lanes * 2 * PINNED_BYTES },
            staging: Arc::new(AtomicUsize::new(staging)),
            tile_values: TILE_BYTES / 4,
            idle: Mutex::new((0..lanes).map(|_| Lane::new(&context)).collect::<Result<_>>()?),
            returned: Condvar::new(),
            context,
        })
    }

    /// Runs an operation on a lane of its own, to its end.
    pub(crate) fn run<T>(&self, work: impl FnOnce(&mut Lane) -> Result<T>) -> Result<T> {
        self.context.enter()?;
        let idle = self.returned.wait_while(self.idle.lock().expect(UNPOISONED), |idle| idle.is_empty());
        let mut lane = idle.expect(UNPOISONED).pop().expect("one was waited for");
        let result = work(&mut lane);
        let finished = lane.finish();
        self.idle.lock().expect(UNPOISONED).push(lane);
        self.returned.notify_one();
        result.and_then(|result| finished.map(|()| result))
    }
}

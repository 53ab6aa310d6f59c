//! Takes the host's bytes to the device through a ring of pinned slots, so that the host waits only when all are full.

use std::thread;

use super::memory::Pinned;
use super::stream::Event;
use super::{Activity, Context, Result};

pub(crate) const UPLOAD_SLOTS: usize = 4;
/// A copy engine is fastest from an address with this alignment.
const ALIGNMENT: usize = 256;
/// One thread copies at a fraction of PCIe's speed, so a large piece is shared among this many.
const COPY_THREADS: usize = 4;
/// A smaller share is not worth starting a thread for.
const LEAST_THREAD_BYTES: usize = 1 << 20;

struct Slot {
    memory: Pinned,
    /// Recorded after the last copy out of it.
    copied: Option<Event>,
}

pub(super) struct UploadRing {
    slots: Vec<Slot>,
    slot_bytes: usize,
    current: usize,
    /// How much of the current slot is taken.
    used_bytes: usize,
}

impl UploadRing {
    pub fn new(context: &Context, slot_bytes: usize) -> Result<Self> {
        let slots = (0..UPLOAD_SLOTS).map(|_| Ok(Slot { memory: context.pin(slot_bytes)?, copied: None }));
        Ok(Self { slots: slots.collect::<Result<_>>()?, slot_bytes, current: 0, used_bytes: 0 })
    }

    /// Queues a copy of `bytes` to `address` on the compute stream.
    pub fn send(
        &mut self,
        context: &Context,
        mut address: u64,
        mut bytes: &[u8],
        activity: &mut Activity,
    ) -> Result<()> {
        activity.bytes_to_device += bytes.len() as u64;
        while !bytes.is_empty() {
            if self.used_bytes >= self.slot_bytes {
                self.take_next_slot(context, activity)?;
            }
            let (piece, rest) = bytes.split_at(bytes.len().min(self.slot_bytes - self.used_bytes));
            let pinned = self.slots[self.current].memory.bytes(self.used_bytes..self.used_bytes + piece.len());
            // SAFETY: the slot's earlier copies are over, and this part of it is not written again until this one is.
            unsafe {
                copy_on_threads(&mut *pinned, piece);
                context.compute.copy_to_device(address, pinned)?;
            }
            self.used_bytes += piece.len().next_multiple_of(ALIGNMENT);
            address += piece.len() as u64;
            bytes = rest;
        }
        Ok(())
    }

    fn take_next_slot(&mut self, context: &Context, activity: &mut Activity) -> Result<()> {
        self.slots[self.current].copied = Some(context.compute.record()?);
        self.current = (self.current + 1) % UPLOAD_SLOTS;
        self.used_bytes = 0;
        if let Some(copied) = &self.slots[self.current].copied {
            activity.waits += 1;
            context.compute.finish_up_to(copied)?;
        }
        Ok(())
    }
}

/// Not on rayon's threads: one that waits for them takes other tasks meanwhile, which could want the queue's lock.
fn copy_on_threads(to: &mut [u8], from: &[u8]) {
    let share = from.len().div_ceil(COPY_THREADS).max(LEAST_THREAD_BYTES);
    let mut shares = to.chunks_mut(share).zip(from.chunks(share));
    let own = shares.next();
    thread::scope(|scope| {
        for (to, from) in shares {
            scope.spawn(|| to.copy_from_slice(from));
        }
        if let Some((to, from)) = own {
            to.copy_from_slice(from);
        }
    });
}

//! Moves activations between pinned blocks and the device while it computes.
//!
//! Each direction has a stream and a ring of slots on the device. The host queues work far ahead, so the inbound stream
//! fills its slots with what later kernels will read, and the outbound one empties those that earlier kernels wrote.
//! A read of a block needs no event of its own: the compute stream waits for it, and every write starts there.

use std::collections::VecDeque;
use std::ops::Range;

use super::memory::Pinned;
use super::stream::{Event, Stream};
use super::{Buffer, Context, Queue, Result};

/// The slots of each direction. Together they hold about one chunk of a calibration.
pub(crate) const TRANSFER_SLOTS: usize = 8;

/// A block of activations in pinned memory.
pub struct HostBlock {
    memory: Pinned,
    /// Recorded after the last copy or kernel that wrote to it.
    written: Option<Event>,
}

struct Slot {
    buffer: Buffer,
    /// Recorded after its content was last used.
    emptied: Option<Event>,
}

/// One direction. Its slots are allocated as they are needed, and the next to be used comes first.
struct Direction {
    stream: Stream,
    slots: VecDeque<Slot>,
}

pub(super) struct Transfers {
    inbound: Direction,
    outbound: Direction,
    slot_bytes: usize,
    /// The last outbound copy, unless the compute stream has waited for it in order to reach blocks directly.
    unawaited_write: Option<Event>,
}

impl HostBlock {
    /// Where kernels see it, between [`Queue::await_host_blocks`] and [`Queue::note_host_writes`].
    pub(crate) fn address(&self) -> u64 {
        self.memory.device_address
    }
}

impl Transfers {
    pub fn new(context: &Context, slot_bytes: usize) -> Result<Self> {
        let direction = || Ok(Direction { stream: Stream::new(&context.cuda)?, slots: VecDeque::new() });
        Ok(Self { inbound: direction()?, outbound: direction()?, slot_bytes, unawaited_write: None })
    }
}

impl Direction {
    fn oldest_slot(&mut self) -> Option<Slot> {
        if self.slots.len() == TRANSFER_SLOTS { self.slots.pop_front() } else { None }
    }
}

impl Queue {
    pub fn allocate_host_block(&self, bytes: usize) -> Result<HostBlock> {
        Ok(HostBlock { memory: self.context.pin(bytes)?, written: None })
    }

    /// The most bytes in one transfer.
    pub fn transfer_bytes(&self) -> usize {
        self.transfers.slot_bytes
    }

    /// Has `read` queue work on a copy of some bytes of a block, at the address that it is given.
    pub fn fetch(
        &mut self,
        block: &HostBlock,
        bytes: Range<usize>,
        read: impl FnOnce(&mut Self, u64) -> Result<()>,
    ) -> Result<()> {
        let compute = self.context.compute.clone();
        let inbound = self.transfers.inbound.stream.clone();
        let slot = match self.transfers.inbound.oldest_slot() {
            Some(slot) => slot,
            // The memory exists only once the compute stream has come to its allocation.
            None => Slot { buffer: self.allocate(self.transfer_bytes())?, emptied: Some(compute.record()?) },
        };
        assert!(bytes.len() <= slot.buffer.bytes);
        self.activity.bytes_to_device += bytes.len() as u64;
        inbound.wait_for(slot.emptied.as_ref())?;
        inbound.wait_for(block.written.as_ref())?;
        // SAFETY: the stream has waited for every write to the block, which stays pinned until all work is over.
        unsafe { inbound.copy_to_device(slot.buffer.address, block.memory.bytes(bytes)) }?;
        compute.wait_for(Some(&inbound.record()?))?;
        read(self, slot.buffer.address)?;
        self.transfers.inbound.slots.push_back(Slot { emptied: Some(compute.record()?), ..slot });
        Ok(())
    }

    /// Has `write` queue work that fills memory at the address that it is given, and copies that to some bytes of a block.
    pub fn deposit(
        &mut self,
        block: &mut HostBlock,
        bytes: Range<usize>,
        write: impl FnOnce(&mut Self, u64) -> Result<()>,
    ) -> Result<()> {
        let compute = self.context.compute.clone();
        let outbound = self.transfers.outbound.stream.clone();
        let slot = match self.transfers.outbound.oldest_slot() {
            Some(slot) => slot,
            None => Slot { buffer: self.allocate(self.transfer_bytes())?, emptied: None },
        };
        assert!(bytes.len() <= slot.buffer.bytes);
        self.activity.bytes_to_host += bytes.len() as u64;
        compute.wait_for(slot.emptied.as_ref())?;
        write(self, slot.buffer.address)?;
        outbound.wait_for(Some(&compute.record()?))?;
        // SAFETY: the host never touches a block, which stays pinned until all work is over.
        unsafe { outbound.copy_to_host(block.memory.bytes(bytes), slot.buffer.address) }?;
        let copied = Some(outbound.record()?);
        block.written = copied.clone();
        self.transfers.unawaited_write = copied.clone();
        self.transfers.outbound.slots.push_back(Slot { emptied: copied, ..slot });
        Ok(())
    }

    /// Lets the next kernel reach blocks in place. That suits scattered rows, of which only the wanted ones then cross.
    pub fn await_host_blocks(&mut self) -> Result<()> {
        self.context.compute.wait_for(self.transfers.unawaited_write.take().as_ref())
    }

    /// Follows a kernel that wrote to these blocks in place.
    pub fn note_host_writes(&mut self, blocks: Vec<&mut HostBlock>) -> Result<()> {
        if !blocks.is_empty() {
            let written = self.context.compute.record()?;
            blocks.into_iter().for_each(|block| block.written = Some(written.clone()));
        }
        Ok(())
    }
}

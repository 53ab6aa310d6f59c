//! Rows of activations in blocks. Runs of rows in the host's memory are copied beside the kernels, and scattered ones
//! are reached in place.

use std::ops::Range;

use narrowcast_compute::{RowFormat, RowPlace, tiles};

use super::rows;
use crate::blas::DeviceView;
use crate::driver::{Buffer, HostBlock, Queue, Result};

/// Memory in which rows of activations wait.
pub enum Block {
    /// On the GPU.
    Device(Buffer),
    /// In the host's pinned memory.
    Host(HostBlock),
}

impl Block {
    fn address(&self) -> u64 {
        match self {
            Self::Device(buffer) => buffer.address,
            Self::Host(block) => block.address(),
        }
    }
}

pub(super) fn read_rows(
    queue: &mut Queue,
    runs: &[(&Block, Range<usize>)],
    format: RowFormat,
    mut to: DeviceView,
) -> Result<()> {
    for (block, run) in runs {
        for piece in pieces(queue, block, run, format) {
            let rows = take_rows(&mut to, piece.len());
            let read = |queue: &mut Queue, address: u64| {
                queue.launch("read_rows", rows.values(), &[&rows, &address, &format.is_bf16])
            };
            let bytes = format.byte_range(&piece);
            match block {
                Block::Device(buffer) => read(queue, buffer.address + bytes.start as u64)?,
                Block::Host(block) => queue.fetch(block, bytes, read)?,
            }
        }
    }
    Ok(())
}

pub(super) fn write_rows(
    queue: &mut Queue,
    runs: &mut [(&mut Block, Range<usize>)],
    format: RowFormat,
    mut from: DeviceView,
) -> Result<()> {
    for (block, run) in runs {
        for piece in pieces(queue, block, run, format) {
            let rows = take_rows(&mut from, piece.len());
            let write = |queue: &mut Queue, address: u64| {
                queue.launch("write_rows", rows.values(), &[&address, &rows, &format.is_bf16])
            };
            let bytes = format.byte_range(&piece);
            match block {
                Block::Device(buffer) => write(queue, buffer.address + bytes.start as u64)?,
                Block::Host(block) => queue.deposit(block, bytes, write)?,
            }
        }
    }
    Ok(())
}

pub(super) fn gather_rows(queue: &mut Queue, blocks: &[&Block], places: &[RowPlace], to: DeviceView) -> Result<()> {
    let (addresses, _) = reach(queue, blocks, places, to.columns)?;
    rows::gather(queue, to, addresses.into_iter())
}

pub(super) fn add_to_rows(
    queue: &mut Queue,
    blocks: &mut [&mut Block],
    from: DeviceView,
    places: &[RowPlace],
    factors: &[f32],
) -> Result<()> {
    let (addresses, host_bytes) =
        reach(queue, &Vec::from_iter(blocks.iter().map(|block| &**block)), places, from.columns)?;
    queue.activity.bytes_to_host += host_bytes;
    rows::scatter_add(queue, from, &addresses, factors)?;
    let on_host = blocks.iter_mut().filter_map(|block| match block {
        Block::Device(_) => None,
        Block::Host(block) => Some(block),
    });
    queue.note_host_writes(on_host.collect())
}

/// The addresses at which the next kernel reads some rows of f32, and how many of their bytes are on the host.
fn reach(queue: &mut Queue, blocks: &[&Block], places: &[RowPlace], columns: usize) -> Result<(Vec<u64>, u64)> {
    let row_bytes = RowFormat::f32(columns).bytes() as u64;
    let is_on_host = |block: &Block| matches!(block, Block::Host(_));
    if blocks.iter().copied().any(is_on_host) {
        queue.await_host_blocks()?;
    }
    let host_bytes = places.iter().filter(|place| is_on_host(blocks[place.block])).count() as u64 * row_bytes;
    queue.activity.bytes_to_device += host_bytes;
    let addresses = places.iter().map(|place| blocks[place.block].address() + place.row as u64 * row_bytes);
    Ok((addresses.collect(), host_bytes))
}

/// A run of rows, in pieces that each fit one transfer.
fn pieces(
    queue: &Queue,
    block: &Block,
    run: &Range<usize>,
    format: RowFormat,
) -> impl Iterator<Item = Range<usize>> + use<> {
    let most_rows = match block {
        Block::Device(_) => run.len().max(1),
        Block::Host(_) => queue.transfer_bytes() / format.bytes(),
    };
    tiles(run.clone(), most_rows)
}

fn take_rows(rest: &mut DeviceView, count: usize) -> DeviceView {
    let taken = rest.rows(0..count);
    *rest = rest.rows(count..rest.rows);
    taken
}

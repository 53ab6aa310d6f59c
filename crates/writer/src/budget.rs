//! Divides a memory limit among the shards that are written at once.

use bytesize::ByteSize;
use narrowcast_plan::Plan;

use crate::Error;
use crate::piece::pieces;

const MIB: u64 = 1 << 20;
const DEFAULT_LIMIT: u64 = 384 * MIB;
/// The program, its threads' stacks, and the buffers of downloads and copies.
const BASE: u64 = 24 * MIB;
/// The names and records that are kept for each stored tensor, as measured on a model with 70,000 of them.
const PER_TENSOR: u64 = 1200;
/// An owner passes on about a gigabyte a second, so this many saturate any disk.
const MAX_OWNERS: usize = 16;
/// More pieces in flight than this gain nothing, and fall out of the cache.
const PIECES_PER_THREAD: usize = 6;

/// How a conversion uses its threads and memory.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// Shards that are written at once.
    pub(crate) owners: usize,
    /// The most pieces that one owner has in flight.
    pub(crate) pieces: usize,
    /// A bound on resident memory.
    pub peak: u64,
}

impl Budget {
    /// Without a `limit`, stays under 384 MiB unless the model's own tables and one piece need more.
    pub fn new(plan: &Plan, threads: usize, limit: Option<u64>) -> Result<Self, Error> {
        let items = || plan.shards.iter().flat_map(|shard| &shard.items);
        let mut piece = 1;
        let mut scratch = 0;
        for each in items().flat_map(|item| pieces(plan, item)) {
            piece = piece.max(each.memory());
            scratch = scratch.max(each.scratch());
        }
        // An item's scales follow its codes in the file, so they are held until then, while the next item's gather.
        let scales =
            2 * items().filter_map(|item| item.scales()).map(|scales| scales.bytes() as u64).max().unwrap_or(0);
        let tensors = plan.model.checkpoint.tensors.len().max(items().map(|item| item.tensors().count()).sum());
        let fixed = BASE + PER_TENSOR * tensors.max(plan.model.weights.len()) as u64 + scratch * threads as u64;

        let needed = fixed + scales + piece;
        let allowed = limit.unwrap_or(DEFAULT_LIMIT.max(needed + piece));
        if allowed < needed {
            return Err(Error::Memory { allowed: ByteSize(allowed), needed: ByteSize(needed.next_multiple_of(MIB)) });
        }
        let affordable = ((allowed - fixed) / (scales + 2 * piece)) as usize;
        let owners = threads.div_ceil(3).min(MAX_OWNERS).min(plan.shards.len()).min(affordable).max(1);
        // Buffers are reused, so each slot comes to hold as much as the largest piece.
        let slots = ((allowed - fixed) / owners as u64 - scales) / piece;
        let pieces = (PIECES_PER_THREAD * threads).div_ceil(owners).min(slots as usize);
        Ok(Self { owners, pieces, peak: fixed + owners as u64 * (scales + pieces as u64 * piece) })
    }
}

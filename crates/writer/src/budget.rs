//! Divides a memory limit among the shards that are written at once.

use bytesize::ByteSize;
use narrowcast_checkpoint::Tile;
use narrowcast_plan::Plan;
use serde_json::Value;

use crate::Error;
use crate::piece::pieces;

const MIB: u64 = 1 << 20;
const DEFAULT_LIMIT: u64 = 384 * MIB;
/// The program, its threads' stacks, and the buffers of downloads and copies.
const BASE_BYTES: u64 = 24 * MIB;
/// The names and records that are kept for each weight, and for each tensor that is read or written. They were measured
/// on models with 140,000 weights, while a checkpoint is replaced, which takes the most.
const BYTES_PER_WEIGHT: u64 = 2400;
const BYTES_PER_TENSOR: u64 = 450;
/// A weight is stored as at most its codes, the scales of its groups, that of the whole, and that of its input.
const MAX_TENSORS_PER_WEIGHT: u64 = 4;
/// A parsed value of the config, in each of the copies that a conversion holds.
const BYTES_PER_CONFIG_VALUE: u64 = 600;
/// So few take little to plan, and the plan then gives the exact need.
const TENSORS_PLANNED_ANYWAY: u64 = 10_000;
/// A shard is written at about a gigabyte a second, so this many saturate any disk.
const MAX_CONCURRENT_SHARDS: usize = 16;
/// One shard is in progress for every so many worker threads.
const THREADS_PER_SHARD: usize = 3;
/// More pieces in flight than this gain nothing, and fall out of the cache.
const PIECES_PER_THREAD: usize = 6;
/// With fewer pieces in flight, a shard's encoding cannot overlap its writing.
const PIECES_TO_OVERLAP: u64 = 2;
/// An item's scales follow its codes in the file, so they are held until then, while the next item's gather.
const ITEMS_WITH_HELD_SCALES: u64 = 2;

/// How a conversion uses its threads and memory.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// How many shards are written at once.
    pub(crate) concurrent_shards: usize,
    /// The most pieces that one shard has in flight.
    pub(crate) pieces_per_shard: usize,
    /// Resident memory stays under this many bytes.
    pub peak: u64,
}

impl Budget {
    /// Refuses a limit that the tables of so many stored tensors would pass, before they are built. Without the number
    /// of `weights`, it assumes the fewest.
    pub fn check_tables(tensors: u64, weights: Option<u64>, limit: u64) -> Result<(), Error> {
        let weights = weights.unwrap_or(tensors / MAX_TENSORS_PER_WEIGHT);
        let needed = BASE_BYTES + table_bytes(weights, tensors + weights);
        if tensors.max(weights) > TENSORS_PLANNED_ANYWAY && needed > limit {
            return Err(Error::Memory { allowed: ByteSize(limit), needed: ByteSize(needed.next_multiple_of(MIB)) });
        }
        Ok(())
    }

    /// Without a `limit`, stays under 384 MiB unless the model's own tables and one piece need more.
    pub fn new(plan: &Plan, threads: usize, limit: Option<u64>) -> Result<Self, Error> {
        let costs = Costs::of(plan, threads);
        let needed = costs.fixed + costs.of_shard(1);
        let allowed = limit.unwrap_or(DEFAULT_LIMIT.max(costs.fixed + costs.of_shard(PIECES_TO_OVERLAP)));
        if allowed < needed {
            return Err(Error::Memory { allowed: ByteSize(allowed), needed: ByteSize(needed.next_multiple_of(MIB)) });
        }
        let available = allowed - costs.fixed;

        let useful_shards = threads.div_ceil(THREADS_PER_SHARD).min(MAX_CONCURRENT_SHARDS).min(plan.shards.len());
        let affordable_shards = available / costs.of_shard(PIECES_TO_OVERLAP);
        let concurrent_shards = useful_shards.min(affordable_shards as usize).max(1);

        let useful_pieces = (PIECES_PER_THREAD * threads).div_ceil(concurrent_shards);
        let affordable_pieces = (available / concurrent_shards as u64 - costs.per_shard) / costs.per_piece;
        let pieces_per_shard = useful_pieces.min(affordable_pieces as usize);

        let peak = costs.fixed + concurrent_shards as u64 * costs.of_shard(pieces_per_shard as u64);
        Ok(Self { concurrent_shards, pieces_per_shard, peak })
    }
}

/// The memory that writing a plan takes, in bytes.
struct Costs {
    /// What is needed however many shards are in progress.
    fixed: u64,
    /// The scales that a shard in progress holds.
    per_shard: u64,
    /// Buffers are reused, so each comes to hold as much as the largest piece.
    per_piece: u64,
}

impl Costs {
    fn of(plan: &Plan, threads: usize) -> Self {
        let mut largest_piece = 1;
        let mut largest_scratch = 0;
        let mut largest_scales = 0;
        let mut output_tensors = 0;
        for item in plan.shards.iter().flat_map(|shard| &shard.items) {
            for piece in pieces(plan, item) {
                largest_piece = largest_piece.max(piece.memory());
                largest_scratch = largest_scratch.max(piece.scratch());
            }
            if let Some(scales) = item.scales() {
                largest_scales = largest_scales.max(scales.bytes() as u64);
            }
            output_tensors += item.tensors().count();
        }
        let tensors = plan.model.checkpoint.tensors.len() + output_tensors;
        let config_values: u64 = plan.model.checkpoint.config.values().map(count_values).sum();
        let assemblies = &plan.model.checkpoint.assemblies;
        let tiles: usize = assemblies.iter().map(|assembly| assembly.tiles.capacity()).sum();
        let mapped = assemblies.iter().map(|assembly| assembly.mapped_bytes(largest_piece as usize)).max().unwrap_or(0);
        Self {
            fixed: BASE_BYTES
                + (tiles * size_of::<Tile>()) as u64
                + table_bytes(plan.model.weights.len() as u64, tensors as u64)
                + BYTES_PER_CONFIG_VALUE * config_values
                + (largest_scratch + mapped as u64) * threads as u64,
            per_shard: ITEMS_WITH_HELD_SCALES * largest_scales,
            per_piece: largest_piece,
        }
    }

    /// One shard with so many pieces in flight.
    fn of_shard(&self, pieces: u64) -> u64 {
        self.per_shard + pieces * self.per_piece
    }
}

fn table_bytes(weights: u64, tensors: u64) -> u64 {
    BYTES_PER_WEIGHT * weights + BYTES_PER_TENSOR * tensors
}

fn count_values(value: &Value) -> u64 {
    1 + match value {
        Value::Array(items) => items.iter().map(count_values).sum(),
        Value::Object(fields) => fields.values().map(count_values).sum(),
        _ => 0,
    }
}

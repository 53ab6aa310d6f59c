//! The unit of work: a band of one weight, turned into its part of the output.

mod divisors;
mod produce;

use std::ops::Range;

use narrowcast_checkpoint::Mapped;
use narrowcast_codec::STRIP_ROWS;
use narrowcast_plan::{Action, Cut, Item, Plan};
use narrowcast_weights::{Band, Error, Weight};
use twox_hash::XxHash3_64;

pub(crate) use self::divisors::Divisors;
pub(crate) use self::produce::Produced;

const BF16_BYTES: usize = size_of::<u16>();
/// Enough to dwarf the cost of a map and a hand-over, and little enough to stay in cache.
const PIECE_VALUES: usize = 1 << 20;
/// The size of a piece whose bytes pass as they are.
const RAW_PIECE_BYTES: usize = PIECE_VALUES * BF16_BYTES;

/// Where pieces begin and end depends on the plan alone, so the thread count changes no byte.
#[derive(Clone)]
pub(crate) struct Piece<'a> {
    plan: &'a Plan<'a>,
    pub item: &'a Item,
    pub weight: &'a Weight,
    action: Action,
    cut: Option<&'a Cut>,
    /// Whether its bytes pass as they are.
    is_raw: bool,
    /// Rows, or bytes if it is raw.
    range: Range<usize>,
    /// Whether its item ends with it.
    pub is_last: bool,
}

/// Divides an item into pieces, in the order in which they are written.
pub(crate) fn pieces<'a>(plan: &'a Plan<'a>, item: &'a Item) -> impl Iterator<Item = Piece<'a>> {
    item.weights.iter().enumerate().flat_map(move |(position, &index)| {
        let weight = &plan.model.weights[index];
        let action = plan.actions[index];
        let cut = item.cuts.get(position);
        let is_raw =
            action == Action::Copy && cut.is_none() && weight.transposed == item.transposed && !item.joins_pairs();
        let [rows, columns] = weight.matrix();
        let whole = match cut {
            Some(cut) => cut.rows.clone(),
            None if is_raw => 0..weight.data.len,
            None => 0..rows,
        };
        let step = if is_raw {
            RAW_PIECE_BYTES
        } else if weight.transposed || item.transposed {
            rows
        } else {
            (PIECE_VALUES / columns).max(1).next_multiple_of(STRIP_ROWS)
        };
        let is_last_weight = position + 1 == item.weights.len();
        // An empty weight still has one piece, so that its item ends.
        let starts = (whole.start..whole.end.max(1)).step_by(step);
        starts.map(move |start| {
            let range = start..whole.end.min(start + step);
            let is_last = is_last_weight && range.end == whole.end;
            Piece { plan, item, weight, action, cut, is_raw, range, is_last }
        })
    })
}

impl Piece<'_> {
    /// Its share of the weight's bytes in the source.
    pub fn source_bytes(&self) -> u64 {
        if self.is_raw {
            return self.range.len() as u64;
        }
        let [rows, _] = self.weight.matrix();
        let bytes_before = |row: usize| (u128::from(self.weight.bytes()) * row as u128 / rows as u128) as u64;
        bytes_before(self.range.end) - bytes_before(self.range.start)
    }

    /// The most that it holds from being started until it is written.
    pub fn memory(&self) -> u64 {
        if self.is_raw {
            return self.source_bytes();
        }
        let mapped = if self.weight.transposed { self.weight.bytes() } else { self.source_bytes() };
        let [_, columns] = self.weight.matrix();
        let as_floats = (self.range.len() * columns * self.float_bytes()) as u64;
        // Gate waits for up, and the two are then copied side by side.
        let joined = if self.item.joins_pairs() { 3 * as_floats } else { 0 };
        mapped + self.source_bytes().max(as_floats) + joined
    }

    /// The size of a value that is written unquantized.
    fn float_bytes(&self) -> usize {
        self.weight.unquantized_dtype().bitsize() / 8
    }

    /// What a worker needs beside that: one strip of decoded rows, its narrowed form, and any computed rows.
    pub fn scratch(&self) -> u64 {
        let in_place =
            self.is_raw || !(self.weight.is_quantized() || self.weight.transposed || self.weight.is_merged());
        if in_place {
            return 0;
        }
        let [_, columns] = self.weight.matrix();
        let merged = match &self.weight.merge {
            Some(merge) => merge.memory(self.range.len(), columns),
            None if self.weight.is_computed() => {
                self.range.len() * columns * size_of::<f32>() + self.weight.bytes() as usize
            }
            None => 0,
        };
        (STRIP_ROWS * columns * (size_of::<f32>() + self.float_bytes()) + merged) as u64
    }

    /// Reads the piece's source, and only digests it.
    pub fn source_digest(&self) -> Result<u64, Error> {
        if self.is_raw {
            Ok(digest(&self.map_raw()?, &[]))
        } else {
            self.band().map(|band| digest(band.data(), band.scale_bytes()))
        }
    }

    fn map_raw(&self) -> Result<Mapped, Error> {
        Ok(self.plan.model.checkpoint.map(self.weight.data.slice(self.range.clone()))?)
    }

    fn band(&self) -> Result<Band, Error> {
        self.plan.model.band(self.weight, self.range.clone())
    }
}

fn digest(data: &[u8], scales: &[u8]) -> u64 {
    XxHash3_64::oneshot_with_seed(XxHash3_64::oneshot(scales), data)
}

/// Joins the digests of a shard's pieces, in order.
pub(crate) fn join_digests(digests: &[u64]) -> String {
    format!("{:016x}", XxHash3_64::oneshot(bytemuck::cast_slice(digests)))
}

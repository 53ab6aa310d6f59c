//! Moves rows that are listed by their addresses, which may be in any matrix or block.

use crate::blas::{DeviceView, F32_BYTES};
use crate::driver::{Queue, Result};

pub(super) fn gather(queue: &mut Queue, to: DeviceView, rows: impl Iterator<Item = u64>) -> Result<()> {
    let rows = queue.send_addresses(rows)?;
    queue.launch("gather", to.values(), &[&to, &rows])
}

/// Each pair is the address of a row to write, and that of the row to read.
pub(super) fn copy_rows(queue: &mut Queue, pairs: &[[u64; 2]], columns: usize) -> Result<()> {
    let list = queue.send(pairs)?;
    queue.launch("copy_rows", pairs.len() * columns, &[&list, &columns])
}

/// Adds `factors[i]` times row `i` of `from` to the row at `targets[i]`.
pub(super) fn scatter_add(queue: &mut Queue, from: DeviceView, targets: &[u64], factors: &[f32]) -> Result<()> {
    // One thread adds all sources of a target in their order, which the stable sort keeps.
    let mut sources = Vec::from_iter(0..targets.len());
    sources.sort_by_key(|&source| targets[source]);
    let mut distinct = Vec::new();
    let mut starts = vec![0];
    let mut end = 0;
    for run in sources.chunk_by(|&left, &right| targets[left] == targets[right]) {
        distinct.push(targets[run[0]]);
        end += run.len();
        starts.push(end);
    }
    let threads = distinct.len() * from.columns;
    let distinct = queue.send(&distinct)?;
    let starts = queue.send_indices(starts)?;
    let sources = queue.send_indices(sources)?;
    let factors = queue.send(factors)?;
    queue.launch("scatter_add", threads, &[&from, &distinct, &starts, &sources, &factors])
}

/// Puts parts side by side, in one launch however many they are.
pub(super) fn splice(queue: &mut Queue, to: DeviceView, parts: &[DeviceView]) -> Result<()> {
    if let [from] = parts {
        return queue.launch("copy", from.values(), &[&to, from]);
    }
    let mut columns = Vec::new();
    for part in parts {
        columns
            .extend((0..part.columns).map(|column| [part.address + (F32_BYTES * column) as u64, part.stride as u64]));
    }
    let columns = queue.send(&columns)?;
    queue.launch("splice", to.values(), &[&to, &columns])
}

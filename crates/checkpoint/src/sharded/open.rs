//! Presents a folder of rank files as the ordinary checkpoint that it came from, with experts one by one.

use std::collections::HashMap;

use rayon::prelude::*;

use super::{RankSplit, RankTensor, Sharded};
use crate::store::read_versioned;
use crate::tiled::{Fragment, Mismatch, TiledTensors};
use crate::{Assembly, Error, SHARDED, Store, Tensor, header};

/// What such a folder holds.
pub(crate) struct Rejoined {
    pub split: RankSplit,
    /// The files of the rest, then each rank's.
    pub files: Vec<String>,
    /// Every tensor of the ordinary checkpoint, in no particular order.
    pub tensors: Vec<Tensor>,
    pub assemblies: Vec<Assembly>,
}

pub(crate) fn open(store: &dyn Store) -> Result<Rejoined, Error> {
    let invalid = |problem: &str| Error::invalid(store.describe(SHARDED), format!("{problem}. Restore the original"));
    let descriptor: Sharded = read_versioned(store, SHARDED, Sharded::VERSION)?;
    if !descriptor.is_valid() {
        return Err(invalid("has a size or a slice that is out of range"));
    }
    let of_ranks =
        descriptor.ranks.iter().enumerate().flat_map(|(rank, files)| files.iter().map(move |file| (file, Some(rank))));
    let owned: Vec<_> = descriptor.rest.iter().map(|file| (file, None)).chain(of_ranks).collect();
    let headers = owned.par_iter().enumerate().map(|(shard, &(file, rank))| read_header(store, file, shard, rank));
    let headers = headers.collect::<Result<Vec<_>, _>>()?;

    let mut whole = TiledTensors::default();
    for rank in 0..descriptor.split.ranks {
        let own = headers.iter().zip(&owned).filter(|(_, (_, owner))| *owner == Some(rank));
        let by_name = own.flat_map(|(tensors, _)| tensors).map(|tensor| (tensor.name.as_str(), tensor)).collect();
        for tensor in &descriptor.tensors {
            add_slices(&mut whole, tensor, descriptor.split, rank, &by_name).map_err(|Mismatch { tensor }| {
                let problem =
                    format!("describes tensor {tensor} otherwise than rank {rank} has it. Use the files of one repack");
                Error::invalid(store.describe(SHARDED), problem)
            })?;
        }
    }
    if let Some(name) = whole.find_incomplete() {
        return Err(invalid(&format!("does not place all of {name}")));
    }
    let (mut tensors, assemblies) = whole.finish();
    tensors.extend(headers[..descriptor.rest.len()].concat());
    let files = owned.into_iter().map(|(file, _)| file.clone()).collect();
    Ok(Rejoined { split: descriptor.split, files, tensors, assemblies })
}

/// Shapes alone cannot tell a rank's file from another's, so each is marked with its rank.
fn read_header(store: &dyn Store, file: &str, shard: usize, rank: Option<usize>) -> Result<Vec<Tensor>, Error> {
    if !store.files().contains_key(file) {
        let problem = format!("is missing, and {SHARDED} names it. Copy every rank's files");
        return Err(Error::invalid(store.describe(file), problem));
    }
    let header = header::read_with_metadata(store, file, shard)?;
    if rank.is_some_and(|rank| header.metadata["rank"].as_str() != Some(&rank.to_string())) {
        return Err(Error::invalid(store.describe(file), "is of another rank. Use the files of one repack"));
    }
    Ok(header.tensors)
}

fn add_slices(
    whole: &mut TiledTensors,
    described: &RankTensor,
    split: RankSplit,
    rank: usize,
    by_name: &HashMap<&str, &Tensor>,
) -> Result<(), Mismatch> {
    let mismatch = || Mismatch { tensor: described.name.clone() };
    let shape = described.shape(split, rank);
    let stored = by_name.get(described.name.as_str());
    let stored =
        stored.filter(|stored| stored.shape == shape && stored.dtype == described.dtype).ok_or_else(mismatch)?;
    let columns = described.columns_in(&shape);
    let row_bytes = columns * stored.dtype.bitsize() / 8;
    for placed in described.placed(split, rank) {
        if placed.columns.len() != columns {
            return Err(mismatch());
        }
        let part = &described.parts[placed.part];
        whole.add(Fragment {
            name: part.name_for(placed.expert),
            dtype: part.dtype,
            shape: part.shape.clone(),
            span: stored.span.slice(placed.first_row * row_bytes..(placed.first_row + placed.rows.len()) * row_bytes),
            rows: placed.rows,
            columns: placed.columns,
            decoder: None,
        })?;
    }
    Ok(())
}

//! Presents a grouped folder as the ordinary checkpoint that it came from, with experts one by one.

use rayon::prelude::*;

use super::Grouped;
use super::unstack::add_rank;
use crate::store::read_versioned;
use crate::tiled::{Mismatch, TiledTensors};
use crate::{Assembly, Error, GROUPED, Store, Tensor, header};

/// What a grouped folder holds.
pub(crate) struct Unstacked {
    pub descriptor: Grouped,
    /// The common files, then each rank's.
    pub files: Vec<String>,
    /// Every tensor of the ordinary checkpoint, in no particular order.
    pub tensors: Vec<Tensor>,
    pub assemblies: Vec<Assembly>,
}

pub(crate) fn open(store: &dyn Store) -> Result<Unstacked, Error> {
    let descriptor = read_descriptor(store)?;
    let files = [&descriptor.common[..], &descriptor.ranks].concat();
    let headers = read_headers(store, &descriptor, &files)?;
    let (common_headers, rank_headers) = headers.split_at(descriptor.common.len());

    let mut experts = TiledTensors::default();
    for (rank, stored) in rank_headers.iter().enumerate() {
        add_rank(&mut experts, &descriptor, rank, stored).map_err(|Mismatch { tensor }| {
            let problem = format!("lacks tensor {tensor} as {GROUPED} describes it. Use the files of one repack");
            Error::invalid(store.describe(&descriptor.ranks[rank]), problem)
        })?;
    }
    let (expert_tensors, assemblies) = experts.finish();
    let mut tensors = common_headers.concat();
    tensors.extend(expert_tensors);
    Ok(Unstacked { descriptor, files, tensors, assemblies })
}

fn read_descriptor(store: &dyn Store) -> Result<Grouped, Error> {
    let invalid = |problem: String| Error::invalid(store.describe(GROUPED), problem);
    let descriptor: Grouped = read_versioned(store, GROUPED, Grouped::VERSION)?;
    if let Some(layer) = descriptor.layers.iter().find(|layer| !descriptor.is_valid(layer)) {
        return Err(invalid(format!("does not place every expert of {} whole. Restore the original", layer.module)));
    }
    Ok(descriptor)
}

/// The tensors of each file. A rank's file must be marked with its rank and with the descriptor's placement.
fn read_headers(store: &dyn Store, descriptor: &Grouped, files: &[String]) -> Result<Vec<Vec<Tensor>>, Error> {
    if let Some(file) = files.iter().find(|file| !store.files().contains_key(*file)) {
        let problem = format!("is missing, and {GROUPED} names it. Copy every rank's file");
        return Err(Error::invalid(store.describe(file), problem));
    }
    let metadata = descriptor.rank_metadata();
    let read_one = |(shard, file): (usize, &String)| {
        let header = header::read_with_metadata(store, file, shard)?;
        let rank = shard.checked_sub(descriptor.common.len());
        let expected_metadata = rank.map_or(&[][..], |rank| &metadata[rank]);
        if expected_metadata.iter().any(|(key, mark)| header.metadata[key] != *mark) {
            let problem = "is of another rank or placement. Use the files of one repack";
            return Err(Error::invalid(store.describe(file), problem));
        }
        Ok(header.tensors)
    };
    files.par_iter().enumerate().map(read_one).collect()
}

//! What a job is given to run with.

use narrowcast_codec::Kernels;
use narrowcast_plan::{OutputShard, Plan};

use crate::{Budget, Part};

/// How a job runs. None of it changes a byte of the output.
#[derive(Clone, Copy)]
pub struct Settings<'a> {
    /// The threads that encode.
    pub workers: &'a rayon::ThreadPool,
    /// The instruction set that they use.
    pub kernels: Kernels,
    /// How many shards and pieces are in progress at once.
    pub budget: Budget,
    /// Whether other content in the folder may be replaced.
    pub overwrite: bool,
    /// The share of the shards that this run writes, if not all.
    pub part: Option<Part>,
}

impl Settings<'_> {
    /// The shards of a plan that this run writes.
    pub fn shards<'p>(&self, plan: &'p Plan) -> &'p [OutputShard] {
        match self.part {
            Some(part) => &plan.shards[part.share(&plan.shards)],
            None => &plan.shards,
        }
    }
}

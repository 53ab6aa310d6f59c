//! Expert parallelism over more ranks than SGLang can slice the other layers among, as DeepSeek's on 72.

use narrowcast_codec::Format;

use crate::Status::{Caveat, Refused, Unverified};
use crate::rules::Case;
use crate::verdict::Finding;
use crate::{Generation, Parallel};

/// With these, each rank holds the shared expert, the dense feed-forwards and the head whole.
const FLAGS: &str = "--moe-a2a-backend deepep --moe-dense-tp-size 1 --enable-dp-lm-head";
/// Its own default reserves memory for every group's tokens on each rank, which DeepEP never gathers, and on 72 ranks
/// comes out below zero. So commands set the fraction, a little below what its large deployments use.
const MEMORY_FRACTION: f64 = 0.8;
/// The largest shared experts are this many FP8 blocks wide.
const MAX_SLICING_RANKS: usize = 16;

/// Whether a split has a group for each rank, and too many or too odd a number of them to slice a layer.
pub(super) fn applies(Parallel { tp, ep, dp }: Parallel) -> bool {
    ep == tp && dp == tp && (tp > MAX_SLICING_RANKS || !tp.is_power_of_two())
}

/// What the command gives as `--mem-fraction-static`, unless the user has chosen.
pub(super) fn memory_fraction(parallel: Parallel) -> Option<f64> {
    applies(parallel).then_some(MEMORY_FRACTION)
}

pub(super) fn finding(case: Case) -> Option<Finding> {
    if !applies(case.parallel) || case.outline.experts == 0 {
        return None;
    }
    let ranks = case.parallel.tp;
    let reason = format!("on {ranks} ranks it needs {FLAGS}, and so DeepEP");
    let finding = match case.generation {
        Generation::Ampere | Generation::Ada => Finding::new(Refused, format!("{reason}, which needs SM90")),
        Generation::Hopper | Generation::Blackwell
            if case.class.obeys_placement && !case.outline.experts_use(Format::Mxfp4) =>
        {
            Finding::new(Caveat, reason)
        }
        _ => Finding::new(Unverified, format!("{reason}, which has not been checked on this model and GPU")),
    };
    Some(finding.with_flag(FLAGS))
}

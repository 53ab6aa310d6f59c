//! Which split the flags mean, and which is best where they leave it open.

use narrowcast_engines::memory::GpuModel;
use narrowcast_engines::{Parallel, Status};

use crate::Error;
use crate::capacity::setup::Subject;
use crate::capacity::{CapacityOptions, Setup};

const MOST_GPUS: usize = 256;

impl CapacityOptions {
    /// The split and its pipeline stages, if any part of one is given.
    pub(crate) fn split(&self) -> Result<Option<(Parallel, usize)>, Error> {
        if [self.tp, self.ep, self.dp, self.pp].iter().all(Option::is_none) {
            return Ok(None);
        }
        let [ep, dp, pp] = [self.ep, self.dp, self.pp].map(|size| size.unwrap_or(1));
        let (tp, dp) = match (self.gpus.map(|gpus| gpus / pp), self.tp) {
            (ranks, None) => (ranks.unwrap_or(ep.max(dp)), dp),
            // As vLLM counts, where --tp is the ranks of one group.
            (Some(ranks), Some(tp)) if ranks > tp && self.dp.is_none_or(|dp| tp * dp == ranks) => {
                (ranks / tp * tp, ranks / tp)
            }
            (None, Some(tp)) if !tp.is_multiple_of(dp) || !tp.is_multiple_of(ep) => (tp * dp, dp),
            (_, Some(tp)) => (tp, dp),
        };
        if let Some(gpus) = self.gpus.filter(|&gpus| gpus != tp * pp) {
            return Err(Error::options(format!(
                "--gpus is {gpus}, and the split is of {}. Make --tp times --pp equal it",
                tp.max(1) * pp
            )));
        }
        match [("--ep", ep), ("--dp", dp)].into_iter().find(|(_, ways)| !tp.is_multiple_of(*ways)) {
            Some((flag, ways)) => Err(Error::options(format!(
                "{flag} {ways} does not divide the {tp} ranks of a stage. Change it or --tp"
            ))),
            None => Ok(Some((Parallel { tp, ep, dp }, pp))),
        }
    }
}

impl Subject<'_> {
    /// The usual ways to use so many GPUs, the plainest first.
    pub fn splits(&self, gpu: &GpuModel, gpus: usize) -> Vec<Setup> {
        let architecture = self.cache.architecture;
        let mut setups = Vec::new();
        let divisors = |whole: usize| (1..=whole).filter(move |&part| whole.is_multiple_of(part));
        for pp in divisors(gpus).filter(|&pp| pp <= architecture.layers.len()) {
            let tp = gpus / pp;
            // A pipeline of groups gains nothing over either alone.
            for dp in divisors(tp).filter(|&dp| dp == 1 || pp == 1) {
                let eps = if architecture.experts().is_some() && tp > 1 { &[1, tp][..] } else { &[1] };
                setups.extend(eps.iter().map(|&ep| self.setup(gpu, Parallel { tp, ep, dp }, pp)));
            }
        }
        setups
    }

    /// The best split of the first count that has one that fits.
    pub fn first_fit(&self, gpu: &GpuModel, counts: impl IntoIterator<Item = usize>) -> Option<Setup> {
        if self.context_refusal.is_some() {
            return None;
        }
        let least = self.ranks.least_bytes(gpu, self.engine()) / gpu.memory();
        counts
            .into_iter()
            .filter(|&gpus| gpus as u64 > least)
            .find_map(|gpus| best(gpu, &self.splits(gpu, gpus)).filter(|setup| setup.fits))
    }

    /// The same number of GPUs if that can be, then more, then fewer.
    pub fn nearest(&self, gpu: &GpuModel, gpus: usize) -> Option<Setup> {
        let (more, fewer): (Vec<_>, Vec<_>) = counts(gpu).partition(|&count| count > gpus);
        self.first_fit(gpu, [gpus].into_iter().chain(more).chain(fewer.into_iter().rev()))
    }
}

/// Powers of two within a node, then whole nodes.
pub(crate) fn counts(gpu: &GpuModel) -> impl Iterator<Item = usize> {
    let node = gpu.per_node();
    (1..=MOST_GPUS).filter(move |&count| count.is_multiple_of(node) || (count < node && count.is_power_of_two()))
}

/// Fitting comes first. Then no fallback, attention within a node, a short pipeline, and the most requests.
pub(crate) fn best(gpu: &GpuModel, setups: &[Setup]) -> Option<Setup> {
    let merit = |setup: &&Setup| {
        let in_node =
            setup.tp / setup.dp <= gpu.per_node() as u64 && (setup.tp <= gpu.per_node() as u64 || setup.ep > 1);
        let plainness = setup.fits.then_some((setup.status == Status::Loads, in_node, u64::MAX - setup.pp));
        (
            setup.status.is_usable(),
            plainness,
            setup.requests as u64,
            setup.ep == setup.tp && setup.dp > 1,
            setup.longest_context * u64::from(!setup.fits),
        )
    };
    setups.iter().rev().max_by_key(merit).cloned()
}

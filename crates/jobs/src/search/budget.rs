//! The best proposal within a size, and on some GPUs.

use bytesize::ByteSize;
use narrowcast_search::{Choices, Proposal, Sensitivity};
use narrowcast_weights::Model;

use super::SearchOptions;
use crate::capacity::setup_of_recipe;
use crate::{CapacityOptions, Error, ErrorKind, Setup};

/// The largest size that fits on some GPUs is found to one part in so many.
const SIZE_PRECISION: u64 = 2000;

pub(super) struct Budget<'a> {
    model: &'a Model<'a>,
    choices: &'a Choices<'a>,
    size: Option<u64>,
    hardware: Option<CapacityOptions>,
    /// The size of the smallest recipe that the engine serves.
    pub least_bytes: u64,
}

impl<'a> Budget<'a> {
    /// Refuses one that even the smallest recipe does not meet, before anything is measured.
    pub fn new(options: &SearchOptions, model: &'a Model<'a>, choices: &'a Choices<'a>) -> Result<Self, Error> {
        let smallest = choices.smallest_served().ok_or_else(|| {
            Error::new(ErrorKind::Refused, "the engine serves no mix of these schemes. Add others to --schemes")
        })?;
        let least = smallest.point.bytes;
        let budget = Self { model, choices, size: options.size, hardware: options.hardware(), least_bytes: least };
        if let Some(size) = options.size.filter(|&size| size < least) {
            return Err(cannot_be_met(format!(
                "--size is {size} bytes, and the smallest recipe takes {least} ({}), of which {} are the embedding, the head and \
                 others that a search leaves unquantized. Raise --size, or add a smaller scheme to --schemes",
                ByteSize(least).display().si(),
                ByteSize(choices.fixed_bytes).display().si(),
            )));
        }
        if let Some(setup) = budget.setup_of(&smallest)?.filter(|setup| !setup.fits) {
            return Err(cannot_be_met(format!(
                "the smallest recipe takes {}, and on {} x {}, {}. Raise --gpus, or lower --context or --requests",
                ByteSize(least).display().si(),
                setup.gpus,
                setup.gpu,
                setup.reason
            )));
        }
        Ok(budget)
    }

    /// With how it fits, if there are GPUs.
    pub fn spend(&self, sensitivity: &Sensitivity) -> Result<(Proposal, Option<Setup>), Error> {
        let best_within = |bytes: u64| {
            let Some(proposal) = self.choices.best_within(bytes, sensitivity) else { return Ok(None) };
            let setup = self.setup_of(&proposal)?;
            Ok::<_, Error>(setup.as_ref().is_none_or(|setup| setup.fits).then_some((proposal, setup)))
        };
        let mut too_large = self.size.unwrap_or(u64::MAX).min(self.choices.unquantized_bytes());
        if let Some(found) = best_within(too_large)? {
            return Ok(found);
        }
        // What an engine holds is not what is on disk, so `capacity` is asked about each size in a binary search.
        let mut fitting = self.least_bytes;
        let mut best = best_within(fitting)?;
        while too_large - fitting > too_large / SIZE_PRECISION + 1 {
            let middle = fitting.midpoint(too_large);
            match best_within(middle)? {
                Some(found) => {
                    fitting = middle;
                    best = Some(found);
                }
                None => too_large = middle,
            }
        }
        best.ok_or_else(|| cannot_be_met("the engine serves no mix that is so small. Raise the budget".into()))
    }

    fn setup_of(&self, proposal: &Proposal) -> Result<Option<Setup>, Error> {
        self.hardware.as_ref().map(|hardware| setup_of_recipe(self.model, &proposal.recipe, hardware)).transpose()
    }
}

fn cannot_be_met(reason: String) -> Error {
    Error::new(ErrorKind::Refused, format!("the budget cannot be met: {reason}"))
}

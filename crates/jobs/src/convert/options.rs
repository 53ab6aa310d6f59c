//! What a conversion is asked to do.

use std::path::PathBuf;
use std::sync::Arc;

use narrowcast_plan::Recipe;
use narrowcast_writer::Part;

use super::PhaseClock;
use crate::{Error, Resources, refuse_url};

/// What to convert, where to, and how.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConvertOptions {
    /// A folder, or a Hub id: `org/name[@revision]`.
    pub source: PathBuf,
    /// The output folder.
    pub output: PathBuf,
    /// Everything that decides the output's bytes.
    pub recipe: Recipe,
    /// Plan and report, but write nothing and download no weights.
    pub dry_run: bool,
    /// Replace another checkpoint in the output folder, once the new one is whole. Only the old one's files are
    /// removed.
    pub overwrite: bool,
    /// Download shards outside the cache, and delete each once it has been converted.
    pub drop_downloads: bool,
    /// Write only a share of the shards, and leave the folder for `finish` to complete.
    pub part: Option<Part>,
    /// Limits on what the job uses.
    pub resources: Resources,
    /// For `doctor`: the GPU that a dry run plans for, whatever the device.
    pub(crate) planned_gpu: Option<String>,
    /// For `doctor`: times the phases of a calibration on a GPU.
    pub(crate) clock: Option<Arc<PhaseClock>>,
}

impl ConvertOptions {
    /// Options with every other field at its default.
    pub fn new(source: impl Into<PathBuf>, output: impl Into<PathBuf>, recipe: Recipe) -> Self {
        Self {
            source: source.into(),
            output: output.into(),
            recipe,
            dry_run: false,
            overwrite: false,
            drop_downloads: false,
            part: None,
            resources: Resources::default(),
            planned_gpu: None,
            clock: None,
        }
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        refuse_url(&self.output)?;
        if self.part.is_some() && self.recipe.needs_data() {
            return Err(Error::options(
                "--part cannot divide a calibration: each layer needs the activations of all those before it. Run it \
                 on one machine",
            ));
        }
        if self.part.is_some() && self.overwrite {
            return Err(Error::options(
                "--part cannot go with --overwrite: parts would clear each other's work. Start from an empty folder",
            ));
        }
        Ok(())
    }
}

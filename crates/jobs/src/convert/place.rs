//! The `place` job, which writes SGLang's map of experts to ranks and leaves the checkpoint as it is.

use std::path::PathBuf;

use narrowcast_checkpoint::AtomicFile;
use narrowcast_plan::{Balance, Notes, Placement, Recipe};
use narrowcast_weights::Model;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::serving::placement_flags;
use crate::{Error, Source, refuse_url};

/// Which checkpoint to place on which ranks. The settings are those of a [`Recipe`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PlaceOptions {
    /// A folder or a Hub id. No weights are read.
    pub checkpoint: PathBuf,
    /// The JSON file to write. Only an earlier placement is replaced.
    pub output: PathBuf,
    /// How many ways the ranks divide the experts.
    pub ep: usize,
    /// The number of ranks. Defaults to `ep`.
    pub tp: Option<usize>,
    /// The GPU that will serve it.
    pub gpu: Option<String>,
    /// The loads to balance the ranks by.
    pub loads: Option<PathBuf>,
    /// Further slots in each layer, for copies of hot experts.
    pub redundant: Option<usize>,
    /// The nodes that the ranks are on.
    pub nodes: Option<usize>,
}

/// A placement that was written.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct PlaceReport {
    /// The version of this format: 1.
    pub version: u32,
    /// The checkpoint, as it was given.
    pub checkpoint: String,
    /// The file.
    pub output: String,
    /// What SGLang gains by it.
    pub balance: Balance,
    /// The shell command that starts SGLang with it on each node, the head's first.
    pub commands: Vec<String>,
    /// What the user should know.
    pub warnings: Vec<String>,
}

impl PlaceOptions {
    /// Options with every other field at its default.
    pub fn new(checkpoint: impl Into<PathBuf>, output: impl Into<PathBuf>, ep: usize) -> Self {
        Self {
            checkpoint: checkpoint.into(),
            output: output.into(),
            ep,
            tp: None,
            gpu: None,
            loads: None,
            redundant: None,
            nodes: None,
        }
    }

    fn recipe(&self) -> Recipe {
        let mut recipe = Recipe::default();
        recipe.ep = Some(self.ep);
        recipe.tp = self.tp;
        recipe.gpu = self.gpu.clone();
        recipe.loads = self.loads.clone();
        recipe.redundant = self.redundant;
        recipe.nodes = self.nodes;
        recipe
    }

    fn check_output(&self) -> Result<(), Error> {
        refuse_url(&self.output)?;
        let name = self.output.display();
        if self.output.extension().is_none_or(|ending| ending != "json") {
            return Err(Error::options(format!("SGLang reads a placement by its ending. Name {name} with .json")));
        }
        let earlier = std::fs::File::open(&self.output).map(std::io::BufReader::new).ok();
        let earlier: Option<Value> = earlier.and_then(|file| serde_json::from_reader(file).ok());
        if self.output.exists() && earlier.is_none_or(|document| document.get(Placement::MAP_KEY).is_none()) {
            return Err(Error::output(format!("{name} exists, and is no placement. Choose another name")));
        }
        Ok(())
    }
}

pub(crate) fn place(options: &PlaceOptions) -> Result<PlaceReport, Error> {
    options.check_output()?;
    let source = Source::open(&options.checkpoint, &crate::Resources::default())?;
    let model = Model::open(&source)?;
    let recipe = options.recipe();
    let mut notes = Notes::default();
    let (placement, command) = Placement::for_sglang(&model, &recipe, &mut notes)?;

    let output = options.output.display().to_string();
    let map = placement.map().expect("SGLang can use it");
    AtomicFile::write(&options.output, format!("{map}\n").as_bytes()).map_err(|cause| {
        Error::output(format!("cannot write {output}: {cause}. Check the path and its permissions"))
    })?;
    let checkpoint = options.checkpoint.display().to_string();
    Ok(PlaceReport {
        version: 1,
        commands: command.for_nodes(&checkpoint, &placement_flags(&options.output, &recipe)),
        checkpoint,
        output,
        balance: placement.balance.expect("a map has a balance"),
        warnings: notes.warnings,
    })
}

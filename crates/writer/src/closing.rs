//! Everything of an output but its shards.

use std::collections::BTreeSet;

use narrowcast_checkpoint::{CAPACITY, CARD, CONFIG, Companion, GROUPED, INDEX, MANIFEST, PLACEMENT, STATISTICS, json};
use narrowcast_plan::{Fallback, Placement, Plan};
use serde::{Deserialize, Serialize};

use crate::folder::Folder;
use crate::receipt::{Identity, Receipt};
use crate::sink::read_chunks;
use crate::{CalibrationRecord, Error, FileRecord, Manifest};

/// What a calibration adds to the output.
pub struct Calibrated {
    /// For the manifest.
    pub record: CalibrationRecord,
    /// Its own departures from the recipe.
    pub fallbacks: Vec<Fallback>,
    /// The statistics file.
    pub statistics: Option<serde_json::Value>,
}

/// What goes beside the weights and is not in the plan.
pub struct Extras {
    /// A calibration's results.
    pub calibrated: Option<Calibrated>,
    /// The capacity report.
    pub capacity: Option<serde_json::Value>,
    /// The model card.
    pub card: String,
}

/// The last two files, ready to write once every shard is there.
#[derive(Serialize, Deserialize)]
pub(crate) struct Closing {
    /// Without the shards and their tensors.
    pub manifest: Manifest,
    pub shards: Vec<String>,
    /// The file with which the folder opens.
    pub key: String,
    content: String,
}

/// The name and the text of the file with which an output opens.
pub(crate) fn key_file(plan: &Plan) -> (&'static str, String) {
    match &plan.grouped {
        Some(grouped) => (GROUPED, json::render(&serde_json::json!(grouped))),
        None => (CONFIG, json::render(&plan.config.clone().into())),
    }
}

/// Every file that an output may get.
pub(crate) fn planned_files(plan: &Plan) -> BTreeSet<String> {
    let shards = plan.shards.iter().map(|shard| shard.file.as_str());
    let companions = plan.companions.copied.iter().map(|companion| companion.name_in_output.as_str());
    let records = [
        Some(if plan.grouped.is_some() { GROUPED } else { CONFIG }),
        Some(CARD),
        Some(MANIFEST),
        plan.grouped.is_none().then_some(INDEX),
        plan.grouped.is_none().then_some(CAPACITY),
        plan.recipe.needs_data().then_some(STATISTICS),
        plan.placement.as_ref().and_then(Placement::map).map(|_| PLACEMENT),
    ];
    shards.chain(companions).chain(records.into_iter().flatten()).map(str::to_owned).collect()
}

impl Closing {
    /// Writes all other files.
    pub fn prepare(plan: &Plan, folder: &Folder, identity: &Identity, extras: Extras) -> Result<Self, Error> {
        let Extras { calibrated, capacity, card } = extras;
        let store = plan.model.checkpoint.store;
        let mut files = Vec::new();
        for Companion { file, name_in_output, rewritten } in &plan.companions.copied {
            let mut sink = folder.create(name_in_output)?;
            match rewritten {
                Some(text) => sink.write(text.as_bytes())?,
                None => read_chunks(
                    store.open(file)?,
                    |cause| store.reading(file)(cause).into(),
                    |chunk| sink.write(chunk),
                )?,
            }
            files.push(sink.finish()?);
        }
        files.push(folder.write(CARD, &card)?);
        if let Some(statistics) = calibrated.as_ref().and_then(|calibrated| calibrated.statistics.as_ref()) {
            files.push(folder.write(STATISTICS, &format!("{statistics}\n"))?);
        }
        files.extend(capacity.map(|report| folder.write_json(CAPACITY, &report)).transpose()?);
        if let Some(map) = plan.placement.as_ref().and_then(Placement::map) {
            files.push(folder.write(PLACEMENT, &format!("{map}\n"))?);
        }
        files.extend(plan.grouped.is_none().then(|| folder.write_json(INDEX, &plan.index())).transpose()?);
        let (key, content) = key_file(plan);
        files.push(FileRecord::of_text(key, &content));

        let Identity { version, program, source, recipe, balance, .. } = identity.clone();
        let manifest = Manifest {
            version,
            program,
            source,
            recipe,
            spelling: plan.convention.name().to_owned(),
            engines: plan.verdicts.clone(),
            fallbacks: plan
                .notes
                .fallbacks
                .iter()
                .chain(calibrated.iter().flat_map(|run| &run.fallbacks))
                .cloned()
                .collect(),
            balance,
            calibration: calibrated.map(|calibrated| calibrated.record),
            verification: None,
            assumptions: plan.notes.assumptions.clone(),
            files,
            tensors: Vec::new(),
        };
        Ok(Self {
            manifest,
            shards: plan.shards.iter().map(|shard| shard.file.clone()).collect(),
            key: key.to_owned(),
            content,
        })
    }

    /// Makes the folder a checkpoint.
    pub fn close(self, folder: &Folder, receipts: impl IntoIterator<Item = Receipt>) -> Result<Manifest, Error> {
        let Self { mut manifest, key, content, .. } = self;
        let mut shards = Vec::new();
        for receipt in receipts {
            shards.push(receipt.file);
            manifest.tensors.extend(receipt.tensors);
        }
        manifest.files.splice(0..0, shards);
        folder.write_json(MANIFEST, &manifest)?;
        folder.write(&key, &content)?;
        folder.clear_state()?;
        Ok(manifest)
    }
}

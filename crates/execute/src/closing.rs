//! Everything of an output but its shards.

use narrowcast_checkpoint::{CAPACITY, CARD, CONFIG, GROUPED, INDEX, MANIFEST, PLACEMENT, STATISTICS, json};
use narrowcast_plan::{Fallback, Placement, Plan};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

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

impl Closing {
    /// Writes all other files.
    pub fn prepare(plan: &Plan, folder: &Folder, identity: &Identity, extras: Extras) -> Result<Self, Error> {
        let (Extras { calibrated, capacity, card }, checkpoint, mut files) =
            (extras, &plan.model.checkpoint, Vec::new());
        for name in &checkpoint.companions {
            let (path, mut sink) = (checkpoint.store.path(name)?, folder.create(&checkpoint.name_in_output(name))?);
            read_chunks(
                &path,
                |cause| narrowcast_checkpoint::Error::reading(&path)(cause).into(),
                |chunk| sink.write(chunk),
            )?;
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
        let (key, content) = match &plan.grouped {
            Some(grouped) => (GROUPED, json::render(&serde_json::json!(grouped))),
            None => (CONFIG, json::render(&plan.config.clone().into())),
        };
        let sha256 = hex::encode(Sha256::digest(&content));
        files.push(FileRecord { name: key.to_owned(), bytes: content.len() as u64, sha256, source_digest: None });

        let Identity { version, program, source, recipe, balance, .. } = identity.clone();
        let manifest = Manifest {
            version,
            program,
            source,
            recipe,
            spelling: plan.spelling.name().to_owned(),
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
        let (Self { mut manifest, key, content, .. }, mut shards) = (self, Vec::new());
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

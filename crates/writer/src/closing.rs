//! Everything of an output but its shards.

use std::collections::BTreeSet;

use narrowcast_checkpoint::{
    CAPACITY, CARD, CONFIG, Companion, GROUPED, INDEX, MANIFEST, PLACEMENT, SHARDED, STATISTICS, json,
};
use narrowcast_plan::{Fallback, Placement, Plan};
use serde::{Deserialize, Serialize};

use crate::folder::Folder;
use crate::identity::Identity;
use crate::receipt::Receipt;
use crate::sink::read_chunks;
use crate::{CalibrationRecord, Card, Error, FileRecord, Manifest, Provenance};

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
    pub card: Card,
    /// Where it all comes from.
    pub provenance: Provenance,
}

/// The last two files, the manifest and the config, ready to write once every shard is there.
#[derive(Serialize, Deserialize)]
pub(crate) struct Closing {
    /// It still lacks the shards and their tensors.
    pub manifest: Manifest,
    /// The names of all shards, in order.
    pub shards: Vec<String>,
    /// The name of the [`ConfigFile`].
    pub key: String,
    /// Its text.
    content: String,
}

/// The file that a loader opens first. A folder without it is no checkpoint.
pub(crate) struct ConfigFile {
    name: &'static str,
    content: String,
}

impl ConfigFile {
    pub fn of(plan: &Plan) -> Self {
        match &plan.grouped {
            Some(grouped) => Self { name: GROUPED, content: json::render(&serde_json::json!(grouped)) },
            None => Self { name: CONFIG, content: json::render(&plan.config.clone().into()) },
        }
    }

    pub fn record(&self) -> FileRecord {
        FileRecord::of_text(self.name, &self.content)
    }
}

/// Every file that an output may get.
pub(crate) fn planned_files(plan: &Plan) -> BTreeSet<String> {
    let mut names = vec![CARD, MANIFEST];
    names.extend(plan.shards.iter().map(|shard| shard.file.as_str()));
    names.extend(plan.companions.copied.iter().map(|companion| companion.name_in_output.as_str()));
    if plan.grouped.is_some() {
        names.push(GROUPED);
    } else {
        names.extend([CONFIG, INDEX, CAPACITY]);
    }
    if plan.sharded.is_some() {
        names.push(SHARDED);
    }
    if plan.recipe.needs_data() {
        names.push(STATISTICS);
    }
    if plan.placement.as_ref().and_then(Placement::map).is_some() {
        names.push(PLACEMENT);
    }
    names.into_iter().map(str::to_owned).collect()
}

/// Writes every file but the shards, the manifest and the config.
fn write_side_files(plan: &Plan, folder: &Folder, extras: &Extras) -> Result<Vec<FileRecord>, Error> {
    let mut files = Vec::new();
    for companion in &plan.companions.copied {
        files.push(write_companion(plan, folder, companion)?);
    }
    files.push(folder.write(CARD, &extras.card.render())?);
    if let Some(statistics) = extras.calibrated.as_ref().and_then(|calibrated| calibrated.statistics.as_ref()) {
        files.push(folder.write(STATISTICS, &format!("{statistics}\n"))?);
    }
    if let Some(report) = &extras.capacity {
        files.push(folder.write_json(CAPACITY, report)?);
    }
    if let Some(map) = plan.placement.as_ref().and_then(Placement::map) {
        files.push(folder.write(PLACEMENT, &format!("{map}\n"))?);
    }
    if let Some(descriptor) = &plan.sharded {
        files.push(folder.write(SHARDED, &format!("{}\n", serde_json::json!(descriptor)))?);
    }
    if plan.grouped.is_none() {
        files.push(folder.write_json(INDEX, &plan.index())?);
    }
    Ok(files)
}

fn write_companion(plan: &Plan, folder: &Folder, companion: &Companion) -> Result<FileRecord, Error> {
    if let Some(text) = &companion.rewritten {
        return folder.write(&companion.name_in_output, text);
    }
    let store = plan.model.checkpoint.store;
    let unreadable = |cause| store.reading(&companion.file)(cause).into();
    let mut sink = folder.create(&companion.name_in_output)?;
    read_chunks(store.open(&companion.file)?, unreadable, |chunk| sink.write(chunk))?;
    sink.finish()
}

impl Closing {
    /// Writes all other files but the shards.
    pub fn prepare(plan: &Plan, folder: &Folder, identity: &Identity, extras: Extras) -> Result<Self, Error> {
        let mut files = write_side_files(plan, folder, &extras)?;
        let config = ConfigFile::of(plan);
        files.push(config.record());

        let mut fallbacks = plan.notes.fallbacks.clone();
        if let Some(calibrated) = &extras.calibrated {
            fallbacks.extend_from_slice(&calibrated.fallbacks);
        }
        let Identity { version, program, mut source, recipe, balance, .. } = identity.clone();
        let Provenance { commit, hashes, lineage, verification } = extras.provenance;
        source.hashes = hashes;
        let manifest = Manifest {
            version,
            program,
            commit,
            source,
            lineage,
            recipe,
            spelling: plan.convention.name().to_owned(),
            engines: plan.verdicts.clone(),
            fallbacks,
            balance,
            calibration: extras.calibrated.map(|calibrated| calibrated.record),
            verification,
            card: Some(extras.card.record()),
            assumptions: plan.notes.assumptions.clone(),
            files,
            tensors: Vec::new(),
        };
        let shards = plan.shards.iter().map(|shard| shard.file.clone()).collect();
        Ok(Self { manifest, shards, key: config.name.to_owned(), content: config.content })
    }

    /// Makes the folder a checkpoint. The config goes last, so the folder loads only once it is whole.
    pub fn close(self, folder: &Folder, receipts: impl IntoIterator<Item = Receipt>) -> Result<Manifest, Error> {
        let Self { mut manifest, key, content, .. } = self;
        let mut shards = Vec::new();
        for receipt in receipts {
            shards.push(receipt.file);
            manifest.tensors.extend(receipt.tensors);
        }
        manifest.files.splice(0..0, shards);
        let checkpoint_sha256 = manifest.checkpoint_sha256();
        if let Some(inherited) = &mut manifest.verification {
            inherited.checkpoint_sha256 = Some(checkpoint_sha256);
        }
        folder.write_json(MANIFEST, &manifest)?;
        folder.write(&key, &content)?;
        folder.clear_state()?;
        Ok(manifest)
    }
}

//! Where an output comes from: its source's hashes and, if narrowcast wrote that source, its lineage and its verdict.

use narrowcast_checkpoint::{CARD, MANIFEST, SourceHashes, Store};
use narrowcast_plan::Plan;
use narrowcast_writer::{Manifest, Provenance, Verification};

use super::run::JobKind;
use crate::check::integrity;
use crate::{Error, Source, program};

pub(super) struct Origin<'a> {
    source: &'a Source,
    plan: &'a Plan<'a>,
    /// The source's manifest, without its tensors.
    manifest: Option<Manifest>,
    /// The source's verdict, if the output is to have the same values.
    verdict: Option<Verification>,
    /// Whether the source's files get their hashes.
    pub hashes_source: bool,
    pub warning: Option<String>,
}

impl<'a> Origin<'a> {
    pub fn new(source: &'a Source, plan: &'a Plan<'a>, kind: JobKind) -> Result<Self, Error> {
        let mut origin = Self { source, plan, manifest: None, verdict: None, hashes_source: false, warning: None };
        if source.files().contains_key(MANIFEST) {
            match integrity::read_manifest(source) {
                Ok(Ok(mut manifest)) => {
                    manifest.tensors = Vec::new();
                    origin.manifest = Some(manifest);
                }
                Ok(Err(_)) | Err(narrowcast_checkpoint::Error::Invalid { .. }) => {
                    let file = source.describe(MANIFEST);
                    origin.warning = Some(format!("{file} cannot be read, so the output does not have its lineage"));
                }
                Err(error) => return Err(error.into()),
            }
        }
        let judged = origin.manifest.as_ref().filter(|found| kind == JobKind::Repack && !found.has_foreign_verdict());
        origin.verdict = judged.and_then(inherited_verdict);
        // A verdict holds only for the files that were judged.
        origin.hashes_source = origin.verdict.is_some()
            || plan.recipe.hash_source == Some(true)
            || source.knows_hashes_of(&plan.model.checkpoint);
        Ok(origin)
    }

    pub fn hashes(&self) -> Result<SourceHashes, Error> {
        let companions = self.plan.companions.copied.iter().map(|companion| &companion.file);
        Ok(self.source.hashes(&self.plan.model.checkpoint, companions, self.hashes_source)?)
    }

    pub fn provenance(&self, warnings: &mut Vec<String>) -> Result<Provenance, Error> {
        let mut provenance = Provenance { commit: program::commit(), hashes: self.hashes()?, ..Provenance::default() };
        let Some(manifest) = &self.manifest else { return Ok(provenance) };
        let mut unchanged = None;
        if self.hashes_source {
            let mut changed = integrity::compare(self.source, manifest)?.into_iter().filter_map(|problem| problem.file);
            let first_changed = changed.find(|file| file != CARD);
            unchanged = Some(first_changed.is_none());
            if let Some(file) = first_changed {
                let loss = if self.verdict.is_some() { ", so the output does not keep its verification" } else { "" };
                warnings.push(format!("{} is not as the source's manifest has it{loss}", self.source.describe(&file)));
            }
        }
        provenance.lineage = manifest.lineage_of_descendant(unchanged);
        provenance.verification = self.verdict.clone().filter(|_| unchanged == Some(true));
        Ok(provenance)
    }
}

fn inherited_verdict(manifest: &Manifest) -> Option<Verification> {
    let mut verdict = manifest.verification.clone()?;
    verdict.measured_sha256.get_or_insert_with(|| manifest.checkpoint_sha256());
    // No batch has made the repack, so none may replace it unasked.
    verdict.fingerprint.clear();
    Some(verdict)
}

//! One job: convert beside its folder, verify, and only then let the checkpoint take the folder.

use std::fs::File;
use std::path::{Path, PathBuf};

use crate::Source;
use crate::convert::{ConvertOptions, ConvertReport, Progress, convert, convert_candidate};
use crate::verify::{ReferenceOptions, VerifyOptions, check_verifiable, reference, verify_reusing};
use narrowcast_checkpoint::{Checkpoint, Store, is_read_by_loaders, local_paths};
use narrowcast_engines::Status;
use narrowcast_fidelity::{Stage, VerifyReport};
use narrowcast_writer::{
    Destination, Manifest, PROGRAM, Verification, check_apart, foreign_entry, hash_file, read_document,
};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::Error;
use crate::batch::job_file::BatchJob;
use crate::batch::{BatchOptions, BatchStage, JobReport, JobStatus, references, results};

pub(crate) struct Steps<'a> {
    pub job: &'a BatchJob,
    /// The batch's folder.
    pub output: &'a Path,
    pub options: &'a BatchOptions,
    pub progress: &'a (dyn Fn(BatchStage) + Sync),
}

impl Steps<'_> {
    /// Makes every refusal that can be foreseen. `sources` are the folders that the batch reads.
    pub fn validate(&self, sources: &[PathBuf]) -> Result<JobReport, Error> {
        let job = self.job;
        let folder = self.folder();
        self.show("validating", 0, 1);
        check_apart(&folder, sources.iter().cloned())?;
        let mut conversion = self.conversion();
        conversion.dry_run = true;
        // A real run hashes the folder when the job's turn comes.
        conversion.overwrite &= self.options.dry_run;
        let planned = convert(&conversion, &|_| {})?;
        if let Some(entry) = foreign_entry(&folder).filter(|_| !self.options.overwrite) {
            let problem = format!(
                "{} is not empty (it holds {entry}). Pass --overwrite to replace it, or move it",
                folder.display()
            );
            return Err(Error::output(problem));
        }
        check_verifiable(&self.verification(&folder))?;
        Ok(JobReport {
            name: job.name.clone(),
            source: job.source.display().to_string(),
            recipe: job.recipe_name.clone(),
            output: folder.display().to_string(),
            status: JobStatus::Pending,
            up_to_date: false,
            message: None,
            weight_bytes: planned.weight_bytes,
            verification: None,
            warnings: warnings(&planned),
            removed_files: planned.removed_files,
            renamed_files: planned.renamed_files,
            seconds: 0.0,
        })
    }

    /// The job holds the locks on its folder and on its candidate until it has a verdict.
    pub fn run(&self, report: &mut JobReport) -> Result<(), Error> {
        self.show("checking", 0, 1);
        let source_version = self.source_version()?;
        let mut destination = Destination::gated(&self.folder());
        let show = |progress: Progress| self.show("converting", progress.done_bytes, progress.total_bytes);
        let (converted, manifest) = convert_candidate(&self.conversion(), &mut destination, &show)?;
        report.warnings = warnings(&converted);

        let text_key = self.text_key()?;
        let fingerprint = digest(&json!([text_key, self.job.gate]));
        let standing = self.standing_verdict(&manifest, &fingerprint).filter(|found| destination.is_concluded(found));
        report.up_to_date = standing.is_some();
        let found = match standing {
            Some(found) => found,
            None => {
                let judged = self.options.resources.resolve()?.0.install(|| destination.submit(manifest))?;
                let mut full = self.verify(destination.working_path(), &source_version, &text_key)?;
                let mut found = self.summarize(&full, fingerprint);
                let replacement = destination.conclude(judged, &mut found, crate::card::with_fidelity)?;
                report.removed_files = replacement.removed;
                report.renamed_files = replacement.renamed;
                full.candidate = destination.working_path().display().to_string();
                results::replace(&self.report_file(), &format!("{:#}\n", json!(full)))?;
                found
            }
        };

        let full: Value = read_document(&self.report_file()).unwrap_or_default();
        report
            .warnings
            .extend(full["warnings"].as_array().into_iter().flatten().filter_map(Value::as_str).map(str::to_owned));
        report.warnings.extend(destination.leftover_warning());
        report.output = destination.working_path().display().to_string();
        report.status = if found.passed { JobStatus::Passed } else { JobStatus::Failed };
        report.message = found.failures.first().cloned();
        report.verification = Some(found);
        Ok(())
    }

    /// The manifest's verdict, if it is about these files at today's gate and the saved report is of the same run.
    fn standing_verdict(&self, manifest: &Manifest, fingerprint: &str) -> Option<Verification> {
        let found = manifest.verification.clone()?;
        let full: Value = read_document(&self.report_file())?;
        let is_reported = full["passed"] == found.passed && full["mean_kl"].as_f64() == found.mean_kl;
        (found.fingerprint == fingerprint && is_reported && !manifest.has_foreign_verdict()).then_some(found)
    }

    fn verify(&self, candidate: &Path, source_version: &str, text_key: &Value) -> Result<VerifyReport, Error> {
        let options = self.verification(candidate);
        let save = |file: &Path| {
            let mut saving = ReferenceOptions::new(&self.job.source, file);
            saving.text = options.text.clone();
            saving.resources = options.resources.clone();
            reference(&saving, &|stage| self.show("running the source", stage.done, stage.total))?;
            Ok(())
        };
        let folder = self.output.join(".references").join(&self.job.source_name);
        let saved = references::find_or_save(&folder, source_version, &digest(text_key), save)?;
        let show = |stage: Stage| self.show("verifying", stage.done, stage.total);
        let full = verify_reusing(&options, Some(&saved), &show)?;
        // Each step has seen one version of its inputs, and the verdict needs them all to have seen the same.
        if self.source_version()? != source_version {
            return Err(narrowcast_checkpoint::Error::Changed { file: self.job.source.display().to_string() }.into());
        } else if self.text_key()? != *text_key {
            return Err(narrowcast_checkpoint::Error::Changed { file: full.text.name }.into());
        }
        Ok(full)
    }

    /// Changes with the source's weights and with any file that a loader reads, but not with a log beside them.
    fn source_version(&self) -> Result<String, Error> {
        let source = Source::open(&self.job.source)?;
        let checkpoint = Checkpoint::open(&source)?;
        let shards = checkpoint.shards.iter().map(|shard| &shard.file);
        let files = source.files().keys().filter(|file| is_read_by_loaders(file)).chain(shards);
        Ok(digest(&files.map(|file| json!([file, source.version_of(file)])).collect()))
    }

    fn report_file(&self) -> PathBuf {
        self.output.join("reports").join(format!("{}.json", self.job.name))
    }

    fn text_key(&self) -> Result<Value, Error> {
        let gate = &self.job.gate;
        let hash =
            |text: &PathBuf| File::open(text).and_then(hash_file).map_err(narrowcast_checkpoint::Error::reading(text));
        Ok(json!([PROGRAM, gate.text.as_ref().map(hash).transpose()?, gate.sequences, gate.length]))
    }

    /// A checkpoint is published, so no local path goes into it.
    fn summarize(&self, full: &VerifyReport, fingerprint: String) -> Verification {
        let mut found = Verification::default();
        let finite = |figure: f64| figure.is_finite().then_some(figure);
        found.failures = full.failures.iter().map(|failure| self.without_paths(&failure.message, full)).collect();
        let file = self.job.gate.text.as_ref().and_then(|text| text.file_name());
        found.text = file.map_or_else(|| full.text.name.clone(), |name| name.display().to_string());
        found.passed = full.passed;
        found.tokens = full.text.tokens;
        found.activations = full.activations.is_some();
        [found.mean_kl, found.kl_standard_error, found.perplexity, found.source_perplexity] =
            [full.mean_kl, full.kl_standard_error, full.perplexity, full.source_perplexity].map(finite);
        found.top1 = full.top1;
        found.max_kl = full.limits.max_kl;
        found.min_top1 = full.limits.min_top1;
        found.fingerprint = fingerprint;
        found
    }

    fn without_paths(&self, message: &str, full: &VerifyReport) -> String {
        let message = message.replace(&full.candidate, &self.job.name);
        local_paths::remove_from_text(&message.replace(&format!("{}/", full.source), "")).into_owned()
    }

    fn folder(&self) -> PathBuf {
        self.output.join(&self.job.name)
    }

    fn conversion(&self) -> ConvertOptions {
        let mut options = ConvertOptions::new(&self.job.source, self.folder(), self.job.recipe.clone());
        options.overwrite = self.options.overwrite;
        options.resources = self.options.resources.clone();
        options
    }

    fn verification(&self, candidate: &Path) -> VerifyOptions {
        let gate = &self.job.gate;
        let mut options = VerifyOptions::new(&self.job.source, candidate);
        options.text.file = gate.text.clone();
        options.text.sequences = gate.sequences;
        options.text.length = gate.length;
        options.max_kl = gate.max_kl;
        options.min_top1 = gate.min_top1;
        options.max_tensor_error = gate.max_tensor_error;
        options.activations = gate.activations != Some(false);
        options.resources = self.options.resources.clone();
        options
    }

    fn show(&self, step: &'static str, done: u64, total: u64) {
        (self.progress)(BatchStage { job: self.job.name.clone(), step, done, total });
    }
}

fn digest(key: &Value) -> String {
    hex::encode(&Sha256::digest(key.to_string())[..16])
}

/// Nobody reads a batch's conversions one by one, so what their summaries would stress comes here.
fn warnings(report: &ConvertReport) -> Vec<String> {
    let fallbacks = report.fallbacks.iter().map(|fallback| format!("{} tensors {}", fallback.count, fallback.reason));
    let engines = report.engines.iter().map(|engine| &engine.verdict).filter_map(|verdict| match verdict.status {
        Status::Caveat | Status::Unverified => Some(format!("{}: {}", verdict.engine, verdict.reasons.join("; "))),
        _ => None,
    });
    report.warnings.iter().cloned().chain(fallbacks).chain(engines).collect()
}

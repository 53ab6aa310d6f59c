//! One job: convert beside its folder, verify, and only then let the checkpoint take the folder.

use std::path::{Path, PathBuf};

use narrowcast_engines::Status;
use narrowcast_fidelity::{MeasurementCache, Stage, VerifyReport};
use narrowcast_writer::{Destination, Manifest, Sources, Submission, Verification, foreign_entry, read_document};
use serde_json::{Value, json};

use super::fingerprints::{Fingerprints, source_version};
use super::job_file::BatchJob;
use super::{BatchOptions, BatchStage, JobReport, JobStatus, keys, references, results};
use crate::Error;
use crate::card::with_fidelity;
use crate::convert::{ConvertOptions, ConvertReport, Progress, convert, convert_candidate};
use crate::verify::{ReferenceOptions, Reuse, VerifyOptions, check_verifiable, reference, summarize, verify_reusing};

pub(super) struct Steps<'a> {
    pub job: &'a BatchJob,
    /// The batch's folder.
    pub output: &'a Path,
    pub options: &'a BatchOptions,
    pub progress: &'a (dyn Fn(BatchStage) + Sync),
}

impl Steps<'_> {
    /// Fails on every problem that can be foreseen. `sources` are the folders that the batch reads.
    pub fn validate(&self, sources: &Sources) -> Result<JobReport, Error> {
        let job = self.job;
        let folder = self.folder();
        self.show("validating", 0, 1);
        sources.check_apart(&folder)?;
        let mut conversion = self.convert_options();
        conversion.dry_run = true;
        // A real run hashes the folder when the job's turn comes.
        conversion.overwrite &= self.options.dry_run;
        let planned = convert(&conversion, &|_| {}).map_err(keys::of_recipe)?;
        if !self.options.overwrite
            && let Some(entry) = foreign_entry(&folder)
        {
            let problem = format!(
                "{} is not empty (it holds {entry}). Pass --overwrite to replace it, or move it",
                folder.display()
            );
            return Err(Error::output(problem));
        }
        check_verifiable(&self.verify_options(&folder)).map_err(keys::of_gate)?;
        Ok(JobReport {
            name: job.name.clone(),
            source: job.source.display().to_string(),
            recipe: job.recipe_name.clone(),
            output: folder.display().to_string(),
            status: JobStatus::Pending,
            up_to_date: false,
            message: None,
            error: None,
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
        let resources = &self.options.resources;
        let version = source_version(&self.job.source, resources)?;
        let mut destination = Destination::gated(&self.folder());
        let show = |progress: Progress| self.show("converting", progress.done_bytes, progress.total_bytes);
        let (converted, manifest) =
            convert_candidate(&self.convert_options(), &mut destination, &show).map_err(keys::of_recipe)?;
        report.warnings = warnings(&converted);

        let fingerprints = Fingerprints::of(self.job, resources)?;
        let earlier = self.earlier_verdict(&manifest, &fingerprints).filter(|found| destination.is_concluded(found));
        report.up_to_date = earlier.is_some();
        let verdict = match earlier {
            Some(verdict) => verdict,
            None => self.pass_through_gate(&mut destination, manifest, &version, &fingerprints, report)?,
        };

        report.warnings.extend(self.saved_warnings());
        report.warnings.extend(destination.leftover_warning());
        report.output = destination.working_path().display().to_string();
        report.status = if verdict.passed { JobStatus::Passed } else { JobStatus::Failed };
        report.message = verdict.failures.first().cloned();
        report.verification = Some(verdict);
        Ok(())
    }

    /// The manifest's verdict, if it is about these files at this gate and the saved report is of the same run.
    fn earlier_verdict(&self, manifest: &Manifest, fingerprints: &Fingerprints) -> Option<Verification> {
        let verdict = manifest.verification.clone()?;
        let saved: Value = read_document(&self.report_file())?;
        let is_same_run = saved["passed"] == verdict.passed && saved["mean_kl"].as_f64() == verdict.mean_kl;
        let is_same_gate = verdict.fingerprint == fingerprints.gate;
        (is_same_gate && is_same_run && !manifest.has_foreign_verdict()).then_some(verdict)
    }

    /// Verifies the candidate, moves it to where its verdict says, and saves the whole report.
    fn pass_through_gate(
        &self,
        destination: &mut Destination,
        manifest: Manifest,
        version: &str,
        fingerprints: &Fingerprints,
        report: &mut JobReport,
    ) -> Result<Verification, Error> {
        let submitted = {
            let (workers, _) = self.options.resources.resolve()?;
            workers.install(|| destination.submit(manifest))?
        };
        let options = self.verify_options(destination.working_path());
        let mut measured = self.verify(&options, &submitted, version, fingerprints).map_err(keys::of_gate)?;
        let mut verdict = summarize(&measured, &options, &self.job.name);
        verdict.fingerprint = fingerprints.gate.clone();
        let replacement = destination.conclude(submitted, &mut verdict, with_fidelity)?;
        report.removed_files = replacement.removed;
        report.renamed_files = replacement.renamed;
        measured.candidate = destination.working_path().display().to_string();
        measured.judged_candidate.name = self.job.name.clone();
        measured.recorded = true;
        results::replace(&self.report_file(), &format!("{:#}\n", json!(measured)))?;
        Ok(verdict)
    }

    /// `version` and `fingerprints` are those that the job began with.
    fn verify(
        &self,
        options: &VerifyOptions,
        candidate: &Submission,
        version: &str,
        fingerprints: &Fingerprints,
    ) -> Result<VerifyReport, Error> {
        let resources = &options.resources;
        if let Some(known) = &resources.known_hashes {
            known.add_folder(&options.candidate, candidate.files());
        }
        let folder = self.output.join(".references").join(&self.job.source_name);
        let save = |file: &Path| self.save_reference(file, options);
        let saved = references::find_or_save(&folder, version, &fingerprints.text, save)?;
        let show = |stage: Stage| self.show("verifying", stage.done, stage.total);
        let measurements = MeasurementCache {
            file: saved.with_file_name(format!("measured-{}", self.job.recipe_name)),
            key: format!("{} {}", fingerprints.run, candidate.checkpoint_sha256()),
        };
        let measured = verify_reusing(options, Some(Reuse { reference: &saved, measurements: &measurements }), &show)?;

        // Each step has seen one version of its inputs, and the verdict needs them all to have seen the same.
        if source_version(&self.job.source, resources)? != version {
            return Err(narrowcast_checkpoint::Error::Changed { file: self.job.source.display().to_string() }.into());
        }
        if Fingerprints::of(self.job, resources)?.text != fingerprints.text {
            return Err(narrowcast_checkpoint::Error::Changed { file: measured.text.name }.into());
        }
        Ok(measured)
    }

    fn save_reference(&self, file: &Path, verification: &VerifyOptions) -> Result<(), Error> {
        let mut options = ReferenceOptions::new(&self.job.source, file);
        options.adapters = verification.adapters.clone();
        options.text = verification.text.clone();
        options.resources = verification.resources.clone();
        reference(&options, &|stage| self.show("running the source", stage.done, stage.total))?;
        Ok(())
    }

    /// The verification's warnings come from its saved report, so that a rerun repeats them.
    fn saved_warnings(&self) -> Vec<String> {
        let saved: Value = read_document(&self.report_file()).unwrap_or_default();
        let Some(warnings) = saved["warnings"].as_array() else { return Vec::new() };
        warnings.iter().filter_map(Value::as_str).map(str::to_owned).collect()
    }

    fn report_file(&self) -> PathBuf {
        self.output.join("reports").join(format!("{}.json", self.job.name))
    }

    fn folder(&self) -> PathBuf {
        self.output.join(&self.job.name)
    }

    fn convert_options(&self) -> ConvertOptions {
        let mut options = ConvertOptions::new(&self.job.source, self.folder(), self.job.recipe.clone());
        options.recipe.hash_source.get_or_insert(true);
        options.overwrite = self.options.overwrite;
        options.resources = self.options.resources.clone();
        options
    }

    fn verify_options(&self, candidate: &Path) -> VerifyOptions {
        let gate = &self.job.gate;
        let mut options = VerifyOptions::new(&self.job.source, candidate);
        options.adapters = self.job.recipe.adapters.clone();
        options.base = self.job.base.clone();
        options.text.set_files(gate.text.clone());
        options.text.sequences = gate.sequences;
        options.text.length = gate.length;
        options.text.seed = gate.seed;
        options.text.columns = gate.columns.clone();
        options.max_kl = gate.max_kl;
        options.min_top1 = gate.min_top1;
        options.max_tensor_error = gate.max_tensor_error;
        options.max_p99_kl = gate.max_p99_kl;
        options.max_perplexity_ratio = gate.max_perplexity_ratio;
        options.max_assistant_kl = gate.max_assistant_kl;
        options.min_reproduced = gate.min_reproduced;
        options.previous = gate.previous.clone();
        options.engine = self.job.recipe.engine;
        options.gpu = self.job.recipe.gpu.clone();
        options.activations = gate.activations != Some(false);
        options.resources = self.options.resources.clone();
        options
    }

    fn show(&self, step: &'static str, done: u64, total: u64) {
        (self.progress)(BatchStage { job: self.job.name.clone(), step, done, total });
    }
}

/// Nobody reads a batch's conversions one by one, so what their summaries would stress comes here.
fn warnings(report: &ConvertReport) -> Vec<String> {
    let mut warnings = report.warnings.clone();
    for fallback in &report.fallbacks {
        warnings.push(format!("{} tensors {}", fallback.count, fallback.reason));
    }
    for verdict in report.engines.iter().map(|engine| &engine.verdict) {
        if matches!(verdict.status, Status::Caveat | Status::Unverified) {
            warnings.push(format!("{}: {}", verdict.engine, verdict.reasons.join("; ")));
        }
    }
    warnings
}

//! One job: convert, save the source's reference, verify, and record.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use narrowcast_check::{CheckOptions, check};
use narrowcast_checkpoint::{Store, UNVERIFIED};
use narrowcast_convert::{ConvertOptions, ConvertReport, Outcome, Progress, convert};
use narrowcast_execute::{
    PROGRAM, Verification, check_apart, foreign_entry, hash_file, read_document, read_manifest, record_verification,
};
use narrowcast_job::Source;
use narrowcast_plan::Status;
use narrowcast_verify::{
    ReferenceOptions, Stage, VerifyOptions, VerifyReport, check_verifiable, reference, verify_reusing,
};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::job_file::Job;
use crate::{BatchOptions, BatchStage, JobReport, JobStatus, results};

/// A job's error ends up as its message.
type Failure = Box<dyn std::error::Error + Send + Sync>;

pub(crate) struct Steps<'a> {
    pub job: &'a Job,
    /// The batch's folder.
    pub output: &'a Path,
    pub options: &'a BatchOptions,
    pub progress: &'a (dyn Fn(BatchStage) + Sync),
}

impl Steps<'_> {
    /// Makes every refusal that can be foreseen. `sources` are the folders that the batch reads.
    pub fn validate(&self, sources: &[PathBuf]) -> Result<JobReport, Failure> {
        let (job, folder) = (self.job, self.folder());
        self.show("validating", 0, 1);
        check_apart(&folder, sources.iter().cloned())?;
        if let Some(entry) = foreign_entry(&folder).filter(|_| !self.options.overwrite) {
            return Err(format!(
                "{} is not empty (it holds {entry}). Pass --overwrite to replace it, or move it",
                folder.display()
            )
            .into());
        }
        let mut conversion = self.conversion(false);
        conversion.dry_run = true;
        let planned = convert(&conversion, &|_| {})?;
        check_verifiable(&self.verification())?;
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
            seconds: 0.0,
        })
    }

    pub fn run(&self, report: &mut JobReport) -> Result<(), Failure> {
        let (folder, converted) = (self.folder(), self.convert()?);
        report.warnings = warnings(&converted);
        let manifest = read_manifest(&folder).ok_or("its manifest cannot be read. Pass --overwrite")?;
        // Only the release that wrote a folder can hold it against every byte of its source.
        let state = (manifest.program != PROGRAM).then(|| self.source_state()).transpose()?;
        let text_key = self.text_key()?;
        let fingerprint = digest(&json!([text_key, self.job.gate, state]));
        let earlier = manifest
            .verification
            .filter(|earlier| earlier.fingerprint == fingerprint && !folder.join(UNVERIFIED).exists());
        report.up_to_date = earlier.is_some() && converted.outcome == Outcome::UpToDate;
        let found = earlier.map_or_else(|| self.verify(&text_key, fingerprint), Ok)?;

        let full: Value = read_document(&self.report_file()).unwrap_or_default();
        report
            .warnings
            .extend(full["warnings"].as_array().into_iter().flatten().filter_map(Value::as_str).map(str::to_owned));
        report.status = if found.passed { JobStatus::Passed } else { JobStatus::Failed };
        (report.message, report.verification) = (found.failures.first().cloned(), Some(found));
        Ok(())
    }

    /// A folder that a batch made, and that nobody has touched, gives way when its source or recipe changes.
    fn convert(&self) -> Result<ConvertReport, Failure> {
        // There is progress only where there is work, and it comes before the first shard.
        let marked = OnceLock::new();
        let show = |progress: Progress| {
            marked.get_or_init(|| self.mark_unverified());
            self.show("converting", progress.done_bytes, progress.total_bytes);
        };
        self.show("checking", 0, 1);
        let converted = match convert(&self.conversion(self.options.overwrite), &show) {
            Err(narrowcast_convert::Error::Execute(narrowcast_execute::Error::Folder { .. })) if self.is_ours() => {
                self.check_untouched()?;
                convert(&self.conversion(true), &show)?
            }
            converted => converted?,
        };
        marked.into_inner().transpose()?;
        Ok(converted)
    }

    /// Until the job has a verdict, its folder says so and it has no report.
    fn mark_unverified(&self) -> Result<(), crate::Error> {
        fs::remove_file(self.report_file()).ok();
        results::replace(
            &self.folder().join(UNVERIFIED),
            "A batch has not yet verified this checkpoint. Do not release it.\n",
        )
    }

    fn is_ours(&self) -> bool {
        self.folder().join(UNVERIFIED).exists()
            || read_manifest(&self.folder()).is_some_and(|manifest| manifest.verification.is_some())
    }

    fn check_untouched(&self) -> Result<(), Failure> {
        let mut options = CheckOptions::new(self.folder());
        options.resources = self.options.resources.clone();
        let problems = if read_manifest(&self.folder()).is_some() { check(&options)?.problems } else { Vec::new() };
        match problems.into_iter().find_map(|problem| problem.file) {
            Some(file) => Err(format!(
                "{}: is not as the batch left it. Pass --overwrite to replace the folder",
                self.folder().join(file).display()
            )
            .into()),
            None => Ok(()),
        }
    }

    fn verify(&self, text_key: &Value, fingerprint: String) -> Result<Verification, Failure> {
        self.mark_unverified()?;
        let show = |stage: Stage| self.show("verifying", stage.done, stage.total);
        let full = verify_reusing(&self.verification(), Some(&self.reference(text_key)?), &show)?;
        results::replace(&self.report_file(), &format!("{:#}\n", json!(full)))?;
        let found = self.summarize(&full, fingerprint);
        record_verification(&self.folder(), found.clone(), |card| narrowcast_card::with_fidelity(card, &found))?;
        Ok(found)
    }

    /// The source's side of the verification, saved once for each state of the source and each text.
    fn reference(&self, text_key: &Value) -> Result<PathBuf, Failure> {
        let all = self.output.join(".references").join(&self.job.source_name);
        let current = all.join(self.source_state()?);
        let file = current.join(format!("{}.safetensors", digest(text_key)));
        if !current.exists() {
            // Those of the source's earlier states can never be used again.
            fs::remove_dir_all(&all).ok();
            fs::create_dir_all(&current).map_err(narrowcast_execute::Error::writing(&current))?;
        }
        if !file.exists() {
            let mut options = ReferenceOptions::new(&self.job.source, &file);
            (options.text, options.resources) = (self.verification().text, self.options.resources.clone());
            reference(&options, &|stage| self.show("running the source", stage.done, stage.total))?;
        }
        Ok(file)
    }

    /// Changes with any of the source's files. Unlike the time of writing, that of the last change cannot be set back.
    fn source_state(&self) -> Result<String, Failure> {
        let source = Source::open(&self.job.source)?;
        let on_disk = |file| {
            source.root.join(file).metadata().ok().map(|file| (file.len(), file.ino(), file.ctime(), file.ctime_nsec()))
        };
        let state = |file| json!([file, source.known_hash(file).map_or_else(|| json!(on_disk(file)), Value::from)]);
        Ok(digest(&source.files().keys().map(String::as_str).map(state).collect()))
    }

    fn report_file(&self) -> PathBuf {
        self.output.join("reports").join(format!("{}.json", self.job.name))
    }

    fn text_key(&self) -> Result<Value, Failure> {
        let gate = &self.job.gate;
        let hash = |text: &PathBuf| hash_file(text).map_err(narrowcast_checkpoint::Error::reading(text));
        Ok(json!([PROGRAM, gate.text.as_ref().map(hash).transpose()?, gate.sequences, gate.length]))
    }

    /// A checkpoint is published, so no local path goes into it.
    fn summarize(&self, full: &VerifyReport, fingerprint: String) -> Verification {
        let (mut found, finite) = (Verification::default(), |figure: f64| figure.is_finite().then_some(figure));
        found.failures = full.failures.iter().map(|failure| failure.message.clone()).collect();
        let file = self.job.gate.text.as_ref().and_then(|text| text.file_name());
        found.text = file.map_or_else(|| full.text.name.clone(), |name| name.display().to_string());
        (found.passed, found.tokens, found.activations) = (full.passed, full.text.tokens, full.activations.is_some());
        [found.mean_kl, found.kl_standard_error, found.perplexity, found.source_perplexity] =
            [full.mean_kl, full.kl_standard_error, full.perplexity, full.source_perplexity].map(finite);
        (found.top1, found.max_kl, found.min_top1, found.fingerprint) =
            (full.top1, full.limits.max_kl, full.limits.min_top1, fingerprint);
        found
    }

    fn folder(&self) -> PathBuf {
        self.output.join(&self.job.name)
    }

    fn conversion(&self, overwrite: bool) -> ConvertOptions {
        let mut options = ConvertOptions::new(&self.job.source, self.folder(), self.job.recipe.clone());
        (options.overwrite, options.resources) = (overwrite, self.options.resources.clone());
        options
    }

    fn verification(&self) -> VerifyOptions {
        let (gate, mut options) = (&self.job.gate, VerifyOptions::new(&self.job.source, self.folder()));
        (options.text.file, options.text.sequences, options.text.length) =
            (gate.text.clone(), gate.sequences, gate.length);
        (options.max_kl, options.min_top1, options.max_tensor_error) =
            (gate.max_kl, gate.min_top1, gate.max_tensor_error);
        (options.activations, options.resources) = (gate.activations == Some(true), self.options.resources.clone());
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
        Status::Misreads => Some(format!(
            "DO NOT LOAD THIS WITH {}: it answers wrongly, because {}",
            verdict.engine,
            verdict.reasons.join("; ")
        )),
        Status::Caveat | Status::Unverified => Some(format!("{}: {}", verdict.engine, verdict.reasons.join("; "))),
        _ => None,
    });
    // The job's own status says how it fares at today's gate.
    let own =
        report.warnings.iter().filter(|warning| !warning.starts_with(&format!("{} FAILED", report.output))).cloned();
    own.chain(fallbacks).chain(engines).collect()
}

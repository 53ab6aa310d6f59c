//! Whole jobs on made-up models: on both devices.

use std::fs;
use std::path::{Path, PathBuf};

use narrowcast_arch::samples;
use narrowcast_checkpoint::TensorFile;
use narrowcast_plan::{Recipe, Scheme};
use serde_json::Value;
use tempfile::TempDir;

use super::DeviceCheck;
use super::synthetic::{TextShape, Weights, write_model, write_tokens};
use crate::convert::{ConvertOptions, convert};
use crate::verify::{LogitsOptions, VerifyOptions, logits, verify_reusing};
use crate::{Device, Error, Resources};

const LOGITS_TEXT: TextShape = TextShape { sequences: 2, length: 40 };
const CALIBRATION_TEXT: TextShape = TextShape { sequences: 8, length: 128 };

/// As many sequences as a calibration holds out.
const HELD_OUT_SEQUENCES: usize = 8;

/// The largest difference between the devices in any logit.
const MAX_LOGIT_GAP: f64 = 1e-3;
/// The largest relative difference in mean KL when both devices verify one checkpoint.
const MAX_VERIFIED_KL_GAP: f64 = 1e-3;
/// The same when each device calibrates a checkpoint of its own.
const MAX_CALIBRATED_KL_GAP: f64 = 0.05;

/// A temporary folder for the trials' files, and the device that is on trial.
pub(super) struct Trials<'a> {
    folder: TempDir,
    resources: &'a Resources,
}

impl<'a> Trials<'a> {
    pub fn new(resources: &'a Resources) -> Result<Self, Error> {
        let parent = resources.scratch.clone().unwrap_or_else(std::env::temp_dir);
        fs::create_dir_all(&parent).map_err(unwritable)?;
        let folder = tempfile::Builder::new().prefix("narrowcast-").tempdir_in(parent).map_err(unwritable)?;
        Ok(Self { folder, resources })
    }

    pub fn against_the_cpu(&self) -> Result<Vec<DeviceCheck>, Error> {
        let on_cpu = Resources { device: Device::Cpu, ..self.resources.clone() };
        let mut checks = self.compare_logits(&on_cpu)?;
        checks.extend(self.compare_calibrations(&on_cpu)?);
        Ok(checks)
    }

    /// Runs a small model of each family on both devices.
    fn compare_logits(&self, on_cpu: &Resources) -> Result<Vec<DeviceCheck>, Error> {
        let text = self.tokens("text.jsonl", LOGITS_TEXT)?;
        let mut checks = Vec::new();
        for config in samples::small_families() {
            let family = config["model_type"].as_str().unwrap_or_default();
            let model = self.model(family, &config, Weights::Noise)?;
            let cpu_logits = self.logits(&model, &text, on_cpu)?;
            let gpu_logits = self.logits(&model, &text, self.resources)?;
            let gaps = cpu_logits.into_iter().zip(gpu_logits).map(|(cpu, gpu)| f64::from(cpu - gpu).abs());
            // `total_cmp` ranks a NaN above every number, where `f64::max` would drop it.
            let largest_gap = gaps.max_by(f64::total_cmp).unwrap_or(f64::NAN);
            checks.push(DeviceCheck::new(format!("logits of a small {family}"), largest_gap, MAX_LOGIT_GAP));
        }
        Ok(checks)
    }

    /// Calibrates and verifies on the CPU, and then moves each of the two jobs to the GPU in turn.
    fn compare_calibrations(&self, on_cpu: &Resources) -> Result<[DeviceCheck; 2], Error> {
        let on_gpu = self.resources;
        let model = self.model("mixture", &samples::small_mixture(), Weights::Noise)?;
        let text = self.tokens("other.jsonl", CALIBRATION_TEXT)?;
        let cpu_output = self.calibrate(&model, "out0", on_cpu)?;
        let gpu_output = self.calibrate(&model, "out1", on_gpu)?;

        let expected = mean_kl(&model, &cpu_output, &text, on_cpu)?;
        let verified_on_gpu = mean_kl(&model, &cpu_output, &text, on_gpu)?;
        let calibrated_on_gpu = mean_kl(&model, &gpu_output, &text, on_cpu)?;
        let relative_gap = |found: f64| (found / expected - 1.0).abs();
        Ok([
            DeviceCheck::new("mean KL, as verified", relative_gap(verified_on_gpu), MAX_VERIFIED_KL_GAP),
            DeviceCheck::new("mean KL, as calibrated", relative_gap(calibrated_on_gpu), MAX_CALIBRATED_KL_GAP),
        ])
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn model(&self, name: &str, config: &Value, weights: Weights) -> Result<PathBuf, Error> {
        let folder = self.path(name);
        write_model(&folder, config, weights).map_err(unwritable)?;
        Ok(folder)
    }

    /// The length of the name is the seed, so that the texts differ.
    fn tokens(&self, name: &str, shape: TextShape) -> Result<PathBuf, Error> {
        let file = self.path(name);
        write_tokens(&file, name.len(), shape).map_err(unwritable)?;
        Ok(file)
    }

    /// The logits of a text of the shape [`LOGITS_TEXT`], one sequence after another.
    fn logits(&self, model: &Path, text: &Path, resources: &Resources) -> Result<Vec<f32>, Error> {
        let mut options = LogitsOptions::new(model, self.path("logits.safetensors"));
        options.text.file = Some(text.to_owned());
        options.resources = resources.clone();
        logits(&options, &|_| {})?;

        let file = TensorFile::open(&options.output)?;
        let mut values = Vec::new();
        for sequence in 0..LOGITS_TEXT.sequences {
            let tensor = &file.tensors[&format!("logits.{sequence}")];
            let bytes = file.read(tensor, 0, tensor.span.len)?;
            values.extend(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes));
        }
        Ok(values)
    }

    /// Gives the output's folder.
    fn calibrate(&self, model: &Path, output: &str, resources: &Resources) -> Result<PathBuf, Error> {
        let options = self.calibration(model, output, CALIBRATION_TEXT, resources)?;
        convert(&options, &|_| {})?;
        Ok(options.output)
    }

    /// A conversion to MXFP4 with GPTQ.
    pub fn calibration(
        &self,
        model: &Path,
        output: &str,
        text: TextShape,
        resources: &Resources,
    ) -> Result<ConvertOptions, Error> {
        let with_held_out = TextShape { sequences: text.sequences + HELD_OUT_SEQUENCES.min(text.sequences), ..text };
        let mut recipe = Recipe::default();
        recipe.scheme = Some(Scheme::Mxfp4);
        recipe.sequences = Some(text.sequences);
        recipe.calibration = Some(self.tokens("calibration.jsonl", with_held_out)?);
        let mut options = ConvertOptions::new(model, self.path(output), recipe);
        options.resources = resources.clone();
        Ok(options)
    }
}

fn mean_kl(source: &Path, candidate: &Path, text: &Path, resources: &Resources) -> Result<f64, Error> {
    let mut options = VerifyOptions::new(source, candidate);
    options.text.file = Some(text.to_owned());
    options.resources = resources.clone();
    // Rounding an input turns a difference in its last bit into a whole step.
    options.activations = false;
    Ok(verify_reusing(&options, None, &|_| {})?.mean_kl)
}

fn unwritable(cause: std::io::Error) -> Error {
    Error::output(format!("cannot write the trial's model: {cause}. Name another folder with --scratch"))
}

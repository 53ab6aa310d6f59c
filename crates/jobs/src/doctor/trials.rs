//! Whole jobs on made-up models: on both devices, or against the clock.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Instant;

use crate::convert::{ConvertOptions, Progress, convert};
use crate::verify::{LogitsOptions, VerifyOptions, logits, verify_reusing};
use crate::{Device, Resources};
use narrowcast_arch::samples;
use narrowcast_checkpoint::TensorFile;
use narrowcast_plan::{Recipe, Scheme};
use serde_json::Value;

use crate::Error;
use crate::doctor::synthetic::{write_model, write_tokens};
use crate::doctor::{BenchReport, DeviceCheck};

pub(crate) struct Trials<'a> {
    pub folder: &'a Path,
    pub resources: &'a Resources,
}

impl Trials<'_> {
    pub fn against_the_cpu(&self) -> Result<Vec<DeviceCheck>, Error> {
        let mut on_cpu = self.resources.clone();
        let mut checks = Vec::new();
        on_cpu.device = Device::Cpu;
        let devices = [&on_cpu, self.resources];
        let text = self.tokens("text.jsonl", [2, 40])?;
        for config in samples::small_families() {
            let family = config["model_type"].as_str().unwrap_or_default();
            let model = self.model(family, &config)?;
            let [expected, found] = devices.map(|resources| self.logits(&model, &text, resources));
            let gaps = expected?.into_iter().zip(found?).map(|(expected, found)| f64::from(expected - found).abs());
            checks.push(DeviceCheck::new(format!("logits of a small {family}"), gaps.fold(0.0, f64::max), 1e-3));
        }

        let model = self.model("mixture", &samples::small_mixture())?;
        let text = self.tokens("other.jsonl", [8, 128])?;
        let mean_kl = |candidate: &Path, resources: &Resources| {
            let mut options = VerifyOptions::new(&model, candidate);
            options.text.file = Some(text.clone());
            options.resources = resources.clone();
            // Rounding an input turns a difference in its last bit into a whole step.
            options.activations = false;
            verify_reusing(&options, None, &|_| {}).map(|report| report.mean_kl)
        };
        let [by_cpu, by_gpu] =
            [0, 1].map(|side| self.calibrate(&model, &format!("out{side}"), [8, 128], devices[side], &|_| {}));
        let by_cpu = by_cpu?;
        let by_gpu = by_gpu?;
        let expected = mean_kl(&by_cpu, &on_cpu)?;
        checks.push(DeviceCheck::new(
            "mean KL, as verified",
            (mean_kl(&by_cpu, self.resources)? / expected - 1.0).abs(),
            1e-3,
        ));
        checks.push(DeviceCheck::new(
            "mean KL, as calibrated",
            (mean_kl(&by_gpu, &on_cpu)? / expected - 1.0).abs(),
            0.05,
        ));
        Ok(checks)
    }

    pub fn bench(&self, shape: &str, config: &Value, [sequences, length]: [usize; 2]) -> Result<BenchReport, Error> {
        let model = self.model(shape, config)?;
        let started = OnceLock::new();
        self.calibrate(&model, "timed", [sequences, length], self.resources, &|_| _ = started.set(Instant::now()))?;
        let seconds = started.get().map_or(0.0, |started| started.elapsed().as_secs_f64());
        Ok(BenchReport { shape: shape.to_owned(), tokens: (sequences * length) as u64, seconds })
    }

    fn model(&self, name: &str, config: &Value) -> Result<PathBuf, Error> {
        let folder = self.folder.join(name);
        write_model(&folder, config).map(|()| folder).map_err(unwritable)
    }

    fn tokens(&self, name: &str, shape: [usize; 2]) -> Result<PathBuf, Error> {
        let file = self.folder.join(name);
        write_tokens(&file, name.len(), shape).map(|()| file).map_err(unwritable)
    }

    fn logits(&self, model: &Path, text: &Path, resources: &Resources) -> Result<Vec<f32>, Error> {
        let mut options = LogitsOptions::new(model, self.folder.join("logits.safetensors"));
        options.text.file = Some(text.to_owned());
        options.resources = resources.clone();
        logits(&options, &|_| {})?;
        let read = || {
            let file = TensorFile::open(&options.output)?;
            let parts =
                ["logits.0", "logits.1"].map(|name| file.read(&file.tensors[name], 0, file.tensors[name].span.len));
            parts.into_iter().collect::<Result<Vec<_>, _>>()
        };
        let bytes = read().map_err(narrowcast_fidelity::Error::from)?.concat();
        Ok(bytes.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect())
    }

    fn calibrate(
        &self,
        model: &Path,
        output: &str,
        [sequences, length]: [usize; 2],
        resources: &Resources,
        progress: &(dyn Fn(Progress) + Sync),
    ) -> Result<PathBuf, Error> {
        let mut recipe = Recipe::default();
        recipe.scheme = Some(Scheme::Mxfp4);
        recipe.sequences = Some(sequences);
        recipe.calibration = Some(self.tokens("calibration.jsonl", [sequences + 1, length])?);
        let mut options = ConvertOptions::new(model, self.folder.join(output), recipe);
        options.resources = resources.clone();
        Ok(convert(&options, progress).map(|_| options.output)?)
    }
}

pub(super) fn unwritable(cause: std::io::Error) -> Error {
    Error::output(format!("cannot write the trial's model: {cause}. Name another folder with --scratch"))
}

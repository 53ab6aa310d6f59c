//! Times the calibration of one layer of a published model, or only plans it.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use narrowcast_arch::samples;
use serde_json::Value;

use super::synthetic::{TextShape, Weights};
use super::trials::Trials;
use super::{BenchReport, DoctorOptions, DoctorReport, PhaseReport};
use crate::Error;
use crate::convert::{PhaseClock, convert};

/// The size that the manual recommends for a large model.
const DEFAULT_TEXT: TextShape = TextShape { sequences: 512, length: 2048 };
const MAX_TOKENS: usize = 1 << 21;

/// One layer, and the text to calibrate it on.
pub(super) struct Benchmark {
    name: &'static str,
    config: Value,
    text: TextShape,
}

impl Benchmark {
    pub fn requested(options: &DoctorOptions) -> Result<Option<Self>, Error> {
        if options.gpu.is_some() && !options.dry_run || options.dry_run && options.bench.is_none() {
            return Err(Error::options("--gpu goes with --dry-run, and that with --bench. Add what is missing"));
        }
        let Some(wanted) = &options.bench else { return Ok(None) };
        let text = TextShape {
            sequences: options.sequences.unwrap_or(DEFAULT_TEXT.sequences),
            length: options.length.unwrap_or(DEFAULT_TEXT.length),
        };
        if !(1..=MAX_TOKENS).contains(&text.sequences.saturating_mul(text.length)) {
            return Err(Error::options(format!("--sequences times --length is not from 1 to {MAX_TOKENS}")));
        }
        let known = samples::benchmarks();
        let names = known.each_ref().map(|(name, _)| *name).join(", ");
        match known.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted)) {
            Some((name, config)) => Ok(Some(Self { name, config, text })),
            None => Err(Error::options(format!("--bench {wanted:?} is not one of {names}"))),
        }
    }

    pub fn add_to(&self, report: &mut DoctorReport, options: &DoctorOptions) -> Result<(), Error> {
        let trials = Trials::new(&options.resources)?;
        let model =
            trials.model(self.name, &self.config, if options.dry_run { Weights::Holes } else { Weights::Noise })?;
        let clock = Arc::new(PhaseClock::default());
        let mut conversion = trials.calibration(&model, "timed", self.text, &options.resources)?;
        conversion.recipe.full_precision = Some(options.full_precision);
        conversion.dry_run = options.dry_run;
        conversion.planned_gpu = options.gpu.clone();
        conversion.clock = Some(clock.clone());

        // The time starts at the first report of progress, which comes after the planning.
        let started = OnceLock::new();
        let converted = convert(&conversion, &|_| {
            started.get_or_init(Instant::now);
        })?;
        let memory = converted.calibration_memory.expect("the conversion calibrates");
        let phases = clock.totals().into_iter().map(|(phase, (seconds, activity))| PhaseReport {
            name: phase.name().to_owned(),
            seconds,
            launches: activity.launches,
            waits: activity.waits,
            bytes_to_device: activity.bytes_to_device,
            bytes_to_host: activity.bytes_to_host,
        });
        report.bench = Some(BenchReport {
            shape: self.name.to_owned(),
            tokens: (self.text.sequences * self.text.length) as u64,
            seconds: started.get().map_or(0.0, |start| start.elapsed().as_secs_f64()),
            dry_run: options.dry_run,
            memory,
            phases: phases.collect(),
        });
        report.device = converted.device;
        report.device_bytes = Some(memory.device_bytes);
        report.host_bytes = Some(converted.memory_bytes);
        report.scratch_bytes = Some(converted.scratch_bytes);
        Ok(())
    }
}

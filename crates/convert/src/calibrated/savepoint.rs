//! What a killed calibration continues from: a line of JSON, then the activations.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;

use narrowcast_calibrate::{Calibration, Findings};
use narrowcast_compute::Backend;
use narrowcast_execute::Job;
use narrowcast_weights::Stash;
use serde::{Deserialize, Serialize};

use crate::Error;

const NAME: &str = "savepoint";

#[derive(Serialize, Deserialize)]
pub(super) struct Contents {
    pub findings: Findings,
    pub stashed: BTreeSet<String>,
}

pub(super) struct Savepoint {
    pub contents: Contents,
    path: PathBuf,
    activations: BufReader<File>,
}

impl Savepoint {
    /// Replaces the last one, once it is whole and on the disk.
    pub fn write<B: Backend>(job: &Job, calibration: &Calibration<B>, stash: &Stash) -> Result<(), Error> {
        let contents = Contents { findings: calibration.findings.clone(), stashed: stash.sync()? };
        job.write_state(NAME, |write| {
            write((serde_json::to_string(&contents).expect("it has string keys") + "\n").as_bytes())?;
            calibration.save(|bytes| Ok::<_, Error>(write(bytes)?))
        })
    }

    /// `None` if there is none that can be read.
    pub fn open(job: &Job) -> Option<Self> {
        let (path, mut line) = (job.state(NAME), String::new());
        let mut activations = BufReader::new(File::open(&path).ok()?);
        activations.read_line(&mut line).ok()?;
        Some(Self { contents: serde_json::from_str(&line).ok()?, path, activations })
    }

    pub fn restore<B: Backend>(mut self, calibration: &mut Calibration<B>) -> Result<(), Error> {
        let damaged = |cause| narrowcast_execute::Error::Folder {
            path: self.path.clone(),
            problem: format!("cannot be read: {cause}. Delete it, and the calibration starts again"),
        };
        calibration.restore(|bytes| Ok(self.activations.read_exact(bytes).map_err(damaged)?))
    }
}

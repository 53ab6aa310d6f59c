//! What a killed calibration continues from: a line of JSON, the activations, and a digest of both.

use std::collections::BTreeMap;
use std::fs::File;
use std::hash::Hasher;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::PathBuf;

use narrowcast_calibrate::{Calibration, Findings};
use narrowcast_compute::Backend;
use narrowcast_weights::{Stash, digest_of};
use narrowcast_writer::Job;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use crate::Error;

const NAME: &str = "savepoint";
const DIGEST_BYTES: usize = size_of::<u64>();

#[derive(Serialize, Deserialize)]
pub(super) struct SavedState {
    pub findings: Findings,
    /// The digest of each tensor that waits for its shard.
    pub stashed: BTreeMap<String, u64>,
    /// Whether it is of the plain rounding that takes a rejected calibration's place.
    pub was_rejected: bool,
}

pub(super) struct Savepoint {
    pub contents: SavedState,
    path: PathBuf,
    activations: BufReader<File>,
}

impl Savepoint {
    /// Replaces the last one, once it is whole and on the disk.
    pub fn write<B: Backend>(
        job: &Job,
        calibration: &Calibration<B>,
        stash: &Stash,
        was_rejected: bool,
    ) -> Result<(), Error> {
        let contents = SavedState { findings: calibration.findings.clone(), stashed: stash.sync()?, was_rejected };
        job.write_state(NAME, |write| {
            let mut digest = XxHash3_64::new();
            let mut write_digested = |bytes: &[u8]| {
                digest.write(bytes);
                Ok::<_, Error>(write(bytes)?)
            };
            let line = serde_json::to_string(&contents).expect("it has string keys") + "\n";
            write_digested(line.as_bytes())?;
            calibration.save(write_digested)?;
            Ok(write(&digest.finish().to_le_bytes())?)
        })
    }

    /// `None` if there is none, or it is damaged.
    pub fn open(job: &Job) -> Option<Self> {
        let path = job.state(NAME);
        let mut file = File::open(&path).ok()?;
        if !has_its_digest(&mut file).ok()? {
            return None;
        }
        let mut activations = BufReader::new(file);
        let mut line = String::new();
        activations.read_line(&mut line).ok()?;
        Some(Self { contents: serde_json::from_str(&line).ok()?, path, activations })
    }

    pub fn restore<B: Backend>(mut self, calibration: &mut Calibration<B>) -> Result<(), Error> {
        let damaged = |cause| narrowcast_writer::Error::Folder {
            path: self.path.clone(),
            problem: format!("cannot be read: {cause}. Delete it, and the calibration starts again"),
        };
        calibration.restore(|bytes| Ok(self.activations.read_exact(bytes).map_err(damaged)?))
    }
}

/// Reads the whole file, and goes back to its start.
fn has_its_digest(file: &mut File) -> io::Result<bool> {
    let content_bytes = file.metadata()?.len().saturating_sub(DIGEST_BYTES as u64);
    let found = digest_of(file.take(content_bytes))?;
    let mut recorded = [0; DIGEST_BYTES];
    file.read_exact(&mut recorded)?;
    file.rewind()?;
    Ok(found == u64::from_le_bytes(recorded))
}

//! The file that keeps a search's measurements, so that another budget needs no run of the model.

use std::fs::File;
use std::io::{ErrorKind as IoErrorKind, Read};
use std::path::PathBuf;

use narrowcast_checkpoint::{AtomicFile, Error as FileError, folder_of, json};
use narrowcast_search::{Group, Sensitivity};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::SearchOptions;
use super::recipe_file::{check_writable, unwritable};
use crate::Error;

const VERSION: u32 = 1;
/// Hundreds of times what the deepest model's measurements take.
const MAX_BYTES: u64 = 64 << 20;
/// So many digits of the key are in the default name.
const NAMED_DIGITS: usize = 12;

#[derive(Serialize, Deserialize)]
struct Saved {
    version: u32,
    /// Tells one model and text from another.
    key: String,
    #[serde(flatten)]
    sensitivity: Sensitivity,
}

pub(super) struct MeasurementFile {
    pub path: PathBuf,
    key: String,
}

impl MeasurementFile {
    /// The two fingerprints are of the source and of the tokens.
    pub fn new(options: &SearchOptions, fingerprints: [&str; 2]) -> Self {
        let key = hex::encode(Sha256::digest(fingerprints.join(" ")));
        let beside_recipe = || folder_of(&options.output).join(format!("sensitivity-{}.json", &key[..NAMED_DIGITS]));
        Self { path: options.measurements.clone().unwrap_or_else(beside_recipe), key }
    }

    /// `None` if they have yet to be made. It refuses a file that holds anything else, since that would be replaced.
    pub fn read(&self, groups: &[Group]) -> Result<Option<Sensitivity>, Error> {
        let mut bytes = Vec::new();
        match File::open(&self.path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes)) {
            Err(error) if error.kind() == IoErrorKind::NotFound => return check_writable(&self.path).map(|()| None),
            read => read.map_err(FileError::reading(&self.path))?,
        };
        let refusal = |problem: &str| {
            Error::input(self.path.display().to_string(), format!("{problem}. Name another file for --measurements"))
        };
        let saved: Saved = json::parse(&bytes).map_err(|_| refusal("does not hold the measurements of a search"))?;
        if saved.version != VERSION {
            return Err(refusal(&format!("has version {}, and this release reads version {VERSION}", saved.version)));
        }
        if saved.key != self.key {
            return Err(refusal("was measured on another model or other tokens"));
        }
        Ok(Some(saved.sensitivity).filter(|sensitivity| sensitivity.covers(groups)))
    }

    pub fn write(&self, sensitivity: &Sensitivity) -> Result<(), Error> {
        let saved = Saved { version: VERSION, key: self.key.clone(), sensitivity: sensitivity.clone() };
        let text = serde_json::to_string_pretty(&saved).expect("its keys are strings");
        AtomicFile::write(&self.path, (text + "\n").as_bytes()).map_err(unwritable(&self.path))
    }
}

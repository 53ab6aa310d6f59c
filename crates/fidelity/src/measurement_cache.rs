//! Keeps what a comparison has measured, so that another limit is judged without running the models again.

use std::fs;
use std::path::PathBuf;

use narrowcast_checkpoint::AtomicFile;
use narrowcast_compute::Backend;
use sha2::{Digest, Sha256};

use crate::measure::{Measurements, measure, measure_tensors};
use crate::{Comparison, Error, Session};

const CHECKSUM_BYTES: usize = 32;

/// One file, which is private to the release that writes it.
pub struct MeasurementCache {
    /// Its path.
    pub file: PathBuf,
    /// Changes with the program, with each model and with how it is served. The tokens are accounted for here.
    pub key: String,
}

/// The limit that the tensors were held to, and all that was found.
type Content = (Option<f64>, Measurements);

impl MeasurementCache {
    /// Also says whether the models' run was spared.
    pub(crate) fn recall_or_measure<B: Backend>(
        &self,
        comparison: &Comparison,
        backend: &B,
        session: &Session,
    ) -> Result<(Measurements, bool), Error> {
        let limit = comparison.thresholds.max_tensor_error;
        let recalled = self.read(session);
        let was_recalled = recalled.is_some();
        let measurements = match recalled {
            Some((earlier_limit, measurements)) if earlier_limit == limit => return Ok((measurements, true)),
            Some((_, measurements)) => Measurements { tensors: measure_tensors(comparison, session)?, ..measurements },
            None => measure(comparison, backend, session)?,
        };
        for runnable in comparison.models.into_iter().flatten().chain(comparison.base) {
            runnable.model.checkpoint.store.check_unchanged()?;
        }
        let content = (limit, measurements);
        self.write(&content, session)?;
        Ok((content.1, was_recalled))
    }

    /// `None` if the file is absent, damaged or of another comparison.
    fn read(&self, session: &Session) -> Option<Content> {
        let bytes = fs::read(&self.file).ok()?;
        let (encoded, checksum) = bytes.split_last_chunk()?;
        (*checksum == self.checksum(encoded, session)).then(|| postcard::from_bytes(encoded).ok())?
    }

    fn write(&self, content: &Content, session: &Session) -> Result<(), Error> {
        let mut bytes = postcard::to_stdvec(content).expect("measurements are plain data");
        bytes.extend(self.checksum(&bytes, session));
        AtomicFile::write(&self.file, &bytes).map_err(|cause| Error::Output {
            file: self.file.display().to_string(),
            problem: format!("cannot be written: {cause}. Free some space or fix the permissions"),
        })
    }

    fn checksum(&self, encoded: &[u8], session: &Session) -> [u8; CHECKSUM_BYTES] {
        let mut hasher = Sha256::new_with_prefix(&self.key);
        for ids in &session.sequences {
            hasher.update(ids.len().to_le_bytes());
            hasher.update(bytemuck::cast_slice(ids));
        }
        hasher.chain_update(encoded).finalize().into()
    }
}

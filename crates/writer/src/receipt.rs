//! What an unfinished conversion remembers of each shard that it has written.

use narrowcast_checkpoint::Stamp;
use serde::{Deserialize, Serialize};

use crate::{FileRecord, TensorRecord};

/// Proof that one shard is whole.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Receipt {
    pub file: FileRecord,
    pub tensors: Vec<TensorRecord>,
    /// The shard's stamp when this run wrote or hashed it. No later run trusts a stamp, since a disk can corrupt a
    /// file without changing its times.
    #[serde(skip)]
    pub stamp: Option<Stamp>,
    /// The digest of the conversion's identity, since parts that start at once cannot all see each other's.
    pub conversion: String,
}

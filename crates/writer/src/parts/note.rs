//! What a part leaves in the working state when it is done.

use serde::{Deserialize, Serialize};

use super::Part;
use crate::closing::Closing;
use crate::folder::Folder;
use crate::identity::Identity;
use crate::receipt::Receipt;

/// All that finishing needs to know of one part.
#[derive(Serialize, Deserialize)]
pub(crate) struct Note {
    pub identity: Identity,
    /// A digest of the modification times that the part saw on the source's shards.
    pub source_times: String,
    pub receipts: Vec<Receipt>,
    /// Only part 0 has one. With it, finishing needs no source.
    pub closing: Option<Closing>,
}

/// The parts that have left a note in a folder.
pub(super) fn finished_parts(folder: &Folder) -> Vec<Part> {
    folder.state_entries().iter().filter_map(|name| Part::of_note(name)).collect()
}

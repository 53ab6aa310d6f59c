//! The names that have a meaning in an output folder.

use narrowcast_checkpoint::{CONFIG, GROUPED, UNVERIFIED};

/// Holds receipts and partial files until the conversion has finished.
pub(crate) const STATE: &str = ".narrowcast";
/// Holds a folder's replacement, if that cannot be built beside it.
pub(crate) const INNER_CANDIDATE: &str = ".narrowcast-new";
/// Says which conversion the working state belongs to.
pub(crate) const IDENTITY: &str = ".narrowcast/run.json";
/// The names of the files that an unfinished conversion may have written.
pub(crate) const PLANNED_FILES: &str = ".narrowcast/files.json";
/// A folder with one of these opens as a checkpoint, so they are written last and removed first.
pub(crate) const CONFIG_FILES: [&str; 2] = [CONFIG, GROUPED];
/// What a file system or a file manager puts in any folder, and what a run keeps there meanwhile.
pub(super) const IGNORED: [&str; 5] = [STATE, INNER_CANDIDATE, UNVERIFIED, "lost+found", ".DS_Store"];
/// Follows the name of a shard in the name of its receipt.
pub(crate) const RECEIPT_SUFFIX: &str = ".receipt";

pub(crate) fn state_name(name: &str) -> String {
    format!("{STATE}/{name}")
}

pub(crate) fn receipt_name(shard: &str) -> String {
    state_name(&format!("{shard}{RECEIPT_SUFFIX}"))
}

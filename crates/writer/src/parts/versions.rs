//! Checks that the parts in one folder read one version of their source, which may have been saved again between them.

use narrowcast_plan::Plan;
use sha2::{Digest, Sha256};

use super::note::{Note, finished_parts};
use crate::Error;
use crate::folder::Folder;
use crate::identity::Identity;
use crate::shard::source_digest;

/// A digest of when each source shard was written. Copies on other machines may agree on it, unlike on an inode.
pub(crate) fn source_times(plan: &Plan) -> Result<String, Error> {
    let store = plan.model.checkpoint.store;
    let mut times = Sha256::new();
    for shard in plan.model.checkpoint.shards.iter().filter(|shard| store.known_hash(&shard.file).is_none()) {
        let written = store.open(&shard.file)?.metadata().and_then(|file| file.modified());
        times.update(format!("{:?}", written.map_err(store.reading(&shard.file))?));
    }
    Ok(hex::encode(times.finalize()))
}

/// A finished part that saw other times is checked against every byte of this run's source that it covers. One that is
/// still running notices a change by itself.
pub(crate) fn check_other_parts(plan: &Plan, folder: &Folder, identity: &Identity, times: &str) -> Result<(), Error> {
    for part in finished_parts(folder) {
        let Some(note) = folder.read_checked::<Note>(&part.note_name()) else { continue };
        if note.source_times == times || note.identity.digest() != identity.digest() {
            continue;
        }
        for receipt in note.receipts {
            let Some(shard) = plan.shards.iter().find(|shard| shard.file == receipt.file.name) else { continue };
            if receipt.file.source_digest != Some(source_digest(plan, shard)?) {
                let problem = format!(
                    "part {part} is of another version of the source. Run every part again, in an empty folder"
                );
                return Err(Error::folder(&folder.path, problem));
            }
        }
    }
    Ok(())
}

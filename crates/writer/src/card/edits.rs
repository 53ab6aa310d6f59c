//! What a publisher has changed in a card since it was generated.

use std::fs::File;

use narrowcast_checkpoint::{CARD, read_range};
use serde_json::{Map, Value};

use super::{Card, CardRecord};
use crate::folder::Folder;
use crate::{Error, FileRecord, Manifest};

/// The Hub shows no card of even a tenth of this size.
const MAX_CARD_BYTES: u64 = 64 << 20;

fn read_bytes(folder: &Folder) -> Result<Vec<u8>, Error> {
    let path = folder.path.join(CARD);
    if folder.stamp(CARD).is_none_or(|stamp| stamp.bytes > MAX_CARD_BYTES) {
        return Err(Error::folder(
            &path,
            format!("is missing, or over the limit of {MAX_CARD_BYTES} bytes. Restore it"),
        ));
    }
    let bytes = File::open(&path).and_then(|file| read_range(&file, 0..MAX_CARD_BYTES));
    Ok(bytes.map_err(narrowcast_checkpoint::Error::reading(&path))?)
}

pub(crate) fn read_card(folder: &Folder) -> Result<Card, Error> {
    Ok(Card::parse(&read_bytes(folder)?))
}

/// The manifest's files, with the card as it is now if its marked section is as it was written.
pub(crate) fn files_with_edited_card(folder: &Folder, manifest: &Manifest) -> Vec<FileRecord> {
    let mut files = manifest.files.clone();
    if let Some(record) = &manifest.card
        && let Some(listed) = files.iter_mut().find(|file| file.name == CARD)
        && let Ok(bytes) = read_bytes(folder)
        && Card::parse(&bytes).section_digest() == record.section_digest
    {
        *listed = FileRecord::of_text(CARD, &bytes);
    }
    files
}

/// Gives `card` the edits in the card of the checkpoint that it is to replace, and says whether that has changed it.
pub(crate) fn carry_over(folder: &Folder, manifest: Option<&Manifest>, card: &mut Card) -> Result<bool, Error> {
    let Some(generated) = manifest.and_then(|found| found.card.as_ref()).filter(|_| folder.has(CARD)) else {
        return Ok(false);
    };
    let unedited = card.clone();
    merge(generated, read_card(folder)?, card);
    Ok(*card != unedited)
}

fn merge(generated: &CardRecord, edited: Card, card: &mut Card) {
    match edited.metadata() {
        Ok(theirs) if theirs == generated.metadata && !edited.front_matter.contains('#') => {}
        Ok(theirs) => {
            let merged = merge_metadata(&generated.metadata, &theirs, card.metadata().unwrap_or_default());
            // Their own text keeps its comments and its order.
            if merged == theirs {
                card.front_matter.clone_from(&edited.front_matter);
            } else {
                card.set_metadata(&merged);
            }
        }
        Err(_) => card.front_matter.clone_from(&edited.front_matter),
    }
    if edited.text_digest() != generated.text_digest {
        card.before = edited.before;
        card.after = edited.after;
    }
}

/// A key that the publisher has set, changed or removed stays so. In a list, that holds for each entry.
fn merge_metadata(
    generated: &Map<String, Value>,
    theirs: &Map<String, Value>,
    mut merged: Map<String, Value>,
) -> Map<String, Value> {
    merged.retain(|key, _| theirs.contains_key(key) || !generated.contains_key(key));
    for (key, value) in theirs.iter().filter(|(key, value)| generated.get(*key) != Some(value)) {
        if let (Some(Value::Array(earlier)), Value::Array(edited), Some(Value::Array(entries))) =
            (generated.get(key), value, merged.get_mut(key))
        {
            entries.retain(|entry| edited.contains(entry) || !earlier.contains(entry));
            let is_added = |entry: &&Value| !earlier.contains(entry) && !entries.contains(entry);
            let added: Vec<_> = edited.iter().filter(is_added).cloned().collect();
            entries.extend(added);
        } else {
            merged.insert(key.clone(), value.clone());
        }
    }
    merged
}

//! The sequences to calibrate on, and those that are held out.

use narrowcast_checkpoint::Store;
use narrowcast_plan::Recipe;
use narrowcast_text::{MAX_SEQUENCES, Reader, Selection};
use narrowcast_writer::CalibrationRecord;
use sha2::{Digest, Sha256};

use crate::Error;

const DEFAULT_SEQUENCES: usize = 128;

pub(super) struct Data {
    pub sequences: Vec<Vec<u32>>,
    pub held_out: Vec<Vec<u32>>,
    pub record: CalibrationRecord,
    pub warnings: Vec<String>,
    /// What reading it may have left resident.
    pub resident_bytes: usize,
}

/// How many sequences are held out beside so many.
fn extra(sequences: usize) -> usize {
    (sequences / 16).clamp(2, 8)
}

impl Data {
    pub fn read(recipe: &Recipe, store: &dyn Store, vocab: usize) -> Result<Self, Error> {
        let asked = Selection::checked(recipe.sequences, recipe.length).map_err(crate::Error::options)?;
        let wanted = asked.sequences.unwrap_or(DEFAULT_SEQUENCES);
        let spare = if recipe.uses_gptq() { extra(wanted) } else { 0 };
        let reader = Reader::new(Some(store)).undated();
        let selection = Selection { sequences: Some(MAX_SEQUENCES.min(wanted + spare)), ..asked };
        let mut sample = recipe
            .calibration
            .as_ref()
            .map_or_else(|| reader.calibration(selection), |file| reader.file(file, selection))?;
        sample.check_ids(vocab)?;

        let found = sample.sequences.len();
        // Where the data has none to spare, the proof takes up to a quarter of it.
        let kept = if found > wanted || spare == 0 {
            wanted.min(found)
        } else {
            found - extra(found).min(found.div_ceil(4)).min(found - 1)
        };
        if asked.sequences.is_some() && kept < wanted {
            sample.warnings.push(format!(
                "{} has {found} sequences, so calibration has {kept} of the {wanted} that were asked for",
                sample.name
            ));
        }
        if spare > 0 && kept == found {
            sample
                .warnings
                .push(format!("{} is one sequence, so none is held out to compare with plain rounding", sample.name));
        }
        let mut hasher = Sha256::new();
        for ids in &sample.sequences {
            [ids.len() as u32].iter().chain(ids).for_each(|number| hasher.update(number.to_le_bytes()));
        }
        let held_out = sample.sequences.split_off(kept);
        let mut record = CalibrationRecord::default();
        record.data = recipe.portable().calibration.map_or(sample.name, |file| file.display().to_string());
        record.fingerprint = hex::encode(hasher.finalize());
        record.sequences = kept as u64;
        record.tokens = tokens_of(&sample.sequences);
        record.cut_records = sample.cut_records as u64;
        record.plain_chats = sample.plain_chats as u64;
        Ok(Self {
            sequences: sample.sequences,
            held_out,
            record,
            warnings: sample.warnings,
            resident_bytes: reader.resident_bytes(),
        })
    }
}

pub(super) fn tokens_of(sequences: &[Vec<u32>]) -> u64 {
    sequences.iter().map(|ids| ids.len() as u64).sum()
}

//! The sequences to calibrate on, and those that are held out.

use narrowcast_checkpoint::Store;
use narrowcast_plan::MixedData;
use narrowcast_text::{MAX_SEQUENCES, Reader, Selection, count_tokens, occurs_in};
use narrowcast_writer::CalibrationRecord;

use super::first_tokens::first_token_sequences;
use crate::data::{DEFAULT_SEQUENCES, calibration_sample, token_fingerprint};
use crate::{ConvertOptions, Error};

/// One sequence is held out for so many that are calibrated on, within the two limits below.
const SEQUENCES_PER_HELD_OUT: usize = 16;
const MIN_HELD_OUT: usize = 2;
const MAX_HELD_OUT: usize = 8;

pub(super) struct Data {
    /// The data's own, and after those the sequences of one token that GPTQ also gets.
    pub sequences: Vec<Vec<u32>>,
    /// The sequences on which GPTQ is compared with plain rounding.
    pub held_out: Vec<Vec<u32>>,
    /// The numbers of their tokens that the calibration data does not have in the same context. The others, such as a
    /// shared system prompt, would flatter it.
    pub counted_held_out: Vec<usize>,
    pub record: CalibrationRecord,
    pub warnings: Vec<String>,
    /// What reading it may have left resident.
    pub resident_bytes: usize,
}

impl Data {
    pub fn read(options: &ConvertOptions, store: &dyn Store, vocab: usize) -> Result<Self, Error> {
        let ConvertOptions { recipe, resources, dry_run, .. } = options;
        let asked = Selection::checked(recipe.sequences, recipe.length, recipe.seed, &recipe.columns)
            .map_err(Error::options)?;
        let wanted = asked.sequences.unwrap_or(DEFAULT_SEQUENCES);
        let spare = if recipe.uses_gptq() { held_out_count(wanted) } else { 0 };
        let reader = Reader::new(Some(store)).undated();
        let selection = Selection { sequences: Some(MAX_SEQUENCES.min(wanted + spare)), ..asked.clone() };
        let open = |source: MixedData| Ok((crate::data::open(&source.data, resources)?, source.weight));
        let sources = recipe.data().into_iter().map(open).collect::<Result<Vec<_>, Error>>()?;
        let mut sample = calibration_sample(&reader, &sources, &selection, vocab)?;

        let found = sample.sequences.len();
        let kept = if found > wanted || spare == 0 { wanted.min(found) } else { found - held_out_among(found) };
        if asked.sequences.is_some() && kept < wanted {
            sample.warnings.push(format!(
                "{} has {found} sequences, so calibration has {kept} of the {wanted} that were asked for",
                sample.name
            ));
        }
        if spare > 0 && kept == found {
            let name = &sample.name;
            sample.warnings.push(format!("{name} is one sequence, so none is held out to compare with plain rounding"));
        }

        let fingerprint = token_fingerprint(&sample.sequences);
        let held_out = sample.sequences.split_off(kept);
        let is_repeat = occurs_in(&held_out, &sample.sequences);
        let counted_held_out: Vec<_> = (0..is_repeat.len()).filter(|&token| !is_repeat[token]).collect();
        if counted_held_out.is_empty() && !held_out.is_empty() {
            let name = &sample.name;
            sample
                .warnings
                .push(format!("what {name} holds out repeats the rest, so nothing is compared with plain rounding"));
        }
        let mut record = CalibrationRecord::default();
        let names = Vec::from_iter(recipe.portable().data().iter().map(|source| source.data.display().to_string()));
        record.data = if names.is_empty() { sample.name } else { names.join(" and ") };
        for (data, _) in sources.iter().filter(|_| !dry_run) {
            record.files.extend(crate::data::hashes(data, &resources.stop)?);
        }
        record.fingerprint = fingerprint;
        record.sequences = kept as u64;
        record.tokens = count_tokens(&sample.sequences);
        record.cut_records = sample.cut_records as u64;
        record.empty_records = sample.empty_records as u64;
        record.plain_chats = sample.plain_chats as u64;
        if recipe.uses_gptq() {
            sample.sequences.extend(first_token_sequences(&sample.sequences));
        }
        Ok(Self {
            sequences: sample.sequences,
            held_out,
            counted_held_out,
            record,
            warnings: sample.warnings,
            resident_bytes: reader.resident_bytes(),
        })
    }

    /// The sequences that come from the data as they are.
    pub fn own_sequences(&self) -> &[Vec<u32>] {
        &self.sequences[..self.record.sequences as usize]
    }
}

/// How many sequences are held out beside so many that are calibrated on.
fn held_out_count(sequences: usize) -> usize {
    (sequences / SEQUENCES_PER_HELD_OUT).clamp(MIN_HELD_OUT, MAX_HELD_OUT)
}

/// How many are held out where the data has none to spare: up to a quarter of it, and never all.
fn held_out_among(found: usize) -> usize {
    held_out_count(found).min(found.div_ceil(4)).min(found - 1)
}

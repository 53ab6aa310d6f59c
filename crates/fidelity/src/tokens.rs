//! Chooses the tokens of a comparison.

use std::path::Path;

use narrowcast_text::{Data, Reader, Sample, Selection};

use crate::{Error, Saved};

/// The texts of a comparison: those of `--text`, else the tokens that a file holds, else the built-in text.
/// Every file must cover them.
pub fn choose_tokens(
    files: &[&Saved],
    texts: &[Data],
    selection: &Selection,
    reader: &Reader,
) -> Result<Vec<Sample>, Error> {
    let with_ids = files.iter().map(|saved| saved.content()).find(|(_, ids)| !ids.is_empty());
    let samples = if !texts.is_empty() {
        texts.iter().map(|text| reader.read(text, selection)).collect::<Result<_, _>>()?
    } else if let Some((file, sequences)) = with_ids {
        vec![select(&file.path, sequences, selection)]
    } else if let Some(saved) = files.first() {
        let (file, _) = saved.content();
        return Err(file.fault("has no input_ids. Name its tokens with --text").into());
    } else {
        vec![reader.evaluation(selection)?]
    };
    selection.check_columns(&samples)?;
    for saved in files {
        check_covers(saved, &samples, selection)?;
    }
    Ok(samples)
}

/// Applies `--sequences` and `--length` to the sequences that a file holds.
fn select(path: &Path, sequences: &[Vec<u32>], selection: &Selection) -> Sample {
    let count = sequences.len().min(selection.sequences.unwrap_or(usize::MAX));
    let taken = &sequences[..count];
    let length = selection.length.unwrap_or(usize::MAX);
    Sample {
        name: path.display().to_string(),
        sequences: taken.iter().map(|ids| ids[..ids.len().min(length)].to_vec()).collect(),
        cut_records: taken.iter().filter(|ids| ids.len() > length).count(),
        ..Sample::default()
    }
}

fn check_covers(saved: &Saved, samples: &[Sample], selection: &Selection) -> Result<(), Error> {
    let (file, saved_sequences) = saved.content();
    let sequences = samples.iter().flat_map(|sample| sample.sequences.iter().enumerate().map(move |own| (sample, own)));
    for (number, (sample, (own_number, ids))) in sequences.enumerate() {
        let is_covered = match saved {
            // Without ids, only the number of rows can be checked.
            Saved::Logits(logits) if saved_sequences.is_empty() => {
                let was_cut = selection.length == Some(ids.len());
                logits.lengths.get(number).is_some_and(|&rows| rows == ids.len() || (was_cut && rows > ids.len()))
            }
            _ => saved_sequences.get(number).is_some_and(|saved_ids| saved_ids.starts_with(ids)),
        };
        if !is_covered {
            let problem = format!(
                "does not have the tokens of sequence {own_number} of {}. Give the --text, --sequences, --length and --seed that \
                 it was made with",
                sample.name
            );
            return Err(file.fault(problem).into());
        }
    }
    Ok(())
}

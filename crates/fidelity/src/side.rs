//! One side of a comparison: a checkpoint, or a file that stands in for one.

use std::ops::Range;
use std::path::Path;

use narrowcast_checkpoint::TensorFile;
use narrowcast_codec::Kernels;
use narrowcast_compute::{Backend, Matrix};
use narrowcast_decoder::{Decoder, RunnableModel};
use narrowcast_text::{Reader, Sample, Selection};

use crate::Error;
use crate::files::{Saved, head_digest};
use crate::session::Session;

impl Saved {
    /// The size of its vocabulary.
    pub fn vocab(&self) -> usize {
        match self {
            Self::Logits(logits) => logits.vocab,
            Self::Reference(reference) => reference.vocab,
        }
    }

    /// The file, and the ids that it holds.
    pub fn content(&self) -> (&TensorFile, &[Vec<u32>]) {
        match self {
            Self::Logits(logits) => (&logits.file, &logits.ids),
            Self::Reference(reference) => (&reference.file, &reference.ids),
        }
    }

    /// Refuses a reference that has no head and can borrow none.
    pub fn check_head(&self, candidate: Option<&RunnableModel>, kernels: Kernels) -> Result<(), Error> {
        let Self::Reference(reference) = self else { return Ok(()) };
        let lack = match candidate {
            _ if reference.head.is_some() => return Ok(()),
            None => "a logits file has none to lend",
            Some(candidate)
                if candidate.architecture.hidden == reference.hidden
                    && head_digest(candidate, kernels)? == reference.head_digest =>
            {
                return Ok(());
            }
            Some(_) => "the candidate's head is not the source's: it is quantized, damaged or another model's",
        };
        let problem = format!(
            "was saved without its head, and {lack}. Verify against the source, or save the reference --with-head"
        );
        Err(reference.file.fault(problem).into())
    }
}

/// The tokens of a comparison: those of `--text`, else those that a file holds, else the built-in text.
/// Every file must cover them.
pub fn choose_tokens(
    files: &[&Saved],
    text: Option<&Path>,
    selection: Selection,
    reader: &Reader,
) -> Result<Sample, Error> {
    let sample = match (text, files.iter().map(|saved| saved.content()).find(|(_, ids)| !ids.is_empty()), files) {
        (None, Some((file, ids)), _) => {
            let taken = &ids[..ids.len().min(selection.sequences.unwrap_or(usize::MAX))];
            let length = selection.length.unwrap_or(usize::MAX);
            Sample {
                name: file.path.display().to_string(),
                sequences: taken.iter().map(|ids| ids[..ids.len().min(length)].to_vec()).collect(),
                cut_records: taken.iter().filter(|ids| ids.len() > length).count(),
                ..Sample::default()
            }
        }
        (None, None, [file, ..]) => {
            return Err(file.content().0.fault("has no input_ids. Name its tokens with --text").into());
        }
        (Some(file), ..) => reader.file(file, selection)?,
        (None, None, []) => reader.evaluation(selection)?,
    };
    for saved in files {
        let (file, held) = saved.content();
        let covers = |number: usize, ids: &[u32]| match saved {
            Saved::Logits(logits) if held.is_empty() => logits
                .lengths
                .get(number)
                .is_some_and(|&rows| rows == ids.len() || (rows > ids.len() && Some(ids.len()) == selection.length)),
            _ => held.get(number).is_some_and(|held| held.starts_with(ids)),
        };
        if let Some((number, _)) = sample.sequences.iter().enumerate().find(|(number, ids)| !covers(*number, ids)) {
            let problem = format!(
                "does not have the tokens of sequence {number} of {}. Give the --text, --sequences and --length that it was made with",
                sample.name
            );
            return Err(file.fault(problem).into());
        }
    }
    Ok(sample)
}

/// A side that can give logits.
pub enum Side<'a, B: Backend> {
    /// A checkpoint.
    Model(Box<Decoder<'a, B>>),
    /// A file that stands in for one.
    File(&'a Saved),
}

impl<'a, B: Backend> Side<'a, B> {
    /// With `rounds_inputs`, the input of each quantized matrix is rounded as its config declares.
    pub fn of_model(backend: &'a B, session: &Session, model: &'a RunnableModel<'a>, rounds_inputs: bool) -> Self {
        Self::Model(Box::new(Decoder::new(model, backend, session.schedule.limits, rounds_inputs)))
    }

    pub(crate) fn decoder(&self) -> Option<&Decoder<'a, B>> {
        if let Self::Model(decoder) = self { Some(decoder) } else { None }
    }

    /// The final hidden states of some tokens. A model's are the next of `computed`.
    pub(crate) fn states(
        &self,
        backend: &B,
        session: &Session,
        tokens: Range<usize>,
        computed: &mut impl Iterator<Item = Matrix<B>>,
    ) -> Result<Option<Matrix<B>>, Error> {
        Ok(match self {
            Self::Model(_) => computed.next(),
            Self::File(Saved::Reference(reference)) => {
                Some(backend.upload(reference.states(&session.places[tokens], session.kernels)?, reference.hidden)?)
            }
            Self::File(Saved::Logits(_)) => None,
        })
    }

    /// One tile of logits. A reference without a head borrows that of `other`.
    pub(crate) fn logits(
        &self,
        backend: &B,
        session: &Session,
        [tokens, vocabulary]: [Range<usize>; 2],
        states: Option<&Matrix<B>>,
        other: &Self,
    ) -> Result<Matrix<B>, Error> {
        let states = || states.expect("only a logits file has no hidden states").view();
        match self {
            Self::Model(decoder) => Ok(decoder.logits(states(), vocabulary)?),
            Self::File(Saved::Logits(file)) => Ok(backend
                .upload(file.tile(&session.places[tokens], vocabulary.clone(), session.kernels)?, vocabulary.len())?),
            Self::File(Saved::Reference(reference)) => {
                let mut logits = match reference.unscaled_logits(backend, states(), vocabulary.clone())? {
                    Some(logits) => logits,
                    None => other.decoder().expect("the head was checked").unscaled_logits(states(), vocabulary)?,
                };
                backend.scale(&mut logits, reference.logit_scale, reference.logit_cap)?;
                Ok(logits)
            }
        }
    }
}

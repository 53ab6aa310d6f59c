//! One side of a comparison: a checkpoint, or a file that stands in for one.

use std::ops::Range;

use narrowcast_compute::{Backend, Matrix};
use narrowcast_decoder::{Decoder, RunnableModel};

use crate::{Error, Saved, Session};

/// A side that can give logits.
pub enum Side<'a, B: Backend> {
    /// A checkpoint.
    Model(Box<Decoder<'a, B>>),
    /// A file that stands in for one.
    File(&'a Saved),
}

impl<'a, B: Backend> Side<'a, B> {
    /// With `rounds_inputs`, the input of each quantized matrix is rounded as the model has been told to.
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
        match self {
            Self::Model(_) => Ok(computed.next()),
            Self::File(Saved::Reference(reference)) => {
                let values = reference.states(&session.places[tokens], session.kernels)?;
                Ok(Some(backend.upload(values, reference.hidden)?))
            }
            Self::File(Saved::Logits(_)) => Ok(None),
        }
    }

    /// One tile of logits. A reference without a head borrows that of `other`.
    pub(crate) fn logits(
        &self,
        backend: &B,
        session: &Session,
        tokens: Range<usize>,
        vocabulary: Range<usize>,
        states: Option<&Matrix<B>>,
        other: &Self,
    ) -> Result<Matrix<B>, Error> {
        let hidden_states = || states.expect("only a logits file has no hidden states").view();
        match self {
            Self::Model(decoder) => Ok(decoder.logits(hidden_states(), vocabulary)?),
            Self::File(Saved::Logits(file)) => {
                let values = file.tile(&session.places[tokens], vocabulary.clone(), session.kernels)?;
                Ok(backend.upload(values, vocabulary.len())?)
            }
            Self::File(Saved::Reference(reference)) => {
                let mut logits = match reference.unscaled_logits(backend, hidden_states(), vocabulary.clone())? {
                    Some(logits) => logits,
                    None => {
                        other.decoder().expect("the head was checked").unscaled_logits(hidden_states(), vocabulary)?
                    }
                };
                backend.scale(&mut logits, reference.logit_scale, reference.logit_cap)?;
                Ok(logits)
            }
        }
    }
}

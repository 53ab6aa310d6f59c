//! Reads a saved reference: a source's final hidden states, and what turns them into logits.

use std::ops::Range;

use narrowcast_checkpoint::{Tensor, TensorFile, element_of};
use narrowcast_codec::{Encoding, Kernels, Stored};
use narrowcast_compute::Backend;
use narrowcast_decoder::{HeadTile, RunnableModel};
use narrowcast_weights::Scratch;
use rayon::prelude::*;
use sha2::{Digest, Sha256};

use super::format::{float_matrix, numbered, read_floats, read_ids};
use crate::Error;
use crate::session::Place;

/// About how much of the head is hashed at once.
const DIGEST_BAND_BYTES: usize = 16 << 20;

pub struct Reference {
    pub file: TensorFile,
    pub ids: Vec<Vec<u32>>,
    hidden_states: Vec<Tensor>,
    pub hidden: usize,
    pub vocab: usize,
    pub logit_scale: f32,
    pub logit_cap: Option<f32>,
    pub head_digest: String,
    pub head: Option<Tensor>,
}

impl Reference {
    pub const KIND: &str = "reference";

    /// The metadata that [`Self::new`] reads.
    pub fn metadata(
        source: &RunnableModel,
        name: &str,
        kernels: Kernels,
    ) -> Result<Vec<(&'static str, String)>, Error> {
        let mut metadata = vec![
            ("source", name.to_owned()),
            ("vocab_size", source.architecture.vocab.to_string()),
            ("head_sha256", head_digest(source, kernels)?),
            ("logit_scale", source.settings.logit_scale.to_string()),
        ];
        if let Some(cap) = source.settings.logit_cap {
            metadata.push(("logit_cap", cap.to_string()));
        }
        Ok(metadata)
    }

    pub(super) fn new(file: TensorFile) -> Result<Self, Error> {
        let damaged = |what: &str| {
            Error::from(file.fault(format!("is a reference with a missing or wrong {what}. Save it again")))
        };
        let text = |key: &str| file.metadata(key).ok_or_else(|| damaged(key));
        let number =
            |key: &str| text(key)?.parse().ok().filter(|number: &f32| number.is_normal()).ok_or_else(|| damaged(key));
        let vocab = text("vocab_size")?.parse().ok().filter(|&vocab| vocab > 0).ok_or_else(|| damaged("vocab_size"))?;
        let ids = read_ids(&file)?;
        let hidden_states = numbered(&file, "hidden")?;
        let shapes = hidden_states.iter().map(|tensor| float_matrix(&file, tensor)).collect::<Result<Vec<_>, _>>()?;
        let &[_, hidden] = shapes.first().ok_or_else(|| damaged("hidden.0"))?;
        if !shapes.into_iter().eq(ids.iter().map(|ids| [ids.len(), hidden])) {
            return Err(damaged("shape"));
        }
        let head = file.tensors.get("head").cloned();
        if let Some(head) = &head
            && float_matrix(&file, head)? != [vocab, hidden]
        {
            return Err(damaged("head"));
        }
        let logit_scale = number("logit_scale")?;
        let head_digest = text("head_sha256")?.to_owned();
        let logit_cap = file.metadata("logit_cap").map(|_| number("logit_cap")).transpose()?;
        Ok(Self { file, ids, hidden_states, hidden, vocab, logit_scale, logit_cap, head_digest, head })
    }

    /// Row-major hidden states of these tokens.
    pub(crate) fn states(&self, tokens: &[Place], kernels: Kernels) -> Result<Vec<f32>, Error> {
        let mut values = vec![0.0; tokens.len() * self.hidden];
        for (row, place) in values.chunks_mut(self.hidden).zip(tokens) {
            read_floats(&self.file, &self.hidden_states[place.sequence], place.position * self.hidden, kernels, row)?;
        }
        Ok(values)
    }

    /// Part of its own head, if it has that.
    pub fn head_tile<'a, B: Backend>(
        &self,
        backend: &'a B,
        vocabulary: Range<usize>,
    ) -> Result<Option<HeadTile<'a, B>>, Error> {
        let Some(head) = &self.head else { return Ok(None) };
        let element = element_of(head.dtype).expect("checked when the file was opened");
        let row_bytes = self.hidden * element.size();
        let bytes = self.file.read(head, vocabulary.start * row_bytes, vocabulary.len() * row_bytes)?;
        let weight =
            Stored { encoding: Encoding::Plain(element), rows: vocabulary, columns: self.hidden, bytes: &bytes };
        Ok(Some(HeadTile::new(backend, &weight)?))
    }
}

/// The SHA-256 of each row's SHA-256, with values as F32, so that the stored type does not count.
pub(super) fn head_digest(runnable: &RunnableModel, kernels: Kernels) -> Result<String, Error> {
    let head = runnable.head();
    let mut digest = Sha256::new();
    for rows in head.bands(DIGEST_BAND_BYTES) {
        let band = runnable.model.unchecked_band(head, rows.clone())?;
        let hash_row = |scratch: &mut Scratch, row| {
            Sha256::digest(bytemuck::cast_slice::<_, u8>(band.decode(row..row + 1, kernels, scratch)))
        };
        let row_digests: Vec<_> = rows.into_par_iter().map_init(Scratch::default, hash_row).collect();
        for row_digest in row_digests {
            digest.update(row_digest);
        }
    }
    Ok(hex::encode(digest.finalize()))
}

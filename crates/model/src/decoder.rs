//! The forward pass: the embedding, a layer, the final norm and the head.

use std::ops::Range;

use narrowcast_arch::{Architecture, Function, Norm, Role};
use narrowcast_codec::Kernels;
use narrowcast_compute::{Backend, Factor, Matrix, Product, Routes, View};
use narrowcast_weights::{Band, Model, Revision, Scratch, Weight};
use rayon::prelude::*;

use crate::parts::Layer;
use crate::staging::Staging;
use crate::tensors::Tensors;
use crate::{Activations, Error, Pieces};

/// A checkpoint whose every setting the decoder can honour.
pub struct Description<'a> {
    /// Its tensors.
    pub model: &'a Model<'a>,
    /// Its shapes.
    pub architecture: &'a Architecture,
    /// Its settings.
    pub function: Function,
    unknown_keys: Vec<String>,
}

impl<'a> Description<'a> {
    /// Refuses an unknown architecture, with `advice`, and any setting that cannot be run.
    pub fn new(model: &'a Model<'a>, advice: &str) -> Result<Self, Error> {
        let fault = |problem: String| narrowcast_weights::Error::config(&model.checkpoint, problem);
        let architecture = model.architecture.as_ref().ok_or_else(|| {
            let [kind, class] =
                ["model_type", "architectures"].map(|key| model.config().get(key).cloned().unwrap_or_default());
            fault(format!(
                "model_type {kind} with architectures {class} is of no family that can be run here. {advice}"
            ))
        })?;
        let (function, unknown_keys) =
            Function::from_config(architecture, model.config()).map_err(|error| fault(error.to_string()))?;
        Ok(Self { model, architecture, function, unknown_keys })
    }

    /// Names the keys of its config that mean nothing to its family.
    pub fn warning(&self) -> Option<String> {
        let (config, keys) =
            (self.model.checkpoint.store.describe(narrowcast_checkpoint::CONFIG), self.unknown_keys.join(", "));
        (!keys.is_empty()).then(|| format!("{config}: this family has no setting {keys}, so it has no effect"))
    }

    /// What a run holds for its tensors' names and places.
    pub fn table_bytes(&self) -> usize {
        const BYTES_PER_TENSOR: usize = 1200;
        BYTES_PER_TENSOR * self.model.checkpoint.tensors.len()
    }

    /// The matrix that gives the logits.
    pub fn head(&self) -> &'a Weight {
        self.model.head().expect("every known family has a head")
    }
}

/// Runs one checkpoint on one backend.
pub struct Decoder<'a, B: Backend> {
    /// What it runs.
    pub description: &'a Description<'a>,
    pub(crate) backend: &'a B,
    pub(crate) pieces: Pieces,
    revision: Option<&'a dyn Revision>,
    pub(crate) tensors: Tensors<'a>,
    pub(crate) staging: Staging<B>,
    pub(crate) activations: Option<Activations>,
}

impl<'a, B: Backend> Decoder<'a, B> {
    /// With `activations`, the input of each quantized matrix is rounded by that rule.
    pub fn new(
        description: &'a Description<'a>,
        backend: &'a B,
        pieces: Pieces,
        activations: Option<Activations>,
    ) -> Self {
        Self {
            description,
            backend,
            pieces,
            revision: None,
            staging: Staging::default(),
            tensors: Tensors::new(description.model),
            activations,
        }
    }

    /// Runs the layers with other values for some of their weights.
    pub fn revised(self, revision: &'a dyn Revision) -> Self {
        Self { revision: Some(revision), ..self }
    }

    pub(crate) fn band(&self, weight: &Weight, rows: Range<usize>) -> Result<Band, Error> {
        let revised = self.revision.map_or(Ok(None), |revision| revision.band(weight, rows.clone()))?;
        Ok(revised.map_or_else(|| self.description.model.unchecked_band(weight, rows), Ok)?)
    }

    /// The residual stream before the first layer. Every id is below the vocabulary's size.
    pub fn embed(&self, ids: &[u32]) -> Result<Matrix<B>, Error> {
        let Description { model, architecture, function, .. } = self.description;
        let (table, kernels) = (self.tensors.outside(Role::Embedding), Kernels::best());
        let mut values = vec![0.0; ids.len() * architecture.hidden];
        values.par_chunks_mut(architecture.hidden).zip(ids).try_for_each_init(
            Scratch::default,
            |scratch, (row, &id)| {
                let rows = id as usize..id as usize + 1;
                row.copy_from_slice(model.unchecked_band(table, rows.clone())?.decode(rows, kernels, scratch));
                Ok::<_, Error>(())
            },
        )?;
        let mut stream = self.backend.upload(values, architecture.hidden)?;
        self.backend.scale(&mut stream, function.embedding_scale, None)?;
        Ok(stream)
    }

    /// Takes sequences of these lengths through a layer. Gives the routes, if it has experts.
    pub fn advance(&self, layer: usize, stream: &mut Matrix<B>, sequences: &[usize]) -> Result<Option<Routes>, Error> {
        self.layer(layer).advance(stream, sequences)
    }

    /// One layer, to be run in stages.
    pub fn layer(&self, layer: usize) -> Layer<'_, B> {
        Layer::new(self, Some(layer))
    }

    /// The final hidden states, which the head reads.
    pub fn finish(&self, stream: View<B>) -> Result<Matrix<B>, Error> {
        Layer::new(self, None).norm(Norm::Final, stream)
    }

    /// The logits of part of the vocabulary.
    pub fn logits(&self, hidden: View<B>, vocabulary: Range<usize>) -> Result<Matrix<B>, Error> {
        let mut logits = self.unscaled_logits(hidden, vocabulary)?;
        let Function { logit_scale, logit_cap, .. } = self.description.function;
        self.backend.scale(&mut logits, logit_scale, logit_cap)?;
        Ok(logits)
    }

    /// [`Self::logits`], before any multiplier or cap.
    pub fn unscaled_logits(&self, hidden: View<B>, vocabulary: Range<usize>) -> Result<Matrix<B>, Error> {
        let head = self.tensors.outside(self.description.head().spec.role);
        let mut logits = self.backend.zeros(hidden.rows, vocabulary.len())?;
        let band = self.description.model.unchecked_band(head, vocabulary)?;
        let product = Product { tokens: 0..hidden.rows, weight: Factor::Stored(band.stored()), column: 0, bias: None };
        self.backend.linear(hidden, &[product], &mut logits)?;
        Ok(logits)
    }

    /// The tensors that no token has needed so far.
    pub fn unused(&self) -> impl Iterator<Item = &'a Weight> {
        self.tensors.unused()
    }
}

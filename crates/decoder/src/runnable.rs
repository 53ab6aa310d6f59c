//! A checkpoint that the decoder can run.

use std::collections::HashMap;

use narrowcast_arch::{Architecture, Family, ForwardSettings, Role};
use narrowcast_checkpoint::CONFIG;
use narrowcast_codec::Rounding;
use narrowcast_weights::{Model, Weight};

use crate::Error;

/// The names and records that are kept for each stored tensor, as measured on a model with 70,000 of them.
const BYTES_PER_TENSOR: usize = 1200;

/// A checkpoint whose every setting the decoder can honour.
#[derive(Clone)]
pub struct RunnableModel<'a> {
    /// Its tensors.
    pub model: &'a Model<'a>,
    family: &'static Family,
    /// Its layers.
    pub architecture: &'a Architecture,
    /// The settings of its forward pass.
    pub settings: ForwardSettings,
    unknown_keys: Vec<String>,
    /// By layer and role. A layer's experts are all rounded alike.
    input_roundings: HashMap<(Option<usize>, Role), Rounding>,
}

impl<'a> RunnableModel<'a> {
    /// Refuses an unknown architecture, with `advice`, and any setting that cannot be run.
    pub fn new(model: &'a Model<'a>, advice: &str) -> Result<Self, Error> {
        let fault = |problem: String| narrowcast_weights::Error::config(&model.checkpoint, problem);
        let Some((family, architecture)) = model.family.zip(model.architecture.as_ref()) else {
            let [kind, class] =
                ["model_type", "architectures"].map(|key| model.config().get(key).cloned().unwrap_or_default());
            let problem =
                format!("model_type {kind} with architectures {class} is of no family that can be run here. {advice}");
            return Err(fault(problem).into());
        };
        if model.head().is_none() {
            return Err(fault(format!("describes a backbone without a head, so it gives no logits. {advice}")).into());
        }
        let (settings, unknown_keys) =
            family.forward_settings(architecture, model.config()).map_err(|error| fault(error.to_string()))?;
        Ok(Self { model, family, architecture, settings, unknown_keys, input_roundings: HashMap::new() })
    }

    /// Whether both are loaded by one class and have the same tensors, apart from the vocabulary and draft layers.
    pub fn has_body_of(&self, other: &Self) -> bool {
        self.family.class == other.family.class && self.architecture.has_shapes_of(other.architecture)
    }

    /// Refuses a sequence that needs more than the residual stream to pass from layer to layer, which is all that a
    /// calibration keeps.
    pub fn check_calibration_length(&self, tokens: usize) -> Result<(), Error> {
        let kept = self.settings.indexed_keys.filter(|_| self.architecture.shared_indexer_width() > 0);
        let Some(kept) = kept.filter(|&kept| tokens > kept) else { return Ok(()) };
        let problem = format!(
            "shares an indexer among layers, so it is calibrated only on sequences of which that keeps every key. Pass \
             --length {kept} or less"
        );
        Err(narrowcast_weights::Error::config(&self.model.checkpoint, problem).into())
    }

    /// Names the keys of its config that mean nothing to its family.
    pub fn warning(&self) -> Option<String> {
        let config = self.model.checkpoint.store.describe(CONFIG);
        let keys = self.unknown_keys.join(", ");
        (!keys.is_empty()).then(|| format!("{config}: this family has no setting {keys}, so it has no effect"))
    }

    /// What a run holds for its tensors' names and places.
    pub fn table_bytes(&self) -> usize {
        BYTES_PER_TENSOR * self.model.checkpoint.tensors.len()
    }

    /// `max_position_embeddings`, or its family's default.
    pub fn max_positions(&self) -> Option<usize> {
        self.family.max_positions(self.model.config()).ok()
    }

    /// The matrix that gives the logits.
    pub fn head(&self) -> &'a Weight {
        self.model.head().expect("a model without a head was refused")
    }

    /// Sets how the inputs of its quantized matrices are rounded, in a run that rounds them.
    pub fn round_inputs_by(&mut self, rounding_of: impl Fn(&Weight) -> Option<Rounding>) {
        self.input_roundings.clear();
        for weight in self
            .model
            .weights
            .iter()
            .filter(|weight| weight.is_quantized() && weight.spec.site.expert.unwrap_or(0) == 0)
        {
            self.input_roundings
                .extend(rounding_of(weight).map(|rounding| ((weight.spec.site.layer, weight.spec.role), rounding)));
        }
    }

    /// The same model, with its inputs rounded as another's are.
    pub fn with_input_roundings_of(&self, other: &Self) -> Self {
        Self { input_roundings: other.input_roundings.clone(), ..self.clone() }
    }

    /// How the input of a matrix is rounded. `None` if it is not.
    pub fn input_rounding(&self, weight: &Weight) -> Option<Rounding> {
        self.input_roundings.get(&(weight.spec.site.layer, weight.spec.role)).copied()
    }
}

//! A checkpoint that the decoder can run.

use std::collections::HashMap;

use narrowcast_arch::{Architecture, Family, ForwardSettings, Role};
use narrowcast_checkpoint::CONFIG;
use narrowcast_codec::{Format, Rounding};
use narrowcast_weights::{Model, Weight};

use crate::{Error, Readout};

/// The names and records that are kept for each stored tensor, as measured on a model with 70,000 of them.
const BYTES_PER_TENSOR: usize = 1200;

/// How the input of a matrix is rounded.
#[derive(Clone, Copy)]
pub struct InputRounding {
    /// To what.
    pub rounding: Rounding,
    /// What multiplies it beforehand, and divides it afterwards, if it has a static scale.
    pub divisor: Option<f32>,
}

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
    input_roundings: HashMap<(Option<usize>, Role), InputRounding>,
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
        let (settings, unknown_keys) =
            family.forward_settings(architecture, model.config()).map_err(|error| fault(error.to_string()))?;
        Ok(Self { model, family, architecture, settings, unknown_keys, input_roundings: HashMap::new() })
    }

    /// Whether both are loaded by one class and have the same tensors, apart from the vocabulary and draft layers.
    pub fn has_body_of(&self, other: &Self) -> bool {
        self.family.class == other.family.class
            && self.architecture.head == other.architecture.head
            && self.architecture.has_shapes_of(other.architecture)
    }

    /// The widths of the matrices that pass from layer to layer, for sequences of at most so many tokens. The first is
    /// the residual stream.
    pub fn state_widths(&self, longest: usize) -> Vec<usize> {
        let mut widths = self.architecture.state_widths();
        // An indexer has no effect until a sequence is longer than what it keeps.
        if self.settings.indexed_keys.is_some_and(|kept| longest <= kept) {
            widths.truncate(1);
        }
        widths
    }

    /// Whether the first tokens of a sequence give the same logits by themselves. Under LongRoPE they need not.
    pub fn runs_prefix_alike(&self, prefix: usize, whole: usize) -> bool {
        let mut rotaries = self.settings.attention.iter().flatten().map(|attention| &attention.rotary);
        rotaries.all(|rotary| rotary.frequencies_for(prefix) == rotary.frequencies_for(whole))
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

    /// How many logits it gives for each token.
    pub fn classes(&self) -> usize {
        Readout::of(self.architecture).map_or(self.architecture.vocab, Readout::classes)
    }

    /// The matrix that gives the logits, in a model that predicts tokens.
    pub fn head(&self) -> &'a Weight {
        self.model.head().expect("the model predicts tokens")
    }

    /// Sets how the inputs of its matrices are rounded, in a run that rounds them. `rounding_of` is given a weight's
    /// index too. Where a layer's experts have several static scales, all get the widest, as with FlashInfer.
    pub fn round_inputs_by(&mut self, rounding_of: impl Fn(usize, &Weight) -> Option<Rounding>) -> Result<(), Error> {
        self.input_roundings.clear();
        for (index, weight) in self.model.weights.iter().enumerate().filter(|(_, weight)| weight.spec.is_matrix()) {
            let key = (weight.spec.site.layer, weight.spec.role);
            if weight.spec.site.expert.unwrap_or(0) == 0 {
                let found = rounding_of(index, weight).map(|rounding| (key, InputRounding { rounding, divisor: None }));
                self.input_roundings.extend(found);
            }
            // A kernel that falls back to FP8 inputs computes its own scales.
            let is_static = |known: &&mut InputRounding| {
                weight.format == Some(Format::Nvfp4) && known.rounding.format == Format::Nvfp4
            };
            if let Some(known) = self.input_roundings.get_mut(&key).filter(is_static) {
                known.divisor = self.model.input_divisor(weight)?.into_iter().chain(known.divisor).reduce(f32::min);
            }
        }
        Ok(())
    }

    /// The same model, with its inputs rounded as another's are. Static scales suit only the channels that they were
    /// measured on, so they are left out.
    pub fn with_input_roundings_of(&self, other: &Self) -> Self {
        let mut input_roundings = other.input_roundings.clone();
        input_roundings.values_mut().for_each(|known| known.divisor = None);
        Self { input_roundings, ..self.clone() }
    }

    /// How the input of a matrix is rounded. `None` if it is not.
    pub fn input_rounding(&self, weight: &Weight) -> Option<InputRounding> {
        self.input_roundings.get(&(weight.spec.site.layer, weight.spec.role)).copied()
    }
}

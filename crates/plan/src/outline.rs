//! A checkpoint's formats and spelling, planned or as stored, which is all that an engine's verdict needs.

use narrowcast_codec::Format;
use narrowcast_weights::{Model, Weight};

use crate::assign::assign;
use crate::engine::{Case, Stacks, stop};
use crate::plan::best_spelling;
use crate::profile::Profile;
use crate::{Action, Engine, Error, Notes, Parallel, Recipe, Spelling, Status, Verdict};

/// What becomes of each weight, without the names and shards of a [`Plan`](crate::Plan).
pub struct Outline<'a> {
    /// The source.
    pub model: &'a Model<'a>,
    /// One for each of its weights.
    pub actions: Vec<Action>,
    /// How the quantized ones are named and declared.
    pub spelling: Spelling,
    pub(crate) profile: Profile<'a>,
}

/// What an engine makes of a checkpoint on some ranks.
pub struct Judgement {
    /// The outcome.
    pub status: Status,
    /// Why, the gravest first.
    pub reasons: Vec<String>,
    /// What it should be started with.
    pub flags: Vec<String>,
}

impl<'a> Outline<'a> {
    pub(crate) fn new(model: &'a Model<'a>, actions: Vec<Action>, spelling: Spelling) -> Self {
        Self { model, profile: Profile::new(model, &actions), actions, spelling }
    }

    /// What a conversion would write, even if the engine would refuse it.
    pub fn planned(model: &'a Model<'a>, recipe: &Recipe, parallel: Parallel) -> Result<Self, Error> {
        let outline = Self::new(model, assign(model, recipe, &mut Notes::default())?, Spelling::Plain);
        Ok(Self { spelling: best_spelling(&outline.profile, recipe, parallel), ..outline })
    }

    /// The checkpoint as it is. FP8 with any other scales counts as having one for each row.
    pub fn stored(model: &'a Model<'a>) -> Self {
        let action = |weight: &Weight| {
            weight.quantized.map_or(Action::Copy, |_| Action::CopyCodes(weight.format().unwrap_or(Format::Fp8Channel)))
        };
        let actions = Vec::from_iter(model.weights.iter().map(action));
        let spelling = match model.quant_method.as_deref() {
            None => Spelling::Plain,
            Some("mxfp4") => Spelling::GptOss,
            Some("compressed-tensors") => Spelling::CompressedTensors,
            Some(_) if actions.contains(&Action::CopyCodes(Format::Mxfp4)) => Spelling::SglangMxfp4Experts,
            Some(_) => Spelling::Fp8,
        };
        let mut outline = Self::new(model, actions, spelling);
        outline.profile.stacks = Stacks::stored(model);
        outline.profile.stops = stop::read(model.config());
        outline
    }

    /// For one split.
    pub fn judge(&self, engine: Engine, parallel: Parallel) -> Judgement {
        self.case(engine).judge(parallel)
    }

    /// Whether the engine would find scales for an FP8 KV cache.
    pub fn has_kv_scales_for(&self, engine: Engine) -> bool {
        self.profile.kv_scales.is_some() && self.case(engine).kv_scale_finding().is_none()
    }

    /// For one split, with the other sizes that load.
    pub fn verdict(&self, engine: Engine, parallel: Parallel) -> Verdict {
        self.case(engine).verdict(parallel)
    }

    fn case(&self, engine: Engine) -> Case<'_> {
        Case { engine, spelling: self.spelling, profile: &self.profile }
    }
}

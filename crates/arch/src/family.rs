//! What a family's file says: how to read its config, and how its checkpoints are published.

use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::forward::rules::{ForwardRules, Sparsity};
use crate::forward::settings::ForwardSettings;
use crate::fusion::FusionGroup;
use crate::head::Head;
use crate::tensor::TensorSpec;

/// Far above any model, and low enough that the list of tensors fits in memory.
const MAX_EXPERTS_IN_MODEL: usize = 1 << 20;

type TowerTensors = fn(&Architecture, Config, Config) -> Result<Vec<TensorSpec>, Error>;

/// A model family whose every tensor is known.
pub struct Family {
    /// The config's `model_type`, which is also its name in reports.
    pub model_type: &'static str,
    /// Set if that type wraps several kinds of text model: the `model_type` of this one's `text_config`.
    pub(crate) text_model_type: Option<&'static str>,
    /// The class that engines load it with. Their rules are kept under this name.
    pub class: &'static str,
    /// The name under which transformers saves that class, if it is another.
    pub saved_class: Option<&'static str>,
    pub(crate) read_architecture: fn(Config) -> Result<Architecture, Error>,
    pub(crate) forward: ForwardRules,
    /// `max_position_embeddings`, where the config omits it.
    pub(crate) default_positions: usize,
    /// The matrices that engines hold as one.
    pub fusion_groups: &'static [FusionGroup],
    /// Turns a name under which transformers or an engine saves a tensor into the published one. A stack of experts
    /// becomes `experts.gate_up_proj` or `experts.down_proj`.
    pub published_name: fn(&str) -> String,
    /// How routed experts are published.
    pub expert_storage: ExpertStorage,
    /// Set if it is published with `quant_method: mxfp4`, which engines then take as its only quantized form: what that
    /// config lists as unquantized.
    pub native_mxfp4_ignore_list: Option<&'static [&'static str]>,
    /// Whether its FP8 is published as DeepSeek-V4's is, which engines then take in the place of the usual native form.
    pub has_deepseek_v4_names: bool,
    /// Whether its norms are published as F32.
    pub has_f32_norms: bool,
    /// Whether the servers hold its routers in F32, whatever is stored.
    pub has_f32_routers: bool,
    /// Whether a config says how many draft layers there are. Otherwise its checkpoint may or may not hold them.
    pub declares_draft_layers: fn(Config) -> bool,
    /// Whether its tokenizer exists only as code in the model's repository.
    pub needs_remote_code: bool,
    /// The class that transformers builds its tokenizer with.
    pub tokenizer: TokenizerChoice,
    /// The tensors of its vision tower, given the config and its `vision_config`, for sizing a model from its config alone.
    pub tower_tensors: TowerTensors,
}

/// How a family's routed experts are published.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpertStorage {
    /// A tensor for each matrix of each expert.
    OneByOne,
    /// In two stacks with these names. Engines take them so only while they are unquantized.
    StackedUnlessQuantized([&'static str; 2]),
    /// In two stacks until any layer's are quantized, and then one by one in every layer. Engines take unquantized ones in
    /// either form, but not all of them take both forms in one checkpoint.
    StackedUnlessAnyIsQuantized {
        /// Whether the matrices in the stacks are `[in, out]`.
        are_transposed: bool,
    },
    /// Always in two stacks, whose matrices are `[in, out]` while they are unquantized.
    StackedAndTransposed,
}

/// How `AutoTokenizer` chooses a class for a family. A class may replace parts of `tokenizer.json`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenizerChoice {
    /// The one that the checkpoint names, or else this one.
    Named(Option<&'static str>),
    /// This one, whatever the checkpoint names.
    Always(&'static str),
    /// None: the file is taken as it is.
    FileAlone,
}

/// What a `tiktoken.model` file leaves to the model's Python code, which is never run here.
pub struct TiktokenRules {
    /// That code's class, which also sorts the keys of a chat's tools.
    pub class: &'static str,
    /// Gives the regular expression that splits text.
    pub split_pattern: fn() -> String,
    /// How many characters are encoded at a time.
    pub chunk_chars: usize,
    /// A run of spaces, or of anything else, is cut at this length.
    pub longest_run: usize,
    /// How many ids after the ranks are kept for special tokens.
    pub special_ids: u32,
}

impl Family {
    /// A family with nothing unusual. Its file overrides the rest.
    pub(crate) const fn new(
        model_type: &'static str,
        class: &'static str,
        read_architecture: fn(Config) -> Result<Architecture, Error>,
    ) -> Self {
        Self {
            model_type,
            text_model_type: None,
            class,
            saved_class: None,
            read_architecture,
            forward: ForwardRules::USUAL,
            default_positions: 2048,
            fusion_groups: FusionGroup::USUAL,
            published_name: str::to_owned,
            expert_storage: ExpertStorage::OneByOne,
            native_mxfp4_ignore_list: None,
            has_deepseek_v4_names: false,
            has_f32_norms: false,
            has_f32_routers: false,
            declares_draft_layers: |_| true,
            needs_remote_code: false,
            tokenizer: TokenizerChoice::Named(None),
            tower_tensors: |_, _, _| Ok(Vec::new()),
        }
    }

    /// Reads the layers and their shapes, which is all that a conversion needs.
    pub fn architecture(&self, config: Config) -> Result<Architecture, Error> {
        let architecture = (self.read_architecture)(config)?;
        let experts = architecture.experts().map_or(0, |experts| experts.count);
        if experts * architecture.all_layers().count() > MAX_EXPERTS_IN_MODEL {
            let problem = format!("times {experts} experts is over the limit of {MAX_EXPERTS_IN_MODEL}");
            return Err(Error::new("num_hidden_layers", problem));
        }
        Ok(match Head::of_class(self.class, config)? {
            Some(head) => architecture.with_head(head),
            None => architecture,
        })
    }

    /// Reads the settings of the forward pass, and refuses any that cannot be run. Also gives the config's keys that mean
    /// nothing to this family, and do not look as if they should.
    pub fn forward_settings(
        &self,
        model: &Architecture,
        config: Config,
    ) -> Result<(ForwardSettings, Vec<String>), Error> {
        self.forward.settings(model, config)
    }

    /// Reads only the settings that sizing needs, so that one which merely cannot be run does not stop it.
    pub fn sparsity(&self, model: &Architecture, config: Config) -> Result<Sparsity, Error> {
        self.forward.sparsity(model, config)
    }

    /// `max_position_embeddings`, or the default of the family's config class.
    pub fn max_positions(&self, config: Config) -> Result<usize, Error> {
        config.text_config().size_or("max_position_embeddings", self.default_positions)
    }
}

/// Replaces the first occurrence of each text in turn.
pub fn renamed(name: &str, replacements: &[(&str, &str)]) -> String {
    replacements.iter().fold(name.to_owned(), |name, (from, to)| name.replacen(from, to, 1))
}

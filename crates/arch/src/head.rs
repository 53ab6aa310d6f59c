//! What a model makes of its final hidden states. One body is published with several heads, each under a class of its own.

use crate::architecture::{Architecture, OuterModules};
use crate::config::{Config, Error};
use crate::families::common;

/// Far above any classifier.
const MAX_LABELS: usize = 1 << 14;
/// transformers' default.
const USUAL_LABELS: usize = 2;
/// The names of a body that is saved by itself.
const BARE_MODULES: OuterModules = OuterModules { embedding: "embed_tokens", final_norm: "norm", head: "lm_head" };

/// How the names of those classes end.
pub mod class_endings {
    /// A classifier of whole texts, or a reward model with one label.
    pub const SEQUENCE_LABELS: &str = "ForSequenceClassification";
    /// A classifier of tokens.
    pub const TOKEN_LABELS: &str = "ForTokenClassification";
    /// Qwen's reward model.
    pub const REWARD: &str = "ForRewardModel";
    /// Its model that judges each step.
    pub const PROCESS_REWARD: &str = "ForProcessRewardModel";
    /// The body by itself.
    pub const EMBEDDINGS: &str = "Model";
}

/// What a model gives for each token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Head {
    /// Logits over the vocabulary.
    Tokens,
    /// A score for each label, as classifiers and reward models give.
    Scores(ScoreHead),
    /// Nothing but the hidden state itself, as embedding models give.
    Embedding,
}

/// The layers that give scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScoreHead {
    /// How many scores there are.
    pub labels: usize,
    /// Whether its layers have biases.
    pub bias: bool,
    /// Whether a square layer and a ReLU come first.
    pub has_hidden_layer: bool,
}

impl Head {
    /// That of a class, if it has the body of `causal_class` and another head.
    pub(crate) fn of_class(causal_class: &str, config: Config) -> Result<Option<Self>, Error> {
        let stem = causal_class.strip_suffix("ForCausalLM");
        let Some(ending) = stem.zip(config.class()).and_then(|(stem, class)| class.strip_prefix(stem)) else {
            return Ok(None);
        };
        let scores = |labels, bias, has_hidden_layer| Self::Scores(ScoreHead { labels, bias, has_hidden_layer });
        Ok(Some(match ending.strip_prefix("Text").unwrap_or(ending) {
            class_endings::SEQUENCE_LABELS => scores(label_count(config)?, false, false),
            class_endings::TOKEN_LABELS => scores(label_count(config)?, true, false),
            class_endings::REWARD => scores(1, true, true),
            class_endings::PROCESS_REWARD => scores(2, true, true),
            class_endings::EMBEDDINGS => Self::Embedding,
            _ => return Ok(None),
        }))
    }
}

impl Architecture {
    /// The same body with another head, under the names that its class saves.
    pub(crate) fn with_head(self, head: Head) -> Self {
        let body = if head == Head::Embedding { common::moved_to(self, BARE_MODULES) } else { self };
        Self { head, tied: false, ..body }
    }

    /// Whether its names lack `model.`, as those of a body that is saved by itself do.
    pub fn has_bare_names(&self) -> bool {
        self.modules == BARE_MODULES
    }

    /// How many values it gives for each token.
    pub fn outputs(&self) -> usize {
        match self.head {
            Head::Tokens => self.vocab,
            Head::Scores(scores) => scores.labels,
            Head::Embedding => self.hidden,
        }
    }
}

fn label_count(config: Config) -> Result<usize, Error> {
    let named = config.section("id2label").map(|names| names.0.len()).filter(|&count| count > 0);
    let labels = config.size_or("num_labels", named.unwrap_or(USUAL_LABELS))?;
    if labels > MAX_LABELS {
        return Err(Error::new("num_labels", format!("is {labels}, over the limit of {MAX_LABELS}")));
    }
    Ok(labels)
}

//! Which model classes follow `tie_word_embeddings`. Those that do not go by how their family is published.

use narrowcast_arch::Family;

use super::Status::{Misreads, Refused};
use super::{Case, Engine, Finding};

/// What gives a checkpoint's logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Head {
    /// The embedding, which is on disk once.
    Tied,
    /// The embedding, which is on disk under the head's name too.
    TiedCopy,
    /// A matrix of its own.
    Untied,
}

/// Whether an engine builds a head of its own even when the config ties it, and so needs one on disk.
pub(crate) fn needs_head_on_disk(engine: Engine, family: Family) -> bool {
    match engine {
        Engine::Vllm => family.is_deepseek() || matches!(family, Family::Qwen3Next | Family::GptOss),
        Engine::Sglang => matches!(family, Family::Qwen3Moe | Family::Qwen3Next | Family::Mixtral | Family::GptOss),
        Engine::Transformers => false,
    }
}

/// Whether an engine stops at a head on disk, even at a copy of the embedding.
pub(crate) fn refuses_head_on_disk(engine: Engine, family: Family) -> bool {
    (engine, family) == (Engine::Vllm, Family::Gemma2)
}

impl Case<'_> {
    pub(super) fn head_finding(self) -> Option<Finding> {
        let family = self.profile.family()?;
        match self.profile.head {
            Head::Tied if needs_head_on_disk(self.engine, family) => Some(Finding::new(
                Misreads,
                "it ignores tie_word_embeddings in this family, and finds no lm_head to load",
            )),
            Head::TiedCopy | Head::Untied if refuses_head_on_disk(self.engine, family) => {
                Some(Finding::new(Refused, "its Gemma 2 class has no place for an lm_head"))
            }
            Head::Untied if self.engine == Engine::Sglang && family.is_gemma() => {
                Some(Finding::new(Misreads, "its Gemma loaders skip lm_head, and this model has one of its own"))
            }
            _ => None,
        }
    }
}

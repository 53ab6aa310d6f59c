//! Which engines take a layer's experts as two 3-D tensors, and under which names.

use narrowcast_arch::Family;
use narrowcast_weights::Model;

use super::Status::{Misreads, Refused};
use super::{Case, Engine, Finding};
use crate::{Layout, Recipe, Spelling};

/// How stacks are named.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stacks {
    /// `w13` and `w2`, rather than `gate_up_proj` and `down_proj`.
    pub as_w13: bool,
    /// `_scale`, where the spelling would have `_scale_inv`.
    pub bare_scales: bool,
}

impl Stacks {
    /// As the recipe's engine wants them, if it asks for stacks.
    pub fn asked(model: &Model, recipe: &Recipe) -> Option<Self> {
        let (family, engine) = (model.family()?, recipe.engine.unwrap_or(Engine::Vllm));
        let stacks =
            Self { as_w13: family == Family::Mixtral && engine == Engine::Vllm, bare_scales: engine == Engine::Sglang };
        (recipe.layout == Some(Layout::Stacked) && family != Family::GptOss).then_some(stacks)
    }

    /// As a checkpoint has them.
    pub fn stored(model: &Model) -> Option<Self> {
        let has = |ending: &str| model.checkpoint.tensors.iter().any(|tensor| tensor.name.contains(ending));
        let stacks = Self { as_w13: has(".experts.w13"), bare_scales: !has(".experts.down_proj_scale_inv") };
        (model.stacked_experts && model.family() != Some(Family::GptOss)).then_some(stacks)
    }
}

impl Case<'_> {
    pub(super) fn stack_finding(self) -> Option<Finding> {
        let (Stacks { as_w13, bare_scales }, family) = self.profile.stacks.zip(self.profile.family())?;
        let is_plain = self.profile.routed().all(|linear| linear.format.is_none() || linear.site.draft);
        let (status, reason) = match (self.engine, family) {
            (_, Family::GraniteMoe) if is_plain => return None,
            (Engine::Transformers, _) if is_plain && !as_w13 => return None,
            (Engine::Transformers, _) => {
                (Misreads, "it drops the scales of stacked experts on a CPU, and does not know w13")
            }
            (Engine::Vllm, Family::Mixtral) if !as_w13 => {
                (Misreads, "its Mixtral loader skips stacks that are not named w13 and w2")
            }
            (Engine::Vllm, _) if family.is_deepseek() => (Refused, "its DeepSeek loader takes experts only one by one"),
            (Engine::Vllm, _) => return None,
            (_, Family::Qwen3Moe | Family::Mixtral) => (Misreads, "its loader for this family skips stacked experts"),
            _ if !family.is_deepseek() => (Refused, "its loader for this family takes these experts only one by one"),
            _ if is_plain || (self.spelling == Spelling::Fp8 && bare_scales) => return None,
            _ => (Misreads, "its DeepSeek loader drops stacked scales, unless they are native FP8's and end in _scale"),
        };
        Some(Finding::new(status, format!("{reason}. Use --layout per-expert")))
    }
}

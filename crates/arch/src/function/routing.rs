//! How a router's logits choose and weigh experts.

use super::Fields;
use crate::{Error, Experts, Family};

/// A router's rule. Taking the top logits and then their softmax is `renormalize` without `sigmoid`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Routing {
    /// Experts for each token.
    pub chosen: usize,
    /// Whether a score is the logit's sigmoid, rather than the softmax over all experts.
    pub sigmoid: bool,
    /// How many equal groups the experts form, and how many of those a token may draw on.
    pub groups: [usize; 2],
    /// Whether the chosen scores are divided by their sum.
    pub renormalize: bool,
    /// Multiplies the weights.
    pub scale: f32,
}

pub(super) fn chosen(family: Family, fields: &Fields) -> Result<usize, Error> {
    let default_chosen = match family {
        Family::Mixtral | Family::GraniteMoe => 2,
        Family::GptOss => 4,
        Family::Qwen3Next => 10,
        _ => 8,
    };
    let chosen = fields.size_or("num_experts_per_tok", default_chosen)?;
    if fields.size_or("experts_per_token", chosen)? != chosen && family != Family::GptOss {
        return Err(Error::new("experts_per_token", "contradicts `num_experts_per_tok`"));
    }
    Ok(chosen)
}

pub(super) fn read(family: Family, experts: &Experts, fields: &Fields) -> Result<Routing, Error> {
    let chosen = chosen(family, fields)?;
    let mut routing = Routing { chosen, sigmoid: false, groups: [1, 1], renormalize: true, scale: 1.0 };
    if family.is_deepseek() {
        fields.word("scoring_func", &["sigmoid"])?;
        fields.word("topk_method", &["noaux_tc"])?;
        routing.sigmoid = true;
        routing.groups = [fields.size_or("n_group", 8)?, fields.size_or("topk_group", 4)?];
        routing.scale = fields.positive("routed_scaling_factor")?.unwrap_or(2.5) as f32;
    }
    if family.is_deepseek() || matches!(family, Family::Qwen3Moe | Family::Qwen3Next) {
        routing.renormalize = fields.flag_or("norm_topk_prob", family != Family::Qwen3Moe)?;
    } else if !fields.flag_or("norm_topk_prob", true)? {
        return Err(Error::unsupported("norm_topk_prob", "is false, and this family always renormalizes"));
    }

    let [groups, kept] = routing.groups;
    if !experts.count.is_multiple_of(groups) || kept > groups {
        let problem = format!("is {groups}, which does not fit {} experts with {kept} groups kept", experts.count);
        return Err(Error::new("n_group", problem));
    }
    let available = experts.count / groups * kept;
    if chosen > available {
        return Err(Error::new("num_experts_per_tok", format!("is {chosen}, of {available} experts to choose from")));
    }
    Ok(routing)
}

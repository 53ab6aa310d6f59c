//! How a router's logits choose and weigh experts.

use super::fields::Fields;
use crate::config::Error;

/// How a logit becomes an expert's score.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    /// By the softmax over all experts.
    Softmax,
    /// By its sigmoid.
    Sigmoid,
    /// By the root of its softplus.
    SqrtSoftplus,
}

/// A router's rule. Taking the top logits and then their softmax is a softmax with `renormalize`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Routing {
    /// Experts for each token.
    pub chosen: usize,
    /// What gives the scores.
    pub scoring: Scoring,
    /// How many equal groups the experts form, and how many of those a token may draw on.
    pub groups: [usize; 2],
    /// Whether the chosen scores are divided by their sum.
    pub renormalize: bool,
    /// Multiplies the weights.
    pub scale: f32,
    /// Whether a weight multiplies the expert's input, rather than its output.
    pub weighs_inputs: bool,
}

impl Routing {
    pub(crate) fn softmax(chosen: usize, renormalize: bool) -> Self {
        Self { chosen, scoring: Scoring::Softmax, groups: [1, 1], renormalize, scale: 1.0, weighs_inputs: false }
    }

    /// Refuses a rule that so many experts cannot follow.
    pub(super) fn checked_against(self, experts: usize) -> Result<Self, Error> {
        let [groups, kept] = self.groups;
        if !experts.is_multiple_of(groups) || kept > groups {
            let problem = format!("is {groups}, which does not fit {experts} experts with {kept} groups kept");
            return Err(Error::new("n_group", problem));
        }
        let available = experts / groups * kept;
        if self.chosen > available {
            let problem = format!("is {}, of {available} experts to choose from", self.chosen);
            return Err(Error::new("num_experts_per_tok", problem));
        }
        Ok(self)
    }
}

pub(crate) fn experts_per_token(fields: &Fields, default: usize) -> Result<usize, Error> {
    let chosen = fields.size_or("num_experts_per_tok", default)?;
    if fields.size_or("experts_per_token", chosen)? != chosen {
        return Err(Error::new("experts_per_token", "contradicts `num_experts_per_tok`"));
    }
    Ok(chosen)
}

/// The softmax of the top logits.
pub(crate) fn always_renormalized(fields: &Fields, chosen: usize) -> Result<Routing, Error> {
    if !fields.flag_or("norm_topk_prob", true)? {
        return Err(Error::unsupported("norm_topk_prob", "is false, and this family always renormalizes"));
    }
    Ok(Routing::softmax(chosen, true))
}

//! The tensors that vLLM's model has on each rank after loading and before any further step, which is what its
//! `sharded_state` loader reads. Their names and the rules for slicing follow [`VLLM_VERSION`].

mod attention_scales;
mod experts;
mod linears;
mod support;

use narrowcast_arch::{Attention, Parameter, Role, renamed};
use narrowcast_checkpoint::{Axis, Dtype, RankSplit, RankTensor, Slicing, Span, TensorPart, as_matrix};
use narrowcast_weights::Weight;

pub(super) use self::support::finding;
pub(crate) use self::support::rank_file_problem;
use crate::outline::Outline;
use crate::rules::{HeadRule, RankNames};
use crate::{Engine, Parallel};

/// The release of vLLM that rank files are written for.
pub const VLLM_VERSION: &str = "0.35.0";

/// What every rank holds.
pub struct RankState {
    /// How the model is divided.
    pub split: RankSplit,
    /// The tensors that come from the checkpoint, layer by layer.
    pub sliced: Vec<SlicedTensor>,
    /// The tensors that have vLLM's defaults.
    pub constants: Vec<ConstantTensor>,
    /// For each of the model's weights, whether it must be kept whole too, since the ranks' tensors do not give it back.
    pub is_kept_whole: Vec<bool>,
}

/// A rank's tensor, and where its values come from.
pub struct SlicedTensor {
    /// Its name, its parts and their slices.
    pub described: RankTensor,
    /// The weight that it is reported under.
    pub weight: usize,
    /// For each part, its one matrix or that of each expert.
    pub origins: Vec<Vec<Origin>>,
    /// Whether its parts can be read back from it.
    pub is_reversible: bool,
    /// Whether it is zero on all ranks but the first, because their outputs are summed.
    pub is_added_once: bool,
}

/// The stored form of a part.
#[derive(Clone, Copy)]
pub enum Origin {
    /// As the part describes it.
    Plain(Span),
    /// With its axes swapped.
    Transposed(Span),
    /// FP8 scales on a coarser grid. Each stands for `factor` by `factor` of the part's.
    Coarser {
        /// The scales.
        span: Span,
        /// How many times finer the part's blocks are.
        factor: usize,
    },
}

/// A tensor of one value.
pub struct ConstantTensor {
    /// Its name.
    pub name: String,
    /// Its type: BF16 or F32.
    pub dtype: Dtype,
    /// With no axis, or one.
    pub shape: &'static [usize],
    /// Its value.
    pub value: f32,
}

/// What the functions here share.
#[derive(Clone, Copy)]
struct StateBuilder<'a> {
    outline: &'a Outline<'a>,
    names: RankNames,
    split: RankSplit,
}

impl RankState {
    /// For a stored checkpoint on which vLLM's verdict, as rank files on these ranks, is usable.
    pub fn new(outline: &Outline, parallel: Parallel) -> Self {
        let model = outline.model;
        let names = Engine::Vllm.class(model.family).rank_names.expect("the verdict refuses a class without names");
        let split = RankSplit { ranks: parallel.tp, experts: outline.experts, expert_parallel: parallel.ep > 1 };
        let builder = StateBuilder { outline, names, split };

        let mut is_kept_whole: Vec<_> = model.weights.iter().map(|weight| !builder.is_loaded(weight)).collect();
        let mut sliced = Vec::new();
        for group in builder.fused_groups() {
            let first = &model.weights[group[0]].spec;
            let tensors =
                if first.role.is_routed() { builder.expert_tensors(&group) } else { builder.linear_tensors(&group) };
            // Scales that were made finer are kept apart from their codes, which do come back.
            if !tensors[0].is_reversible {
                group.iter().for_each(|&index| is_kept_whole[index] = true);
            }
            sliced.extend(tensors);
        }
        let (measured, constants) = builder.attention_scales();
        sliced.extend(measured);
        Self { split, sliced, constants, is_kept_whole }
    }
}

impl StateBuilder<'_> {
    fn shares_embedding_with_head(self) -> bool {
        self.outline.model.is_tied() && Engine::Vllm.class(self.outline.model.family).head == HeadRule::FollowsTie
    }

    /// KV-cache scales are, but they change their shape.
    fn is_loaded(self, Weight { spec, .. }: &Weight) -> bool {
        let is_spare_head = spec.role == Role::Head && self.shares_embedding_with_head();
        let is_unused = spec.optional && spec.role != Role::Head;
        !spec.site.draft && spec.role != Role::KvScale && !is_spare_head && !is_unused
    }

    /// The weights that vLLM holds as one, in its order.
    fn fused_groups(self) -> Vec<Vec<usize>> {
        let mut groups: Vec<(_, Vec<usize>)> = Vec::new();
        for (index, weight) in
            self.outline.model.weights.iter().enumerate().filter(|(_, weight)| self.is_loaded(weight))
        {
            let spec = &weight.spec;
            let key = self.fusion_of(weight).map(|(marker, _)| (spec.site.layer, marker, spec.parameter));
            // A layer's weights lie together, so its groups are the last ones.
            let mut recent = groups
                .iter_mut()
                .rev()
                .take_while(|(_, members)| self.weight(members[0]).spec.site.layer == spec.site.layer);
            match recent.find(|(other, _)| key.is_some() && *other == key) {
                // The key fills the value's part too.
                Some((_, members)) if self.is_also_value(weight) => members.extend([index; 2]),
                Some((_, members)) => members.push(index),
                None => groups.push((key, vec![index])),
            }
        }
        groups.into_iter().map(|(_, members)| members).collect()
    }

    fn is_also_value(self, Weight { spec, .. }: &Weight) -> bool {
        spec.role == Role::Key
            && self.outline.attention(spec.site.layer).is_some_and(|attention| attention.keys_are_values)
    }

    /// The role that stands for the parameter that a weight is fused into, and that parameter's module.
    fn fusion_of(self, Weight { spec, .. }: &Weight) -> Option<(Role, &'static str)> {
        match spec.role {
            Role::Query if self.outline.attention(spec.site.layer).is_some_and(Attention::takes_keys) => None,
            Role::ExpertDown => Some((Role::ExpertDown, "w2")),
            role if role.is_routed() => Some((Role::ExpertUp, "w13")),
            role if matches!(spec.parameter, Parameter::Weight | Parameter::Bias) => {
                let group = self.outline.model.fusion_group(role)?;
                // The outline lists only the layers that may be quantized.
                let is_whole =
                    group.marker.split().is_none() || self.outline.find(spec.site.layer, group.marker).is_some();
                is_whole.then(|| (group.marker, group.modules[0]))
            }
            _ => None,
        }
    }

    fn weight(&self, index: usize) -> &Weight {
        &self.outline.model.weights[index]
    }

    fn own_name(self, published: &str) -> String {
        renamed(published, self.names.renaming)
    }
}

/// A side of so many values, in equal slices.
fn evenly(axis: Axis, size: usize, ways: usize) -> Slicing {
    Slicing { axis, ways, each: size.div_ceil(ways), min_rows: 0 }
}

/// A small tensor of which every rank has all.
fn whole_part(name: String, dtype: Dtype, shape: Vec<usize>) -> TensorPart {
    let [rows, _] = as_matrix(&shape);
    TensorPart { name, dtype, shape, rows: 0..rows, slicing: evenly(Axis::Rows, rows, 1) }
}

//! The whole model's parameters, and its bytes under each scheme.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use narrowcast_arch::{Parameter, Role};
use narrowcast_engines::{Cluster, Engine, Status};
use narrowcast_plan::{Recipe, Scheme, planned_outline};
use narrowcast_weights::{Model, Weight};
use rayon::prelude::*;

use super::{GroupSize, SchemeSize};

/// The two tables of sizes in a report.
pub(super) struct ModelSizes {
    pub schemes: Vec<SchemeSize>,
    pub groups: Vec<GroupSize>,
}

/// How many of a layer's routed experts a token uses. A dense model has one of one.
#[derive(Clone, Copy)]
pub(super) struct ExpertUse {
    pub per_token: usize,
    pub total: usize,
}

/// The row of the report that a weight belongs to.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct GroupKey {
    /// Whether it is among the text model's parameters.
    counted: bool,
    name: &'static str,
}

type GroupSums = BTreeMap<GroupKey, u64>;

fn recipe_of(scheme: Scheme, engine: Option<Engine>) -> Recipe {
    let mut recipe = Recipe::default();
    recipe.scheme = Some(scheme);
    recipe.engine = engine;
    recipe
}

pub(super) fn model_sizes(model: &Model, engine: Option<Engine>, cluster: Cluster, experts: ExpertUse) -> ModelSizes {
    let keys: Vec<_> = model.weights.iter().map(|weight| group_of(model, weight)).collect();
    let has_experts = model.weights.iter().any(|weight| weight.spec.role.is_routed());
    let (schemes, bytes_by_scheme): (Vec<_>, Vec<_>) = Scheme::by_size(has_experts)
        .into_par_iter()
        .map(|scheme| size_under(model, &keys, scheme, engine, cluster))
        .unzip();

    let mut groups = Vec::new();
    for (key, params) in sum_by_group(&keys, model.weights.iter().map(|weight| weight.values() as u64)) {
        groups.push(GroupSize {
            group: key.name.to_owned(),
            counted: key.counted,
            params,
            active_params: active_params(key, params, experts),
            bytes: bytes_by_scheme.iter().map(|sums| Some(sums.as_ref()?[&key])).collect(),
        });
    }
    groups.sort_by_key(|group| (!group.counted, Reverse(group.params)));
    ModelSizes { schemes, groups }
}

fn group_of(model: &Model, weight: &Weight) -> GroupKey {
    let spec = &weight.spec;
    let uncounted = |name| GroupKey { counted: false, name };
    if spec.site.draft {
        return uncounted("mtp");
    }
    match spec.role {
        Role::Head if model.architecture.as_ref().is_some_and(|known| known.tied) => uncounted("tied-head"),
        Role::Vision | Role::KvScale => uncounted(spec.role.group()),
        Role::LayerScalar => uncounted("buffers"),
        _ if matches!(spec.parameter, Parameter::ChoiceBias | Parameter::ExpertTable) => uncounted("buffers"),
        _ if spec.optional => uncounted("unused"),
        Role::Other if model.architecture.is_some() => uncounted(spec.role.group()),
        role => GroupKey { counted: true, name: role.group() },
    }
}

/// `keys` and `sizes` each have one entry for each weight.
fn sum_by_group(keys: &[GroupKey], sizes: impl Iterator<Item = u64>) -> GroupSums {
    let mut sums = GroupSums::new();
    for (&key, size) in keys.iter().zip(sizes) {
        *sums.entry(key).or_default() += size;
    }
    sums
}

/// The model under a scheme, with each group's bytes unless the scheme cannot be planned.
fn size_under(
    model: &Model,
    keys: &[GroupKey],
    scheme: Scheme,
    engine: Option<Engine>,
    cluster: Cluster,
) -> (SchemeSize, Option<GroupSums>) {
    let outline = match planned_outline(model, &recipe_of(scheme, engine), cluster) {
        Ok(outline) => outline,
        Err(error) => {
            let reason = Some(error.to_string());
            return (SchemeSize { scheme, weight_bytes: None, status: Status::Refused, reason }, None);
        }
    };
    let weight_bytes = model.weights.iter().zip(&outline.formats).map(|(weight, &format)| weight.bytes_as(format));
    let group_bytes = sum_by_group(keys, weight_bytes);
    let judgement = outline.judge(engine.unwrap_or(Engine::DEFAULT), cluster);
    let size = SchemeSize {
        scheme,
        weight_bytes: Some(group_bytes.values().sum()),
        status: judgement.status,
        reason: judgement.reasons.into_iter().next(),
    };
    (size, Some(group_bytes))
}

/// The parameters of a group that one token uses.
fn active_params(key: GroupKey, params: u64, experts: ExpertUse) -> u64 {
    if !key.counted {
        0
    } else if key.name == "experts" {
        params / experts.total as u64 * experts.per_token as u64
    } else {
        params
    }
}

//! The whole model's parameters, and its bytes under each scheme.

use std::collections::BTreeMap;

use narrowcast_arch::{Parameter, Role};
use narrowcast_engines::{Engine, Parallel, Status};
use narrowcast_plan::{Recipe, Scheme, planned_outline};
use narrowcast_weights::{Model, Weight};
use rayon::prelude::*;

use crate::capacity::{GroupSize, SchemeSize};

pub(crate) fn recipe_of(scheme: Scheme, engine: Option<Engine>) -> Recipe {
    let mut recipe = Recipe::default();
    recipe.scheme = Some(scheme);
    recipe.engine = engine;
    recipe
}

/// Whether it is left out of the text model's count, and its group's name.
fn group_of(model: &Model, Weight { spec, .. }: &Weight) -> (bool, &'static str) {
    match spec.role {
        _ if spec.site.draft => (true, "mtp"),
        Role::Head if model.architecture.as_ref().is_some_and(|known| known.tied) => (true, "tied-head"),
        Role::Vision | Role::KvScale => (true, spec.role.group()),
        _ if spec.parameter == Parameter::ChoiceBias => (true, "buffers"),
        role => (role == Role::Other && model.architecture.is_some(), role.group()),
    }
}

/// `visited` is how many of how many routed experts a token uses.
pub(crate) fn sizes(
    model: &Model,
    engine: Option<Engine>,
    [visited, experts]: [usize; 2],
) -> (Vec<SchemeSize>, Vec<GroupSize>) {
    let keys = Vec::from_iter(model.weights.iter().map(|weight| group_of(model, weight)));
    let sum = |size: &dyn Fn(usize, &Weight) -> u64| {
        let mut sums = BTreeMap::new();
        model
            .weights
            .iter()
            .enumerate()
            .for_each(|(index, weight)| *sums.entry(keys[index]).or_insert(0) += size(index, weight));
        sums
    };
    let under = |&scheme: &Scheme| match planned_outline(model, &recipe_of(scheme, engine), Parallel::ONE) {
        Ok(outline) => {
            let bytes = sum(&|index, weight| weight.bytes_as(outline.formats[index]));
            let judgement = outline.judge(engine.unwrap_or(Engine::DEFAULT), Parallel::ONE);
            let weight_bytes = Some(bytes.values().sum());
            let reason = judgement.reasons.into_iter().next();
            (SchemeSize { scheme, weight_bytes, status: judgement.status, reason }, Some(bytes))
        }
        Err(error) => {
            (SchemeSize { scheme, weight_bytes: None, status: Status::Refused, reason: Some(error.to_string()) }, None)
        }
    };
    let has_experts = model.weights.iter().any(|weight| weight.spec.role.is_routed());
    let (schemes, bytes): (Vec<_>, Vec<_>) = Scheme::by_size(has_experts).par_iter().map(under).unzip();
    let group = |(key @ (uncounted, name), params): ((bool, &str), u64)| GroupSize {
        group: name.to_owned(),
        counted: !uncounted,
        params,
        active_params: match name {
            _ if uncounted => 0,
            "experts" => params / experts as u64 * visited as u64,
            _ => params,
        },
        bytes: bytes.iter().map(|sums| sums.as_ref().map(|sums| sums[&key])).collect(),
    };
    let mut groups = Vec::from_iter(sum(&|_, weight| weight.values() as u64).into_iter().map(group));
    groups.sort_by_key(|group| (!group.counted, std::cmp::Reverse(group.params)));
    (schemes, groups)
}

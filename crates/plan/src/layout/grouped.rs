//! A file for each rank, with its experts of each layer in two stacks.

use std::collections::{BTreeMap, HashMap, HashSet};

use narrowcast_arch::{Experts, MlpLayout, Parameter, Role};
use narrowcast_checkpoint::{Dtype, Grouped, GroupedLayer, Stack};
use narrowcast_codec::{Component, Format, ScaleRule};
use narrowcast_engines::Parallel;

use super::item::{Cut, Item, OutputShard, OutputTensor};
use super::naming::Naming;
use crate::{Action, Error, Layout, Placement};

/// A refusal lists the sizes that work, up to this many slices.
const MAX_LISTED_SLICES: usize = 64;

/// The indices of one layer's routed weights: by role and expert, with a bias under no expert.
type Members = HashMap<(Role, Option<usize>), usize>;

/// One place for an expert on a rank.
#[derive(Clone, Copy)]
struct Slot {
    expert: usize,
    /// Whether an earlier slot had the same slice of it.
    is_copy: bool,
}

/// The descriptor, which still lacks the common files and the config, and the ranks' files.
pub(super) fn lay_out(
    naming: &Naming,
    layout: Layout,
    placement: &Placement,
    parallel: Parallel,
) -> Result<(Grouped, Vec<OutputShard>), Error> {
    let architecture = naming.model.architecture.as_ref().expect("a placement has an architecture");
    let experts = architecture.experts().expect("a placement has experts");
    let roles: Vec<_> = experts.mlp.projections().iter().map(|projection| projection.role).collect();
    let mut by_layer = BTreeMap::<usize, Members>::new();
    for (index, weight) in naming.model.weights.iter().enumerate().filter(|(_, weight)| weight.spec.role.is_routed()) {
        let site = weight.spec.site;
        by_layer.entry(site.layer.unwrap_or(0)).or_default().insert((weight.spec.role, site.expert), index);
    }

    let ranks = parallel.tp;
    let mut grouped = Grouped {
        version: Grouped::VERSION,
        layout: layout.to_string(),
        experts: experts.count,
        hidden: experts.hidden(architecture.hidden),
        width: experts.mlp.width,
        ungated: matches!(experts.mlp.layout, MlpLayout::Ungated { .. }),
        common: Vec::new(),
        ranks: (0..ranks).map(|rank| format!("ranks/rank-{rank:05}-of-{ranks:05}.safetensors")).collect(),
        layers: Vec::new(),
        config: Default::default(),
    };
    let empty = |file: &String| OutputShard { file: file.clone(), items: Vec::new(), metadata: Vec::new() };
    let mut files: Vec<_> = grouped.ranks.iter().map(empty).collect();
    for (&number, members) in &by_layer {
        let first = members[&(Role::ExpertDown, Some(0))];
        let (module, _) =
            naming.model.weights[first].spec.name.rsplit_once(".0.").expect("an expert's name has its number");
        check_layer(naming, layout, module, members)?;
        let format = naming.actions[first].format();
        let layer = GroupedLayer {
            layer: number,
            module: module.to_owned(),
            matrices: experts.mlp.projections().iter().map(|projection| projection.name.to_owned()).collect(),
            format: format.map(|format| format.to_string()),
            scale_dtype: format.map(|format| naming.tensor_name(first, format, Component::GroupScales).dtype),
            slots: placement.slots(number).clone(),
            slices: slices(naming, experts, format, parallel)?,
        };
        let mut seen = HashSet::new();
        for (rank, file) in files.iter_mut().enumerate() {
            let (stacks, held) = grouped.stacks(&layer, rank);
            let slice = rank % layer.slices.len();
            let slots: Vec<_> =
                held.iter().map(|&expert| Slot { expert, is_copy: !seen.insert((expert, slice)) }).collect();
            for stack in &stacks {
                let roles = &roles[stack.matrices.clone()];
                file.items.push(stack_item(naming, stack, roles, &slots, members).padded());
                file.items.extend(
                    members.get(&(roles[0], None)).map(|&bias| bias_item(naming, stack, bias, &slots).padded()),
                );
            }
        }
        grouped.layers.push(layer);
    }
    for (file, metadata) in files.iter_mut().zip(grouped.rank_metadata()) {
        file.metadata = metadata.into();
    }
    Ok((grouped, files))
}

fn check_layer(naming: &Naming, layout: Layout, module: &str, members: &Members) -> Result<(), Error> {
    let is_matrix = |&index: &usize| naming.model.weights[index].spec.parameter == Parameter::Weight;
    let matrices: Vec<_> = members.values().copied().filter(is_matrix).collect();
    naming.check_alike(module, &matrices)?;
    let action = naming.actions[members[&(Role::ExpertDown, Some(0))]];
    if let Some(format) = action.format().filter(|&format| !Grouped::holds(format)) {
        return Err(Error::Refused(format!("no grouped layout holds experts in {format}. Use --layout per-expert")));
    }
    if naming.has_nvfp4_inputs && action.format() == Some(Format::Nvfp4) {
        return Err(Error::Refused(
            "no grouped layout holds the static scales of inputs. Use --layout per-expert".into(),
        ));
    }
    if layout.has_blackwell_scales() && action == Action::Encode(Format::Fp8Block, ScaleRule::Float) {
        return Err(Error::Refused("grouped-sm100 stores FP8 scales as exponents. Use convert --scales pow2".into()));
    }
    Ok(())
}

/// Each rank's part of an expert's width.
fn slices(
    naming: &Naming,
    experts: &Experts,
    format: Option<Format>,
    parallel: Parallel,
) -> Result<Vec<[usize; 2]>, Error> {
    let width = experts.mlp.width;
    let step = format.map_or(1, |format| format.slice_steps()[1]);
    // Engines deal the experts of such a family out in whole groups, with the last rank short.
    let last_may_be_short = naming.model.family.is_some_and(|family| family.native_mxfp4_ignore_list.is_some());
    let slice_width = |ways: usize| {
        if last_may_be_short {
            Some(width.div_ceil(ways).next_multiple_of(step)).filter(|size| size * (ways - 1) < width)
        } else {
            (ways == 1 || width.is_multiple_of(ways * step)).then_some(width / ways)
        }
    };
    let ways = parallel.expert_slices();
    let Some(each) = slice_width(ways) else {
        let ep = parallel.ep;
        let working = (1..=MAX_LISTED_SLICES).filter(|&ways| slice_width(ways).is_some());
        let sizes = Vec::from_iter(working.map(|ways| (ways * ep).to_string())).join(", ");
        return Err(Error::Refused(format!(
            "an expert's width of {width} does not slice {ways} ways into whole blocks of {step}. With --ep {ep}, use --tp {sizes}"
        )));
    };
    Ok((0..ways).map(|slice| [slice * each, width.min((slice + 1) * each)]).collect())
}

fn stack_item(naming: &Naming, stack: &Stack, roles: &[Role], slots: &[Slot], members: &Members) -> Item {
    let [rows, columns] = &stack.cut;
    let mut weights = Vec::new();
    let mut cuts = Vec::new();
    for slot in slots {
        for &role in roles {
            weights.push(members[&(role, Some(slot.expert))]);
            let repeats = slot.is_copy || columns.start > 0;
            cuts.push(Cut { rows: rows.clone(), columns: columns.clone(), repeats, is_zero: false });
        }
    }
    let (name, dtype, shape) = stack.values(slots.len());
    let values =
        OutputTensor { name, dtype: dtype.unwrap_or(naming.model.weights[weights[0]].unquantized_dtype()), shape };
    let scales = stack
        .scales(slots.len())
        .map(|(name, dtype, shape)| (Component::GroupScales, OutputTensor { name, dtype, shape }));
    let divisors = stack
        .divisors(slots.len())
        .map(|(name, shape)| (Component::TensorDivisor, OutputTensor { name, dtype: Dtype::F32, shape }));
    Item {
        cuts,
        grid: stack.grid.map(Box::new),
        ..Item::new(weights, values, scales.into_iter().chain(divisors).collect())
    }
}

fn bias_item(naming: &Naming, stack: &Stack, bias: usize, slots: &[Slot]) -> Item {
    let [rows, columns] = &stack.cut;
    let values = OutputTensor {
        name: format!("{}_bias", stack.name),
        dtype: naming.model.weights[bias].unquantized_dtype(),
        shape: vec![slots.len(), stack.rows()],
    };
    let cut = |slot: &Slot| Cut {
        rows: slot.expert..slot.expert + 1,
        columns: rows.clone(),
        repeats: slot.is_copy,
        // The slices' outputs are summed, so only the first adds the down projection's bias.
        is_zero: columns.start > 0,
    };
    Item { cuts: slots.iter().map(cut).collect(), ..Item::new(vec![bias; slots.len()], values, Vec::new()) }
}

//! A file for each rank, with its experts of each layer in two stacks.

use std::collections::{BTreeMap, HashMap, HashSet};

use narrowcast_arch::{Architecture, Family, Part, Role};
use narrowcast_checkpoint::{Grouped, GroupedLayer, Stack};
use narrowcast_codec::{FP8_BLOCK, Format, MX_GROUP, ScaleRule};

use super::{Cut, Item, OutputShard, OutputTensor, Writing};
use crate::{Action, Error, Layout, Parallel, Placement};

/// One layer's routed weights: by role and expert, with a bias under no expert.
type Members = HashMap<(Role, Option<usize>), usize>;

/// The descriptor, which still lacks the common files and the config, and the ranks' files.
pub(super) fn lay_out(
    writing: &Writing,
    layout: Layout,
    placement: &Placement,
    Parallel { tp, ep, .. }: Parallel,
) -> Result<(Grouped, Vec<OutputShard>), Error> {
    let (weights, architecture) =
        (&writing.model.weights, writing.model.architecture.as_ref().expect("a placement has an architecture"));
    let experts = architecture.experts.as_ref().expect("and experts");
    let roles: &[Role] = match architecture.family {
        Family::GptOss => &[Role::ExpertGateUp, Role::ExpertDown],
        _ => &[Role::ExpertGate, Role::ExpertUp, Role::ExpertDown],
    };
    let mut by_layer = BTreeMap::<usize, Members>::new();
    for (index, weight) in weights.iter().enumerate().filter(|(_, weight)| weight.spec.role.is_routed()) {
        by_layer
            .entry(weight.spec.site.layer.unwrap_or(0))
            .or_default()
            .insert((weight.spec.role, weight.spec.site.expert), index);
    }
    let mut grouped = Grouped {
        version: Grouped::VERSION,
        layout: layout.to_string(),
        experts: experts.count,
        hidden: architecture.hidden,
        width: experts.width,
        common: Vec::new(),
        ranks: (0..tp).map(|rank| format!("ranks/rank-{rank:05}-of-{tp:05}.safetensors")).collect(),
        layers: Vec::new(),
        config: Default::default(),
    };
    let mut files = Vec::from_iter(grouped.ranks.iter().map(|file| OutputShard {
        file: file.clone(),
        items: Vec::new(),
        metadata: Vec::new(),
    }));
    for (&number, members) in &by_layer {
        let matrices =
            Vec::from_iter(members.values().copied().filter(|&index| weights[index].spec.part == Part::Weight));
        let first = members[&(Role::ExpertDown, Some(0))];
        let (module, _) = weights[first].spec.name.rsplit_once(".0.").expect("an expert's name has its number");
        writing.check_alike(module, &matrices)?;
        if layout == Layout::GroupedSm100
            && writing.actions[first] == Action::Encode(Format::Fp8Block, ScaleRule::Float)
        {
            return Err(Error::Refused(
                "grouped-sm100 stores FP8 scales as exponents. Use convert --scales pow2".into(),
            ));
        }
        let (format, leaf) = (writing.actions[first].format(), |role: &Role| {
            weights[members[&(*role, Some(0))]].spec.module().rsplit('.').next().map(str::to_owned)
        });
        let layer = GroupedLayer {
            layer: number,
            module: module.to_owned(),
            matrices: roles.iter().filter_map(leaf).collect(),
            format: format.map(|format| format.name().to_owned()),
            scale_dtype: format.map(|format| writing.scale_dtype(first, format)),
            slots: placement.slots(number).clone(),
            slices: slices(architecture, format, [tp, ep])?,
        };
        let mut seen = HashSet::new();
        for (rank, file) in files.iter_mut().enumerate() {
            let (stacks, slots) = grouped.stacks(&layer, rank);
            let repeats =
                Vec::from_iter(slots.iter().map(|&expert| (expert, !seen.insert((expert, rank % layer.slices.len())))));
            stacks.iter().for_each(|stack| {
                file.items.extend(items(writing, stack, &roles[stack.matrices.clone()], &repeats, members))
            });
        }
        grouped.layers.push(layer);
    }
    files.iter_mut().zip(grouped.marks()).for_each(|(file, marks)| file.metadata = marks.into());
    Ok((grouped, files))
}

/// Each rank's part of an expert's width.
fn slices(architecture: &Architecture, format: Option<Format>, [tp, ep]: [usize; 2]) -> Result<Vec<[usize; 2]>, Error> {
    let width = architecture.experts.as_ref().map_or(0, |experts| experts.width);
    let step = format.map_or(1, |format| match format {
        Format::Fp8Block => FP8_BLOCK,
        Format::Fp8Channel => 1,
        Format::Mxfp4 => MX_GROUP,
    });
    // gpt-oss is dealt out in whole groups, with the last rank short.
    let size = |ways: usize| match architecture.family {
        Family::GptOss => Some(width.div_ceil(ways).next_multiple_of(step)).filter(|size| size * (ways - 1) < width),
        _ => (ways == 1 || width.is_multiple_of(ways * step)).then_some(width / ways),
    };
    let Some(each) = size(tp / ep) else {
        let working = Vec::from_iter((1..=64).filter(|&ways| size(ways).is_some()).map(|ways| (ways * ep).to_string()))
            .join(", ");
        return Err(Error::Refused(format!(
            "an expert's width of {width} does not slice {} ways into whole blocks of {step}. With --ep {ep}, use --tp {working}",
            tp / ep
        )));
    };
    Ok((0..tp / ep).map(|slice| [slice * each, width.min((slice + 1) * each)]).collect())
}

/// A stack and any bias of it. Each slot has its expert, and whether an earlier slot had that.
fn items(writing: &Writing, stack: &Stack, roles: &[Role], slots: &[(usize, bool)], members: &Members) -> Vec<Item> {
    let [rows, columns] = &stack.cut;
    let matrices = slots
        .iter()
        .flat_map(|&(expert, repeats)| roles.iter().map(move |&role| (members[&(role, Some(expert))], repeats)));
    let cut = |repeats: bool| Cut {
        rows: rows.clone(),
        columns: columns.clone(),
        repeats: repeats || columns.start > 0,
        is_zero: false,
    };
    let (weights, cuts): (Vec<_>, _) = matrices.map(|(index, repeats)| (index, cut(repeats))).unzip();
    let (name, dtype, shape) = stack.values(slots.len());
    let values = OutputTensor { name, dtype: dtype.unwrap_or(writing.float_dtype(weights[0])), shape };
    let scales = stack.scales(slots.len()).map(|(name, dtype, shape)| OutputTensor { name, dtype, shape });
    let bias = members.get(&(roles[0], None)).map(|&index| {
        let values = OutputTensor {
            name: format!("{}_bias", stack.name),
            dtype: writing.float_dtype(index),
            shape: vec![slots.len(), stack.rows()],
        };
        // The slices' outputs are summed, so only the first adds the down projection's bias.
        let cut = |&(expert, repeats): &(usize, bool)| Cut {
            rows: expert..expert + 1,
            columns: rows.clone(),
            repeats,
            is_zero: columns.start > 0,
        };
        Item { cuts: slots.iter().map(cut).collect(), ..Item::new(vec![index; slots.len()], values, None) }
    });
    [Item { cuts, grid: stack.grid, ..Item::new(weights, values, scales) }]
        .into_iter()
        .chain(bias)
        .map(Item::padded)
        .collect()
}

//! Presents a grouped folder as the ordinary checkpoint that it came from, with experts one by one.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use narrowcast_codec::Format;
use rayon::prelude::*;
use safetensors::Dtype;

use super::{Grouped, GroupedLayer, Stack};
use crate::assembly::{Assembly, RowReader, Tile};
use crate::{Checkpoint, Error, GROUPED, Span, Store, Tensor, element_of, header, read_json, scale_type_of};

const LARGEST_SIZE: usize = 1 << 24;

pub(crate) fn open(store: &dyn Store) -> Result<Checkpoint<'_>, Error> {
    let fault = |problem: &str| Error::invalid(store.describe(GROUPED), problem);
    let document: serde_json::Value = read_json(store, GROUPED)?;
    if document["version"] != Grouped::VERSION {
        return Err(fault(&format!(
            "is of version {}, and this release reads {}. Upgrade narrowcast",
            document["version"],
            Grouped::VERSION
        )));
    }
    let grouped: Grouped = serde_json::from_value(document)
        .map_err(|error| fault(&format!("is not valid: {error}. Restore the original")))?;
    if let Some(layer) = grouped.layers.iter().find(|layer| !is_sound(&grouped, layer)) {
        return Err(fault(&format!("does not place every expert of {} whole. Restore the original", layer.module)));
    }
    let files = [&grouped.common[..], &grouped.ranks].concat();
    if let Some(file) = files.iter().find(|file| !store.files().contains_key(*file)) {
        return Err(Error::invalid(
            store.describe(file),
            format!("is missing, and {GROUPED} names it. Copy every rank's file"),
        ));
    }
    let marks = grouped.marks();
    let mut headers = files
        .par_iter()
        .enumerate()
        .map(|(shard, file)| {
            let (tensors, metadata) = header::read_with_metadata(store, file, shard)?;
            let rank = shard.checked_sub(grouped.common.len());
            if rank.is_some_and(|rank| marks[rank].iter().any(|(key, mark)| metadata[key] != *mark)) {
                return Err(Error::invalid(
                    store.describe(file),
                    "is of another rank or placement. Use the files of one repack",
                ));
            }
            Ok(tensors)
        })
        .collect::<Result<Vec<_>, _>>()?;
    let mut found = ExpertTensors::default();
    for (rank, tensors) in headers.split_off(grouped.common.len()).iter().enumerate() {
        let stored = tensors.iter().map(|tensor| (tensor.name.as_str(), tensor)).collect();
        for layer in &grouped.layers {
            let (stacks, slots) = grouped.stacks(layer, rank);
            stacks.iter().try_for_each(|stack| found.add_stack(&grouped, layer, stack, slots, &stored)).map_err(
                |name| {
                    Error::invalid(
                        store.describe(&grouped.ranks[rank]),
                        format!("lacks tensor {name} as {GROUPED} describes it. Use the files of one repack"),
                    )
                },
            )?;
        }
    }
    let mut tensors = headers.concat();
    let mut assemblies = Vec::new();
    for (name, (dtype, shape, tiles)) in found.0 {
        let row_bytes = shape[1] * dtype.bitsize() / 8;
        let span = match &tiles[..] {
            [Tile { span, reader: None, .. }] => *span,
            _ => Span { shard: files.len() + assemblies.len(), offset: 0, len: shape[0] * row_bytes },
        };
        assemblies.extend((span.shard >= files.len()).then_some(Assembly { row_bytes, tiles }));
        tensors.push(Tensor { name, dtype, shape: shape.to_vec(), span });
    }
    Ok(Checkpoint {
        layout: Some(grouped.layout),
        assemblies,
        ..Checkpoint::of_parts(store, grouped.config, files, tensors)?
    })
}

fn is_sound(grouped: &Grouped, layer: &GroupedLayer) -> bool {
    let format = layer.format();
    let has_known_types = match format {
        Some(_) => layer.scale_dtype.and_then(scale_type_of).is_some(),
        None => layer.format.is_none() && layer.scale_dtype.is_none(),
    };
    let has_whole_groups = [grouped.hidden, grouped.width]
        .iter()
        .all(|size| size.is_multiple_of(format.map_or(1, Format::column_multiple)));
    let step = format.map_or(1, |format| format.slice_steps()[1]);
    let follows =
        |end, &[start, next]: &[usize; 2]| (start == end && start < next && start % step == 0).then_some(next);
    let placed = BTreeSet::from_iter(layer.slots.iter().flatten());
    [grouped.experts, grouped.hidden, grouped.width].iter().all(|size| (1..=LARGEST_SIZE).contains(size))
        && ["grouped", Grouped::BLACKWELL].contains(&grouped.layout.as_str())
        && (2..=3).contains(&layer.matrices.len())
        && has_known_types
        && has_whole_groups
        && layer.slots.len() * layer.slices.len() == grouped.ranks.len()
        && layer.slices.iter().try_fold(0, follows) == Some(grouped.width)
        && placed.len() == grouped.experts
        && placed.last() == Some(&&(grouped.experts - 1))
}

/// Each ordinary tensor's type, shape and tiles.
#[derive(Default)]
struct ExpertTensors(BTreeMap<String, (Dtype, [usize; 2], Vec<Tile>)>);

impl ExpertTensors {
    /// Fails with the name of a tensor that is missing or of the wrong shape.
    fn add_stack(
        &mut self,
        grouped: &Grouped,
        layer: &GroupedLayer,
        stack: &Stack,
        slots: &[usize],
        stored: &HashMap<&str, &Tensor>,
    ) -> Result<(), String> {
        let find = |(name, dtype, shape): (String, Option<Dtype>, Vec<usize>)| {
            let fits = |tensor: &&Tensor| {
                tensor.shape == shape && dtype.map_or(element_of(tensor.dtype).is_some(), |dtype| dtype == tensor.dtype)
            };
            stored.get(name.as_str()).copied().filter(fits).ok_or(name)
        };
        let values = find(stack.values(slots.len()))?;
        let scales =
            stack.scales(slots.len()).map(|(name, dtype, shape)| find((name, Some(dtype), shape))).transpose()?;
        let bias = format!("{}_bias", stack.name);
        let bias = stored
            .contains_key(bias.as_str())
            .then(|| find((bias, None, vec![slots.len(), stack.rows()])))
            .transpose()?;
        let Stack { cut: [rows, columns], whole, .. } = stack;
        let parts = stack.matrices.len();
        for (slot, &expert) in slots.iter().enumerate() {
            for (part, leaf) in layer.matrices[stack.matrices.clone()].iter().enumerate() {
                let name = format!("{}.{expert}.{leaf}.weight", layer.module);
                let place = slot * parts + part;
                let places = slots.len() * parts;
                let stored = |count: usize| stack.grid.map_or(count, |grid| grid.format.code_bytes(1, count));
                let cut = [rows.clone(), stored(columns.start)..stored(columns.end)];
                self.add(
                    name.clone(),
                    values.dtype,
                    [whole[0], stored(whole[1])],
                    cut,
                    values.span.share(place, places),
                    None,
                )?;
                if let Some(((grid, scales), dtype)) = stack.grid.zip(scales).zip(layer.scale_dtype) {
                    let [height, width] = grid.format.group_shape(whole[1]);
                    let cut = [
                        rows.start / height..rows.end.div_ceil(height),
                        columns.start / width..columns.end.div_ceil(width),
                    ];
                    let across = cut[1].len();
                    let scale_type = scale_type_of(dtype).expect("the descriptor was checked");
                    let convert = move |stored: &[u8], row: usize| {
                        let mut bytes = Vec::new();
                        for column in 0..across {
                            // A value that the type does not hold is damage, and shows as that.
                            let scale = grid.value(stored, part, [row, column]);
                            let is_exact = scale_type.write(scale, &mut Vec::new());
                            scale_type.write(if is_exact { scale } else { f32::NAN }, &mut bytes);
                        }
                        bytes
                    };
                    let is_same = grid.is_row_major() && dtype.bitsize() == scales.dtype.bitsize();
                    let span =
                        if is_same { scales.span.share(place, places) } else { scales.span.share(slot, slots.len()) };
                    let reader = (!is_same).then(|| Box::new(convert) as RowReader);
                    self.add(
                        format!("{name}_scale"),
                        dtype,
                        grid.format.scale_shape(whole[0], whole[1]),
                        cut,
                        span,
                        reader,
                    )?;
                }
                // Of the ranks that slice an expert, the first has the down projection's bias.
                if let Some(bias) = bias.filter(|_| columns.start == 0) {
                    let name = format!("{}.{leaf}_bias", layer.module);
                    let cut = [expert..expert + 1, rows.clone()];
                    self.add(name, bias.dtype, [grouped.experts, whole[0]], cut, bias.span.share(place, places), None)?;
                }
            }
        }
        Ok(())
    }

    fn add(
        &mut self,
        name: String,
        dtype: Dtype,
        shape: [usize; 2],
        [rows, columns]: [std::ops::Range<usize>; 2],
        span: Span,
        reader: Option<RowReader>,
    ) -> Result<(), String> {
        let (known, _, tiles) = self.0.entry(name.clone()).or_insert((dtype, shape, Vec::new()));
        let size = dtype.bitsize() / 8;
        let bytes = columns.start * size..columns.end * size;
        let is_copy = tiles.iter().any(|tile| tile.rows == rows && tile.bytes == bytes);
        tiles.push(Tile { span, rows, bytes, reader, is_copy });
        if *known == dtype { Ok(()) } else { Err(name) }
    }
}

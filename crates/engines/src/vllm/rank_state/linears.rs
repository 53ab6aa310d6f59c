//! A rank's tensors for everything but the routed experts.

use std::ops::Range;

use narrowcast_arch::{Role, RowSegment, Split};
use narrowcast_checkpoint::{Axis, Dtype, RankTensor, Slicing, Tensor, TensorPart, as_matrix};
use narrowcast_codec::Component;
use narrowcast_weights::Weight;

use super::{Origin, SlicedTensor, StateBuilder, evenly, whole_part};
use crate::VOCAB_PADDING;

impl StateBuilder<'_> {
    /// The values or codes of some fused weights, and then their scales.
    pub(super) fn linear_tensors(self, group: &[usize]) -> Vec<SlicedTensor> {
        let first = self.weight(group[0]);
        let Some(format) = first.format else { return vec![self.stored(group, Component::Codes, "", first.dtype)] };
        let of_component = |component| {
            let name = self.outline.convention.tensor_name(format, component).expect("the verdict is usable");
            // The loader converts floats by value, and must not convert codes or exponents.
            let stored = self.outline.model.stored_tensor(first, component).dtype;
            match component {
                Component::TensorDivisor | Component::Shape => self.whole_on_each_rank(group, component, name.suffix),
                _ => {
                    self.stored(group, component, name.suffix, if stored.bitsize() == 8 { name.dtype } else { stored })
                }
            }
        };
        format.components().map(of_component).collect()
    }

    fn stored(self, group: &[usize], component: Component, suffix: &str, dtype: Dtype) -> SlicedTensor {
        let mut parts = Vec::new();
        let mut origins = Vec::new();
        for weight in group.iter().map(|&index| self.weight(index)) {
            let Tensor { name, dtype, shape, span } = self.outline.model.stored_tensor(weight, component);
            for rows in self.segments(weight, shape[0]) {
                let slicing = self.slicing(weight, [rows.len(), as_matrix(shape)[1]]);
                parts.push(TensorPart { name: name.clone(), dtype: *dtype, shape: shape.clone(), rows, slicing });
                origins.push(vec![Origin::Plain(*span)]);
            }
        }
        let described = RankTensor { name: format!("{}{suffix}", self.name_of(group)), dtype, stacked: false, parts };
        SlicedTensor { described, weight: group[0], origins, is_reversible: true, is_added_once: false }
    }

    /// NVFP4's divisor, once for each run of the fused rows, or INT4's shape. That has room for one matrix's.
    fn whole_on_each_rank(self, group: &[usize], component: Component, suffix: &str) -> SlicedTensor {
        let mut parts = Vec::new();
        let mut origins = Vec::new();
        for weight in group.iter().map(|&index| self.weight(index)) {
            let Tensor { name, dtype, shape, span } = self.outline.model.stored_tensor(weight, component);
            for _ in self.segments(weight, weight.matrix()[0]) {
                parts.push(whole_part(name.clone(), *dtype, vec![shape.iter().product()]));
                origins.push(vec![Origin::Plain(*span)]);
            }
        }
        let is_reversible = component == Component::TensorDivisor;
        if !is_reversible {
            parts.truncate(1);
            origins.truncate(1);
        }
        let name = format!("{}{suffix}", self.name_of(group));
        let described = RankTensor { name, dtype: parts[0].dtype, stacked: false, parts };
        SlicedTensor { described, weight: group[0], origins, is_reversible, is_added_once: false }
    }

    fn name_of(self, group: &[usize]) -> String {
        let first = self.weight(group[0]);
        if first.spec.role == Role::Embedding && self.shares_embedding_with_head() {
            return self.own_name("lm_head.weight");
        }
        let name = match (self.fusion_of(first), &first.spec.name.rsplitn(3, '.').collect::<Vec<_>>()[..]) {
            (Some((_, fused)), [leaf, _, parent]) => format!("{parent}.{fused}.{leaf}"),
            _ => first.spec.name.clone(),
        };
        self.own_name(&name)
    }

    /// The runs that are each sliced on their own, of a weight's values, codes or scales, which have so many rows.
    fn segments(self, Weight { spec, .. }: &Weight, rows: usize) -> Vec<Range<usize>> {
        let tower = self.outline.model.architecture.as_ref().and_then(|known| known.vision_tower);
        let of_tower = tower.filter(|tower| tower.is_fused_attention(&spec.name)).map(|_| vec![RowSegment::new(1); 3]);
        let Some(runs) = of_tower.or(self.outline.row_segments(spec.site, spec.role, spec.parameter)) else {
            return Vec::from_iter(std::iter::once(0..rows));
        };
        let share = |count: usize| runs[..count].iter().map(|run| run.rows).sum::<usize>();
        let end = |count: usize| rows * share(count) / share(runs.len());
        (0..runs.len()).map(|index| end(index)..end(index + 1)).collect()
    }

    /// That of a weight's values, codes or scales, which have this shape.
    fn slicing(self, Weight { spec, .. }: &Weight, [rows, columns]: [usize; 2]) -> Slicing {
        let ranks = self.split.ranks;
        match (spec.role, self.outline.split_of(spec)) {
            (Role::Embedding | Role::PerLayerEmbedding | Role::Head, _) => {
                let each = rows.next_multiple_of(VOCAB_PADDING) / ranks;
                Slicing { axis: Axis::Rows, ways: ranks, each, min_rows: each }
            }
            (Role::Key | Role::Value, _) => {
                let kv_heads = self.outline.attention_heads(spec.site.layer).map_or(ranks, |[_, kv_heads]| kv_heads);
                evenly(Axis::Rows, rows, ranks.min(kv_heads))
            }
            (Role::Norm, _) => {
                let segments = self.outline.row_segments(spec.site, spec.role, spec.parameter);
                evenly(Axis::Rows, rows, segments.map_or(1, |segments| segments[0].ways(ranks)))
            }
            (role, _) if role.is_recurrent_parameter() => evenly(Axis::Rows, rows, ranks),
            (Role::Sinks, _) | (_, Some(Split::Rows)) => evenly(Axis::Rows, rows, ranks),
            // A bias, or a scale for each row, is whole on every rank.
            (_, Some(Split::Columns)) if columns > 1 => evenly(Axis::Columns, columns, ranks),
            _ => evenly(Axis::Rows, rows, 1),
        }
    }
}

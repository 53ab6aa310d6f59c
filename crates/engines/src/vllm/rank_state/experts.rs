//! A rank's stacks of routed experts.

use narrowcast_arch::{Parameter, Role};
use narrowcast_checkpoint::{Axis, Dtype, EXPERT_MARK, RankTensor, Slicing, TensorPart};
use narrowcast_codec::{Codec, Component, FP8_BLOCK, Format};
use narrowcast_weights::{Convention, Weight};

use super::{Origin, SlicedTensor, StateBuilder, evenly, whole_part};
use crate::kernels::entry::{MARLIN_TILES, finer_block};
use crate::names::experts_module;

/// One of the tensors of each expert's matrix, as a stack holds it.
#[derive(Clone, Copy)]
struct ExpertTensor {
    component: Component,
    /// How many values of the matrix an element stands for, down and across.
    unit: [usize; 2],
    /// How many times finer that is than what is stored.
    factor: usize,
}

impl StateBuilder<'_> {
    /// `w13` or `w2` of one layer: its bias, or its values or codes and then their scales.
    pub(super) fn expert_tensors(self, group: &[usize]) -> Vec<SlicedTensor> {
        let first = self.weight(group[0]);
        if first.spec.parameter == Parameter::Bias {
            return vec![self.bias_stack(group[0])];
        }
        let in_an_element = first.format.map_or(1, |format| code_dtype(first).bitsize() / format.spec().packing.bits());
        let mut tensors = vec![ExpertTensor { component: Component::Codes, unit: [1, in_an_element], factor: 1 }];
        if let Some(format) = first.format {
            let [_, columns] = first.matrix();
            let is_cut = format == Format::Fp8Block && self.slices() > 1;
            let block = if is_cut { finer_block(self.slice_width(first)) } else { FP8_BLOCK };
            let factor = FP8_BLOCK / block;
            let unit = format.group_shape(columns).map(|side| side / factor);
            tensors.push(ExpertTensor { component: Component::GroupScales, unit, factor });
        }
        let mut stacks = Vec::from_iter(tensors.into_iter().map(|tensor| self.stack(group, tensor)));
        match first.format.map(Format::codec) {
            None | Some(Codec::Fp8 | Codec::Mxfp4) => {}
            Some(Codec::Nvfp4) => {
                stacks.push(self.small_stack(group, Component::TensorDivisor, "weight_global_scale"));
                // The loader wants these even where inputs stay unquantized. Nothing then reads their values.
                let unread = self.small_stack(group, Component::TensorDivisor, "input_global_scale");
                stacks.push(SlicedTensor { is_reversible: false, ..unread });
            }
            Some(Codec::Int4) => {
                stacks.push(SlicedTensor {
                    is_reversible: false,
                    ..self.small_stack(group, Component::Shape, "weight_shape")
                });
            }
        }
        stacks
    }

    /// A row for each expert, with the divisor of each of its matrices, or the shape of the first.
    fn small_stack(self, group: &[usize], component: Component, leaf: &str) -> SlicedTensor {
        let model = self.outline.model;
        let matrices = group.len() / self.split.experts;
        let (parts, shape) = match component {
            Component::Shape => (1, vec![2]),
            _ if matrices == 1 => (1, Vec::new()),
            _ => (matrices, vec![1]),
        };
        let part_of = |&index: &usize| {
            let weight = self.weight(index);
            let name = format!("{}_global_scale", name_for_any_expert(weight));
            whole_part(name, model.stored_tensor(weight, component).dtype, shape.clone())
        };
        let origin = |&index: &usize| Origin::Plain(model.stored_tensor(self.weight(index), component).span);
        let origins =
            (0..parts).map(|matrix| group.iter().skip(matrix).step_by(matrices).map(origin).collect()).collect();
        let parts = Vec::from_iter(group[..parts].iter().map(part_of));
        let name = self.stack_name(self.weight(group[0]), leaf);
        let described = RankTensor { name, dtype: parts[0].dtype, stacked: true, parts };
        SlicedTensor { described, weight: group[0], origins, is_reversible: true, is_added_once: false }
    }

    fn stack(self, group: &[usize], tensor: ExpertTensor) -> SlicedTensor {
        // The group has the first expert's matrices, then the second's, and so on.
        let matrices = group.len() / self.split.experts;
        let parts: Vec<_> = group[..matrices].iter().map(|&index| self.part(self.weight(index), tensor)).collect();
        let origin = |weight: &Weight| match tensor.component {
            Component::Codes if weight.transposed => Origin::Transposed(weight.data),
            Component::Codes => Origin::Plain(weight.data),
            _ if tensor.factor > 1 => Origin::Coarser { span: weight.side_tensors[0].span, factor: tensor.factor },
            _ => Origin::Plain(weight.side_tensors[0].span),
        };
        let of_matrix =
            |matrix| group.iter().skip(matrix).step_by(matrices).map(|&index| origin(self.weight(index))).collect();

        let first = self.weight(group[0]);
        let suffix =
            match first.format {
                None => "",
                Some(_) if self.outline.convention == Convention::NativeMxfp4 => {
                    if tensor.component == Component::Codes { "" } else { "_scale" }
                }
                Some(format) => {
                    self.outline.convention.tensor_name(format, tensor.component).expect("it is declared").suffix
                }
            };
        // The loader converts by value, so MXFP4's bytes must be plain ones.
        let dtype = if first.format == Some(Format::Mxfp4) { Dtype::U8 } else { parts[0].dtype };
        SlicedTensor {
            described: RankTensor {
                name: self.stack_name(first, &format!("weight{suffix}")),
                dtype,
                stacked: true,
                parts,
            },
            weight: group[0],
            origins: (0..matrices).map(of_matrix).collect(),
            is_reversible: tensor.factor == 1,
            is_added_once: false,
        }
    }

    fn part(self, weight: &Weight, ExpertTensor { component, unit, .. }: ExpertTensor) -> TensorPart {
        let [rows, columns] = weight.matrix();
        let shape = [rows.div_ceil(unit[0]), columns.div_ceil(unit[1])];
        let width = self.slice_width(weight);
        let ways = self.slices();
        let slicing = match weight.spec.role {
            // A scale for each row is whole on every rank.
            Role::ExpertDown if unit[1] >= columns => evenly(Axis::Rows, shape[0], 1),
            Role::ExpertDown => Slicing { axis: Axis::Columns, ways, each: width.div_ceil(unit[1]), min_rows: 0 },
            Role::ExpertGateUp => Slicing { axis: Axis::Rows, ways, each: 2 * width, min_rows: 0 },
            _ => {
                // The loader fills a padded parameter from its start, so the padding between gate and up is stored.
                let is_padded = weight.format == Some(Format::Mxfp4) && self.outline.fp8_inputs.of_mxfp4_experts;
                let min_rows = if is_padded { width.next_multiple_of(MARLIN_TILES.width) } else { 0 };
                Slicing { axis: Axis::Rows, ways, each: width.div_ceil(unit[0]), min_rows }
            }
        };
        let name = name_for_any_expert(weight);
        let is_named_packed = weight.format.is_some_and(|format| !format.has_only_codes_and_scales());
        let (name, dtype) = match component {
            Component::Codes if is_named_packed => (format!("{name}_packed"), weight.dtype),
            Component::Codes => (name, code_dtype(weight)),
            _ => (format!("{name}_scale"), weight.side_tensors[0].dtype),
        };
        TensorPart { name, dtype, shape: shape.into(), rows: 0..shape[0], slicing }
    }

    /// The checkpoint has a row of biases for each expert.
    fn bias_stack(self, index: usize) -> SlicedTensor {
        let bias = self.weight(index);
        let [experts, length] = bias.matrix();
        let is_down = bias.spec.role == Role::ExpertDown;
        let slicing = if is_down {
            evenly(Axis::Rows, length, 1)
        } else {
            Slicing { axis: Axis::Rows, ways: self.slices(), each: 2 * self.slice_width(bias), min_rows: 0 }
        };
        let part = TensorPart {
            name: bias.spec.name.clone(),
            dtype: bias.dtype,
            shape: vec![length],
            rows: 0..length,
            slicing,
        };
        SlicedTensor {
            described: RankTensor {
                name: self.stack_name(bias, "bias"),
                dtype: bias.dtype,
                stacked: true,
                parts: vec![part],
            },
            weight: index,
            origins: vec![(0..experts).map(|expert| Origin::Plain(bias.data.share(expert, experts))).collect()],
            is_reversible: false,
            is_added_once: is_down && self.slices() > 1,
        }
    }

    fn stack_name(self, weight: &Weight, leaf: &str) -> String {
        let module = experts_module(&weight.spec.name).expect("an expert's name has its module");
        let (_, stack) = self.fusion_of(weight).expect("experts are fused");
        self.own_name(&format!("{module}.routed_experts.{stack}_{leaf}"))
    }

    fn slices(self) -> usize {
        if self.split.expert_parallel { 1 } else { self.split.ranks }
    }

    /// How much of an expert's width a rank has, in a weight's layer. Native MXFP4 is dealt out in whole groups.
    fn slice_width(self, weight: &Weight) -> usize {
        let down = self.outline.find(weight.spec.site.layer, Role::ExpertDown).expect("the layer has experts");
        let step = down.format.map_or(1, Format::column_multiple);
        down.columns.div_ceil(self.slices()).next_multiple_of(step)
    }
}

fn name_for_any_expert(first: &Weight) -> String {
    first.spec.name.replacen(".experts.0.", &format!(".experts.{EXPERT_MARK}."), 1)
}

fn code_dtype(weight: &Weight) -> Dtype {
    if weight.format == Some(Format::Mxfp4) { Dtype::U8 } else { weight.dtype }
}

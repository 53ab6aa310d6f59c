//! The names, types and shapes of the output's tensors.

use std::collections::HashMap;

use narrowcast_arch::{Architecture, ExpertStorage, Role};
use narrowcast_checkpoint::Dtype;
use narrowcast_codec::{Codec, Component, Format};
use narrowcast_engines::Stacks;
use narrowcast_weights::conventions::TensorName;
use narrowcast_weights::{Convention, Model};

use super::item::{Item, OutputTensor};
use crate::{Action, Error};

const USUAL_STACKS: [&str; 2] = ["experts.gate_up_proj", "experts.down_proj"];

/// What decides the tensors' names and types.
pub(crate) struct Naming<'a> {
    pub model: &'a Model<'a>,
    pub actions: &'a [Action],
    pub convention: Convention,
    /// Set if the decoder's experts are stacked, where their family has a choice.
    pub stacks: Option<Stacks>,
    /// Whether scales keep the type that the source gave them.
    pub is_repack: bool,
    /// Whether each NVFP4 matrix has a static scale for its inputs.
    pub has_nvfp4_inputs: bool,
}

impl Naming<'_> {
    /// An item for each weight whose role is taken, or for each stack of them.
    pub(super) fn items(&self, takes: impl Fn(Role) -> bool) -> Result<Vec<Item>, Error> {
        let mut groups: Vec<(Option<String>, Vec<usize>)> = Vec::new();
        let mut places = HashMap::new();
        for index in (0..self.actions.len()).filter(|&index| takes(self.model.weights[index].spec.role)) {
            let stack = self.stack_name(index);
            let place = stack.clone().map_or(groups.len(), |name| *places.entry(name).or_insert(groups.len()));
            if place == groups.len() {
                groups.push((stack, Vec::new()));
            }
            groups[place].1.push(index);
        }
        groups.into_iter().map(|(stack, weights)| self.item(stack, weights)).collect()
    }

    /// The name of the stack that a weight goes into, if it goes into one.
    fn stack_name(&self, index: usize) -> Option<String> {
        let spec = &self.model.weights[index].spec;
        let (block, _) = spec.name.split_once(".experts.").filter(|_| spec.site.expert.is_some())?;
        let [inputs, down] = match (self.model.family?.expert_storage, self.actions[index].format()) {
            (ExpertStorage::StackedAndTransposed, _) => USUAL_STACKS,
            (ExpertStorage::StackedUnlessQuantized(names), None) => names,
            // Every loader of draft layers takes experts one by one.
            _ if self.stacks.filter(|_| !spec.site.draft)?.as_w13 => ["experts.w13", "experts.w2"],
            _ => USUAL_STACKS,
        };
        Some(format!("{block}.{}", if spec.role == Role::ExpertDown { down } else { inputs }))
    }

    fn item(&self, stack: Option<String>, weights: Vec<usize>) -> Result<Item, Error> {
        let index = weights[0];
        let first = &self.model.weights[index];
        let name = stack.as_ref().unwrap_or(&first.spec.name);
        let mut shape = first.spec.shape.clone();
        if stack.is_some() {
            self.check_alike(name, &weights)?;
            let experts =
                self.model.architecture.as_ref().and_then(Architecture::experts).expect("a stack has experts");
            shape = vec![experts.count, shape[0] * weights.len() / experts.count, shape[1]];
        }
        let Some(format) = self.actions[index].format() else {
            let storage = self.model.family.map(|family| family.expert_storage);
            let are_stacks_transposed = storage == Some(ExpertStorage::StackedAndTransposed)
                || self.stacks.is_some_and(|stacks| stacks.are_transposed);
            let transposed = stack.is_some() && are_stacks_transposed;
            if transposed {
                shape.swap(1, 2);
            }
            let values = OutputTensor { name: name.clone(), dtype: first.unquantized_dtype(), shape };
            return Ok(Item { transposed, ..Item::new(weights, values, Vec::new()) });
        };

        if stack.is_some() && !format.has_only_codes_and_scales() {
            return Err(Error::Refused(format!("no engine loads {format} experts in stacks. Use --layout per-expert")));
        }
        let (outer, &matrix) = shape.split_last_chunk().expect("only matrices are quantized");
        let [part_rows, _] = first.matrix();
        if matrix[0] != part_rows && !part_rows.is_multiple_of(format.slice_steps()[0]) {
            return Err(Error::Refused(format!(
                "{name} would have gate and up meet within a block of scales. Use --layout per-expert"
            )));
        }
        let has_bare_scales = stack.is_some() && self.stacks.is_some_and(|stacks| stacks.bare_scales);
        let input_divisor = (self.has_nvfp4_inputs && format == Format::Nvfp4).then_some(Component::InputDivisor);
        let mut tensors = format.components().chain(input_divisor).map(|component| {
            let TensorName { suffix, dtype } = self.tensor_name(index, format, component);
            let suffix = if has_bare_scales && component == Component::GroupScales { "_scale" } else { suffix };
            let shape = [outer, &self.shape_of(first.spec.role, format, component, dtype, matrix)].concat();
            (component, OutputTensor { name: TensorName::join(name, suffix), dtype, shape })
        });
        let (_, codes) = tensors.next().expect("every format has codes");
        Ok(Item::new(weights, codes, tensors.collect()))
    }

    /// That of one matrix's part of a tensor.
    fn shape_of(
        &self,
        role: Role,
        format: Format,
        component: Component,
        dtype: Dtype,
        [rows, columns]: [usize; 2],
    ) -> Vec<usize> {
        let elements = |values: usize| format.code_bytes(1, values) * 8 / dtype.bitsize();
        let [down, across] = format.scale_shape(rows, columns);
        match component {
            Component::Codes if self.convention == Convention::NativeMxfp4 => {
                vec![rows, across, elements(columns / across)]
            }
            Component::Codes => vec![rows, elements(columns)],
            Component::GroupScales => vec![down, across],
            // SGLang joins these two matrices' scales end to end, unless they have no axis.
            Component::TensorDivisor | Component::InputDivisor
                if matches!(role, Role::QueryLatent | Role::KvLatent) =>
            {
                Vec::new()
            }
            Component::TensorScale | Component::TensorDivisor | Component::InputDivisor => vec![1],
            Component::Shape => vec![2],
            Component::ZeroPoints | Component::GroupIndices => unreachable!("no written format has these"),
        }
    }

    pub(super) fn tensor_name(&self, index: usize, format: Format, component: Component) -> TensorName {
        let name =
            self.convention.tensor_name(format, component).expect("a convention is chosen for the formats that it has");
        let weight = &self.model.weights[index];
        let stored = weight.side_tensors.iter().find(|tensor| tensor.component == component).map(|tensor| tensor.dtype);
        let dtype = match (component, format.codec()) {
            (Component::TensorDivisor | Component::Shape, _) => None,
            // These scales have the model's own type.
            (Component::GroupScales, Codec::Int4) if self.actions[index] == Action::CopyCodes(format) => stored,
            (Component::GroupScales, Codec::Int4) => Some(weight.dtype).filter(|&dtype| dtype == Dtype::F16),
            _ => stored.filter(|_| self.is_repack),
        };
        TensorName { dtype: dtype.unwrap_or(name.dtype), ..name }
    }

    pub(super) fn check_alike(&self, name: &str, weights: &[usize]) -> Result<(), Error> {
        let form = |index: usize| self.actions[index].format().ok_or(self.model.weights[index].unquantized_dtype());
        if weights.iter().all(|&index| form(index) == form(weights[0])) {
            return Ok(());
        }
        Err(Error::Refused(format!(
            "the experts of {name} are not stored alike, so they cannot be stacked. Convert them to one scheme"
        )))
    }
}

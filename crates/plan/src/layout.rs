//! Names the output's tensors and cuts them into shards.

use std::cmp::Reverse;
use std::collections::HashMap;

use narrowcast_arch::{Family, Role};
use narrowcast_checkpoint::{Dtype, encode_header};
use narrowcast_codec::{Format, MX_GROUP};
use narrowcast_weights::{Model, Weight};

use crate::{Action, Error, Spelling};

/// A tensor of the output.
#[derive(Clone, Debug)]
pub struct OutputTensor {
    /// Its name on disk.
    pub name: String,
    /// Its element type.
    pub dtype: Dtype,
    /// Its shape.
    pub shape: Vec<usize>,
}

impl OutputTensor {
    /// Its size on disk.
    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }
}

/// A weight, or a stack of them, as it is written: first the values or codes, then any scales.
#[derive(Clone, Debug)]
pub struct Item {
    /// Indices into the model's weights, in the order that their data follows on.
    pub weights: Vec<usize>,
    /// Whether each is written `[in, out]`.
    pub transposed: bool,
    /// The values or codes.
    pub values: OutputTensor,
    /// The scales.
    pub scales: Option<OutputTensor>,
}

impl Item {
    /// Its tensors, in file order.
    pub fn tensors(&self) -> impl Iterator<Item = &OutputTensor> {
        [Some(&self.values), self.scales.as_ref()].into_iter().flatten()
    }

    /// How it is stored, for reports, given the action of its weights: `bf16`, `fp8-block` and so on.
    pub fn storage(&self, action: Action) -> String {
        action.format().map_or_else(|| self.values.dtype.to_string().to_lowercase(), |format| format.name().to_owned())
    }

    /// Its size on disk.
    pub fn bytes(&self) -> u64 {
        self.tensors().map(|tensor| tensor.bytes() as u64).sum()
    }
}

/// A file of the output.
#[derive(Clone, Debug)]
pub struct OutputShard {
    /// Its name.
    pub file: String,
    /// Its content, in file order.
    pub items: Vec<Item>,
}

impl OutputShard {
    /// Everything in the file before the data.
    pub fn header(&self) -> Vec<u8> {
        let tensors = self.items.iter().flat_map(Item::tensors);
        encode_header(tensors.map(|tensor| (tensor.name.as_str(), tensor.dtype, tensor.shape.as_slice())))
    }

    /// The size of the data.
    pub fn data_bytes(&self) -> u64 {
        self.items.iter().map(Item::bytes).sum()
    }
}

pub(crate) fn lay_out(
    model: &Model,
    actions: &[Action],
    spelling: Spelling,
    shard_size: u64,
) -> Result<Vec<OutputShard>, Error> {
    let mut shards: Vec<Vec<Item>> = Vec::new();
    let mut filled = 0;
    for item in items(model, actions, spelling)? {
        if shards.is_empty() || filled + item.bytes() > shard_size {
            shards.push(Vec::new());
            filled = 0;
        }
        filled += item.bytes();
        shards.last_mut().expect("one was just opened").push(item);
    }
    let count = shards.len();
    let named = shards.into_iter().enumerate().map(|(index, mut items)| {
        // Safetensors allows no padding, so whatever would misalign its successors goes last.
        items.sort_by_key(|item| {
            let keeps_alignment = item.tensors().map(|tensor| tensor.bytes().trailing_zeros()).min().unwrap_or(0);
            (Reverse(item.values.dtype.bitsize() > 32), Reverse(keeps_alignment.min(2)))
        });
        OutputShard { file: format!("model-{:05}-of-{count:05}.safetensors", index + 1), items }
    });
    Ok(named.collect())
}

fn items(model: &Model, actions: &[Action], spelling: Spelling) -> Result<Vec<Item>, Error> {
    let mut groups: Vec<(Option<String>, Vec<usize>)> = Vec::new();
    let mut stacks = HashMap::new();
    for (index, (weight, action)) in model.weights.iter().zip(actions).enumerate() {
        let stack = stack_name(model.family(), weight, action.format());
        let place = stack.clone().map_or(groups.len(), |name| *stacks.entry(name).or_insert(groups.len()));
        if place == groups.len() {
            groups.push((stack, Vec::new()));
        }
        groups[place].1.push(index);
    }
    groups.into_iter().map(|(stack, weights)| item(model, actions, spelling, stack, weights)).collect()
}

/// gpt-oss is always stacked. GraniteMoE is published stacked, but engines take it quantized only expert by expert.
fn stack_name(family: Option<Family>, weight: &Weight, format: Option<Format>) -> Option<String> {
    let (block, _) = weight.spec.name.split_once(".experts.").filter(|_| weight.spec.site.expert.is_some())?;
    let leaf = match (family?, weight.spec.role, format) {
        (Family::GptOss, Role::ExpertDown, _) => "experts.down_proj",
        (Family::GptOss, ..) => "experts.gate_up_proj",
        (Family::GraniteMoe, Role::ExpertDown, None) => "output_linear.weight",
        (Family::GraniteMoe, _, None) => "input_linear.weight",
        _ => return None,
    };
    Some(format!("{block}.{leaf}"))
}

fn item(
    model: &Model,
    actions: &[Action],
    spelling: Spelling,
    stack: Option<String>,
    weights: Vec<usize>,
) -> Result<Item, Error> {
    let (first, action) = (&model.weights[weights[0]], actions[weights[0]]);
    let name = stack.as_ref().unwrap_or(&first.spec.name);
    let mut shape = first.spec.shape.clone();
    if stack.is_some() {
        let experts = model.architecture.iter().flat_map(|known| &known.experts).map(|experts| experts.count).sum();
        shape = vec![experts, shape[0] * weights.len() / experts, shape[1]];
    }

    let Some(format) = action.format() else {
        let transposed = stack.is_some() && model.family() == Some(Family::GptOss);
        let dtype =
            |index: usize| if actions[index] == Action::Copy { model.weights[index].dtype } else { Dtype::BF16 };
        let fits = |&index: &usize| {
            dtype(index) == dtype(weights[0])
                && (actions[index] == Action::Decode || model.weights[index].transposed == transposed)
        };
        if !weights.iter().all(fits) {
            return Err(Error::Refused(format!(
                "the experts of {name} are not stored alike, so they cannot be stacked"
            )));
        }
        if transposed {
            shape.swap(1, 2);
        }
        let values = OutputTensor { name: name.clone(), dtype: dtype(weights[0]), shape };
        return Ok(Item { weights, transposed, values, scales: None });
    };

    let (outer, &[rows, columns]) = shape.split_last_chunk().expect("only matrices are quantized");
    let code_shape: &[usize] = match spelling {
        Spelling::GptOss => &[rows, columns / MX_GROUP, MX_GROUP / 2],
        _ => &[rows, format.code_bytes(1, columns)],
    };
    let tensor = |(suffix, dtype), shape: &[usize]| OutputTensor {
        name: format!("{name}{suffix}"),
        dtype,
        shape: [outer, shape].concat(),
    };
    let [codes, scales] = spelling.suffixes(format);
    let scales = Some(tensor(scales, &format.scale_shape(rows, columns)));
    Ok(Item { weights, transposed: false, values: tensor(codes, code_shape), scales })
}

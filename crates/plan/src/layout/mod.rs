//! Names the output's tensors and cuts them into shards.

mod grouped;
mod item;

use std::cmp::Reverse;
use std::collections::HashMap;

pub use item::{Cut, Item, OutputShard, OutputTensor};
use narrowcast_arch::{Family, Role};
use narrowcast_checkpoint::{Dtype, Grouped};
use narrowcast_codec::{FP8_BLOCK, Format, MX_GROUP};
use narrowcast_weights::Model;

use crate::engine::Stacks;
use crate::{Action, Error, Parallel, Placement, Recipe, Spelling};

const DEFAULT_SHARD_SIZE: u64 = 2_000_000_000;

/// What decides the tensors' names and types.
pub(crate) struct Writing<'a> {
    pub model: &'a Model<'a>,
    pub actions: &'a [Action],
    pub spelling: Spelling,
    /// Set if the decoder's experts are stacked where their family is not published so.
    pub stacks: Option<Stacks>,
    /// Whether scales keep the type that the source gave them.
    pub is_repack: bool,
}

impl Writing<'_> {
    /// The files, and a grouped layout's descriptor, which still lacks the config.
    pub fn lay_out(
        &self,
        recipe: &Recipe,
        placement: Option<&Placement>,
        parallel: Parallel,
    ) -> Result<(Vec<OutputShard>, Option<Grouped>), Error> {
        let shard_size = recipe.shard_size.unwrap_or(DEFAULT_SHARD_SIZE);
        let Some((layout, placement)) = recipe.layout.filter(|layout| layout.is_grouped()).zip(placement) else {
            return Ok((fill_shards(self.items(|_| true)?, shard_size, "model"), None));
        };
        let (descriptor, ranks) = grouped::lay_out(self, layout, placement, parallel)?;
        let mut shards = fill_shards(self.items(|role| !role.is_routed())?, shard_size, "common/part");
        let common = shards.iter().map(|shard| shard.file.clone()).collect();
        shards.extend(ranks);
        Ok((shards, Some(Grouped { common, ..descriptor })))
    }

    fn items(&self, takes: impl Fn(Role) -> bool) -> Result<Vec<Item>, Error> {
        let mut groups: Vec<(Option<String>, Vec<usize>)> = Vec::new();
        let mut stacks = HashMap::new();
        for index in (0..self.actions.len()).filter(|&index| takes(self.model.weights[index].spec.role)) {
            let stack = self.stack_name(index);
            let place = stack.clone().map_or(groups.len(), |name| *stacks.entry(name).or_insert(groups.len()));
            if place == groups.len() {
                groups.push((stack, Vec::new()));
            }
            groups[place].1.push(index);
        }
        groups.into_iter().map(|(stack, weights)| self.item(stack, weights)).collect()
    }

    /// gpt-oss is always stacked. GraniteMoE is published stacked, but engines take it so only unquantized.
    fn stack_name(&self, index: usize) -> Option<String> {
        let spec = &self.model.weights[index].spec;
        let (block, _) = spec.name.split_once(".experts.").filter(|_| spec.site.expert.is_some())?;
        let leaves = match (self.model.family()?, self.actions[index].format()) {
            (Family::GptOss, _) => ["experts.gate_up_proj", "experts.down_proj"],
            (Family::GraniteMoe, None) => ["input_linear.weight", "output_linear.weight"],
            // Every loader of draft layers takes experts one by one.
            _ if self.stacks.filter(|_| !spec.site.draft)?.as_w13 => ["experts.w13", "experts.w2"],
            _ => ["experts.gate_up_proj", "experts.down_proj"],
        };
        Some(format!("{block}.{}", leaves[usize::from(spec.role == Role::ExpertDown)]))
    }

    fn item(&self, stack: Option<String>, weights: Vec<usize>) -> Result<Item, Error> {
        let first = &self.model.weights[weights[0]];
        let (name, mut shape) = (stack.as_ref().unwrap_or(&first.spec.name), first.spec.shape.clone());
        if stack.is_some() {
            self.check_alike(name, &weights)?;
            let experts =
                self.model.architecture.iter().flat_map(|known| &known.experts).map(|experts| experts.count).sum();
            shape = vec![experts, shape[0] * weights.len() / experts, shape[1]];
        }
        let Some(format) = self.actions[weights[0]].format() else {
            let transposed = stack.is_some() && self.model.family() == Some(Family::GptOss);
            if transposed {
                shape.swap(1, 2);
            }
            let values = OutputTensor { name: name.clone(), dtype: self.float_dtype(weights[0]), shape };
            return Ok(Item { transposed, ..Item::new(weights, values, None) });
        };
        let (outer, &[rows, columns]) = shape.split_last_chunk().expect("only matrices are quantized");
        if format == Format::Fp8Block && rows != first.matrix()[0] && !first.matrix()[0].is_multiple_of(FP8_BLOCK) {
            return Err(Error::Refused(format!(
                "{name} would have gate and up meet within a block of scales. Use --layout per-expert"
            )));
        }
        let code_shape: &[usize] = match self.spelling {
            Spelling::GptOss => &[rows, columns / MX_GROUP, MX_GROUP / 2],
            _ => &[rows, format.code_bytes(1, columns)],
        };
        let tensor = |(suffix, dtype), shape: &[usize]| OutputTensor {
            name: format!("{name}{suffix}"),
            dtype,
            shape: [outer, shape].concat(),
        };
        let [codes, (suffix, _)] = self.spelling.suffixes(format);
        let suffix =
            if stack.is_some() && self.stacks.is_some_and(|stacks| stacks.bare_scales) { "_scale" } else { suffix };
        let scales = tensor((suffix, self.scale_dtype(weights[0], format)), &format.scale_shape(rows, columns));
        Ok(Item::new(weights, tensor(codes, code_shape), Some(scales)))
    }

    fn float_dtype(&self, index: usize) -> Dtype {
        if self.actions[index] == Action::Copy { self.model.weights[index].dtype } else { Dtype::BF16 }
    }

    fn scale_dtype(&self, index: usize, format: Format) -> Dtype {
        let stored = self.model.weights[index].quantized.filter(|_| self.is_repack);
        stored.map_or(self.spelling.suffixes(format)[1].1, |stored| stored.scale_dtype)
    }

    fn check_alike(&self, name: &str, weights: &[usize]) -> Result<(), Error> {
        let form = |index: usize| self.actions[index].format().ok_or(self.float_dtype(index));
        if weights.iter().all(|&index| form(index) == form(weights[0])) {
            return Ok(());
        }
        Err(Error::Refused(format!(
            "the experts of {name} are not stored alike, so they cannot be stacked. Convert them to one scheme"
        )))
    }
}

fn fill_shards(items: Vec<Item>, shard_size: u64, stem: &str) -> Vec<OutputShard> {
    let (mut shards, mut filled): (Vec<Vec<Item>>, _) = (Vec::new(), 0);
    for item in items {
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
        OutputShard { file: format!("{stem}-{:05}-of-{count:05}.safetensors", index + 1), metadata: Vec::new(), items }
    });
    named.collect()
}

//! Vision towers, a file for each kind. They are copied and never run, so only their sizes and names are known here.

pub(crate) mod gemma4;
pub(crate) mod llama4;
pub(crate) mod moon_vit;
pub(crate) mod pixtral;
pub(crate) mod qwen;
pub(crate) mod siglip;

use crate::role::{Role, Split};
use crate::tensor::TensorSpec;

/// Limits on a tower's sizes, far above any real one, which keep its tensors few and their sizes from overflowing.
const MAX_PATCH_SIDE: usize = 1 << 10;
const MAX_LAYERS: usize = 1 << 12;
const COLOUR_CHANNELS: usize = 3;

/// What engines need to know of a vision tower to divide it among ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VisionTower {
    /// Attention heads.
    pub heads: usize,
    /// The width of its feed-forwards.
    pub mlp_width: usize,
    /// A part of the name of each of its linear layers, and how ranks divide that layer.
    linears: &'static [(&'static str, Split)],
    /// That of the layer which has all queries, then all keys and then all values, if it has one.
    fused_attention: Option<&'static str>,
}

impl VisionTower {
    /// How ranks divide one of its tensors. `None` unless that belongs to a linear layer.
    pub fn split(&self, name: &str) -> Option<Split> {
        self.linears.iter().find(|(part, _)| name.contains(part)).map(|&(_, split)| split)
    }

    /// Whether one of its tensors has the rows of queries, keys and values, which ranks divide one by one.
    pub fn is_fused_attention(&self, name: &str) -> bool {
        self.fused_attention.is_some_and(|part| name.contains(part))
    }
}

/// A tower's tensors, as they are listed.
#[derive(Default)]
struct Tensors(Vec<TensorSpec>);

impl Tensors {
    fn add(&mut self, name: &str, shape: &[usize]) {
        self.0.push(TensorSpec::new(name.to_owned(), Role::Vision, shape));
    }

    fn add_with_bias(&mut self, module: &str, shape: &[usize]) {
        self.add(&format!("{module}.bias"), &shape[..1]);
        self.add(&format!("{module}.weight"), shape);
    }
}

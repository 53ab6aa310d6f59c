//! The layers and sizes of a decoder, as its config gives them.

use crate::layer::Layer;
use crate::layer::feed_forward::Experts;
use crate::layer::mixer::Mixer;
use crate::tensor::TensorSpec;
use crate::towers::VisionTower;

/// A decoder of a known family.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Architecture {
    /// The width of the residual stream.
    pub hidden: usize,
    /// Rows of the embedding.
    pub vocab: usize,
    /// Whether the head is the embedding.
    pub tied: bool,
    /// The decoder layers, without draft layers.
    pub layers: Vec<Layer>,
    /// The vision tower, if there is one.
    pub vision_tower: Option<VisionTower>,
    pub(crate) modules: OuterModules,
    /// The multi-token-prediction layers that a checkpoint may hold. They are numbered on from the last of `layers`.
    pub(crate) draft_layers: Vec<DraftLayer>,
}

/// The names of the modules outside the layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OuterModules {
    pub embedding: &'static str,
    pub final_norm: &'static str,
    pub head: &'static str,
}

/// A decoder layer for multi-token prediction, with the tensors that are listed before and after its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct DraftLayer {
    pub before: Vec<TensorSpec>,
    pub layer: Layer,
    pub after: Vec<TensorSpec>,
}

impl Architecture {
    /// Whether both have the same tensors, apart from the embedding, the head and draft layers.
    pub fn has_shapes_of(&self, other: &Self) -> bool {
        self.hidden == other.hidden && self.layers == other.layers && self.vision_tower == other.vision_tower
    }

    /// Whether a checkpoint may hold multi-token-prediction layers.
    pub fn has_draft_layers(&self) -> bool {
        !self.draft_layers.is_empty()
    }

    /// The decoder layers, then the draft layers.
    pub fn all_layers(&self) -> impl Iterator<Item = &Layer> {
        self.layers.iter().chain(self.draft_layers.iter().map(|draft| &draft.layer))
    }

    /// The mixers of the decoder layers.
    pub fn mixers(&self) -> impl Iterator<Item = &Mixer> {
        self.layers.iter().filter_map(Layer::mixer)
    }

    /// The values for each token that one layer's indexer leaves to the layers that share it. That is 0 in most models.
    pub fn shared_indexer_width(&self) -> usize {
        let is_shared = self.mixers().any(|mixer| matches!(mixer, Mixer::Latent(latent) if latent.shares_indexer));
        self.mixers().find_map(Mixer::indexer).filter(|_| is_shared).map_or(0, |indexer| indexer.widths().iter().sum())
    }

    /// The routed experts, if any layer has them. They have one shape in every such layer.
    pub fn experts(&self) -> Option<&Experts> {
        self.all_layers().find_map(Layer::experts)
    }
}

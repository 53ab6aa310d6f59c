//! The layers and sizes of a decoder, as its config gives them.

use crate::head::Head;
use crate::layer::Layer;
use crate::layer::feed_forward::Experts;
use crate::layer::mixer::{Mixer, Sharing};
use crate::tensor::TensorSpec;
use crate::towers::VisionTower;

/// A decoder of a known family.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Architecture {
    /// The width of the residual stream.
    pub hidden: usize,
    /// How many such streams there are. Hyper-connections mix them, where there are several.
    pub streams: usize,
    /// Rows of the embedding.
    pub vocab: usize,
    /// What it gives for each token.
    pub head: Head,
    /// Whether the head is the embedding.
    pub tied: bool,
    /// The decoder layers, without draft layers.
    pub layers: Vec<Layer>,
    /// Set if each layer also reads an embedding of its own: the rows of their table.
    pub per_layer_vocab: Option<usize>,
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

impl OuterModules {
    /// What the names of the layers, and of the modules beside them, start with.
    pub fn root(self) -> &'static str {
        self.embedding.trim_end_matches(|letter| letter != '.')
    }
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
        self.hidden == other.hidden
            && self.streams == other.streams
            && self.layers == other.layers
            && self.vision_tower == other.vision_tower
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

    /// The values for each token in each matrix that passes from layer to layer: the residual streams side by side, and
    /// then each slot that layers share.
    pub fn state_widths(&self) -> Vec<usize> {
        let leaver_of = |slot| self.mixers().find(|mixer| mixer.sharing() == Some(Sharing::Leaves(slot)));
        let shared = (0..).map_while(leaver_of).map(Mixer::shared_width);
        [self.streams * self.hidden].into_iter().chain(shared).collect()
    }

    /// The routed experts, if any layer has them. They have one shape in every such layer.
    pub fn experts(&self) -> Option<&Experts> {
        self.all_layers().find_map(Layer::experts)
    }
}

//! Tensors whose rows are several runs, each of which ranks divide on its own.

use super::Layer;
use super::mixer::{DeltaProjections, Mixer};
use crate::role::Role;
use crate::tensor::Parameter;

/// One run of a tensor's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowSegment {
    /// Its length.
    pub rows: usize,
    /// Its heads, if they are copied where there are more ranks than that.
    copied_heads: Option<usize>,
}

impl RowSegment {
    /// One that all ranks divide.
    pub fn new(rows: usize) -> Self {
        Self { rows, copied_heads: None }
    }

    /// How many slices it has on so many ranks.
    pub fn ways(self, ranks: usize) -> usize {
        self.copied_heads.map_or(ranks, |heads| heads.min(ranks))
    }
}

impl Layer {
    /// The runs of one of its tensors, if that has several.
    pub fn row_segments(&self, role: Role, parameter: Parameter) -> Option<Vec<RowSegment>> {
        match (role, self.mixer()?) {
            (Role::MlpGateUp, _) => Some(vec![RowSegment::new(self.mlp()?.width); 2]),
            (Role::QueryKeyValue, Mixer::Attention(attention)) => {
                let [queries, keys, _] = attention.input_rows();
                let keys = RowSegment { rows: keys, copied_heads: Some(attention.kv_heads) };
                Some(vec![RowSegment::new(queries), keys, keys])
            }
            (_, Mixer::DeltaNet(delta)) => {
                let is_convolution = role == Role::DeltaState && parameter == Parameter::Weight;
                let feeds_it_alone = role == Role::DeltaInput && delta.projections == DeltaProjections::Separate;
                let keys = delta.key_heads * delta.key_size;
                let runs = [keys, keys, delta.value_heads * delta.value_size];
                (is_convolution || feeds_it_alone).then(|| runs.map(RowSegment::new).into())
            }
            _ => None,
        }
    }
}

//! Tensors whose role does not tell how ranks divide their rows. Those are runs, each of which is divided on its own.

use super::Layer;
use super::mixer::{Attention, Mixer, NormSpan};
use super::recurrent::DeltaProjections;
use crate::role::Role;
use crate::tensor::{Norm, Parameter};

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

impl Attention {
    fn segments(&self) -> [RowSegment; 3] {
        let [queries, keys, _] = self.input_rows();
        let keys = RowSegment { rows: keys, copied_heads: Some(self.kv_heads) };
        [RowSegment::new(queries), keys, keys]
    }
}

impl Layer {
    /// The runs of one of its tensors, if it is such a tensor.
    pub fn row_segments(&self, role: Role, parameter: Parameter) -> Option<Vec<RowSegment>> {
        match (role, self.mixer()?) {
            (Role::MlpGateUp, _) => Some(vec![RowSegment::new(self.mlp()?.width); 2]),
            (Role::QueryKeyValue, Mixer::Attention(attention)) => Some(attention.segments().into()),
            (Role::Norm, Mixer::Attention(attention)) if attention.qk_norm == Some(NormSpan::AllHeads) => {
                let [queries, keys, _] = attention.segments();
                [(Norm::Query, queries), (Norm::Key, keys)]
                    .into_iter()
                    .find_map(|(norm, segment)| (parameter == Parameter::Norm(norm)).then(|| vec![segment]))
            }
            (_, Mixer::DeltaNet(delta)) => {
                let is_convolution = role == Role::DeltaState && parameter == Parameter::Weight;
                let feeds_it_alone = role == Role::DeltaInput && delta.projections == DeltaProjections::Separate;
                let keys = delta.key_heads * delta.key_size;
                let runs = [keys, keys, delta.value_heads * delta.value_size];
                (is_convolution || feeds_it_alone).then(|| runs.map(RowSegment::new).into())
            }
            (_, Mixer::Mamba(mamba)) => {
                let [gates, inputs, vectors, _, steps] = mamba.input_rows().map(RowSegment::new);
                let vectors = RowSegment { copied_heads: Some(mamba.groups), ..vectors };
                match (role, parameter) {
                    (Role::MambaInput, _) => Some(vec![gates, inputs, vectors, vectors, steps]),
                    (Role::MambaState, Parameter::Weight | Parameter::Bias) => Some(vec![inputs, vectors, vectors]),
                    (Role::Norm, Parameter::Norm(Norm::Mamba)) => Some(vec![inputs]),
                    _ => None,
                }
            }
            _ => None,
        }
    }
}

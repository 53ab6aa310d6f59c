//! vLLM's rank files, which its `sharded_state` loader reads. `formats/layouts.md` specifies them.
//!
//! [`Sharded`] is a folder's descriptor. It says which slices of which ordinary tensors make up each tensor of a rank,
//! so that `open` can join them again without knowing the model.

mod descriptor;
mod open;

pub use descriptor::{Axis, EXPERT_MARK, Placed, RankSplit, RankTensor, Sharded, Slicing, TensorPart};
pub(crate) use open::{Rejoined, open};

//! The grouped layouts, which stack a layer's experts for each rank. `formats/layouts.md` specifies them.
//!
//! [`Grouped`] is a folder's descriptor. It implies two [`Stack`]s for each layer and rank, and a [`ScaleGrid`] gives
//! the order of a stack's scales. `open` reads such a folder, and `unstack` finds each expert's tensors in it.

mod descriptor;
mod open;
mod scale_grid;
mod stack;
mod unstack;

pub use descriptor::{Grouped, GroupedLayer};
pub(crate) use open::{Unstacked, open};
pub use scale_grid::ScaleGrid;
pub use stack::Stack;

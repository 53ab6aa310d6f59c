//! Where activations wait between their uses: on the device, then in the host's pinned memory, then in a scratch file.
//!
//! [`Tiers`] plans how many blocks of one size each of the three holds. An [`ActivationPool`] hands those out, the
//! fastest first, and an [`ActivationStore`] is a matrix in as many as it needs. Where a row is changes none of its bits.

mod pool;
mod scratch;
mod store;
mod tiers;

pub use pool::ActivationPool;
pub use store::ActivationStore;
pub use tiers::{BlockSize, Tiers};

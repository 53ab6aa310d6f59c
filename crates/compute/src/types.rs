//! The types in which a backend holds its data.

/// The associated types of a [`Backend`](crate::Backend). Matrices and operands need only these, so they do not
/// depend on the operations that take them.
pub trait BackendTypes {
    /// Values in the device's memory.
    type Buffer: Send + Sync;
    /// A weight in the device's memory, ready for many products.
    type Staged: Send + Sync;
    /// Memory in which rows of activations wait between their uses.
    type Block: Send + Sync;
}

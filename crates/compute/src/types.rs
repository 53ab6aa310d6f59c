//! The types in which a backend holds its data.

/// The associated types of a [`Backend`](crate::Backend). Matrices and operands need only these, so they do not
/// depend on the operations that take them.
pub trait BackendTypes {
    /// Values in the device's memory.
    type Buffer: Send + Sync;
    /// A weight in the device's memory, still encoded as the checkpoint stores it.
    type Staged: Send + Sync;
}

//! How a job reports its progress.

/// Hears how a job is going, from any thread.
pub trait Observer: Sync {
    /// So many more bytes of the source have been converted.
    fn advance(&self, source_bytes: u64);
    /// No unfinished shard needs this file of the source any more.
    fn release(&self, file: &str);
}

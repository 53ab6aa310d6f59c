//! A stored tensor, and where its bytes are.

use std::ops::Range;

use safetensors::Dtype;

/// A run of bytes in a shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// An index into [`crate::Checkpoint::shards`]. Those of assemblies lie far beyond any file's.
    pub shard: usize,
    /// From the start of the file.
    pub offset: u64,
    /// In bytes.
    pub len: usize,
}

impl Span {
    /// The bytes `range` of this span.
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.end <= self.len);
        Self { shard: self.shard, offset: self.offset + range.start as u64, len: range.len() }
    }

    /// One of `count` equal parts of it.
    pub fn share(self, index: usize, count: usize) -> Self {
        let len = self.len / count;
        self.slice(index * len..(index + 1) * len)
    }
}

/// A tensor as it is stored.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// Its name on disk.
    pub name: String,
    /// Its element type.
    pub dtype: Dtype,
    /// Its shape, row-major.
    pub shape: Vec<usize>,
    /// Its data.
    pub span: Span,
}

/// Looks a tensor up in a list that is sorted by name.
pub(crate) fn find_by_name<'a>(sorted: &'a [Tensor], name: &str) -> Option<&'a Tensor> {
    let index = sorted.binary_search_by(|tensor| tensor.name.as_str().cmp(name)).ok()?;
    Some(&sorted[index])
}

/// A shape as rows and columns, where every axis after the first counts as columns.
pub fn as_matrix(shape: &[usize]) -> [usize; 2] {
    [shape.first().copied().unwrap_or(1), shape.iter().skip(1).product()]
}

/// A remark that names the one among `names` that is most like a name that is missing.
pub fn nearest_name<'a>(missing: &str, names: impl Iterator<Item = &'a str>) -> String {
    let nearest = names.min_by_key(|name| strsim::levenshtein(missing, name));
    nearest.map(|name| format!(" (the nearest name is {name})")).unwrap_or_default()
}

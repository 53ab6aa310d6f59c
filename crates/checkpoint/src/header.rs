//! The safetensors header: a little-endian u64 length, then JSON, then tensor data with no gaps.

use std::fmt;

use safetensors::Dtype;
use safetensors::tensor::TensorInfo;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::{Value, json};

use crate::store::refuse_lfs_pointer;
use crate::{Error, Span, Store, Tensor};

/// The format's own limit.
pub(crate) const MAX_HEADER_BYTES: u64 = 100_000_000;
const MAX_AXES: usize = 8;
/// The size of the length that starts a file.
const LENGTH_BYTES: usize = size_of::<u64>();
/// The header is padded with spaces so that the data starts at a multiple of this.
const DATA_ALIGNMENT: usize = 8;
/// This holds most headers whole, which saves a remote store a second request.
const FIRST_READ_BYTES: u64 = 1 << 16;

pub(crate) struct FileHeader {
    pub tensors: Vec<Tensor>,
    /// The content of `__metadata__`, or null.
    pub metadata: Value,
}

/// The tensors of one file, in the order of their data, checked against the file's length.
pub(crate) fn read(store: &dyn Store, file: &str, shard: usize) -> Result<Vec<Tensor>, Error> {
    Ok(read_with_metadata(store, file, shard)?.tensors)
}

/// If the header is damaged and the store can download the file again, it is read a second time.
pub(crate) fn read_with_metadata(store: &dyn Store, file: &str, shard: usize) -> Result<FileHeader, Error> {
    match parse(store, file, shard) {
        Err(Error::Invalid { .. }) if store.repair(file)? => parse(store, file, shard),
        parsed => parsed,
    }
}

fn parse(store: &dyn Store, file: &str, shard: usize) -> Result<FileHeader, Error> {
    let damaged =
        |problem: String| Error::invalid(store.describe(file), format!("{problem}. Download or save it again"));
    let size = store.files()[file];
    let mut start = store.peek(file, 0..FIRST_READ_BYTES)?;
    refuse_lfs_pointer(store, file, &start)?;
    let Some(length) = start.first_chunk().map(|bytes| u64::from_le_bytes(*bytes)) else {
        return Err(damaged(format!("is {size} bytes long, too short for a safetensors header")));
    };
    if length > MAX_HEADER_BYTES {
        return Err(damaged(format!(
            "is not a safetensors file: it claims a header of {length} bytes, and the limit is {MAX_HEADER_BYTES}"
        )));
    }
    let data_start = LENGTH_BYTES + length as usize;
    if start.len() < data_start {
        start = store.peek(file, 0..data_start as u64)?;
    }
    let Some(text) = start.get(LENGTH_BYTES..data_start) else {
        return Err(damaged(format!("is truncated: it has {size} bytes, and its header alone takes {data_start}")));
    };
    let HeaderJson { tensors: mut entries, metadata } =
        parse_entries(text).map_err(|error| damaged(format!("has an unreadable safetensors header: {error}")))?;
    entries.sort_by_key(|(_, info)| info.data_offsets);

    let mut end = 0;
    for (name, info) in &entries {
        end = check_entry(info, end).map_err(|problem| damaged(format!("tensor {name} {problem}")))?;
    }
    let expected = (data_start as u64).saturating_add(end as u64);
    if size != expected {
        let fault = if size < expected { "is truncated" } else { "has trailing data" };
        return Err(damaged(format!("{fault}: it has {size} bytes, and its header describes {expected}")));
    }
    let mut tensors = Vec::with_capacity(entries.len());
    for (name, TensorInfo { dtype, shape, data_offsets: (from, to) }) in entries {
        let span = Span { shard, offset: (data_start + from) as u64, len: to - from };
        tensors.push(Tensor { name, dtype, shape, span });
    }
    Ok(FileHeader { tensors, metadata })
}

/// Returns where the tensor ends.
fn check_entry(info: &TensorInfo, start: usize) -> Result<usize, String> {
    let (from, to) = info.data_offsets;
    if info.shape.len() > MAX_AXES {
        return Err(format!("has {} axes, and the limit is {MAX_AXES}", info.shape.len()));
    }
    if from != start || to < from {
        return Err(format!("has offsets {from}..{to}, but the tensor before it ends at {start}"));
    }
    let bits = info.shape.iter().try_fold(info.dtype.bitsize(), |bits, &side| bits.checked_mul(side));
    if bits.is_none() || bits != (to - from).checked_mul(8) {
        return Err(format!("is {} {:?}, which does not match its {} bytes", info.dtype, info.shape, to - from));
    }
    Ok(to)
}

/// A header's JSON. The tensors are a list, since a map would let a repeated name hide the first.
struct HeaderJson {
    tensors: Vec<(String, TensorInfo)>,
    metadata: Value,
}

fn parse_entries(text: &[u8]) -> serde_json::Result<HeaderJson> {
    let mut parser = serde_json::Deserializer::from_slice(text);
    let entries = parser.deserialize_map(HeaderJsonVisitor)?;
    parser.end()?;
    Ok(entries)
}

struct HeaderJsonVisitor;

impl<'de> Visitor<'de> for HeaderJsonVisitor {
    type Value = HeaderJson;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a map of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut tensors = Vec::new();
        let mut metadata = Value::Null;
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                metadata = map.next_value()?;
            } else {
                tensors.push((name, map.next_value()?));
            }
        }
        Ok(HeaderJson { tensors, metadata })
    }
}

/// Everything before the data of a file that holds these tensors in this order. The data starts at
/// a multiple of 8, and the same tensors always give the same bytes.
pub fn encode_header<'a>(tensors: impl IntoIterator<Item = (&'a str, Dtype, &'a [usize])>) -> Vec<u8> {
    encode_header_with(&[], tensors)
}

/// [`encode_header`], with more entries under `__metadata__`.
pub fn encode_header_with<'a>(
    metadata: &[(&str, String)],
    tensors: impl IntoIterator<Item = (&'a str, Dtype, &'a [usize])>,
) -> Vec<u8> {
    let entries = metadata.iter().map(|(key, value)| (*key, value.as_str()));
    let metadata = Value::from_iter([("format", "pt")].into_iter().chain(entries));
    // A shard may have 100,000 tensors, so their entries are written one by one and never held as values.
    let mut header = vec![0; LENGTH_BYTES];
    header.extend(format!(r#"{{"__metadata__":{metadata}"#).bytes());
    let mut offset = 0;
    for (name, dtype, shape) in tensors {
        let end = offset + shape.iter().product::<usize>() * dtype.bitsize() / 8;
        let info = TensorInfo { dtype, shape: shape.to_vec(), data_offsets: (offset, end) };
        header.extend(format!(",{}:{}", json!(name), json!(info)).bytes());
        offset = end;
    }
    header.push(b'}');
    header.resize(header.len().next_multiple_of(DATA_ALIGNMENT), b' ');
    let length = (header.len() - LENGTH_BYTES) as u64;
    header[..LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
    header
}

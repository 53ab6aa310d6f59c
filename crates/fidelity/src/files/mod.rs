//! The two files that stand in for a model. `formats/logits.md` specifies both.

mod logits;
mod output;
mod reference;

use std::path::Path;

pub(crate) use logits::LogitsFile;
use narrowcast_checkpoint::element_of;
use narrowcast_checkpoint::{Dtype, Tensor, TensorFile};
use narrowcast_codec::Kernels;
use narrowcast_text::{MAX_SEQUENCES, MAX_TOKENS};
pub(crate) use output::{Output, Shaped};
pub(crate) use reference::{Reference, head_digest};

use crate::Error;

const KIND: &str = "narrowcast";
const VERSION: &str = "1";

/// A file that stands in for a model.
pub enum Saved {
    /// Its logits.
    Logits(LogitsFile),
    /// Its final hidden states.
    Reference(Reference),
}

impl Saved {
    /// Reads the header and the ids.
    pub fn open(path: &Path) -> Result<Self, Error> {
        if path.extension().is_some_and(|ending| {
            ["pt", "pth", "npy", "npz", "bin", "gguf", "json"].iter().any(|other| ending == *other)
        }) {
            let problem = "is not a safetensors file. Name a checkpoint's folder, a logits file or a saved reference";
            return Err(Error::input(path.display().to_string(), problem));
        }
        let file = TensorFile::open(path)?;
        if let Some(version) = file.metadata(KIND).and(file.metadata("version")).filter(|&version| version != VERSION) {
            return Err(file
                .fault(format!("is of version {version}, and this release reads {VERSION}. Upgrade narrowcast"))
                .into());
        }
        match file.metadata(KIND) {
            Some(Reference::KIND) => Reference::new(file).map(Self::Reference),
            _ => LogitsFile::new(file).map(Self::Logits),
        }
    }
}

/// The tensors `stem.0`, `stem.1` and so on.
fn numbered(file: &TensorFile, stem: &str) -> Result<Vec<Tensor>, Error> {
    let count =
        file.tensors.keys().filter(|name| name.strip_prefix(stem).is_some_and(|rest| rest.starts_with('.'))).count();
    if count > MAX_SEQUENCES {
        return Err(file.fault(format!("has over {MAX_SEQUENCES} sequences, the limit. Save fewer")).into());
    }
    let find = |number| {
        let missing = || file.fault(format!("has {count} `{stem}` tensors but no {stem}.{number}. Number them from 0"));
        file.tensors.get(&format!("{stem}.{number}")).cloned().ok_or_else(missing)
    };
    Ok((0..count).map(find).collect::<Result<_, _>>()?)
}

/// The sequences of `input_ids`, if it has any.
fn read_ids(file: &TensorFile) -> Result<Vec<Vec<u32>>, Error> {
    let mut sequences = Vec::new();
    let mut tokens = 0;
    for tensor in numbered(file, "input_ids")? {
        let fault =
            || file.fault(format!("tensor {} is not a list of token ids, as I64 or I32. Save it again", tensor.name));
        let (&[length @ 1..=MAX_TOKENS] | &[1, length @ 1..=MAX_TOKENS]) = &tensor.shape[..] else {
            return Err(fault().into());
        };
        tokens += length;
        if tokens > MAX_TOKENS {
            return Err(file.fault(format!("has over {MAX_TOKENS} tokens, the limit. Save fewer")).into());
        }
        let bytes = file.read(&tensor, 0, tensor.span.len)?;
        let ids: Option<Vec<u32>> = match tensor.dtype {
            Dtype::I64 | Dtype::U64 => {
                bytes.as_chunks().0.iter().map(|id| i64::from_le_bytes(*id).try_into().ok()).collect()
            }
            Dtype::I32 | Dtype::U32 => {
                bytes.as_chunks().0.iter().map(|id| i32::from_le_bytes(*id).try_into().ok()).collect()
            }
            _ => None,
        };
        sequences.push(ids.ok_or_else(fault)?);
    }
    Ok(sequences)
}

/// The rows and columns of a matrix of floats, which may have a batch axis of one.
fn float_matrix(file: &TensorFile, tensor: &Tensor) -> Result<[usize; 2], Error> {
    match tensor.shape[..] {
        [rows @ 1..=usize::MAX, columns @ 1..=usize::MAX] | [1, rows @ 1..=usize::MAX, columns @ 1..=usize::MAX]
            if element_of(tensor.dtype).is_some() =>
        {
            Ok([rows, columns])
        }
        _ => {
            let Tensor { name, dtype, shape, .. } = tensor;
            Err(file
                .fault(format!("tensor {name} is {dtype} {shape:?}, not a matrix of F32, F16 or BF16. Save it again"))
                .into())
        }
    }
}

/// Fills `values` from a tensor of floats, from its value number `first` on.
fn read_floats(
    file: &TensorFile,
    tensor: &Tensor,
    first: usize,
    kernels: Kernels,
    values: &mut [f32],
) -> Result<(), Error> {
    let element = element_of(tensor.dtype).expect("checked when the file was opened");
    kernels.widen(element, &file.read(tensor, first * element.size(), values.len() * element.size())?, values);
    Ok(())
}

//! What the two files have in common: their metadata keys, numbered tensors, token ids and matrices of floats.

use narrowcast_checkpoint::{Dtype, Tensor, TensorFile, element_of};
use narrowcast_codec::Kernels;
use narrowcast_text::{MAX_SEQUENCES, MAX_TOKENS};

use crate::Error;

/// The metadata key that marks a file as narrowcast's. Its value is the kind of file.
pub(super) const KIND_KEY: &str = "narrowcast";
pub(super) const VERSION_KEY: &str = "version";
pub(super) const VERSION: &str = "1";

/// The tensors `stem.0`, `stem.1` and so on.
pub(super) fn numbered(file: &TensorFile, stem: &str) -> Result<Vec<Tensor>, Error> {
    let prefix = format!("{stem}.");
    let count = file.tensors.keys().filter(|name| name.starts_with(&prefix)).count();
    if count > MAX_SEQUENCES {
        return Err(file.fault(format!("has over {MAX_SEQUENCES} sequences, the limit. Save fewer")).into());
    }
    let mut tensors = Vec::new();
    for number in 0..count {
        let name = format!("{prefix}{number}");
        let Some(tensor) = file.tensors.get(&name) else {
            return Err(file.fault(format!("has {count} `{stem}` tensors but no {name}. Number them from 0")).into());
        };
        tensors.push(tensor.clone());
    }
    Ok(tensors)
}

/// The sequences of `input_ids`, if it has any.
pub(super) fn read_ids(file: &TensorFile) -> Result<Vec<Vec<u32>>, Error> {
    let mut sequences = Vec::new();
    let mut tokens = 0;
    for tensor in numbered(file, "input_ids")? {
        let not_ids =
            || file.fault(format!("tensor {} is not a list of token ids, as I64 or I32. Save it again", tensor.name));
        let length = match tensor.shape[..] {
            [length] | [1, length] if (1..=MAX_TOKENS).contains(&length) => length,
            _ => return Err(not_ids().into()),
        };
        tokens += length;
        if tokens > MAX_TOKENS {
            return Err(file.fault(format!("has over {MAX_TOKENS} tokens, the limit. Save fewer")).into());
        }
        let bytes = file.read(&tensor, 0, tensor.span.len)?;
        sequences.push(decode_ids(tensor.dtype, &bytes).ok_or_else(not_ids)?);
    }
    Ok(sequences)
}

/// `None` for another type, or for a number that cannot be an id.
fn decode_ids(dtype: Dtype, bytes: &[u8]) -> Option<Vec<u32>> {
    match dtype {
        Dtype::I64 | Dtype::U64 => {
            bytes.as_chunks().0.iter().map(|id| i64::from_le_bytes(*id).try_into().ok()).collect()
        }
        Dtype::I32 | Dtype::U32 => {
            bytes.as_chunks().0.iter().map(|id| i32::from_le_bytes(*id).try_into().ok()).collect()
        }
        _ => None,
    }
}

/// The rows and columns of a matrix of floats, which may have a batch axis of one.
pub(super) fn float_matrix(file: &TensorFile, tensor: &Tensor) -> Result<[usize; 2], Error> {
    let Tensor { name, dtype, shape, .. } = tensor;
    let is_float = element_of(*dtype).is_some();
    match shape[..] {
        [rows, columns] | [1, rows, columns] if is_float && rows > 0 && columns > 0 => Ok([rows, columns]),
        _ => {
            let problem =
                format!("tensor {name} is {dtype} {shape:?}, not a matrix of F32, F16 or BF16. Save it again");
            Err(file.fault(problem).into())
        }
    }
}

/// Fills `values` from a tensor of floats, from its value number `first` on.
pub(super) fn read_floats(
    file: &TensorFile,
    tensor: &Tensor,
    first: usize,
    kernels: Kernels,
    values: &mut [f32],
) -> Result<(), Error> {
    let element = element_of(tensor.dtype).expect("checked when the file was opened");
    let bytes = file.read(tensor, first * element.size(), values.len() * element.size())?;
    kernels.widen(element, &bytes, values);
    Ok(())
}

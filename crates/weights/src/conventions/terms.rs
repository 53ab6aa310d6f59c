//! What every convention has a way to say.

use narrowcast_checkpoint::Dtype;
use narrowcast_codec::Format;
use serde_json::Value;

/// How one tensor of a quantized weight is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorName {
    /// What follows the weight's name. One that starts with a dot follows the module's.
    pub suffix: &'static str,
    /// The tensor's type.
    pub dtype: Dtype,
}

impl TensorName {
    /// That of a weight's tensor with this suffix.
    pub fn join(weight: &str, suffix: &str) -> String {
        let stem = if suffix.starts_with('.') { weight.trim_end_matches(".weight") } else { weight };
        format!("{stem}{suffix}")
    }
}

/// How the input of a quantized layer is scaled, where it is quantized too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputScaling {
    /// By scales that are found at run time.
    Dynamic,
    /// By a scale that the checkpoint holds.
    Static,
}

/// The names of the formats that can be read, for messages.
pub(crate) fn readable_formats() -> String {
    let mut names: Vec<_> = Format::ALL.iter().map(|format| format!("{:?}", format.codec()).to_uppercase()).collect();
    names.sort();
    names.dedup();
    let last = names.pop().expect("the table has rows");
    format!("{} and {last}", names.join(", "))
}

pub(super) fn unreadable(what: &str) -> String {
    format!(
        "the weights are quantized with {what}, and only {} can be read. Start from the original model",
        readable_formats()
    )
}

pub(super) fn positive(value: &Value) -> Option<usize> {
    value.as_u64().filter(|&size| size > 0).map(|size| size as usize)
}

pub(super) fn block_shape(value: Option<&Value>) -> Option<[usize; 2]> {
    Some([positive(value?.get(0)?)?, positive(value?.get(1)?)?])
}

/// The strings of a list, if it is one.
pub(super) fn names(value: Option<&Value>) -> Option<Vec<String>> {
    Some(value?.as_array()?.iter().filter_map(Value::as_str).map(str::to_owned).collect())
}

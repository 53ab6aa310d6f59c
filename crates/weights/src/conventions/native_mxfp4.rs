//! `quant_method: mxfp4`: stacked experts in MXFP4, and everything else unquantized.

use narrowcast_arch::Config;
use narrowcast_checkpoint::Dtype;
use narrowcast_codec::{Component, Format};
use serde_json::{Value, json};

use super::terms::{TensorName, names};

pub(super) const METHOD: &str = "mxfp4";

/// Its `quantization_config`.
#[derive(Clone, Debug, PartialEq)]
pub struct NativeMxfp4Config {
    /// The modules that stay unquantized. Only transformers reads the list.
    pub modules_to_not_convert: Vec<String>,
}

impl NativeMxfp4Config {
    pub(super) fn read(section: Config) -> Self {
        Self { modules_to_not_convert: names(section.get("modules_to_not_convert")).unwrap_or_default() }
    }

    pub(super) fn write(&self) -> Value {
        json!({"modules_to_not_convert": self.modules_to_not_convert, "quant_method": METHOD})
    }
}

/// The codes have an axis for the groups of a row, and one for the bytes of a group.
pub(super) fn tensor_name(format: Format, component: Component) -> Option<TensorName> {
    let suffix = match component {
        Component::Codes => "_blocks",
        Component::GroupScales => "_scales",
        _ => return None,
    };
    (format == Format::Mxfp4).then_some(TensorName { suffix, dtype: Dtype::U8 })
}

//! What each tensor of an adapter is, by its name.

use std::collections::BTreeMap;

use narrowcast_checkpoint::Tensor;

/// PEFT's own model holds the base under this name.
const PREFIX: &str = "base_model.model.";
/// Components that PEFT and trainers put into a module's name.
const WRAPPERS: [&str; 6] =
    [BASE_LAYER, "default", TRAINED_COPY, "token_adapter", "_orig_mod", "_checkpoint_wrapped_module"];
/// A module with factors for several of its parameters is wrapped once for each.
const BASE_LAYER: &str = "base_layer";
/// A trained copy of a module. PEFT saves an embedding's under this name and under the plain one.
const TRAINED_COPY: &str = "modules_to_save";
/// The frozen weights beside a trained copy.
const FROZEN_COPY: &str = "original_module";

/// The tensors that make up one low-rank update.
#[derive(Default)]
pub(super) struct Factors {
    pub a: Option<Tensor>,
    pub b: Option<Tensor>,
    /// DoRA's.
    pub magnitudes: Option<Tensor>,
    /// It is scaled, and added to the module's own bias.
    pub bias: Option<Tensor>,
    /// Whether it is an embedding's, whose weight is `[in, out]`.
    pub is_embedding: bool,
}

/// An adapter's tensors by their kind. Modules and parameters have the names that the trained model gave them.
#[derive(Default)]
pub(super) struct Entries {
    /// Parameters that take the place of the base's.
    pub replacements: BTreeMap<String, Tensor>,
    /// By module, and by how often that was wrapped.
    pub factors: BTreeMap<(String, usize), Factors>,
    /// By module: rows that take the place of some tokens'.
    pub token_rows: BTreeMap<String, Tensor>,
}

impl Entries {
    /// Fails with a tensor that says the same as another.
    pub fn of(tensors: Vec<Tensor>) -> Result<Self, Tensor> {
        let mut entries = Self::default();
        for tensor in tensors {
            if let Some(earlier) = entries.add(tensor) {
                return Err(earlier);
            }
        }
        Ok(entries)
    }

    /// Gives one of two tensors that say the same.
    fn add(&mut self, tensor: Tensor) -> Option<Tensor> {
        let stored_name = tensor.name.clone();
        let inner = stored_name.split_once(PREFIX).map_or(stored_name.as_str(), |(_, inner)| inner);
        if inner.split('.').any(|component| component == FROZEN_COPY) {
            return None;
        }
        let depth = inner.split('.').filter(|component| *component == BASE_LAYER).count();
        let components: Vec<_> = inner.split('.').filter(|component| !WRAPPERS.contains(component)).collect();
        let name = components.join(".");
        if let Some(module) = name.strip_suffix(".trainable_tokens_delta") {
            return self.token_rows.insert(module.to_owned(), tensor);
        }
        let Some((module, part)) = name.rsplit_once(".lora_") else { return self.add_replacement(name, tensor) };
        let slot: fn(&mut Factors) -> &mut Option<Tensor> = match part {
            "A.weight" | "embedding_A" => |factors| &mut factors.a,
            "B.weight" | "embedding_B" => |factors| &mut factors.b,
            "B.bias" => |factors| &mut factors.bias,
            "magnitude_vector" | "magnitude_vector.weight" => |factors| &mut factors.magnitudes,
            // It will find no target.
            _ => return self.add_replacement(name, tensor),
        };
        let factors = self.factors.entry((module.to_owned(), depth)).or_default();
        factors.is_embedding |= part.starts_with("embedding_");
        slot(factors).replace(tensor)
    }

    fn add_replacement(&mut self, parameter: String, tensor: Tensor) -> Option<Tensor> {
        let is_copy = |tensor: &Tensor| tensor.name.contains(TRAINED_COPY);
        match self.replacements.get(&parameter).map(is_copy) {
            Some(was_copy) if was_copy == is_copy(&tensor) => return Some(tensor),
            Some(true) => {}
            Some(false) | None => _ = self.replacements.insert(parameter, tensor),
        }
        None
    }
}

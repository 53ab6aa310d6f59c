//! What a plan does that its recipe did not say.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const EXAMPLES: usize = 3;

/// Tensors that were treated otherwise than the recipe alone would suggest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Fallback {
    /// What was done, and why.
    pub reason: String,
    /// How many tensors it concerns.
    pub count: u64,
    /// The first few.
    pub examples: Vec<String>,
    /// All of them, if the fallback is calibration's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tensors: Vec<String>,
}

impl Fallback {
    /// One that lists all its tensors.
    #[doc(hidden)]
    pub fn naming(reason: String, tensors: Vec<String>) -> Self {
        Self {
            reason,
            count: tensors.len() as u64,
            examples: tensors.iter().take(EXAMPLES).cloned().collect(),
            tensors,
        }
    }
}

/// Everything that the report must show beside the figures.
#[derive(Clone, Debug, Default)]
pub struct Notes {
    /// Counted departures from the recipe.
    pub fallbacks: Vec<Fallback>,
    /// What was taken on trust about an unknown architecture.
    pub assumptions: Vec<String>,
    /// The files of the output from which local paths were removed.
    pub without_local_paths: Vec<String>,
    /// Anything else that the user should know.
    pub warnings: Vec<String>,
}

impl Notes {
    pub(crate) fn fall_back(&mut self, reason: &str, tensor: &str) {
        let index = self.fallbacks.iter().position(|fallback| fallback.reason == reason).unwrap_or_else(|| {
            self.fallbacks.push(Fallback::naming(reason.to_owned(), Vec::new()));
            self.fallbacks.len() - 1
        });
        let fallback = &mut self.fallbacks[index];
        fallback.count += 1;
        if fallback.examples.len() < EXAMPLES {
            fallback.examples.push(tensor.to_owned());
        }
    }
}

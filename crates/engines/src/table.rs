//! Finds an engine's module, and a family's row in it.

use narrowcast_arch::Family;
use narrowcast_weights::Model;

use crate::Engine;
use crate::rules::{Loader, ModelClass, Server};
use crate::sglang::Sglang;
use crate::transformers::Transformers;
use crate::vllm::Vllm;

impl Engine {
    pub(crate) fn loader(self) -> &'static dyn Loader {
        match self {
            Self::Vllm => &Vllm,
            Self::Sglang => &Sglang,
            Self::Transformers => &Transformers,
        }
    }

    pub(crate) fn server(self) -> Option<&'static dyn Server> {
        self.loader().server()
    }

    /// Whether it serves requests, on several ranks and with a cache that it plans.
    #[doc(hidden)]
    pub fn is_server(self) -> bool {
        self.server().is_some()
    }

    /// Whether its loader has been checked on a model's class.
    #[doc(hidden)]
    pub fn knows(self, model: &Model) -> bool {
        let is_checked = |row: &ModelClass| match model.config().class() {
            Some(class) if model.has_other_head() => {
                class == row.name
                    || row.other_heads.iter().any(|ending| row.name.replace("ForCausalLM", ending) == class)
            }
            _ => true,
        };
        self.row(model.family).is_some_and(is_checked)
    }

    /// The family's row. Without one, no rule of a class applies.
    pub(crate) fn class(self, family: Option<&Family>) -> &'static ModelClass {
        self.row(family).unwrap_or(&ModelClass::PLAIN)
    }

    fn row(self, family: Option<&Family>) -> Option<&'static ModelClass> {
        let class = family?.class;
        self.loader().classes().iter().find(|row| row.name == class)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A misspelled row would leave its family unverified without anyone noticing.
    #[test]
    fn every_row_belongs_to_a_family() {
        for row in Engine::ALL.iter().flat_map(|engine| engine.loader().classes()) {
            assert!(Family::ALL.iter().any(|family| family.class == row.name), "{}", row.name);
        }
    }
}

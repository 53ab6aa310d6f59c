//! An architecture for which there is no kernel.

use super::{KernelCall, Step};
use crate::{Cpu, View};

#[derive(Clone, Copy)]
pub(super) enum Instructions {}

impl Instructions {
    pub fn detect() -> Option<Self> {
        None
    }

    pub fn pack_rows(self, _: View<Cpu>, _: &mut [Step]) {
        match self {}
    }

    pub fn pack_columns(self, _: View<Cpu>, _: &mut [Step]) {
        match self {}
    }

    pub fn multiply(self, _: KernelCall) {
        match self {}
    }
}

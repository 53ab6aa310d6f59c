//! What tells apart the ways in which tools store four-bit integers.

use crate::format::Group;

/// How another tool has stored four-bit integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Int4Layout {
    /// How the codes and zero points lie in words.
    pub words: Int4Words,
    /// The values that share a scale.
    pub group: Group,
    /// Whether each group has a zero point of its own.
    pub has_zero_points: bool,
    /// Whether a table gives each column's group.
    pub is_reordered: bool,
}

/// The ways to put eight four-bit integers in a 32-bit word. `formats/checkpoints.md` specifies each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Int4Words {
    /// That of `pack-quantized`.
    CompressedTensors,
    /// Transposed, with each zero point stored less one.
    Gptq,
    /// The same with zero points as they are.
    GptqV2,
    /// Transposed, and interleaved across outputs.
    Awq,
}

impl Int4Layout {
    /// That of the formats that are written.
    pub const fn symmetric(group: Group) -> Self {
        Self { words: Int4Words::CompressedTensors, group, has_zero_points: false, is_reordered: false }
    }
}

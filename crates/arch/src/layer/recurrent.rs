//! The mixers that keep a state of fixed size, and no keys.

use crate::role::Role;

/// Gated DeltaNet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaNet {
    /// Key heads.
    pub key_heads: usize,
    /// The size of a key head.
    pub key_size: usize,
    /// Value heads.
    pub value_heads: usize,
    /// The size of a value head.
    pub value_size: usize,
    /// Taps of the convolution.
    pub taps: usize,
    /// How its input projections are stored.
    pub projections: DeltaProjections,
}

/// How Gated DeltaNet's input projections are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeltaProjections {
    /// `in_proj_qkvz` and `in_proj_ba`, each with the rows of one key head after those of another.
    ByKeyHead,
    /// `in_proj_qkv`, which has all queries, then all keys and then all values, and `in_proj_z`, `in_proj_b` and `in_proj_a`.
    Separate,
}

/// Mamba-2 (Dao and Gu, 2024).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mamba {
    /// Heads, each with a state of its own.
    pub heads: usize,
    /// The channels of each.
    pub head_size: usize,
    /// Groups of heads. Those of a group write and read their states with the same vectors, `B` and `C`.
    pub groups: usize,
    /// The size of those vectors.
    pub state_size: usize,
    /// Taps of the convolution.
    pub taps: usize,
    /// Whether that has a bias.
    pub convolution_bias: bool,
    /// Whether its two projections have biases.
    pub bias: bool,
}

impl DeltaNet {
    /// The matrices that read its input, each with its module, its role and its number of rows.
    pub(crate) fn input_projections(&self) -> Vec<(&'static str, Role, usize)> {
        let values = self.value_heads * self.value_size;
        match self.projections {
            DeltaProjections::ByKeyHead => vec![
                ("in_proj_qkvz", Role::DeltaInput, self.convolved_channels() + values),
                ("in_proj_ba", Role::DeltaGates, 2 * self.value_heads),
            ],
            DeltaProjections::Separate => vec![
                ("in_proj_qkv", Role::DeltaInput, self.convolved_channels()),
                ("in_proj_z", Role::DeltaOutputGate, values),
                ("in_proj_b", Role::DeltaGates, self.value_heads),
                ("in_proj_a", Role::DeltaDecayGate, self.value_heads),
            ],
        }
    }

    /// The queries, keys and values, which pass the convolution.
    pub fn convolved_channels(&self) -> usize {
        2 * self.key_heads * self.key_size + self.value_heads * self.value_size
    }
}

impl Mamba {
    /// The channels of all its heads.
    pub fn channels(&self) -> usize {
        self.heads * self.head_size
    }

    /// The rows of its input projection: the output's gate, the heads' inputs, `B`, `C` and the time steps.
    pub fn input_rows(&self) -> [usize; 5] {
        let vectors = self.groups * self.state_size;
        [self.channels(), self.channels(), vectors, vectors, self.heads]
    }

    /// The heads' inputs, `B` and `C`, which pass the convolution.
    pub fn convolved_channels(&self) -> usize {
        self.channels() + 2 * self.groups * self.state_size
    }
}

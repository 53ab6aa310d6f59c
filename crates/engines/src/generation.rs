//! The generations of GPU between which engines choose different kernels.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A generation of GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Generation {
    /// Compute capability 8.0 to 8.7, without FP8 arithmetic: A100 and A10G.
    Ampere,
    /// 8.9: L4, L40S and RTX 4090.
    Ada,
    /// 9.0: H100, H200 and H20.
    Hopper,
    /// 10.x: B200, B300 and GB200.
    Blackwell,
    /// 12.x: RTX 5090 and RTX PRO 6000.
    BlackwellRtx,
    /// AMD's gfx942: MI300X and MI325X.
    Cdna3,
    /// AMD's gfx950: MI355X.
    Cdna4,
    /// Any other, of which nothing is known.
    Other,
}

impl Generation {
    /// Those that the engines' tables cover.
    pub const KNOWN: [Self; 7] =
        [Self::Ampere, Self::Ada, Self::Hopper, Self::Blackwell, Self::BlackwellRtx, Self::Cdna3, Self::Cdna4];
    /// The one that counts where the user names no GPU.
    pub const DEFAULT: Self = Self::Hopper;

    /// The GPU that stands for it in messages.
    pub fn typical_gpu(self) -> &'static str {
        match self {
            Self::Ampere => "A100",
            Self::Ada => "L40S",
            Self::Hopper => "H100",
            Self::Blackwell => "B200",
            Self::BlackwellRtx => "RTX 5090",
            Self::Cdna3 => "MI300X",
            Self::Cdna4 => "MI355X",
            Self::Other => "this GPU",
        }
    }

    /// Both engines number AMD's GPUs like NVIDIA's: gfx942 is 9.4. One without a number is taken for that.
    pub(crate) fn of(capability: f64, is_amd: bool) -> Self {
        match ((10.0 * capability).round() as u32, is_amd) {
            (90 | 94, true) => Self::Cdna3,
            (95, true) => Self::Cdna4,
            (80..=88, false) => Self::Ampere,
            (89, false) => Self::Ada,
            (90, false) => Self::Hopper,
            (100..=109, false) => Self::Blackwell,
            (120..=129, false) => Self::BlackwellRtx,
            _ => Self::Other,
        }
    }

    pub(crate) fn is_amd(self) -> bool {
        matches!(self, Self::Cdna3 | Self::Cdna4)
    }
}

//! One cell of the table of kernels.

use narrowcast_codec::{FP8_BLOCK, Format, MX_GROUP, Rounding, ScaleRule};

use crate::verdict::Evidence;

/// A kernel, or why there is none.
pub(crate) type KernelEntry = Result<Kernel, NoKernel>;

// How kernels round their inputs.
pub(crate) const UNROUNDED: Option<Rounding> = None;
pub(crate) const FP8_BY_TOKEN: Option<Rounding> = Some(Rounding::FP8_BY_TOKEN);
pub(crate) const FP8_IN_GROUPS: Option<Rounding> = Some(Rounding::fp8_in_groups(FP8_BLOCK, ScaleRule::Float));
pub(crate) const FP8_POWERS_OF_TWO: Option<Rounding> = Some(Rounding::fp8_in_groups(FP8_BLOCK, ScaleRule::PowerOfTwo));
pub(crate) const MXFP8: Option<Rounding> = Some(Rounding::fp8_in_groups(MX_GROUP, ScaleRule::PowerOfTwo));
pub(crate) const MXFP4: Option<Rounding> = Some(Rounding { format: Format::Mxfp4, rule: ScaleRule::PowerOfTwo });
pub(crate) const NVFP4: Option<Rounding> = Some(Rounding::NVFP4);

/// The finest block that the servers repeat FP8 scales onto, for an expert whose slice cuts a block.
pub(crate) const FINEST_BLOCK: usize = 32;

/// What Marlin and TensorRT-LLM pad MXFP4 experts to.
pub(crate) const MARLIN_TILES: Tiles = Tiles { width: 128, hidden: 256 };
/// What Marlin needs of MXFP4 experts where nothing pads them.
pub(crate) const MARLIN_MINIMUM: Tiles = Tiles { width: 64, hidden: 128 };
/// What most other kernels work in.
pub(crate) const SQUARE_TILES: Tiles = Tiles { width: 128, hidden: 128 };

/// The layers that one cell is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LayerKind {
    pub format: Format,
    pub is_routed: bool,
}

/// How a server runs one kind of layer, when it is started with `flag`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel {
    pub name: &'static str,
    pub inputs: Option<Rounding>,
    pub evidence: Evidence,
    pub flag: Option<KernelFlag>,
    pub slices: SliceRule,
    pub held: HeldAs,
    /// Whether it rounds FP8 blocks again at load, unless their scales are powers of two.
    pub requantizes: bool,
}

/// Why a server cannot run one kind of layer, as far as that is known.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NoKernel {
    pub reason: &'static str,
    pub evidence: Evidence,
}

/// The flag that selects a kernel.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KernelFlag {
    pub text: &'static str,
    /// What happens without it.
    pub otherwise: &'static str,
}

/// Multiples of an expert's width on one rank, and of the hidden size.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tiles {
    pub width: usize,
    pub hidden: usize,
}

/// What a kernel asks of an expert's slice, beyond what the loader does.
#[derive(Clone, Copy, Debug)]
pub(crate) enum SliceRule {
    Any,
    /// The server pads it with zeros.
    PaddedTo(Tiles),
    /// The server raises at any other.
    Needs(Tiles),
    /// The server does not ask, and what the kernel does with any other is not known.
    Expects(Tiles),
}

/// What the weights become after loading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HeldAs {
    Stored,
    /// With a 16-bit scale for each row of each FP8 block.
    WithRowScales,
    Bf16,
}

impl LayerKind {
    /// As messages name it.
    pub fn describe(self) -> String {
        format!("{} {}", self.format, if self.is_routed { "experts" } else { "linear layers" })
    }
}

impl Kernel {
    /// One that the server was seen to choose.
    pub const fn ran(name: &'static str, inputs: Option<Rounding>) -> Self {
        Self {
            name,
            inputs,
            evidence: Evidence::Ran,
            flag: None,
            slices: SliceRule::Any,
            held: HeldAs::Stored,
            requantizes: false,
        }
    }

    /// One that it chooses according to its source.
    pub const fn read(name: &'static str, inputs: Option<Rounding>) -> Self {
        Self { evidence: Evidence::Read, ..Self::ran(name, inputs) }
    }

    pub const fn with_flag(self, text: &'static str, otherwise: &'static str) -> Self {
        Self { flag: Some(KernelFlag { text, otherwise }), ..self }
    }

    pub const fn with_slices(self, slices: SliceRule) -> Self {
        Self { slices, ..self }
    }

    pub const fn padded_to(self, tiles: Tiles) -> Self {
        self.with_slices(SliceRule::PaddedTo(tiles))
    }

    pub const fn held_as(self, held: HeldAs) -> Self {
        Self { held, ..self }
    }

    pub const fn requantizing(self) -> Self {
        Self { requantizes: true, ..self }
    }

    /// The width and the hidden size that it gives a slice.
    pub fn padded(&self, width: usize, hidden: usize) -> [usize; 2] {
        match self.slices {
            SliceRule::PaddedTo(tiles) => [width.next_multiple_of(tiles.width), hidden.next_multiple_of(tiles.hidden)],
            SliceRule::Any | SliceRule::Needs(_) | SliceRule::Expects(_) => [width, hidden],
        }
    }
}

impl NoKernel {
    pub const UNKNOWN: Self = Self { reason: "its kernel is not known", evidence: Evidence::Unknown };

    /// By the server's source.
    pub const fn read(reason: &'static str) -> Self {
        Self { reason, evidence: Evidence::Read }
    }
}

/// The block that a server repeats FP8 scales onto, for an expert's slice of this width. The loader refuses a width
/// that none divides.
pub(crate) fn finer_block(width: usize) -> usize {
    [FP8_BLOCK, 64, FINEST_BLOCK].into_iter().find(|&block| width.is_multiple_of(block)).unwrap_or(FP8_BLOCK)
}

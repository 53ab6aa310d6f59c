//! The settings of a recipe that are one of a few words.

use clap::ValueEnum;
use narrowcast_arch::Role;
use narrowcast_codec::{FP8_BLOCK, Format};
use schemars::JsonSchema;
use serde::Serialize;

narrowcast_engines::impl_choice!(Scheme, Scales, Method, Layout);

/// What to quantize, and to what.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Scheme {
    /// Every eligible linear layer as E4M3 in 128x128 blocks.
    Fp8Block,
    /// Every eligible linear layer as MXFP4, or the experts alone where engines take no more.
    Mxfp4,
    /// Routed experts as MXFP4, and other linear layers as FP8 blocks.
    Mxfp4Fp8,
    /// Every eligible linear layer as E4M3 with one scale a row.
    Fp8Channel,
    /// Every eligible linear layer as NVFP4.
    Nvfp4,
    /// Routed experts as NVFP4, and other linear layers as FP8 blocks.
    Nvfp4Fp8,
    /// Every eligible linear layer as 4-bit integers, in groups of `--group-size`.
    Int4,
    /// Nothing: decodes what the source had quantized, and copies the rest.
    Bf16,
}

/// How FP8 scales are chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Scales {
    /// Powers of two, which no engine rounds again at load.
    Pow2,
    /// The largest magnitude over 448.
    Float,
}

/// How values are rounded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Method {
    /// To nearest, ties to even, without data.
    Rtn,
    /// So that each layer's output changes least on calibration data.
    Gptq,
}

/// How routed experts are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Layout {
    /// One tensor for each matrix of each expert, as most models are published.
    PerExpert,
    /// Two 3-D tensors for each layer, under the names that one engine loads.
    Stacked,
    /// A file for each rank, for engine and kernel authors. No Hugging Face loader reads it.
    Grouped,
    /// The same with Blackwell's scale layouts. Experimental: no Blackwell GPU has read it.
    GroupedSm100,
    /// The same with MXFP4 scales as DeepGEMM packs them, rather than swizzled. Experimental too.
    GroupedSm100Deepgemm,
    /// Files for each rank, which vLLM loads with `--load-format sharded_state`. Only `repack` writes it.
    VllmSharded,
}

impl Layout {
    pub(crate) fn is_grouped(self) -> bool {
        self == Self::Grouped || self.has_blackwell_scales()
    }

    pub(crate) fn has_blackwell_scales(self) -> bool {
        matches!(self, Self::GroupedSm100 | Self::GroupedSm100Deepgemm)
    }
}

impl Scheme {
    /// The format that it gives a linear layer. INT4 is in its finest groups here, until their size is chosen.
    pub(crate) fn format(self, role: Role) -> Option<Format> {
        match self {
            Self::Mxfp4 => Some(Format::Mxfp4),
            Self::Mxfp4Fp8 if role.is_routed() => Some(Format::Mxfp4),
            Self::Nvfp4 => Some(Format::Nvfp4),
            Self::Nvfp4Fp8 if role.is_routed() => Some(Format::Nvfp4),
            Self::Int4 => Some(Format::Int4Group32),
            Self::Mxfp4Fp8 | Self::Nvfp4Fp8 | Self::Fp8Block => Some(Format::Fp8Block),
            Self::Fp8Channel => Some(Format::Fp8Channel),
            Self::Bf16 => None,
        }
    }

    /// The scheme that gives every layer this format or, if it is only read, one of about its size.
    #[doc(hidden)]
    pub fn of(format: Format) -> Self {
        match format {
            Format::Fp8Block => Self::Fp8Block,
            Format::Fp8Channel | Format::Fp8Tensor | Format::Fp8OtherBlock { .. } => Self::Fp8Channel,
            Format::Mxfp4 => Self::Mxfp4,
            Format::Nvfp4 => Self::Nvfp4,
            Format::Int4Group32 | Format::Int4Group64 | Format::Int4Group128 | Format::Int4Other { .. } => Self::Int4,
        }
    }

    /// The scheme that comes nearest to a checkpoint with these formats.
    #[doc(hidden)]
    pub fn nearest_to(formats: &[Format]) -> Self {
        let schemes: Vec<_> = formats.iter().copied().map(Self::of).collect();
        let has_fp8_blocks = schemes.contains(&Self::Fp8Block);
        match schemes.into_iter().min_by_key(|scheme| scheme.size_key()) {
            Some(Self::Mxfp4) if has_fp8_blocks => Self::Mxfp4Fp8,
            Some(Self::Nvfp4) if has_fp8_blocks => Self::Nvfp4Fp8,
            smallest => smallest.unwrap_or(Self::Bf16),
        }
    }

    /// Whether it gives routed experts another format than the rest.
    pub(crate) fn is_mixed(self) -> bool {
        self.format(Role::ExpertDown) != self.format(Role::MlpDown)
    }

    /// The schemes that differ on a model with or without experts, from the largest output to the smallest.
    #[doc(hidden)]
    pub fn by_size(has_experts: bool) -> Vec<Self> {
        let mut schemes: Vec<_> =
            Self::value_variants().iter().copied().filter(|scheme| has_experts || !scheme.is_mixed()).collect();
        schemes.sort_by_key(|scheme| std::cmp::Reverse(scheme.size_key()));
        schemes
    }

    /// The bytes of a block of an expert's values, then those of any other layer's. FP8's few scales are left out.
    fn size_key(self) -> [usize; 2] {
        const BF16_BYTES: usize = 2;
        let bytes_of = |format: Format| {
            let scale_bytes = if format.is_packed() { format.scale_bytes(FP8_BLOCK, FP8_BLOCK) } else { 0 };
            format.code_bytes(FP8_BLOCK, FP8_BLOCK) + scale_bytes
        };
        [Role::ExpertDown, Role::MlpDown]
            .map(|role| self.format(role).map_or(BF16_BYTES * FP8_BLOCK * FP8_BLOCK, bytes_of))
    }
}

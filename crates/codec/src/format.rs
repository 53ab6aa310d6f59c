//! The table of formats. Sizes, divisibility, GPTQ's grid and every list of formats follow from it.
//!
//! Code that must decide something for each format matches on [`Format`] or [`Codec`] without a wildcard, so a new row
//! does not compile until each of those decisions has been made.

use std::fmt;

use crate::grid::Grid;
use crate::int4_layout::{Int4Layout, Int4Words};
use crate::minifloat::{E2M1, E4M3};
use crate::scale::ScaleType;

/// The side of an FP8 block.
pub const FP8_BLOCK: usize = 128;
/// How many consecutive values of a row share an MXFP4 scale.
pub const MX_GROUP: usize = 32;
/// How many consecutive values of a row share an NVFP4 scale.
pub const NVFP4_GROUP: usize = 16;
/// A run of this many rows holds whole groups of every format that is written, so strips can be encoded apart.
pub const STRIP_ROWS: usize = 128;
/// The height of a group that spans every row. No matrix is as tall.
const ALL_ROWS: usize = 1 << 40;

/// Defines [`Format`], its list and its table from one row for each. A row with a parameter is listed by an example.
macro_rules! formats {
    ($($(#[$doc:meta])* $format:ident $({ $field:ident: $type:ty = $example:expr })? => $spec:expr,)*) => {
        /// A way to store a quantized matrix.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Format {
            $($(#[$doc])* $format $({ #[doc = "As the checkpoint declares it."] $field: $type })?,)*
        }

        impl Format {
            /// Every row of the table.
            pub const ALL: &[Self] = &[$(Self::$format $({ $field: $example })?,)*];

            /// Its row of the table.
            #[inline(always)]
            pub const fn spec(self) -> FormatSpec {
                match self {
                    $(Self::$format $({ $field })? => $spec,)*
                }
            }
        }
    };
}

formats! {
    /// E4M3 codes and a scale for each 128x128 block.
    Fp8Block => FormatSpec {
        name: "fp8-block",
        codec: Codec::Fp8,
        grid: Grid::Float(E4M3),
        packing: Packing::Bytes,
        group: Group::Block([FP8_BLOCK, FP8_BLOCK]),
        group_scale: Some(ScaleType::F32),
        tensor_scale: None,
        gains_from_smoothing: false,
        access: Access::Written,
    },
    /// E4M3 codes and a scale for each row.
    Fp8Channel => FormatSpec { name: "fp8-channel", group: Group::Row, ..Self::Fp8Block.spec() },
    /// E2M1 codes and an E8M0 scale for each 32 values of a row (OCP MX v1.0).
    Mxfp4 => FormatSpec {
        name: "mxfp4",
        codec: Codec::Mxfp4,
        grid: Grid::Float(E2M1),
        packing: Packing::Nibbles,
        group: Group::Run(MX_GROUP),
        group_scale: Some(ScaleType::E8m0),
        tensor_scale: None,
        gains_from_smoothing: true,
        access: Access::Written,
    },
    /// E4M3 codes and one scale for the whole matrix.
    Fp8Tensor => FormatSpec {
        name: "fp8-tensor",
        group: Group::Tensor,
        group_scale: None,
        tensor_scale: Some(ScaleType::F32),
        access: Access::ReadOnly,
        ..Self::Fp8Block.spec()
    },
    /// E4M3 codes and a scale for each block of any other shape, such as MXFP8's 1x32.
    Fp8OtherBlock { block: [usize; 2] = [1, MX_GROUP] } => FormatSpec {
        name: "fp8",
        group: Group::Block(block),
        access: Access::ReadOnly,
        ..Self::Fp8Block.spec()
    },
    /// E2M1 codes, an E4M3 scale for each 16 values of a row, and a scale for the whole matrix.
    Nvfp4 => FormatSpec {
        name: "nvfp4",
        codec: Codec::Nvfp4,
        group: Group::Run(NVFP4_GROUP),
        group_scale: Some(ScaleType::E4m3),
        tensor_scale: Some(ScaleType::F32),
        ..Self::Mxfp4.spec()
    },
    /// Integers from -8 to 7, and a 16-bit scale for each 32 values of a row.
    Int4Group32 => FormatSpec {
        name: "int4-g32",
        codec: Codec::Int4,
        grid: Grid::Integer { bits: 4 },
        group: Group::Run(32),
        group_scale: Some(ScaleType::BF16),
        ..Self::Mxfp4.spec()
    },
    /// The same for each 64 values.
    Int4Group64 => FormatSpec { name: "int4-g64", group: Group::Run(64), ..Self::Int4Group32.spec() },
    /// The same for each 128 values.
    Int4Group128 => FormatSpec { name: "int4-g128", group: Group::Run(128), ..Self::Int4Group32.spec() },
    /// Four-bit integers in any other layout. No codec decodes them: they are unpacked to floats as they are read.
    Int4Other { layout: Int4Layout = Int4Layout::symmetric(Group::Run(256)) } => FormatSpec {
        name: "int4",
        group: layout.group,
        access: Access::ReadOnly,
        ..Self::Int4Group32.spec()
    },
}

/// One row of the table.
#[derive(Clone, Copy, Debug)]
pub struct FormatSpec {
    name: &'static str,
    /// What encodes and decodes it.
    pub codec: Codec,
    /// The values that a code can have.
    pub grid: Grid,
    /// How codes lie in bytes.
    pub packing: Packing,
    /// The values that share a scale.
    pub group: Group,
    /// The type in which each group's scale is written, if groups have scales of their own.
    pub group_scale: Option<ScaleType>,
    /// The type of a scale for the whole tensor, if there is one.
    pub tensor_scale: Option<ScaleType>,
    /// Whether its groups are so short, and its grid so coarse, that evening out the channels lowers the error.
    pub gains_from_smoothing: bool,
    /// Whether outputs can have it.
    pub access: Access,
}

/// An encoder and a decoder. Formats that differ only in the shape of their groups share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    /// `codecs/fp8.rs`.
    Fp8,
    /// `codecs/mxfp4.rs`.
    Mxfp4,
    /// `codecs/nvfp4.rs`.
    Nvfp4,
    /// `codecs/int4.rs`.
    Int4,
}

/// How codes lie in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    /// One in each byte.
    Bytes,
    /// Two in each byte, the earlier in the low nibble.
    Nibbles,
}

/// The values that share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Group {
    /// So many rows and columns. Blocks at the edge of a matrix are partial, never padded.
    Block([usize; 2]),
    /// So many consecutive values of a row. A row must be whole runs.
    Run(usize),
    /// A row.
    Row,
    /// The whole matrix.
    Tensor,
}

/// What can be done with a format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// It is read and written.
    Written,
    /// It is read from other tools' checkpoints, and never written.
    ReadOnly,
}

/// One of the tensors that a quantized weight is stored as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Component {
    /// The packed codes.
    Codes,
    /// The groups' scales, as a row-major grid.
    GroupScales,
    /// The one scale of the whole tensor.
    TensorScale,
    /// Its reciprocal, which compressed-tensors stores for NVFP4.
    TensorDivisor,
    /// What multiplies its inputs before they are rounded to NVFP4, where they are. It is no part of the format.
    InputDivisor,
    /// The rows and columns, which compressed-tensors stores for INT4.
    Shape,
    /// The groups' zero points. They are only read.
    ZeroPoints,
    /// Each column's group. They are only read.
    GroupIndices,
}

impl Packing {
    /// The bits that one code takes.
    #[inline(always)]
    pub const fn bits(self) -> usize {
        match self {
            Self::Bytes => 8,
            Self::Nibbles => 4,
        }
    }
}

impl Group {
    /// Its rows and columns, if they do not depend on the matrix.
    pub const fn fixed_shape(self) -> Option<[usize; 2]> {
        match self {
            Self::Block(block) => Some(block),
            Self::Run(length) => Some([1, length]),
            Self::Row | Self::Tensor => None,
        }
    }

    /// Its rows and columns, in a matrix with so many columns.
    #[inline(always)]
    pub const fn shape(self, columns: usize) -> [usize; 2] {
        match self {
            Self::Block(block) => block,
            Self::Run(length) => [1, length],
            Self::Row => [1, columns],
            Self::Tensor => [ALL_ROWS, columns],
        }
    }
}

impl Format {
    /// The formats that outputs can have.
    pub fn written() -> impl DoubleEndedIterator<Item = Self> + Clone {
        Self::ALL.iter().copied().filter(|format| format.is_written())
    }

    /// The format that [`Self::written`] lists under a name.
    pub fn named(name: &str) -> Option<Self> {
        Self::written().find(|format| format.spec().name == name)
    }

    /// FP8 with a scale for each block of this shape.
    pub fn fp8_in_blocks(block: [usize; 2]) -> Self {
        if block == [FP8_BLOCK; 2] { Self::Fp8Block } else { Self::Fp8OtherBlock { block } }
    }

    /// INT4 in this layout.
    pub fn int4(layout: Int4Layout) -> Self {
        Self::written().find(|format| format.int4_layout() == Some(layout)).unwrap_or(Self::Int4Other { layout })
    }

    /// `None` if it is not INT4.
    pub fn int4_layout(self) -> Option<Int4Layout> {
        match self {
            Self::Int4Other { layout } => Some(layout),
            _ => (self.codec() == Codec::Int4).then_some(Int4Layout::symmetric(self.spec().group)),
        }
    }

    /// The written format whose codes and scales it has, though perhaps in another order, as symmetric GPTQ does.
    pub fn written_equivalent(self) -> Option<Self> {
        let format = match self {
            Self::Int4Other { layout: Int4Layout { words: Int4Words::Gptq | Int4Words::GptqV2, .. } } => {
                Self::int4(Int4Layout { words: Int4Words::CompressedTensors, ..self.int4_layout()? })
            }
            format => format,
        };
        format.is_written().then_some(format)
    }

    /// Whether a weight has nothing but its codes and the scales of its groups.
    pub fn has_only_codes_and_scales(self) -> bool {
        self.components().eq([Component::Codes, Component::GroupScales])
    }

    /// Whether two of its codes share a byte.
    pub fn is_packed(self) -> bool {
        self.spec().packing == Packing::Nibbles
    }

    /// Whether outputs can have it.
    pub const fn is_written(self) -> bool {
        matches!(self.spec().access, Access::Written)
    }

    /// What encodes and decodes it.
    #[inline(always)]
    pub const fn codec(self) -> Codec {
        self.spec().codec
    }

    /// The tensors that a weight is stored as, in the order that they are written.
    pub fn components(self) -> impl Iterator<Item = Component> {
        let spec = self.spec();
        let group_scales = spec.group_scale.map(|_| Component::GroupScales);
        let last = match spec.codec {
            Codec::Fp8 | Codec::Mxfp4 => spec.tensor_scale.map(|_| Component::TensorScale),
            Codec::Nvfp4 => Some(Component::TensorDivisor),
            Codec::Int4 => Some(Component::Shape),
        };
        [Component::Codes].into_iter().chain(group_scales).chain(last)
    }

    /// The type in which its encoder gives scales. NVFP4's are whole multipliers, which [`Kernels::fit_nvfp4`](crate::Kernels::fit_nvfp4)
    /// splits into the two that are stored, so that rows can be encoded before the tensor's peak is known.
    pub fn encoded_scale_type(self) -> ScaleType {
        match self.codec() {
            Codec::Fp8 => ScaleType::F32,
            Codec::Mxfp4 => ScaleType::E8m0,
            Codec::Nvfp4 | Codec::Int4 => ScaleType::BF16,
        }
    }

    /// Bytes of scales that its encoder gives for a matrix.
    pub fn encoded_scale_bytes(self, rows: usize, columns: usize) -> usize {
        let [down, across] = self.scale_shape(rows, columns);
        down * across * self.encoded_scale_type().size()
    }

    /// The rows and columns that share a scale, in a matrix with so many columns.
    #[inline(always)]
    pub const fn group_shape(self, columns: usize) -> [usize; 2] {
        self.spec().group.shape(columns)
    }

    /// What a matrix's number of columns must be a multiple of.
    pub const fn column_multiple(self) -> usize {
        match self.spec().group {
            Group::Run(length) => length,
            Group::Block(_) | Group::Row | Group::Tensor => 1,
        }
    }

    /// The steps of rows and of columns at which a matrix can be cut without cutting a group. The parts of a cut row or
    /// tensor each get a copy of its scale.
    pub fn slice_steps(self) -> [usize; 2] {
        self.spec().group.fixed_shape().unwrap_or([1, 1])
    }

    /// How many groups a matrix has, down and across.
    pub const fn scale_shape(self, rows: usize, columns: usize) -> [usize; 2] {
        let [height, width] = self.group_shape(columns);
        [rows.div_ceil(height), columns.div_ceil(width)]
    }

    /// Bytes of codes in a matrix.
    #[inline(always)]
    pub const fn code_bytes(self, rows: usize, columns: usize) -> usize {
        rows * columns * self.spec().packing.bits() / 8
    }

    /// Bytes of scales in a matrix, as they are written: those of its groups, then any of the whole tensor.
    pub fn scale_bytes(self, rows: usize, columns: usize) -> usize {
        let spec = self.spec();
        let [down, across] = self.scale_shape(rows, columns);
        down * across * spec.group_scale.map_or(0, ScaleType::size) + spec.tensor_scale.map_or(0, ScaleType::size)
    }

    /// Bytes of all the tensors that a matrix is written as.
    pub fn stored_bytes(self, rows: usize, columns: usize) -> usize {
        let has_shape = self.components().any(|component| component == Component::Shape);
        let shape_bytes = if has_shape { size_of::<[i64; 2]>() } else { 0 };
        self.code_bytes(rows, columns) + self.scale_bytes(rows, columns) + shape_bytes
    }
}

/// The name in reports and manifests.
impl fmt::Display for Format {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.spec().name)?;
        if let Self::Fp8OtherBlock { block: [rows, columns] } = self {
            write!(formatter, "-{rows}x{columns}")?;
        }
        if let Self::Int4Other { layout } = self {
            if let Group::Run(length) = layout.group {
                write!(formatter, "-g{length}")?;
            }
            formatter.write_str(match layout.words {
                Int4Words::CompressedTensors if layout.has_zero_points => "-asymmetric",
                Int4Words::CompressedTensors => "",
                Int4Words::Gptq | Int4Words::GptqV2 => "-gptq",
                Int4Words::Awq => "-awq",
            })?;
            formatter.write_str(if layout.is_reordered { "-reordered" } else { "" })?;
        }
        Ok(())
    }
}

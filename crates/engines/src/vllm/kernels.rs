//! The kernel that vLLM chooses for each format on each generation of GPU, with its default dependencies.

use narrowcast_codec::{FP8_BLOCK, Format, MX_GROUP};
use narrowcast_weights::Convention;

use crate::Generation::{self, Ada, Ampere, Blackwell, BlackwellRtx, Cdna3, Cdna4, Hopper, Other};
use crate::kernels::entry::{
    FP8_BY_TOKEN, FP8_IN_GROUPS, FP8_POWERS_OF_TWO, HeldAs, Kernel, KernelEntry, LayerKind, MARLIN_MINIMUM,
    MARLIN_TILES, MXFP4, MXFP8, NVFP4, NoKernel, SQUARE_TILES, SliceRule, Tiles, UNROUNDED,
};
use crate::rules::Case;
use crate::verdict::Evidence;

const MARLIN_LINEARS: &str = "--linear-backend marlin";
/// The same for MXFP4 alone, since the plain flag would take FP8 layers from their faster kernels too.
const MARLIN_MXFP4_LINEARS: &str = r#"--kernel-config '{"linear_backend_per_quant":{"mxfp4":"marlin"}}'"#;
const MARLIN_EXPERTS: &str = "--moe-backend marlin";

const MARLIN: Kernel = Kernel::ran("Marlin", UNROUNDED);
const MARLIN_FP8_BLOCKS: Kernel = MARLIN.held_as(HeldAs::WithRowScales);
const WEIGHT_ONLY_HUMMING: Kernel = Kernel::ran("Humming", UNROUNDED);
const DEEP_GEMM: Kernel = Kernel::ran("DeepGEMM", FP8_POWERS_OF_TWO).requantizing();
const EMULATION: Kernel = Kernel::ran("emulation", MXFP4);
/// Humming and Triton pad the width of MXFP4 experts, and not the hidden size.
const NARROW_TILES: Tiles = Tiles { width: 2 * MX_GROUP, hidden: 1 };
const AMD_TILES: Tiles = Tiles { width: 256, hidden: 256 };

pub(super) fn kernel(case: Case, LayerKind { format, is_routed }: LayerKind) -> KernelEntry {
    let generation = case.generation;
    let declared = case.outline.fp8_inputs;
    match (format, is_routed) {
        (Format::Fp8Block | Format::Fp8Channel, false) if !declared.of_fp8 => weight_only_fp8(generation),
        (Format::Fp8Block, false) => dense_fp8_blocks(case),
        (Format::Fp8Block, true) => expert_fp8_blocks(case),
        (Format::Fp8Channel, false) => dense_fp8_channels(generation),
        (Format::Fp8Channel, true) => expert_fp8_channels(generation),
        (Format::Mxfp4, false) if declared.of_dense_mxfp4 => Err(NoKernel::UNKNOWN),
        (Format::Mxfp4, false) => dense_mxfp4(case),
        (Format::Mxfp4, true) if case.outline.convention == Convention::NativeMxfp4 => native_mxfp4(generation),
        (Format::Mxfp4, true) if declared.of_mxfp4_experts => expert_mxfp4_with_fp8_inputs(case),
        (Format::Mxfp4, true) => expert_mxfp4(generation),
        (Format::Nvfp4, _) => nvfp4(case, is_routed),
        (Format::Int4Group32 | Format::Int4Group64 | Format::Int4Group128, _) => int4(generation, format, is_routed),
        (Format::Fp8Tensor | Format::Fp8OtherBlock { .. } | Format::Int4Other { .. }, _) => Err(NoKernel::UNKNOWN),
    }
}

/// `init_wfp8_a16_linear_kernel`.
fn weight_only_fp8(generation: Generation) -> KernelEntry {
    match generation {
        Ampere | Ada | Hopper | Blackwell | BlackwellRtx => Ok(Kernel::read("Humming", UNROUNDED)),
        Cdna3 | Cdna4 => Err(NoKernel::read("it has no kernel for FP8 without input_activations")),
        Other => Err(NoKernel::UNKNOWN),
    }
}

/// `init_fp8_linear_kernel`.
fn dense_fp8_blocks(case: Case) -> KernelEntry {
    Ok(match case.generation {
        Ampere if case.outline.convention == Convention::CompressedTensors => {
            Kernel { name: "Humming", ..MARLIN_FP8_BLOCKS }
        }
        Ampere => MARLIN_FP8_BLOCKS,
        // It is compiled code that declines CUTLASS here.
        Ada => Kernel { evidence: Evidence::Read, ..MARLIN_FP8_BLOCKS },
        Hopper | Blackwell | BlackwellRtx => DEEP_GEMM,
        Cdna3 | Cdna4 => Kernel::ran("Triton", FP8_IN_GROUPS),
        Other => return Err(NoKernel::UNKNOWN),
    })
}

/// `select_fp8_moe_backend`. A slice that cuts blocks gets finer ones, which only Triton takes.
fn expert_fp8_blocks(case: Case) -> KernelEntry {
    let cuts_blocks = case.cuts_expert_blocks();
    Ok(match case.generation {
        Ampere if cuts_blocks => MARLIN_FP8_BLOCKS
            .with_flag(MARLIN_EXPERTS, "it has no kernel for a slice that cuts blocks")
            .padded_to(Tiles { width: FP8_BLOCK, hidden: 1 }),
        Ampere => MARLIN_FP8_BLOCKS,
        Ada | Cdna3 | Cdna4 => Kernel::ran("Triton", FP8_IN_GROUPS),
        Hopper | Blackwell | BlackwellRtx if cuts_blocks => Kernel::ran("Triton", FP8_POWERS_OF_TWO),
        Hopper if case.parallel.ep > 1 => Kernel::ran("FlashInfer", FP8_IN_GROUPS),
        Hopper => Kernel::ran("Triton", FP8_POWERS_OF_TWO),
        Blackwell => Kernel::ran("TensorRT-LLM", FP8_POWERS_OF_TWO),
        BlackwellRtx => DEEP_GEMM,
        Other => return Err(NoKernel::UNKNOWN),
    })
}

fn dense_fp8_channels(generation: Generation) -> KernelEntry {
    Ok(match generation {
        Ampere => WEIGHT_ONLY_HUMMING,
        Ada | Hopper | Blackwell | BlackwellRtx => Kernel::ran("CUTLASS", FP8_BY_TOKEN),
        Cdna3 | Cdna4 => Kernel::ran("PyTorch", FP8_BY_TOKEN),
        Other => return Err(NoKernel::UNKNOWN),
    })
}

fn expert_fp8_channels(generation: Generation) -> KernelEntry {
    Ok(match generation {
        Ampere => MARLIN,
        Hopper | Blackwell => Kernel::ran("CUTLASS", FP8_BY_TOKEN),
        Ada | BlackwellRtx | Cdna3 | Cdna4 => Kernel::ran("Triton", FP8_BY_TOKEN),
        Other => return Err(NoKernel::UNKNOWN),
    })
}

/// `init_mxfp4_linear_kernel`. It asks for MXFP4 inputs even where the config declares none.
fn dense_mxfp4(case: Case) -> KernelEntry {
    let has_fp8_linears =
        [Format::Fp8Block, Format::Fp8Channel].into_iter().any(|fp8| case.outline.dense_layers_use(fp8));
    let flag = if has_fp8_linears { MARLIN_MXFP4_LINEARS } else { MARLIN_LINEARS };
    Ok(match case.generation {
        Ampere | Ada => MARLIN,
        Hopper => Kernel::ran("Humming", FP8_BY_TOKEN),
        Blackwell | BlackwellRtx => MARLIN.with_flag(flag, "it rounds their inputs to 4 bits"),
        Cdna3 | Cdna4 => EMULATION,
        Other => return Err(NoKernel::UNKNOWN),
    })
}

/// `CompressedTensorsW4A8Mxfp4MoEMethod`, which is why outputs declare those inputs: compare [`expert_mxfp4`].
fn expert_mxfp4_with_fp8_inputs(case: Case) -> KernelEntry {
    Ok(match case.generation {
        Hopper if case.pads_rank_files() => {
            MARLIN.padded_to(MARLIN_TILES).with_flag(MARLIN_EXPERTS, "it pads them otherwise than the rank files do")
        }
        Ampere | Ada => MARLIN.padded_to(MARLIN_TILES),
        Hopper => Kernel::ran("Humming", FP8_BY_TOKEN).padded_to(NARROW_TILES),
        Blackwell => Kernel::ran("TensorRT-LLM", MXFP8).padded_to(MARLIN_TILES),
        BlackwellRtx => Kernel::ran("DeepGEMM", FP8_POWERS_OF_TWO).padded_to(SQUARE_TILES),
        Cdna3 | Cdna4 => EMULATION,
        Other => return Err(NoKernel::UNKNOWN),
    })
}

/// `CompressedTensorsW4A4Mxfp4MoEMethod`, which pads nothing and ignores `--moe-backend marlin`.
fn expert_mxfp4(generation: Generation) -> KernelEntry {
    match generation {
        Ampere | Ada | Hopper => Ok(MARLIN.with_slices(SliceRule::Expects(MARLIN_MINIMUM))),
        Blackwell | BlackwellRtx => Ok(Kernel::ran("CUTLASS", MXFP4).with_slices(SliceRule::Needs(SQUARE_TILES))),
        Cdna3 | Cdna4 => Err(NoKernel::read("without FP8 input_activations it picks Marlin, which needs CUDA")),
        Other => Err(NoKernel::UNKNOWN),
    }
}

/// `init_nvfp4_linear_kernel` and `select_nvfp4_moe_backend`.
fn nvfp4(case: Case, is_routed: bool) -> KernelEntry {
    let has_nvfp4_inputs = case.outline.has_nvfp4_inputs;
    Ok(match case.generation {
        Blackwell | BlackwellRtx if has_nvfp4_inputs => Kernel::read("FlashInfer", NVFP4),
        // It falls back from FP4 inputs to FP8 where its compiled code allows that, so the coarser case is assumed.
        Hopper if has_nvfp4_inputs => Kernel::read("Humming", FP8_BY_TOKEN),
        Hopper => WEIGHT_ONLY_HUMMING,
        Blackwell if !is_routed => Kernel::ran("FlashInfer", UNROUNDED),
        Ampere | Ada | Blackwell | BlackwellRtx => MARLIN,
        Cdna3 | Cdna4 if !is_routed && !has_nvfp4_inputs => {
            return Err(NoKernel { reason: "it picks Marlin, which needs CUDA", evidence: Evidence::Ran });
        }
        Cdna3 | Cdna4 | Other => return Err(NoKernel::UNKNOWN),
    })
}

/// `choose_mp_linear_kernel` and `select_wna16_moe_backend`. Where a shape suits no such kernel, it takes the next.
fn int4(generation: Generation, format: Format, is_routed: bool) -> KernelEntry {
    Ok(match generation {
        Hopper if !is_routed && format != Format::Int4Group32 => Kernel::ran("Machete", UNROUNDED),
        Hopper => WEIGHT_ONLY_HUMMING,
        Ampere | Ada | Blackwell | BlackwellRtx => MARLIN,
        Cdna3 => Kernel::ran("Triton", UNROUNDED),
        Cdna4 => Kernel::read("Triton", UNROUNDED),
        Other => return Err(NoKernel::UNKNOWN),
    })
}

/// `select_mxfp4_moe_backend`.
fn native_mxfp4(generation: Generation) -> KernelEntry {
    Ok(match generation {
        Ampere | Ada | BlackwellRtx => MARLIN.padded_to(MARLIN_TILES),
        Hopper => Kernel::ran("Triton", UNROUNDED).padded_to(NARROW_TILES),
        Blackwell => Kernel::ran("TensorRT-LLM", UNROUNDED).padded_to(MARLIN_TILES),
        Cdna3 | Cdna4 => Kernel::ran("Triton", UNROUNDED).padded_to(AMD_TILES),
        Other => return Err(NoKernel::UNKNOWN),
    })
}

/// By `supports_compute_capability` of its sparse MLA backends.
pub(super) fn sparse_attention(generation: Generation) -> Result<(), NoKernel> {
    match generation {
        Ampere | Ada => Err(NoKernel { reason: "it has no kernel before SM90", evidence: Evidence::Ran }),
        Hopper | Blackwell | BlackwellRtx | Cdna3 | Cdna4 => Ok(()),
        Other => Err(NoKernel::UNKNOWN),
    }
}

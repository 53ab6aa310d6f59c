//! The kernel that SGLang chooses for each format on each generation of GPU. It chooses while it runs, so all of this
//! follows its source.

use narrowcast_codec::Format;
use narrowcast_weights::Convention;

use crate::Generation::{self, Ada, Ampere, Blackwell, BlackwellRtx, Cdna3, Cdna4, Hopper, Other};
use crate::kernels::entry::{
    FP8_BY_TOKEN, FP8_IN_GROUPS, FP8_POWERS_OF_TWO, HeldAs, Kernel, KernelEntry, LayerKind, MARLIN_MINIMUM,
    MARLIN_TILES, MXFP8, NVFP4, NoKernel, SQUARE_TILES, SliceRule, Tiles, UNROUNDED,
};
use crate::rules::Case;

const MARLIN_EXPERTS: &str = "--moe-runner-backend marlin";
const FLASHINFER_EXPERTS: &str = "--moe-runner-backend flashinfer_mxfp4";

const MARLIN: Kernel = Kernel::read("Marlin", UNROUNDED);
const MARLIN_MXFP4: Kernel = MARLIN.padded_to(MARLIN_TILES);
const TENSORRT_MXFP4: Kernel = Kernel::read("TensorRT-LLM", MXFP8).padded_to(SQUARE_TILES);
/// `Mxfp4MoEMethod.process_weights_after_loading`, where it has no kernel for the codes.
const DECODED: Kernel =
    Kernel::read("Triton", UNROUNDED).held_as(HeldAs::Bf16).padded_to(Tiles { width: 64, hidden: 1 });
const NEEDS_CUDA: NoKernel = NoKernel::read("its only kernel is Marlin, which needs CUDA");

pub(super) fn kernel(case: Case, LayerKind { format, is_routed }: LayerKind) -> KernelEntry {
    let generation = case.generation;
    match (format, is_routed) {
        (Format::Fp8Block, false) => dense_fp8_blocks(case),
        (Format::Fp8Channel, false) => dense_fp8_channels(case),
        (Format::Fp8Block | Format::Fp8Channel, true) => expert_fp8(case, format),
        (Format::Mxfp4, false) => weight_only(generation),
        (Format::Mxfp4, true) => match case.outline.convention {
            Convention::NativeMxfp4 => native_mxfp4(generation),
            Convention::NativeFp8WithMxfp4Experts | Convention::DeepseekV4 { .. } => {
                expert_mxfp4_beside_native_fp8(generation)
            }
            Convention::CompressedTensors if case.class.keeps_experts_packed => packed_experts(generation),
            Convention::CompressedTensors => expert_mxfp4(generation),
            Convention::Unquantized | Convention::NativeFp8 => Err(NoKernel::UNKNOWN),
        },
        (Format::Nvfp4, _) => nvfp4(case, is_routed),
        (Format::Int4Group32 | Format::Int4Group64 | Format::Int4Group128, _) => int4(generation, is_routed),
        (Format::Fp8Tensor | Format::Fp8OtherBlock { .. } | Format::Int4Other { .. }, _) => Err(NoKernel::UNKNOWN),
    }
}

/// `_dispatch_auto_backend` and `can_auto_enable_marlin_fp8`.
fn dense_fp8_blocks(case: Case) -> KernelEntry {
    // Only the native config can say so.
    let declares_powers_of_two =
        case.outline.convention != Convention::CompressedTensors && !case.outline.has_float_block_scales;
    Ok(match case.generation {
        Ampere if case.outline.convention == Convention::CompressedTensors => {
            return Err(NoKernel::read("before SM89 it takes no blocks from compressed-tensors"));
        }
        Ampere => MARLIN.held_as(HeldAs::WithRowScales),
        Ada | Cdna3 | Cdna4 => Kernel::read("Triton", FP8_IN_GROUPS),
        Hopper if declares_powers_of_two => Kernel::read("DeepGEMM", FP8_POWERS_OF_TWO),
        Hopper => Kernel::read("DeepGEMM", FP8_IN_GROUPS),
        Blackwell => Kernel::read("DeepGEMM", FP8_POWERS_OF_TWO).requantizing(),
        BlackwellRtx => Kernel::read("FlashInfer", FP8_IN_GROUPS),
        Other => return Err(NoKernel::UNKNOWN),
    })
}

/// `apply_fp8_linear`.
fn dense_fp8_channels(case: Case) -> KernelEntry {
    Ok(match case.generation {
        Cdna3 | Cdna4 if !case.outline.fp8_inputs.of_fp8 => return Err(NEEDS_CUDA),
        Cdna3 | Cdna4 => Kernel::read("PyTorch", FP8_BY_TOKEN),
        Ada | Hopper | Blackwell | BlackwellRtx if case.outline.fp8_inputs.of_fp8 => {
            Kernel::read("CUTLASS", FP8_BY_TOKEN)
        }
        Ampere | Ada | Hopper | Blackwell | BlackwellRtx => MARLIN,
        Other => return Err(NoKernel::UNKNOWN),
    })
}

/// `_resolve_moe_runner_backend`.
fn expert_fp8(case: Case, format: Format) -> KernelEntry {
    let inputs = if format == Format::Fp8Block { FP8_IN_GROUPS } else { FP8_BY_TOKEN };
    let is_native = case.outline.convention.is_native_fp8();
    Ok(match case.generation {
        Ampere => return Err(NoKernel::read("it has no kernel before SM89")),
        Blackwell if is_native && case.class.prefers_tensorrt_experts => Kernel::read("TensorRT-LLM", inputs),
        Ada | Hopper | Blackwell | BlackwellRtx | Cdna3 | Cdna4 => Kernel::read("Triton", inputs),
        Other => return Err(NoKernel::UNKNOWN),
    })
}

/// `CompressedTensorsW4A16Mxfp4`, and the other schemes that have only Marlin.
fn weight_only(generation: Generation) -> KernelEntry {
    match generation {
        Ampere | Ada | Hopper | Blackwell | BlackwellRtx => Ok(MARLIN),
        Cdna3 | Cdna4 => Err(NEEDS_CUDA),
        Other => Err(NoKernel::UNKNOWN),
    }
}

/// `CompressedTensorsW4A16Mxfp4MoE`.
fn packed_experts(generation: Generation) -> KernelEntry {
    weight_only(generation).map(|kernel| kernel.with_slices(SliceRule::Needs(MARLIN_MINIMUM)))
}

/// `Mxfp4MoEMethod`, for which nothing chooses a backend outside gpt-oss.
fn expert_mxfp4(generation: Generation) -> KernelEntry {
    let otherwise = "it decodes them to BF16 at start, which takes 3.8 times the memory";
    Ok(match generation {
        Ampere | Ada | Cdna3 | Cdna4 => DECODED,
        Hopper | BlackwellRtx => MARLIN_MXFP4.with_flag(MARLIN_EXPERTS, otherwise),
        Blackwell => TENSORRT_MXFP4.with_flag(FLASHINFER_EXPERTS, otherwise),
        Other => return Err(NoKernel::UNKNOWN),
    })
}

/// `Fp8Config.get_quant_method`. Its Marlin method refuses SM100.
fn expert_mxfp4_beside_native_fp8(generation: Generation) -> KernelEntry {
    let otherwise = "it gives their codes to an FP8 kernel";
    match generation {
        Ampere | Ada => Err(NoKernel::read("it has no kernel before SM90")),
        Hopper | BlackwellRtx => Ok(MARLIN_MXFP4.with_flag(MARLIN_EXPERTS, otherwise)),
        Blackwell => Ok(TENSORRT_MXFP4.with_flag(FLASHINFER_EXPERTS, otherwise)),
        Cdna3 | Cdna4 | Other => Err(NoKernel::UNKNOWN),
    }
}

/// `CompressedTensorsW4A16Nvfp4`, `CompressedTensorsW4A4Fp4`, and their forms for experts.
fn nvfp4(case: Case, is_routed: bool) -> KernelEntry {
    match case.generation {
        Blackwell | BlackwellRtx if case.outline.has_nvfp4_inputs => Ok(Kernel::read("FlashInfer", NVFP4)),
        generation if is_routed => packed_experts(generation),
        generation => weight_only(generation),
    }
}

/// `CompressedTensorsWNA16`, and `_is_wna16_triton_moe_supported`.
fn int4(generation: Generation, is_routed: bool) -> KernelEntry {
    match generation {
        Blackwell | Cdna3 | Cdna4 if is_routed => Ok(Kernel::read("Triton", UNROUNDED)),
        _ if is_routed => packed_experts(generation),
        _ => weight_only(generation),
    }
}

/// `_gpt_oss_overrides`.
fn native_mxfp4(generation: Generation) -> KernelEntry {
    match generation {
        Ampere | Ada => Ok(DECODED),
        Hopper => Ok(MARLIN_MXFP4),
        Blackwell => Ok(TENSORRT_MXFP4),
        BlackwellRtx => Ok(Kernel { name: "FlashInfer", ..TENSORRT_MXFP4 }),
        Cdna3 => Err(NoKernel::read("on ROCm it has `quant_method: mxfp4` only for gfx950")),
        Cdna4 | Other => Err(NoKernel::UNKNOWN),
    }
}

pub(super) fn sparse_attention(generation: Generation) -> Result<(), NoKernel> {
    match generation {
        Ampere | Ada => Err(NoKernel::read("its indexer calls DeepGEMM, which needs SM90")),
        Hopper | Blackwell | Cdna3 | Cdna4 => Ok(()),
        BlackwellRtx | Other => Err(NoKernel::UNKNOWN),
    }
}

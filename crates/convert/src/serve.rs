//! The command that serves an output.

use std::path::Path;

use narrowcast_arch::Family;
use narrowcast_codec::Format;
use narrowcast_plan::{Engine, Parallel, Plan, Verdict};

/// A shell command, if the engine is a server that takes the output.
pub(crate) fn command(plan: &Plan, verdict: &Verdict, output: &Path) -> Option<String> {
    let Parallel { tp, ep } = plan.parallel;
    let folder = if output.as_os_str().as_encoded_bytes().starts_with(b"-") {
        Path::new(".").join(output)
    } else {
        output.to_owned()
    };
    let folder = shlex::try_quote(folder.to_str()?).ok()?;
    let (start, tensor_parallel, expert_parallel) = match verdict.engine {
        _ if !verdict.status.is_usable() => return None,
        Engine::Vllm => ("vllm serve", "--tensor-parallel-size", "--enable-expert-parallel".to_owned()),
        Engine::Sglang => ("python -m sglang.launch_server --model-path", "--tp-size", format!("--ep-size {ep}")),
        _ => return None,
    };
    let config = plan.model.config();
    let dtype = config.text("dtype").or(config.text("torch_dtype"));
    // The MXFP4 kernels take BF16 activations only.
    let needs_bf16 =
        dtype != Some("bfloat16") && plan.actions.iter().any(|action| action.format() == Some(Format::Mxfp4));
    let flags = [
        (tp > 1).then(|| format!("{tensor_parallel} {tp}")),
        (ep > 1).then_some(expert_parallel),
        needs_bf16.then(|| "--dtype bfloat16".to_owned()),
        (plan.recipe.kv_scales == Some(true)).then(|| "--kv-cache-dtype fp8_e4m3".to_owned()),
        // Kimi's tokenizer exists only as the repository's own code.
        (plan.model.family() == Some(Family::KimiK2)).then(|| "--trust-remote-code".to_owned()),
    ];
    let words =
        [format!("{start} {folder}")].into_iter().chain(flags.into_iter().flatten()).chain(verdict.flags.clone());
    Some(words.collect::<Vec<_>>().join(" "))
}

//! The command that serves a checkpoint.

use narrowcast_arch::Family;
use narrowcast_codec::Format;

use crate::{Engine, Outline, Parallel};

/// How an engine is to be started.
pub struct Launch<'a> {
    /// The engine.
    pub engine: Engine,
    /// The checkpoint.
    pub folder: &'a str,
    /// The ranks of a pipeline stage.
    pub parallel: Parallel,
    /// Pipeline stages.
    pub pp: usize,
    /// Whether the KV cache is FP8.
    pub fp8_cache: bool,
    /// The longest request, if it is not the model's own limit.
    pub context: Option<usize>,
    /// The share of each GPU, if it is not the engine's default.
    pub memory_fraction: Option<f64>,
}

impl Outline<'_> {
    /// A shell command that ends with `flags`, if the engine is a server.
    pub fn command(&self, launch: &Launch, flags: &[String]) -> Option<String> {
        let Launch { engine, folder, parallel: Parallel { tp, ep, dp }, pp, fp8_cache, context, memory_fraction } =
            *launch;
        let folder = if folder.starts_with('-') { format!("./{folder}") } else { folder.to_owned() };
        let size = |flag: &str, size: usize| (size > 1).then(|| format!("{flag} {size}"));
        let (start, sizes, [length, share]) = match engine {
            Engine::Vllm => {
                let experts = (ep > 1).then(|| "--enable-expert-parallel".to_owned());
                let sizes = [
                    size("--tensor-parallel-size", tp / dp),
                    size("--data-parallel-size", dp),
                    size("--pipeline-parallel-size", pp),
                    experts,
                ];
                ("vllm serve", sizes, ["--max-model-len", "--gpu-memory-utilization"])
            }
            Engine::Sglang => {
                // Groups that share no experts are plain replicas.
                let (ranks, groups) =
                    if self.profile.experts > 0 { (tp, "--attn-dp-size") } else { (tp / dp, "--dp-size") };
                let sizes = [size("--tp-size", ranks), size(groups, dp), size("--pp-size", pp), size("--ep-size", ep)];
                ("python -m sglang.launch_server --model-path", sizes, ["--context-length", "--mem-fraction-static"])
            }
            Engine::Transformers => return None,
        };
        let config = self.model.config();
        // The MXFP4 kernels take BF16 activations only.
        let needs_bf16 =
            config.text("dtype").or(config.text("torch_dtype")) != Some("bfloat16") && self.profile.uses(Format::Mxfp4);
        let settings = [
            context.map(|tokens| format!("{length} {tokens}")),
            memory_fraction.map(|fraction| format!("{share} {fraction}")),
            needs_bf16.then(|| "--dtype bfloat16".to_owned()),
            fp8_cache.then(|| "--kv-cache-dtype fp8_e4m3".to_owned()),
            // Kimi's tokenizer exists only as the repository's own code.
            (self.model.family() == Some(Family::KimiK2)).then(|| "--trust-remote-code".to_owned()),
        ];
        let words = [format!("{start} {}", shlex::try_quote(&folder).ok()?)]
            .into_iter()
            .chain(sizes.into_iter().chain(settings).flatten());
        Some(Vec::from_iter(words.chain(flags.iter().cloned())).join(" "))
    }
}

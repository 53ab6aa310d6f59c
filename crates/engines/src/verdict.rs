//! What an engine makes of a checkpoint.

use clap::ValueEnum;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Engine, Generation};

/// Whether an engine takes a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Status {
    /// Every tensor reaches its parameter, and every layer has a kernel.
    Loads,
    /// It loads, under the conditions given.
    Caveat,
    /// No known rule is broken, but the engine has not been checked on such a model, or on such a GPU.
    Unverified,
    /// The engine stops with an error.
    Refused,
    /// The engine starts without an error and answers wrongly.
    Misreads,
}

crate::impl_choice!(Status);

impl Status {
    /// Whether the checkpoint can be served.
    pub fn is_usable(self) -> bool {
        !matches!(self, Self::Refused | Self::Misreads)
    }
}

/// What one engine makes of a checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Verdict {
    /// The engine.
    pub engine: Engine,
    /// The outcome on the GPU and at the parallel sizes that were asked for.
    pub status: Status,
    /// The reasons for the status and for the flags.
    pub reasons: Vec<String>,
    /// Flags that the engine should be started with.
    pub flags: Vec<String>,
    /// The tensor-parallel sizes up to 64 that load.
    pub tp: Vec<usize>,
    /// Those among them that load only because the engine cuts FP8 blocks finer, which rules out its fastest kernels.
    pub tp_by_fallback: Vec<usize>,
    /// The sizes that load with whole experts on each rank.
    pub ep: Vec<usize>,
    /// The generation of GPU that all of the above is for, if the engine is a server.
    #[serde(default)]
    pub generation: Option<Generation>,
    /// How it runs each kind of quantized layer there.
    #[serde(default)]
    pub kernels: Vec<KernelReport>,
    /// The outcome on each generation of GPU, at the same parallel sizes.
    #[serde(default)]
    pub gpus: Vec<GpuVerdict>,
}

/// What a server makes of a checkpoint on one generation of GPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct GpuVerdict {
    /// The generation.
    pub generation: Generation,
    /// A typical GPU of it.
    pub gpu: String,
    /// The outcome.
    pub status: Status,
    /// The reasons for the status and for the flags.
    pub reasons: Vec<String>,
    /// Flags that the engine should be started with.
    pub flags: Vec<String>,
    /// How it runs each kind of quantized layer.
    pub kernels: Vec<KernelReport>,
}

/// How a server runs the layers of one format, when it is started with its verdict's flags.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct KernelReport {
    /// The format.
    pub format: String,
    /// Whether this is about routed experts, or about the other linear layers.
    pub experts: bool,
    /// The kernel's library, or null if there is none or it is not known.
    pub kernel: Option<String>,
    /// What their inputs are rounded to, or null if they stay as they are.
    pub inputs: Option<String>,
    /// Whether the weights are decoded to BF16 at start.
    pub decoded: bool,
    /// How this is known.
    pub evidence: Evidence,
}

/// How a server's choice of kernel is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Evidence {
    /// The code that chooses ran, on a CPU posing as the GPU.
    Ran,
    /// It was read in the engine's source.
    Read,
    /// It is not known.
    Unknown,
}

impl Verdict {
    /// That of every engine on a grouped layout.
    #[doc(hidden)]
    pub fn on_grouped_layout(engine: Engine) -> Self {
        let reason = "a grouped layout is for engine and kernel authors; repack --layout per-expert leads back";
        Self {
            engine,
            status: Status::Refused,
            reasons: vec![reason.into()],
            flags: Vec::new(),
            tp: Vec::new(),
            tp_by_fallback: Vec::new(),
            ep: Vec::new(),
            generation: None,
            kernels: Vec::new(),
            gpus: Vec::new(),
        }
    }
}

/// What an engine makes of a checkpoint on some ranks.
pub struct Judgement {
    /// The outcome.
    pub status: Status,
    /// Why, the gravest first.
    pub reasons: Vec<String>,
    /// What it should be started with.
    pub flags: Vec<String>,
    /// How it runs each kind of quantized layer.
    pub kernels: Vec<KernelReport>,
}

/// One rule that applies.
#[derive(Clone, Debug)]
pub(crate) struct Finding {
    pub status: Status,
    pub reason: String,
    pub flag: Option<&'static str>,
}

impl Finding {
    pub fn new(status: Status, reason: impl Into<String>) -> Self {
        Self { status, reason: reason.into(), flag: None }
    }

    pub fn with_flag(self, flag: &'static str) -> Self {
        Self { flag: Some(flag), ..self }
    }
}

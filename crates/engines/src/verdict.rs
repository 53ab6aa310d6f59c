//! What an engine makes of a checkpoint.

use clap::ValueEnum;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Engine;

/// Whether an engine takes a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Status {
    /// Every tensor reaches its parameter.
    Loads,
    /// It loads, under the conditions given.
    Caveat,
    /// No known rule is broken, but this loader has not been checked on such a model.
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
    /// The outcome at the parallel sizes that were asked for.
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
}

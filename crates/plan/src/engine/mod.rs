//! What each engine's loader makes of an output. `docs/engines.md` gives the versions and the evidence.
//!
//! `routes` has the rules on spellings and families, and `shapes` those on blocks and ranks. Where a
//! loader would misread an output, `stop` has the config key that makes it raise instead.

pub(crate) mod heads;
mod kv_scales;
mod routes;
mod shapes;
mod stacks;
pub(crate) mod stop;

pub(crate) use kv_scales::kv_scale_name;
use narrowcast_arch::Role;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use shapes::VOCAB_PADDING;
pub(crate) use stacks::Stacks;

use crate::profile::Profile;
use crate::words::words;
use crate::{Error, Judgement, Recipe, Spelling};

const MOST_RANKS: usize = 4096;
/// Sizes up to this are listed in a verdict.
const MAX_LISTED_RANKS: usize = 64;

words! {
    /// A program that loads checkpoints.
    Engine {
        /// vLLM.
        Vllm = "vllm",
        /// SGLang.
        Sglang = "sglang",
        /// Hugging Face transformers.
        Transformers = "transformers",
    }
}

/// Every engine.
pub const ENGINES: [Engine; 3] = [Engine::Vllm, Engine::Sglang, Engine::Transformers];

words! {
    /// Whether an engine takes a checkpoint.
    Status {
        /// Every tensor reaches its parameter.
        Loads = "loads",
        /// It loads, under the conditions given.
        Caveat = "caveat",
        /// No known rule is broken, but this loader has not been checked on such a model.
        Unverified = "unverified",
        /// The engine stops with an error.
        Refused = "refused",
        /// The engine starts without an error and answers wrongly.
        Misreads = "misreads",
    }
}

impl Status {
    /// Whether the checkpoint can be served.
    pub fn is_usable(self) -> bool {
        !matches!(self, Self::Refused | Self::Misreads)
    }
}

/// A number of ranks, and how many ways they divide the experts. Each expert is sliced `tp / ep` ways.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parallel {
    /// Ranks.
    pub tp: usize,
    /// Groups of experts.
    pub ep: usize,
    /// Groups with their own attention and requests.
    pub dp: usize,
}

impl Parallel {
    /// One rank.
    pub const ONE: Self = Self { tp: 1, ep: 1, dp: 1 };

    /// How many ranks divide a tensor that is not a routed expert's.
    pub fn ways(self, engine: Engine, role: Role, has_experts: bool) -> usize {
        // SGLang's groups in a mixture of experts have only their attention and their embedding to themselves.
        let is_common = matches!(role, Role::Head | Role::MlpGate | Role::MlpUp | Role::MlpDown) || role.is_shared();
        if engine == Engine::Sglang && has_experts && is_common { self.tp } else { self.tp / self.dp }
    }

    /// The sizes that a recipe asks for.
    pub fn of(recipe: &Recipe) -> Result<Self, Error> {
        let ep = recipe.ep.unwrap_or(1);
        let tp = recipe.tp.unwrap_or(ep);
        if tp > MOST_RANKS {
            return Err(Error::Recipe(format!("{tp} ranks are over the limit of {MOST_RANKS}. Lower --tp or --ep")));
        }
        if tp == 0 || ep == 0 || !tp.is_multiple_of(ep) {
            return Err(Error::Recipe(format!(
                "--tp {tp} is the number of ranks, and must be a positive multiple of --ep {ep}"
            )));
        }
        Ok(Self { tp, ep, dp: 1 })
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

/// That of every engine on a grouped layout.
pub fn verdict_on_grouped(engine: Engine) -> Verdict {
    let (flags, tp, tp_by_fallback, ep) = Default::default();
    let reasons =
        vec!["a grouped layout is for engine and kernel authors; repack --layout per-expert leads back".into()];
    Verdict { engine, status: Status::Refused, reasons, flags, tp, tp_by_fallback, ep }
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

/// An engine facing one spelling of a conversion.
#[derive(Clone, Copy)]
pub(crate) struct Case<'a> {
    pub engine: Engine,
    pub spelling: Spelling,
    pub profile: &'a Profile<'a>,
}

impl Case<'_> {
    /// Every rule that applies, the gravest first. An engine that stops never gets to answer wrongly.
    pub fn findings(self, parallel: Parallel) -> Vec<Finding> {
        let mut findings = self.route_findings(parallel);
        findings.extend(self.stack_finding());
        findings.extend(self.kv_scale_finding());
        findings.extend(
            self.profile.audit.iter().filter(|(engine, _)| *engine == self.engine).map(|(_, finding)| finding.clone()),
        );
        findings.extend(self.head_finding());
        findings.extend(self.shape_finding(parallel));
        if let Some((_, key)) = self.profile.stops.iter().find(|(engine, _)| *engine == self.engine) {
            for finding in findings.iter_mut().filter(|finding| finding.status == Status::Misreads) {
                finding.status = Status::Refused;
            }
            findings.push(Finding::new(Status::Refused, format!("`{key}` in config.json makes it stop with an error")));
        }
        let order = [Status::Refused, Status::Misreads, Status::Unverified, Status::Caveat, Status::Loads];
        findings.sort_by_key(|finding| order.iter().position(|&status| status == finding.status));
        findings
    }

    pub fn status(self, parallel: Parallel) -> Status {
        self.findings(parallel).first().map_or(Status::Loads, |finding| finding.status)
    }

    /// Whether it loads even if nobody has read the verdict.
    pub fn loads_without_flags(self, parallel: Parallel) -> bool {
        let harmless = |finding: &Finding| {
            finding.status == Status::Loads || (finding.status.is_usable() && finding.flag.is_none())
        };
        self.findings(parallel).iter().all(harmless)
    }

    pub fn judge(self, parallel: Parallel) -> Judgement {
        let mut findings = self.findings(parallel);
        let status = findings.first().map_or(Status::Loads, |finding| finding.status);
        findings.retain(|finding| finding.status.is_usable() == status.is_usable());
        let flags = findings.iter().filter_map(|finding| finding.flag).map(str::to_owned).collect();
        Judgement { status, flags, reasons: findings.into_iter().map(|finding| finding.reason).collect() }
    }

    pub fn verdict(self, parallel: Parallel) -> Verdict {
        let Judgement { status, reasons, flags } = self.judge(parallel);
        let most = if self.engine == Engine::Transformers { 1 } else { MAX_LISTED_RANKS };
        let usable = |parallel| self.status(parallel).is_usable();
        let tp: Vec<_> = (1..=most).filter(|&tp| usable(Parallel { tp, ..Parallel::ONE })).collect();
        Verdict {
            engine: self.engine,
            status,
            flags,
            reasons,
            tp_by_fallback: tp
                .iter()
                .copied()
                .filter(|&tp| self.shape_finding(Parallel { tp, ..Parallel::ONE }).is_some())
                .collect(),
            tp,
            ep: (2..=most.min(self.profile.experts)).filter(|&ep| usable(Parallel { tp: ep, ep, dp: 1 })).collect(),
        }
    }
}

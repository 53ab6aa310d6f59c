//! Applies an engine's rules to an outline. `loading` has those on names and conventions, and `shapes` those on ranks.

pub(crate) mod common;
mod loading;
mod shapes;

use crate::kernels::findings as kernels;
use crate::outline::Outline;
use crate::rules::Case;
use crate::verdict::{Finding, GpuVerdict};
use crate::{Cluster, Engine, ExpertCopies, Generation, Judgement, Parallel, Status, Verdict};

/// Sizes up to this are listed in a verdict.
const MAX_LISTED_RANKS: usize = 64;
/// An engine that stops never gets to answer wrongly.
const GRAVEST_FIRST: [Status; 5] =
    [Status::Refused, Status::Misreads, Status::Unverified, Status::Caveat, Status::Loads];

impl Outline<'_> {
    /// The outcome on one cluster.
    pub fn status(&self, engine: Engine, cluster: Cluster) -> Status {
        self.findings(engine, cluster).first().map_or(Status::Loads, |finding| finding.status)
    }

    /// The same with its reasons and its flags.
    pub fn judge(&self, engine: Engine, cluster: Cluster) -> Judgement {
        let mut findings = self.findings(engine, cluster);
        let status = findings.first().map_or(Status::Loads, |finding| finding.status);
        findings.retain(|finding| finding.status.is_usable() == status.is_usable());
        Judgement {
            status,
            flags: findings.iter().filter_map(|finding| finding.flag).map(str::to_owned).collect(),
            reasons: findings.into_iter().map(|finding| finding.reason).collect(),
            kernels: engine
                .server()
                .map(|server| kernels::reports(server, self.case(engine, cluster)))
                .unwrap_or_default(),
        }
    }

    /// The same with the other sizes that load, and the outcome on the other generations of GPU.
    pub fn verdict(&self, engine: Engine, cluster: Cluster) -> Verdict {
        let Judgement { status, reasons, flags, kernels } = self.judge(engine, cluster);
        let most = if engine.is_server() { MAX_LISTED_RANKS } else { 1 };
        let loads = |parallel| self.status(engine, Cluster { parallel, ..cluster }).is_usable();
        let sliced = |tp| Cluster { parallel: Parallel { tp, ..Parallel::ONE }, ..cluster.one_rank() };
        let needs_fallback = |&tp: &usize| shapes::finding(engine, self.case(engine, sliced(tp))).is_some();
        let tp: Vec<_> = (1..=most).filter(|&tp| self.status(engine, sliced(tp)).is_usable()).collect();
        let tp_by_fallback = tp.iter().copied().filter(needs_fallback).collect();
        let ep = (2..=most.min(self.experts)).filter(|&ep| loads(Parallel { tp: ep, ep, dp: 1 })).collect();

        let on_generation = |generation: Generation| {
            let Judgement { status, reasons, flags, kernels } = self.judge(engine, Cluster { generation, ..cluster });
            GpuVerdict { generation, gpu: generation.typical_gpu().to_owned(), status, reasons, flags, kernels }
        };
        let gpus = Generation::KNOWN.into_iter().filter(|_| engine.is_server()).map(on_generation).collect();
        let generation = engine.is_server().then_some(cluster.generation);
        Verdict { engine, status, reasons, flags, tp, tp_by_fallback, ep, generation, kernels, gpus }
    }

    /// Whether it loads even if nobody has read the verdict.
    pub fn loads_without_flags(&self, engine: Engine, cluster: Cluster) -> bool {
        let is_harmless = |finding: &Finding| {
            finding.status == Status::Loads || (finding.status.is_usable() && finding.flag.is_none())
        };
        self.loading_findings(engine, cluster).iter().all(is_harmless)
    }

    /// Whether its loader has any caveat, whatever follows on a GPU.
    pub fn loads_without_caveat(&self, engine: Engine, cluster: Cluster) -> bool {
        self.loading_findings(engine, cluster).iter().all(|finding| finding.status == Status::Loads)
    }

    /// Whether it has scales for an FP8 KV cache, and the engine has no trouble with them.
    pub fn has_kv_scales_for(&self, engine: Engine) -> bool {
        self.kv_scales.is_some() && loading::kv_scale_finding(engine, self.case(engine, Cluster::ONE)).is_none()
    }

    /// How many copies of experts an engine holds in each layer.
    pub fn expert_copies(&self, engine: Engine, cluster: Cluster) -> usize {
        match cluster.copies {
            ExpertCopies::None => 0,
            ExpertCopies::Balanced(copies) => copies,
            ExpertCopies::Mapped(copies) => {
                let is_even = (self.experts + copies).is_multiple_of(cluster.parallel.ep);
                if is_even && engine.class(self.model.family).obeys_placement { copies } else { 0 }
            }
        }
    }

    /// Every rule that applies, the gravest first.
    pub(crate) fn findings(&self, engine: Engine, cluster: Cluster) -> Vec<Finding> {
        let case = self.case(engine, cluster);
        let mut findings = self.loading_findings(engine, cluster);
        findings.extend(loading::dtype_finding(engine, case));
        findings.extend(engine.server().into_iter().flat_map(|server| kernels::findings(server, case)));
        findings.sort_by_key(|finding| GRAVEST_FIRST.iter().position(|&status| status == finding.status));
        findings
    }

    /// The rules that apply until the weights are loaded.
    fn loading_findings(&self, engine: Engine, cluster: Cluster) -> Vec<Finding> {
        let case = self.case(engine, cluster);
        let settled = self.settled.iter().filter(|(own, _)| *own == engine).map(|(_, finding)| finding.clone());
        let mut findings = Vec::from_iter(loading::convention_finding(engine, case));
        findings.extend(loading::evidence_finding(engine, self));
        findings.extend(engine.loader().own_findings(case));
        findings.extend(loading::rank_file_finding(engine, self));
        findings.extend(loading::stack_finding(case));
        findings.extend(loading::kv_scale_finding(engine, case));
        findings.extend(settled);
        findings.extend(loading::head_finding(case));
        findings.extend(loading::vocabulary_findings(engine, case));
        findings.extend(shapes::finding(engine, case));
        if let Some((_, key)) = self.stops.iter().find(|(stopped, _)| *stopped == engine) {
            for finding in findings.iter_mut().filter(|finding| finding.status == Status::Misreads) {
                finding.status = Status::Refused;
            }
            findings.push(Finding::new(Status::Refused, format!("`{key}` in config.json makes it stop with an error")));
        }
        findings
    }

    pub(crate) fn case(&self, engine: Engine, cluster: Cluster) -> Case<'_> {
        Case {
            outline: self,
            class: engine.class(self.model.family),
            generation: cluster.generation,
            parallel: cluster.parallel,
            copies: self.expert_copies(engine, cluster),
            balances_itself: matches!(cluster.copies, ExpertCopies::Balanced(_)),
        }
    }
}

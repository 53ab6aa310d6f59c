//! Applies an engine's rules to an outline. `loading` has those on names and conventions, and `shapes` those on ranks.

pub(crate) mod common;
mod loading;
mod shapes;

use crate::outline::Outline;
use crate::rules::Case;
use crate::verdict::Finding;
use crate::{Engine, Judgement, Parallel, Status, Verdict};

/// Sizes up to this are listed in a verdict.
const MAX_LISTED_RANKS: usize = 64;
/// An engine that stops never gets to answer wrongly.
const GRAVEST_FIRST: [Status; 5] =
    [Status::Refused, Status::Misreads, Status::Unverified, Status::Caveat, Status::Loads];

impl Outline<'_> {
    /// The outcome for one split.
    pub fn status(&self, engine: Engine, parallel: Parallel) -> Status {
        self.findings(engine, parallel).first().map_or(Status::Loads, |finding| finding.status)
    }

    /// The same with its reasons and its flags.
    pub fn judge(&self, engine: Engine, parallel: Parallel) -> Judgement {
        let mut findings = self.findings(engine, parallel);
        let status = findings.first().map_or(Status::Loads, |finding| finding.status);
        findings.retain(|finding| finding.status.is_usable() == status.is_usable());
        let flags = findings.iter().filter_map(|finding| finding.flag).map(str::to_owned).collect();
        Judgement { status, flags, reasons: findings.into_iter().map(|finding| finding.reason).collect() }
    }

    /// The same with the other sizes that load.
    pub fn verdict(&self, engine: Engine, parallel: Parallel) -> Verdict {
        let Judgement { status, reasons, flags } = self.judge(engine, parallel);
        let most = if engine.is_server() { MAX_LISTED_RANKS } else { 1 };
        let loads = |parallel| self.status(engine, parallel).is_usable();
        let sliced = |tp| Parallel { tp, ..Parallel::ONE };
        let needs_fallback = |&tp: &usize| shapes::finding(engine, self.case(engine, sliced(tp))).is_some();
        let tp: Vec<_> = (1..=most).filter(|&tp| loads(sliced(tp))).collect();
        let tp_by_fallback = tp.iter().copied().filter(needs_fallback).collect();
        let ep = (2..=most.min(self.experts)).filter(|&ep| loads(Parallel { tp: ep, ep, dp: 1 })).collect();
        Verdict { engine, status, reasons, flags, tp, tp_by_fallback, ep }
    }

    /// Whether it loads even if nobody has read the verdict.
    pub fn loads_without_flags(&self, engine: Engine, parallel: Parallel) -> bool {
        let is_harmless = |finding: &Finding| {
            finding.status == Status::Loads || (finding.status.is_usable() && finding.flag.is_none())
        };
        self.findings(engine, parallel).iter().all(is_harmless)
    }

    /// Whether it has scales for an FP8 KV cache, and the engine has no trouble with them.
    pub fn has_kv_scales_for(&self, engine: Engine) -> bool {
        self.kv_scales.is_some() && loading::kv_scale_finding(engine, self.case(engine, Parallel::ONE)).is_none()
    }

    /// Every rule that applies, the gravest first.
    pub(crate) fn findings(&self, engine: Engine, parallel: Parallel) -> Vec<Finding> {
        let case = self.case(engine, parallel);
        let audited = self.audit.iter().filter(|(own, _)| *own == engine).map(|(_, finding)| finding.clone());
        let mut findings = Vec::from_iter(loading::convention_finding(engine, case));
        findings.extend(loading::evidence_finding(engine, self));
        findings.extend(engine.loader().own_findings(case));
        findings.extend(loading::stack_finding(case));
        findings.extend(loading::kv_scale_finding(engine, case));
        findings.extend(audited);
        findings.extend(loading::head_finding(case));
        findings.extend(shapes::finding(engine, case));
        if let Some((_, key)) = self.stops.iter().find(|(stopped, _)| *stopped == engine) {
            for finding in findings.iter_mut().filter(|finding| finding.status == Status::Misreads) {
                finding.status = Status::Refused;
            }
            findings.push(Finding::new(Status::Refused, format!("`{key}` in config.json makes it stop with an error")));
        }
        findings.sort_by_key(|finding| GRAVEST_FIRST.iter().position(|&status| status == finding.status));
        findings
    }

    fn case(&self, engine: Engine, parallel: Parallel) -> Case<'_> {
        Case { outline: self, class: engine.class(self.model.family), parallel }
    }
}

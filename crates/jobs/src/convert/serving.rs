//! How each engine would serve a conversion's output.

use std::path::Path;

use narrowcast_checkpoint::PLACEMENT;
use narrowcast_engines::{Engine, Launch, Outline, Verdict};
use narrowcast_plan::{Placement, Plan};

use super::EngineReport;

/// Each engine's verdict, with the command that serves `folder`.
pub(super) fn engine_reports(plan: &Plan, folder: &Path) -> Vec<EngineReport> {
    let outline = plan.outline();
    let report = |verdict: &Verdict| EngineReport {
        verdict: verdict.clone(),
        command: serve_command(plan, &outline, verdict, folder),
    };
    plan.verdicts.iter().map(report).collect()
}

fn serve_command(plan: &Plan, outline: &Outline, verdict: &Verdict, folder: &Path) -> Option<String> {
    if !verdict.status.is_usable() {
        return None;
    }
    let engine = verdict.engine;
    let launch = Launch {
        engine,
        folder: folder.to_str()?,
        parallel: plan.parallel,
        pp: 1,
        fp8_cache: plan.recipe.kv_scales == Some(true) && outline.has_kv_scales_for(engine),
        context: None,
        memory_fraction: None,
    };
    let mut flags = verdict.flags.clone();
    flags.extend(placement_flags(plan, engine, folder));
    outline.command(&launch, &flags)
}

/// The flags that point SGLang to the output's map of experts to ranks, if it has one.
fn placement_flags(plan: &Plan, engine: Engine, folder: &Path) -> Option<String> {
    let has_map = plan.placement.as_ref().and_then(Placement::map).is_some();
    if engine != Engine::Sglang || !has_map {
        return None;
    }
    let map_file = folder.join(PLACEMENT).display().to_string();
    let quoted = shlex::try_quote(&map_file).ok()?;
    let redundant = plan.recipe.redundant.unwrap_or(0);
    Some(format!("--init-expert-location {quoted} --ep-num-redundant-experts {redundant}"))
}

//! How each engine would serve a conversion's output.

use std::path::Path;

use narrowcast_checkpoint::PLACEMENT;
use narrowcast_engines::{Engine, ServeCommand, Verdict, quoted_path};
use narrowcast_plan::{Placement, Plan, Recipe};

use super::EngineReport;

/// Each engine's verdict, with the commands that serve `folder`.
pub(super) fn engine_reports(plan: &Plan, folder: &Path) -> Vec<EngineReport> {
    let has_map = plan.placement.as_ref().and_then(Placement::map).is_some();
    let report = |(verdict, command): (&Verdict, &Option<ServeCommand>)| {
        let follows_map = has_map && verdict.engine == Engine::Sglang;
        let flags = if follows_map { placement_flags(&folder.join(PLACEMENT), plan.recipe) } else { Vec::new() };
        let commands = command.as_ref().zip(folder.to_str()).map(|(command, folder)| command.for_nodes(folder, &flags));
        let commands = commands.unwrap_or_default();
        EngineReport { verdict: verdict.clone(), command: commands.first().cloned(), commands }
    };
    plan.verdicts.iter().zip(&plan.commands).map(report).collect()
}

/// The flags that point SGLang to a map of experts to ranks.
pub(super) fn placement_flags(map_file: &Path, recipe: &Recipe) -> Vec<String> {
    let redundant = recipe.redundant.unwrap_or(0);
    let quoted = quoted_path(&map_file.display().to_string());
    Vec::from_iter(quoted.map(|file| format!("--init-expert-location {file} --ep-num-redundant-experts {redundant}")))
}

//! The tensors that an output has or lacks for the engines' sake: a copy of a tied head, and KV-cache scales.

use narrowcast_arch::Role;
use narrowcast_codec::Format;
use narrowcast_weights::{KvScaleName, Model, Weight};

use crate::assign::assign;
use crate::engine::heads::{needs_head_on_disk, refuses_head_on_disk};
use crate::engine::{Case, Stacks, kv_scale_name};
use crate::plan::best_spelling;
use crate::profile::Profile;
use crate::{ENGINES, Engine, Notes, Parallel, Recipe};

/// Gives a model the tensors that its conversion should write, and says what the report must mention. Call
/// [`Model::use_trained_head`] first.
pub fn adapt(model: &mut Model, recipe: &Recipe) -> Notes {
    let mut notes = Notes::default();
    adapt_head(model, &mut notes);
    adapt_kv_scales(model, recipe, &mut notes);
    notes
}

fn adapt_head(model: &mut Model, notes: &mut Notes) {
    let Some(family) = model.family().filter(|_| model.is_tied()) else { return };
    let is_on_disk = model.outside_layers(Role::Head).is_some();
    if !is_on_disk && ENGINES.iter().any(|&engine| needs_head_on_disk(engine, family)) {
        model.add_head_copy();
        notes.fall_back("added as a copy of the embedding: a server ignores the tie in this family", "lm_head.weight");
    } else if is_on_disk && ENGINES.iter().any(|&engine| refuses_head_on_disk(engine, family)) {
        model
            .drop_weights("a copy of the tied embedding, at which vLLM stops", |weight| weight.spec.role == Role::Head);
    }
}

fn adapt_kv_scales(model: &mut Model, recipe: &Recipe, notes: &mut Notes) {
    let is_scale = |weight: &Weight| weight.spec.role == Role::KvScale;
    let are_measured = recipe.kv_scales == Some(true);
    if !are_measured && !model.weights.iter().any(is_scale) {
        return;
    }
    // A recipe that fails here is refused by the plan, with advice.
    let Some(fate) = fate_of_kv_scales(model, recipe) else { return };
    if are_measured {
        model.add_kv_scales(fate.unwrap_or(KvScaleName::Attention));
    }
    match fate {
        Ok(name) if model.family().is_some() => model.rename_kv_scales(name),
        Ok(_) => {}
        Err(reason) => {
            model.drop_weights(reason, is_scale);
            notes
                .warnings
                .extend(are_measured.then(|| format!("--kv-scales writes nothing here: they would be {reason}")));
        }
    }
}

/// The name under which the output has KV-cache scales, or the reason why it has none.
fn fate_of_kv_scales(model: &Model, recipe: &Recipe) -> Option<Result<KvScaleName, &'static str>> {
    let are_measured = recipe.kv_scales == Some(true);
    let actions = assign(model, recipe, &mut Notes::default()).ok()?;
    let parallel = if recipe.is_grouped() { Parallel::ONE } else { Parallel::of(recipe).ok()? };
    let profile =
        |kv_scales| Profile { kv_scales, stacks: Stacks::asked(model, recipe), ..Profile::new(model, &actions) };
    let without = profile(None);
    let spelling = best_spelling(&without, recipe, parallel);
    // vLLM takes SGLang's name too, so that one suits both servers.
    let name = kv_scale_name(model.family(), recipe.engine.unwrap_or(Engine::Sglang));
    let with = profile(Some(name));

    let reads = |engine| Case { engine, spelling, profile: &with }.kv_scale_finding().is_none();
    let is_usable = |engine, profile| Case { engine, spelling, profile }.status(parallel).is_usable();
    let is_read = match recipe.engine {
        Some(engine) => reads(engine),
        None => reads(Engine::Vllm) || (reads(Engine::Sglang) && is_usable(Engine::Vllm, &with)),
    };
    let lose_an_engine = ENGINES.iter().any(|&engine| is_usable(engine, &without) && !is_usable(engine, &with));
    let rescales_values = recipe.uses_gptq() && recipe.fold != Some(false) && with.uses(Format::Mxfp4);

    let defect = model.kv_scale_defect().filter(|_| !are_measured);
    Some(match defect {
        _ if !spelling.holds_kv_scales() => Err("KV-cache scales, which engines do not read in this spelling"),
        Some(defect) => Err(defect),
        None if !is_read => {
            Err("KV-cache scales that the engine skips in this family. --engine chooses the other server")
        }
        None if are_measured => Ok(name),
        None if rescales_values => Err("KV-cache scales that calibration makes stale. --kv-scales measures them again"),
        None if lose_an_engine && recipe.engine.is_none() => {
            Err("KV-cache scales that one of the engines would misread. --engine keeps them for one that reads them")
        }
        None => Ok(name),
    })
}

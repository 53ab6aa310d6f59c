//! Settings that a config can give twice. Loaders silently take one of the two, and not always the same one.

use serde_json::Value;

use crate::{Config, Error};

const OLD_ROTARY: &str = "rope_scaling";
const NEW_ROTARY: &str = "rope_parameters";
/// The settings that may stand at the top of a config as well as in its rotary section.
const ROTARY_KEYS: [&str; 3] = ["rope_theta", "partial_rotary_factor", "original_max_position_embeddings"];
/// The names that the number of routed experts has had.
const EXPERT_COUNTS: [&str; 3] = ["num_experts", "num_local_experts", "n_routed_experts"];

/// A value, and the keys that lead to it.
type Setting<'a> = (String, &'a Value);

/// Refuses a config that gives one setting two values, whatever its family.
pub(crate) fn check(config: Config) -> Result<(), Error> {
    let config = config.text_config();
    let rotary = |key: &str| config.section(key).filter(|section| !section.0.is_empty());
    let mut sections = Vec::from_iter(rotary(OLD_ROTARY).map(|section| (OLD_ROTARY.to_owned(), section)));
    if let Some(new) = rotary(NEW_ROTARY) {
        // Gemma 3 has a section for each kind of layer, and the older keys are about full attention.
        let full = new.section("full_attention");
        let name = if full.is_some() { format!("{NEW_ROTARY}.full_attention") } else { NEW_ROTARY.to_owned() };
        if let Some(old) = rotary(OLD_ROTARY).filter(|old| old.0 != new.0) {
            // transformers replaces a plain `rope_parameters` whole, and merges into a nested one.
            check_sections_agree(config, old, (&name, full.unwrap_or(new)), full.is_some())?;
        }
        sections.push((name, full.unwrap_or(new)));
        let local =
            new.section("sliding_attention").map(|section| (format!("{NEW_ROTARY}.sliding_attention"), section));
        let local_base = local.and_then(|(name, section)| within(&name, section, "rope_theta"));
        agree([at_top(config, "rope_local_base_freq"), local_base])?;
    }
    for (name, section) in sections {
        agree(["rope_type", "type"].map(|key| within(&name, section, key).filter(|_| !has_aliased_type(section))))?;
        ROTARY_KEYS.iter().try_for_each(|key| agree([at_top(config, key), within(&name, section, key)]))?;
    }
    agree(EXPERT_COUNTS.map(|key| at_top(config, key)))
}

/// transformers itself saves these beside another `rope_type`.
fn has_aliased_type(section: Config) -> bool {
    matches!(section.text("type"), Some("mrope" | "su")) || section.text("rope_type") == Some("longrope")
}

fn check_sections_agree(top: Config, old: Config, (name, new): (&str, Config), is_merged: bool) -> Result<(), Error> {
    let kind = |section: Config| section.text("rope_type").or(section.text("type")).unwrap_or("default").to_owned();
    let is_kept = |(key, value): (&String, &Value)| {
        let inherited = top.get(key).filter(|_| ROTARY_KEYS.contains(&key.as_str()));
        let replacement = old.get(key).or(inherited);
        ["rope_type", "type"].contains(&key.as_str())
            || replacement.map_or(is_merged || value.is_null(), |replacement| is_same(replacement, value))
    };
    if kind(old) == kind(new) && new.0.iter().all(is_kept) {
        return Ok(());
    }
    let [old, new] = [old, new].map(|section| Value::Object(section.0.clone()));
    Err(Error::contradiction(
        OLD_ROTARY,
        format!(
            "is {old}, which contradicts `{name}`, {new}: loaders let the first replace the second, `rope_theta` included"
        ),
        "Move the scaling into `rope_parameters`, and remove `rope_scaling`",
    ))
}

fn at_top<'a>(config: Config<'a>, key: &str) -> Option<Setting<'a>> {
    Some((key.to_owned(), config.get(key)?))
}

fn within<'a>(name: &str, section: Config<'a>, key: &str) -> Option<Setting<'a>> {
    Some((format!("{name}.{key}"), section.get(key)?))
}

fn agree<'a>(settings: impl IntoIterator<Item = Option<Setting<'a>>>) -> Result<(), Error> {
    let mut settings = settings.into_iter().flatten();
    let Some((first_key, first)) = settings.next() else { return Ok(()) };
    match settings.find(|(_, value)| !is_same(first, value)) {
        Some((key, value)) => Err(Error::contradiction(
            &first_key,
            format!("is {first}, which contradicts `{key}`, {value}"),
            "Keep the one that the model should have, and remove the other",
        )),
        None => Ok(()),
    }
}

/// `10000` and `10000.0` are one number.
fn is_same(left: &Value, right: &Value) -> bool {
    left.as_f64().zip(right.as_f64()).map_or(left == right, |(left, right)| left == right)
}

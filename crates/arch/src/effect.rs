//! Which keys of a config make a difference to its model.

use serde_json::Value;

use crate::architecture::Architecture;
use crate::config::Config;
use crate::family::Family;
use crate::forward::settings::ForwardSettings;

/// All that a config decides. The settings are absent where they cannot be read.
type Definition = (Architecture, Option<ForwardSettings>);

impl Family {
    /// Of the text model's keys that `is_candidate` selects, those without which it would be another model.
    ///
    /// They are left out together, since two keys may say the same.
    pub fn settings_in_effect(&self, config: Config, is_candidate: impl Fn(&str) -> bool) -> Vec<String> {
        let keys = config.text_config().0.keys().map(String::as_str);
        let candidates: Vec<_> = keys.filter(|key| is_candidate(key)).collect();
        let Some(whole) = self.definition_without(config, &[]) else { return Vec::new() };
        let differs_without = |left_out: &[&str]| match self.definition_without(config, left_out) {
            Some((architecture, settings)) => architecture != whole.0 || (whole.1.is_some() && settings != whole.1),
            None => true,
        };

        if !differs_without(&candidates) {
            return Vec::new();
        }
        // Leaving out more and more keys, each one that would change the model is kept and named.
        let mut left_out = Vec::new();
        let mut in_effect = Vec::new();
        for key in candidates {
            left_out.push(key);
            if differs_without(&left_out) {
                in_effect.extend(left_out.pop().map(str::to_owned));
            }
        }
        in_effect
    }

    fn definition_without(&self, config: Config, keys: &[&str]) -> Option<Definition> {
        let mut reduced = config.0.clone();
        let text_config = match reduced.get_mut("text_config").and_then(Value::as_object_mut) {
            Some(nested) => nested,
            None => &mut reduced,
        };
        text_config.retain(|key, _| !keys.contains(&key.as_str()));

        let config = Config(&reduced);
        let architecture = self.architecture(config).ok()?;
        let positions = self.max_positions(config).ok()?;
        let mut settings = self.forward_settings(&architecture, config).ok().map(|(settings, _)| settings);
        // A window that spans the whole context is as good as none.
        for attention in settings.iter_mut().flat_map(ForwardSettings::each_attention) {
            attention.window = attention.window.filter(|&window| window < positions);
        }
        Some((architecture, settings))
    }
}

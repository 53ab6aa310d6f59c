//! Tells one conversion from another, so that a run continues only its own work.

use narrowcast_checkpoint::SourceHashes;
use narrowcast_plan::{Balance, Plan, Recipe};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::manifest::{PROGRAM, VERSION};
use crate::{CalibrationRecord, Error, Manifest, SourceRecord, fingerprint};

/// Everything that decides a conversion's output. A manifest starts with the same keys.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub version: u32,
    pub program: String,
    pub source: SourceRecord,
    pub recipe: Recipe,
    pub calibration: Option<CalibrationRecord>,
    pub balance: Option<Balance>,
}

impl Identity {
    /// Samples the source. `source_name` is as a manifest records it.
    pub fn new(plan: &Plan, source_name: String, calibration: Option<CalibrationRecord>) -> Result<Self, Error> {
        let adapters = plan.model.checkpoint.store.adapters().iter().map(|adapter| adapter.name.clone()).collect();
        Ok(Self {
            version: VERSION,
            program: PROGRAM.to_owned(),
            source: SourceRecord {
                name: source_name,
                adapters,
                fingerprint: fingerprint::of_source(plan)?,
                hashes: SourceHashes::default(),
            },
            recipe: plan.recipe.portable(),
            calibration,
            balance: plan.placement.as_ref().and_then(|placement| placement.balance.clone()),
        })
    }

    pub fn of(manifest: &Manifest) -> Self {
        let Manifest { version, program, source, recipe, calibration, balance, .. } = manifest;
        Self {
            version: *version,
            program: program.clone(),
            source: source.clone(),
            recipe: recipe.clone(),
            calibration: calibration.clone(),
            balance: balance.clone(),
        }
    }

    /// Tells one conversion from another.
    pub fn digest(&self) -> String {
        let data = self.calibration_fingerprint();
        let inputs = json!([self.program, self.source.fingerprint, self.recipe, data, self.balance]);
        hex::encode(Sha256::digest(inputs.to_string()))
    }

    fn calibration_fingerprint(&self) -> Option<&str> {
        self.calibration.as_ref().map(|record| record.fingerprint.as_str())
    }

    /// What sets `self`, the earlier conversion, apart from `current`. A finished one may be another release's.
    pub fn difference(&self, current: &Self, is_finished: bool) -> Option<String> {
        if self.recipe != current.recipe {
            return recipe_difference(&json!(self.recipe), &json!(current.recipe));
        }
        let is_other_program = self.program != current.program;
        if self.source.fingerprint != current.source.fingerprint {
            let merged: String = self.source.adapters.iter().map(|adapter| format!(" with {adapter}")).collect();
            let mut difference =
                format!("the source differs (it was {}{merged}, as that stood then)", self.source.name);
            if is_other_program {
                difference += &format!(", or {} copied other files", self.program);
            }
            return Some(difference);
        }
        if self.calibration_fingerprint() != current.calibration_fingerprint() {
            return Some("the calibration data differs".into());
        }
        if self.balance != current.balance {
            return Some("the loads differ".into());
        }
        // Two versions may lay out the same recipe differently, so their shards are never mixed.
        if is_other_program && !is_finished {
            return Some(format!("the program differs (it was {})", self.program));
        }
        None
    }
}

/// Describes the first key in which two recipes differ.
fn recipe_difference(earlier: &Value, current: &Value) -> Option<String> {
    let mut keys = [earlier, current].into_iter().filter_map(Value::as_object).flat_map(|recipe| recipe.keys());
    let key = keys.find(|key| earlier[key] != current[key])?;
    let shown = |recipe: &Value| recipe.get(key).map_or("unset".to_owned(), ToString::to_string);
    Some(format!("the recipe differs ({key} was {}, and is now {})", shown(earlier), shown(current)))
}

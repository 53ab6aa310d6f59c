//! What an unfinished conversion remembers.

use narrowcast_checkpoint::Stamp;
use narrowcast_plan::{Balance, Plan, Recipe};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::manifest::{PROGRAM, VERSION};
use crate::{CalibrationRecord, Error, FileRecord, Manifest, SourceRecord, TensorRecord, fingerprint};

/// What a conversion is of. A manifest starts with the same keys.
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
        Ok(Self {
            version: VERSION,
            program: PROGRAM.to_owned(),
            source: SourceRecord { name: source_name, fingerprint: fingerprint::of_source(plan)? },
            recipe: plan.recipe.portable(),
            calibration,
            balance: plan.placement.as_ref().and_then(|placement| placement.balance.clone()),
        })
    }

    pub fn of(manifest: &Manifest) -> Self {
        let Manifest { version, program, source, recipe, calibration, balance, .. } = manifest.clone();
        Self { version, program, source, recipe, calibration, balance }
    }

    /// Tells one conversion from another.
    pub fn digest(&self) -> String {
        let Self { program, source, recipe, calibration, balance, .. } = self;
        let data = calibration.as_ref().map(|record| &record.fingerprint);
        hex::encode(Sha256::digest(json!([program, source.fingerprint, recipe, data, balance]).to_string()))
    }

    /// What makes `self`, the earlier conversion, another one than `now`.
    pub fn difference(&self, now: &Self, finished: bool) -> Option<String> {
        if self.recipe != now.recipe {
            let then = json!(self.recipe);
            let now = json!(now.recipe);
            let keys = [&then, &now].into_iter().flat_map(|recipe| recipe.as_object()).flat_map(|recipe| recipe.keys());
            let key = keys.into_iter().find(|key| then[key] != now[key])?;
            let shown = |recipe: &serde_json::Value| recipe.get(key).map_or("unset".to_owned(), ToString::to_string);
            return Some(format!("the recipe differs ({key} was {}, and is now {})", shown(&then), shown(&now)));
        }
        if self.source.fingerprint != now.source.fingerprint {
            let mut difference = format!("the source differs (it was {}, as that stood then)", self.source.name);
            difference
                .extend((self.program != now.program).then(|| format!(", or {} copied other files", self.program)));
            return Some(difference);
        }
        let [then, tokens] =
            [self, now].map(|identity| identity.calibration.as_ref().map(|record| &record.fingerprint));
        if then != tokens {
            return Some("the calibration data differs".into());
        }
        if self.balance != now.balance {
            return Some("the loads differ".into());
        }
        // Two versions may lay out the same recipe differently, so their shards are never mixed.
        (!finished && self.program != now.program).then(|| format!("the program differs (it was {})", self.program))
    }
}

/// Proof that one shard is whole.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Receipt {
    pub file: FileRecord,
    pub tensors: Vec<TensorRecord>,
    /// The shard's, when this run wrote or hashed it. No later run trusts a stamp: disks lose bits and keep times.
    #[serde(skip)]
    pub stamp: Option<Stamp>,
    /// The digest of its identity, since parts that start at once cannot all see each other's.
    pub conversion: String,
}

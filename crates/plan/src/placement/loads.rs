//! Reads how many tokens each expert gets.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use narrowcast_checkpoint::{STATISTICS, json};
use serde::Deserialize;

use crate::Error;

const MAX_BYTES: u64 = 256 << 20;
/// A count must be below this, which keeps every sum of them finite.
const MAX_COUNT: f64 = 1e30;
/// The latest version of the statistics file that this release reads.
const VERSION: f64 = 1.0;

/// Turns a pickle of counts into the JSON that is read here.
const PICKLE_SCRIPT: &str = "import json, sys, torch; print(json.dumps({\"logical_count\": torch.load(sys.argv[1], \
                             map_location=\"cpu\", weights_only=True)[\"logical_count\"].tolist()}))";

/// A row for each layer, with a count for each expert.
type LayerCounts = Vec<Vec<f64>>;

#[derive(Deserialize)]
struct Document<Counts> {
    #[serde(default)]
    version: Option<serde_json::Value>,
    logical_count: Counts,
}

/// A row for each decoder layer. A folder stands for its statistics file.
pub(super) fn read(path: &Path, experts: usize, has_experts: &[bool]) -> Result<LayerCounts, Error> {
    if path.is_dir() && !path.join(STATISTICS).exists() {
        return Err(Error::Recipe(format!(
            "{}: has no {STATISTICS}, which only a calibration writes. Name a file of loads",
            path.display()
        )));
    }
    let path = if path.is_dir() { &path.join(STATISTICS) } else { path };
    read_bytes(path)
        .and_then(|bytes| parse_steps(&bytes))
        .and_then(|steps| sum_steps(steps, experts, has_experts))
        .map_err(|problem| Error::Recipe(format!("{}: {problem}", path.display())))
}

fn read_bytes(path: &Path) -> Result<Vec<u8>, String> {
    if path.extension().is_some_and(|ending| ending == "pt" || ending == "pth") {
        let quoted = shlex::try_quote(&path.to_string_lossy()).unwrap_or_default().into_owned();
        return Err(format!(
            "is a pickle, which is never loaded. Convert it:\n  python -c '{PICKLE_SCRIPT}' {quoted} > loads.json"
        ));
    }
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| format!("cannot be read: {cause}. Check the path"))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(format!("is over the limit of {MAX_BYTES} bytes. Sum it over its steps"));
    }
    Ok(bytes)
}

/// The counts of each step. A file without an axis of steps is one step.
fn parse_steps(bytes: &[u8]) -> Result<Vec<LayerCounts>, String> {
    let document = match json::parse::<Document<LayerCounts>>(bytes) {
        Ok(Document { version, logical_count }) => Document { version, logical_count: vec![logical_count] },
        Err(error) => json::parse(bytes).map_err(|_| {
            format!(
                "is not JSON with `logical_count` as [layers, experts] or [steps, layers, experts]: {error}. Correct it"
            )
        })?,
    };
    let version = document.version.and_then(|version| version.as_f64());
    if version.is_some_and(|version| version > VERSION) {
        return Err("is of a later version than this release reads. Upgrade narrowcast".into());
    }
    Ok(document.logical_count)
}

/// A step has a row for every layer, or only for those with experts.
fn sum_steps(steps: Vec<LayerCounts>, experts: usize, has_experts: &[bool]) -> Result<LayerCounts, String> {
    let layers = has_experts.len();
    let routed_layers: Vec<_> = (0..layers).filter(|&layer| has_experts[layer]).collect();
    let mut loads = vec![vec![0.0; experts]; layers];
    for rows in steps {
        let has_every_layer = rows.len() == layers;
        let wrong_width = rows.iter().map(Vec::len).find(|&width| width != experts);
        if !(has_every_layer || rows.len() == routed_layers.len()) || wrong_width.is_some() {
            let found = [rows.len(), wrong_width.unwrap_or(experts)];
            let expected = [layers, experts];
            return Err(format!("has counts of shape {found:?}, and the model has {expected:?}. Use this model's own"));
        }
        if !rows.iter().flatten().all(|count| (0.0..MAX_COUNT).contains(count)) {
            return Err("has a count that is negative or enormous. Correct it".into());
        }
        for (index, row) in rows.iter().enumerate() {
            let layer = if has_every_layer { index } else { routed_layers[index] };
            for (load, count) in loads[layer].iter_mut().zip(row) {
                *load += count;
            }
        }
    }
    Ok(loads)
}

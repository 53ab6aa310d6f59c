//! Reads how many tokens each expert gets.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use narrowcast_arch::Experts;
use narrowcast_checkpoint::{STATISTICS, json};
use serde::Deserialize;

use crate::Error;

const MAX_BYTES: u64 = 256 << 20;

#[derive(Deserialize)]
struct Document {
    #[serde(default)]
    version: Option<serde_json::Value>,
    logical_count: Counts,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected numbers as [layers, experts] or [steps, layers, experts]")]
enum Counts {
    Once(Vec<Vec<f64>>),
    Steps(Vec<Vec<Vec<f64>>>),
}

/// A row for each decoder layer. A folder stands for its statistics file.
pub(super) fn read(path: &Path, experts: &Experts) -> Result<Vec<Vec<f64>>, Error> {
    let path = if path.is_dir() { &path.join(STATISTICS) } else { path };
    let fault = |problem: String| Error::Recipe(format!("{}: {problem}", path.display()));
    if path.extension().is_some_and(|ending| ending == "pt" || ending == "pth") {
        let script = "import json, sys, torch; print(json.dumps({\"logical_count\": torch.load(sys.argv[1], map_location=\"cpu\", weights_only=True)[\"logical_count\"].tolist()}))";
        let quoted = shlex::try_quote(&path.to_string_lossy()).unwrap_or_default().into_owned();
        return Err(fault(format!(
            "is a pickle, which is never loaded. Convert it:\n  python -c '{script}' {quoted} > loads.json"
        )));
    }
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| fault(format!("cannot be read: {cause}. Check the path")))? as u64 > MAX_BYTES {
        return Err(fault(format!("is over the limit of {MAX_BYTES} bytes. Sum it over its steps")));
    }
    let document: Document =
        json::parse(&bytes).map_err(|error| fault(format!("is not JSON with `logical_count`: {error}. Correct it")))?;
    if document.version.and_then(|version| version.as_f64()).is_some_and(|version| version > 1.0) {
        return Err(fault("is of a later version than this release reads. Upgrade narrowcast".into()));
    }
    let steps = match document.logical_count {
        Counts::Once(rows) => vec![rows],
        Counts::Steps(steps) => steps,
    };
    let (layers, routed) =
        (experts.layers.len(), Vec::from_iter((0..experts.layers.len()).filter(|&layer| experts.layers[layer])));
    let mut loads = vec![vec![0.0; experts.count]; layers];
    for rows in steps {
        if ![layers, routed.len()].contains(&rows.len()) || rows.iter().any(|row| row.len() != experts.count) {
            let found =
                [rows.len(), rows.iter().map(Vec::len).find(|&len| len != experts.count).unwrap_or(experts.count)];
            return Err(fault(format!(
                "has counts of shape {found:?}, and the model has {:?}. Use this model's own",
                [layers, experts.count]
            )));
        }
        if !rows.iter().flatten().all(|count| (0.0..1e30).contains(count)) {
            return Err(fault("has a count that is negative or enormous. Correct it".into()));
        }
        for (index, row) in rows.iter().enumerate() {
            let layer = if rows.len() == layers { index } else { routed[index] };
            loads[layer].iter_mut().zip(row).for_each(|(load, count)| *load += count);
        }
    }
    Ok(loads)
}

//! Reads how many tokens each expert gets.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use narrowcast_checkpoint::{STATISTICS, json};
use serde::Deserialize;

use crate::Error;

const MAX_BYTES: u64 = 256 << 20;

#[derive(Deserialize)]
struct Document<Counts> {
    #[serde(default)]
    version: Option<serde_json::Value>,
    logical_count: Counts,
}

/// A row for each decoder layer. A folder stands for its statistics file.
pub(super) fn read(path: &Path, experts: usize, has_experts: &[bool]) -> Result<Vec<Vec<f64>>, Error> {
    if path.is_dir() && !path.join(STATISTICS).exists() {
        return Err(Error::Recipe(format!(
            "{}: has no {STATISTICS}, which only a calibration writes. Name a file of loads",
            path.display()
        )));
    }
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
    let once = json::parse::<Document<Vec<Vec<f64>>>>(&bytes);
    let once = once.map(|Document { version, logical_count }| Document { version, logical_count: vec![logical_count] });
    let document = once.or_else(|error| json::parse(&bytes).map_err(|_| error)).map_err(|error| {
        fault(format!(
            "is not JSON with `logical_count` as [layers, experts] or [steps, layers, experts]: {error}. Correct it"
        ))
    })?;
    if document.version.and_then(|version| version.as_f64()).is_some_and(|version| version > 1.0) {
        return Err(fault("is of a later version than this release reads. Upgrade narrowcast".into()));
    }

    let layers = has_experts.len();
    let routed = Vec::from_iter((0..has_experts.len()).filter(|&layer| has_experts[layer]));
    let mut loads = vec![vec![0.0; experts]; layers];
    for rows in document.logical_count {
        if ![layers, routed.len()].contains(&rows.len()) || rows.iter().any(|row| row.len() != experts) {
            let found = [rows.len(), rows.iter().map(Vec::len).find(|&len| len != experts).unwrap_or(experts)];
            return Err(fault(format!(
                "has counts of shape {found:?}, and the model has {:?}. Use this model's own",
                [layers, experts]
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

//! Some releases keep their draft layers, for multi-token prediction, in a file that the index omits.

use serde_json::{Map, Value};

use crate::tensor::find_by_name;
use crate::{Error, Store, Tensor, header, shards};

/// A file with one of these in its name is taken to hold draft layers, so damage to it is an error.
const DRAFT_FILE_WORDS: [&str; 3] = ["mtp", "nextn", "draft"];

/// Adds each top-level file that holds new tensors of draft layers and nothing else. `tensors` stays sorted by name.
pub(crate) fn add_unindexed(
    store: &dyn Store,
    config: &Map<String, Value>,
    files: &mut Vec<String>,
    tensors: &mut Vec<Tensor>,
) -> Result<(), Error> {
    // A draft layer either has a prefix of its own or is numbered right after the last layer.
    let mut draft_prefixes = vec!["mtp.".to_owned()];
    if let Some(layers) = config.get("num_hidden_layers") {
        draft_prefixes.push(format!("model.layers.{layers}."));
    }
    let is_draft = |tensor: &Tensor| draft_prefixes.iter().any(|prefix| tensor.name.starts_with(prefix));

    for file in store.files().keys() {
        let is_candidate = file.ends_with(".safetensors") && !file.contains('/') && !files.contains(file);
        if !is_candidate {
            continue;
        }
        let is_named_as_draft = DRAFT_FILE_WORDS.iter().any(|word| file.to_lowercase().contains(word));
        let found = match header::read(store, file, files.len()) {
            Ok(found) => found,
            Err(error) if is_named_as_draft || matches!(error, Error::Fetch(_)) => return Err(error),
            Err(_) => continue,
        };
        let is_new = |tensor: &Tensor| find_by_name(tensors, &tensor.name).is_none();
        if !found.is_empty() && found.iter().all(|tensor| is_draft(tensor) && is_new(tensor)) {
            files.push(file.clone());
            tensors.extend(found);
            shards::sort_and_refuse_repeats(store, files, tensors)?;
        }
    }
    Ok(())
}

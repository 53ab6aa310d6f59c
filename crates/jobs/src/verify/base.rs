//! The model that a source was tuned from: the one that is named, or else the source without its adapters.

use narrowcast_checkpoint::{Checkpoint, Store};
use narrowcast_decoder::RunnableModel;
use narrowcast_weights::Model;

use crate::{Error, Source};

pub(super) fn open<'a>(source: Option<&'a Source>, named: Option<&'a Source>) -> Result<Option<Model<'a>>, Error> {
    let mut model = match (named, source) {
        (Some(_), None) => {
            return Err(Error::options("--base needs the fine-tune's own weights. Name its checkpoint as SOURCE"));
        }
        (Some(named), Some(_)) => named.model()?,
        (None, Some(source)) if !source.adapters().is_empty() => Model::of(Checkpoint::open(source)?)?,
        (None, _) => return Ok(None),
    };
    model.use_trained_head()?;
    Ok(Some(model))
}

/// A fine-tune may have added tokens, and nothing else.
pub(super) fn check(source: Option<&RunnableModel>, base: Option<&RunnableModel>) -> Result<(), Error> {
    match source.zip(base) {
        Some((source, base)) if !source.has_body_of(base) => {
            let source_name = source.model.checkpoint.store.name();
            let problem =
                format!("has another family or other shapes than {source_name}. Name the model that it was tuned from");
            Err(Error::input(base.model.checkpoint.store.name(), problem))
        }
        _ => Ok(()),
    }
}

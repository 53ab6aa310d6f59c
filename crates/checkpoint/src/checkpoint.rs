//! A checkpoint's config and the place of every tensor.

use std::ops::Range;

use rayon::prelude::*;
use safetensors::Dtype;
use serde_json::{Map, Value};

use crate::shards::{self, Index};
use crate::store::read_json;
use crate::{ADAPTER_CONFIG, Assembly, CONFIG, Error, GROUPED, INDEX, Mapped, Store, grouped, header};

/// A run of bytes in a shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// An index into [`Checkpoint::shards`], and past their end into its assemblies.
    pub shard: usize,
    /// From the start of the file.
    pub offset: u64,
    /// In bytes.
    pub len: usize,
}

impl Span {
    /// The bytes `range` of this span.
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.end <= self.len);
        Self { shard: self.shard, offset: self.offset + range.start as u64, len: range.len() }
    }

    /// One of `count` equal parts of it.
    pub fn share(self, index: usize, count: usize) -> Self {
        let len = self.len / count;
        self.slice(index * len..(index + 1) * len)
    }
}

/// A tensor as it is stored.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// Its name on disk.
    pub name: String,
    /// Its element type.
    pub dtype: Dtype,
    /// Its shape, row-major.
    pub shape: Vec<usize>,
    /// Its data.
    pub span: Span,
}

/// A file of tensors.
#[derive(Clone, Debug)]
pub struct Shard {
    /// Its name in the store.
    pub file: String,
    /// Its size.
    pub bytes: u64,
}

/// A checkpoint whose config, index and headers agree with each other and with the files' sizes.
pub struct Checkpoint<'a> {
    /// Where the files are.
    pub store: &'a dyn Store,
    /// `config.json`, in its own key order.
    pub config: Map<String, Value>,
    /// The files that hold weights.
    pub shards: Vec<Shard>,
    /// Every tensor, once, sorted by name.
    pub tensors: Vec<Tensor>,
    /// The name of its layout, if that is a grouped one. `tensors` then has the experts one by one.
    pub layout: Option<String>,
    /// Those tensors that no file holds in one piece.
    pub assemblies: Vec<Assembly>,
}

impl<'a> Checkpoint<'a> {
    /// Reads the config and the headers, and no tensor data.
    pub fn open(store: &'a dyn Store) -> Result<Self, Error> {
        if !store.files().contains_key(CONFIG) {
            return if store.files().contains_key(GROUPED) {
                grouped::open(store)
            } else {
                Err(shards::not_a_checkpoint(store))
            };
        }
        let config = read_json(store, CONFIG)?;
        let (mut files, index) = shards::find(store)?;
        if store.files().contains_key(ADAPTER_CONFIG) {
            let problem = "is a LoRA adapter's config, beside full weights: the adapter may or may not be merged \
                           into them. Merge it if it is not, then remove the adapter's files";
            return Err(Error::invalid(store.describe(ADAPTER_CONFIG), problem));
        }
        let headers = files.par_iter().enumerate().map(|(shard, file)| header::read(store, file, shard));
        let tensors = headers.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect();
        let mut tensors = reconcile(store, &files, &index, tensors)?;
        adopt_draft_layers(store, &config, &mut files, &mut tensors)?;

        Self::of_parts(store, config, files, tensors)
    }

    pub(crate) fn of_parts(
        store: &'a dyn Store,
        config: Map<String, Value>,
        files: Vec<String>,
        tensors: Vec<Tensor>,
    ) -> Result<Self, Error> {
        let tensors = if tensors.is_sorted_by(|left, right| left.name < right.name) {
            tensors
        } else {
            reconcile(store, &files, &Index::default(), tensors)?
        };
        let shards = files.into_iter().map(|file| Shard { bytes: store.files()[&file], file }).collect();
        Ok(Self { store, config, shards, tensors, layout: None, assemblies: Vec::new() })
    }

    /// The tensor that has this name on disk.
    pub fn find(&self, name: &str) -> Option<&Tensor> {
        position(&self.tensors, name).ok().map(|index| &self.tensors[index])
    }

    /// Brings a span into memory.
    pub fn map(&self, span: Span) -> Result<Mapped, Error> {
        if let Some(assembly) = self.assembly(span) {
            return assembly.read(self, span.offset as usize..span.offset as usize + span.len).map(Mapped::assembled);
        }
        let file = &self.shards[span.shard].file;
        Mapped::new(&self.store.open(file)?, span.offset, span.len).map_err(self.store.reading(file))
    }

    /// [`Self::map`], except that a shard which is not on this machine is not downloaded for it.
    pub fn sample(&self, span: Span) -> Result<Mapped, Error> {
        match self.shards.get(span.shard).filter(|shard| self.store.is_remote(&shard.file)) {
            Some(shard) => {
                self.store.peek(&shard.file, span.offset..span.offset + span.len as u64).map(Mapped::assembled)
            }
            None => self.map(span),
        }
    }

    /// The file that holds a span, as messages should name it.
    pub fn describe(&self, span: Span) -> String {
        self.store.describe(&self.shards[self.shards_of(span)[0]].file)
    }

    /// The files that a span's bytes are in.
    pub fn shards_of(&self, span: Span) -> Vec<usize> {
        self.assembly(span)
            .map_or_else(|| vec![span.shard], |assembly| assembly.tiles.iter().map(|tile| tile.span.shard).collect())
    }

    fn assembly(&self, span: Span) -> Option<&Assembly> {
        self.assemblies.get(span.shard.checked_sub(self.shards.len())?)
    }
}

fn position(sorted: &[Tensor], name: &str) -> Result<usize, usize> {
    sorted.binary_search_by(|tensor| tensor.name.as_str().cmp(name))
}

/// Sorts the tensors and holds them against the index. One that the index omits is kept, since the
/// engines load whole files.
fn reconcile(
    store: &dyn Store,
    files: &[String],
    index: &Index,
    mut tensors: Vec<Tensor>,
) -> Result<Vec<Tensor>, Error> {
    let file = |tensor: &Tensor| files.get(tensor.span.shard).map_or(GROUPED, String::as_str);
    tensors.sort_by(|left, right| left.name.cmp(&right.name));
    if let Some([first, second]) = tensors.windows(2).find(|pair| pair[0].name == pair[1].name) {
        let problem = format!(
            "repeats tensor {}, which is also in {}; loaders differ on which they take. Save the model again",
            first.name,
            file(first)
        );
        return Err(Error::invalid(store.describe(file(second)), problem));
    }
    if let Some((name, file)) = index.weight_map.iter().find(|(name, _)| position(&tensors, name).is_err()) {
        let problem = format!("lacks tensor {name}, which {INDEX} places there. Download both from one revision");
        return Err(Error::invalid(store.describe(file), problem));
    }
    Ok(tensors)
}

/// Some releases keep their multi-token-prediction layers in a file that the index omits.
fn adopt_draft_layers(
    store: &dyn Store,
    config: &Map<String, Value>,
    files: &mut Vec<String>,
    tensors: &mut Vec<Tensor>,
) -> Result<(), Error> {
    let past_the_end = config.get("num_hidden_layers").map(|layers| format!("model.layers.{layers}."));
    let is_draft = |name: &str| name.starts_with("mtp.") || past_the_end.as_ref().is_some_and(|p| name.starts_with(p));
    for file in store.files().keys().filter(|file| file.ends_with(".safetensors") && !file.contains('/')) {
        if files.contains(file) {
            continue;
        }
        let named_as_draft = ["mtp", "nextn", "draft"].iter().any(|word| file.to_lowercase().contains(word));
        let found = match header::read(store, file, files.len()) {
            Err(error) if named_as_draft || matches!(error, Error::Fetch(_)) => return Err(error),
            found => found.unwrap_or_default(),
        };
        let is_new = |tensor: &Tensor| position(tensors, &tensor.name).is_err();
        if !found.is_empty() && found.iter().all(|tensor| is_draft(&tensor.name) && is_new(tensor)) {
            files.push(file.clone());
            tensors.extend(found);
            *tensors = reconcile(store, files, &Index::default(), std::mem::take(tensors))?;
        }
    }
    Ok(())
}

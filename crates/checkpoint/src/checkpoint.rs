//! A checkpoint's config and the place of every tensor.

use rayon::prelude::*;
use serde_json::{Map, Value};

use crate::assembly::FIRST_ASSEMBLY;
use crate::store::read_json;
use crate::tensor::find_by_name;
use crate::{
    ADAPTER_CONFIG, Assembly, CONFIG, Error, GROUPED, Mapped, RankSplit, SHARDED, Shard, Sharded, Span, Store, Tensor,
    draft_layers, grouped, header, sharded, shards,
};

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
    /// The name of its layout, if that has files for each rank. `tensors` then has those of the ordinary checkpoint,
    /// with the experts one by one.
    pub layout: Option<String>,
    /// The number of ranks that vLLM's rank files are for, and whether they divide the experts.
    pub rank_split: Option<RankSplit>,
    /// Those tensors that no file holds in one piece.
    pub assemblies: Vec<Assembly>,
}

impl<'a> Checkpoint<'a> {
    /// Reads the config and the headers, and no tensor data.
    pub fn open(store: &'a dyn Store) -> Result<Self, Error> {
        if store.files().contains_key(SHARDED) && store.files().contains_key(CONFIG) {
            Self::open_sharded(store)
        } else if store.files().contains_key(CONFIG) {
            Self::open_ordinary(store)
        } else if store.files().contains_key(GROUPED) {
            Self::open_grouped(store)
        } else {
            Err(shards::not_a_checkpoint(store))
        }
    }

    fn open_ordinary(store: &'a dyn Store) -> Result<Self, Error> {
        let config = read_json(store, CONFIG)?;
        let (mut files, index) = shards::find(store)?;
        if store.files().contains_key(ADAPTER_CONFIG) {
            let problem = "is a LoRA adapter's config, beside full weights: the adapter may or may not be merged \
                           into them. Move the adapter's files to a folder of their own and, if it is not, pass that \
                           as --adapter";
            return Err(Error::invalid(store.describe(ADAPTER_CONFIG), problem));
        }
        let headers = files.par_iter().enumerate().map(|(shard, file)| header::read(store, file, shard));
        let headers: Vec<Vec<Tensor>> = headers.collect::<Result<_, _>>()?;
        let mut tensors: Vec<Tensor> = headers.into_iter().flatten().collect();
        shards::sort_and_refuse_repeats(store, &files, &mut tensors)?;
        index.check_against(store, &tensors)?;
        draft_layers::add_unindexed(store, &config, &mut files, &mut tensors)?;

        let shards = shards::with_sizes(store, files);
        Ok(Self { store, config, shards, tensors, layout: None, rank_split: None, assemblies: Vec::new() })
    }

    fn open_grouped(store: &'a dyn Store) -> Result<Self, Error> {
        let grouped::Unstacked { descriptor, files, mut tensors, assemblies } = grouped::open(store)?;
        shards::sort_and_refuse_repeats(store, &files, &mut tensors)?;

        let shards = shards::with_sizes(store, files);
        Ok(Self {
            store,
            config: descriptor.config,
            shards,
            tensors,
            layout: Some(descriptor.layout),
            rank_split: None,
            assemblies,
        })
    }

    fn open_sharded(store: &'a dyn Store) -> Result<Self, Error> {
        let config = read_json(store, CONFIG)?;
        let sharded::Rejoined { split, files, mut tensors, assemblies } = sharded::open(store)?;
        shards::sort_and_refuse_repeats(store, &files, &mut tensors)?;

        let shards = shards::with_sizes(store, files);
        let layout = Some(Sharded::LAYOUT.to_owned());
        Ok(Self { store, config, shards, tensors, layout, rank_split: Some(split), assemblies })
    }

    /// Adds a matrix of so many rows that no file holds, and gives the span by which it is read.
    pub fn assemble(&mut self, rows: usize, assembly: Assembly) -> Span {
        let span = Span { shard: FIRST_ASSEMBLY + self.assemblies.len(), offset: 0, len: rows * assembly.row_bytes };
        self.assemblies.push(assembly);
        span
    }

    /// Makes a further file of the store readable by spans, and gives its tensors. They do not join [`Self::tensors`].
    pub fn attach(&mut self, file: &str) -> Result<Vec<Tensor>, Error> {
        if let Some(layout) = &self.layout {
            let problem = format!("has the layout {layout}. `narrowcast repack` it to per-expert first");
            return Err(Error::invalid(self.store.name(), problem));
        }
        let mut tensors = header::read(self.store, file, self.shards.len())?;
        self.shards.extend(shards::with_sizes(self.store, vec![file.to_owned()]));
        let files: Vec<_> = self.shards.iter().map(|shard| shard.file.clone()).collect();
        shards::sort_and_refuse_repeats(self.store, &files, &mut tensors)?;
        Ok(tensors)
    }

    /// The tensor that has this name on disk.
    pub fn find(&self, name: &str) -> Option<&Tensor> {
        find_by_name(&self.tensors, name)
    }

    /// Brings a span into memory.
    pub fn map(&self, span: Span) -> Result<Mapped, Error> {
        match self.assembly(span) {
            Some(assembly) => {
                let start = span.offset as usize;
                assembly.read(self, start..start + span.len).map(Mapped::owned)
            }
            None => self.shards[span.shard].map(self.store, span),
        }
    }

    /// [`Self::map`], except that a remote shard is not downloaded for it.
    pub fn sample(&self, span: Span) -> Result<Mapped, Error> {
        match self.shards.get(span.shard) {
            Some(shard) if self.store.is_remote(&shard.file) => {
                let range = span.offset..span.offset + span.len as u64;
                self.store.peek(&shard.file, range).map(Mapped::owned)
            }
            _ => self.map(span),
        }
    }

    /// The file that holds a span, as messages should name it.
    pub fn describe(&self, span: Span) -> String {
        self.store.describe(self.shards_of(span).first().map_or(CONFIG, |&shard| &self.shards[shard].file))
    }

    /// The size of all tensors, without the files' headers.
    pub fn tensor_bytes(&self) -> u64 {
        self.tensors.iter().map(|tensor| tensor.span.len as u64).sum()
    }

    /// The files that a span's bytes are in.
    pub fn shards_of(&self, span: Span) -> Vec<usize> {
        match self.assembly(span) {
            Some(assembly) => assembly.tiles.iter().flat_map(|tile| self.shards_of(tile.span)).collect(),
            None => vec![span.shard],
        }
    }

    fn assembly(&self, span: Span) -> Option<&Assembly> {
        let index = span.shard.checked_sub(FIRST_ASSEMBLY)?;
        self.assemblies.get(index)
    }
}

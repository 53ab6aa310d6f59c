//! A base and its PEFT adapters as one source. An adapter's tokenizer, template and stop tokens take the base's place.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use narrowcast_checkpoint::{
    ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterFolder, GENERATION_CONFIG, INDEX, MANIFEST, Store, is_legal, is_weights,
    read_json, read_large_json,
};
use narrowcast_hub::RepoId;
use narrowcast_text::{has_template, is_template_file, is_tokenizer_file, is_vocabulary_file, last_added_token};
use narrowcast_weights::Model;
use serde::Deserialize;
use serde_json::Value;

use super::Source;
use crate::{Error, Resources};

/// More than anyone merges. Each one is read for every band.
const MAX_ADAPTERS: usize = 64;
const NAME_THE_BASE: &str = "Name the base as SOURCE, and the adapter with --adapter";

#[derive(Default)]
pub(super) struct Adapters {
    pub sources: Vec<Source>,
    pub folders: Vec<AdapterFolder>,
    /// For each of the whole's files that is an adapter's: which adapter has it, and under what name.
    lent: BTreeMap<String, (usize, String)>,
    /// The highest id that an adapter's tokenizer has and the base's lacks, with that adapter.
    last_new_token: Option<(u32, usize)>,
    pub warnings: Vec<String>,
}

/// What an adapter's config says of its base.
#[derive(Deserialize)]
struct NamedBase {
    base_model_name_or_path: Option<String>,
    revision: Option<String>,
}

impl Source {
    /// A model with adapters to merge into it. `path` may itself be an adapter, whose config then names the base.
    pub fn with_adapters(path: &Path, adapters: &[PathBuf], resources: &Resources) -> Result<Self, Error> {
        if adapters.len() > MAX_ADAPTERS {
            return Err(Error::options(format!("there are over {MAX_ADAPTERS} adapters, the limit. Merge some first")));
        }
        let mut source = Self::open(path, resources)?;
        if source.is_adapter() {
            let base = source.open_base(resources)?;
            let adapter = std::mem::replace(&mut source, base);
            source.add_adapter(adapter)?;
        }
        for adapter in adapters {
            source.add_adapter(Self::open(adapter, resources)?)?;
        }
        Ok(source)
    }

    /// Its model. It refuses an adapter whose tokenizer has tokens that the merged embedding lacks.
    pub fn model(&self) -> Result<Model<'_>, Error> {
        let model = Model::open(self)?;
        let vocab = model.architecture.as_ref().map(|architecture| architecture.vocab);
        if let Some(((id, adapter), vocab)) = self.adapters.last_new_token.zip(vocab)
            && id as usize >= vocab
        {
            let problem = format!(
                "has a tokenizer with the added token {id}, and the embedding has {vocab} rows. Save the adapter with \
                 save_embedding_layers=True"
            );
            return Err(Error::input(self.adapters.sources[adapter].name(), problem));
        }
        Ok(model)
    }

    /// The source that holds one of its files, and the file's name there.
    pub(super) fn owner<'a: 'b, 'b>(&'a self, file: &'b str) -> (&'a Self, &'b str) {
        match self.adapters.lent.get(file) {
            Some((adapter, name)) => (&self.adapters.sources[*adapter], name),
            None => (self, file),
        }
    }

    fn has(&self, file: &str) -> bool {
        self.sizes.contains_key(file)
    }

    fn is_adapter(&self) -> bool {
        self.has(ADAPTER_CONFIG) && !self.has(INDEX) && !self.sizes.keys().any(|file| is_weights(file))
    }

    fn open_base(&self, resources: &Resources) -> Result<Self, Error> {
        let NamedBase { base_model_name_or_path, revision } = read_json(self, ADAPTER_CONFIG)?;
        let refuse =
            |problem: String| Error::input(self.describe(ADAPTER_CONFIG), format!("{problem}. {NAME_THE_BASE}"));
        let name = base_model_name_or_path
            .filter(|name| !name.is_empty())
            .ok_or_else(|| refuse("is of a LoRA adapter, and names no base".into()))?;
        // A stranger's adapter must not bring a folder of this machine into an output.
        let is_from_hub = self.root != Path::new(&self.given);
        if !is_from_hub && Path::new(&name).is_dir() {
            return Self::open(Path::new(&name), resources);
        }
        let id = revision.map_or(name.clone(), |revision| format!("{name}@{revision}"));
        let Some(repository) = RepoId::parse(&id) else {
            return Err(refuse(format!("names the base {name:?}, which is no Hub id, and no folder that it may use")));
        };
        Self::on_hub(Path::new(&id), repository, resources)
    }

    fn add_adapter(&mut self, adapter: Self) -> Result<(), Error> {
        self.check_takes_adapters()?;
        if let Some(missing) = [ADAPTER_CONFIG, ADAPTER_WEIGHTS].into_iter().find(|file| !adapter.has(file)) {
            let advice = if adapter.has("adapter_model.bin") {
                "Its adapter_model.bin is a pickle, which is never read: save it again with a current PEFT"
            } else {
                "Name a folder that PEFT's save_pretrained wrote"
            };
            return Err(Error::input(adapter.name(), format!("has no {missing}. {advice}")));
        }
        let number = self.adapters.sources.len();
        // No folder of the base that is listed has a hidden name.
        let [config, weights] = [ADAPTER_CONFIG, ADAPTER_WEIGHTS].map(|file| format!(".adapter-{number}/{file}"));
        self.lend(config.clone(), &adapter, ADAPTER_CONFIG);
        self.lend(weights.clone(), &adapter, ADAPTER_WEIGHTS);
        for file in adapter.sizes.keys().filter(|file| is_legal(file) && !file.contains('/')) {
            let name = if self.has(file) { format!("LICENSE-adapter-{}-{file}", number + 1) } else { file.clone() };
            self.lend(name, &adapter, file);
        }

        let had_template = has_template(self)?;
        let earlier_last_token = last_added_token(self)?;
        self.take_text_files(&adapter)?;
        if let Some(id) = last_added_token(&adapter)?.filter(|&id| Some(id) > earlier_last_token) {
            self.adapters.last_new_token = Some((id, number));
        }
        self.adapters.folders.push(AdapterFolder { name: adapter.recorded_name.clone(), config, weights });
        self.adapters.sources.push(adapter);
        if had_template && !has_template(self)? {
            let name = self.adapters.sources[number].name();
            self.adapters
                .warnings
                .push(format!("{name} has a tokenizer without a chat template, which replaces its base's"));
        }
        Ok(())
    }

    /// Smoothing has rescaled the channels that an adapter reads and writes.
    fn check_takes_adapters(&self) -> Result<(), Error> {
        let manifest: Value = if self.has(MANIFEST) { read_large_json(self, MANIFEST)? } else { Value::Null };
        if manifest["calibration"]["folds"].as_u64().is_some_and(|folds| folds > 0) {
            let problem = "was calibrated with smoothing scales, so adapters of its source do not fit it. Merge into that \
                           source or, if the adapter was trained on this checkpoint, into a copy without narrowcast.json";
            return Err(Error::input(self.name(), problem));
        }
        Ok(())
    }

    /// Files of two tokenizers, or of two templates, are never mixed: a loader would prefer some of each.
    fn take_text_files(&mut self, adapter: &Self) -> Result<(), Error> {
        if adapter.sizes.keys().any(|file| is_vocabulary_file(file)) {
            self.sizes.retain(|file, _| !is_tokenizer_file(file));
        }
        if has_template(adapter)? {
            self.sizes.retain(|file, _| !is_template_file(file));
        }
        let wins = |file: &&String| is_tokenizer_file(file) || is_template_file(file) || *file == GENERATION_CONFIG;
        for file in adapter.sizes.keys().filter(wins) {
            self.lend(file.clone(), adapter, file);
        }
        Ok(())
    }

    /// Lists a file of the adapter that is being added.
    fn lend(&mut self, name: String, adapter: &Self, file: &str) {
        self.sizes.insert(name.clone(), adapter.sizes[file]);
        self.adapters.lent.insert(name, (self.adapters.sources.len(), file.to_owned()));
    }
}

//! A config that ties the head to the embedding, beside a head of its own on disk.
//!
//! Training with the two apart, as PEFT's `modules_to_save` does, leaves such a checkpoint. transformers then uses the
//! head on disk, and some servers use the embedding.

use narrowcast_arch::{Role, TensorSpec};
use narrowcast_checkpoint::Span;
use narrowcast_codec::Kernels;
use serde_json::Value;

use crate::{Error, Model, Scratch, Weight};

const TIE_KEY: &str = "tie_word_embeddings";
const BAND_BYTES: usize = 4 << 20;

impl Model<'_> {
    /// Whether the config says that the head is the embedding.
    pub fn is_tied(&self) -> bool {
        let stated = self.config().get(TIE_KEY).or(self.config().text_config().get(TIE_KEY));
        self.architecture.as_ref().map_or(stated == Some(&Value::Bool(true)), |known| known.tied)
    }

    /// The embedding or the head, if it has one on disk.
    pub fn outside_layers(&self, role: Role) -> Option<&Weight> {
        self.weights.iter().find(|Weight { spec, .. }| spec.role == role && !spec.site.draft && spec.shape.len() == 2)
    }

    /// Whether [`Self::has_trained_head`] would read from the network.
    pub fn head_is_remote(&self) -> bool {
        let Some(pair) = self.tied_pair() else { return false };
        let shards = pair.into_iter().flat_map(|weight| self.checkpoint.shards_of(weight.data));
        shards.into_iter().any(|shard| self.checkpoint.store.is_remote(&self.checkpoint.shards[shard].file))
    }

    /// Whether the config ties the head, and a head with other values is on disk. It reads up to the first difference.
    pub fn has_trained_head(&self) -> Result<bool, Error> {
        let Some([embedding, head]) = self.tied_pair() else { return Ok(false) };
        if head.spec.shape != embedding.spec.shape || !head.is_readable() || !embedding.is_readable() {
            return Ok(true);
        }
        let mut first = Scratch::default();
        let mut second = Scratch::default();
        for rows in head.bands(BAND_BYTES) {
            let sample = |span: Span| self.checkpoint.sample(span);
            let of_embedding = self.read_band(embedding, rows.clone(), &sample)?;
            let of_head = self.read_band(head, rows, &sample)?;
            for strip in of_head.strips() {
                let values = of_embedding.decode(strip.clone(), Kernels::best(), &mut first);
                if values != of_head.decode(strip, Kernels::best(), &mut second) {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// If it [`Self::has_trained_head`], makes that the head, in the config too, and says so.
    pub fn use_trained_head(&mut self) -> Result<Option<String>, Error> {
        if !self.has_trained_head()? {
            return Ok(None);
        }
        self.untie();
        Ok(Some(format!(
            "{} sets {TIE_KEY}, but its lm_head differs from its embedding. That head is used, and the two are untied",
            self.checkpoint.store.name()
        )))
    }

    /// Gives a tied model a head of its own, in the config too. Without one on disk, that repeats the embedding.
    pub fn untie(&mut self) {
        if self.outside_layers(Role::Head).is_none() {
            self.add_head_copy();
        }
        let config = &mut self.checkpoint.config;
        config.insert(TIE_KEY.into(), false.into());
        if let Some(Value::Object(text_config)) = config.get_mut("text_config") {
            text_config.insert(TIE_KEY.into(), false.into());
        }
        if let Some(architecture) = &mut self.architecture {
            architecture.tied = false;
        }
        for Weight { spec, .. } in self.weights.iter_mut().filter(|weight| !weight.spec.site.draft) {
            spec.optional &= spec.role != Role::Head;
        }
    }

    /// Whether its embedding or its head is quantized.
    pub fn has_quantized_vocabulary(&self) -> bool {
        self.weights.iter().any(|weight| weight.spec.spans_vocabulary() && weight.is_quantized())
    }

    /// Gives a tied model a head that repeats its embedding.
    pub fn add_head_copy(&mut self) {
        let Some(embedding) = self.outside_layers(Role::Embedding) else { return };
        let mut specs = self.architecture.iter().flat_map(|known| known.tensors());
        let name = specs.find(|spec| spec.role == Role::Head).map_or("lm_head.weight".into(), |spec| spec.name);
        let spec = TensorSpec { name, role: Role::Head, optional: true, ..embedding.spec.clone() };
        let head = Weight { spec, ..embedding.clone() };
        let after_final_norm = self.weights.iter().take_while(|weight| !weight.spec.site.draft).count();
        self.weights.insert(after_final_norm, head);
    }

    fn tied_pair(&self) -> Option<[&Weight; 2]> {
        Some([self.outside_layers(Role::Embedding)?, self.outside_layers(Role::Head)?]).filter(|_| self.is_tied())
    }
}

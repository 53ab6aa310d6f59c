//! The tensors of Gemma 3's SigLIP tower and projector, for sizing a model from its config alone.

use crate::{Architecture, Config, Error, Part, Role, Site, TensorSpec};

impl Architecture {
    /// Empty without a vision tower.
    pub fn tower_tensors(&self, config: Config) -> Result<Vec<TensorSpec>, Error> {
        let Some(([_, width], tower)) = self.vision_tower.zip(config.section("vision_config")) else {
            return Ok(Vec::new());
        };
        let size = |key, default| Ok::<_, Error>(tower.optional_size(key)?.unwrap_or(default));
        let (hidden, patch) = (size("hidden_size", 768)?, size("patch_size", 16)?.min(1 << 10));
        let mut shapes = vec![
            ("multi_modal_projector.mm_input_projection_weight".to_owned(), vec![hidden, self.hidden]),
            ("multi_modal_projector.mm_soft_emb_norm.weight".to_owned(), vec![hidden]),
            (
                "vision_tower.embeddings.position_embedding.weight".to_owned(),
                vec![(size("image_size", 224)? / patch).clamp(1, 1 << 12).pow(2), hidden],
            ),
        ];
        let mut module = |name: String, shape: Vec<usize>| {
            shapes.extend([
                (format!("vision_tower.{name}.bias"), vec![shape[0]]),
                (format!("vision_tower.{name}.weight"), shape),
            ]);
        };
        module("embeddings.patch_embedding".into(), vec![hidden, 3, patch, patch]);
        module("post_layernorm".into(), vec![hidden]);
        for layer in 0..size("num_hidden_layers", 12)?.min(1 << 12) {
            let squares = ["q_proj", "k_proj", "v_proj", "out_proj"].map(|name| (name, vec![hidden, hidden]));
            let others = [
                ("fc1", vec![width, hidden]),
                ("fc2", vec![hidden, width]),
                ("layer_norm1", vec![hidden]),
                ("layer_norm2", vec![hidden]),
            ];
            squares.into_iter().chain(others).for_each(|(name, shape)| module(format!("layers.{layer}.{name}"), shape));
        }
        let spec = |(name, shape)| TensorSpec {
            name,
            role: Role::Vision,
            part: Part::Weight,
            site: Site::default(),
            shape,
            optional: false,
        };
        Ok(shapes.into_iter().map(spec).collect())
    }
}

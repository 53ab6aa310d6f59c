//! Model families: from `config.json` to the layers that a model has, its tensors, and what each is for. No I/O.
//!
//! A [`Family`] is one file in `families/`. It reads a config into an [`Architecture`], whose every [`Layer`] is a list
//! of [`Connection`]s, whose [`Branch`]es have shapes of their own. [`Layer::walk`] takes a [`Visitor`] through them: that one walk gives the
//! [tensors](Architecture::tensors) and the [smoothing sites](Layer::smoothing_sites) here, and the forward pass and
//! calibration in other crates. [`ForwardSettings`] holds what the forward pass needs beyond the shapes, and `towers/` the
//! vision towers that families share. For a model of no known family, [`guess_role`] goes by names.
//!
//! ```
//! use narrowcast_arch::{Config, Family, Role};
//!
//! let json = serde_json::json!({
//!     "model_type": "llama", "vocab_size": 100, "hidden_size": 64, "intermediate_size": 96,
//!     "num_hidden_layers": 2, "num_attention_heads": 4,
//! });
//! let config = Config(json.as_object().unwrap());
//! let tensors = Family::of(config)?.unwrap().architecture(config)?.tensors();
//! let down = tensors.iter().find(|tensor| tensor.role == Role::MlpDown).unwrap();
//! assert_eq!(down.shape, [64, 96]);
//! # Ok::<(), narrowcast_arch::Error>(())
//! ```

mod architecture;
mod config;
mod contradictions;
mod effect;
mod families;
mod family;
mod forward;
mod fusion;
mod guess;
mod head;
mod inventory;
mod layer;
mod role;
pub mod samples;
mod smoothing;
mod tensor;
mod towers;

pub use architecture::Architecture;
pub use config::{Config, Error, STOP_MARK};
pub use families::kimi_k2::TIKTOKEN;
pub use family::{ExpertStorage, Family, TiktokenRules, TokenizerChoice, renamed};
pub use forward::rotary::{QueryGrowth, Rotary};
pub use forward::routing::{Routing, Scoring};
pub use forward::rules::{DEFAULT_INDEXED_KEYS, Sparsity};
pub use forward::settings::{Activation, AttentionSettings, ForwardSettings, HyperSettings};
pub use fusion::FusionGroup;
pub use guess::{guess_role, tower};
pub use head::{Head, ScoreHead, class_endings};
pub use layer::compressed::{CompressedAttention, Compressor};
pub use layer::feed_forward::{ExpertLatent, Experts, Mlp, MlpLayout, Projection};
pub use layer::mixer::{Attention, Indexer, LatentAttention, Mixer, NormSpan, Sharing};
pub use layer::recurrent::{DeltaNet, DeltaProjections, Mamba};
pub use layer::segments::RowSegment;
pub use layer::{Block, Branch, Connection, Layer, ResidualRule, Visitor};
pub use role::{Role, RoleSet, Split};
pub use smoothing::{Producer, SmoothingSite};
pub use tensor::{HyperPart, Norm, Parameter, Site, TensorSpec};
pub use towers::VisionTower;

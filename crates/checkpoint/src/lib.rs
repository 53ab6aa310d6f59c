//! The files of a Hugging Face checkpoint: config, safetensors shards, index and companions.
//!
//! A [`Store`] is where the files are. [`Checkpoint::open`] reads the config and every header, and
//! validates them before any tensor data is touched. Nothing here knows what a tensor means.
//! [`Companions::choose`] picks the other files that an output gets.

mod assembly;
mod atomic_file;
mod checkpoint;
mod companions;
mod dtype;
mod error;
mod grouped;
mod header;
pub mod json;
mod listing;
pub mod local_paths;
mod map;
mod shards;
mod stamp;
mod store;
mod tensor_file;
pub mod toml_file;

pub use assembly::Assembly;
pub use atomic_file::{AtomicFile, folder_of, sync_folder};
pub use checkpoint::{Checkpoint, Shard, Span, Tensor};
pub use companions::{ChoiceError, Companion, Companions, Skipped, is_legal, is_read_by_loaders, is_weights};
pub use dtype::{dtype_of_scales, element_of, scale_type_of};
pub use error::Error;
pub use grouped::{Grouped, GroupedLayer, ScaleGrid, Stack};
pub use header::{encode_header, encode_header_with};
pub use listing::Listing;
pub use map::Mapped;
pub use safetensors::Dtype;
pub use stamp::Stamp;
pub use store::{Store, read_json, read_range, read_whole};
pub use tensor_file::TensorFile;

/// The model's settings.
pub const CONFIG: &str = "config.json";
/// The map from tensor names to shards.
pub const INDEX: &str = "model.safetensors.index.json";
/// The record that a conversion leaves in its output.
pub const MANIFEST: &str = "narrowcast.json";
/// The loads of experts that a calibration leaves there.
pub const STATISTICS: &str = "narrowcast-statistics.json";
/// The capacity report that a conversion leaves there.
pub const CAPACITY: &str = "narrowcast-capacity.json";
/// The descriptor of a grouped layout, which has no config and no index.
pub const GROUPED: &str = "narrowcast-grouped.json";
/// The map of experts that SGLang takes at launch.
pub const PLACEMENT: &str = "expert-placement.json";
/// The config of a PEFT adapter.
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
/// The model card.
pub const CARD: &str = "README.md";
/// What a batch leaves in a folder that failed its gate.
pub const FAILED: &str = "FAILED-VERIFICATION.txt";
/// What a batch keeps in a folder until it has verified it.
pub const UNVERIFIED: &str = "NOT-YET-VERIFIED.txt";

//! The files of a Hugging Face checkpoint: config, safetensors shards, index and companions.
//!
//! A [`Store`] is where the files are, such as a folder or a Hub repository. [`Checkpoint::open`] reads the config and
//! every header, and validates them before any tensor data is touched. It lists each [`Tensor`] with the [`Span`] of
//! its bytes, and [`Checkpoint::map`] brings a span into memory. [`Companions::choose`] picks the other files that an
//! output gets, and [`AtomicFile`] writes a file whole or not at all.
//!
//! Giving tensors their roles is left to other crates, but this one looks at what a tensor is in three cases:
//!
//! - A folder in a grouped layout stacks its experts' weights, scales and biases for each rank, as [`Grouped`]
//!   describes. It is opened as the ordinary checkpoint that it came from, with the experts one by one.
//! - A folder of vLLM's rank files holds slices of every tensor, as [`Sharded`] describes. It is opened likewise.
//! - A file that the index omits counts as a shard if, by their names, all its tensors belong to draft layers for
//!   multi-token prediction.
//!
//! ```no_run
//! use narrowcast_checkpoint::{Checkpoint, Error, Store};
//!
//! fn read_output_head(store: &dyn Store) -> Result<Option<Vec<u8>>, Error> {
//!     let checkpoint = Checkpoint::open(store)?;
//!     let Some(tensor) = checkpoint.find("lm_head.weight") else { return Ok(None) };
//!     let bytes = checkpoint.map(tensor.span)?.to_vec();
//!     store.check_unchanged()?;
//!     Ok(Some(bytes))
//! }
//! ```

mod assembly;
mod atomic_file;
mod checkpoint;
mod companions;
mod draft_layers;
mod dtype;
mod error;
mod grouped;
mod hashes;
mod header;
pub mod json;
mod listing;
pub mod local_paths;
mod map;
mod sharded;
mod shards;
mod skipped;
mod stamp;
mod stop;
mod store;
mod tensor;
mod tensor_file;
mod tiled;
pub mod toml_file;

pub use assembly::{Assembly, RowDecoder, Tile};
pub use atomic_file::{AtomicFile, folder_of, free_bytes, sync_folder};
pub use checkpoint::Checkpoint;
pub use companions::{ChoiceError, Companion, Companions, is_legal, is_read_by_loaders, is_tokenizer, is_weights};
pub use dtype::{dtype_of_scales, element_of, scale_type_of};
pub use error::Error;
pub use grouped::{Grouped, GroupedLayer, ScaleGrid, Stack};
pub use hashes::{FileHash, SourceHashes};
pub use header::{encode_header, encode_header_with};
pub use listing::Listing;
pub use map::Mapped;
pub use safetensors::Dtype;
pub use sharded::{Axis, EXPERT_MARK, Placed, RankSplit, RankTensor, Sharded, Slicing, TensorPart};
pub use shards::{Shard, estimate_tensors};
pub use skipped::Skipped;
pub use stamp::Stamp;
pub use stop::Stop;
pub use store::{AdapterFolder, Store, read_json, read_large_json, read_range, read_whole};
pub use tensor::{Span, Tensor, as_matrix, nearest_name};
pub use tensor_file::TensorFile;

/// The model's settings.
pub const CONFIG: &str = "config.json";
/// Its stop tokens, and the defaults for sampling from it.
pub const GENERATION_CONFIG: &str = "generation_config.json";
/// The map from tensor names to shards.
pub const INDEX: &str = "model.safetensors.index.json";
/// The record that a conversion leaves in its output.
pub const MANIFEST: &str = "narrowcast.json";
/// The in-toto statement that a batch leaves beside the manifest.
pub const STATEMENT: &str = "narrowcast.intoto.json";
/// The loads of experts that a calibration leaves there.
pub const STATISTICS: &str = "narrowcast-statistics.json";
/// The capacity report that a conversion leaves there.
pub const CAPACITY: &str = "narrowcast-capacity.json";
/// The descriptor of a grouped layout, which has no config and no index.
pub const GROUPED: &str = "narrowcast-grouped.json";
/// The descriptor of a folder of vLLM's rank files.
pub const SHARDED: &str = "narrowcast-sharded.json";
/// The map of experts that SGLang takes at launch.
pub const PLACEMENT: &str = "expert-placement.json";
/// The config of a PEFT adapter.
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
/// Its tensors.
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
/// The model card.
pub const CARD: &str = "README.md";
/// The source's card in an output, as it was.
pub const SOURCE_CARD: &str = "README.source.md";
/// What a batch leaves in a folder that failed its gate.
pub const FAILED: &str = "FAILED-VERIFICATION.txt";
/// What a batch keeps in a folder until it has verified it.
pub const UNVERIFIED: &str = "NOT-YET-VERIFIED.txt";

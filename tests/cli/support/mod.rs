//! Models to convert, ways to run the binary, and a decoder that shares no code with it.

mod decode;
#[cfg(target_os = "linux")]
pub mod faults;
pub mod hub;
mod model;
mod run;

pub use decode::{assert_close, largest_difference, relative_error};
pub use model::{FAMILIES, Model, Tensor, distinct_cases, engine_for, forward_cases, forward_fixture, read_tensors};
pub use run::{Work, count, edit_json, files_of, flip_a_bit, read_json, repository, statuses};

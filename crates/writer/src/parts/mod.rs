//! A conversion that is spread over machines. Each part writes its own shards and a note; [`finish()`] joins them.

mod finish;
mod note;
mod part;
mod versions;

pub use finish::{FinishReport, finish};
pub(crate) use note::Note;
pub use part::Part;
pub(crate) use versions::{check_other_parts, source_times};

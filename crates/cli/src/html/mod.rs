//! Reports as self-contained pages. Templates escape every value, and a page can load and run nothing.

mod batch;
mod capacity;
mod compare;
mod file;
mod page;
mod plot;
mod search;
mod verify;

pub use batch::batch;
pub use capacity::capacity;
pub use compare::compare;
pub use file::HtmlFile;
pub use search::search;
pub use verify::verify;

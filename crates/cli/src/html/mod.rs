//! Reports as self-contained pages. Templates escape every value, and a page can load and run nothing.

mod batch;
mod capacity;
mod file;
mod page;
mod plot;
mod verify;

pub use batch::batch;
pub use capacity::capacity;
pub use file::HtmlFile;
pub use verify::verify;

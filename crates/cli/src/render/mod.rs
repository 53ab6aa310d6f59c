//! Reports as text for people. `text` and `table` have the building blocks.

pub mod capacity;
pub mod compare;
mod convert;
mod doctor;
mod engines;
mod files;
mod inspect;
pub mod release;
pub mod search;
mod table;
mod text;
pub mod verify;

pub use convert::{convert, place, warnings};
pub use doctor::doctor;
pub use inspect::inspect;
pub use text::{printable, size};

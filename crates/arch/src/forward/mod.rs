//! What a decoder computes, beyond its shapes. Conversion needs none of it, so it is read apart from the architecture:
//! a setting that cannot be run does not stop a conversion.
//!
//! A family states its `rules`, which read a config into `settings`. `fields` sees that no key which matters goes unread.

pub(crate) mod fields;
mod long_rope;
pub(crate) mod rotary;
pub(crate) mod routing;
pub(crate) mod rules;
pub(crate) mod settings;
pub(crate) mod windows;

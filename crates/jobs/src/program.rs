//! Which build of narrowcast this is.

use narrowcast_writer::PROGRAM;

/// `None` for a build outside a checkout.
pub(crate) fn commit() -> Option<String> {
    Some(env!("NARROWCAST_COMMIT").to_owned()).filter(|commit| !commit.is_empty())
}

/// The name, the version and any commit.
pub(crate) fn description() -> String {
    commit().map_or(PROGRAM.to_owned(), |commit| format!("{PROGRAM} ({commit})"))
}

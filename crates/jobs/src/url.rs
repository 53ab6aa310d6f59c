//! A URL is also a valid relative path, so the operating system would make a folder named `s3:` of one.

use std::path::Path;

use crate::Error;

/// Whether a path starts with a scheme, or with `user@host:`. One slash after a scheme is enough, since Python's
/// `pathlib` drops the second.
pub(crate) fn is_url(path: &Path) -> bool {
    let is_scheme = |scheme: &str| {
        scheme.starts_with(|first: char| first.is_ascii_alphabetic())
            && scheme.chars().all(|symbol| symbol.is_ascii_alphanumeric() || "+-.".contains(symbol))
    };
    let text = path.to_string_lossy();
    let Some((start, rest)) = text.split_once(':') else { return false };
    let is_login = start.contains('@') && !start.contains('/');
    is_login || (is_scheme(start) && rest.starts_with('/'))
}

/// Refuses to write to a URL.
pub(crate) fn refuse_url(path: &Path) -> Result<(), Error> {
    if is_url(path) {
        return Err(Error::options(format!(
            "{} is a URL, and only this machine's file systems can be written to. Write to a local path and upload \
             that, or mount the bucket",
            path.display()
        )));
    }
    Ok(())
}

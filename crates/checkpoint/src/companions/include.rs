//! The user's `--include` patterns.

use globset::{GlobBuilder, GlobMatcher};

/// One pattern. As in a shell, `*` stays within a folder and `**` does not.
pub(super) struct Include<'a> {
    pub text: &'a str,
    pattern: &'a str,
    glob: GlobMatcher,
}

impl<'a> Include<'a> {
    pub fn new(text: &'a str) -> Result<Self, String> {
        let pattern = text.trim_start_matches("./").trim_end_matches('/');
        if pattern.starts_with(['/', '~']) || pattern.split('/').any(|part| part == "..") {
            return Err(format!("--include {text:?} leaves the source. Give a pattern from the source's folder on"));
        }
        let glob = GlobBuilder::new(pattern).literal_separator(true).build();
        let glob = glob.map_err(|error| format!("--include {text:?} is not a valid pattern: {}", error.kind()))?;
        Ok(Self { text, pattern, glob: glob.compile_matcher() })
    }

    /// Whether it is the file's very name, or that of a folder that holds it.
    pub fn names(&self, file: &str) -> bool {
        folders_and_file(file).any(|name| name == self.pattern)
    }

    /// As in a shell, a wildcard does not match a leading dot.
    pub fn matches(&self, file: &str) -> bool {
        let is_hidden = |name: &str| name.rsplit('/').next().is_some_and(|last| last.starts_with('.'));
        let is_selected = self.names(file) || self.glob.is_match(file);
        is_selected && (!is_hidden(file) || is_hidden(self.pattern))
    }
}

fn folders_and_file(file: &str) -> impl Iterator<Item = &str> {
    file.match_indices('/').map(|(end, _)| &file[..end]).chain([file])
}

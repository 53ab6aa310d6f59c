//! `narrowcast._native`, the extension module behind the Python package.
//!
//! It knows no command and no option. `keywords` turns a call into the command line's own flags, and describes those
//! for `generate.py`, which writes the package's typed functions. `waiting` runs the job on another thread, while the
//! caller's answers Ctrl-C and calls the progress function. A report crosses as its JSON.

mod keywords;
mod waiting;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::collections::BTreeMap;
    use std::ffi::OsString;
    use std::path::{Path, PathBuf};

    use narrowcast_cli::Invocation;
    use narrowcast_hub::HubSettings;
    use narrowcast_jobs::{Error, ErrorKind, Recipe};
    use pyo3::prelude::*;

    use crate::keywords::{self, Given};
    use crate::{raised, waiting};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Runs a command. Gives its report as JSON and as text, and its warnings.
    #[pyfunction]
    fn run(
        py: Python<'_>,
        command: &str,
        options: BTreeMap<String, Given>,
        progress: Option<Bound<'_, PyAny>>,
    ) -> PyResult<(String, String, Vec<String>)> {
        let parsed = keywords::to_flags(command, options).and_then(|flags| Invocation::parse(&flags));
        let invocation = parsed.map_err(|error| raised(py, &error))?;
        let finished = waiting::run(py, invocation, progress)?.map_err(|error| raised(py, &error))?;
        match finished.page_error {
            Some(error) => Err(raised(py, &error)),
            None => Ok((finished.json, finished.text, finished.warnings)),
        }
    }

    /// Runs the command line, and gives its exit code.
    #[pyfunction]
    fn main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| narrowcast_cli::main(arguments))
    }

    /// Every command with its keywords, as JSON.
    #[pyfunction]
    fn describe() -> String {
        keywords::describe().to_string()
    }

    /// A recipe file as JSON, with its paths made absolute.
    #[pyfunction]
    fn read_recipe(py: Python<'_>, path: PathBuf) -> PyResult<String> {
        let recipe = narrowcast_jobs::read_recipe(std::path::absolute(path)?).map_err(|error| raised(py, &error))?;
        serde_json::to_string(&recipe).map_err(|problem| bad_recipe(py, &problem))
    }

    /// The text of a recipe file for that JSON. Relative paths start at the working directory.
    #[pyfunction]
    fn write_recipe(py: Python<'_>, json: &str) -> PyResult<String> {
        let recipe: Recipe = serde_json::from_str(json).map_err(|problem| bad_recipe(py, &problem))?;
        let anchored = narrowcast_plan::anchor_recipe(recipe, &std::path::absolute(Path::new("recipe.toml"))?);
        toml::to_string(&anchored).map_err(|problem| bad_recipe(py, &problem))
    }

    /// The token that a request to the Hub would carry, whether it is in a variable or was saved by a login.
    #[pyfunction]
    fn hub_token(py: Python<'_>) -> Option<String> {
        py.detach(|| HubSettings::from_env().current_token())
    }

    fn bad_recipe(py: Python<'_>, problem: &dyn std::error::Error) -> PyErr {
        raised(py, &Error::new(ErrorKind::Options, format!("the recipe is not valid: {problem}. Correct it")))
    }
}

/// The `narrowcast.Error` for an error.
fn raised(py: Python<'_>, error: &narrowcast_jobs::Error) -> PyErr {
    let kind = serde_json::json!(error.kind());
    let arguments = (error.to_string(), kind.as_str(), error.is_transient());
    let exception = py.import("narrowcast._errors").and_then(|module| module.call_method1("Error", arguments));
    exception.map_or_else(|failure| failure, PyErr::from_value)
}

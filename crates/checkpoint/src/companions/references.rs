//! The files that a model's settings and code name. The code is read as text, and never run.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

/// `from .a.b import c, d`, `from .. import (c, d)` and `import .a`, with the dots, the module and the names.
static RELATIVE_IMPORT: LazyLock<Regex> = LazyLock::new(|| {
    let names = r"(?:[ \t]+import[ \t]*(\([^)]*\)|(?:\\\r?\n|[^\n])*))?";
    Regex::new(&format!(r"(?m)(?:^|[;:])[ \t\x{{feff}}]*(?:from|import)[ \t]+(\.+)([\w.]*){names}"))
        .expect("a valid pattern")
});
static COMMENT: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"#.*").expect("a valid pattern"));
/// The dictionary in which a tokenizer class lists its files.
static VOCABULARY_FILES: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?i)vocab_files_names[^=\n]*=\s*\{([^}]*)\}").expect("a valid pattern"));
static DICTIONARY_VALUE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#":\s*(?:["'](?:\./)?([^"']+)["']|(\w+))"#).expect("a valid pattern"));
static STRING_CONSTANT: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"(?m)^\s*(\w+)[^=\n]*=\s*["'](?:\./)?([^"'\n]+)["']"#).expect("a valid pattern"));

/// The modules of the classes that a config names in `auto_map` or `custom_pipelines`, at any depth.
pub(super) fn in_settings(settings: &Value) -> Vec<String> {
    let mut files = Vec::new();
    for (key, value) in settings.as_object().into_iter().flatten() {
        match key.as_str() {
            "auto_map" | "custom_pipelines" => files.extend(strings_in(value).into_iter().filter_map(module_of)),
            _ => files.extend(in_settings(value)),
        }
    }
    files
}

fn strings_in(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => vec![text],
        Value::Array(items) => items.iter().flat_map(strings_in).collect(),
        Value::Object(section) => section.values().flat_map(strings_in).collect(),
        _ => Vec::new(),
    }
}

/// The file of `module.Class`. A class in another repository is written `org/name--module.Class`.
fn module_of(class: &str) -> Option<String> {
    if class.contains("--") {
        return None;
    }
    let (module, _) = class.rsplit_once('.')?;
    Some(format!("{}.py", module.replace('.', "/")))
}

/// The configs, weights and code of the modules that sentence-transformers' `modules.json` lists.
pub(super) fn in_modules(modules: &Value, exists: impl Fn(&str) -> bool) -> Vec<String> {
    let mut files = Vec::new();
    for module in modules.as_array().into_iter().flatten() {
        files.extend(module["type"].as_str().and_then(module_of));
        let Some(folder) = module["path"].as_str().filter(|folder| !folder.is_empty()) else { continue };
        let weights = ["model.safetensors", "pytorch_model.bin"].map(|file| format!("{folder}/{file}"));
        files.push(format!("{folder}/config.json"));
        files.extend(weights.into_iter().find(|file| exists(file)));
    }
    files
}

/// The files that the module at `file` may import or open. Not all of them need exist.
pub(super) fn in_code(file: &str, code: &str) -> Vec<String> {
    let without_comments = COMMENT.replace_all(code, "");
    let mut files = imported_files(file, &without_comments);
    files.extend(vocabulary_files(&without_comments));
    files
}

fn imported_files(file: &str, code: &str) -> Vec<String> {
    let folders: Vec<&str> = file.split('/').collect();
    let mut files = Vec::new();
    for import in RELATIVE_IMPORT.captures_iter(code) {
        let dots = &import[1];
        let module_path = &import[2];
        let imported_names = import.get(3).map_or("", |names| names.as_str());
        // The first dot stands for the module's own folder, and each further one goes up.
        let Some(depth) = folders.len().checked_sub(dots.len()) else { continue };
        let mut module = folders[..depth].to_vec();
        module.extend(module_path.split('.').filter(|part| !part.is_empty()));
        files.extend(files_of(&module));
        // A name that is imported from a package may be a module too.
        for clause in imported_names.split(',') {
            let mut words = clause.split(|char: char| !char.is_alphanumeric() && char != '_');
            if let Some(name) = words.find(|word| !word.is_empty()) {
                files.extend(files_of(&[&module[..], &[name]].concat()));
            }
        }
    }
    files
}

/// The files that a tokenizer class lists, each as a string or as the name of a constant.
fn vocabulary_files(code: &str) -> Vec<String> {
    let mut files = Vec::new();
    for dictionary in VOCABULARY_FILES.captures_iter(code) {
        for value in DICTIONARY_VALUE.captures_iter(&dictionary[1]) {
            if let Some(literal) = value.get(1) {
                files.push(literal.as_str().to_owned());
            } else if let Some(constant) = string_constant(code, &value[2]) {
                files.push(constant);
            }
        }
    }
    files
}

fn string_constant(code: &str, name: &str) -> Option<String> {
    let assignment = STRING_CONSTANT.captures_iter(code).find(|found| &found[1] == name)?;
    Some(assignment[2].to_owned())
}

/// A module's file, and the `__init__.py` of each package on the way to it.
fn files_of(module: &[&str]) -> Vec<String> {
    let packages = (0..=module.len()).map(|depth| [&module[..depth], &["__init__.py"]].concat().join("/"));
    packages.chain([format!("{}.py", module.join("/"))]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_relative_import_is_followed_and_no_other() {
        let code = "import secrets\nfrom train import x\n# from .old import y\nfrom .a import B\n\
                    from . import (\n  c as d,\n  e,\n)\ntry: from ..kernels.f import g\n\
                    MERGES = 'own.merges'\nVOCAB_FILES_NAMES = {'vocab_file': 'own.model', 'merges_file': MERGES}\n";
        let files = in_code("pkg/modeling.py", code);
        for file in
            ["pkg/a.py", "pkg/c.py", "pkg/e.py", "kernels/f.py", "kernels/__init__.py", "own.model", "own.merges"]
        {
            assert!(files.iter().any(|found| found == file), "{file}");
        }
        assert!(!files.iter().any(|file| ["secrets", "train", "old", "d.py"].iter().any(|word| file.contains(word))));
    }
}

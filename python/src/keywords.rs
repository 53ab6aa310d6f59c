//! Python's keywords are the command line's flags, with `_` for `-`.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::{Arg, ArgAction, Command};
use narrowcast_cli::Invocation;
use narrowcast_jobs::{Error, ErrorKind};
use pyo3::prelude::*;
use serde_json::{Value, json};

/// A keyword's value.
#[derive(FromPyObject)]
pub enum Given {
    Switch(bool),
    Values(Vec<OsString>),
}

/// The arguments of the same command.
pub fn to_flags(command: &str, mut options: BTreeMap<String, Given>) -> Result<Vec<OsString>, Error> {
    let definition = Invocation::definition();
    let mut flags: Vec<OsString> = vec!["narrowcast".into(), command.into()];
    // After these two dashes, a path that starts with one is no flag.
    let mut positional: Vec<OsString> = vec!["--".into()];
    for arg in definition.find_subcommand(command).into_iter().flat_map(Command::get_arguments) {
        let name = arg.get_id().as_str();
        let flag = format!("--{}", arg.get_long().unwrap_or_default());
        match options.remove(name) {
            None => {}
            Some(Given::Values(values)) if arg.is_positional() => positional.extend(values),
            Some(Given::Values(values)) => {
                let prefix = OsString::from(format!("{flag}="));
                flags.extend(values.into_iter().map(|value| OsString::from_iter([prefix.clone(), value])));
            }
            Some(Given::Switch(is_on)) => match kind_of(arg) {
                "bool" => flags.push(format!("{flag}={is_on}").into()),
                "switch" | "switch-or-text" => flags.extend(is_on.then(|| flag.into())),
                _ => {
                    return Err(Error::new(ErrorKind::Options, format!("{name} takes a value, and not True or False")));
                }
            },
        }
    }
    match options.keys().next() {
        Some(unknown) => Err(Error::new(ErrorKind::Options, format!("{command} has no option {unknown}"))),
        None => Ok([flags, positional].concat()),
    }
}

pub fn describe() -> Value {
    let keyword = |arg: &Arg| {
        let choices = arg.get_possible_values();
        json!({
            "name": arg.get_id().as_str(),
            "help": arg.get_help().map(ToString::to_string),
            "kind": kind_of(arg),
            "choices": Vec::from_iter(choices.iter().map(|choice| choice.get_name())),
            "default": arg.get_default_values().first().map(|value| value.to_string_lossy()),
            "positional": arg.is_positional(),
            "required": arg.is_required_set(),
            "repeats": matches!(arg.get_action(), ArgAction::Append),
        })
    };
    let command = |command: &Command| {
        json!({
            "name": command.get_name(),
            "help": command.get_about().map(ToString::to_string),
            "keywords": Vec::from_iter(command.get_arguments().map(keyword)),
        })
    };
    Invocation::definition().get_subcommands().map(command).collect()
}

/// What a flag takes. `generate.py` has a Python type for each answer.
fn kind_of(arg: &Arg) -> &'static str {
    let parsed = arg.get_value_parser().type_id();
    let is_named = |name: &str| arg.get_value_names().is_some_and(|names| names[0] == name);
    if matches!(arg.get_action(), ArgAction::SetTrue) {
        "switch"
    } else if parsed == TypeId::of::<bool>() {
        "bool"
    } else if arg.get_num_args().is_some_and(|count| count.min_values() == 0) {
        "switch-or-text"
    } else if is_named("DATA") {
        "data"
    } else if arg.get_id() == "recipe" {
        "recipe"
    } else if parsed == TypeId::of::<PathBuf>() {
        "path"
    } else if parsed == TypeId::of::<ByteSize>() || is_named("TOKENS") {
        "size"
    } else if parsed == TypeId::of::<usize>() || parsed == TypeId::of::<u64>() {
        "integer"
    } else if parsed == TypeId::of::<f64>() {
        "number"
    } else {
        "text"
    }
}

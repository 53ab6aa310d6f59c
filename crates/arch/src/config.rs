//! Typed reads from `config.json`.

use serde_json::{Map, Value};

/// No side of a matrix and no count in a real model comes near this.
const MAX_SIZE: usize = 1 << 24;

/// Starts a value that a conversion put in a config so that a loader which would misread the checkpoint stops.
pub const STOP_MARK: &str = "narrowcast stops this load: ";

/// A config value is missing or unusable.
#[derive(Debug, thiserror::Error)]
#[error("`{key}` {problem}. {advice}")]
pub struct Error {
    key: String,
    problem: String,
    advice: &'static str,
    is_unsupported: bool,
}

impl Error {
    pub(crate) fn new(key: &str, problem: impl Into<String>) -> Self {
        Self {
            key: key.to_owned(),
            problem: problem.into(),
            advice: "Correct it, or restore the original",
            is_unsupported: false,
        }
    }

    pub(crate) fn contradiction(key: &str, problem: String, advice: &'static str) -> Self {
        Self { advice, ..Self::new(key, problem) }
    }

    pub(crate) fn unsupported(key: &str, problem: impl Into<String>) -> Self {
        Self {
            advice: "If your engine ignores this key, remove it from a copy of the config",
            is_unsupported: true,
            ..Self::new(key, problem)
        }
    }

    /// The key that it is about.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// Whether the value may be sound, and is only beyond what is known here.
    pub fn is_unsupported(&self) -> bool {
        self.is_unsupported
    }
}

/// A config object. A null value counts as absent.
#[derive(Clone, Copy, Debug)]
pub struct Config<'a>(pub &'a Map<String, Value>);

impl<'a> Config<'a> {
    /// A value that is present and not null.
    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    /// A string value.
    pub fn text(self, key: &str) -> Option<&'a str> {
        self.get(key)?.as_str()
    }

    /// The class that it names.
    pub fn class(self) -> Option<&'a str> {
        self.get("architectures")?.get(0)?.as_str()
    }

    /// A nested object.
    pub fn section(self, key: &str) -> Option<Self> {
        self.get(key)?.as_object().map(Self)
    }

    /// The language model's settings, which multimodal configs nest.
    pub fn text_config(self) -> Self {
        self.section("text_config").unwrap_or(self)
    }

    /// The type of the text model's rotary scaling and the section that has it, if there is one for all layers.
    pub fn rotary_scaling(self) -> Option<(&'a str, Self)> {
        let sections = ["rope_scaling", "rope_parameters"].map(|key| self.text_config().section(key));
        let section = sections.into_iter().flatten().find(|section| !section.0.is_empty())?;
        let kind = section.text("rope_type").or(section.text("type"))?;
        (kind != "default").then_some((kind, section))
    }

    /// A whole number, zero included.
    pub fn count(self, key: &str) -> Result<Option<usize>, Error> {
        self.get(key).map(|value| whole(key, value)).transpose()
    }

    /// A whole number above zero.
    pub fn optional_size(self, key: &str) -> Result<Option<usize>, Error> {
        match self.count(key)? {
            Some(0) => Err(Error::new(key, "is 0, and must be positive")),
            size => Ok(size),
        }
    }

    pub(crate) fn size(self, key: &str) -> Result<usize, Error> {
        self.optional_size(key)?.ok_or_else(|| Error::new(key, "is missing"))
    }

    pub(crate) fn size_or(self, key: &str, default: usize) -> Result<usize, Error> {
        Ok(self.optional_size(key)?.unwrap_or(default))
    }

    /// A size that has had several names.
    pub(crate) fn size_among(self, keys: &[&str]) -> Result<usize, Error> {
        self.size(keys.iter().find(|key| self.get(key).is_some()).unwrap_or(&keys[0]))
    }

    pub(crate) fn flag_or(self, key: &str, default: bool) -> Result<bool, Error> {
        let read =
            |value: &Value| value.as_bool().ok_or_else(|| Error::new(key, format!("is {value}, not true or false")));
        self.get(key).map_or(Ok(default), read)
    }

    pub(crate) fn counts(self, key: &str) -> Result<Vec<usize>, Error> {
        self.list(key)?.unwrap_or_default().iter().map(|value| whole(key, value)).collect()
    }

    /// For a list with one of two kinds of word for each layer, which layers have a word of `yes`.
    pub(crate) fn per_layer(self, key: &str, layers: usize, yes: &str, no: &str) -> Result<Option<Vec<bool>>, Error> {
        self.meanings(key, layers, &[(yes, true), (no, false)])
    }

    /// For a list with a word for each layer, what each of those means.
    pub(crate) fn meanings<T: Copy>(
        self,
        key: &str,
        layers: usize,
        known: &[(&str, T)],
    ) -> Result<Option<Vec<T>>, Error> {
        let Some(list) = self.list(key)? else { return Ok(None) };
        if list.len() < layers {
            return Err(Error::new(key, format!("has {} entries for {layers} layers", list.len())));
        }
        let read = |value: &Value| {
            known.iter().find(|(word, _)| value == word).map(|&(_, meaning)| meaning).ok_or_else(|| {
                let words = Vec::from_iter(known.iter().map(|(word, _)| format!("{word:?}"))).join(" and ");
                Error::new(key, format!("holds {value}, and this family has only {words}"))
            })
        };
        list[..layers].iter().map(read).collect::<Result<_, _>>().map(Some)
    }

    pub(crate) fn list(self, key: &str) -> Result<Option<&'a [Value]>, Error> {
        let read =
            |value: &'a Value| value.as_array().map(Vec::as_slice).ok_or_else(|| Error::new(key, "is not a list"));
        self.get(key).map(read).transpose()
    }
}

fn whole(key: &str, value: &Value) -> Result<usize, Error> {
    match value.as_f64() {
        Some(number) if number.fract() == 0.0 && (0.0..=MAX_SIZE as f64).contains(&number) => Ok(number as usize),
        _ => Err(Error::new(key, format!("is {value}, not a whole number from 0 to {MAX_SIZE}"))),
    }
}

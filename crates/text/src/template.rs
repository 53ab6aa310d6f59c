//! A model's chat template, rendered as transformers renders it.

use std::collections::BTreeMap;

use jiff::Zoned;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use narrowcast_checkpoint::{Store, read_json, read_whole};
use regex::Regex;
use serde_json::{Map, Value};

use crate::chat::Chat;
use crate::files::{PROCESSOR_TEMPLATE, SETTINGS, TEMPLATE, TOOL_TEMPLATE};
use crate::tokenizer::token_setting;
use crate::{Error, data, python_json};

/// transformers' names for a model's templates.
const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";
/// The settings that a template can read as variables.
const SPECIAL_TOKEN_KEYS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
/// The limit on instructions for one chat. Real templates take a few hundred a message.
const FUEL: u64 = 20_000_000;

/// What follows a chat's last message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Prompt {
    None,
    /// The start of the assistant's turn. Servers pass on whether a request wants it to think.
    Generation {
        thinking: Option<bool>,
    },
}

impl Prompt {
    pub const ALL: [Self; 4] = [
        Self::None,
        Self::Generation { thinking: None },
        Self::Generation { thinking: Some(false) },
        Self::Generation { thinking: Some(true) },
    ];
}

pub(crate) struct Template {
    environment: Environment<'static>,
    special_tokens: Map<String, Value>,
}

impl Template {
    /// `None` if the model has none. `now` is the time that the template's `strftime_now` formats.
    pub fn open(store: &dyn Store, settings: &Map<String, Value>, now: Zoned) -> Result<Option<Self>, Error> {
        let Some(TemplateSources { file, templates }) = find_sources(store, settings)? else { return Ok(None) };
        let mut environment = environment(now);
        // transformers' own tag marks what the assistant says. It only renders its body, and so does `with`.
        let generation_tag = Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").expect("a valid pattern");
        for NamedTemplate { name, text } in templates {
            let source = generation_tag.replace_all(&text, "${1}${2}with${3}").replace("\r\n", "\n");
            environment.add_template_owned(name, source).map_err(|error| {
                let problem =
                    format!("has a chat template that cannot be read: {error}. Give `text` or `input_ids` instead");
                Error::invalid(store.describe(file), problem)
            })?;
        }
        Ok(Some(Self { environment, special_tokens: special_tokens(settings) }))
    }

    /// The name and the text of each of a model's templates.
    pub fn texts(store: &dyn Store, settings: &Map<String, Value>) -> Result<BTreeMap<String, String>, Error> {
        let templates = find_sources(store, settings)?.into_iter().flat_map(|sources| sources.templates);
        Ok(templates.map(|NamedTemplate { name, text }| (name, text.trim_end().replace("\r\n", "\n"))).collect())
    }

    pub fn render(&self, chat: &Chat, prompt: Prompt) -> Result<String, minijinja::Error> {
        let template = match self.environment.get_template(TOOL_USE) {
            Ok(template) if !chat.tools.is_null() => template,
            _ => self.environment.get_template(DEFAULT)?,
        };
        let mut context = self.special_tokens.clone();
        context.insert("messages".into(), chat.messages.clone().into());
        context.insert("tools".into(), chat.tools.clone());
        context.insert("documents".into(), chat.documents.clone());
        context.insert("add_generation_prompt".into(), (prompt != Prompt::None).into());
        if let Prompt::Generation { thinking: Some(thinks) } = prompt {
            context.insert("enable_thinking".into(), thinks.into());
            context.insert("thinking".into(), thinks.into());
        }
        template.render(Serde(context))
    }
}

/// The syntax, filters and functions that transformers gives a template.
fn environment(now: Zoned) -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the default delimiters"));
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", python_json::tojson);
    environment.add_function("raise_exception", |message: String| Err::<String, _>(failure(message)));
    environment
        .add_function("strftime_now", move |format: String| jiff::fmt::strtime::format(format, &now).map_err(failure));
    environment
}

fn failure(cause: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

fn special_tokens(settings: &Map<String, Value>) -> Map<String, Value> {
    let mut tokens = Map::new();
    for key in SPECIAL_TOKEN_KEYS {
        if let Some(token) = token_setting(settings, key) {
            tokens.insert(key.to_owned(), token.clone());
        }
    }
    tokens
}

struct TemplateSources {
    /// The file that a message about any of them names.
    file: &'static str,
    templates: Vec<NamedTemplate>,
}

struct NamedTemplate {
    name: String,
    text: String,
}

impl NamedTemplate {
    fn from_entry(entry: &Value) -> Option<Self> {
        Some(Self { name: entry["name"].as_str()?.to_owned(), text: entry["template"].as_str()?.to_owned() })
    }
}

/// Looks for `.jinja` files, then in the tokenizer's settings, then in the processor's file.
fn find_sources(store: &dyn Store, settings: &Map<String, Value>) -> Result<Option<TemplateSources>, Error> {
    let has = |file: &str| store.files().contains_key(file);
    if has(TEMPLATE) {
        let mut templates = Vec::new();
        for (name, file) in [(DEFAULT, TEMPLATE), (TOOL_USE, TOOL_TEMPLATE)] {
            if has(file) {
                let bytes = read_whole(store, file)?;
                let decoded = data::decode(&bytes[..], u64::MAX, &store.describe(file))?;
                templates.push(NamedTemplate { name: name.to_owned(), text: decoded.text });
            }
        }
        return Ok(Some(TemplateSources { file: TEMPLATE, templates }));
    }
    if let Some(value) = settings.get("chat_template") {
        return Ok(sources_in_json(SETTINGS, value));
    }
    if has(PROCESSOR_TEMPLATE) {
        let document: Value = read_json(store, PROCESSOR_TEMPLATE)?;
        return Ok(sources_in_json(PROCESSOR_TEMPLATE, &document["chat_template"]));
    }
    Ok(None)
}

/// A `chat_template` is one template, or a list of named ones.
fn sources_in_json(file: &'static str, chat_template: &Value) -> Option<TemplateSources> {
    let templates = match chat_template {
        Value::String(text) => vec![NamedTemplate { name: DEFAULT.to_owned(), text: text.clone() }],
        Value::Array(entries) => entries.iter().filter_map(NamedTemplate::from_entry).collect(),
        _ => return None,
    };
    Some(TemplateSources { file, templates })
}

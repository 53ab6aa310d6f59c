//! A model's chat template, rendered as a server renders it.

mod dialect;
mod python_json;
pub(crate) mod turns;

use std::collections::BTreeMap;

use jiff::Zoned;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, ErrorKind};
use narrowcast_arch::TIKTOKEN;
use narrowcast_checkpoint::{Store, read_json, read_whole};
use regex::Regex;
use serde_json::{Map, Value};

use self::dialect::Dialect;
use crate::Error;
use crate::files::{PROCESSOR_TEMPLATE, SETTINGS, TEMPLATE, TOOL_TEMPLATE};
use crate::formats::{plain, utf8};
use crate::record::chat::Chat;
use crate::tokenizer::{SPECIAL_TOKEN_KEYS, token_setting};

/// transformers' names for a model's templates.
const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";
/// The limit on work for one chat, in instructions or in 64 bytes of text. Real templates take a few hundred a message.
const FUEL: u64 = 2_000_000;
/// The largest template. Real ones have up to 30 kB.
const MAX_TEMPLATE_BYTES: usize = 256 << 10;
/// The largest rendered chat. A context of a million tokens is a quarter of this.
const MAX_CHAT_BYTES: usize = 16 << 20;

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
    dialects: BTreeMap<String, Dialect>,
    special_tokens: Map<String, Value>,
    /// Whether the tokenizer's code sorts the keys of tools before the template sees them.
    sorts_tools: bool,
}

impl Template {
    /// `None` if the model has none. `now` is the time that the template's `strftime_now` formats.
    pub fn open(store: &dyn Store, settings: &Map<String, Value>, now: Zoned) -> Result<Option<Self>, Error> {
        let Some(TemplateSources { file, templates }) = find_sources(store, settings)? else { return Ok(None) };
        let mut environment = environment(now);
        // transformers' own tag marks what the assistant says. It only renders its body, and so does `with`.
        let generation_tag = Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").expect("a valid pattern");
        let unreadable = |cause: String| {
            let problem =
                format!("has a chat template that cannot be read: {cause}. Give `text` or `input_ids` instead");
            Error::invalid(store.describe(file), problem)
        };
        let mut dialects = BTreeMap::new();
        for NamedTemplate { name, text } in templates {
            if text.len() > MAX_TEMPLATE_BYTES {
                return Err(unreadable(format!("it is over the limit of {MAX_TEMPLATE_BYTES} bytes")));
            }
            let source = generation_tag.replace_all(&text, "${1}${2}with${3}").replace("\r\n", "\n");
            dialects.insert(name.clone(), Dialect::of(&source));
            environment.add_template_owned(name, source).map_err(|error| unreadable(error.to_string()))?;
        }
        let sorts_tools = settings.get("tokenizer_class").is_some_and(|class| class == TIKTOKEN.class);
        Ok(Some(Self { environment, dialects, special_tokens: special_tokens(settings), sorts_tools }))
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
        context.insert("messages".into(), self.dialects[template.name()].shape(&chat.messages).into());
        let mut tools = chat.tools.clone();
        if self.sorts_tools {
            tools.sort_all_objects();
        }
        context.insert("tools".into(), tools);
        context.insert("documents".into(), chat.documents.clone());
        context.insert("add_generation_prompt".into(), (prompt != Prompt::None).into());
        if let Prompt::Generation { thinking: Some(thinks) } = prompt {
            context.insert("enable_thinking".into(), thinks.into());
            context.insert("thinking".into(), thinks.into());
        }
        let text = template.render(Serde(context))?;
        if text.len() > MAX_CHAT_BYTES {
            return Err(failure(format!("the chat is over the limit of {MAX_CHAT_BYTES} bytes")));
        }
        Ok(text)
    }
}

/// The syntax, filters and functions that transformers gives a template.
fn environment(now: Zoned) -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the default delimiters"));
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    // These two tests answer otherwise in Python.
    environment.add_test("iterable", |value: &minijinja::Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &minijinja::Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined)
    });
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
                let decoded = plain::decode(utf8(&bytes[..]), u64::MAX, &store.describe(file))?;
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

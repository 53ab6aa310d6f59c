//! A model's chat template, rendered as transformers renders it.

use jiff::Zoned;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use narrowcast_checkpoint::{Store, read_json, read_whole};
use regex::Regex;
use serde_json::{Map, Value};

use crate::chat::Chat;
use crate::tokenizer::SETTINGS;
use crate::{Error, python_json};

const JINJA: &str = "chat_template.jinja";
const TOOL_JINJA: &str = "additional_chat_templates/tool_use.jinja";
const PROCESSOR: &str = "chat_template.json";
pub(crate) const FILES: [&str; 3] = [JINJA, TOOL_JINJA, PROCESSOR];
const SPECIAL_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
/// Instructions for one chat. Real templates take a few hundred a message.
const FUEL: u64 = 20_000_000;

pub(crate) struct Template {
    environment: Environment<'static>,
    tokens: Map<String, Value>,
}

impl Template {
    /// `None` if the model has none.
    pub fn open(store: &dyn Store, settings: &Map<String, Value>, now: Zoned) -> Result<Option<Self>, Error> {
        let Some((file, sources)) = sources(store, settings)? else { return Ok(None) };
        let mut environment = Environment::new();
        environment.set_syntax(
            SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().expect("the default delimiters"),
        );
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", python_json::tojson);
        environment.add_function("raise_exception", |message: String| Err::<String, _>(failure(message)));
        environment.add_function("strftime_now", move |format: String| {
            jiff::fmt::strtime::format(format, &now).map_err(failure)
        });
        // transformers' own tag marks what the assistant says, and renders its body.
        let generation = Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").expect("a valid pattern");
        for (name, source) in sources {
            let source = generation.replace_all(&source, "${1}${2}with${3}").replace("\r\n", "\n");
            environment.add_template_owned(name, source).map_err(|error| {
                Error::invalid(
                    store.describe(file),
                    format!("has a chat template that cannot be read: {error}. Give `text` or `input_ids` instead"),
                )
            })?;
        }
        let content =
            |key: &str| settings.get(key).map(|token| (key.to_owned(), token.get("content").unwrap_or(token).clone()));
        Ok(Some(Self { environment, tokens: SPECIAL_TOKENS.into_iter().filter_map(content).collect() }))
    }

    pub fn render(&self, chat: &Chat) -> Result<String, minijinja::Error> {
        let for_tools = self.environment.get_template("tool_use").ok().filter(|_| !chat.tools.is_null());
        let mut context = self.tokens.clone();
        context.insert("messages".into(), chat.messages.clone().into());
        context.insert("tools".into(), chat.tools.clone());
        context.insert("documents".into(), chat.documents.clone());
        context.insert("add_generation_prompt".into(), false.into());
        for_tools.map_or_else(|| self.environment.get_template("default"), Ok)?.render(Serde(context))
    }
}

pub(crate) fn failure(cause: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

type Named = Vec<(String, String)>;

/// The file that has the templates, and each one's name and text.
fn sources(store: &dyn Store, settings: &Map<String, Value>) -> Result<Option<(&'static str, Named)>, Error> {
    let has = |file: &str| store.files().contains_key(file);
    if has(JINJA) {
        let mut named = Vec::new();
        for (name, file) in [("default", JINJA), ("tool_use", TOOL_JINJA)].into_iter().filter(|(_, file)| has(file)) {
            let text = crate::data::decode(&read_whole(store, file)?[..], u64::MAX, &store.describe(file))?.0;
            named.push((name.to_owned(), text));
        }
        return Ok(Some((JINJA, named)));
    }
    let (file, found) = match settings.get("chat_template") {
        Some(found) => (SETTINGS, found.clone()),
        None if has(PROCESSOR) => (PROCESSOR, read_json::<Value>(store, PROCESSOR)?["chat_template"].clone()),
        None => return Ok(None),
    };
    let entry = |entry: &Value| Some((entry["name"].as_str()?.to_owned(), entry["template"].as_str()?.to_owned()));
    Ok(match found {
        Value::String(source) => Some((file, vec![("default".to_owned(), source)])),
        Value::Array(entries) => Some((file, entries.iter().filter_map(entry).collect())),
        _ => None,
    })
}

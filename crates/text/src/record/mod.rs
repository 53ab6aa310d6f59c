//! What one record of a data file holds.

pub(crate) mod chat;
mod columns;
mod literal;

use serde_json::{Map, Value, json};

use self::chat::Chat;
pub use self::columns::Columns;
use self::columns::{CHAT_KEYS, INPUT_KEYS, OUTPUT_KEYS};
use self::literal::unpack;

/// The most keys of an unknown record that a message lists.
pub(crate) const LISTED_KEYS: usize = 12;
/// Columns that number the rows.
const INDEX_KEYS: [&str; 7] = ["", "Unnamed: 0", "__index_level_0__", "index", "idx", "id", "uuid"];
/// A longer name of a column is rather the first record of a table without a header.
const MAX_NAME_WORDS: usize = 3;

pub(crate) enum Record {
    Ids(Vec<u32>),
    Chat(Chat),
    Text(String),
    Empty,
}

impl Record {
    /// Of several forms in one record, it takes the one nearest to the tokens. The error goes on from "record 3".
    pub fn parse(record: Value, columns: &Columns) -> Result<Self, String> {
        let mut fields = match record {
            Value::Null => return Ok(Self::Empty),
            Value::String(text) => return Ok(Self::of_text(text)),
            Value::Object(fields) => fields,
            _ => return Err(r#"is not an object, such as {"text": "..."} or {"input_ids": [1, 2]}"#.into()),
        };
        columns.rename(&mut fields);
        let mut fields = Fields(fields);
        if let Some(ids) = fields.take(&["input_ids"]) {
            return ids_of(&unpack(ids), fields.take(&["attention_mask"]).map(unpack).as_ref()).map(Self::Ids);
        }
        if let Some(turns) = fields.take(&CHAT_KEYS) {
            return fields.chat(turns);
        }
        if let Some(content) = fields.take(&["text"]) {
            return fields.text_or_chat(content);
        }
        if fields.has(&["instruction"]) && fields.has(&OUTPUT_KEYS) {
            return fields.alpaca();
        }
        if fields.has(&["prompt"]) && fields.has(&["completion"]) {
            return fields.prompt_and_completion();
        }
        if fields.has(&["text", "input_ids"]) || fields.has(&CHAT_KEYS) || fields.0.values().all(is_blank) {
            return Ok(Self::Empty);
        }
        fields.lone_column()
    }

    fn of_text(text: String) -> Self {
        if text.trim().is_empty() { Self::Empty } else { Self::Text(text) }
    }
}

struct Fields(Map<String, Value>);

impl Fields {
    fn has(&self, keys: &[&str]) -> bool {
        keys.iter().any(|key| self.0.contains_key(*key))
    }

    /// The first of these that is not blank.
    fn take(&mut self, keys: &[&str]) -> Option<Value> {
        let key = keys.iter().find(|key| self.0.get(**key).is_some_and(|value| !is_blank(value)))?;
        self.0.shift_remove(*key)
    }

    fn take_text(&mut self, keys: &[&str]) -> Result<Option<String>, String> {
        self.take(keys).map(|value| text_of(value, keys[0])).transpose()
    }

    fn chat(&mut self, turns: Value) -> Result<Record, String> {
        let chat = Chat::parse(turns, &self.0)?;
        Ok(if chat.says_nothing() { Record::Empty } else { Record::Chat(chat) })
    }

    fn text_or_chat(&mut self, content: Value) -> Result<Record, String> {
        match messages_in(&content) {
            Some(messages) => self.chat(messages.into()),
            None => text_of(content, "text").map(Record::of_text),
        }
    }

    /// Any earlier exchanges, a user's turn of the instruction and any input, and the assistant's output.
    fn alpaca(&mut self) -> Result<Record, String> {
        let say = |role: &str, content: &Value| json!({"role": role, "content": content});
        let mut messages = Vec::new();
        let history = self.take(&["history"]).map(unpack).unwrap_or_default();
        for exchange in history.as_array().into_iter().flatten() {
            messages.extend([say("user", &exchange[0]), say("assistant", &exchange[1])]);
        }
        let request = [self.take_text(&["instruction"])?, self.take_text(&INPUT_KEYS)?];
        messages.push(say("user", &Vec::from_iter(request.into_iter().flatten()).join("\n\n").into()));
        messages.extend(self.take_text(&OUTPUT_KEYS)?.map(|output| say("assistant", &output.into())));
        self.chat(messages.into())
    }

    /// The two are joined as TRL trains on them: strings into one text, and chats into one chat.
    fn prompt_and_completion(&mut self) -> Result<Record, String> {
        let [prompt, completion] = ["prompt", "completion"].map(|key| self.take(&[key]).unwrap_or_default());
        let chats = [messages_in(&prompt), messages_in(&completion)];
        if chats.iter().all(Option::is_none) {
            return Ok(Record::of_text(text_of(prompt, "prompt")? + &text_of(completion, "completion")?));
        }
        let mut messages = Vec::new();
        for (chat, (role, content)) in chats.into_iter().zip([("user", prompt), ("assistant", completion)]) {
            match chat {
                Some(chat) => messages.extend(chat),
                None if content.is_null() => {}
                None => messages.push(json!({"role": role, "content": content})),
            }
        }
        self.chat(messages.into())
    }

    /// The one column that is neither an index nor a number.
    fn lone_column(&mut self) -> Result<Record, String> {
        let mut candidates: Vec<_> = self.0.iter().filter(|(key, _)| !INDEX_KEYS.contains(&key.as_str())).collect();
        if candidates.len() > 1 {
            candidates.retain(|(_, value)| !is_number(value));
        }
        let keys = Vec::from_iter(self.0.keys().take(LISTED_KEYS));
        match candidates[..] {
            [(name, _)] if name.split_whitespace().count() > MAX_NAME_WORDS => {
                Err("is under a header that reads like a record. Add a first row that names the column `text`".into())
            }
            [(_, value)] if !value.is_object() && (!value.is_array() || messages_in(value).is_some()) => {
                self.text_or_chat(value.clone())
            }
            _ if self.0.values().all(Value::is_object) => Err(format!(
                "has only objects, under {keys:?}. Save one record for each row, as pandas does with orient=\"records\""
            )),
            _ => Err(format!(
                "has no `text`, `messages` or other usual field, but {keys:?}. Name its text or chats with --column NAME, or \
                 an exchange with --column user=NAME --column assistant=NAME"
            )),
        }
    }
}

fn is_blank(value: &Value) -> bool {
    value.is_null() || value == "" || value.as_array().is_some_and(Vec::is_empty)
}

/// In CSV, a number is a string too.
fn is_number(value: &Value) -> bool {
    value.is_number() || value.is_boolean() || value.as_str().is_some_and(|text| text.parse::<f64>().is_ok())
}

/// A table turns the answer 42 into a number.
fn text_of(value: Value, field: &str) -> Result<String, String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Null => Ok(String::new()),
        Value::Number(number) => Ok(number.to_string()),
        Value::Object(_) => Err(format!(
            "has a `{field}` that is not a string. Save one record for each row, as pandas does with orient=\"records\""
        )),
        _ => Err(format!("has a `{field}` that is not a string. Correct it, or name another column with --column")),
    }
}

/// The messages, if a value is a list of them.
fn messages_in(value: &Value) -> Option<Vec<Value>> {
    let may_be_list = value.is_array() || value.as_str()?.trim_start().starts_with('[');
    let Value::Array(items) = unpack(may_be_list.then(|| value.clone())?) else { return None };
    let first = unpack(items.first()?.clone());
    (first["role"].is_string() || first["from"].is_string()).then_some(items)
}

/// Leaves out the padding that a mask marks.
fn ids_of(ids: &Value, mask: Option<&Value>) -> Result<Vec<u32>, String> {
    let ids = numbers(ids).ok_or(
        "has `input_ids` that are not a list of whole numbers from 0 on. Correct it, or save the file as Parquet",
    )?;
    let Some(mask) = mask else { return Ok(ids) };
    let mask = numbers(mask).filter(|mask| mask.len() == ids.len());
    let mask = mask.ok_or("has an `attention_mask` that is not one number for each of its `input_ids`. Correct it")?;
    Ok(ids.into_iter().zip(mask).filter(|(_, kept)| *kept != 0).map(|(id, _)| id).collect())
}

fn numbers(list: &Value) -> Option<Vec<u32>> {
    match list.as_array()?.as_slice() {
        // A tokenizer's batch of one.
        [only @ Value::Array(_)] => numbers(only),
        values => values.iter().map(whole_number).collect(),
    }
}

/// A float counts too, if its value is whole.
fn whole_number(value: &Value) -> Option<u32> {
    let number = value.as_f64()?;
    let whole = number as u32;
    (f64::from(whole) == number).then_some(whole)
}

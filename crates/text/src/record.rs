//! One record of a data file.

use serde_json::{Map, Value};

use crate::chat::Chat;

const CHAT_KEYS: [&str; 3] = ["messages", "conversations", "conversation"];
/// The most keys of an unknown record that a message lists.
const LISTED_KEYS: usize = 12;

pub(crate) enum Record {
    Ids(Vec<u32>),
    Chat(Chat),
    Text(String),
}

impl Record {
    /// Of several forms in one record, it takes the one nearest to the tokens: ids, then a chat, then text.
    pub fn parse(record: Value) -> Result<Self, String> {
        let record = match record {
            Value::String(text) => return Ok(Self::Text(text)),
            Value::Object(record) => record,
            _ => return Err(r#"is not an object, such as {"text": "..."} or {"input_ids": [1, 2]}"#.into()),
        };
        let field = |key: &str| record.get(key).filter(|value| !value.is_null());
        if let Some(ids) = field("input_ids") {
            return ids_of(ids, field("attention_mask")).map(Self::Ids);
        }
        if let Some(turns) = CHAT_KEYS.into_iter().find_map(field) {
            return Chat::parse(turns, &record).map(Self::Chat);
        }
        match field("text") {
            Some(Value::String(text)) => Ok(Self::Text(text.clone())),
            Some(_) => Err("has a `text` that is not a string".into()),
            None => Err(format!(
                "has none of `text`, `input_ids`, `messages` and `conversations`, but {}",
                describe_keys(&record)
            )),
        }
    }
}

fn describe_keys(record: &Map<String, Value>) -> String {
    let describe = |(key, value): (&String, &Value)| if value.is_null() { format!("{key}: null") } else { key.clone() };
    let keys: Vec<String> = record.iter().take(LISTED_KEYS).map(describe).collect();
    format!("{keys:?}")
}

/// Leaves out the padding that a mask marks.
fn ids_of(ids: &Value, mask: Option<&Value>) -> Result<Vec<u32>, String> {
    let ids = numbers(ids).ok_or("has `input_ids` that are not a list of whole numbers from 0 on")?;
    let Some(mask) = mask else { return Ok(ids) };
    let mask = numbers(mask).filter(|mask| mask.len() == ids.len());
    let mask = mask.ok_or("has an `attention_mask` that is not one number for each of its `input_ids`")?;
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

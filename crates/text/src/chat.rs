//! A chat in the forms that data sets have, brought to the one that templates read.

use serde_json::{Map, Value};

#[derive(Clone)]
pub(crate) struct Chat {
    pub messages: Vec<Value>,
    pub tools: Value,
    pub documents: Value,
}

impl Chat {
    /// `turns` is the record's `messages` or `conversations`.
    pub fn parse(turns: &Value, record: &Map<String, Value>) -> Result<Self, String> {
        let Value::Array(turns) = parse_if_json(turns) else {
            return Err("has a chat that is not a list of messages".into());
        };
        let mut messages = turns.into_iter().map(normalize_message).collect::<Result<Vec<_>, _>>()?;
        if messages.is_empty() {
            return Err("has a chat without messages".into());
        }
        let system = record.get("system").and_then(Value::as_str).filter(|system| !system.is_empty());
        if let Some(system) = system
            && messages[0]["role"] != "system"
        {
            messages.insert(0, serde_json::json!({"role": "system", "content": system}));
        }
        let list = |key: &str| record.get(key).map(parse_if_json).filter(Value::is_array).unwrap_or_default();
        Ok(Self { messages, tools: list("tools"), documents: list("documents") })
    }

    /// For a model without a template.
    pub fn transcript(&self) -> String {
        let line =
            |message: &Value| ["role", "content"].map(|key| message[key].as_str().unwrap_or_default()).join(": ");
        self.messages.iter().map(line).collect::<Vec<_>>().join("\n\n")
    }
}

/// Tables keep nested values as strings of JSON.
fn parse_if_json(value: &Value) -> Value {
    value.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_else(|| value.clone())
}

fn normalize_message(turn: Value) -> Result<Value, String> {
    let Value::Object(mut turn) = turn else { return Err("has a message that is not an object".into()) };
    // Tables also give every message every column, and templates test for a key's presence.
    turn.retain(|key, value| key == "content" || !value.is_null());
    if let Some(speaker) = turn.shift_remove("from")
        && !turn.contains_key("role")
    {
        turn.insert("role".into(), role_of(&speaker)?.into());
    }
    if let Some(value) = turn.shift_remove("value") {
        turn.entry("content").or_insert(value);
    }
    let has_role = turn.get("role").is_some_and(Value::is_string);
    let has_body = turn.contains_key("content") || turn.contains_key("tool_calls");
    if !has_role || !has_body {
        return Err("has a message with neither `role` and `content` nor `from` and `value`".into());
    }
    // Many templates print nothing for content in parts.
    if let Some(Value::Array(parts)) = turn.get("content") {
        let texts: Option<String> = parts.iter().map(|part| part.get("text").unwrap_or(part).as_str()).collect();
        turn.insert("content".into(), texts.ok_or("has content that is not text, such as an image")?.into());
    }
    // Templates differ on which key they read the reasoning from.
    let reasoning = ["reasoning_content", "thinking", "reasoning"].iter().find_map(|key| turn.get(*key));
    if let Some(reasoning) = reasoning.cloned() {
        turn.entry("thinking").or_insert(reasoning.clone());
        turn.insert("reasoning_content".into(), reasoning);
    }
    Ok(turn.into())
}

/// The role for the `from` of a message in ShareGPT's form.
fn role_of(speaker: &Value) -> Result<&'static str, String> {
    match speaker.as_str().map(str::to_lowercase).as_deref() {
        Some("human" | "user") => Ok("user"),
        Some("gpt" | "assistant" | "chatgpt" | "bot" | "model" | "function_call") => Ok("assistant"),
        Some("system") => Ok("system"),
        Some("tool" | "observation") => Ok("tool"),
        _ => Err(format!("has a message from {speaker}, which is none of human, gpt, system and tool")),
    }
}

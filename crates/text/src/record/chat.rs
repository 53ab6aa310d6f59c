//! A chat in the forms that datasets have, brought to the one that vLLM makes of a request.

use serde_json::{Map, Value, json};

use super::literal::unpack;

/// The keys for what the assistant thought. A dataset has one, and a template gets all.
const REASONING_KEYS: [&str; 3] = ["reasoning", "reasoning_content", "thinking"];

#[derive(Clone, Default)]
pub(crate) struct Chat {
    /// Each one's `content` is a string, or a list of the strings of its parts.
    pub messages: Vec<Value>,
    pub tools: Value,
    pub documents: Value,
    /// How many of its tool calls have arguments that are no JSON object. A server puts an empty one in their place.
    pub unreadable_arguments: usize,
}

impl Chat {
    /// `record` has what goes with the messages.
    pub fn parse(turns: Value, record: &Map<String, Value>) -> Result<Self, String> {
        let Value::Array(turns) = unpack(turns) else {
            return Err("has a chat that is not a list of messages. Correct it, or save the file as Parquet".into());
        };
        let mut chat = Self::default();
        for turn in turns {
            chat.add(unpack(turn)).map_err(|problem| format!("{problem}. Correct or remove it"))?;
        }
        let system = record.get("system").and_then(Value::as_str).filter(|system| !system.is_empty());
        if let Some(system) = system
            && chat.messages.first().is_some_and(|first| first["role"] != "system")
        {
            chat.messages.insert(0, json!({"role": "system", "content": system}));
        }
        chat.tools = list_in(record, "tools")?.map(|tools| Value::from_iter(tools.into_iter().map(tool))).into();
        chat.documents = list_in(record, "documents")?.into();
        Ok(chat)
    }

    pub fn says_nothing(&self) -> bool {
        let says = |message: &Value| !message["tool_calls"].is_null() || !joined(&message["content"]).trim().is_empty();
        !self.messages.iter().any(says)
    }

    /// For a model without a template.
    pub fn transcript(&self) -> String {
        let line = |message: &Value| format!("{}: {}", joined(&message["role"]), joined(&message["content"]));
        self.messages.iter().map(line).collect::<Vec<_>>().join("\n\n")
    }

    /// Keeps the keys that a server passes on to the template.
    fn add(&mut self, turn: Value) -> Result<(), String> {
        let role = match (&turn["role"], &turn["from"]) {
            // Templates pass over a role that they do not know, such as `User` or `human`.
            (Value::String(role), _) => usual_role(role).unwrap_or(role),
            (_, Value::Null) => return Err("has a message with neither `role` nor `from`".into()),
            (_, speaker) => speaker
                .as_str()
                .and_then(role_of_speaker)
                .ok_or_else(|| format!("has a message from {speaker}, which is none of human, gpt, system and tool"))?,
        };
        let present = |key: &&str| turn.get(*key).filter(|value| !value.is_null());
        // A table may drop an empty `content`, but a body under another name must not be lost.
        let is_other_text = |(key, value): (&String, &Value)| value.is_string() && key != "role" && key != "from";
        let has_body =
            ["content", "value", "tool_calls"].iter().chain(&REASONING_KEYS).any(|key| turn.get(*key).is_some());
        if !has_body && turn.as_object().is_some_and(|fields| fields.iter().any(is_other_text)) {
            return Err("has a message with neither `content` nor `value`".into());
        }
        let mut message = json!({"role": role, "content": content_of(["content", "value"].iter().find_map(present))?});
        if role == "assistant" {
            if let Some(Value::Array(calls)) = present(&"tool_calls").cloned().map(unpack)
                && !calls.is_empty()
            {
                message["tool_calls"] =
                    calls.into_iter().map(|call| self.tool_call(unpack(call))).collect::<Result<_, _>>()?;
            }
            if let Some(reasoning) = REASONING_KEYS.iter().find_map(present) {
                for key in REASONING_KEYS {
                    message[key] = reasoning.clone();
                }
            }
        }
        for key in ["tool_call_id", "name", "task"] {
            if let Some(value) = present(&key).filter(|_| key != "tool_call_id" || role == "tool") {
                message[key] = value.clone();
            }
        }
        self.messages.push(message);
        Ok(())
    }

    /// Templates expect the arguments as an object, and would encode a string of JSON a second time.
    fn tool_call(&mut self, call: Value) -> Result<Value, String> {
        let function = call.get("function").unwrap_or(&call);
        let name = function["name"].as_str().ok_or("has a tool call without a function's name")?;
        let arguments = match &function["arguments"] {
            Value::String(text) if !text.is_empty() => serde_json::from_str(text).unwrap_or_default(),
            Value::String(_) | Value::Null => json!({}),
            other => without_nulls(other.clone()),
        };
        self.unreadable_arguments += usize::from(!arguments.is_object());
        let arguments = if arguments.is_object() { arguments } else { json!({}) };
        let function = json!({"arguments": arguments, "name": name});
        Ok(match call["id"].as_str() {
            Some(id) => json!({"id": id, "function": function, "type": "function"}),
            None => json!({"function": function, "type": "function"}),
        })
    }
}

/// A message's content as one string.
pub(crate) fn joined(content: &Value) -> String {
    match content {
        Value::Array(parts) => Vec::from_iter(parts.iter().filter_map(Value::as_str)).join("\n"),
        other => other.as_str().unwrap_or_default().to_owned(),
    }
}

fn content_of(content: Option<&Value>) -> Result<Value, String> {
    match content {
        None => Ok(json!([])),
        Some(Value::Array(parts)) => {
            let texts: Option<Value> = parts.iter().map(|part| part.get("text").unwrap_or(part).as_str()).collect();
            texts.ok_or_else(|| "has content that is not text, such as an image".into())
        }
        Some(text @ Value::String(_)) => Ok(text.clone()),
        // A tool's result may be kept as data, which a client sends as JSON.
        Some(data) => Ok(data.to_string().into()),
    }
}

/// `None` if it is absent or empty.
fn list_in(record: &Map<String, Value>, key: &str) -> Result<Option<Vec<Value>>, String> {
    match record.get(key).cloned().map(unpack).unwrap_or_default() {
        Value::Array(items) if !items.is_empty() => Ok(Some(items.into_iter().map(unpack).collect())),
        Value::String(text) if text.trim_start().starts_with('[') => {
            Err(format!("has `{key}` that cannot be read as a list. Correct or remove it"))
        }
        _ => Ok(None),
    }
}

/// A server writes out a tool's keys in this order, absent ones too.
fn tool(tool: Value) -> Value {
    let given = tool.get("function").unwrap_or(&tool);
    let parameters = without_nulls(unpack(given["parameters"].clone()));
    let mut function = json!({"name": given["name"], "description": given["description"], "parameters": parameters});
    if given["strict"].is_boolean() {
        function["strict"] = given["strict"].clone();
    }
    json!({"type": "function", "function": function})
}

/// Tables give every object every key that any has, as a null. Only a schema's `default` is often null by intent.
fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(fields) => {
            let kept = fields.into_iter().filter(|(key, inner)| !inner.is_null() || key == "default");
            kept.map(|(key, inner)| (key, without_nulls(inner))).collect()
        }
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}

fn usual_role(name: &str) -> Option<&'static str> {
    match name.trim().to_lowercase().as_str() {
        "human" | "user" => Some("user"),
        "gpt" | "assistant" | "chatgpt" | "bot" => Some("assistant"),
        "system" => Some("system"),
        "tool" => Some("tool"),
        _ => None,
    }
}

/// The role for the `from` of a message in ShareGPT's form. Some templates have roles of these names.
fn role_of_speaker(speaker: &str) -> Option<&'static str> {
    match speaker.to_lowercase().as_str() {
        "model" | "function_call" => Some("assistant"),
        "observation" => Some("tool"),
        other => usual_role(other),
    }
}

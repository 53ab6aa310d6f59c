//! Takes the paths of the machine that trained a model out of what is published with it.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::{Map, Value};

/// A string that is a path as a whole. One name after a slash is not, since `/think` is a token.
static PATH: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^(file://|~/|\.\.?/|/[\w.@+-][^/\n]*/|[A-Za-z]:[\\/]|\\\\\w)[^\n]*$").expect("a valid pattern")
});
/// A path within prose, and what precedes it. Trainers also paste one after the Hub's address.
static PATH_IN_TEXT: LazyLock<Regex> = LazyLock::new(|| {
    let before = r"(?m)(^|[^\w/.<)}~-]|file://|huggingface\.co/)";
    let rest = r#"[^\s"'`”)\]},|<*]+"#;
    let path = format!(r"((?:~|\.\.|/[\w.@+-]+)/{rest}|[A-Za-z]:\\[A-Za-z]\w+\\{rest})");
    Regex::new(&format!("{before}{path}")).expect("a valid pattern")
});
/// The paths that model cards give as examples, which are the same on every machine.
const PUBLIC_PATHS: [&str; 7] = ["/v1/", "/api/", "/assets/", "/path/to/", "/usr/bin/", "/bin/", "/dev/null"];

/// Whether a string is a path, rather than a Hub id or text.
pub fn is_path(text: &str) -> bool {
    PATH.is_match(text)
}

/// Removes local paths from a config, and gives the keys that held one.
pub fn remove_from_config(config: &mut Map<String, Value>) -> Vec<String> {
    let mut keys = Vec::new();
    config.retain(|key, value| {
        // Loaders set these anew from the folder that they load. A relative path cannot be told from a Hub id.
        let is_origin =
            key.trim_start_matches('_') == "name_or_path" && value.as_str().is_some_and(|text| !text.is_empty());
        let is_own_file = key.ends_with("_file") && value.as_str().is_some_and(is_path);
        if is_origin || is_own_file || is_path(key) {
            keys.push(key.clone());
            return false;
        }
        if !holds_tokens(key) {
            shorten(key, value, &mut keys);
        }
        true
    });
    keys.dedup();
    keys
}

/// Tokens and labels are the model's own, whatever they look like.
fn holds_tokens(key: &str) -> bool {
    ["_token", "_tokens", "_tokens_decoder", "stop_strings", "label", "label2id"]
        .iter()
        .any(|ending| key.ends_with(ending))
}

/// A path within a template or a prompt is part of what the model is told.
fn is_prompt(key: &str) -> bool {
    ["template", "prompt", "instruction", "query", "document", "passage"].iter().any(|word| key.contains(word))
}

/// Cuts a path down to its last component, since a model's own code may need the key. Adds changed keys to `keys`.
fn shorten(key: &str, value: &mut Value, keys: &mut Vec<String>) {
    match value {
        Value::Object(section) => keys.extend(remove_from_config(section)),
        Value::Array(items) => items.iter_mut().for_each(|item| shorten(key, item, keys)),
        Value::String(text) if is_path(text) => {
            let last = text.rsplit(['/', '\\']).find(|part| !part.is_empty()).unwrap_or_default();
            // `auto_map` names a class as `origin--module.Class`, and the module is copied.
            let class = last.rsplit_once("--").filter(|_| key.starts_with("Auto")).map(|(_, class)| class);
            *text = class.unwrap_or(last).to_owned();
            keys.push(key.to_owned());
        }
        Value::String(text) if !is_prompt(key) && !text.contains("{%") => {
            let cleaned = remove_from_text(text).into_owned();
            if cleaned != *text {
                keys.push(key.to_owned());
                *text = cleaned;
            }
        }
        _ => {}
    }
}

/// Removes local paths from a model card or a message.
pub fn remove_from_text(text: &str) -> Cow<'_, str> {
    PATH_IN_TEXT.replace_all(text, |found: &Captures| {
        let is_public = PUBLIC_PATHS.iter().any(|start| found[2].starts_with(start));
        if is_public { found[0].to_owned() } else { format!("{}LOCAL-PATH", &found[1]) }
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_config_loses_its_paths_and_keeps_its_tokens() {
        let mut config = json!({
            "_name_or_path": "runs/7", "vocab_file": "/home/a/vocab.json", "eos_token": "/a/b", "mode": "/think",
            "mix": {"/data/a.jsonl": 1}, "args": "--out /home/a/run -v", "chat_template": "Read /a/b",
            "text_config": {"_name_or_path": "", "tower": "C:\\Users\\a\\clip", "from": ["~/x/y/", "org/name"]},
            "auto_map": {"AutoModel": "/mnt/base--modeling_x.X", "AutoConfig": "org/name--configuration_x.X"},
        });
        remove_from_config(config.as_object_mut().unwrap());
        let expected = json!({
            "eos_token": "/a/b", "mode": "/think",
            "mix": {}, "args": "--out LOCAL-PATH -v", "chat_template": "Read /a/b",
            "text_config": {"_name_or_path": "", "tower": "clip", "from": ["y", "org/name"]},
            "auto_map": {"AutoModel": "modeling_x.X", "AutoConfig": "org/name--configuration_x.X"},
        });
        assert_eq!(config, expected);
    }

    #[test]
    fn a_card_loses_its_paths_and_keeps_its_links() {
        let kept = "See https://example.com/a/b and/or org/name, then POST /v1/chat/completions </a>";
        assert_eq!(remove_from_text(kept), kept);
        for text in ["**/home/alice/run**", "node:/home/alice/q", "{/home/alice/y}", "“/home/alice/w”", "../alice/runs"]
        {
            assert!(!remove_from_text(text).contains("alice"), "{text}");
        }
        assert_eq!(
            remove_from_text("base_model: /n/lab/base\n[/n/lab/base](https://huggingface.co//n/lab/base) ~/data.jsonl"),
            "base_model: LOCAL-PATH\n[LOCAL-PATH](https://huggingface.co/LOCAL-PATH) LOCAL-PATH"
        );
    }
}

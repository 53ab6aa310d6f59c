//! The `tojson` filter of chat templates, which is Python's `json.dumps`. Even its spacing changes the tokens.

use minijinja::value::{Kwargs, Serde};
use serde_json::Value;

/// A template chooses the indent, and must not be able to exhaust memory with it.
const WIDEST_INDENT: usize = 64;
/// `ensure_ascii` escapes this character, DEL, and every later one.
const FIRST_ESCAPED: u16 = 0x7f;

struct DumpStyle {
    indent: Option<usize>,
    between_items: String,
    after_key: String,
    sort_keys: bool,
}

pub(crate) fn tojson(value: Serde<Value>, options: Kwargs) -> Result<String, minijinja::Error> {
    let text = DumpStyle::from_options(&options)?.dump(&value.0, 0);
    let ensure_ascii: Option<bool> = options.get("ensure_ascii")?;
    Ok(if ensure_ascii == Some(true) { escape_to_ascii(&text) } else { text })
}

impl DumpStyle {
    fn from_options(options: &Kwargs) -> Result<Self, minijinja::Error> {
        let indent: Option<usize> = options.get("indent")?;
        let separators: Option<Serde<(String, String)>> = options.get("separators")?;
        let sort_keys: Option<bool> = options.get("sort_keys")?;
        let (between_items, after_key) = match separators {
            Some(Serde(separators)) => separators,
            None if indent.is_some() => (",".to_owned(), ": ".to_owned()),
            None => (", ".to_owned(), ": ".to_owned()),
        };
        Ok(Self {
            indent: indent.map(|spaces| spaces.min(WIDEST_INDENT)),
            between_items,
            after_key,
            sort_keys: sort_keys.unwrap_or(false),
        })
    }

    fn dump(&self, value: &Value, depth: usize) -> String {
        match value {
            Value::Array(items) if !items.is_empty() => {
                let dumped: Vec<String> = items.iter().map(|item| self.dump(item, depth + 1)).collect();
                format!("[{}]", self.join(&dumped, depth))
            }
            Value::Object(map) if !map.is_empty() => {
                let mut entries = Vec::from_iter(map);
                if self.sort_keys {
                    entries.sort_by_key(|(key, _)| *key);
                }
                let mut dumped = Vec::new();
                for (key, item) in entries {
                    let quoted_key = Value::from(key.as_str());
                    dumped.push(format!("{quoted_key}{}{}", self.after_key, self.dump(item, depth + 1)));
                }
                format!("{{{}}}", self.join(&dumped, depth))
            }
            Value::Number(number) if number.is_f64() => float(number.as_f64().unwrap_or_default()),
            other => other.to_string(),
        }
    }

    /// What stands between the brackets of a list or an object at `depth`.
    fn join(&self, items: &[String], depth: usize) -> String {
        let item_start = self.line_break(depth + 1);
        let separator = format!("{}{item_start}", self.between_items);
        format!("{item_start}{}{}", items.join(&separator), self.line_break(depth))
    }

    fn line_break(&self, depth: usize) -> String {
        self.indent.map_or(String::new(), |indent| format!("\n{}", " ".repeat(indent * depth)))
    }
}

fn escape_to_ascii(text: &str) -> String {
    let escape =
        |unit: u16| if unit < FIRST_ESCAPED { char::from(unit as u8).to_string() } else { format!("\\u{unit:04x}") };
    text.encode_utf16().map(escape).collect()
}

/// Rust and Python switch to an exponent at the same sizes, but Python gives it a sign and two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    let Some((digits, exponent)) = text.split_once('e') else { return text };
    let exponent: i32 = exponent.parse().expect("Rust writes a whole exponent");
    format!("{digits}e{exponent:+03}")
}

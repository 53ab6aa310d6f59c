//! The `tojson` filter of chat templates, which is Python's `json.dumps`. Every space is a token.

use minijinja::value::{Kwargs, Serde};
use serde_json::Value;

const WIDEST_INDENT: usize = 64;

struct Style {
    indent: Option<usize>,
    between_items: String,
    after_key: String,
    sort_keys: bool,
}

pub(crate) fn tojson(value: Serde<Value>, options: Kwargs) -> Result<String, minijinja::Error> {
    let indent: Option<usize> = options.get("indent")?;
    let separators: Option<Serde<(String, String)>> = options.get("separators")?;
    let usual = || (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned());
    let (between_items, after_key) = separators.map_or_else(usual, |separators| separators.0);
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    let text = Style { indent: indent.map(|indent| indent.min(WIDEST_INDENT)), between_items, after_key, sort_keys }
        .dump(&value.0, 0);
    if options.get::<Option<bool>>("ensure_ascii")? != Some(true) {
        return Ok(text);
    }
    let escape = |unit: u16| if unit < 127 { char::from(unit as u8).to_string() } else { format!("\\u{unit:04x}") };
    Ok(text.encode_utf16().map(escape).collect())
}

impl Style {
    fn dump(&self, value: &Value, depth: usize) -> String {
        let (open, items, close) = match value {
            Value::Array(items) if !items.is_empty() => {
                ('[', Vec::from_iter(items.iter().map(|item| self.dump(item, depth + 1))), ']')
            }
            Value::Object(map) if !map.is_empty() => {
                let mut entries = Vec::from_iter(map);
                if self.sort_keys {
                    entries.sort_by_key(|(key, _)| *key);
                }
                let entry = |(key, item): (&String, _)| {
                    format!("{}{}{}", Value::from(key.as_str()), self.after_key, self.dump(item, depth + 1))
                };
                ('{', entries.into_iter().map(entry).collect(), '}')
            }
            Value::Number(number) if number.is_f64() => return float(number.as_f64().unwrap_or_default()),
            other => return other.to_string(),
        };
        let line =
            |depth: usize| self.indent.map_or(String::new(), |indent| format!("\n{}", " ".repeat(indent * depth)));
        let separator = format!("{}{}", self.between_items, line(depth + 1));
        format!("{open}{}{}{}{close}", line(depth + 1), items.join(&separator), line(depth))
    }
}

/// Rust and Python switch to an exponent at the same sizes, but Python gives it a sign and two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

//! JSON as Python writes it, which allows bare `Infinity`, `-Infinity` and `NaN`.
//!
//! Those travel as marked strings, so that a config is written back as it was read.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde::de::DeserializeOwned;
use serde_json::Value;

static STRING_OR_CONSTANT: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|(-?Infinity|NaN)"#).expect("a valid pattern"));
/// Other numbers are matched too, so that their digits are not taken for an integer's.
static STRING_OR_LONG_INTEGER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#""(?:[^"\\]|\\.)*"|-?\d+[.eE][-+\d.eE]*|(-?Infinity|NaN|-?\d{19,})"#).expect("a valid pattern")
});
/// A marked value is a string that starts with a NUL character.
static MARKED_CONSTANT: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#""\\u0000(-?Infinity|NaN|-?\d{19,})""#).expect("a valid pattern"));

/// Parses a file's bytes, with or without a byte-order mark. Nesting is limited to 128 levels.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> serde_json::Result<T> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    if malformed {
        return Err(serde::de::Error::custom("the text is not UTF-8"));
    }
    if !text.contains("Infinity") && !text.contains("NaN") {
        return serde_json::from_str(&text);
    }
    serde_json::from_str(&mark(&text, &STRING_OR_CONSTANT))
}

/// [`parse`], for a record of data, in which those constants stand for missing values.
pub fn parse_record(bytes: &[u8]) -> serde_json::Result<Value> {
    serde_json::from_slice(bytes).or_else(|error| {
        let text = str::from_utf8(bytes).map_err(|_| error)?;
        let as_null = |found: &Captures| if found.get(1).is_some() { "null".to_owned() } else { found[0].to_owned() };
        serde_json::from_str(&STRING_OR_CONSTANT.replace_all(text, as_null))
    })
}

/// Counts without parsing, since a parsed value takes many times the bytes of its text.
pub fn has_more_values_than(bytes: &[u8], limit: usize) -> bool {
    if bytes.len() <= limit {
        return false;
    }
    let mut is_in_string = false;
    let mut is_escaped = false;
    let mut starts_value = |&&byte: &&u8| {
        is_in_string ^= byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        !is_in_string && matches!(byte, b',' | b'[' | b'{')
    };
    bytes.iter().filter(&mut starts_value).nth(limit).is_some()
}

/// [`parse`], for a document that [`render`] will write back. Integers beyond 64 bits, such as a tokenizer's
/// `model_max_length`, are marked too, since they would come back as floats.
pub(crate) fn parse_for_editing(bytes: &[u8]) -> Option<Value> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    if malformed {
        return None;
    }
    serde_json::from_str(&mark(&text, &STRING_OR_LONG_INTEGER)).ok()
}

/// Turns whatever the pattern's first group captures into a marked string.
fn mark<'a>(text: &'a str, pattern: &Regex) -> Cow<'a, str> {
    pattern.replace_all(text, |found: &Captures| match found.get(1) {
        Some(constant) => format!(r#""\u0000{}""#, constant.as_str()),
        None => found[0].to_owned(),
    })
}

/// Indented text with a final newline.
pub fn render(value: &Value) -> String {
    unmark(&format!("{value:#}\n"))
}

/// Text that quotes parsed values, with the constants as they were written.
pub fn unmark(text: &str) -> String {
    MARKED_CONSTANT.replace_all(text, "$1").into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn constants_survive_and_strings_that_mention_them_are_left_alone() {
        let text = "\u{feff}{\"limit\": [-Infinity, Infinity, NaN],\r\n \"note\": \"a \\\" NaN\", \"Infinity\": 1e-5}";
        let rendered: String = render(&parse(text.as_bytes()).unwrap()).split_whitespace().collect();
        assert_eq!(rendered, r#"{"limit":[-Infinity,Infinity,NaN],"note":"a\"NaN","Infinity":0.00001}"#);
    }
}

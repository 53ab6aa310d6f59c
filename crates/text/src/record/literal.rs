//! Lists and objects that a table holds as text: JSON, or what Python and NumPy print, as pandas writes that to CSV.

use narrowcast_checkpoint::json;
use serde_json::{Map, Value};

/// Parsed values take many times the bytes of their text.
const MAX_BYTES: usize = 8 << 20;
const MAX_DEPTH: usize = 128;

/// The list or object that a string spells, or else the value as it is.
pub(super) fn unpack(value: Value) -> Value {
    let parsed = value.as_str().map(str::trim).filter(|text| text.starts_with(['[', '{']) && text.len() <= MAX_BYTES);
    parsed.and_then(|text| json::parse_record(text.as_bytes()).ok().or_else(|| parse_python(text))).unwrap_or(value)
}

fn parse_python(text: &str) -> Option<Value> {
    let mut parser = Parser { rest: text };
    parser.value(0).filter(|_| parser.rest.is_empty())
}

struct Parser<'a> {
    rest: &'a str,
}

impl Parser<'_> {
    fn take(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_start();
        self.rest.strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn value(&mut self, depth: usize) -> Option<Value> {
        if depth > MAX_DEPTH {
            None
        } else if self.take("[") {
            self.list(depth + 1)
        } else if self.take("{") {
            self.object(depth + 1)
        } else if self.take("array(") {
            let list = self.value(depth + 1)?;
            // Its `dtype` follows.
            (_, self.rest) = self.rest.split_once(')')?;
            Some(list)
        } else if self.rest.starts_with(['\'', '"']) {
            self.string().map(Value::String)
        } else {
            self.word()
        }
    }

    fn list(&mut self, depth: usize) -> Option<Value> {
        let mut items = Vec::new();
        while !self.take("]") {
            items.push(self.value(depth)?);
            // NumPy prints none.
            self.take(",");
        }
        Some(items.into())
    }

    fn object(&mut self, depth: usize) -> Option<Value> {
        let mut fields = Map::new();
        while !self.take("}") {
            let key = self.string()?;
            self.take(":").then_some(())?;
            fields.insert(key, self.value(depth)?);
            self.take(",");
        }
        Some(fields.into())
    }

    /// A constant or a number. The `...` with which NumPy shortens a long array is neither.
    fn word(&mut self) -> Option<Value> {
        let is_in_word = |symbol: char| symbol.is_ascii_alphanumeric() || "+-.".contains(symbol);
        let (word, rest) = self.rest.split_at(self.rest.find(|symbol| !is_in_word(symbol))?);
        self.rest = rest;
        match word {
            "None" | "nan" => Some(Value::Null),
            "True" => Some(true.into()),
            "False" => Some(false.into()),
            _ => word.parse::<i64>().map(Value::from).or_else(|_| word.parse::<f64>().map(Value::from)).ok(),
        }
    }

    fn string(&mut self) -> Option<String> {
        let mut symbols = self.rest.chars();
        let quote = symbols.next().filter(|quote| ['\'', '"'].contains(quote))?;
        let mut text = String::new();
        loop {
            match symbols.next()? {
                '\\' => text.push(unescape(&mut symbols)?),
                symbol if symbol == quote => break,
                symbol => text.push(symbol),
            }
        }
        self.rest = symbols.as_str();
        Some(text)
    }
}

/// Reads what follows a backslash.
fn unescape(symbols: &mut std::str::Chars) -> Option<char> {
    let digits = match symbols.next()? {
        'n' => return Some('\n'),
        'r' => return Some('\r'),
        't' => return Some('\t'),
        symbol @ ('\\' | '\'' | '"') => return Some(symbol),
        'x' => 2,
        'u' => 4,
        'U' => 8,
        _ => return None,
    };
    char::from_u32(u32::from_str_radix(&String::from_iter(symbols.take(digits)), 16).ok()?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn python_and_numpy_print_what_is_read_back() {
        let printed = "[{'a': \"it's\\n\\xa0\", 'b': None}\n {'a': array([{'c': True}],\n dtype=object), 'b': -1.5}]";
        assert_eq!(unpack(printed.into()), json!([{"a": "it's\n\u{a0}", "b": null}, {"a": [{"c": true}], "b": -1.5}]));
        for text in ["[1 2 ... 9]", "[1] is a citation", "[[[", "{'a'}"] {
            assert_eq!(unpack(text.into()), text);
        }
    }
}

//! Users' text, as Markdown that shows it and does nothing else.

/// Within a line or a table's cell.
pub fn text(raw: &str) -> String {
    let mut escaped = String::with_capacity(raw.len());
    for char in raw.chars() {
        match char {
            '<' => escaped += "&lt;",
            '&' => escaped += "&amp;",
            '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '#' | '~' | '$' => escaped.extend(['\\', char]),
            _ => escaped.push(if char.is_control() { ' ' } else { char }),
        }
    }
    escaped
}

/// An indented code block, which nothing in it can end.
pub fn block(raw: &str) -> String {
    Vec::from_iter(raw.split(['\n', '\r']).map(|line| format!("    {line}").trim_end().to_owned())).join("\n")
}

/// A figure, or a dash for one that is absent.
pub fn figure(value: Option<f64>, decimals: usize) -> String {
    value.map_or("-".into(), |value| format!("{value:.decimals$}"))
}

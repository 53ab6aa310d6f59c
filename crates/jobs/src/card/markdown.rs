//! Users' text, as Markdown that shows it and does nothing else.

/// The decimals with which a KL divergence is shown.
pub(crate) const KL_DECIMALS: usize = 5;
/// The same for a perplexity.
pub(crate) const PERPLEXITY_DECIMALS: usize = 3;

/// Within a line or a table's cell.
pub(crate) fn text(raw: &str) -> String {
    let mut escaped = String::with_capacity(raw.len());
    for symbol in raw.chars() {
        match symbol {
            '<' => escaped += "&lt;",
            '&' => escaped += "&amp;",
            '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '#' | '~' | '$' => escaped.extend(['\\', symbol]),
            _ => escaped.push(if symbol.is_control() { ' ' } else { symbol }),
        }
    }
    escaped
}

/// An indented code block, which nothing in it can end.
pub(super) fn block(raw: &str) -> String {
    let lines: Vec<_> = raw.split(['\n', '\r']).map(|line| format!("    {line}").trim_end().to_owned()).collect();
    lines.join("\n")
}

/// A figure, or a dash for one that is absent.
pub(crate) fn figure(value: Option<f64>, decimals: usize) -> String {
    value.map_or("-".into(), |number| format!("{number:.decimals$}"))
}

//! Reports as text for people.

pub mod capacity;
mod convert;
mod doctor;
mod files;
mod inspect;
pub mod release;
pub mod verify;

use bytesize::ByteSize;
use comfy_table::{CellAlignment, Table, presets};
pub use convert::{convert, warnings};
pub use doctor::doctor;
pub use inspect::inspect;
use narrowcast_jobs::DeviceReport;

/// Names come from checkpoints, and must not be able to drive the terminal.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for char in text.chars() {
        if char.is_control() && char != '\n' {
            safe.extend(char.escape_default());
        } else {
            safe.push(char);
        }
    }
    safe
}

pub fn size(bytes: u64) -> String {
    let size = ByteSize(bytes).display().si();
    if bytes < 1_000_000_000_000 { size.to_string() } else { format!("{size:.2}") }
}

fn device(report: &DeviceReport) -> String {
    format!("on {}, because {}", report.name, report.reason)
}

fn count(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", indicatif::HumanCount(number), if number == 1 { "" } else { "s" })
}

/// A header that starts with `>` is aligned right.
fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    grid(header.map(str::to_owned).into(), rows.into_iter().map(Vec::from).collect())
}

fn grid(header: Vec<String>, rows: Vec<Vec<String>>) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(header.iter().map(|title| title.trim_start_matches('>')))
        .add_rows(rows);
    for (column, title) in table.column_iter_mut().zip(header) {
        column.set_padding((2, 0));
        if title.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

/// A titled list, or nothing if it is empty.
fn section(title: &str, lines: impl IntoIterator<Item = String>) -> Option<String> {
    let lines: String = lines.into_iter().map(|line| format!("\n  {line}")).collect();
    (!lines.is_empty()).then(|| format!("{title}{lines}"))
}

fn paragraphs(parts: impl IntoIterator<Item = Option<String>>) -> String {
    parts.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
}

//! A table, which is shown as text here and as HTML by a page's template.

use comfy_table::{CellAlignment, presets};
use serde::Serialize;

/// The spaces before each column.
const COLUMN_GAP: u16 = 2;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Alignment {
    Left,
    Right,
}

#[derive(Serialize)]
pub struct Column {
    title: String,
    alignment: Alignment,
    /// Whether a page may break its cells into lines.
    wraps: bool,
}

impl Column {
    pub fn left(title: &str) -> Self {
        Self { title: title.to_owned(), alignment: Alignment::Left, wraps: false }
    }

    pub fn right(title: &str) -> Self {
        Self { alignment: Alignment::Right, ..Self::left(title) }
    }

    /// A column of sentences.
    pub fn prose(title: &str) -> Self {
        Self { wraps: true, ..Self::left(title) }
    }
}

#[derive(Serialize)]
pub struct Table {
    pub columns: Vec<Column>,
    pub rows: Vec<Vec<String>>,
}

impl Table {
    /// A table whose number of columns is fixed, so that no row can have another.
    pub fn new<const N: usize>(columns: [Column; N], rows: impl IntoIterator<Item = [String; N]>) -> Self {
        Self { columns: columns.into(), rows: rows.into_iter().map(Vec::from).collect() }
    }

    pub fn to_text(&self) -> String {
        let mut table = comfy_table::Table::new();
        table.load_style(presets::NOTHING);
        table.set_header(self.columns.iter().map(|column| &column.title));
        table.add_rows(&self.rows);
        for (drawn, column) in table.column_iter_mut().zip(&self.columns) {
            drawn.set_padding((COLUMN_GAP, 0));
            if column.alignment == Alignment::Right {
                drawn.set_cell_alignment(CellAlignment::Right);
            }
        }
        table.trim_fmt()
    }
}

//! Parquet. Only the columns that may hold a record are read, and the pages before a wanted row are passed over.

use std::cell::Cell;
use std::fs::File;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Once};

use parquet::basic::{ConvertedType, LogicalType, Type as PhysicalType};
use parquet::bloom_filter::Sbbf;
use parquet::column::page::PageReader;
use parquet::column::reader::ColumnReader;
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::reader::{FileReader, RowGroupReader, SerializedFileReader};
use parquet::record::reader::{ReaderIter, RowIter, TreeBuilder};
use parquet::record::{Field, Row};
use parquet::schema::types::{SchemaDescriptor, Type};
use serde_json::Value;

use super::Records;
use crate::{Columns, Error};

/// How many rows are decoded at a time. Records may be large, so these are few.
const BATCH_ROWS: usize = 8;
/// A row that is no further ahead than this is reached by reading on.
const NEAR_ROWS: usize = 256;
/// The pages of a list must be decompressed to be passed over, which is only about so many times as fast as reading.
const LIST_SKIPPING_SPEEDUP: usize = 4;

pub(super) struct ParquetRecords {
    file: SerializedFileReader<File>,
    name: String,
    schema: Arc<SchemaDescriptor>,
    /// The next record's row group, and its row there.
    group: usize,
    row: usize,
    /// A reader in that row group, and the row that it gives next.
    open: Option<(ReaderIter, usize)>,
}

impl ParquetRecords {
    pub fn open(file: File, name: &str, columns: &Columns) -> Result<Self, Error> {
        let (file, schema) = guarded(name, || {
            let file = SerializedFileReader::new(file)?;
            let schema = wanted_columns(file.metadata().file_metadata().schema(), columns)?;
            Ok((file, Arc::new(SchemaDescriptor::new(Arc::new(schema)))))
        })?;
        if schema.num_columns() == 0 {
            return Err(Error::invalid(name, "has no column of text, chats or token ids. Name another file"));
        }
        Ok(Self { file, name: name.to_owned(), schema, group: 0, row: 0, open: None })
    }

    /// Moves on from row groups that are used up, and says how many rows the current one has left.
    fn rows_left(&mut self) -> Option<usize> {
        loop {
            let rows = self.file.metadata().row_groups().get(self.group)?.num_rows().max(0) as usize;
            if self.row < rows {
                return Some(rows - self.row);
            }
            self.group += 1;
            self.row = 0;
            self.open = None;
        }
    }

    fn read_row(&mut self) -> ParquetResult<Row> {
        let has_lists = self.schema.columns().iter().any(|column| column.max_rep_level() > 0);
        let near = if has_lists { NEAR_ROWS.max(self.row / LIST_SKIPPING_SPEEDUP) } else { NEAR_ROWS };
        let (mut rows, at) = match self.open.take().filter(|(_, at)| self.row - at <= near) {
            Some(open) => open,
            None => {
                let group = FromRow { group: self.file.get_row_group(self.group)?, row: self.row };
                (TreeBuilder::new().with_batch_size(BATCH_ROWS).as_iter(self.schema.clone(), &group)?, self.row)
            }
        };
        let row = rows.nth(self.row - at).ok_or_else(|| ParquetError::EOF("a row is missing".into()))??;
        self.row += 1;
        self.open = Some((rows, self.row));
        Ok(row)
    }
}

impl Records for ParquetRecords {
    fn next(&mut self) -> Result<Option<Value>, Error> {
        if self.rows_left().is_none() {
            return Ok(None);
        }
        let name = self.name.clone();
        let row = guarded(&name, || self.read_row())?;
        Ok(Some(row.get_column_iter().map(|(column, field)| (column.clone(), to_json(field))).collect()))
    }

    fn skip(&mut self, count: u64) -> Result<u64, Error> {
        let mut skipped = 0;
        while let Some(left) = self.rows_left().filter(|_| skipped < count) {
            let step = (count - skipped).min(left as u64);
            self.row += step as usize;
            skipped += step;
        }
        Ok(skipped)
    }
}

/// The library panics on some damaged files. That becomes an error, and is not printed.
fn guarded<T>(name: &str, read: impl FnOnce() -> ParquetResult<T>) -> Result<T, Error> {
    thread_local!(static IS_READING: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |details| {
            if !IS_READING.get() {
                report(details);
            }
        }));
    });
    IS_READING.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(read));
    IS_READING.set(false);
    outcome.unwrap_or_else(|_| Err(ParquetError::General("it is damaged".into()))).map_err(|error| {
        let problem = format!(
            "cannot be read as Parquet ({error}). Download it again, or save it with Snappy or zstd compression"
        );
        Error::invalid(name, problem)
    })
}

/// Those that a record is made from if it has any, and otherwise all that hold text or numbers.
fn wanted_columns(schema: &Type, columns: &Columns) -> ParquetResult<Type> {
    let mut fields: Vec<_> = schema.get_fields().iter().filter(|field| is_readable(field)).cloned().collect();
    if columns.are_enough(&Vec::from_iter(fields.iter().map(|field| field.name()))) {
        fields.retain(|field| columns.reads(field.name()));
    }
    Type::group_type_builder(schema.name()).with_fields(fields).build()
}

fn is_readable(field: &Type) -> bool {
    if field.is_group() {
        return !field.get_fields().is_empty() && field.get_fields().iter().all(|inner| is_readable(inner));
    }
    let info = field.get_basic_info();
    let is_unusual = matches!(field.get_physical_type(), PhysicalType::INT96 | PhysicalType::FIXED_LEN_BYTE_ARRAY)
        || matches!(info.converted_type(), ConvertedType::DECIMAL | ConvertedType::BSON)
        || matches!(info.logical_type_ref(), Some(LogicalType::Timestamp { .. } | LogicalType::Time { .. }));
    !is_unusual
}

fn to_json(field: &Field) -> Value {
    match field {
        Field::Null => Value::Null,
        Field::Bool(value) => (*value).into(),
        Field::Str(text) => text.as_str().into(),
        Field::Bytes(bytes) => bytes.as_utf8().map_or_else(|_| bytes.len().into(), Value::from),
        Field::ListInternal(list) => list.elements().iter().map(to_json).collect(),
        // A struct has every key that any row has, so its nulls are mostly not the data's own.
        Field::Group(row) => {
            let present = row.get_column_iter().filter(|(_, inner)| **inner != Field::Null);
            present.map(|(key, inner)| (key.clone(), to_json(inner))).collect()
        }
        Field::MapInternal(map) => {
            let text_of = |key: &Field| to_json(key).as_str().map_or_else(|| key.to_string(), str::to_owned);
            map.entries().iter().map(|(key, inner)| (text_of(key), to_json(inner))).collect()
        }
        Field::Double(number) => (*number).into(),
        number => number.to_string().parse().unwrap_or_default(),
    }
}

/// A row group whose columns start at a row.
struct FromRow<'a> {
    group: Box<dyn RowGroupReader + 'a>,
    row: usize,
}

impl RowGroupReader for FromRow<'_> {
    fn get_column_reader(&self, column: usize) -> ParquetResult<ColumnReader> {
        let mut reader = self.group.get_column_reader(column)?;
        match &mut reader {
            ColumnReader::BoolColumnReader(typed) => typed.skip_records(self.row),
            ColumnReader::Int32ColumnReader(typed) => typed.skip_records(self.row),
            ColumnReader::Int64ColumnReader(typed) => typed.skip_records(self.row),
            ColumnReader::Int96ColumnReader(typed) => typed.skip_records(self.row),
            ColumnReader::FloatColumnReader(typed) => typed.skip_records(self.row),
            ColumnReader::DoubleColumnReader(typed) => typed.skip_records(self.row),
            ColumnReader::ByteArrayColumnReader(typed) => typed.skip_records(self.row),
            ColumnReader::FixedLenByteArrayColumnReader(typed) => typed.skip_records(self.row),
        }?;
        Ok(reader)
    }

    fn metadata(&self) -> &RowGroupMetaData {
        self.group.metadata()
    }

    fn num_columns(&self) -> usize {
        self.group.num_columns()
    }

    fn get_column_page_reader(&self, column: usize) -> ParquetResult<Box<dyn PageReader>> {
        self.group.get_column_page_reader(column)
    }

    fn get_column_bloom_filter(&self, column: usize) -> Option<&Sbbf> {
        self.group.get_column_bloom_filter(column)
    }

    fn get_row_iter(&self, projection: Option<Type>) -> ParquetResult<RowIter<'_>> {
        RowIter::from_row_group(projection, self)
    }
}

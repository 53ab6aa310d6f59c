//! The formats of data files. Each reads no more of a file than is asked for, and holds one record at a time.

mod json;
mod parquet;
pub(crate) mod plain;
mod table;

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use serde_json::Value;

pub(crate) use self::json::JsonRecords;
use self::parquet::ParquetRecords;
use self::plain::Passages;
use self::table::TableRecords;
use crate::{Columns, Error};

/// The largest record. A context of a million tokens is a tenth of this.
const MAX_RECORD_BYTES: usize = 64 << 20;

/// Extensions of formats that would otherwise be taken for plain text.
const UNREAD: [&str; 18] = [
    "arrow", "feather", "xz", "bz2", "lz4", "zip", "tar", "tgz", "7z", "pt", "pkl", "npy", "pdf", "docx", "xlsx",
    "xls", "ods", "sqlite",
];

/// The records of one file, in order.
pub(crate) trait Records {
    /// `None` at the end.
    fn next(&mut self) -> Result<Option<Value>, Error>;

    /// Passes over up to so many records without parsing them, and says how many there were.
    fn skip(&mut self, count: u64) -> Result<u64, Error>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Content {
    Plain,
    Json,
    Table { usual_delimiter: u8 },
    Parquet,
}

#[derive(Clone, Copy)]
enum Compression {
    None,
    Gzip,
    Zstd,
}

#[derive(Clone, Copy)]
pub(crate) struct Format {
    content: Content,
    compression: Compression,
}

/// Whether a file's name says that it is data. A file that is named by itself may be plain text under any name.
pub fn has_data_extension(path: &Path) -> bool {
    content_of(&extension_and_compression(path).0).is_some()
}

/// The extension is that of what the file holds once it is decompressed.
fn extension_and_compression(path: &Path) -> (String, Compression) {
    let extension = |path: &Path| path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let compression = match extension(path).as_str() {
        "gz" | "gzip" => Compression::Gzip,
        "zst" | "zstd" => Compression::Zstd,
        _ => return (extension(path), Compression::None),
    };
    (extension(&path.with_extension("")), compression)
}

fn content_of(extension: &str) -> Option<Content> {
    match extension {
        "jsonl" | "json" | "ndjson" | "jsonlines" => Some(Content::Json),
        "csv" => Some(Content::Table { usual_delimiter: b',' }),
        "tsv" => Some(Content::Table { usual_delimiter: b'\t' }),
        "parquet" | "parq" | "pq" => Some(Content::Parquet),
        "txt" => Some(Content::Plain),
        _ => None,
    }
}

impl Format {
    /// Goes by the file's extension.
    pub fn of(path: &Path) -> Result<Self, Error> {
        let (extension, compression) = extension_and_compression(path);
        if UNREAD.contains(&extension.as_str()) {
            let problem =
                format!("is a .{extension} file, which is not read. Save it as Parquet, .jsonl, CSV or plain text");
            return Err(Error::invalid(path.display().to_string(), problem));
        }
        Ok(Self { content: content_of(&extension).unwrap_or(Content::Plain), compression })
    }

    pub fn is_plain(self) -> bool {
        self.content == Content::Plain
    }

    /// The file's text as UTF-8. It may be in UTF-16 with a byte-order mark.
    pub fn text(self, file: File, name: &str) -> Result<impl Read + use<>, Error> {
        let bytes: Box<dyn Read> = match self.compression {
            Compression::None => Box::new(file),
            Compression::Gzip => Box::new(MultiGzDecoder::new(file)),
            Compression::Zstd => Box::new(zstd::Decoder::new(file).map_err(unreadable(name))?),
        };
        Ok(utf8(bytes))
    }

    /// The records of plain text are passages that each hold about `length` tokens.
    pub fn records(self, file: File, name: &str, columns: &Columns, length: usize) -> Result<Box<dyn Records>, Error> {
        Ok(match self.content {
            // pandas' manual names such files `.parquet.gzip`, for the compression inside them.
            Content::Parquet => Box::new(ParquetRecords::open(file, name, columns)?),
            Content::Json => Box::new(JsonRecords::new(BufReader::new(self.text(file, name)?), name)),
            Content::Table { usual_delimiter } => {
                Box::new(TableRecords::open(self.text(file, name)?, name, usual_delimiter, columns)?)
            }
            Content::Plain => Box::new(Passages::new(BufReader::new(self.text(file, name)?), name, length)),
        })
    }
}

pub(crate) fn utf8(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

/// An error that is not the operating system's is a decompressor's.
fn unreadable(name: &str) -> impl Fn(io::Error) -> Error {
    move |cause| {
        if cause.raw_os_error().is_some() || cause.kind() == ErrorKind::OutOfMemory {
            return Error::reading(Path::new(name))(cause);
        }
        Error::invalid(name, format!("cannot be decompressed: {cause}. Download or save it again"))
    }
}

fn record_too_large(name: &str, line: u64) -> Error {
    let problem = format!(
        "has a record at line {line} that is over the limit of {MAX_RECORD_BYTES} bytes. Split it, or close any quote or \
         bracket that is open there"
    );
    Error::invalid(name, problem)
}

/// [`Records::skip`], for a format that finds each record's end by reading it.
fn skip_by(count: u64, mut advance: impl FnMut() -> Result<bool, Error>) -> Result<u64, Error> {
    let mut skipped = 0;
    while skipped < count && advance()? {
        skipped += 1;
    }
    Ok(skipped)
}

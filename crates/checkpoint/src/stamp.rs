//! Tells whether a file has been written to or replaced, without reading it.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::Serialize;

/// Kernels stamp files from a clock that ticks at least this often.
const CLOCK_TICK: Duration = Duration::from_millis(11);
/// Some file systems, Lustre among them, keep whole seconds.
const COARSE_CLOCK_TICK: Duration = Duration::from_secs(1);

/// One version of a file. Unlike the time of writing, the time of the last change cannot be set back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Stamp {
    inode: u64,
    /// The file's size.
    pub bytes: u64,
    written: (i64, i64),
    changed: (i64, i64),
}

impl Stamp {
    /// The stamp of a file with this metadata.
    pub fn of(file: &Metadata) -> Self {
        Self {
            inode: file.ino(),
            bytes: file.len(),
            written: (file.mtime(), file.mtime_nsec()),
            changed: (file.ctime(), file.ctime_nsec()),
        }
    }

    /// The stamp of the file at a path, if there is one.
    pub fn at(path: &Path) -> Option<Self> {
        path.metadata().ok().map(|file| Self::of(&file))
    }

    /// The same without the time of the last change, which a new hard link to the file also moves.
    pub fn apart_from_links(self) -> Self {
        Self { changed: (0, 0), ..self }
    }

    /// Waits until any further write would give the file another stamp. Only a file that is brand new needs it.
    pub fn wait_until_distinct(self) {
        let (seconds, nanoseconds) = self.changed;
        let changed = UNIX_EPOCH + Duration::new(seconds.max(0) as u64, nanoseconds as u32);
        let tick = if nanoseconds == 0 { COARSE_CLOCK_TICK } else { CLOCK_TICK };
        if let Ok(age) = SystemTime::now().duration_since(changed) {
            std::thread::sleep(tick.saturating_sub(age));
        }
    }
}

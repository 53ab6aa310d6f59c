//! File locks that the users of a shared cache can all take.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// What `huggingface_hub` gives its locks, whatever the umask.
const GROUP_WRITABLE: u32 = 0o664;

/// Waits for the lock, which lasts while the file is open. `None` where it cannot be had.
pub(crate) fn take(path: &Path) -> Option<File> {
    // Another user's lock may be open only to reading, which is enough to take it.
    let file = File::options().append(true).create(true).open(path).or_else(|_| File::open(path)).ok()?;
    file.set_permissions(Permissions::from_mode(GROUP_WRITABLE)).ok();
    file.lock().ok()?;
    Some(file)
}

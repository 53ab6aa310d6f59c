//! The hashes by which the Hub lists files, and by which the cache names them.

use sha1::Sha1;
use sha2::{Digest, Sha256};

/// How many hex digits a large file's SHA-256 has.
pub const SHA256_DIGITS: usize = 64;
/// How many hex digits a small file's or a commit's SHA-1 has.
const SHA1_DIGITS: usize = 40;

pub(crate) fn is_commit_hash(text: &str) -> bool {
    is_hex(text, SHA1_DIGITS)
}

pub(crate) fn is_file_hash(text: &str) -> bool {
    is_hex(text, SHA1_DIGITS) || is_hex(text, SHA256_DIGITS)
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// Git LFS hashes a file's content alone. Git hashes a header with the size first.
#[derive(Clone)]
pub(crate) enum Hasher {
    Lfs(Sha256),
    Git(Sha1),
}

impl Hasher {
    /// The length of the expected hash says which kind it is.
    pub fn new(expected: &str, size: u64) -> Self {
        match expected.len() {
            SHA256_DIGITS => Self::Lfs(Sha256::new()),
            _ => Self::Git(Sha1::new_with_prefix(format!("blob {size}\0"))),
        }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Lfs(hasher) => hasher.update(bytes),
            Self::Git(hasher) => hasher.update(bytes),
        }
    }

    pub fn matches(self, expected: &str) -> bool {
        let hash = match self {
            Self::Lfs(hasher) => hex::encode(hasher.finalize()),
            Self::Git(hasher) => hex::encode(hasher.finalize()),
        };
        hash.eq_ignore_ascii_case(expected)
    }
}

//! Hands out blocks and takes them back. Each is allocated once, since pinning memory is slow.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use narrowcast_compute::{Backend, BlockPlace};

use super::scratch::ScratchFile;
use super::{BlockSize, Tiers};
use crate::Error;

/// The places in memory, the fastest first.
const PLACES: [BlockPlace; 2] = [BlockPlace::Device, BlockPlace::Host];

pub(super) enum Block<B: Backend> {
    /// With its index in [`PLACES`].
    InMemory(B::Block, usize),
    /// With its offset in the scratch file.
    InFile(usize),
}

/// The blocks of one run.
pub struct ActivationPool<B: Backend> {
    pub(super) backend: B,
    pub(super) block_size: BlockSize,
    folder: PathBuf,
    file: OnceLock<ScratchFile>,
    idle: Mutex<IdleBlocks<B>>,
}

/// Each array has an entry for each of the [`PLACES`].
struct IdleBlocks<B: Backend> {
    in_memory: [Vec<B::Block>; 2],
    unallocated_bytes: [usize; 2],
    in_file: Vec<usize>,
    file_bytes: usize,
}

impl<B: Backend> ActivationPool<B> {
    /// It makes its file in `folder`, once the memory is used up.
    pub fn new(backend: &B, tiers: Tiers, folder: &Path) -> Arc<Self> {
        let idle = IdleBlocks {
            in_memory: Default::default(),
            unallocated_bytes: [tiers.in_memory.device, tiers.in_memory.host],
            in_file: Vec::new(),
            file_bytes: 0,
        };
        Arc::new(Self {
            backend: backend.clone(),
            block_size: tiers.block_size,
            folder: folder.to_owned(),
            file: OnceLock::new(),
            idle: Mutex::new(idle),
        })
    }

    /// The fastest block that is left.
    pub(super) fn take(&self) -> Result<Block<B>, Error> {
        let BlockSize(bytes) = self.block_size;
        let mut idle = self.idle();
        for (tier, place) in PLACES.into_iter().enumerate() {
            if let Some(block) = idle.in_memory[tier].pop() {
                return Ok(Block::InMemory(block, tier));
            }
            if idle.unallocated_bytes[tier] >= bytes {
                idle.unallocated_bytes[tier] -= bytes;
                return Ok(Block::InMemory(self.backend.allocate_block(bytes, place)?, tier));
            }
        }
        if let Some(offset) = idle.in_file.pop() {
            return Ok(Block::InFile(offset));
        }
        if self.file.get().is_none() {
            let created = ScratchFile::create(&self.folder)?;
            self.file.get_or_init(|| created);
        }
        idle.file_bytes += bytes;
        Ok(Block::InFile(idle.file_bytes - bytes))
    }

    pub(super) fn give_back(&self, blocks: impl Iterator<Item = Block<B>>) {
        let mut idle = self.idle();
        for block in blocks {
            match block {
                Block::InMemory(block, tier) => idle.in_memory[tier].push(block),
                Block::InFile(offset) => idle.in_file.push(offset),
            }
        }
    }

    pub(super) fn file(&self) -> &ScratchFile {
        self.file.get().expect("it is made with the first block that is in it")
    }

    fn idle(&self) -> MutexGuard<'_, IdleBlocks<B>> {
        self.idle.lock().expect("nothing panics under this lock")
    }
}
